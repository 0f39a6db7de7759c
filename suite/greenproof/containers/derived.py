"""The committed files that follow from the matrix, for readers that cannot read it themselves."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from greenproof.containers import build, flags, install
from greenproof.containers.matrix import PACKAGED, Image, Matrix
from greenproof.records.provenance import CHECKOUT
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import markdown

BAKE = CHECKOUT / "docker" / "bake.json"
MANUAL = CHECKOUT / "docs" / "containers.md"
_NOTE = "Written by `nox -s matrix` from docker/matrix.toml."
# No image can have this name, so the engine's complaint about it gives the remedy.
_NO_BASE = "this vendor has no public base image, so set BASE_IMAGE"


def _json(content: object) -> str:
    return json.dumps(content, indent=2) + "\n"


def _literal(text: str) -> str:
    """Bake expands templates in every string."""
    return text.replace("${", "$${").replace("%{", "%%{")


def _bake_target(matrix: Matrix, image: Image) -> dict[str, object]:
    values = {name: _literal(value) for name, value in build.arguments(matrix, image).items()}
    base = json.dumps(values["BASE_IMAGE"] or _NO_BASE)
    values["BASE_IMAGE"] = f'${{BASE_IMAGE != "" ? BASE_IMAGE : {base}}}'
    given = {name: value for name, value in values.items() if value}
    return {"inherits": ["_common"], "tags": [image.tag], "args": given}


def bake(matrix: Matrix) -> str:
    passed = (*install.OVERRIDES, "COMMIT", "MODIFIED")
    common = {
        "context": ".",
        "dockerfile": build.DOCKERFILE,
        "args": {name: f"${{{name}}}" for name in passed},
    }
    targets = {name: _bake_target(matrix, image) for name, image in matrix.images.items()}
    public = [name for name, image in matrix.images.items() if image.base]
    groups = {"default": public} | {
        name: [image.name for image in images]
        for name, target in matrix.targets.items()
        if name not in matrix.images and (images := matrix.images_for(target))
    }
    return _json(
        {
            "//": _NOTE,
            "variable": {name: {"default": ""} for name in ("BASE_IMAGE", *passed)},
            "group": {name: {"targets": members} for name, members in groups.items()},
            "target": {"_common": common} | targets,
        }
    )


def _code(words: Iterable[str], separator: str = " ") -> str:
    return separator.join("`" + re.sub(r"[`|\n]", " ", word) + "`" for word in words)


def _image_rows(matrix: Matrix) -> Iterator[list[str]]:
    yield ["Image", "Targets", "Base", "torch", "Tested"]
    for image in matrix.images.values():
        target = matrix.own_target(image)
        base, torch = _code([image.base]) if image.base else "Yours to supply", "The base's own"
        if image.base == matrix.base:
            version = "+".join(filter(None, [target.torch, image.flavour]))
            torch = _code([version, *target.extras], ", ")
        names = _code(image.targets, ", ")
        yield [_code([image.name]), names, base, torch, markdown(image.tested)]


def _target_rows(matrix: Matrix) -> Iterator[list[str]]:
    yield ["Target", "Device flags", "In CI"]
    for name, target in matrix.targets.items():
        docker, podman = (_code(flags.as_listed(target, kind)) for kind in ("docker", "podman"))
        device = docker if docker == podman else f"Docker: {docker}. Podman: {podman}"
        runner = {
            "always": "Hosted, always",
            "hosted": "Hosted, on request",
            "self-hosted": f"On request, label `greenproof-{name}`",
        }[target.ci]
        device = device or "None" if matrix.images_for(target) else "Native only"
        yield [_code([name]), device, runner]


def manual(matrix: Matrix, text: str) -> str:
    for name, rows in (("images", _image_rows(matrix)), ("targets", _target_rows(matrix))):
        heading = next(rows)
        table = "".join(f"| {' | '.join(r)} |\n" for r in (heading, ["---"] * len(heading), *rows))
        start, end = f"<!-- {name}: written by nox -s matrix -->\n", f"<!-- end of {name} -->"
        before, _, rest = text.partition(start)
        _, found, after = rest.partition(end)
        if not found:
            raise CommandError(
                f"{MANUAL} lost the comments around its table of {name}. Restore it."
            )
        text = before + start + table + end + after
    return text


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def outdated(matrix: Matrix) -> dict[Path, str]:
    """The files that differ from what the matrix says, each with its right content."""
    right = {
        BAKE: bake(matrix),
        MANUAL: manual(matrix, _read(MANUAL)),
        PACKAGED: _json({"//": _NOTE} | files.plain(matrix)),
    }
    return {path: content for path, content in right.items() if _read(path) != content}
