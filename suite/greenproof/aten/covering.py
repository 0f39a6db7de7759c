"""Chooses few cases that between them hold every wanted value, and every wanted pair of values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from random import Random

Value = tuple[str, int]  # an axis, and a position on it
Pair = tuple[Value, Value]  # in order. A value on its own is paired with itself.
Row = dict[str, int]

# An op refuses many combinations, such as an axis that a shape lacks.
_TRIES_FOR_A_VALUE, _TRIES_FOR_A_PAIR = 12, 3


def _pair(a: Value, b: Value) -> Pair:
    return (a, b) if a <= b else (b, a)


class Covering:
    """`axes` has the number of values on each. `is_wanted` says which pairs are to be met.

    A `rare` value is used only where it is wanted, and says nothing about the rest of its case: an
    empty tensor tries no layout.
    """

    def __init__(
        self,
        axes: Mapping[str, int],
        is_wanted: Callable[[Value, Value], bool],
        rare: Sequence[Value],
        random: Random,
    ) -> None:
        values = sorted((axis, index) for axis, size in axes.items() for index in range(size))
        pairs = [
            (a, b)
            for a, b in combinations_with_replacement(values, 2)
            if a == b or (a[0] != b[0] and is_wanted(a, b))
        ]
        random.shuffle(pairs)
        self._targets = sorted(pairs, key=lambda pair: (pair[0] != pair[1], pair[0] in rare))
        self._open, self._rare, self._random = set(pairs), set(rare), random
        self._usual = {a: [v for v in values if v[0] == a and v not in rare] for a in axes}
        self._valid: list[Row] = []
        self.impossible: list[Value] = []  # no valid case was found with them

    def _greedy(self, target: Pair) -> Row:
        chosen = list(dict.fromkeys(target))

        def gain(value: Value) -> float:
            met = sum(_pair(value, other) in self._open for other in (*chosen, value))
            return met + self._random.random()

        axes = [axis for axis in self._usual if axis not in dict(target)]
        for axis in self._random.sample(axes, len(axes)):
            chosen.append(max(self._usual[axis], key=gain))
        return dict(chosen)

    def _candidates(self, target: Pair) -> Iterator[Row]:
        yield self._greedy(target)
        is_single = target[0] == target[1]
        for attempt in range(1, _TRIES_FOR_A_VALUE if is_single else _TRIES_FOR_A_PAIR):
            if attempt == 3 or not self._valid:  # the first value of each axis is its plainest
                other = dict.fromkeys(self._usual, 0)
            else:
                other = self._random.choice(self._valid)
            if attempt > 3:
                axis = self._random.choice(list(self._usual))
                other = other | dict([self._random.choice(self._usual[axis])])
            yield other | dict(target)

    def run(self, attempt: Callable[[Row], bool]) -> None:
        """`attempt` tries a case, and says whether it was a valid one."""
        for target in self._targets:
            if target not in self._open or any(value in self.impossible for value in target):
                continue
            if row := next(filter(attempt, self._candidates(target)), None):
                rare = [value for value in row.items() if value in self._rare]
                self._open -= {_pair(a, b) for a in rare or row.items() for b in row.items()}
                self._valid += [] if rare else [row]
            elif target[0] == target[1]:
                self.impossible.append(value := target[0])
                usual = self._usual[value[0]]
                usual[:] = [each for each in usual if each != value] or usual
            self._open.discard(target)
