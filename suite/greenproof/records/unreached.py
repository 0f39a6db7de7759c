"""The work that the last command in a folder was asked for, and has left no result of."""

from collections.abc import Iterator
from pathlib import Path

from greenproof.records import attempts, receipt, run_folder, runs, tree
from greenproof.records.run_folder import RUN
from greenproof.support import text
from greenproof.support.errors import Exit
from greenproof.support.settings import SUITES


def _was_begun(place: Path) -> bool:
    is_absent = not (place / RUN).exists()
    return is_absent and bool(run_folder.kept(place, RUN) or attempts.found_in(place))


def suites(folder: Path) -> list[str]:
    """A result that a fleet's job found there is not that job's."""
    places, job = {s: run_folder.folder_of(folder, s) for s in SUITES}, receipt.read(folder)
    asked = job.suites or ["core"] * (bool(job.pool) and not run_folder.further_suites(folder))
    absent = {*asked} & {suite for suite, place in places.items() if not (place / RUN).exists()}
    return [
        suite
        for suite, place in places.items()
        if suite in absent or _was_begun(place) or receipt.is_stale(place / RUN)
    ]


def lacks_timings(folder: Path) -> bool:
    path = folder / "timings.json"
    return bool(receipt.read(folder).is_timed) and (not path.exists() or receipt.is_stale(path))


def note(folder: Path) -> int:
    """The exit code for them, or 0 if there is none."""
    lacking = [f"run in {run_folder.folder_of(folder, suite)}" for suite in suites(folder)]
    lacking += [f"timings in {folder}"] * lacks_timings(folder)
    for each in lacking:
        text.note(f"greenproof: the last command did not reach the {each}. Repeat it.")
    return Exit.INCOMPLETE if lacking else 0


def folders(results: Path) -> Iterator[Path]:
    """Those in `results` that hold no run at all, though a command or a job has begun one."""
    marks = receipt.FILE, attempts.FOLDER, *run_folder.EARLIER
    for folder in sorted(place for place, names in tree.walk(results) if {*marks} & {*names}):
        is_a_suite = (top := receipt.top_of(folder, results)) != folder and (top / RUN).exists()
        if (folder / RUN).exists() or is_a_suite or run_folder.further_suites(folder):
            continue
        if _was_begun(folder) or receipt.read(folder).pool:
            yield folder


def target(folder: Path) -> str | None:
    """Of one that holds no run, as far as its job or an earlier run says."""
    earlier = (runs.parse_run(path).device.target for path in run_folder.kept(folder, RUN))
    return receipt.read(folder).target or next(earlier, None)
