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
_UNLIKE_ANY_PROGRAMS = 0x9E3779B9  # a seed, whose draws must not follow those under test
_TAIL = 9  # standard deviations, passed by one normal draw in 10¹⁸


def _sampled(values: Tensor) -> Tensor:
    return values.flatten()[:: 1 + values.numel() // _MOST_DRAWS].double()


def _integers_of(dtype: torch.dtype) -> int:
    """Where `random_` ends if it is given no end: past the last of the type's exact integers."""
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1


def _law(call: Call, draws: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
    """The distribution function and the range, for each sampled draw."""
    name, named = base_name(call.op).removesuffix("_like"), call.named

    def each(value: Tensor | float) -> Tensor:
        return _sampled(torch.as_tensor(value, dtype=torch.float64).expand(draws.shape))

    if name in ("rand", "uniform"):
        start, end = named.get("from", 0.0), named.get("to", 1.0)
        return lambda x: (x - start) / (end - start or math.ulp(start)), each(start), each(end)
    if name in ("randn", "normal"):
        mean, std = each(named.get("mean", 0.0)), each(named.get("std", 1.0)).clamp(math.ulp(0))
        return (
            lambda x: torch.special.ndtr((x - mean) / std),
            mean - _TAIL * std,
            mean + _TAIL * std,
        )
    if name == "exponential":
        rate = named["lambd"]
        return lambda x: -torch.expm1(-rate * x), each(0), each(_TAIL**2 / rate)
    if name in ("bernoulli", "native_dropout"):
        p = each(named["p"] if "p" in named else named["self"])
        chance = p if name == "bernoulli" else 1 - p  # of a 1
        lowest, highest = (chance == 1).double(), (chance > 0).double()
        return lambda x: (x >= 0) * (1 - chance) + (x >= 1) * chance, lowest, highest
    if name == "_sample_dirichlet":  # as Beta draws too. Times a gamma total, each part is gamma.
        shapes, generator = (
            named["self"].double(),
            torch.Generator().manual_seed(_UNLIKE_ANY_PROGRAMS),
        )
        total = each(torch._standard_gamma(shapes.sum(-1, keepdim=True), generator))
        return lambda x: torch.igamma(each(shapes), total * x.clamp(min=0)), each(0), each(1)
    if name in ("randint", "random", "randperm"):
        end = either(named, "high", "to", "n")
        low = each(float(either(named, "low", "from") or 0))
        high = each(float(_integers_of(draws.dtype) if end is None else end))
        return lambda x: (x.floor() + 1 - low) / (high - low), low, high - 1
    raise NoLimit("its distribution is not known")


def wrong_form(call: Call, draws: Tensor) -> Measurement | None:
    """By the op's meta kernel, which leaves every generator as it is."""
    meta = torch.device("meta")
    call = call.map(lambda tensor: tensor.to(meta), meta)
    try:
        right = (call.with_arguments(device=meta) if "device" in call.named else call).run()[0]
    except (RuntimeError, TypeError):
        return None
    if (draws.shape, draws.dtype) == (right.shape, right.dtype):
        return None
    found, expected = (f"{t.dtype}{list(t.shape)}" for t in (draws, right))
    return Measurement(math.inf, 1, f"{call} gives {found}, expected {expected}")


def _distance(call: Call, above: Tensor, below: Tensor, rounding: float) -> Measurement:
    """From the distribution function just above and below each of the sorted draws."""
    count = len(above)
    ranks = torch.arange(count, dtype=torch.float64) / count
    distance = float((ranks + 1 / count - above).maximum(below - ranks).max().clamp(min=0))
    allowed = math.sqrt(math.log(2 / _FALSE_ALARM) / (2 * count)) + rounding
    detail = f"its draws are {distance:.2g} from their distribution, allowed {allowed:.2g}"
    return Measurement(distance / allowed, 1, f"{call}: {detail}")


def _of_categories(call: Call, draws: Tensor) -> Measurement:
    weights, inside = call.args[0].double(), draws.clamp(0, call.args[0].shape[-1] - 1)
    is_possible = (inside == draws) & (weights.gather(-1, inside) > 0)
    if not call.named["replacement"]:
        is_short = (weights > 0).sum(-1, keepdim=True) < draws.shape[-1]
        is_possible |= is_short & (inside == draws)
        is_possible &= (draws.sort()[0].diff() != 0).all(-1, keepdim=True)
        inside = inside[..., :1]  # the later ones have other distributions
    if not is_possible.all():
        return Measurement(math.inf, 1, f"{call} drew a category twice, or one that has no weight")
    # A point drawn evenly from each category's stretch of the distribution function is uniform.
    chances = weights / weights.sum(-1, keepdim=True)
    within = torch.rand(
        inside.shape,
        generator=torch.Generator().manual_seed(_UNLIKE_ANY_PROGRAMS),
        dtype=torch.float64,
    )
    points = chances.cumsum(-1).gather(-1, inside) - within * chances.gather(-1, inside)
    points = points.flatten().sort()[0]
    return _distance(call, points, points, HALF * torch.finfo(call.args[0].dtype).eps)


def measure(call: Call, draws: Tensor) -> Measurement:
    """The Kolmogorov-Smirnov distance, limited by the Dvoretzky-Kiefer-Wolfowitz inequality."""
    if draws.is_complex():
        raise NoLimit("complex arithmetic has no limit")
    if not draws.numel():
        return Measurement(0, 1, f"{call}: empty")
    if base_name(call.op) == "multinomial":
        return _of_categories(call, draws)
    distribution, low, high = _law(call, draws)
    x = _sampled(draws)
    rounding = HALF * torch.finfo(draws.dtype).eps if draws.is_floating_point() else 2.0**-50
    size = low.abs().maximum(high.abs())
    if not size.isfinite().all():
        raise NoLimit("a parameter of its distribution is not finite")
    blur = rounding * size.clamp(min=2.0**-14)
    is_inside = (low - blur <= x) & (x <= high + blur)
    if not is_inside.all():
        drawn, start, end = (float(each[~is_inside][0]) for each in (x, low, high))
        return Measurement(math.inf, 1, f"{call} drew {drawn:g}, outside [{start:g}, {end:g}]")
    if base_name(call.op) == "randperm" and len(x.unique()) < len(x):
        return Measurement(math.inf, 1, f"{call} drew a number twice")
    blurred = rounding * x.abs() + 2.0**-24 * size.clamp(min=2.0**-126)
    above, below = (distribution(x + sign * blurred).sort()[0] for sign in (1, -1))
    return _distance(call, above, below, rounding)
