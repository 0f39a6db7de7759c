"""The data of the pages' charts. static/greenproof.js hands it to Plotly."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from urllib.parse import urlencode

from greenproof.dashboard import moves
from greenproof.dashboard.moves import Move
from greenproof.dashboard.shadowed import SHADOW
from greenproof.records import answer, history, runs
from greenproof.records.history import Point
from greenproof.records.margins import OFF_THE_SCALE
from greenproof.records.specification import requirement
from greenproof.records.timings import REPLAYED, milliseconds

# By line: a value for each point, or None where the point has none.
Lines = dict[str, list[float | None]]

_MOVERS = 6
_OWN_ROWS = 12  # for ops that are over their limits, in each requirement


class Group(NamedTuple):
    title: str
    unit: str
    charts: dict[str, Lines]


class Moved(NamedTuple):
    group: Group
    chart: str
    line: str
    move: Move

    @property
    def title(self) -> str:
        is_time = self.group.unit == "seconds"
        return f"{self.chart} ({self.line if is_time else self.group.title.split()[0]})"

    @property
    def address(self) -> str:
        """Of its chart, within its page."""
        return urlencode({"show": self.group.title, "of": self.chart})

    @property
    def words(self) -> str:
        before, after = self.move.before, self.move.after
        if self.group.unit == "seconds":
            return f"from {milliseconds(before)} to {milliseconds(after)} ms"
        return f"from {share_in_words(before)} to {share_in_words(after)}"


def share_in_words(share: float) -> str:
    if share >= 0.99 * OFF_THE_SCALE:
        return "off the scale"
    return f"{share:.3g} times its limit" if share >= 10 else f"{100 * share:.3g}% of its limit"


def label(number: str) -> str:
    if number == SHADOW:
        return "The ops of a shadowed program"
    return f"{number} {requirement(number).title}".strip()


def case_title(case: str) -> str:
    """Such as "solve, R = 32" for "solve 32"."""
    name, _, size = case.removeprefix(f"{REPLAYED} ").rpartition(" ")
    title = answer.TITLES[name].format(size) if name in answer.TITLES else f"{name}, {size}"
    return title + f", {REPLAYED}" * case.startswith(f"{REPLAYED} ")


def margins(point: Point) -> Iterator[dict[str, Any]]:
    """A row per requirement, and one for each op over its limit, so that none hides another."""
    for suite in point.suites.values():
        for number in sorted(suite.margins, key=in_order):
            shares, row = suite.margins[number], {"standing": suite.requirements.get(number)}
            over = sorted((n for n in shares if shares[n] > 1), key=lambda n: -shares[n])[
                :_OWN_ROWS
            ]
            if others := {name: share for name, share in shares.items() if name not in over}:
                yield row | {"label": label(number), "short": number, "shares": others}
            for name in over:
                title = f"{number}: {name}"
                yield row | {"label": title, "short": title, "shares": {name: shares[name]}}


def in_order(number: str) -> tuple[str, int, str]:
    """1.10 follows 1.9."""
    chapter, _, rest = number.partition(".")
    return chapter, len(rest), rest


def changes(points: list[Point]) -> Iterator[tuple[int, dict[str, str]]]:
    """The places where the driver, torch or the device differs from the last result's."""
    reported = [(place, point) for place, point in enumerate(points) if point.suites]
    for (_, before), (place, after) in pairwise(reported):
        names = ("device", "driver", "torch", "greenproof")
        new = {n: getattr(after, n) for n in names if getattr(before, n) != getattr(after, n)}
        if new:
            yield place, {n: f"new {n} {v}" if v else f"no {n} is reported" for n, v in new.items()}


def _empty(points: list[Point]) -> dict[str, Lines]:
    return defaultdict(lambda: defaultdict(lambda: [None] * len(points)))


def _margin_groups(points: list[Point]) -> Iterator[Group]:
    found = _empty(points)
    for place, point in enumerate(points):
        for suite in point.suites.values():
            for number, shares in suite.margins.items():
                for name, share in shares.items():
                    found[number][name][place] = share
    for number in sorted(found, key=in_order):
        charts = {name: {name: line} for name, line in sorted(found[number].items())}
        yield Group(label(number), "share", charts)


def _timing_groups(points: list[Point]) -> Iterator[Group]:
    times, ratios = _empty(points), _empty(points)
    for place, point in enumerate(points):
        for case, variants in point.seconds.items():
            for variant, seconds in variants.items():
                times[case_title(case)][variant][place] = seconds
        for case, ratio in point.ratios.items():
            benchmark, _, size = case.rpartition(" ")
            ratios[benchmark][size][place] = ratio[0]
    if times:
        yield Group("Time", "seconds", times)
    if ratios:
        yield Group("Hybrid / on-device", "ratio", ratios)


def groups(points: list[Point]) -> list[Group]:
    return [*_timing_groups(points), *_margin_groups(points)]


def moved(found: list[Group], unit: str) -> list[Moved]:
    """Lasting moves come first, however large an old spike was."""
    lines = (
        Moved(group, chart, name, move)
        for group in found
        if group.unit == unit
        for chart, of_chart in group.charts.items()
        for name, values in of_chart.items()
        if (move := moves.of(values, unit))
    )
    return sorted(lines, key=lambda each: each.move.rank)


def _dates(points: list[Point]) -> list[str]:
    """They never run backwards, so that the last point is drawn last whatever the clocks said."""
    times, now = [min(p.time, p.recorded_time or p.time) for p in points], history.now()
    first = min(times)
    rising = accumulate((first if time > now else time for time in times), max)
    return [f"{time:{runs.DATE}}" for time in rising]


def drift(points: list[Point], found: list[Group], errors: list[Moved]) -> dict[str, Any]:
    dates = _dates(points)
    movers = {each.title: each.group.charts[each.chart][each.line] for each in errors[:_MOVERS]}
    opening = [Group("Errors that moved most", "share", {"All ops": movers})] * bool(movers)
    return {
        "dates": dates,
        "commits": [(point.commit or "")[:8] for point in points],
        "outcomes": [point.outcome for point in points],
        "changes": [{"at": place, "new": new} for place, new in changes(points)],
        "groups": [group._asdict() for group in (*opening, *found)],
    }
