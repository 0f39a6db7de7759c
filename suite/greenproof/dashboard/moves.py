"""What changed in a series of errors or times: a move that lasted, or one run's spike."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple, get_args

Kind = Literal["lasting", "gradual", "in the latest run", "lasting, for the better", "a spike"]

_LEAST = {"share": math.log(2), "seconds": math.log(1.1)}
_FLOOR = {"share": 1e-3, "seconds": 1e-12}  # a share of a limit below this is no drift
_NOISE = 4  # times the usual change from one run to the next
_BEFORE, _AFTER = 10, 5  # runs that set a level


class Move(NamedTuple):
    kind: Kind
    place: int  # of the first point that shows it
    before: float
    after: float

    @property
    def rank(self) -> tuple[int, float]:
        return get_args(Kind).index(self.kind), -abs(math.log(self.after / self.before))


def _moves(places: Sequence[int], logs: Sequence[float], least: float) -> Iterator[Move]:
    def move(kind: Kind, at: int, before: float, after: float) -> Move:
        return Move(kind, places[at], math.exp(before), math.exp(after))

    for at in (at for at in range(1, len(logs)) if abs(logs[at] - logs[at - 1]) >= least):
        before, since = median(logs[max(at - _BEFORE, 0) : at]), logs[at:]
        sign = math.copysign(1, logs[at] - before)
        if abs(logs[at] - before) < least:  # the end of a spike
            continue
        level = median(since[-_AFTER:])
        relapses = sum(sign * (value - before) < least / 2 for value in since)
        if len(since) > 1 and sign * (level - before) >= least and relapses <= len(since) // 10:
            yield move("lasting" if sign > 0 else "lasting, for the better", at, before, level)
        elif sign > 0:
            yield move("a spike" if since[1:] else "in the latest run", at, before, since[0])


def of(values: Sequence[float | None], unit: str) -> Move | None:
    """The one that matters most."""
    places = [place for place, value in enumerate(values) if value is not None]
    logs = [math.log(max(value, _FLOOR[unit])) for value in values if value is not None]
    if len(logs) < 2 or max(logs) - min(logs) < _LEAST[unit]:
        return None
    changes = [abs(after - before) for before, after in pairwise(logs)]
    # In a short history, the move itself would count as noise.
    least = max(_LEAST[unit], _NOISE * median(changes) if len(changes) >= _BEFORE else 0)
    found = [*_moves(places, logs, least)]
    first, last = median(logs[:_AFTER]), median(logs[-_AFTER:])
    if last - first >= least and not any(each.kind == "lasting" for each in found):
        at = next(at for at, value in enumerate(logs) if value - first >= least / 2)
        found.append(Move("gradual", places[at], math.exp(first), math.exp(last)))
    return min(found, key=lambda each: each.rank, default=None)
