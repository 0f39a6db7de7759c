"""What the pages say of one pool, once its history has been read."""

from datetime import timedelta
from typing import Any

from greenproof.dashboard import charts
from greenproof.records import history, runs, specification
from greenproof.records.history import Point, SuiteResult
from greenproof.records.margins import Standing

STALE = timedelta(days=8)  # more than a week, so that a weekly pool is never stale
_RECENT = 20
# The first page says these already, as the evidence and the profile.
_SHOWN_APART = {"EMULATED", "ON THE HOST", "UNKNOWN HARDWARE", "QUICK PROFILE"}


class DeviceView:
    def __init__(self, name: str, page: str, points: list[Point], *, has_history: bool) -> None:
        self.name, self.page, self.has_history = name, page, has_history
        self.latest = points[-1]
        # The latest that has a result, and the latest that was timed.
        self.reported = next((point for point in reversed(points) if point.suites), None)
        self.timed = next((p for p in reversed(points) if p.seconds or p.faults), None)
        self.recent = [(point.date, point.outcome) for point in points[-_RECENT:]]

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
            "Timings of": timed
            and timed.date[:10] + (f", NOISY: {timed.noise}" * bool(timed.noise)),
            "Wrong or failed when timed": "; ".join(self.faults) or None,
        }
        return {
            "name": self.name,
            "page": self.page,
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
            "seconds": timed.seconds if timed else {},
        }
