"""A folder of results, as points: each device has one, where a history would have many."""

import re
from collections.abc import Iterator
from pathlib import Path

from greenproof.records import history, provenance, receipt, runs, unreached, waivers
from greenproof.records.history import Point, PoolOutcome
from greenproof.records.timings import Timings
from greenproof.report import store
from greenproof.report.store import ResultFolder
from greenproof.submission.contents import same_device
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import listed


def _point(name: str, found: list[runs.Run], timings: Timings | None) -> Point:
    verdicts = {run.verdict for run in found}
    is_cut_short = bool(timings and timings.partial)
    outcome: PoolOutcome = "incomplete" if is_cut_short or "incomplete" in verdicts else "passed"
    point = history.point(
        name, found, timings, outcome=outcome, date=timings.date if timings else ""
    )
    point.target = point.target or (timings.device.target if timings else None)
    if point.faults:
        point.reasons.append(listed("timings: wrong or failed", list(point.faults)))
    if lapsed := [w.check for run in found for w in waivers.lapsed(run, history.now().date())]:
        point.reasons.append(listed("waivers that have expired since", lapsed))
    if point.reasons or "not-conformant" in verdicts:
        point.outcome = "failed"
    point.reasons += ["the timings were cut short"] * is_cut_short
    return point


def _go_together(one: runs.Run, other: runs.Run) -> bool:
    software = one.environment.get("torch") == other.environment.get("torch")
    return one.covers != other.covers and one.device == other.device and software


def _without_suite(folder: str, run: runs.Run) -> str:
    """The further suites lie in NAME/ops, as `run` leaves them, or in NAME--ops."""
    return re.sub(rf"(^|/|--){run.covers}$", "", folder) or "."


def from_results(folder: Path) -> Iterator[tuple[str, list[Point], Path]]:
    """Another subject's verdict says nothing about the device, and is left to the report."""
    if not folder.is_dir():
        raise CommandError(f"there is no folder {folder}. Name the --out folder of a run.")
    devices: dict[str, list[ResultFolder]] = {}
    stored = store.load(folder).entries
    for entry in stored:
        if (run := entry.run) and run.subject == runs.REFERENCE_SUBJECT:
            name = _without_suite(entry.folder, run)
            others = [each.run for each in devices.get(name, ()) if each.run]
            belongs = others and all(_go_together(run, other) for other in others)
            devices.setdefault(name if belongs else entry.folder, []).append(entry)
    unshown = [(e.folder, t) for e in stored for t in (e.timings, e.peer) if t and t.faults]
    for name, entries in devices.items():
        found = sorted((e.run for e in entries if e.run), key=lambda run: SUITES.index(run.covers))
        # Timings are filed apart from their run if either was cut short.
        own = {entries[0].machine, _without_suite(entries[0].machine, found[0])}
        apart = [each for each in stored if each.machine in own]
        apart += [e for e in stored if not (e.run and e.run.subject == runs.REFERENCE_SUBJECT)]
        timed = [each.timings for each in (*entries, *apart) if each.timings]
        timed += [each.peer for each in (*entries, *apart) if each.peer and each.peer.faults]
        timed = [each for each in timed if same_device(found[0], each)]
        timings = max(timed, key=lambda each: (bool(each.faults), bool(each.partial)), default=None)
        unshown = [(place, each) for place, each in unshown if each is not timings]
        title = name if name != "." else found[0].device.target
        title += " (top folder)" * (name == "." and title in devices)
        points = [_point(title, found, timings)]
        top = receipt.top_of(folder / entries[0].folder, folder)
        absent = unreached.suites(top) + ["timings"] * unreached.lacks_timings(top)
        if points[0].outcome == "passed" and absent:
            points[0].outcome = "incomplete"
            points[0].reasons.append(listed("work that did not finish", absent))
        if any(entry.is_stale for entry in entries):
            points.append(Point(pool=title, date=points[0].date, outcome="no result"))
        yield title, points, folder / entries[0].folder
    for place, each in unshown:
        title = f"{place}, timings {'beside a peer' if each.peer else 'alone'}"
        yield title, [_point(title, [], each)], folder / place
    for empty in unreached.folders(folder):
        title = empty.relative_to(folder).as_posix() if empty != folder else folder.resolve().name
        yield title, [Point(pool=title, date=provenance.now(), outcome="no result")], empty
