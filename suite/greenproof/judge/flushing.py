"""Tells flushing from a wrong factor. Its limit alone passes any factor on a subnormal value."""

import math
from dataclasses import replace

import torch
from torch import Tensor, finfo

from greenproof.capture.call import HOST
from greenproof.judge import expectation
from greenproof.judge.blocks import Block
from greenproof.judge.judgement import Judgement
from greenproof.limits.arithmetic import Arithmetic
from greenproof.limits.budgets import unit_roundoff
from greenproof.limits.schema import as_real
from greenproof.numerics.measure import ENOUGH_FOR_A_GAIN, common_gain

# Flushing may accompany truncation or a fast function, whose common factors stay below both.
_LEAST_GAIN, _ROUNDOFFS_OF_A_GAIN = 0.01, 16


def _with_flushed_operands(
    block: Block, index: int, precise: Arithmetic, kept: Tensor | None
) -> Tensor:
    call = block.call.map(lambda x: x if x is kept else expectation.flushed(x), HOST)
    anew, is_exact = replace(precise, products=None), expectation.is_exact(call, block.outputs)
    expected = expectation.of(call, block.outputs, anew, exact=is_exact)[index]
    assert expected
    return as_real(expected.value).double().nan_to_num(math.inf)  # far from any number


def is_ruled_out(block: Block, miss: Judgement, precise: Arithmetic) -> bool:
    """Whether the elements that miss are a multiple of the right ones, and no work of flushing."""
    call, index = block.call, block.positions.index(miss.output)
    actual = block.outputs[index]
    if actual is None or miss.expected is None or miss.wrong is None or miss.allowed is None:
        return False
    if not (actual := as_real(actual)).is_floating_point():
        return False
    found, right, allowed = actual.double(), miss.expected.double(), miss.allowed
    missed = miss.wrong & (found != 0) & (found - right).isfinite()
    if missed.count_nonzero() < ENOUGH_FOR_A_GAIN:
        return False
    gain = common_gain(right[missed], (found - right)[missed])
    if abs(gain) <= max(_LEAST_GAIN, _ROUNDOFFS_OF_A_GAIN * unit_roundoff(precise.dtype)):
        return False

    flushed = _with_flushed_operands(block, index, precise, kept=None)
    missed &= (found - flushed).abs() > 2 * allowed
    alternatives, tiny = [flushed, torch.zeros_like(found)], finfo(actual.dtype).tiny
    # A flushed term can look like a factor. These elements show a device that keeps subnormals.
    shows_them_kept = (found.abs() < tiny) | ((flushed - right).abs() > allowed)
    if miss.longest_sum <= 1:  # which loses a subnormal term or two, or else all of its value
        missed &= shows_them_kept | ((found - right).abs() > 2 * tiny)
    else:
        missed &= shows_them_kept
        if len(found[missed].unique()) < ENOUGH_FOR_A_GAIN:  # equal sums have equal errors
            return False
        # A matrix unit may flush its factors, and keep a bias.
        alternatives += [_with_flushed_operands(block, index, precise, x) for x in call.read]
    residual, *distances = (
        (found - each)[missed].norm() for each in ((1 + gain) * right, *alternatives)
    )
    return bool(missed.count_nonzero() >= ENOUGH_FOR_A_GAIN and 2 * residual < min(distances))
