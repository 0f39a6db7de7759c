"""Chooses few cases that between them hold every wanted value, and every wanted pair of values."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import combinations_with_replacement, takewhile
from random import Random

Value = tuple[str, int]  # an axis, and a position on it
Pair = tuple[Value, Value]  # a value on its own is paired with itself.
Choice = dict[str, int]  # a position on each axis
Bits = int  # a set of values, with one bit for each

# An op refuses many combinations, such as an axis that a shape lacks.
_TRIES_FOR_A_VALUE, _TRIES_FOR_A_PAIR = 12, 3


class Covering:
    """`axes` has the number of values on each. `is_wanted` says which pairs are to be met.

    A `rare` value is used only where it is wanted, and says nothing about the rest of its case: an
    empty tensor tries no layout. The pairs in `clashes` seldom make a valid case, and are avoided.
    """

    def __init__(
        self,
        axes: Mapping[str, int],
        is_wanted: Callable[[Value, Value], bool],
        rare: set[Value],
        random: Random,
        clashes: Collection[Pair] = (),
    ) -> None:
        values = sorted((axis, index) for axis, size in axes.items() for index in range(size))
        pairs = [
            (a, b)
            for a, b in combinations_with_replacement(values, 2)
            if a == b or (a[0] != b[0] and is_wanted(a, b))
        ]
        random.shuffle(pairs)
        self._targets = sorted(pairs, key=lambda pair: (pair[0] != pair[1], pair[0] in rare))
        self._rare, self._random = rare, random
        self._bit = {value: 1 << number for number, value in enumerate(values)}
        self._unmet, self._clashes = self._partners(pairs), self._partners(clashes)
        self._usual = {a: [v for v in values if v[0] == a and v not in rare] for a in axes}
        self._valid: list[tuple[Choice, Bits]] = []
        self.impossible: list[Value] = []  # no valid case was found with them

    def _bits(self, values: Iterable[Value]) -> Bits:
        return sum(map(self._bit.__getitem__, values))

    def _partners(self, pairs: Collection[Pair]) -> dict[Value, Bits]:
        found = dict.fromkeys(self._bit, 0)
        for a, b in pairs:
            found[a] |= self._bit[b]
            found[b] |= self._bit[a]
        return found

    def _greedy(self, target: Pair) -> Choice:
        choice, chosen = dict(target), self._bits({*target})
        draw, bit, clashes, unmet = self._random.random, self._bit, self._clashes, self._unmet

        def gain(value: Value) -> float:
            if clashes[value] & chosen:
                return -draw()
            return (unmet[value] & (chosen | bit[value])).bit_count() + draw()

        axes = [axis for axis in self._usual if axis not in choice]
        for axis in sorted(axes, key=lambda _: draw()):
            best = max(self._usual[axis], key=gain)
            choice[axis], chosen = best[1], chosen | bit[best]
        return dict(sorted(choice.items()))

    def _candidates(self, target: Pair) -> Iterator[Choice]:
        yield self._greedy(target)
        is_single = target[0] == target[1]
        clashes = self._clashes[target[0]] | self._clashes[target[1]]
        valid = [each for each in self._valid if not clashes & each[1]] or self._valid
        for attempt in range(1, _TRIES_FOR_A_VALUE if is_single else _TRIES_FOR_A_PAIR):
            if attempt == 3 or not valid:  # the first value of each axis is its plainest
                other = dict.fromkeys(self._usual, 0)
            else:
                other, _ = self._random.choice(valid)
            if attempt > 3:
                axis = self._random.choice(list(self._usual))
                other = other | dict([self._random.choice(self._usual[axis])])
            yield other | dict(target)

    def run(self, attempt: Callable[[Choice], bool]) -> None:
        """`attempt` tries a case, and says whether it was a valid one."""
        singles = (pair for pair in self._targets if pair[0] == pair[1])
        # Until one valid case is known, a value may fail for another's sake.
        for target in takewhile(lambda _: not self._valid, singles):
            self._seek(target, attempt)
        for a, b in self._targets:
            if not self._unmet[a] & self._bit[b] or a in self.impossible or b in self.impossible:
                continue
            if not self._seek((a, b), attempt) and a == b:
                self.impossible.append(a)
                usual = self._usual[a[0]]
                usual[:] = [each for each in usual if each != a] or usual
            self._meet([a], [b])

    def _seek(self, target: Pair, attempt: Callable[[Choice], bool]) -> bool:
        if choice := next(filter(attempt, self._candidates(target)), None):
            rare = self._rare.intersection(values := [*choice.items()])
            self._meet(rare or values, values)
            self._valid += [] if rare else [(choice, self._bits(values))]
        return bool(choice)

    def _meet(self, values: Collection[Value], others: Collection[Value]) -> None:
        for ours, theirs in (values, self._bits(others)), (others, self._bits(values)):
            for value in ours:
                self._unmet[value] &= ~theirs
