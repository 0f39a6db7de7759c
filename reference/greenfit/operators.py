"""The nine Green's functions, as log |G(t, σ)| = distance(t) · rate(σ) + log |shape(t, σ)|.

The first term separates in t and σ, which lets the fast path turn it into a matrix product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FLOOR = 1e-8
BOX_EDGE = 0.1


class Decay(NamedTuple):
    distance: Callable[[Tensor], Tensor]
    rate: Callable[[Tensor], Tensor]
    power: int  # distance is |t|^power, and rate is −1 / (power · σ^power)
    distance_in_place: Callable[[Tensor], Tensor]
    direction: Callable[[Tensor], Tensor]  # the distance's derivative, over the power


class LogValue(NamedTuple):
    log_magnitude: Tensor
    negative: Tensor | None = None


Shape = Callable[[Tensor, Tensor], LogValue]


@dataclass(frozen=True)
class Operator:
    decay: Decay | None = None
    shape: Shape | None = None


def masked_product(factors: LogValue, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """The logarithm and sign of the product over the first axis."""
    log_product = (factors.log_magnitude * mask).sum(0)
    if factors.negative is None:
        return log_product, None
    return log_product, (1 - 2 * mask * factors.negative).prod(0)


def _floored(value: Tensor) -> Tensor:
    return value.clamp(min=FLOOR)


def _signed_log(value: Tensor) -> LogValue:
    return LogValue(_floored(value.abs()).log(), value < 0)


def _squared_ratio(t: Tensor, sigma: Tensor) -> Tensor:
    return t * t / _floored(sigma * sigma)


def _wave(t: Tensor, sigma: Tensor) -> LogValue:
    return _signed_log(torch.cos(t * (math.pi / _floored(sigma))))


def _hat(t: Tensor, sigma: Tensor) -> LogValue:
    return _signed_log(1 - _squared_ratio(t, sigma))


def _cauchy(t: Tensor, sigma: Tensor) -> LogValue:
    return LogValue(-_squared_ratio(t, sigma).log1p())


def _multiquadric(t: Tensor, sigma: Tensor) -> LogValue:
    return LogValue(-0.5 * _squared_ratio(t, sigma).log1p())


def _box(t: Tensor, sigma: Tensor) -> LogValue:
    # G is even. On the negative side both sigmoids are small; on the other they cancel near 1.
    left = -t.abs()
    box = torch.sigmoid((left + sigma) / BOX_EDGE) - torch.sigmoid((left - sigma) / BOX_EDGE)
    return LogValue(_floored(box).log())


_QUADRATIC = Decay(
    distance=lambda t: t * t,
    rate=lambda sigma: -1 / _floored(2 * sigma * sigma),
    power=2,
    distance_in_place=lambda t: t.mul_(t),
    direction=lambda t: t,
)
_LINEAR = Decay(
    distance=torch.abs,
    rate=lambda sigma: -1 / _floored(sigma),
    power=1,
    distance_in_place=Tensor.abs_,
    direction=torch.sgn,
)

OPERATORS = {
    "gaussian": Operator(_QUADRATIC),
    "laplacian": Operator(_LINEAR),
    "yukawa": Operator(_LINEAR),
    "cauchy": Operator(shape=_cauchy),
    "multiquadric": Operator(shape=_multiquadric),
    "helmholtz": Operator(_LINEAR, _wave),
    "gabor": Operator(_QUADRATIC, _wave),
    "mexican_hat": Operator(_QUADRATIC, _hat),
    "soft_box": Operator(shape=_box),
}
