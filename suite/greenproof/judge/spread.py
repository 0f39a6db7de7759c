"""Tests errors that are within their worst-case bounds against those that rounding really gives.

The formula runs once more for a bound on its systematic errors, and then several times with each
16-bit rounding drawn at random. Each stage is left out where the errors are too small to need it.
"""

from dataclasses import replace

import numpy as np

from greenproof.judge import expectation
from greenproof.judge.blocks import Block
from greenproof.judge.expectation import Expected
from greenproof.judge.statistics import Errors, Excess, Output
from greenproof.limits.arithmetic import Arithmetic, coarsest
from greenproof.limits.budgets import LONGEST_CHAIN, SAMPLES, unit_roundoff
from greenproof.limits.schema import as_real, tensors_in

FEW_SAMPLES = 8  # which settle a clear case


def _is_one_rounding(output: Output, roundoff: float) -> bool:
    """The usual case, in few passes."""
    actual, value = output.actual.double().numpy(), as_real(output.expected.value).numpy()
    with np.errstate(all="ignore"):
        return not (np.abs(actual - value) > roundoff * np.abs(value)).any()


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
        applies = is_lax and not (arithmetic.has_overflowed or arithmetic.has_ties)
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
        roundoff = unit_roundoff(self._dtype)
        larger = (n for n, y in self._outputs.items() if not _is_one_rounding(y, roundoff))
        if not (errors := [e for e in map(self._errors_of, larger) if e.are_unexplained()]):
            return None
        bounds = self._evaluate(replace(self._arithmetic, is_systematic=True))
        for each in errors:
            each.allow(bounds[each.output.number].allowed)
        if not (errors := [each for each in errors if each.are_unexplained()]):
            return None
        noisy = replace(self._arithmetic, noise=np.random.default_rng(0))
        for count in range(SAMPLES if self._is_short else 0):
            if count == FEW_SAMPLES:
                if (found := worst_excess(errors, SAMPLES)).measurement.share < 0.5:
                    return found
                if not (found := worst_excess(errors, FEW_SAMPLES)).measurement.within:
                    return found
            sample = self._evaluate(noisy)
            for each in errors:
                each.add(sample[each.output.number].value)
        return worst_excess(errors, SAMPLES)

    def refuses_zeros(self, number: int) -> bool:
        """By the limit that `excess` has found this output to meet."""
        return number in self._outputs and self._errors_of(number).refuse_zeros(SAMPLES)
