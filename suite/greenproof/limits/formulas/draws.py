"""The distribution of each random op."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes
from greenproof.limits.arithmetic import IN_FORCE, finfo
from greenproof.limits.budgets import DRAW
from greenproof.limits.registry import Distribution, ImpossibleDraw, NoLimit, define, formula
from greenproof.limits.schema import Named, Outputs, either

Sampled = Callable[[Tensor | float], Tensor]  # a parameter's value for each draw that is tested
Law = Callable[[Named, Tensor, Sampled], Distribution]

_MOST_DRAWS = 2**20
UNUSUAL_SEED = 0x9E3779B9  # our draws must not be those of a program's manual_seed(0)
_TAIL = 9  # standard deviations, passed by one normal draw in 10¹⁸


def _places(draws: Tensor) -> Tensor | slice:
    """Of many, one at random in each stretch, and those of the two ends of their range."""
    if (stretch := math.ceil(draws.numel() / _MOST_DRAWS)) <= 1:
        return slice(None)
    count, generator = draws.numel() // stretch, torch.Generator().manual_seed(UNUSUAL_SEED + 1)
    places = stretch * torch.arange(count) + torch.randint(stretch, (count,), generator=generator)
    numbers = draws.float() if draws.element_size() == 1 else draws
    return torch.cat([places, numbers.argmin()[None], numbers.argmax()[None]])  # or of a NaN


def _sampler(draws: Tensor) -> Sampled:
    places = _places(draws)

    def each(value: Tensor | float) -> Tensor:
        values = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        return values.expand(draws.shape).flatten()[places].double()

    return each


def _distribution(names: str) -> Callable[[Law], Law]:
    def register(family: Law) -> Law:
        def of(op: Any, named: Named, outputs: Outputs) -> Distribution:
            draws = axes.first(outputs)
            return family(named, draws, _sampler(draws))

        define(names, distribution=of)
        return family

    return register


@_distribution("rand rand_like uniform")
def _uniform(named: Named, draws: Tensor, each: Sampled) -> Distribution:
    start, end = named.get("from", 0.0), named.get("to", 1.0)
    width = end - start or math.ulp(start)
    return Distribution(each(draws), lambda x: (x - start) / width, each(start), each(end))


@_distribution("normal randn randn_like")
def _normal(named: Named, draws: Tensor, each: Sampled) -> Distribution:
    mean, std = each(named.get("mean", 0.0)), each(named.get("std", 1.0)).clamp(math.ulp(0))
    ends = mean - _TAIL * std, mean + _TAIL * std
    return Distribution(each(draws), lambda x: torch.special.ndtr((x - mean) / std), *ends)


@_distribution("exponential")
def _exponential(named: Named, draws: Tensor, each: Sampled) -> Distribution:
    rate = named["lambd"]
    return Distribution(
        each(draws), lambda x: -torch.expm1(-rate * x), each(0), each(_TAIL**2 / rate)
    )


def _of_discrete(ends: Tensor, chances: Tensor, error: float = 0.0) -> Distribution:
    """A point drawn evenly from each draw's stretch of its distribution function is uniform."""
    generator = torch.Generator().manual_seed(UNUSUAL_SEED)
    within = torch.rand(ends.shape, generator=generator, dtype=torch.float64)
    points = (ends - within * chances).flatten().clamp(0, 1)
    return Distribution(points, lambda x: x, 0 * points, 0 * points + 1, error)


@_distribution("bernoulli")
def _bernoulli(named: Named, draws: Tensor, each: Sampled) -> Distribution:
    chance = each(either(named, "p", "self"))
    drawn = each(draws)
    chances = torch.where(drawn == 1, chance, (drawn == 0) * (1 - chance))
    if (chances <= 0).any():
        raise ImpossibleDraw("a value that has no chance")
    rates = float(drawn.mean()), float(chance.mean())
    return _of_discrete(chances.where(drawn == 0, 1), chances)._replace(rates=rates)


@_distribution("_sample_dirichlet")
def _dirichlet(named: Named, draws: Tensor, each: Sampled) -> Distribution:
    """As Beta draws too. Times a total with a gamma distribution, each part has one."""
    shapes = named["self"].double().expand(draws.shape)
    generator = torch.Generator().manual_seed(UNUSUAL_SEED)
    total = each(torch._standard_gamma(shapes.sum(-1, keepdim=True), generator))
    return Distribution(
        each(draws), lambda x: torch.igamma(each(shapes), total * x.clamp(min=0)), each(0), each(1)
    )


def _integers_of(dtype: torch.dtype) -> int:
    """Where `random_` ends if it is given no end: past the last of the type's exact integers."""
    if dtype.is_floating_point:
        return int(2 / finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1


@_distribution("randint randint_like random")
def _integers(named: Named, draws: Tensor, each: Sampled) -> Distribution:
    end, low = either(named, "high", "to", "n"), each(float(either(named, "low", "from") or 0))
    high = each(float(_integers_of(draws.dtype) if end is None else end))
    return Distribution(each(draws), lambda x: (x.floor() + 1 - low) / (high - low), low, high - 1)


@_distribution("randperm")
def _permutation(named: Named, draws: Tensor, _: Sampled) -> Distribution:
    if (draws.sort()[0].diff() == 0).any():
        raise ImpossibleDraw("a number twice")
    first_half = draws[..., : (draws.shape[-1] + 1) // 2]  # all of any permutation is uniform
    if ((draws < 0) | (draws >= named["n"])).any():
        raise ImpossibleDraw("a number out of range")
    return _integers(named, first_half, _sampler(first_half))


@_distribution("multinomial")
def _categories(named: Named, draws: Tensor, _: Sampled) -> Distribution:
    weights = named["self"].double()[(None,) * (draws.ndim - named["self"].ndim)]
    inside = draws.clamp(0, weights.shape[-1] - 1)
    is_possible = (inside == draws) & (weights.take_along_dim(inside, -1) > 0)
    if not named["replacement"]:
        is_short = (weights > 0).sum(-1, keepdim=True) < draws.shape[-1]
        is_possible |= is_short & (inside == draws)
        is_possible &= (draws.sort()[0].diff() != 0).all(-1, keepdim=True)
        inside = inside[..., :1]  # the later ones have other distributions
    if not is_possible.all():
        raise ImpossibleDraw("a category twice, or one that has no weight")
    chances = weights / weights.sum(-1, keepdim=True)
    ends, widths = (each.take_along_dim(inside, -1) for each in (chances.cumsum(-1), chances))
    return _of_discrete(ends, widths, DRAW * finfo(named["self"].dtype).eps)


def _dropout_mask(op: Any, named: Named, outputs: Outputs) -> Distribution | None:
    if named["train"] is False or (mask := outputs[1]) is None:
        return None
    return _bernoulli({"p": 1 - named["p"]}, mask, _sampler(mask))


@formula("native_dropout", distribution=_dropout_mask, axes=axes.elementwise)
def _dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    """Whatever the mask that the device drew, the output must agree with it."""
    arithmetic = IN_FORCE.get()
    if train is False:
        return [x]
    if (kept := arithmetic.usable_output(1)) is None:
        raise NoLimit("its mask is drawn anew in each call")
    return [x * kept * (0.0 if p == 1 else 1 / (1 - p))]


define("native_dropout_backward", axes=axes.elementwise)
