"""Line charts on logarithmic axes. They are plain SVG, which repeats itself byte for byte."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from greenproof.support.text import hypertext

OPENING = '<svg class="greenproof" xmlns="http://www.w3.org/2000/svg"'
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 430, 330, 58, 405, 84, 270
_COLOURS = {"lstsq": "#767676", "device": "#0072b2", "hybrid": "#d55e00", "device64": "#009e73"}
# Dashes as well as colours, since two solvers often lie on one line.
_DASHES = {"lstsq": "2 3", "device": "none", "hybrid": "7 5", "device64": "10 3 2 3"}

Scale = Callable[[float], float]


class DataPoint(NamedTuple):
    x: float
    y: float
    interval: tuple[float, ...] = ()  # its two ends


class Mark(NamedTuple):
    """A symbol at the top of the chart, in its solver's colour."""

    solver: str
    x: float
    symbol: str


@dataclass
class Chart:
    title: str
    across: str
    series: dict[str, list[DataPoint]]
    is_ratio: bool = False  # ticks at each x, and around a line at 1
    upper_axis: tuple[str, dict[float, str]] | None = None  # its name, and labels by x
    marks: list[Mark] = field(default_factory=list)
    key: str = ""  # to the marks


def _is_drawable(*values: float) -> bool:
    return all(1e-30 < each < 1e30 for each in values)


def _powers(values: Sequence[float], base: float) -> list[float]:
    low = math.floor(math.log(min(values), base) + 1e-9)
    high = max(math.ceil(math.log(max(values), base) - 1e-9), low + 1)
    step = math.ceil((high - low) / 6)
    low -= low % step  # so that a ratio of 1 has a tick
    return [base**power for power in range(low, high + step, step)]


def _scale(ticks: Sequence[float], start: int, end: int) -> Scale:
    span = math.log(ticks[-1] / ticks[0]) or 1
    return lambda value: round(start + (end - start) * math.log(value / ticks[0]) / span, 1)


def _labels(ticks: Sequence[float]) -> list[str]:
    if ticks[0] >= 0.001 and ticks[-1] <= 1e4:
        return [f"{tick:.4g}" if tick >= 10 else f"{tick:.2g}" for tick in ticks]
    return [f"1e{round(math.log10(tick))}" for tick in ticks]


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "black") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{hypertext(words)}</text>'


def _line(place: int, name: str, points: list[DataPoint], x: Scale, y: Scale) -> Iterator[str]:
    key, line = _LEFT + 88 * place, " ".join(f"{x(p.x)},{y(p.y)}" for p in sorted(points))
    yield f'<g stroke="{_COLOURS[name]}" fill="none" stroke-width="2">'
    yield f'<g stroke-dasharray="{_DASHES[name]}"><path d="M{key} 36h26"/>'
    yield f'<polyline points="{line}"/></g>'
    for point in points:
        yield f'<circle cx="{x(point.x)}" cy="{y(point.y)}" r="2"/>'
        if point.interval:
            low, high = map(y, point.interval)
            bar = f"M{x(point.x)} {low}h-4h8h-4V{high}h-4h8"
            yield f'<path d="{bar}" stroke-width="1"/>'
    yield "</g>" + _text(key + 30, 40, name, "start")


def _notes(chart: Chart, x: Scale) -> Iterator[str]:
    if chart.upper_axis:
        name, labels = chart.upper_axis
        yield _text(_LEFT - 38, _TOP - 8, name, "end")
        yield from (_text(x(at), _TOP - 8, each) for at, each in labels.items() if _is_drawable(at))
    for mark in chart.marks:
        height = _TOP + 2 + 11 * list(_COLOURS).index(mark.solver)
        yield _text(x(mark.x), height, mark.symbol, colour=_COLOURS[mark.solver])
    if chart.marks:
        yield _text(_LEFT, 57, chart.key, "start")


def _elements(chart: Chart, series: dict[str, list[DataPoint]]) -> Iterator[str]:
    points = [point for each in series.values() for point in each]
    xs = [point.x for point in points] + [mark.x for mark in chart.marks]
    ys = [value for point in points for value in (point.y, *point.interval)]
    if chart.is_ratio:
        x_ticks, y_ticks = sorted(set(xs)), _powers([*ys, 0.99, 1.01], math.sqrt(2))
    else:
        x_ticks, y_ticks = _powers(xs, 10), _powers([*ys, 10 * max(ys)], 10)
    x, y = _scale(x_ticks, _LEFT, _RIGHT), _scale(y_ticks, _BOTTOM, _TOP)
    yield f'{OPENING} width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12">'
    yield f'<title>{hypertext(chart.title)}</title><rect width="100%" height="100%" fill="white"/>'
    yield f'<g font-weight="bold">{_text(_LEFT, 18, chart.title, "start")}</g>'
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, chart.across)
    for tick, label in zip(x_ticks, _labels(x_ticks), strict=True):
        yield f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>'
        yield _text(x(tick), _BOTTOM + 17, label)
    for tick, label in zip(y_ticks, _labels(y_ticks), strict=True):
        yield f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 8, round(y(tick) + 4, 1), label, "end")
    if chart.is_ratio:
        yield f'<path d="M{_LEFT} {y(1)}H{_RIGHT}" stroke="{_COLOURS["device"]}" stroke-width="2"/>'
    for place, (name, each) in enumerate(series.items()):
        yield from _line(place, name, each, x, y)
    yield from _notes(chart, x)
    yield "</svg>\n"


def svg(chart: Chart) -> str | None:
    """None if it has no point."""
    shown = {
        name: kept
        for name, points in chart.series.items()
        if (kept := [p for p in points if _is_drawable(p.x, p.y, *p.interval)])
    }
    chart.marks = [mark for mark in chart.marks if _is_drawable(mark.x)]
    return "\n".join(_elements(chart, shown)) if shown else None
