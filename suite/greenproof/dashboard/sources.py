"""A folder of results, as points: each device has one, where a history would have many."""

from collections.abc import Iterator
from pathlib import Path

from greenproof.records import history, runs
from greenproof.records.history import Outcome, Point
from greenproof.records.run_folder import LAST_WHOLE_RUN
from greenproof.report import store
from greenproof.report.store import ResultFolder
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES


def _outcome(found: list[runs.Run]) -> Outcome:
    verdicts = {run.verdict for run in found}
    if "not-conformant" in verdicts:
        return "failed"
    return "incomplete" if "incomplete" in verdicts else "passed"


def from_results(folder: Path) -> Iterator[tuple[str, list[Point]]]:
    """Another subject's verdict says nothing about the device, and is left to the report."""
    if not folder.is_dir():
        raise CommandError(f"there is no folder {folder}. Name the --out folder of a run.")
    devices: dict[str, list[ResultFolder]] = {}
    for entry in store.load(folder).entries:
        run = entry.run
        if run and run.subject == runs.REFERENCE_SUBJECT:
            # The suites of one device lie in NAME/ops, as `run` leaves them, or in NAME--ops.
            name = entry.folder.removesuffix(run.covers).rstrip("-/") or "."
            devices.setdefault(name, []).append(entry)
    for name, entries in devices.items():
        if Path(name).name == LAST_WHOLE_RUN:
            continue
        found = sorted((e.run for e in entries if e.run), key=lambda run: SUITES.index(run.covers))
        timings = next((entry.timings for entry in entries if entry.timings), None)
        title = found[0].device.target if name == "." else name
        yield title, [history.point(title, found, timings, outcome=_outcome(found))]
