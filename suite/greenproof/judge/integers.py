"""Judges the indices, counts and flags that a whole function gives, by samples of its rounding."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.capture.function import Function
from greenproof.judge.statistics import Output

_CHOOSERS = "argmax argmin kthvalue max median min sort topk"


@dataclass(frozen=True)
class Choice:
    """The step that chose an output's indices."""

    step: Call
    position: int  # of its operand in a sample, counted from the end


def with_choices(function: Function) -> tuple[Function, dict[int, Choice]]:
    """One that also gives the values among which each output of indices was chosen."""
    steps: dict[int, Call] = {}
    for number, (dtype, _) in enumerate(function.forms):
        step = function.producer(function.results[number])
        while step and step.name in ("_to_copy", "clone", "detach", "alias"):
            step = function.producer(step.args[0])
        is_an_index = dtype in (torch.int64, torch.int32, torch.int16)
        if is_an_index and step and step.name in _CHOOSERS.split() and "dim" in step.named:
            steps[number] = step
    choices = {n: Choice(step, i - len(steps)) for i, (n, step) in enumerate(steps.items())}
    operands = [step.args[0] for step in steps.values()]
    return replace(function, results=function.results + operands) if steps else function, choices


class Range:
    """A count, a flag or a quantised value may be where the samples are, and half as far again."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self._low = self._high = output.expected.value.double()

    def add(self, sample: list[Tensor | None]) -> None:
        values = torch.as_tensor(sample[self.output.number]).double()
        self._low, self._high = self._low.minimum(values), self._high.maximum(values)

    def refused(self, actual: Tensor) -> Tensor:
        reach = (self._high - self._low) / 2
        is_outside = (actual < self._low - reach) | (actual > self._high + reach)
        # float64 cannot tell the largest integers apart.
        return is_outside.where(reach > 0, actual != self.output.expected.value)


class Ties:
    """An index may name any element that rounding could make equal to the right one."""

    def __init__(self, output: Output, choice: Choice, values: Tensor) -> None:
        self.output, self._choice, self._values = output, choice, values.double()
        self._reach = torch.zeros_like(self._values)

    def add(self, sample: list[Tensor | None]) -> None:
        error = (torch.as_tensor(sample[self._choice.position]) - self._values).abs()
        self._reach = self._reach.maximum(error.nan_to_num(0, 0, 0))

    def refused(self, actual: Tensor) -> Tensor:
        named, x, reach = self._choice.step.named, self._values, self._reach
        right, found = self.output.expected.value.long(), actual.long()
        if (dim := named.get("dim")) is None or not x.ndim:
            x, reach, right, found, dim = *map(Tensor.flatten, (x, reach, right, found)), 0
        elif right.ndim < x.ndim:
            right, found = right.unsqueeze(dim), found.unsqueeze(dim)
        inside = found.clamp(0, x.shape[dim] - 1)
        if named.get("sorted") is False:  # the order is free as well
            right, inside = (i.gather(dim, x.gather(dim, i).argsort(dim)) for i in (right, inside))
        (a, b), reaches = ([each.gather(dim, i) for i in (inside, right)] for each in (x, reach))
        is_tied = (
            ((a - b).abs() <= 2 * torch.maximum(*reaches)) | (a == b) | (a.isnan() & b.isnan())
        )
        if named.get("stable"):
            is_tied &= (inside == right) | (torch.maximum(*reaches) > 0)
        are_distinct = (found.sort(dim)[0].diff(dim=dim) != 0).all(dim, keepdim=True)
        is_in_range = (found >= 0) & (found < x.shape[dim])
        return ~(is_tied & are_distinct & is_in_range).reshape(actual.shape)
