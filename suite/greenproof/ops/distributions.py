"""Judges a random op by the range and the distribution of its draws."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from greenproof.bounds import NoLimit
from greenproof.bounds.schema import either
from greenproof.numerics.limits import HALF
from greenproof.numerics.measure import Measurement
from greenproof.ops.call import Call, base_name

_FALSE_ALARM = 1e-12  # the chance that a healthy generator fails one call
_MOST_DRAWS = 2**20
_TAIL = 9  # standard deviations, passed by one normal draw in 10¹⁸


def _law(call: Call, x: Tensor) -> tuple[Callable[[Tensor], Tensor], float, float]:
    """The distribution function, and the range."""
    name, named = base_name(call.op).removesuffix("_like"), call.named
    if any(isinstance(named.get(each), Tensor) for each in ("mean", "std", "p", "high")):
        raise NoLimit("each of its draws has a distribution of its own")
    if name in ("rand", "uniform"):
        low, high = named.get("from", 0.0), named.get("to", 1.0)
        return lambda x: (x - low) / (high - low or math.ulp(low)), low, high
    if name in ("randn", "normal"):
        mean, std = named.get("mean", 0.0), named.get("std", 1.0) or math.ulp(0)
        return (
            lambda x: torch.special.ndtr((x - mean) / std),
            mean - _TAIL * std,
            mean + _TAIL * std,
        )
    if name == "exponential":
        return lambda x: -torch.expm1(-named["lambd"] * x), 0, _TAIL**2 / named["lambd"]
    if name in ("bernoulli", "native_dropout") and "p" in named:
        chance = named["p"] if name == "bernoulli" else 1 - named["p"]  # of a 1
        return lambda x: (x >= 0) * (1 - chance) + (x >= 1) * chance, 0, 1
    low = either(named, "low", "from") or 0
    if name in ("randint", "random", "randperm") and (high := either(named, "high", "to", "n")):
        return lambda x: (x.floor() + 1 - low) / (high - low), low, high - 1
    raise NoLimit("a random draw")


def _of_categories(call: Call, draws: Tensor) -> Measurement:
    """Each draw must be possible. Too few are drawn from each distribution to test its shape."""
    weights, inside = call.args[0], draws.clamp(0, call.args[0].shape[-1] - 1)
    is_possible = (inside == draws) & (weights.gather(-1, inside) > 0)
    if not call.named["replacement"]:
        is_short = (weights > 0).sum(-1, keepdim=True) < draws.shape[-1]
        is_possible |= is_short & (inside == draws)
        is_possible &= (draws.sort()[0].diff() != 0).all(-1, keepdim=True)
    if is_possible.all():
        return Measurement(0, 1, f"{call}: each draw is possible")
    return Measurement(math.inf, 1, f"{call} drew a category twice, or one that has no weight")


def measure(call: Call, draws: Tensor) -> Measurement:
    """The Kolmogorov-Smirnov distance, limited by the Dvoretzky-Kiefer-Wolfowitz inequality."""
    if draws.is_complex():
        raise NoLimit("complex arithmetic has no limit")
    if not draws.numel():
        return Measurement(0, 1, f"{call}: empty")
    if base_name(call.op) == "multinomial":
        return _of_categories(call, draws)
    distribution, low, high = _law(call, draws)
    x = draws.flatten()[:: 1 + draws.numel() // _MOST_DRAWS].double().sort()[0]
    rounding = HALF * torch.finfo(draws.dtype).eps if draws.is_floating_point() else 2.0**-50
    blur = rounding * max(abs(low), abs(high), 2.0**-14)
    for end in float(x[0]), float(x[-1]):
        if not low - blur <= end <= high + blur:
            return Measurement(math.inf, 1, f"{call} drew {end:g}, outside [{low:g}, {high:g}]")
    if base_name(call.op) == "randperm" and len(x.unique()) < len(x):
        return Measurement(math.inf, 1, f"{call} drew a number twice")
    ranks = torch.arange(len(x), dtype=torch.float64) / len(x)
    blurred = rounding * x.abs() + 2.0**-24 * max(abs(low), abs(high))
    above = ranks + 1 / len(x) - distribution(x + blurred)
    distance = float(above.maximum(distribution(x - blurred) - ranks).max().clamp(min=0))
    allowed = math.sqrt(math.log(2 / _FALSE_ALARM) / (2 * len(x))) + rounding
    detail = f"its draws are {distance:.2g} from their distribution, allowed {allowed:.2g}"
    return Measurement(distance / allowed, 1, f"{call}: {detail}")
