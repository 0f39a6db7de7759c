"""Results in subfolders where `run --suite all` leaves none, and so no command looks for them."""

from pathlib import Path

from greenproof.records import attempts, receipt, shadow_results, tree
from greenproof.records.run_folder import EARLIER, READERS, RUN
from greenproof.support import text
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import SUITES

_OF_A_RUN = RUN, attempts.FOLDER, *EARLIER
_OF_OTHER_WORK = *(READERS.keys() - {RUN}), receipt.FILE


def _holds_work(place: Path, *, but_for_a_run: bool = False) -> bool:
    marks = _OF_OTHER_WORK if but_for_a_run else _OF_OTHER_WORK + _OF_A_RUN
    inner = (place / suite for suite in SUITES if (place / suite).is_dir())
    is_marked = any((place / mark).exists() for mark in marks)
    return is_marked or bool(shadow_results.rank_folders(place)) or any(map(_holds_work, inner))


def found_in(folder: Path) -> list[Path]:
    """With a suite's name, they look like a part of the folder's result."""
    for place in folder, *(folder / s for s in SUITES), *shadow_results.rank_folders(folder):
        for path in place, *(place / name for name in READERS):
            tree.require_its_target(path)
    return [folder / s for s in SUITES if _holds_work(folder / s, but_for_a_run=s != "core")]


def _why(stray: Path) -> str:
    return (
        f"{stray} holds work that is not read as a part of {stray.parent}. Name that folder "
        "itself, or give it a name that no suite has."
    )


def refuse(folder: Path) -> None:
    for stray in found_in(folder):
        raise CommandError(_why(stray))


def note(folder: Path) -> int:
    """The exit code for them, or 0. A run under any other name is plainly a result of its own."""
    for other in sorted(path.parent for path in folder.glob(f"*/{RUN}")):
        if other.name not in (*SUITES, *EARLIER):
            text.note(f"Note: the run in {other} does not count here. Name that folder for it.")
    for stray in (found := found_in(folder)):
        text.note(f"greenproof: {_why(stray)}")
    return Exit.INCOMPLETE if found else 0
