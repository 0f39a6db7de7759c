"""Rounding errors drawn at random, for a formula that is sampled and not bounded."""

import torch
from torch import Tensor

from greenproof.limits.arithmetic import Arithmetic, Shortcut
from greenproof.limits.budgets import MEAN_TRUNCATION, unit_roundoff


def of_a_step(mid: Tensor, radius: Tensor, arithmetic: Arithmetic) -> Tensor:
    """`mid` with an error that is uniform within `radius`.

    Like a real rounding error, it is a sawtooth of the value. So equal and nearly equal values err
    alike, and their errors do not cancel in a sum. Only each tooth's phase is drawn.
    """
    assert arithmetic.noise
    if not arithmetic.coarse:  # the systematic bound holds all errors of wider types
        return mid
    teeth = round(1 / unit_roundoff(arithmetic.dtype))
    place = mid.nan_to_num(0, 0, 0).frexp().mantissa.abs() * teeth + arithmetic.noise.random()
    phases = torch.from_numpy(arithmetic.noise.random(teeth + 1))
    return mid + radius.copysign(mid) * (2 * (place + phases[place.long()]).frac() - 1)


def of_a_constant(mid: Tensor, error: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Its `error` is made or not, and is never larger. A limit allows it about twice."""
    assert arithmetic.noise
    return mid + error * arithmetic.noise.uniform(-0.4, 0.4)


def if_truncated(mid: Tensor, arithmetic: Arithmetic) -> Tensor:
    if arithmetic.noise and arithmetic.admits(Shortcut.TRUNCATION):
        return mid * (1 - MEAN_TRUNCATION * unit_roundoff(arithmetic.dtype))
    return mid
