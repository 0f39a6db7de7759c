"""What the pages say of one pool, once its history has been read."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from greenproof.dashboard import charts
from greenproof.records import specification
from greenproof.records.history import Outcome, Point, SuiteResult
from greenproof.records.margins import Standing

STALE = timedelta(days=8)  # behind the site's newest result, so that a weekly pool is never stale
_RECENT = 20
# The first page says these already, as the evidence and the profile.
_SHOWN_APART = {"EMULATED", "ON THE HOST", "UNKNOWN HARDWARE", "QUICK PROFILE"}


@dataclass
class Device:
    name: str
    page: str
    latest: Point
    reported: Point | None  # the latest that has a result
    timed: Point | None
    recent: list[tuple[str, Outcome]]
    has_history: bool

    @classmethod
    def of(cls, name: str, page: str, points: list[Point], *, has_history: bool) -> "Device":
        return cls(
            name,
            page,
            latest=points[-1],
            reported=next((point for point in reversed(points) if point.suites), None),
            timed=next((point for point in reversed(points) if point.seconds), None),
            recent=[(point.date, point.outcome) for point in points[-_RECENT:]],
            has_history=has_history,
        )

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
        if suite.specification != specification.VERSION:
            words.append(f"specification {suite.specification}")
        return words

    def is_stale(self, newest: datetime) -> bool:
        """Its verdicts are then shown as past: a pool that fell silent must not look green."""
        is_old = self.has_history and newest - self.latest.time > STALE
        return is_old or self.reported is not self.latest

    def to_compare(self) -> dict[str, Any]:
        point, timed = self.reported or self.latest, self.timed
        facts = {
            "Latest outcome": f"{self.latest.outcome}, {self.latest.date[:10]}",
            "Device": point.device,
            "Evidence": point.evidence,
            "Result of": point.date[:10],
            "torch": point.torch,
            "Driver": point.driver,
            **{f"Suite {name}": f"{s.verdict} ({s.profile})" for name, s in self.suites.items()},
            "Timings of": timed
            and timed.date[:10] + (f", NOISY: {timed.noise}" * bool(timed.noise)),
        }
        return {
            "name": self.name,
            "page": self.page,
            "facts": facts,
            "requirements": {charts.label(n): s for n, s in self.requirements.items()},
            "margins": {
                f"{name} ({number})": share
                for suite in self.suites.values()
                for number, shares in suite.margins.items()
                for name, share in shares.items()
            },
            "seconds": timed.seconds if timed else {},
        }
