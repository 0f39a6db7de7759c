"""Line charts on logarithmic axes. They are plain SVG, which repeats itself byte for byte."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from greenproof.support.text import hypertext, slug

Series = dict[str, list[tuple[float, float]]]

OPENING = '<svg class="greenproof" xmlns="http://www.w3.org/2000/svg"'
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 290, 58, 378, 54, 244
# Dashes as well as colours, since two solvers often lie on one line.
_STROKES = {
    "lstsq": 'stroke="#767676" stroke-dasharray="2 3"',
    "device": 'stroke="#0072b2"',
    "hybrid": 'stroke="#d55e00" stroke-dasharray="7 5"',
}


def _decades(values: Sequence[float]) -> list[float]:
    low = math.floor(math.log10(min(values)))
    high = max(math.ceil(math.log10(max(values))), low + 1)
    step = math.ceil((high - low) / 6)
    return [10.0**power for power in range(low, high + step, step)]


def _scale(ticks: Sequence[float], start: int, end: int) -> Callable[[float], float]:
    span = math.log(ticks[-1] / ticks[0]) or 1
    return lambda value: round(start + (end - start) * math.log(value / ticks[0]) / span, 1)


def _labels(ticks: Sequence[float]) -> list[str]:
    if ticks[0] >= 0.001 and ticks[-1] <= 1e4:
        return [f"{tick:g}" for tick in ticks]
    return [f"1e{round(math.log10(tick))}" for tick in ticks]


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{hypertext(words)}</text>'


def _chart(title: str, across: str, series: Series, *, ticks_at_points: bool) -> Iterator[str]:
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x_ticks, y_ticks = sorted(set(xs)) if ticks_at_points else _decades(xs), _decades(ys)
    x, y = _scale(x_ticks, _LEFT, _RIGHT), _scale(y_ticks, _BOTTOM, _TOP)
    yield f'{OPENING} width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12">'
    yield f'<title>{hypertext(title)}</title><rect width="100%" height="100%" fill="white"/>'
    yield f'<g font-weight="bold">{_text(_LEFT, 18, title, "start")}</g>'
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, across)
    for tick, label in zip(x_ticks, _labels(x_ticks), strict=True):
        yield f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>'
        yield _text(x(tick), _BOTTOM + 17, label)
    for tick, label in zip(y_ticks, _labels(y_ticks), strict=True):
        yield f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 8, round(y(tick) + 4, 1), label, "end")
    for place, (name, points) in enumerate(series.items()):
        key, line = _LEFT + 90 * place, " ".join(f"{x(a)},{y(b)}" for a, b in sorted(points))
        yield f'<g {_STROKES[name]} fill="none" stroke-width="2">'
        yield f'<path d="M{key} 36h26"/><polyline points="{line}"/>'
        for a, b in points:
            yield f'<circle cx="{x(a)}" cy="{y(b)}" r="2" stroke-dasharray="none"/>'
        yield "</g>" + _text(key + 32, 40, name, "start")
    yield "</svg>\n"


@dataclass
class Gallery:
    folder: str
    plots: dict[str, str] = field(default_factory=dict)

    def add(
        self, name: str, title: str, across: str, series: Series, *, ticks_at_points: bool = False
    ) -> str:
        """The Markdown that shows it, or nothing if it has no point."""
        shown = {
            label: kept
            for label, points in series.items()
            if (kept := [point for point in points if all(1e-30 < each < 1e30 for each in point)])
        }
        if not shown:
            return ""
        names = (f"{slug(name)}{f'-{number}' * (number > 1)}.svg" for number in count(1))
        free = next(each for each in names if each not in self.plots)
        self.plots[free] = "\n".join(_chart(title, across, shown, ticks_at_points=ticks_at_points))
        return f"![{title}]({self.folder}/{free})"
