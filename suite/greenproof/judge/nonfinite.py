"""Where a result may differ from the right one in being NaN or infinite."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.judge import expectation
from greenproof.judge.expectation import Expected
from greenproof.judge.statistics import Output
from greenproof.limits import registry, schema
from greenproof.limits.arithmetic import Arithmetic, Shortcut, finfo
from greenproof.limits.registry import Trait


def _are_swapped(actual: Tensor, value: Tensor) -> Tensor:
    """Neither is a number, and at least one is NaN."""
    return ~actual.isfinite() & ~value.isfinite() & (actual.isnan() | value.isnan())


def beyond_the_type(
    actual: Tensor, expected: Expected, dtype: torch.dtype, arithmetic: Arithmetic
) -> Expected:
    """A result past the type's largest number is an infinity, and one near it may be."""
    (value, allowed), kind = expected, finfo(dtype)
    overflows = value.abs() - allowed > kind.max * (1 + kind.eps)
    is_open = (value.abs() + allowed >= kind.max) & (actual == value.sign() * math.inf)
    if arithmetic.admits(Shortcut.OVERFLOW):
        is_open |= overflows & (actual == value.sign() * kind.max)
    is_open &= value.isfinite() | (dtype.itemsize == 1)  # a float8 may have no infinity
    allowed = allowed.where(~is_open, math.inf)
    return Expected(value.where(~overflows, value * math.inf), allowed)


def _is_one_step(call: Call) -> bool:
    has_a_rule = registry.definition(call.op).rule is not None
    return schema.has_tag(call.op, "pointwise") and has_a_rule and not call.has(Trait.REORDERS)


def _must_stay_infinite(call: Call, value: Tensor, arithmetic: Arithmetic) -> Tensor | bool:
    """Where no order of evaluation makes NaN of it: in a single step, and under a mask."""
    if arithmetic.has_overflowed or any(x.is_complex() for x in call.tensors):
        return False
    if call.has(Trait.CARRIES_MASKS):
        return (value == -math.inf) & all(x.isfinite().all() for x in call.values_read[1:])
    is_floored = call.named.get("rounding_mode") == "floor"  # through a remainder, which is NaN
    if is_floored or not _is_one_step(call):
        return False
    is_basic = call.has(Trait.CARRIES_NAN)  # a sum, product or quotient, which has no fast form
    stays = value.isinf() & (is_basic or not arithmetic.admits(Shortcut.FAST_FUNCTIONS))
    tiny, numbers = finfo(arithmetic.dtype).tiny, (x for x in call.args if isinstance(x, float))
    for operand in *call.values_read, *numbers:  # it or its reciprocal may be flushed: 0 × ∞
        size = torch.as_tensor(operand, dtype=torch.float64).abs()
        stays &= (size == 0) | size.isinf() | ((size >= tiny) & (size <= 1 / tiny))
    return stays


def may_differ(call: Call, actual: Tensor, value: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Reordered arithmetic may swap an infinity and NaN, and shortcuts may make or lose one."""
    is_lost, admits = ~actual.isfinite(), arithmetic.admits
    is_open = _are_swapped(actual, value)
    if (is_open & ~value.isnan()).any():
        is_open &= ~torch.as_tensor(_must_stay_infinite(call, value, arithmetic))
    carries_nan = call.has(Trait.CARRIES_NAN) and call.named.get("alpha") != 0  # or BLAS skips it
    if admits(Shortcut.LOST_NAN) and not carries_nan:
        is_open |= value.isnan()
    exponent = call.named.get("exponent")
    if admits(Shortcut.FAST_FUNCTIONS) and isinstance(exponent, float) and abs(exponent) == 0.5:
        is_open |= (call.args[0] == 0) | (call.args[0] == -math.inf)  # where a root differs from it
    if admits(Shortcut.TRANSFORMS) and call.has(Trait.CONVOLUTION) and call.has(Trait.LINEAR):
        is_open |= is_lost & (not all(t.isfinite().all() for t in call.tensors))
    if (
        admits(Shortcut.OVERFLOW)
        and schema.has_tag(call.op, "pointwise")
        and not _is_one_step(call)
    ):
        is_open |= is_lost & value.isfinite() & (4 * value.abs() > finfo(arithmetic.dtype).max)
    return is_open


def unsaturated(actual: Tensor, value: Tensor) -> Tensor:
    """Past its end, a float8 may saturate or be NaN. Neither is an error, and this gives NaN."""
    if not actual.is_floating_point() or actual.element_size() > 1 or actual.shape != value.shape:
        return actual
    found, most = actual.float(), finfo(actual.dtype).max
    is_saturated = (value.abs() > most) & (found == value.sign() * most)
    return found.masked_fill(is_saturated, math.nan).to(actual.dtype)


def _is_spoilt(x: Tensor) -> bool:
    """By NaN or +∞, of which another order of evaluation may make the other. −∞ is a mask."""
    return x.is_floating_point() and not (x.double() < math.inf).all()


def _on_the_host(call: Call, output: Output) -> Tensor | None:
    """By torch's own kernels, in the function's own types."""
    with suppress(RuntimeError):  # the host lacks an op in this type
        own = expectation.on_the_host(call)[output.number]
        return own if own is None else own.double()
    return None


def _is_as_on_the_host(call: Call, output: Output) -> Tensor | bool:
    """Some of torch's own ops make NaN of −∞, as `var_mean` and `//` do."""
    own = _on_the_host(call, output)
    return own is not None and own.isclose(output.actual.double(), equal_nan=True)


def is_finite_on_the_host(call: Call, output: Output) -> bool:
    """Wherever the right result is. An overflow is then harmless, as that of a mask's fill is."""
    own = _on_the_host(call, output)
    return own is not None and own.isfinite().equal(output.expected.value.isfinite())


def lost_by_a_function(call: Call, output: Output, reach: Callable[[], Tensor]) -> Tensor:
    """Where it may not differ so, and does. `reach` gives the sizes that rounding could."""
    actual, value = output.actual.double(), output.expected.value.double()
    most = finfo(output.actual.dtype).max
    overflows = actual == value.sign() * math.inf
    if (overflows & (value.abs() <= most)).any():
        overflows &= (value.abs() > most) | (reach() > most)
    is_in_range = actual.isfinite() & (value.abs() <= 2 * most)
    lost = ~(is_in_range | overflows | (value.isnan() & actual.isnan()))
    swapped = lost & _are_swapped(actual, value.masked_fill(value.abs() > most, math.inf))
    if not swapped.any():
        return lost
    may_swap = output.actual.element_size() == 1 or any(map(_is_spoilt, call.tensors))
    return lost & ~(swapped & (may_swap or _is_as_on_the_host(call, output)))
