"""Tests errors that are within their worst-case bounds against those that rounding really gives.

The formula runs once more for a bound on its systematic errors, and then several times with each
16-bit rounding drawn at random. Each stage is left out where the errors are too small to need it.
"""

from dataclasses import replace

import numpy as np
import torch

from greenproof.judge import expectation
from greenproof.judge.blocks import Block
from greenproof.judge.expectation import Expected
from greenproof.judge.statistics import Errors, Excess, Output
from greenproof.limits.arithmetic import Arithmetic, coarsest, finfo
from greenproof.limits.budgets import LONGEST_CHAIN, SAMPLES, unit_roundoff
from greenproof.limits.schema import as_real, tensors_in

FEW_SAMPLES = 8  # which settle a clear case
# So many samples pass a result within this share of its limit. They overestimate a deviation by
# its inverse with a chance of 6 and of 220 in a million.
_CLEARLY_WITHIN = {4: 1 / 3, FEW_SAMPLES: 1 / 2}


def _is_one_rounding(output: Output, dtype: torch.dtype) -> bool:
    """The usual case, in few passes."""
    actual, value = output.actual.double().numpy(), as_real(output.expected.value).numpy()
    least = finfo(dtype).tiny * finfo(dtype).eps
    with np.errstate(all="ignore"):
        return not (np.abs(actual - value) > unit_roundoff(dtype) * np.abs(value) + least).any()


def worst_excess(errors: list[Errors], samples: int) -> Excess:
    return max((each.excess(samples) for each in errors), key=lambda e: e.measurement.share)


class Spread:
    def __init__(self, block: Block, arithmetic: Arithmetic, outputs: list[Output]) -> None:
        self._block, self._arithmetic = block, arithmetic
        self._dtype = arithmetic.dtype
        if block.call.op.namespace != "aten":  # whose steps have types of their own
            tensors = tensors_in(block.outputs) + block.call.tensors
            self._dtype = coarsest(frozenset(each.dtype for each in tensors))
        self._is_short = self._dtype.itemsize <= 2
        is_lax = self._is_short or arithmetic.longest_sum > LONGEST_CHAIN
        # A few samples may all miss a jump that the device's rounding meets.
        may_jump = arithmetic.has_ties and self._is_short
        applies = is_lax and not (arithmetic.has_overflowed or may_jump)
        floats = (y for y in outputs if applies and y.actual.is_floating_point())
        self._outputs = {y.number: y for y in floats if y.actual.numel()}
        self._errors: dict[int, Errors] = {}

    def _errors_of(self, number: int) -> Errors:
        if number not in self._errors:
            kept = self._block.kept.get(number)
            self._errors[number] = Errors(self._outputs[number], self._dtype, kept)
        return self._errors[number]

    def _evaluate(self, arithmetic: Arithmetic) -> dict[int, Expected]:
        found = expectation.of(self._block.call, self._block.outputs, arithmetic, exact=False)
        return {number: each for number, each in enumerate(found) if each}

    def excess(self) -> Excess | None:
        """None if the errors need no chance to explain them."""
        larger = (n for n, y in self._outputs.items() if not _is_one_rounding(y, self._dtype))
        if not (errors := [e for e in map(self._errors_of, larger) if e.are_unexplained()]):
            return None
        bounds = self._evaluate(replace(self._arithmetic, is_systematic=True))
        for each in errors:
            each.allow(bounds[each.output.number].allowed)
        if not (errors := [each for each in errors if each.are_unexplained()]):
            return None
        noisy = replace(self._arithmetic, noise=np.random.default_rng(0))
        for count in range(SAMPLES if self._is_short else 0):
            clearly = _CLEARLY_WITHIN.get(count)
            if clearly and (found := worst_excess(errors, SAMPLES)).measurement.share < clearly:
                return found
            if (
                count == FEW_SAMPLES
                and not (found := worst_excess(errors, count)).measurement.within
            ):
                return found
            sample = self._evaluate(noisy)
            for each in errors:
                each.add(sample[each.output.number].value)
        return worst_excess(errors, SAMPLES)

    def refuses_zeros(self, number: int) -> bool:
        """By the limit that `excess` has found this output to meet."""
        return number in self._outputs and self._errors_of(number).refuse_zeros(SAMPLES)
