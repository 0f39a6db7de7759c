"""Statistics of one output's errors, and their limits from samples of right roundings.

docs/tolerances.md derives the threshold.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.judge.expectation import Expected
from greenproof.judge.judgement import Statistic
from greenproof.limits.arithmetic import finfo
from greenproof.limits.budgets import (
    FALSE_ALARM_OF_A_TEST,
    NEGLIGIBLE_IN_FLOAT32,
    SHARED_ROUNDINGS,
    unit_roundoff,
)
from greenproof.limits.schema import as_real
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement

Tile = tuple[int, int]  # rows and columns

_TILE = 16
_LEAST_FILL, _MASKS = 100, 2  # which may have been added up


def threshold(samples: int, count: int, false_alarm: float = FALSE_ALARM_OF_A_TEST) -> float:
    """For the largest of `count` statistics, in deviations that so many samples have estimated.

    Student's t with n degrees of freedom is beyond ±t with a chance below (1 + t²/n)^(−n/2).
    """
    freedom = samples - 1
    return math.sqrt(freedom * ((false_alarm / count) ** (-2 / freedom) - 1))


class Output(NamedTuple):
    what: str
    number: int  # among the block's outputs
    actual: Tensor
    expected: Expected


class Excess(NamedTuple):
    """The statistic of an output that is nearest to its limit, or furthest beyond it."""

    measurement: Measurement
    number: int
    wrong: Tensor
    statistic: Statistic


@dataclass
class _Moments:
    """Of a statistic, over the samples."""

    count: int = 0
    total: Tensor | float = 0.0
    squares: Tensor | float = 0.0
    # Of magnified samples, the ends that they reached, since a jump does not scale with its cause.
    ends: tuple[Tensor, Tensor] | None = None
    magnification: float = 1

    def add(self, sample: Tensor, magnification: float = 1) -> None:
        """`sample` has been scaled back already."""
        self.count, self.total = self.count + 1, sample + self.total
        self.squares = sample.square() + self.squares
        if magnification > 1:
            low, high = self.ends or (sample, sample)
            self.ends, self.magnification = (
                (low.minimum(sample), high.maximum(sample)),
                magnification,
            )

    def mean_and_reach(self, samples: int) -> tuple[Tensor, Tensor]:
        """With the threshold for that many. A sample that is not finite leaves no limit."""
        mean = torch.as_tensor(self.total / max(self.count, 1), dtype=torch.float64)
        variance = (self.squares - self.count * mean.square()) / max(self.count - 1, 1)
        reach = threshold(samples, mean.numel()) * variance.clamp(min=0).sqrt()
        if self.ends:
            furthest = (mean - self.ends[0]).maximum(self.ends[1] - mean)
            reach = reach.maximum(furthest * self.magnification)
        return mean.nan_to_num(0, 0, 0), reach.nan_to_num(math.inf, math.inf)


def _sums(x: Tensor, tile: Tile) -> Tensor:
    if tile[0] not in (1, len(x)) or tile[1] not in (1, x.shape[1]):
        return functional.avg_pool2d(x[None], tile, ceil_mode=True, divisor_override=1)[0]
    return x.sum([axis for axis in (0, 1) if tile[axis] > 1], keepdim=True)  # which is faster


def _typical(sizes: Tensor) -> Tensor:
    """The median, without zeros and a mask's fill value: a large one that many elements share."""
    has_zeros, sizes = not sizes.all(), sizes.masked_select((sizes > 0) & (sizes < math.inf))
    for _ in range(_MASKS):
        if len(sizes) and (largest := sizes.max()) >= _LEAST_FILL:
            rest = sizes[sizes < largest * 15 / 16]
            sizes = rest if (len(rest) or has_zeros) and len(rest) < len(sizes) * 7 / 8 else sizes
    return sizes.median().nan_to_num(0)


def _percent(share: float | Tensor) -> str:
    return f"{100 * abs(float(share)):.3g}%"


def _largest(share: Tensor) -> Tensor:
    """A mask of one element."""
    return torch.arange(share.numel()).view_as(share) == share.argmax()


def _worst_tile(
    statistics: dict[Tile, Tensor], allowed: Callable[[Tile], Tensor]
) -> tuple[Tile, Tensor, float, float]:
    """Its kind, the share of its limit that each of that kind uses, its statistic and its limit."""
    limits = {tile: allowed(tile) for tile in statistics}
    shares = {tile: (statistics[tile].abs() / limits[tile]).nan_to_num(0) for tile in statistics}
    tile, whole = max(shares, key=lambda each: float(shares[each].max())), next(iter(shares))
    if shares[whole] > max(1, float(shares[tile].max()) / 2):  # which then describes it better
        tile = whole
    worst = shares[tile].argmax()
    found, limit = (each[tile].take(worst).item() for each in (statistics, limits))
    return tile, shares[tile], found, limit


class Errors:
    """Of one output, as a matrix of its last axis. An element with a wide bound weighs little."""

    def __init__(
        self,
        output: Output,
        dtype: torch.dtype,
        kept: dict[int, Tensor] | None = None,
        negligible: float = NEGLIGIBLE_IN_FLOAT32,  # unless the type is narrower
        *,
        always_has_gain: bool = False,  # even as a single number, such as a loss
    ) -> None:
        self.output, self._kept = output, kept
        self._roundoff = unit_roundoff(dtype) * (dtype.itemsize <= 2)
        self._value = self._flat(output.expected.value)
        self._error, size = self._flat(output.actual) - self._value, self._value.abs()
        scale = size + _typical(size)
        self._negligible = (self._roundoff or negligible) * scale
        self._negligible += finfo(dtype).tiny * finfo(dtype).eps
        bound = self._flat(output.expected.allowed) + self._roundoff * size
        # A function's output that is zero throughout has neither a bound nor a size.
        scale = scale.masked_fill((scale == 0) & bound.isinf(), 1)
        self._weight, self._systematic = bound.minimum(scale).reciprocal(), torch.zeros_like(size)
        # An element beyond its bound was excused.
        self._counts = (self._error.abs() <= bound) & (self._error * self._weight).isfinite()
        self._leave_out_the_rest()
        rows, columns = size.shape
        tiles = (rows, columns), (1, columns), (rows, 1), (min(rows, _TILE), min(columns, _TILE))
        self._tiles = [tile for tile in dict.fromkeys(tiles) if tile != (1, 1)]
        self._tiles = self._tiles or [(1, 1)] * always_has_gain
        self._shared = 0.0 if self._roundoff else negligible
        self.unsampled = torch.tensor(False)  # a sample had no value there, and so allows nothing
        self._moments: dict[object, _Moments] = defaultdict(_Moments)

    def _flat(self, x: Tensor) -> Tensor:
        shape = self.output.actual.shape
        return as_real(x).double().expand(shape).reshape(-1, shape[-1] if shape else 1)

    def _shaped(self, x: Tensor) -> Tensor:
        return x.reshape(self.output.actual.shape)

    def _leave_out_the_rest(self) -> None:
        if self._counts.all():
            return
        parts = self._value, self._error, self._negligible, self._weight, self._systematic
        kept = (part.where(self._counts, 0) for part in parts)
        self._value, self._error, self._negligible, self._weight, self._systematic = kept

    def allow(self, systematic: Tensor) -> None:
        self._systematic = self._flat(systematic)
        self._counts &= self._systematic.isfinite()
        self._leave_out_the_rest()

    def are_unexplained(self) -> bool:
        """So far, without chance."""
        return bool((self._error.abs() > self._negligible + self._systematic).any())

    def add(self, sample: Tensor, magnification: float = 1, *, may_jump: bool = False) -> None:
        error = (self._flat(sample) - self._value).where(self._counts, 0).div_(magnification)
        if magnification > 1 and not math.isfinite(error.sum()):  # and no worst case holds instead
            self.unsampled = self.unsampled | self._shaped(~error.isfinite())
            error.nan_to_num_(0, 0, 0)
        self._moments["element"].add(error, magnification)
        for tile, gain in self._gains(error).items():
            self._moments["gain", tile].add(gain, magnification if may_jump else 1)
        for tile, norm in self._norms(error).items():
            self._moments["norm", tile].add(norm)

    @cached_property
    def _regression(self) -> tuple[Tensor, dict[Tile, Tensor]]:
        factor = self._value * self._weight.square()
        squares = factor * self._value
        return factor, {tile: _sums(squares, tile) for tile in self._tiles}

    def _gains(self, error: Tensor) -> dict[Tile, Tensor]:
        """The factor by which the error follows the result, by weighted least squares."""
        products, squares = error * self._regression[0], self._regression[1]
        return {tile: _sums(products, tile) / squares[tile] for tile in self._tiles}

    def _norms(self, error: Tensor) -> dict[Tile, Tensor]:
        squares = (error * self._weight).square_()
        return {tile: _sums(squares, tile).sqrt() for tile in self._tiles}

    def _by_element(self, by_tile: Tensor, tile: Tile) -> Tensor:
        if all(t in (1, n) for n, t in zip(self._value.shape, tile, strict=True)):
            return by_tile.expand_as(self._value)
        rows, columns = (torch.arange(n) // t for n, t in zip(self._value.shape, tile, strict=True))
        return by_tile[rows][:, columns]

    def _where(self, tile: Tile) -> str:
        part = "row" if tile[0] == 1 else "column" if tile[1] == 1 else "tile"
        return "overall" if tile == self._value.shape else f"in one {part}"

    def _excess(self, worst: Measurement, wrong: Tensor, weights: Tensor, power: int) -> Excess:
        statistic = Statistic(self._shaped(weights), power)
        return Excess(worst, self.output.number, self._shaped(wrong & self._counts), statistic)

    def _of_elements(self, error: Tensor, samples: int) -> Excess:
        mean, reach = self._moments["element"].mean_and_reach(samples)
        allowed = self._systematic + self._negligible + mean.abs() + reach
        share = (error.abs() / allowed).nan_to_num(0)
        shares, actual, value, limit = map(
            self._shaped, (share, self._value + error, self._value, allowed)
        )
        worst = measure.worst(self.output.what, shares, actual, value, limit, self._kept)
        return self._excess(worst, share > 1, (error.sign() / allowed).where(_largest(share), 0), 1)

    def _of_gains(self, error: Tensor, samples: int) -> Excess:
        gains, systematic = map(self._gains, (error, self._systematic.copysign(self._value)))

        def allowed(tile: Tile) -> Tensor:
            moments = self._moments["gain", tile]
            mean, reach = moments.mean_and_reach(max(samples, moments.count))
            shared = (mean * gains[tile].sign()).clamp(min=SHARED_ROUNDINGS * self._roundoff)
            return systematic[tile] + reach + shared + self._shared

        tile, share, found, limit = _worst_tile(gains, allowed)
        words = f"{_percent(found)} too {'large' if found > 0 else 'small'} {self._where(tile)}"
        detail = f"{self.output.what} is {words}, where rounding explains {_percent(limit)}"
        worst = Measurement(share.max().item(), 1, detail, min(abs(found), 1))
        scaled = self._value * self._weight * self._by_element(_largest(share), tile)
        weights = scaled * self._weight / (scaled.square().sum() * math.copysign(limit, found))
        return self._excess(worst, self._by_element(share > 1, tile), weights, 1)

    def _of_norms(self, error: Tensor, samples: int) -> Excess:
        certain = self._norms(self._systematic + self._negligible)

        def allowed(tile: Tile) -> Tensor:
            # Doubled, as the norm of errors that are all one varies by only 0.6 of their deviation.
            mean, reach = self._moments["norm", tile].mean_and_reach(samples)
            return certain[tile] + 2 * (mean + reach)

        tile, share, found, limit = _worst_tile(self._norms(error), allowed)
        size = self._regression[1][tile][_largest(share)][0].sqrt()
        words = f"{_percent(found / size)} {self._where(tile)}"
        words += f", where rounding explains {_percent(limit / size)}"
        words = words if size else f"{found / limit:.3g} times its limit, where 0 is expected"
        detail = f"{self.output.what} has a root mean square error of {words}"
        worst = Measurement(share.max().item(), 1, detail, min(float(found / size), 1))
        weights = (self._weight / limit).square() * self._by_element(_largest(share), tile)
        return self._excess(worst, self._by_element(share > 1, tile), weights, 2)

    def _of(self, error: Tensor, samples: int) -> Excess:
        found = [self._of_elements(error, samples)]
        if self._tiles and self._moments["element"].count:
            found += self._of_gains(error, samples), self._of_norms(error, samples)
        return max(found, key=lambda each: each.measurement.share)

    def excess(self, samples: int) -> Excess:
        """By the thresholds for that many samples."""
        return self._of(self._error, samples)

    def gain_share(self, samples: int) -> float:
        return self._of_gains(self._error, samples).measurement.share if self._tiles else 0

    def refuse(self, other: Tensor, samples: int) -> bool:
        """Whether the limit would refuse these values in place of the output."""
        error = (self._flat(other) - self._value).where(self._counts, 0)
        return not self._of(error, samples).measurement.within

    def refuse_zeros(self, samples: int) -> bool:
        is_whole = 2 * int(self._counts.sum()) >= self._counts.numel()
        return is_whole and self.refuse(torch.zeros(()), samples)
