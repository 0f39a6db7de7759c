"""Decides which calls are judged: the first of each signature, and ever fewer of its repeats."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_SETTINGS = {bool, int, str, type(None), torch.dtype, torch.device, torch.memory_format}
_MOST_SIGNATURES = 50_000
_GROWTH = 16  # the calls judged are number 1, 16, 256 and so on
_TRIES = 3  # for a signature none of whose calls could be judged so far


def signature(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """All that a kernel may choose its path by."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SETTINGS:
            found.append(value)
        elif kind is float:  # a step size drifts, where an exponent of 0.5 does not
            is_round = value * 4 % 1 == 0 and abs(value) <= 64
            is_special = is_round or not math.isfinite(value)
            found.append(str(value) if is_special else (value > 0, round(math.log10(abs(value)))))
        elif kind is list or kind is tuple:
            found.append(signature(value))
        elif not isinstance(value, Tensor):
            found.append(kind.__qualname__)  # the class would keep the program's globals alive
        elif value.layout is not torch.strided or value.is_nested:
            found += value.device, value.layout
        else:
            found += value.device, value.dtype, value.shape, value.stride()
            found += value.storage_offset() % 16, value.is_conj(), value.is_neg()
    return tuple(found)


@dataclass(slots=True)
class Backoff:
    growth: int
    always: int = 1  # how many calls at the start are all judged
    count: int = 0
    due: int = 1

    def take(self) -> bool:
        """Counts a call, and says whether to judge it."""
        self.count += 1
        if is_due := self.count >= self.due:
            self.due = self.count + 1 if self.count < self.always else self.count * self.growth
        return is_due

    def hasten(self) -> None:
        """After a call that showed little, as one whose result is all zeros."""
        self.due = min(self.due, 2 * self.count)


@dataclass(slots=True)
class History:
    """Of the calls with one signature."""

    name: str
    elsewhere: str = ""  # their device, if it is not the watched one
    arithmetic_size: int = 0
    reads_what_it_writes: bool = False
    updates_its_first: bool = False  # and no other argument
    must_wait: bool = False  # before its result can be read
    may_make_nonfinite: bool = True
    is_foreach: bool = False
    is_hopeless: bool = False
    was_judged: bool = False
    was_shown: bool = False  # judged on a result that was not all zeros
    reason: str = ""  # why the latest attempt was skipped
    uninformative: int = 0  # the calls that were skipped since their values left nothing to judge
    calls: Backoff = field(default_factory=lambda: Backoff(_GROWTH))
    # Of the calls with a NaN or an infinity in an output, by the kinds in inputs and outputs.
    nonfinite: dict[Hashable, Backoff] = field(
        default_factory=lambda: defaultdict(lambda: Backoff(2, 4))
    )

    def is_worth_another_try(self) -> bool:
        return not self.was_judged and self.calls.count <= _TRIES


class Histories(dict[Hashable, History]):
    def add(self, key: Hashable, history: History) -> History:
        if len(self) >= _MOST_SIGNATURES:  # ever new shapes must not fill the memory
            self.clear()
        return self.setdefault(key, history)
