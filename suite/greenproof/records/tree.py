"""The folders of results below one, such as `results/` or a fleet's gathered jobs."""

import os
from collections.abc import Iterator
from pathlib import Path

from greenproof.records.run_folder import EARLIER


def _refuse(error: OSError) -> None:
    raise error


def _may_hold_results(folder: Path) -> bool:
    around = (each.resolve() for each in folder.absolute().parents)
    leads_back = folder.is_symlink() and folder.resolve() in around
    return not (folder.name.startswith(".") or folder.name in EARLIER or leads_back)


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names in it. Unlike glob, this passes over no linked or unreadable folder."""
    for parent, children, names in os.walk(top, onerror=_refuse, followlinks=True):
        yield Path(parent), names + children
        children[:] = [name for name in children if _may_hold_results(Path(parent, name))]
