"""Rounding errors drawn at random, for a formula that is sampled and not bounded."""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from greenproof.limits.arithmetic import Arithmetic, Shortcut
from greenproof.limits.budgets import MEAN_TRUNCATION, unit_roundoff

_MANTISSA = 2**20  # the values of its bits in the upper half of a float64
_MOST_TEETH = 2**10  # in a binade, as float16 has
# A step takes its phases from a random place in this, which is faster than to draw them.
_PHASES = np.random.default_rng(0).integers(_MANTISSA, size=2**18)
# A uniform draw within this share of an error has a deviation of 1/t of it, at the least t.
_ONCE = math.sqrt(3) / 6.5


@cache
def _sawtooth(dtype: torch.dtype) -> tuple[NDArray[np.float64], int]:
    """One tooth, which rises from −1 to 1 between two numbers of the type, and its length."""
    width = round(_MANTISSA * 2 * unit_roundoff(dtype))
    return (np.arange(width) + 0.5) * (2 / width) - 1, width


def _factor(arithmetic: Arithmetic) -> float:
    return 1 if arithmetic.magnification is None else arithmetic.magnification


def of_a_step(mid: Tensor, radius: Tensor, arithmetic: Arithmetic) -> Tensor:
    """`mid` with an error that is uniform within `radius`.

    Like a real rounding error, it is a sawtooth of the value. So equal and nearly equal values err
    alike, and their errors do not cancel in a sum. Only each tooth's phase is drawn.
    """
    assert arithmetic.noise
    # For a single op, the systematic bound holds all errors of wider types.
    if arithmetic.magnification == 0 or not (arithmetic.coarse or arithmetic.is_estimate):
        return mid
    if not arithmetic.coarse:
        share = torch.as_tensor(arithmetic.noise.uniform(-1, 1, mid.shape))
        return torch.addcmul(mid, radius, share, value=_factor(arithmetic))
    sawtooth, width = _sawtooth(arithmetic.dtype)
    phases = _PHASES[int(arithmetic.noise.random() * (len(_PHASES) - _MOST_TEETH - 2)) :]
    place = (mid.numpy().view(np.int64) >> 32) & (_MANTISSA - 1)
    place += phases.item(0) % width
    place += phases[1:].take(place // width)
    share = torch.as_tensor(sawtooth.take(place & (width - 1)))
    return torch.addcmul(mid, radius.copysign(mid), share, value=_factor(arithmetic))


def of_a_constant(mid: Tensor, error: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Its `error` is made or not, and is never larger. A limit allows it about twice."""
    assert arithmetic.noise
    return mid + error * (arithmetic.noise.uniform(-0.4, 0.4) * _factor(arithmetic))


def of_a_common_addend(mid: Tensor, addend: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Numbers of one binade lie on one grid. Adding the same to each rounds the same off them all.

    That is at most half a step of the grid, and at most the addend.
    """
    assert arithmetic.noise
    if addend.numel() == mid.numel() or not (arithmetic.magnification and arithmetic.coarse):
        return mid
    half_a_step = torch.ldexp(torch.full_like(mid, arithmetic.coarse / 2), mid.frexp().exponent)
    share = torch.as_tensor(arithmetic.noise.uniform(-_ONCE, _ONCE, addend.shape))
    return torch.addcmul(mid, half_a_step.minimum(addend.abs()), share, value=_factor(arithmetic))


def if_truncated(mid: Tensor, arithmetic: Arithmetic) -> Tensor:
    if arithmetic.noise and arithmetic.admits(Shortcut.TRUNCATION):
        return mid * (1 - MEAN_TRUNCATION * unit_roundoff(arithmetic.dtype) * _factor(arithmetic))
    return mid


def on_a_grid(mid: Tensor, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    """Rounding makes near values equal, which decides a choice among them. Noise never does."""
    if (mid.to(dtype) == mid).all():  # as an input is
        return mid
    mantissa, exponent = mid.frexp()
    step = unit_roundoff(dtype) * _factor(arithmetic)
    return torch.ldexp((mantissa / step).round() * step, exponent)
