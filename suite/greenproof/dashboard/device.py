"""What the pages say of one pool, once its history has been read."""

from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from greenproof.dashboard import charts, failures
from greenproof.dashboard.charts import Moved
from greenproof.records import answer, history, runs, specification
from greenproof.records.history import Point, SuiteResult
from greenproof.records.margins import Standing
from greenproof.records.timings import Ratio

STALE = timedelta(days=8)  # more than a week, so that a weekly pool is never stale
_RECENT = 20
# The first page says these already, as the evidence and the profile.
_SHOWN_APART = {"EMULATED", "ON THE HOST", "UNKNOWN HARDWARE", "QUICK PROFILE", "MERGED"}


class Change(NamedTuple):
    """A move, in words."""

    title: str
    address: str
    words: str
    kind: str
    date: str
    came_with: str


def _came_with(points: list[Point], place: int, new: dict[int, dict[str, str]]) -> str:
    before = next((p.commit for p in reversed(points[:place]) if p.suites), None)
    commit = points[place].commit
    commits = [f"commit {commit[:8]}"] if commit and commit != before else []
    return ", ".join([*new.get(place, {}).values(), *commits])


class DeviceView:
    """It keeps no whole history, as the first page needs those of all pools at once."""

    def __init__(self, name: str, page: str, points: list[Point], folder: Path) -> None:
        self.name, self.page, self.folder = name, page, folder
        self.kind = page.partition("-")[0]
        self.has_history = self.kind == "pool"
        self.latest = points[-1]
        # The latest that has a result, and the latest that was timed.
        self.reported = next((point for point in reversed(points) if point.suites), None)
        self.timed = next((p for p in reversed(points) if p.seconds or p.faults), None)
        self.recent = [(place, p.date, p.outcome) for place, p in enumerate(points)][-_RECENT:]
        self.failures = [each for each in failures.of(points) if not each.ended]
        alike = takewhile(lambda point: point.outcome == self.latest.outcome, reversed(points))
        self.outcome_since = [*alike][-1].date
        self.changes: dict[str, list[Change]] = {}

    def note_moves(self, points: list[Point], title: str, moved: list[Moved]) -> None:
        new = dict(charts.changes(points))
        self.changes[title] = [
            Change(
                each.title,
                each.address,
                each.words,
                each.move.kind,
                points[each.move.place].date,
                _came_with(points, each.move.place, new),
            )
            for each in moved
        ]

    @property
    def urgency(self) -> int:
        """0 is the most. A failure that a baseline or a waiver excuses is still one."""
        order = "failed", "incomplete", "no result", "stale"
        return order.index(self.outcome) if self.outcome in order else 5 - bool(self.failures)

    @property
    def problems(self) -> list[str]:
        """What keeps it from passing, where no failure says so."""
        if self.outcome == "stale":
            return [f"its last result is dated {self.latest.date[:10]}"]
        if self.outcome == "passed":
            return []
        said = {each.suite for each in self.failures if each.last is self.latest}
        reasons = [r for r in self.latest.reasons if r.partition(":")[0] not in said]
        caveats = (c for s in self.suites.values() if s.verdict == "incomplete" for c in s.caveats)
        return reasons or ([] if said else [next(caveats, self.outcome)])

    @property
    def answer(self) -> str | None:
        """Which solver is faster. A point of release 0.3.0 holds only its ratios."""
        if not self.timed or self.timed.answer:
            return self.timed.answer if self.timed else None
        ratio = self.timed.ratios.get("epoch medium")
        return answer.sentence("In a medium fit", Ratio(*ratio)) if ratio else None

    @property
    def timed_on(self) -> str:
        return (self.timed.timed or self.timed.date)[:10] if self.timed else ""

    @property
    def suites(self) -> dict[str, SuiteResult]:
        return self.reported.suites if self.reported else {}

    @property
    def requirements(self) -> dict[str, Standing]:
        return {n: s for suite in self.suites.values() for n, s in suite.requirements.items()}

    def cautions(self, name: str) -> list[str]:
        """What qualifies a suite's verdict, in a few words each."""
        suite = self.suites[name]
        labels = (caveat.partition(":")[0] for caveat in suite.caveats)
        words = [label.lower() for label in labels if label not in _SHOWN_APART]
        if suite.specification not in ("", specification.VERSION):
            words.append(f"specification {suite.specification}")
        return words

    def failures_under(self, number: str) -> list[failures.Failure]:
        return [each for each in self.failures if number in (each.finding.requirements or ())]

    def closest(self, number: str) -> str:
        """The op or check that used most of its limit."""
        shares = {k: v for s in self.suites.values() for k, v in s.margins.get(number, {}).items()}
        name = max(shares, key=lambda name: shares[name], default=None)
        return f"{name}: {charts.share_in_words(shares[name])}" if name else ""

    @property
    def faults(self) -> list[str]:
        """Of the latest timings, in the report's words."""
        cases = self.timed.faults if self.timed else {}
        return [f"{case} ({v}): {fault}" for case in cases for v, fault in cases[case].items()]

    @property
    def fresh_until(self) -> str:
        """For the browser, as a site may outlive its last build. A stored result does not age."""
        if self.is_old or not self.has_history:
            return ""
        return f"{self.latest.time + STALE:{runs.DATE}}"

    @property
    def is_old(self) -> bool:
        """Or dated so far ahead that its age is unknown."""
        return self.has_history and abs(history.now() - self.latest.time) > STALE

    @property
    def is_stale(self) -> bool:
        """Its verdicts are then shown as past: a pool that fell silent must not look green."""
        return self.is_old or self.reported is not self.latest

    @property
    def outcome(self) -> str:
        return "stale" if self.is_old and self.latest.outcome == "passed" else self.latest.outcome

    def to_compare(self) -> dict[str, Any]:
        point, timed = self.reported or self.latest, self.timed
        facts = {
            "Latest outcome": f"{self.outcome}, {self.latest.date[:10]}",
            "Reasons": "; ".join(self.latest.reasons) or None,
            "Device": point.device,
            "Evidence": point.evidence,
            "Result of": point.date[:10],
            "torch": point.torch,
            "Driver": point.driver,
            **{f"Suite {name}": f"{s.verdict} ({s.profile})" for name, s in self.suites.items()},
            "Timings of": self.timed_on or None,
            "Which solver": self.answer,
            "Wrong or failed when timed": "; ".join(self.faults) or None,
        }
        return {
            "name": f"{self.name} ({self.kind})",
            "id": self.page.removesuffix(".html"),
            "isStale": self.is_stale,
            "freshUntil": self.fresh_until,
            "facts": facts,
            "requirements": {charts.label(n): s for n, s in self.requirements.items()},
            "margins": {
                f"{name} ({number})": share
                for suite in self.suites.values()
                for number, shares in suite.margins.items()
                for name, share in shares.items()
            },
            "failing": [n for n, standing in self.requirements.items() if standing == "fail"],
            "seconds": {charts.case_title(c): s for c, s in timed.seconds.items()} if timed else {},
        }
