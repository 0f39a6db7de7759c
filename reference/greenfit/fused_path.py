"""The kernel written for `torch.compile`, which fuses it into a few passes over [N, R].

A term is a direct product over the latents, which saves the other paths' logarithm of each factor.
The scales are unrolled, so that they share the differences t = z − μ. Run eagerly, it is correct
and slow.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenfit.operators import BOX_EDGE, FLOOR, OPERATORS
from greenfit.reference_path import Parameters

_LARGEST = torch.finfo(torch.float32).max


class Factor(NamedTuple):
    """An operator's shape at t. It is 1 where its coefficient c is 0, which is how masks work."""

    value: Tensor
    by_t: Tensor  # ∂ log |value| / ∂t
    by_c: Tensor


def _floored(value: Tensor, by_t: Tensor, by_c: Tensor) -> Factor:
    """From the derivatives of the value itself."""
    is_floored = value.abs() < FLOOR
    inverse = torch.where(is_floored, 0, 1 / value)
    floor = torch.where(value < 0, -FLOOR, FLOOR)
    return Factor(torch.where(is_floored, floor, value), by_t * inverse, by_c * inverse)


def _cauchy(t: Tensor, c: Tensor) -> Factor:
    """Its value is the reciprocal, so that a product needs one division."""
    reciprocal = 1 + t * t * c
    ratio = t / reciprocal
    return Factor(reciprocal, -2 * c * ratio, -t * ratio)


def _multiquadric(t: Tensor, c: Tensor) -> Factor:
    square, by_t, by_c = _cauchy(t, c)
    return Factor(square.sqrt(), by_t * 0.5, by_c * 0.5)


def _hat(t: Tensor, c: Tensor) -> Factor:
    return _floored(1 - t * t * c, -2 * c * t, -t * t)


def _wave(t: Tensor, c: Tensor) -> Factor:
    sine = (t * c).sin()
    return _floored((t * c).cos(), -sine * c, -sine * t)


def _box(t: Tensor, c: Tensor) -> Factor:
    """sigmoid(a) − sigmoid(b) as sigmoid(a)·sigmoid(−b)·(1 − e^(b−a)), which cancels nothing."""
    distance = t.abs() * (1 / BOX_EDGE)
    outside = (distance - c).clamp(max=80).exp()  # e^−a
    behind = (-distance).exp() * (-c).exp()  # e^b
    inverse = 1 / ((1 + outside) * (1 + behind))
    value = inverse * -torch.expm1(-2 * c)
    by_t = (behind - outside) * inverse * t.sign() * (1 / BOX_EDGE)
    by_c = (outside + behind + 2 * outside * behind) * inverse + 2 / torch.expm1(2 * c)
    slopes = (torch.where(value >= FLOOR, each, 0) for each in (by_t, by_c))
    return Factor(torch.where(c > 0, value.clamp(min=FLOOR), 1), *slopes)


def _per_square(sigma: Tensor) -> Tensor:
    return 1 / (sigma * sigma).clamp(min=FLOOR)


def _frequency(sigma: Tensor) -> Tensor:
    return math.pi / sigma.clamp(min=FLOOR)


class _Shape(NamedTuple):
    factor: Callable[[Tensor, Tensor], Factor]
    coefficient: Callable[[Tensor], Tensor]  # of σ
    is_reciprocal: bool = False


_SHAPES = {
    "cauchy": _Shape(_cauchy, _per_square, is_reciprocal=True),
    "multiquadric": _Shape(_multiquadric, _per_square, is_reciprocal=True),
    "helmholtz": _Shape(_wave, _frequency),
    "gabor": _Shape(_wave, _frequency),
    "mexican_hat": _Shape(_hat, _per_square),
    "soft_box": _Shape(_box, lambda sigma: sigma.clamp(min=FLOOR**2) / BOX_EDGE),
}


def _term(operator: str, t: Tensor, rates: Tensor, coefficients: Tensor) -> Tensor:
    """Π_j G ^ m[j] for one scale, from t as [N, d, R]."""
    decay, shape = OPERATORS[operator].decay, _SHAPES.get(operator)
    exponent = (decay.distance(t) * rates).sum(1) if decay else None
    if not shape:
        assert exponent is not None
        return exponent.exp()
    product = shape.factor(t, coefficients).value.prod(1)
    if exponent is None:
        return 1 / product if shape.is_reciprocal else product
    # The decay may underflow, and the product overflow, where the term does neither.
    half = (exponent * 0.5).exp()
    return product.clamp(-_LARGEST, _LARGEST) * half * half


def _stored(tensor: Tensor) -> Tensor:
    """Makes the compiler keep it in memory, in this order, and not recompute it in inner loops."""
    tensor = tensor.contiguous()
    return tensor.flatten().as_strided(tensor.shape, tensor.stride())


def _over_rows(per_scale: list[Tensor]) -> Tensor:
    return torch.stack([each.sum(0) for each in per_scale])[:, :, None]


class _Mixture(torch.autograd.Function):
    """Φ before the gates. The anchors are [d, R]; the rates and coefficients are [K, d, 1]."""

    @staticmethod
    def forward(ctx: Any, operator: str, *inputs: Tensor) -> Tensor:
        z, anchors, rates, coefficients, weights = map(_stored, inputs)
        t = z[:, :, None] - anchors
        terms = [_term(operator, t, rates[k], coefficients[k]) for k in range(len(weights))]
        ctx.operator = operator
        ctx.save_for_backward(*inputs, *terms)
        return reduce(torch.add, (weights[k] * term for k, term in enumerate(terms)))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        z, anchors, rates, coefficients, weights, *terms = map(_stored, ctx.saved_tensors)
        decay, shape = OPERATORS[ctx.operator].decay, _SHAPES.get(ctx.operator)
        # G is even. With the forward pass's sign, the compiler would save each factor for here.
        t = anchors - z[:, :, None]
        by_t, by_rates, by_coefficients, by_weights = [], [], [], []
        for k, term in enumerate(terms):
            by_weights.append((upstream * term).sum())
            by_log = (upstream * term * weights[k])[:, None]
            if decay:
                by_t.append(by_log * (decay.power * rates[k]) * decay.direction(t))
                by_rates.append((by_log * decay.distance(t)).sum(2))
            if shape:
                factor = shape.factor(t, coefficients[k])
                by_t.append(by_log * factor.by_t)
                by_coefficients.append((by_log * factor.by_c).sum(2))
        total = reduce(torch.add, by_t)
        return (
            None,
            -total.sum(2),
            total.sum(0),
            _over_rows(by_rates) if decay else None,
            _over_rows(by_coefficients) if shape else None,
            torch.stack(by_weights),
        )


def features(operator: str, parameters: Parameters, mask: Tensor, z: Tensor) -> Tensor:
    decay, shape = OPERATORS[operator].decay, _SHAPES.get(operator)
    sigma, mask = parameters.log_sigma.exp()[:, :, None], mask[:, None]
    rates = decay.rate(sigma) * mask if decay else torch.zeros_like(sigma)
    coefficients = shape.coefficient(sigma) * mask if shape else torch.zeros_like(sigma)
    inputs = z, parameters.anchors.T, rates, coefficients, parameters.weights
    mixture: Tensor = _Mixture.apply(operator, *inputs)  # type: ignore[no-untyped-call]
    return mixture * parameters.gates
