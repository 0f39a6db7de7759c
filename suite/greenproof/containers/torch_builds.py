"""Which torch build a target needs, decided before anything is downloaded. Needs no torch."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from greenproof.containers import install, matrix
from greenproof.containers.matrix import Hardware, Target
from greenproof.support import processes
from greenproof.support.errors import CommandError, Exit

_ROOT = Path("/")


def _unavailable(message: str) -> CommandError:
    return CommandError(message, Exit.UNAVAILABLE)


def _nvidia_smi(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    remedy = "Install the NVIDIA driver; in a container, pass the GPU in with --gpus all."
    try:
        done = processes.run(command, timeout=60)
    except CommandError as error:
        why = f"fails ({error})" if shutil.which(command[0]) else "is not installed"
        raise _unavailable(f"no NVIDIA GPU: nvidia-smi {why}. {remedy}") from None
    lines = [line.strip() for line in done.text.splitlines() if line.strip()]
    if done.code or not lines:
        said = lines[0] if lines else done.last_error or "nothing"
        raise _unavailable(
            f"no NVIDIA GPU: asked for its {field}, nvidia-smi says {said!r}. {remedy}"
        )
    return lines


def _require_nvidia() -> None:
    _nvidia_smi("driver_version")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()) in ("", "-1"):
        raise _unavailable(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU. Unset it.")


def _version(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(\.\d+)+", text):
        raise _unavailable(f"nvidia-smi gives {text!r} for a version. Set TORCH_INDEX_URL.")
    return tuple(map(int, text.split(".")))


def cuda_flavour() -> str:
    """CUDA 13 needs driver 580 and sm_75; CUDA 12.6 needs driver 525 and covers sm_50 to sm_90."""
    driver = _nvidia_smi("driver_version")[0]
    capabilities = [_version(line) for line in _nvidia_smi("compute_cap")]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    # nvidia-smi counts by bus address, and CUDA does so only when told to.
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if by_bus and visible.isdecimal() and int(visible) < len(capabilities):
        capabilities = [capabilities[int(visible)]]
    oldest, newest = min(capabilities), max(capabilities)
    if _version(driver) >= (580,) and oldest >= (7, 5):
        return "cu130"
    if _version(driver) >= (525,) and oldest >= (5, 0) and newest < (10, 0):
        return "cu126"
    cards = ", ".join(sorted({"{}.{}".format(*each) for each in capabilities}))
    raise _unavailable(
        f"no pinned build of torch suits driver {driver} with compute capability {cards}: CUDA 13 "
        "needs driver 580 and 7.5 or more, and CUDA 12.6 needs driver 525 and 5.0 to 9.0. "
        "Update the driver, or name a build with TORCH_INDEX_URL or TORCH_COMMAND."
    )


def _require(hardware: Hardware) -> None:
    """A device node, or a sysfs file that holds a PCI vendor id."""
    paths = _ROOT.glob(hardware.path.lstrip("/"))
    if not any(not hardware.holds or hardware.holds in path.read_text() for path in paths):
        raise _unavailable(
            f"no {hardware.name}: no /{hardware.path} belongs to one. "
            "Install its driver; in a container, pass the device in."
        )


def _require_apple_silicon() -> None:
    if (sys.platform, platform.machine()) != ("darwin", "arm64"):
        raise _unavailable("no Apple GPU: MPS needs an arm64 Python, run natively on macOS.")


def _require_tpu() -> None:
    # Older chips have a driver of their own, and newer ones are bound to vfio.
    driver = (
        "class/accel/*/device" if (_ROOT / "dev/accel0").exists() else "bus/pci/drivers/vfio-pci/*"
    )
    _require(Hardware("Google TPU", f"sys/{driver}/vendor", "0x1ae0"))


# Where one path in the matrix cannot tell.
_PROBES: dict[str, Callable[[], None]] = {
    "cuda": _require_nvidia,
    "mps": _require_apple_silicon,
    "tpu": _require_tpu,
}


def require_hardware(target: Target) -> None:
    if target.hardware:
        _require(target.hardware)
    elif target.name in _PROBES:
        _PROBES[target.name]()


def flavour(target: Target) -> str:
    """The name of PyTorch's own index for this machine, unless the user has chosen a build."""
    if install.overrides():
        return ""
    return cuda_flavour() if target.name == "cuda" else target.flavour


def present_target() -> str:
    """The first target, in the order of `auto`, whose hardware this machine has."""
    targets = matrix.load().targets
    for name in dict.fromkeys(["mps", "cuda", "rocm", "mlu", "xpu", "npu", "tpu", *targets]):
        if name in targets and (targets[name].hardware or name in _PROBES):
            with suppress(CommandError):
                require_hardware(targets[name])
                return name
    return "cpu"


def torch_commands(version: str, flavour: str, extras: Sequence[str]) -> list[list[str]]:
    try:
        return install.torch_commands(version, flavour, extras)
    except ValueError as error:
        raise CommandError(str(error)) from None


def pip_commands(target: str) -> list[list[str]]:
    """Arguments for pip that install the target's torch, once its hardware is found."""
    entry = matrix.load().targets[target]
    require_hardware(entry)
    if not (entry.torch or install.setting("TORCH_COMMAND")):
        raise CommandError(
            f"{entry.label} has no public torch build. Set TORCH_COMMAND, or pass "
            "-- --installed-torch inside the vendor's environment."
        )
    return torch_commands(entry.torch or "", flavour(entry), entry.extras)
