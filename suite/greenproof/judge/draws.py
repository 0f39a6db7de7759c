"""Judges a random op by the range and the distribution of its draws."""

import math

import numpy as np
import torch

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.limits import registry
from greenproof.limits.budgets import DRAW, U
from greenproof.limits.registry import Distribution, ImpossibleDraw, NoLimit, UnknownOp
from greenproof.limits.schema import tensors_in
from greenproof.numerics.measure import Measurement

_FALSE_ALARM = 1e-12  # the chance that a healthy generator fails one call


def _rate(call: Call, count: int, found: float, chance: float, rounding: float) -> Measurement:
    """By Chernoff's bound, which is far sharper for a rare event, as a dropped element is."""
    nearest = min(max(found, chance - rounding), chance + rounding)
    pairs = (found, nearest), (1 - found, 1 - nearest)
    divergence = sum(q * math.log(q / p) for q, p in pairs if q and p)
    detail = f"{call}: {found:.3%} of its draws are 1, and their chance is {chance:.3%}"
    return Measurement(count * divergence / math.log(2 / _FALSE_ALARM), 1, detail)


def _distance(call: Call, drawn: Distribution, dtype: torch.dtype) -> Measurement:
    """The Kolmogorov-Smirnov distance, limited by the Dvoretzky-Kiefer-Wolfowitz inequality."""
    x, low, high = drawn.draws, drawn.lowest, drawn.highest
    rounding = DRAW * torch.finfo(dtype).eps if dtype.is_floating_point else 2.0**-50
    size = low.abs().maximum(high.abs())
    if not size.isfinite().all():
        raise NoLimit("a parameter of its distribution is not finite")
    blur = rounding * size.clamp(min=2.0**-14)
    is_inside = (low - blur <= x) & (x <= high + blur)
    if not is_inside.all():
        value, start, end = (float(each[~is_inside][0]) for each in (x, low, high))
        return Measurement(math.inf, 1, f"{call} drew {value:g}, outside [{start:g}, {end:g}]")
    blurred = rounding * x.abs() + 2.0**-24 * size.clamp(min=2.0**-126)
    above, below = (np.sort(drawn.cumulative(x + sign * blurred).numpy()) for sign in (1, -1))
    count = len(x)
    ranks = np.arange(count) / count
    distance = max(float(np.maximum(ranks + 1 / count - above, below - ranks).max()), 0)
    allowed = math.sqrt(math.log(2 / _FALSE_ALARM) / (2 * count)) + rounding + drawn.error
    detail = f"its draws are {distance:.2g} from their distribution, allowed {allowed:.2g}"
    found = Measurement(distance / allowed, 1, f"{call}: {detail}")
    if drawn.rates and not (rate := _rate(call, count, *drawn.rates, rounding + U)).within:
        return max(found, rate, key=lambda each: each.share)
    return found


def measure(recording: Recording) -> Measurement:
    call, draws = recording.call, tensors_in(recording.outputs)[-1]
    if not ((family := registry.definition(call.op).distribution) or registry.has_formula(call.op)):
        raise UnknownOp("its distribution is not known")
    if draws.is_complex():
        raise NoLimit("complex draws have no limit")
    try:
        if family and draws.numel() and (drawn := family(call.op, call.named, recording.outputs)):
            return _distance(call, drawn, draws.dtype)
    except ImpossibleDraw as what:
        return Measurement(math.inf, 1, f"{call} drew {what}")
    return Measurement(0, 1, f"{call} draws nothing")
