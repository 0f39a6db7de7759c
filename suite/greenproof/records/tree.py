"""The folders of results below one, such as `results/` or a fleet's gathered jobs."""

import os
from collections.abc import Iterator
from pathlib import Path

from greenproof.records.run_folder import EARLIER
from greenproof.support.errors import CommandError


def _refuse(error: OSError) -> None:
    raise error


def require_its_target(path: Path) -> None:
    """Of a link, behind which a failure may lie."""
    if path.is_symlink() and not path.exists():
        raise CommandError(
            f"{path} is a link to {path.readlink()}, which cannot be reached. Restore that, or "
            "remove the link."
        )


def _leads_back(folder: Path, top: Path) -> bool:
    walked = (top / each for each in folder.relative_to(top).parents)
    return folder.resolve() in map(Path.resolve, walked)


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names in it. Unlike glob, this passes over no linked or unreadable folder."""
    for parent, children, names in os.walk(top, onerror=_refuse, followlinks=True):
        for name in (each for each in names if not each.startswith(".")):
            require_its_target(Path(parent, name))
        yield Path(parent), names + children
        children[:] = [
            name
            for name in children
            if not (name.startswith(".") or name in EARLIER or _leads_back(Path(parent, name), top))
        ]
