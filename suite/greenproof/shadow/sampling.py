"""Decides which calls are judged: the first of each signature, and ever fewer of its repeats."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_SETTINGS = {bool, int, float, str, torch.dtype, torch.device, torch.memory_format}
_MOST_SIGNATURES = 50_000
_GROWTH = 4  # the calls judged are number 1, 4, 16, 64 and so on
_TRIES = 3  # for a signature none of whose calls could be judged so far


def signature(value: Any) -> Any:
    """All that a kernel may choose its path by."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.storage_offset() % 16, value.is_cpu
    kind = type(value)
    if kind is list or kind is tuple:
        return tuple([signature(item) for item in value])
    if kind is float and not (value * 4 % 1 == 0 and abs(value) <= 64):
        return value > 0, abs(value) > 1e4  # a step size drifts, where an exponent of 0.5 does not
    return value if kind in _SETTINGS else kind


@dataclass(slots=True)
class History:
    calls: int = 0
    due: int = 1
    was_judged: bool = False
    reason: str = ""  # why the latest attempt was skipped
    nonfinite: int = 0  # a bit for each kind of call with a non-finite output that was met

    def take(self) -> bool:
        """Counts a call, and says whether to judge it."""
        self.calls += 1
        if is_due := self.calls >= self.due:
            self.due *= _GROWTH
        return is_due or (not self.was_judged and self.calls <= _TRIES)


class Histories(dict[Hashable, History]):
    def __missing__(self, key: Hashable) -> History:
        if len(self) >= _MOST_SIGNATURES:  # ever new shapes must not fill the memory
            self.clear()
        return self.setdefault(key, History())
