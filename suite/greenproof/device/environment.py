"""What a result was measured on, without anything that identifies the machine or its user."""

import os
import platform
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np
import torch

from greenfit import devices
from greenfit.devices.registry import ENTRY_POINT_GROUP
from greenfit.devices.selection import FORCE_CPU, cpu_is_forced
from greenproof.records import provenance
from greenproof.support.text import anonymous

_CARD = re.compile(r"(?:^|[,:])((?:GPU-|MIG-)\w{4}|[\d.]+\b)")
_LIBRARIES = ".co .cubin .dll .dylib .fatbin .hsaco .metallib .ptx .pyd .so .spv"
_SOURCES = (
    ".c .cc .cl .comp .cpp .cu .cuh .cxx .glsl .h .hip .hlsl .hpp .inc .m .metal .mm .py .wgsl"
)
_CODE = {*_LIBRARIES.split(), *_SOURCES.split()}
_DESCRIBED_ALREADY = {"greenfit", "greenproof", "numpy", "torch", *sys.stdlib_module_names}

_loaded_by: dict[str, list[str]] = {}


def note_import(plug_in: str, modules_before: set[str]) -> None:
    """The modules that came with it count in its checksum."""
    _loaded_by.setdefault(plug_in, sorted(sys.modules.keys() - modules_before))


def numerics_variables() -> dict[str, str]:
    names = {name for vendor in devices.vendors().values() for name in vendor.numerics_variables}
    if cpu_is_forced():
        names.add(FORCE_CPU)
    return {name: anonymous(os.environ[name]) for name in sorted(names) if name in os.environ}


def _visible_cards(vendor: devices.Vendor) -> dict[str, list[str]]:
    """Each variable chooses among those of the one before. A UUID is cut, to name no machine."""
    lists = (_CARD.findall(os.environ.get(name, "")) for name in vendor.visibility_variables)
    *outer, inner = [*filter(None, lists)] or [[]]
    cards = ["/".join([*map(",".join, outer), card]) for card in inner]
    return {"visible_cards": cards} if cards else {}


def describe(vendor: devices.Vendor | None = None) -> dict[str, Any]:
    built = provenance.stamp()
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": devices.vendors()["cpu"].device_name(torch.device("cpu")),
        "threads": torch.get_num_threads(),
        "variables": numerics_variables(),
        **(_visible_cards(vendor) if vendor else {}),
    } | ({"image": built.image, "base_image": built.base_image} if built else {})


def _code_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, as a development build has them."""
    seen.add(folder.resolve())
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                yield from () if path.resolve() in seen else _code_in(path, seen)
            elif _CODE & {*path.suffixes}:
                yield path


def _checksum(name: str) -> str:
    top = name.partition(".")[0]  # a module's libraries and kernels lie beside it
    package = sys.modules[name if top in _DESCRIBED_ALREADY else top]
    folders = map(Path, getattr(package, "__path__", ()))
    paths = [path for each in folders for path in _code_in(each, set())]
    others = [n for n in _loaded_by.get(name, ()) if n.split(".")[0] not in _DESCRIBED_ALREADY]
    # From `vars`, since a lazy module imports something for any attribute that it lacks.
    loaded = (getattr(sys.modules.get(each), "__dict__", {}) for each in [name, *others])
    paths += [Path(file) for each in loaded if isinstance(file := each.get("__file__"), str)]
    checksum = 0
    for path in dict.fromkeys(paths):
        checksum = zlib.crc32(path.read_bytes(), checksum) if path.is_file() else checksum
    return f"{checksum:08x}"


def of_plug_ins(imported: Sequence[str], vendor: devices.Vendor) -> dict[str, Any]:
    """A vendor rebuilds one without changing its version, and it is then another driver."""
    groups = (entry_points(group=each) for each in ("torch.backends", ENTRY_POINT_GROUP))
    installed = {entry.module.partition(".")[0] for group in groups for entry in group}
    installed.update(filter(None, [vendor.package]))
    names = [*imported, *sorted(installed & sys.modules.keys() - _DESCRIBED_ALREADY)]
    return {"plug_ins": {name: _checksum(name) for name in names}} if names else {}
