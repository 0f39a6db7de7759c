"""The error that each op may make, per element, in unit roundoffs.

A rule takes the float64 result `y` and the op's own arguments, and gives one bound per output.
Budgets come from `limits`; a rule says which magnitudes they multiply.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds.schema import Named
from greenproof.numerics.limits import (
    ARITHMETIC,
    ELEMENTARY,
    ELIMINATION,
    EXACT_INTEGERS,
    PRODUCT,
    SIGMOID,
    TINY,
    U,
)
from greenproof.ops.call import Call, base_name
from greenproof.oracles import adamw

Dims = list[int] | None

# These round nothing, or round in the one way that IEEE 754 allows.
_EXACT = """
    _local_scalar_dense _to_copy abs all bitwise_and cat clamp clone copy detach
    diagonal eq expand eye fill ge index_select lt max ne neg new_full new_ones new_zeros ones_like
    permute scalar_tensor select sgn slice slice_backward squeeze stack t tril unsqueeze view where
    zero zeros zeros_like
"""
EXACT = frozenset(_EXACT.split())
UNINITIALISED = frozenset({"empty_like", "new_empty_strided"})


def _are_small_integers(values: Tensor) -> bool:
    first = float(values[(0,) * values.ndim]) if values.numel() else 0.0  # which mostly settles it
    return first.is_integer() and bool(((values == values.round()) & (values.abs() <= 2**11)).all())


def _unless_exact(bound: Tensor, magnitude: Tensor, *operands: Tensor | float) -> Tensor:
    """Sums and products of small integers leave no room for error, in any order."""
    if not all(map(_are_small_integers, map(torch.as_tensor, operands))):
        return bound
    return torch.where(magnitude < EXACT_INTEGERS, 0, bound)


def _add(y: Tensor, a: Tensor, b: Tensor | float, alpha: float = 1) -> Tensor:
    magnitude = a.abs() + torch.as_tensor(alpha * b, dtype=a.dtype).abs()
    return _unless_exact(ARITHMETIC * magnitude, magnitude, a, 1.0 * b, 1.0 * alpha)


def _mul(y: Tensor, a: Tensor, b: Tensor | float) -> Tensor:
    return _unless_exact(ARITHMETIC * y.abs(), y.abs(), 1.0 * a, 1.0 * b)


def _elementary(y: Tensor, *_: object) -> Tensor:
    return ELEMENTARY * y.abs()


def _periodic(y: Tensor, x: Tensor) -> Tensor:
    # Beside a zero, the reduction of the argument need carry only 8 bits more than the result.
    return ELEMENTARY * (y.abs() + x.abs().clamp(max=1) / 256)


def _silu_backward(y: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
    return (2 * SIGMOID + ARITHMETIC) * x.sigmoid() * gradient.abs() * (1 + x.abs())


def _sum(y: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> Tensor:
    # Adding zero is exact, so only the other terms count.
    magnitude, terms = x.abs().sum(dim, keepdim), (x != 0).sum(dim, keepdim)
    return _unless_exact(terms * magnitude, magnitude, x)


def _mean(y: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> Tensor:
    return ((x != 0).sum(dim, keepdim) + ELEMENTARY) * x.abs().mean(dim, keepdim)


def _prod(y: Tensor, x: Tensor, dim: int, keepdim: bool = False, **_: object) -> Tensor:
    return ARITHMETIC * (x.abs() != 1).sum(dim, keepdim) * y.abs()


def _norm(
    y: Tensor, x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: object
) -> Tensor:
    terms = (x != 0).sum(dim, keepdim)
    squares_lost_to_underflow = (terms * TINY / y).minimum(y).nan_to_num(0) / U
    return (terms + ARITHMETIC + ELEMENTARY) * y + squares_lost_to_underflow


def _addmm(
    y: Tensor, c: Tensor | None, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    if c is not None and (beta, alpha) != (1, 1):
        a, c = alpha * a, beta * c
        return _addmm(y, c, a, b) + ARITHMETIC * (a.abs() @ b.abs() + c.abs())
    magnitude = a.abs() @ b.abs() + (0 if c is None else c.abs())
    in_a, in_b = a.bool(), b.bool()
    is_dense = in_a.numpy().all() and in_b.numpy().all()
    terms = a.shape[-1] if is_dense else (in_a.float() @ in_b.float()).double()
    bound = (PRODUCT + terms + 1) * magnitude
    return _unless_exact(bound + terms * TINY / U, magnitude, a, b, *([] if c is None else [c]))


def _linear_backward(
    y: object, x: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]
) -> list[Tensor]:
    bounds = (
        _addmm(x, None, gradient, weight),
        _addmm(x, None, gradient.T, x),
        _sum(x, gradient, [0]),
    )
    return list(compress(bounds, wanted))


def _shifted(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """|x − max|, and the relative error of Σ exp(x − max)."""
    distance = x.amax(dim, keepdim=True) - x
    spread = (x.softmax(dim) * distance).nansum(dim, keepdim=True)
    return distance, x.shape[dim] + 2 * ELEMENTARY + 2 * spread


def _softmax(y: Tensor, x: Tensor, dim: int, _: bool) -> Tensor:
    distance, of_sum = _shifted(x, dim)
    return y * (2 * distance + 2 * ELEMENTARY + of_sum)


def _log_softmax(y: Tensor, x: Tensor, dim: int, _: bool) -> Tensor:
    distance, of_sum = _shifted(x, dim)
    return ARITHMETIC * distance + ELEMENTARY * (y + distance).abs() + y.abs() + of_sum


def _softmax_backward(y: Tensor, gradient: Tensor, p: Tensor, dim: int, _: object) -> Tensor:
    weighted = (gradient * p).abs()
    return ARITHMETIC * weighted + (p.shape[dim] + ARITHMETIC) * p * weighted.sum(dim, keepdim=True)


def _log_softmax_backward(y: Tensor, gradient: Tensor, log_p: Tensor, dim: int, _: Any) -> Tensor:
    budget = (log_p.shape[dim] + ELEMENTARY + ARITHMETIC) * log_p.exp() + TINY / U
    return ARITHMETIC * gradient.abs() + budget * gradient.abs().sum(dim, keepdim=True)


def _mse_loss(y: Tensor, x: Tensor, target: Tensor, *_: object) -> Tensor:
    return ((x != target).sum() + ARITHMETIC + ELEMENTARY) * y


def _nll_loss(y: Sequence[Tensor], x: Tensor, labels: Tensor, *_: object) -> list[Any]:
    # The total weight is a private note to the backward op, for which XLA leaves a placeholder.
    return [_mean(y[0], x.gather(1, labels[:, None])), None]


def _layer_norm(
    y: Sequence[Tensor], x: Tensor, _: object, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    """Admits two passes and Welford's method, and not E[x²] − E[x]², which cancels."""
    __, mean, rstd = y
    size = x.abs().mean(-1, keepdim=True)
    of_mean = (x.shape[-1] + ELEMENTARY) * size
    of_rstd = (x.shape[-1] + 2 * ELEMENTARY) * (1 + size * rstd) / 2
    centring = rstd * (of_mean + ARITHMETIC * (x.abs() + mean.abs()))
    scaling = (x - mean).abs() * rstd * (of_rstd + ARITHMETIC)
    return [weight.abs() * (centring + scaling) + ARITHMETIC * bias.abs(), of_mean, of_rstd * rstd]


def _layer_norm_backward(
    y: Sequence[Tensor],
    gradient: Tensor,
    x: Tensor,
    _: object,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor,
    __: object,
    wanted: list[bool],
) -> list[Tensor]:
    scale, weighted = (x.abs() + mean.abs()) * rstd, (gradient * weight).abs()
    shared = weighted.mean(-1, keepdim=True) + scale * (weighted * scale).mean(-1, keepdim=True)
    leading = list(range(x.ndim - 1))
    terms = (gradient != 0).sum(leading)
    bounds = (
        rstd * (2 * ELEMENTARY * weighted + (x.shape[-1] + 2 * ELEMENTARY) * shared),
        (terms + 2 * ARITHMETIC) * (gradient.abs() * scale).sum(leading),
        _sum(x, gradient, leading),
    )
    return list(compress(bounds, wanted))


def _inverse(triangle: Tensor, *, upper: bool) -> Tensor:
    identity = torch.eye(triangle.shape[-1], dtype=triangle.dtype)
    inverse: Tensor = torch.linalg.solve_triangular(triangle, identity, upper=upper)
    return inverse.abs()


def _triangular(y: Tensor, triangle: Tensor, right: Tensor, *, upper: bool, **_: bool) -> Tensor:
    """Admits substitution, and multiplication by inverted blocks as GPU libraries do it."""
    inverse = _inverse(triangle, upper=upper)
    budget = (inverse != 0).sum(-1, keepdim=True) + ELIMINATION
    return inverse @ (budget * (triangle.abs() @ (inverse @ right.abs())))


def _cholesky_solve(y: Tensor, right: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    inverse = _inverse(lower, upper=False)
    forward = _triangular(y, lower, right, upper=False)
    return inverse.mT @ forward + _triangular(y, lower.mT, inverse @ right.abs(), upper=True)


def _cholesky(y: Sequence[Tensor], a: Tensor, *, upper: bool = False, **_: object) -> list[Tensor]:
    """The componentwise backward error, carried to the factor: ΔL = L·tril(L⁻¹·ΔA·L⁻ᵀ)."""
    lower = y[0].mT if upper else y[0]
    size, inverse, pattern = lower.abs(), _inverse(lower, upper=False), (lower != 0).double()
    backward = (pattern @ pattern.mT + ELIMINATION) * (size @ size.mT)
    bound = size @ (inverse @ backward @ inverse.mT).tril()
    return [bound.mT if upper else bound, torch.zeros(y[1].shape)]


def _lstsq(y: Sequence[Tensor], a: Tensor, right: Tensor, *_: object, **__: object) -> list[Any]:
    """Wedin's bound for a backward-stable solver. Only the solution is used."""
    singular, solution = torch.linalg.svdvals(a), y[0]
    residual = (right - a @ solution).norm(dim=0)
    scale = singular[0] * solution.norm(dim=0) + right.norm(dim=0)
    scale = (scale + singular[0] / singular[-1] * residual) / singular[-1]
    return [(len(a) + ELIMINATION) * math.sqrt(a.shape[1]) * scale, None, None, None]


def _fused_adamw(
    y: Sequence[Tensor],
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    _: object,
    steps: list[Tensor],
    **options: Any,
) -> list[Tensor]:
    settings = {name: options[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
    bounds = [
        adamw.update(adamw.Moments(*state), gradient, float(step), **settings)[1]
        for gradient, step, *state in zip(gradients, steps, parameters, means, squares, strict=True)
    ]
    of_parameters, of_means, of_squares = zip(*bounds, strict=True)
    return [*of_parameters, *map(torch.zeros_like, gradients), *of_means, *of_squares]


RULES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": _add,
    "rsub": _add,
    "mul": _mul,
    **dict.fromkeys(("div", "reciprocal", "sqrt", "exp", "log", "log1p"), _elementary),
    "exp2": lambda y, x: (ELEMENTARY + 2 * x.abs()) * y,  # admits exp(x · ln 2)
    "cos": _periodic,
    "sin": _periodic,
    "sigmoid": lambda y, x: SIGMOID * y,
    "silu": lambda y, x: (SIGMOID + ARITHMETIC) * y.abs(),
    "sigmoid_backward": lambda y, g, s: ARITHMETIC * g.abs() * (s.abs() + s * s),
    "silu_backward": _silu_backward,
    "lerp": lambda y, a, b, w: ARITHMETIC * (a.abs() + abs(w) * (a.abs() + b.abs())),
    "addcmul": lambda y, a, b, c, value=1: 2 * ARITHMETIC * (a.abs() + (value * b * c).abs()),
    "addcdiv": lambda y, a, b, c, value=1: (
        ARITHMETIC * a.abs() + (ARITHMETIC + ELEMENTARY) * (value * b / c).abs()
    ),
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    **dict.fromkeys(("mm", "bmm"), lambda y, a, b: _addmm(y, None, a, b)),
    "addmm": _addmm,
    "linear": lambda y, x, weight, bias=None: _addmm(y, bias, x, weight.T),
    "linear_backward": _linear_backward,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "mse_loss": _mse_loss,
    "mse_loss_backward": lambda y, *_: (ARITHMETIC + ELEMENTARY) * y.abs(),
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _elementary,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _triangular,
    "cholesky_solve": _cholesky_solve,
    "linalg_lstsq": _lstsq,
    "_fused_adamw": _fused_adamw,
}

# What a sigmoid is multiplied by, after it may have underflowed in the op's own type. Its product
# with the gradient may underflow as well.
UNDERFLOW_GAINS: dict[str, Callable[..., Tensor]] = {
    "silu": lambda x: 1 + x.abs(),
    "silu_backward": lambda gradient, x: (1 + gradient.abs()) * (1 + x.abs()),
}


FACTORISATIONS = ("cholesky_solve", "linalg_cholesky_ex", "linalg_solve_triangular")


def _is_clear_of_singular(named: Named) -> bool:
    """Within rounding of a singular matrix, Cholesky may rightly succeed or fail."""
    matrix = next(iter(named.values()))
    roundoff = (matrix.shape[-1] + ELIMINATION) * torch.finfo(matrix.dtype).eps / 2
    margin = roundoff * matrix.double().diagonal(0, -2, -1).diag_embed()
    above, below = (
        torch.linalg.cholesky_ex(matrix + sign * margin, upper=named.get("upper", False)).info
        for sign in (1, -1)
    )
    return not ((above == 0) & (below != 0)).any()


# The calls that a rule was written for, where those are not all of its op's.
_DOMAINS: dict[str, Callable[[Named], Any]] = {
    "linalg_cholesky_ex": _is_clear_of_singular,
    "div": lambda a: not a.get("rounding_mode"),
    "norm": lambda a: a.get("p", a.get("ord")) == 2,
    "linalg_vector_norm": lambda a: a["ord"] == 2,
    "prod": lambda a: "dim" in a,
    "linear": lambda a: a["input"].ndim == 2,
    "linear_backward": lambda a: a["self"].ndim == 2,
    "mse_loss": lambda a: a["reduction"],
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss_backward"),
        lambda a: (
            (a["weight"], a["reduction"], a["self"].ndim) == (None, 1, 2)
            and not (a["target"] == a["ignore_index"]).any()
        ),
    ),
    **dict.fromkeys(
        ("native_layer_norm", "native_layer_norm_backward"),
        lambda a: (
            len(a["normalized_shape"]) == 1 < a["input"].ndim
            and a["weight"] is not None
            and a["bias"] is not None
        ),
    ),
    "linalg_solve_triangular": lambda a: a["left"] and not a["unitriangular"],
    "linalg_lstsq": lambda a: a["self"].ndim == 2 == a["b"].ndim,
    "_fused_adamw": lambda a: not (a["amsgrad"] or a["maximize"]) and a["found_inf"] is None,
}
_INTEGER_OPERANDS = ("nll_loss_forward", "nll_loss_backward")


def covers(call: Call) -> bool:
    """Whether the op has a rule here that holds for these arguments."""
    name = base_name(call.op)
    if name not in RULES:
        return has_rule(name)
    types = {
        t.dtype for t in call.tensors if t.is_floating_point() or name not in _INTEGER_OPERANDS
    }
    if len(types) != 1 or not types.pop().is_floating_point or call.named.get("dtype"):
        return False
    is_empty = not all(t.numel() for t in call.tensors)
    return not is_empty and (name not in _DOMAINS or bool(_DOMAINS[name](call.named)))


def has_rule(name: str) -> bool:
    return name in RULES or name in EXACT or name in UNINITIALISED
