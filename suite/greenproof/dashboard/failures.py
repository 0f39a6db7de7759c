"""A pool's failures over time: each cause, from the run that first showed it to its end."""

import shlex
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from greenproof.records.history import FindingSummary, Point
from greenproof.support import files
from greenproof.support.text import slug

TIMINGS = "timings"  # in place of a suite's name
_FAILURES = "Failures"


@dataclass
class Failure:
    suite: str
    first: Point
    last: Point  # the latest that showed it
    finding: FindingSummary  # as of then
    places: list[int]  # of the points that showed it
    ids: set[str] = field(default_factory=set)  # of the checks that failed when last tried
    needs_full: bool = False  # the full profile has shown it, perhaps in checks of its own
    ended: Point | None = None  # the first that tried the same, and did not show it

    @property
    def anchor(self) -> str:
        """It outlasts rebuilds, so that a link to it can be sent."""
        identity = f"{self.suite} {self.finding.cause} {self.first.date} {self.first.recorded}"
        return f"{slug(self.finding.cause)[:40]}-{zlib.crc32(files.encoded(identity)):08x}"


def _timed_faults(point: Point) -> Iterator[FindingSummary]:
    rerun = shlex.join(["greenproof", "bench", "--device", point.target or "auto", "--full"])
    for case, faults in point.faults.items():
        for variant, fault in faults.items():
            name = f"{case} ({variant})"
            detail = "It gave a wrong answer or raised an error, and so it has no timing."
            yield FindingSummary(_FAILURES, f"{name}: {fault}", 1, name, detail, rerun)


def _shown(point: Point) -> dict[tuple[str, str], FindingSummary]:
    """Of a cause that is waived in part, the part that is not."""
    found = [(name, miss) for name, suite in point.suites.items() for miss in suite.misses]
    shown: dict[tuple[str, str], FindingSummary] = {}
    for name, miss in *found, *((TIMINGS, fault) for fault in _timed_faults(point)):
        if miss.is_a_failure:
            shown.setdefault((name, miss.cause), miss)
    return shown


def _would_show(point: Point, failure: Failure) -> bool:
    """A run that did not try it again, or that lists only its worst failures, ends none."""
    if failure.suite == TIMINGS:
        case, _, variant = failure.finding.worst.removesuffix(")").rpartition(" (")
        return variant in point.seconds.get(case, {})
    if not (suite := point.suites.get(failure.suite)):
        return False
    is_cut = suite.further_misses and suite.misses and suite.misses[-1].is_a_failure
    is_narrower = failure.needs_full and suite.profile != "full"
    is_partial = suite.verdict == "incomplete" or "incomplete" in suite.requirements.values()
    is_left_out = failure.ids.intersection(suite.untried or ())
    return not (is_cut or is_narrower or is_partial or is_left_out)


def of(points: Sequence[Point]) -> list[Failure]:
    """Those that stand, the worst first, and then those that have ended, the latest first."""
    standing: dict[tuple[str, str], Failure] = {}
    ended: list[Failure] = []
    for place, point in enumerate(points):
        shown = _shown(point)
        for key in [key for key in standing if key not in shown]:
            if _would_show(point, standing[key]):
                standing[key].ended = point
                ended.append(standing.pop(key))
        for key, finding in shown.items():
            failure = standing.setdefault(key, Failure(key[0], point, point, finding, []))
            failure.last, failure.finding = point, finding
            failure.places.append(place)
            if suite := point.suites.get(key[0]):
                failure.ids.intersection_update(suite.untried or ())
                failure.ids.update(finding.ids or [finding.worst])
                failure.needs_full |= suite.profile == "full"
        standing = {key: standing[key] for key in shown} | standing
    return [*standing.values(), *reversed(ended)]
