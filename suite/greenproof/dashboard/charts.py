"""The data of the pages' charts. static/greenproof.js hands it to Plotly."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from greenproof.dashboard.shadowed import SHADOW
from greenproof.records import history, runs
from greenproof.records.history import Point
from greenproof.records.specification import requirement

# By line: a value for each point, or None where the point has none.
Lines = dict[str, list[float | None]]

SMALLEST_SHARE = 1e-3  # of a limit; a change below this is no drift
_MOVERS = 6


def label(number: str) -> str:
    if number == SHADOW:
        return "The ops of a shadowed program"
    return f"{number} {requirement(number).title}".strip()


def margins(point: Point) -> list[dict[str, Any]]:
    """A row per requirement."""
    return [
        {"label": label(number), "standing": suite.requirements.get(number), "shares": shares}
        for suite in point.suites.values()
        for number, shares in sorted(suite.margins.items(), key=lambda item: in_order(item[0]))
    ]


def in_order(number: str) -> tuple[str, int, str]:
    """1.10 follows 1.9."""
    chapter, _, rest = number.partition(".")
    return chapter, len(rest), rest


def changes(points: list[Point]) -> Iterator[tuple[int, str]]:
    """The places where the driver, torch or the device differs from the last result's."""
    reported = [(place, point) for place, point in enumerate(points) if point.suites]
    for (_, before), (place, after) in pairwise(reported):
        names = ("device", "driver", "torch", "greenproof")
        new = [f"{n} {getattr(after, n)}" for n in names if getattr(before, n) != getattr(after, n)]
        if new:
            yield place, ", ".join(new)


def _spread(values: list[float | None]) -> float:
    shares = [max(value, SMALLEST_SHARE) for value in values if value is not None]
    return math.log(max(shares) / min(shares))


def _margin_groups(points: list[Point]) -> Iterator[dict[str, Any]]:
    found: dict[str, Lines] = defaultdict(lambda: defaultdict(lambda: [None] * len(points)))
    for place, point in enumerate(points):
        for suite in point.suites.values():
            for number, shares in suite.margins.items():
                for name, share in shares.items():
                    found[number][name][place] = share
    everything = {
        f"{name} ({n})": line for n, lines in found.items() for name, line in lines.items()
    }
    if everything:
        # Of those that stood still, the nearest to their limits.
        ranked = sorted(
            everything,
            key=lambda n: (-_spread(everything[n]), -max(filter(None, everything[n]), default=0)),
        )
        movers = {name: everything[name] for name in ranked[:_MOVERS]}
        yield {"title": "Margins that moved most", "unit": "share", "charts": {"All ops": movers}}
    for number in sorted(found, key=in_order):
        charts = {name: {name: line} for name, line in sorted(found[number].items())}
        yield {"title": label(number), "unit": "share", "charts": charts}


def _timing_groups(points: list[Point]) -> Iterator[dict[str, Any]]:
    times: dict[str, Lines] = defaultdict(lambda: defaultdict(lambda: [None] * len(points)))
    ratios: dict[str, Lines] = defaultdict(lambda: defaultdict(lambda: [None] * len(points)))
    for place, point in enumerate(points):
        for case, variants in point.seconds.items():
            for variant, seconds in variants.items():
                times[case][variant][place] = seconds
        for case, ratio in point.ratios.items():
            benchmark, _, size = case.rpartition(" ")
            ratios[benchmark][size][place] = ratio[0]
    if times:
        yield {"title": "Time", "unit": "seconds", "charts": times}
    if ratios:
        yield {"title": "Hybrid / on-device", "unit": "ratio", "charts": ratios}


def _dates(points: list[Point]) -> list[str]:
    """They never run backwards, so that the last point is drawn last whatever the clocks said."""
    times, now = [min(p.time, p.recorded_time or p.time) for p in points], history.now()
    first = min(times)
    rising = accumulate((first if time > now else time for time in times), max)
    return [f"{time:{runs.DATE}}" for time in rising]


def drift(points: list[Point]) -> dict[str, Any]:
    by_margin, dates = list(_margin_groups(points)), _dates(points)
    return {
        "dates": dates,
        "commits": [(point.commit or "")[:8] for point in points],
        "outcomes": [point.outcome for point in points],
        "changes": [{"date": dates[place], "text": text} for place, text in changes(points)],
        "groups": [*by_margin[:1], *_timing_groups(points), *by_margin[1:]],
    }
