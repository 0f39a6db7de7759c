"""A fleet's history: a folder per pool, with one small file for each of its runs."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from greenproof.records import margins, view
from greenproof.records.margins import Standing
from greenproof.records.runs import Evidence, Run, Verdict
from greenproof.records.timings import Timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import anonymous, slug

SCHEMA = 1
# Names become jobs, artifacts, folders and pages, so they keep to what all of those allow.
POOL_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,59}")
_MOST_MISSES, _LONGEST_DETAIL = 20, 300  # the run itself has them all

Outcome = Literal["passed", "failed", "incomplete", "no result", "skipped"]


@dataclass
class Miss:
    """The checks that one cause made miss."""

    kind: str
    headline: str
    checks: int
    worst: str
    detail: str


@dataclass
class SuiteResult:
    verdict: Verdict
    specification: str
    profile: str
    tally: str
    caveats: list[str]
    misses: list[Miss]
    further_misses: int
    missing_ops: list[str]
    requirements: dict[str, Standing]
    margins: dict[str, dict[str, float]]  # shares of the limit, by requirement and op


@dataclass(kw_only=True)
class Point:
    schema: Literal[1] = 1
    pool: str
    date: str
    commit: str | None = None  # of the repository whose CI ran
    outcome: Outcome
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
    noise: str | None = None

    def __post_init__(self) -> None:
        if any(len(ratio) != 3 for ratio in self.ratios.values()):
            raise ValueError("a ratio needs its median and both ends of its interval")
        self.time  # noqa: B018 - refuses what is no date

    @property
    def time(self) -> datetime:
        return datetime.strptime(self.date, "%Y-%m-%dT%H:%M:%SZ")


def _suite(run: Run) -> SuiteResult:
    shown = view.of(run)
    found = [(kind, finding) for kind, group in shown.findings.items() for finding in group]
    misses = [
        Miss(
            kind,
            finding.headline,
            len(finding.checks),
            finding.checks[0].id,
            textwrap.shorten(view.explanation(finding.checks[0]), _LONGEST_DETAIL),
        )
        for kind, finding in found[:_MOST_MISSES]
    ]
    return SuiteResult(
        verdict=run.verdict,
        specification=run.specification,
        profile=run.profile,
        tally=shown.tally,
        caveats=shown.caveats,
        misses=misses,
        further_misses=len(found) - len(misses),
        missing_ops=[op.name for op in run.missing_ops],
        requirements=margins.standings(run),
        margins=margins.by_requirement(run.checks),
    )


def _add_timings(point: Point, timings: Timings) -> None:
    point.noise = timings.noise()
    for case in timings.cases:
        name = f"{case.benchmark} {case.size}"
        if medians := {v: float(f"{m:.3g}") for v in case.seconds if (m := case.median(v))}:
            point.seconds[name] = medians
        if ratio := case.ratio():
            point.ratios[name] = [float(f"{each:.3g}") for each in ratio]


def point(
    pool: str,
    runs: Sequence[Run],
    timings: Timings | None,
    *,
    outcome: Outcome,
    reasons: Sequence[str] = (),
    commit: str | None = None,
    date: str = "",
) -> Point:
    """`date` is for a pool that has no run to be dated by."""
    date = max((run.date for run in runs), default=date)
    made = Point(pool=pool, date=date, outcome=outcome, reasons=[*map(anonymous, reasons)])
    made.commit = commit
    if runs:
        device, suite = runs[0].device, runs[0].suite
        made.target, made.device, made.evidence = device.target, device.name, device.evidence
        made.torch = str(runs[0].environment.get("torch"))
        made.driver = str(driver) if (driver := device.facts.get("driver")) else None
        made.commit, made.greenproof = commit or suite.commit, suite.version
        made.suites = {run.covers: _suite(run) for run in runs}
    if timings and not timings.device.emulated:
        _add_timings(made, timings)
    return made


def add(history: Path, new: Point) -> Path:
    """Named by its second, so repeating a commit adds a point, and repeating this adds none."""
    name = f"{new.time:%Y%m%dT%H%M%SZ}-{slug(new.commit or 'unknown')[:8]}.json"
    files.write_atomically(path := history / new.pool / name, files.to_json(new, indented=False))
    return path


def read(history: Path) -> Iterator[tuple[str, list[Point]]]:
    """Pool by pool, so that a large history need not fit in memory. The oldest point is first."""
    if not history.is_dir():
        raise CommandError(f"there is no folder {history}. `fleet gate --record` fills one.")
    for folder in sorted(history.iterdir()):
        if folder.is_dir() and not folder.name.startswith("."):
            # Unlike glob, this does not pass over a folder that it cannot read.
            paths = [p for p in folder.iterdir() if p.suffix == ".json" and p.name[0] != "."]
            if points := [files.read_record(Point, path, SCHEMA) for path in paths]:
                yield folder.name, sorted(points, key=lambda point: point.date)
