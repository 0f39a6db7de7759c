"""Tells flushing from a wrong factor. Its limit alone passes any factor on a subnormal value."""

from dataclasses import replace

from torch import finfo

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

    with_zeros = call.map(expectation.flushed, HOST)
    anew, is_exact = replace(precise, products=None), expectation.is_exact(call, block.outputs)
    expected = expectation.of(with_zeros, block.outputs, anew, exact=is_exact)[index]
    assert expected
    flushed = as_real(expected.value).double()
    # A flushed step can give a factor, as in a softmax's sum. These elements show a device that
    # keeps subnormals: they are subnormal, or flushed operands would give others.
    missed &= (found.abs() < finfo(actual.dtype).tiny) | ((flushed - right).abs() > allowed)
    missed &= (found - flushed).abs() > 2 * allowed
    residual, *of_flushing = (
        (found - each)[missed].norm() for each in ((1 + gain) * right, flushed, 0)
    )
    return bool(missed.count_nonzero() >= ENOUGH_FOR_A_GAIN and 2 * residual < min(of_flushing))
