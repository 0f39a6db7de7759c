"""Rounding errors drawn at random, for a formula that is sampled and not bounded."""

import numpy as np
import torch
from torch import Tensor

from greenproof.limits.arithmetic import Arithmetic, Shortcut
from greenproof.limits.budgets import MEAN_TRUNCATION, unit_roundoff

_MANTISSA = 2**20  # the values of its bits in the upper half of a float64


def of_a_step(mid: Tensor, radius: Tensor, arithmetic: Arithmetic) -> Tensor:
    """`mid` with an error that is uniform within `radius`.

    Like a real rounding error, it is a sawtooth of the value. So equal and nearly equal values err
    alike, and their errors do not cancel in a sum. Only each tooth's phase is drawn.
    """
    assert arithmetic.noise
    if not arithmetic.coarse:  # the systematic bound holds all errors of wider types
        return mid
    teeth = round(0.5 / unit_roundoff(arithmetic.dtype))  # in a binade
    width = _MANTISSA // teeth
    place = (mid.numpy().view(np.int64) >> 32).astype(np.int32) & (_MANTISSA - 1)
    place += int(arithmetic.noise.integers(width))
    phases = arithmetic.noise.integers(width, size=teeth + 1, dtype=np.int32)
    place = (place + phases.take(place // width)) & (width - 1)
    share = torch.as_tensor((place + 0.5) * (2 / width) - 1)
    return torch.addcmul(mid, radius.copysign(mid), share)


def of_a_constant(mid: Tensor, error: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Its `error` is made or not, and is never larger. A limit allows it about twice."""
    assert arithmetic.noise
    return mid + error * arithmetic.noise.uniform(-0.4, 0.4)


def if_truncated(mid: Tensor, arithmetic: Arithmetic) -> Tensor:
    if arithmetic.noise and arithmetic.admits(Shortcut.TRUNCATION):
        return mid * (1 - MEAN_TRUNCATION * unit_roundoff(arithmetic.dtype))
    return mid
