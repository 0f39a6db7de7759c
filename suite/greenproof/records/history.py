"""A fleet's history: a folder per pool, with one small file for each of its runs."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Literal

from greenproof.records import answer, margins, view
from greenproof.records.findings import Finding
from greenproof.records.margins import Standing
from greenproof.records.run_folder import (
    OUR_REPRODUCER,
    REPRODUCERS,
    SHADOWS_PREFIX,
    back_up_foreign,
)
from greenproof.records.runs import DATE, Evidence, Run, Verdict
from greenproof.records.timings import REPLAYED, Timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import anonymous, slug

SCHEMA = 1
# Names become jobs, artifacts, folders and pages, so they keep to what all of those allow.
POOL_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,59}")
MOST_MISSES = 20  # the run itself has them all
_MOST_IDS = 20
_LONGEST_NOTE = 300  # characters, of a miss that is no failure
_LARGEST_REPRODUCER = 2**18  # bytes, of each of its two files
_RECORDED, _RECORDED_IN_A_NAME = "%Y-%m-%dT%H:%M:%S.%fZ", "%Y%m%dT%H%M%S.%fZ"
_RECORDED_NAME = re.compile(r"2\d{7}T\d{6}\.\d{6}Z-.*\.json")
_NUMBER = re.compile(r"\d{1,30}", re.ASCII)

PoolOutcome = Literal["passed", "failed", "incomplete", "no result", "skipped"]
Fault = Literal["wrong answer", "failed"]


def now() -> datetime:
    """In UTC, as every stored date is."""
    return datetime.now(timezone.utc).replace(tzinfo=None)


@dataclass
class FindingSummary:
    """The checks that one cause made miss."""

    kind: str
    headline: str
    checks: int
    worst: str
    detail: str
    # Release 0.3.0 kept none of these.
    rerun: str | None = None
    reproducer: str | None = None  # the name of its script
    requirements: list[str] | None = None
    ids: list[str] | None = None  # of its worst checks

    @property
    def is_a_failure(self) -> bool:
        """A waiver excuses one, and does not end it."""
        return self.kind in ("Failures", "Waived failures")

    @property
    def cause(self) -> str:
        return self.headline.partition(": ")[0]


@dataclass
class SuiteResult:
    verdict: Verdict
    specification: str
    profile: str
    tally: str
    caveats: list[str]
    misses: list[FindingSummary]
    further_misses: int
    missing_ops: list[str]
    requirements: dict[str, Standing]
    margins: dict[str, dict[str, float]]  # shares of the limit, by requirement and op
    # The checks that were left out or did not run. Release 0.3.0 did not keep them.
    untried: list[str] | None = None


@dataclass(kw_only=True)
class Point:
    schema: Literal[1] = 1
    pool: str
    date: str  # by the runner's clock
    # By the gate's clock, and it orders the points. Release 0.3.0 did not keep it.
    recorded: str | None = field(default=None, compare=False)
    commit: str | None = None  # of the repository whose CI ran
    outcome: PoolOutcome
    reasons: list[str] = field(default_factory=list)
    # These are absent if the pool gave no result.
    target: str | None = None
    device: str | None = None
    evidence: Evidence | None = None
    torch: str | None = None
    driver: str | None = None
    greenproof: str | None = None
    suites: dict[str, SuiteResult] = field(default_factory=dict)
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # by case and variant
    ratios: dict[str, list[float]] = field(default_factory=dict)  # hybrid / device, low, high
    faults: dict[str, dict[str, Fault]] = field(default_factory=dict)  # those that have no time
    noise: str | None = None
    # Release 0.3.0 kept none of these.
    answer: str | None = None  # which solver is faster
    answer_caveats: list[str] | None = None
    timed: str | None = None  # the timings' own date
    run_id: str | None = field(default=None, compare=False)  # of the CI run

    def __post_init__(self) -> None:
        if any(len(ratio) != 3 for ratio in self.ratios.values()):
            raise ValueError("a ratio needs its median and both ends of its interval")
        self.time, self.recorded_time  # noqa: B018 - refuses what is no date

    @property
    def time(self) -> datetime:
        return datetime.strptime(self.date, DATE)

    @property
    def recorded_time(self) -> datetime | None:
        return datetime.strptime(self.recorded, _RECORDED) if self.recorded else None


def _summary(kind: str, finding: Finding, run: Run) -> FindingSummary:
    worst, detail = finding.checks[0], view.explanation(finding.checks[0])
    script = next((check.reproducer for check in finding.checks if check.reproducer), None)
    return FindingSummary(
        kind,
        finding.headline,
        len(finding.checks),
        worst.id,
        detail if worst.status != "warn" else textwrap.shorten(detail, _LONGEST_NOTE),
        rerun=view.rerun_command(run, worst),
        reproducer=script and PurePath(script).name,
        requirements=sorted({check.requirement for check in finding.checks}),
        ids=[check.id for check in finding.checks[:_MOST_IDS]],
    )


def _suite(run: Run) -> SuiteResult:
    shown = view.of(run)
    failures = [*shown.findings.get("Failures", []), *shown.needed_and_missing]
    groups = {"Failures": failures} | {k: v for k, v in shown.findings.items() if k != "Failures"}
    found = [(kind, finding) for kind, group in groups.items() for finding in group]
    misses = [_summary(kind, finding, run) for kind, finding in found[:MOST_MISSES]]
    return SuiteResult(
        verdict=run.verdict,
        specification=run.specification,
        profile=run.profile,
        tally=shown.tally,
        caveats=shown.caveats,
        misses=misses,
        further_misses=len(found) - len(misses),
        missing_ops=[op.name for op in run.missing_ops],
        requirements={  # a run that departs from its manifest vouches for nothing
            number: "incomplete" if run.objections and standing == "pass" else standing
            for number, standing in margins.standings(run).items()
        },
        margins=margins.by_requirement(run.checks),
        untried=[*(check.id for check in run.checks if check.was_left_out), *run.not_run],
    )


def _add_timings(point: Point, timings: Timings) -> None:
    """An emulator's times mean nothing, but its wrong answers do."""
    point.noise = None if timings.device.emulated else timings.noise()
    point.timed = timings.date
    if not timings.device.emulated:
        point.answer, point.answer_caveats = answer.of(timings), [*answer.caveats(timings)]
    for case in timings.cases:
        name = f"{case.benchmark} {case.size}"
        faults: dict[str, Fault] = dict.fromkeys(case.failed, "failed")
        faults.update(dict.fromkeys(case.wrong, "wrong answer"))
        if faults:
            point.faults[name] = faults
        if timings.device.emulated:
            continue
        right = replace(case, seconds={v: s for v, s in case.seconds.items() if v not in faults})
        if medians := {v: float(f"{m:.3g}") for v in right.seconds if (m := right.median(v))}:
            point.seconds[name] = medians
        for title, variant in (name, "device"), (f"{REPLAYED} {name}", REPLAYED):
            if ratio := right.ratio("hybrid", variant):
                point.ratios[title] = [float(f"{each:.3g}") for each in ratio]


def point(
    pool: str,
    runs: Sequence[Run],
    timings: Timings | None,
    *,
    outcome: PoolOutcome,
    reasons: Sequence[str] = (),
    commit: str | None = None,
    date: str = "",
) -> Point:
    """`date` is for a pool that has no run to be dated by."""
    date = max((run.end for run in runs), default=date)
    reasons = [anonymous(reason) for reason in reasons]
    made = Point(pool=pool, date=date, commit=commit, outcome=outcome, reasons=reasons)
    if runs:
        device, suite = runs[0].device, runs[0].suite
        made.target, made.device, made.evidence = device.target, device.name, device.evidence
        made.torch = str(runs[0].environment.get("torch"))
        made.driver = str(driver) if (driver := device.facts.get("driver")) else None
        made.commit, made.greenproof = commit or suite.commit, suite.version
        made.suites = {run.covers: _suite(run) for run in runs}
    if timings:
        _add_timings(made, timings)
    return made


def reproducer(name: str, folder: Path) -> list[Path]:
    """Its script and data, from anywhere in the folder, as its name holds a digest.

    A runner may have written that folder, so a link is not followed.
    """
    if not OUR_REPRODUCER.fullmatch(name.removeprefix(SHADOWS_PREFIX)):
        return []
    for script in folder.rglob(f"{REPRODUCERS}/{name}"):
        paths = [each for each in (script, script.with_suffix(".npz")) if each.is_file()]
        is_inside = all(each.resolve().is_relative_to(folder.resolve()) for each in paths)
        if is_inside and all(each.stat().st_size <= _LARGEST_REPRODUCER for each in paths):
            return paths
    return []


def keep_reproducers(history: Path, new: Point, results: Path) -> None:
    """Those of its failures, since a CI run's artifacts expire."""
    misses = (miss for suite in new.suites.values() for miss in suite.misses)
    for name in {miss.reproducer for miss in misses if miss.reproducer and miss.is_a_failure}:
        copies = {history / new.pool / REPRODUCERS / p.name: p for p in reproducer(name, results)}
        back_up_foreign(*copies)
        for copy, path in copies.items():
            files.write_atomically(copy, path.read_bytes())


def _last_recorded(folder: Path) -> Point | None:
    paths = [path for path in folder.glob("*.json") if _RECORDED_NAME.fullmatch(path.name)]
    try:
        return files.read_record(Point, max(paths), SCHEMA) if paths else None
    except CommandError:  # it must not cost the new point, and `read` names it
        return None


def add(history: Path, new: Point) -> None:
    """After the pool's last point, even if the clock has gone back. A repeat of that adds none."""
    with files.locked(folder := history / new.pool):
        time, last = now(), _last_recorded(folder)
        if last == new:
            return
        if last and last.recorded_time:
            time = max(time, last.recorded_time + timedelta(microseconds=1))
        name = f"{time:{_RECORDED_IN_A_NAME}}-{slug(new.commit or 'unknown')[:8]}.json"
        recorded = replace(new, recorded=f"{time:{_RECORDED}}")
        files.write_atomically(folder / name, files.to_json(recorded, indented=False))


def _ran_before(point: Point, other: Point) -> bool:
    """As when an old CI run's gate is repeated. Its number and its runner's clock must agree."""
    ids = [int(each) for each in (point.run_id, other.run_id) if each and _NUMBER.fullmatch(each)]
    return len(ids) == 2 and ids[0] < ids[1] and point.time < other.time


def _in_order(points: list[Point]) -> list[Point]:
    """As they were recorded.

    Points of release 0.3.0 come first, and have only their runners' dates to go by. Among those,
    a pass that is dated in the future must hide no other outcome.
    """
    today = now()

    def place(point: Point) -> tuple[datetime, bool, datetime]:
        is_believed = point.outcome != "passed" or point.time <= today
        return point.recorded_time or datetime.min, is_believed, point.time

    # Repeating an old CI run records its results again, and they are no later for that.
    ordered: list[Point] = []
    seen: defaultdict[str, list[Point]] = defaultdict(list)
    for point in sorted(points, key=place):
        is_silent = point.outcome in ("no result", "skipped")
        is_old = not is_silent and ordered and ordered[-1].date != point.date
        if is_old and point.outcome != "passed":  # an older pass may have been recorded late
            is_old = point.time < ordered[-1].time
        if point not in (seen[point.date] if is_old else ordered[-1:]):
            later = sum(1 for _ in takewhile(partial(_ran_before, point), reversed(ordered)))
            ordered.insert(len(ordered) - later, point)
            seen[point.date].append(point)
    return ordered


def read(history: Path) -> Iterator[tuple[str, list[Point]]]:
    """Pool by pool, so that a large history need not fit in memory. The oldest point is first."""
    if not history.is_dir():
        raise CommandError(f"there is no folder {history}. `fleet gate --record` fills one.")
    for folder in sorted(history.iterdir()):
        if folder.is_dir() and not folder.name.startswith("."):
            # Unlike glob, this does not pass over a folder that it cannot read.
            paths = [p for p in folder.iterdir() if p.suffix == ".json" and p.name[0] != "."]
            if points := [files.read_record(Point, path, SCHEMA) for path in paths]:
                yield folder.name, _in_order(points)
