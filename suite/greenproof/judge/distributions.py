"""Judges a random op by the range and the distribution of its draws."""

import math

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.limits.budgets import DRAW
from greenproof.limits.registry import Distribution, NoLimit
from greenproof.numerics.measure import Measurement

_FALSE_ALARM = 1e-12  # the chance that a healthy generator fails one call


def wrong_form(call: Call, draws: Tensor) -> str | None:
    """By the op's meta kernel, which leaves every generator as it is."""
    meta = torch.device("meta")
    call = call.map(lambda tensor: tensor.to(meta), meta)
    try:
        right = (call.with_arguments(device=meta) if "device" in call.named else call).run()[0]
    except (RuntimeError, TypeError):
        return None
    if right is None or (draws.shape, draws.dtype) == (right.shape, right.dtype):
        return None
    found, expected = (f"{t.dtype}{list(t.shape)}" for t in (draws, right))
    return f"gives {found}, expected {expected}"


def measure(call: Call, drawn: Distribution, dtype: torch.dtype) -> Measurement:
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
    return Measurement(distance / allowed, 1, f"{call}: {detail}")
