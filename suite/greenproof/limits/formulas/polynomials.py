"""The orthogonal polynomials of torch.special, by their three-term recurrences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from greenproof.limits.ball import as_ball
from greenproof.limits.registry import NoLimit, primitive
from greenproof.limits.schema import Named

# The polynomial of degree 1; and that of degree k + 1, from x, k and those of degrees k and k − 1.
Recurrence = tuple[Callable[[Tensor], Tensor], Callable[[Tensor, int, Tensor, Tensor], Tensor]]

_MOST_DEGREE = 6  # above it, kernels take Chebyshev's from cos(n·acos x)


def _chebyshev(slope: int, offset: int) -> Recurrence:
    return lambda x: slope * x + offset, lambda x, k, last, before: 2 * x * last - before


POLYNOMIALS: dict[str, Recurrence] = {
    "chebyshev_polynomial_t": _chebyshev(1, 0),
    "chebyshev_polynomial_u": _chebyshev(2, 0),
    "chebyshev_polynomial_v": _chebyshev(2, -1),
    "chebyshev_polynomial_w": _chebyshev(2, 1),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, a, b: 2 * x * a - 2 * k * b),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, a, b: x * a - k * b),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, a, b: ((2 * k + 1 - x) * a - k * b) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, a, b: ((2 * k + 1) * x * a - k * b) / (k + 1),
    ),
}


@primitive(" ".join(f"special_{name}" for name in POLYNOMIALS))
def _polynomial(op: Any, named: Named) -> Tensor:
    first, following = POLYNOMIALS[op.overloadpacket.__name__.removeprefix("special_")]
    x, degrees = as_ball(named["x"]), as_ball(named["n"]).mid.trunc()
    if not (degrees <= _MOST_DEGREE).all():
        raise NoLimit(f"its degree is over {_MOST_DEGREE}")
    values = [torch.ones_like(x), first(x)]
    for k in range(1, int(degrees.max())):
        values.append(following(x, k, values[k], values[k - 1]))
    result = torch.zeros_like(x)
    for degree, value in enumerate(values):
        result = value.where(degrees == degree, result)
    return result
