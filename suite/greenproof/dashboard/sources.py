"""A folder of results, as points: each device has one, where a history would have many."""

import re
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


def _go_together(one: runs.Run, other: runs.Run) -> bool:
    software = one.environment.get("torch") == other.environment.get("torch")
    return one.covers != other.covers and one.device == other.device and software


def from_results(folder: Path) -> Iterator[tuple[str, list[Point]]]:
    """Another subject's verdict says nothing about the device, and is left to the report."""
    if not folder.is_dir():
        raise CommandError(f"there is no folder {folder}. Name the --out folder of a run.")
    devices: dict[str, list[ResultFolder]] = {}
    for entry in store.load(folder).entries:
        run, is_replaced = entry.run, Path(entry.folder).name == LAST_WHOLE_RUN
        if run and run.subject == runs.REFERENCE_SUBJECT and not is_replaced:
            # The further suites lie in NAME/ops, as `run` leaves them, or in NAME--ops.
            name = re.sub(rf"(^|/|--){run.covers}$", "", entry.folder) or "."
            others = [each.run for each in devices.get(name, ()) if each.run]
            belongs = others and all(_go_together(run, other) for other in others)
            devices.setdefault(name if belongs else entry.folder, []).append(entry)
    for name, entries in devices.items():
        found = sorted((e.run for e in entries if e.run), key=lambda run: SUITES.index(run.covers))
        timings = next((entry.timings for entry in entries if entry.timings), None)
        title = found[0].device.target if name == "." else name
        yield title, [history.point(title, found, timings, outcome=_outcome(found))]
