"""Products of vectors and matrices."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes
from greenproof.limits.arithmetic import IN_FORCE, Shortcut
from greenproof.limits.axes import Axis, Splits
from greenproof.limits.ball import Ball, are_small_integers, as_ball, bounded, rounded
from greenproof.limits.budgets import PRODUCT
from greenproof.limits.formulas.sums import Terms
from greenproof.limits.registry import NoLimit, Trait, define, formula, primitive
from greenproof.limits.schema import Named, Outputs, base_name

Bilinear = Callable[[Tensor, Tensor], Tensor]

_PRODUCT = Trait.LINEAR | Trait.MATMUL


def _terms(function: Bilinear, a: Ball, b: Ball) -> Terms:
    is_matmul = function is torch.matmul
    if is_matmul and a.shape[-1] > axes.BLOCK:
        halves = zip(a.chunk(2, -1), b.chunk(2, -min(b.ndim, 2)), strict=True)
        first, second = (_terms(function, *map(as_ball, half)) for half in halves)
        return first + second
    left, right, carried = a.mid, b.mid, None
    left_size, right_size = left.abs(), right.abs()
    y, size = function(left, right), function(left_size, right_size)
    if not a.is_exact:
        carried = function(a.radius, b.reach)
    if not b.is_exact:
        carried = function(left_size, b.radius) + (0 if carried is None else carried)
    if is_matmul and left.numpy().all() and right.numpy().all():
        count = torch.scalar_tensor(left.shape[-1], dtype=torch.float64)
    else:
        count = function(left.bool().float(), right.bool().float()).double()
    size = size if carried is None else size + carried
    return Terms(y, carried, size, count, are_small_integers(a, b))


def _shared_terms(function: Bilinear, a: Ball, b: Ball) -> Terms:
    """Each shortcut and each sample evaluates a formula again, and these take most of its time."""
    known = IN_FORCE.get().products
    if known is None or a.source is None or b.source is None:
        return _terms(function, a, b)
    key = a.source, b.source, getattr(function, "args", ())  # which tell two gradients apart
    if key not in known:
        known[key] = _terms(function, a, b)
    terms: Terms = known[key]
    return replace(terms, total=terms.total.clone())


def bilinear(
    function: Bilinear,
    a: Tensor,
    b: Tensor,
    start: Tensor | None = None,
    spread: Callable[[Tensor], Tensor] | None = None,
) -> Ball:
    """`start` plus sums of products of an element of `a` and one of `b`.

    From the sums' magnitudes, `spread` gives the error that an algorithm adds to theirs.
    """
    arithmetic, terms = IN_FORCE.get(), _shared_terms(function, as_ball(a), as_ball(b))
    if arithmetic.is_estimate and terms.count.numel():
        arithmetic.longest_sum = max(arithmetic.longest_sum, int(terms.count.max()))
    further = 0 if spread is None else spread(terms.size)
    if start is not None:  # the sum may begin with it, or be rounded before it is added
        start = as_ball(start)
        further = further + arithmetic.coarse * terms.total.abs() if arithmetic.coarse else further
        one = torch.ones((), dtype=torch.float64)
        terms += Terms(start.mid, start.error, start.mid.abs(), one, are_small_integers(start))
    each = (PRODUCT + 1) * arithmetic.unit + 2 * arithmetic.operand_roundoff
    error = terms.error(each) + (terms.count * arithmetic.wide_underflow + further)
    if arithmetic.admits(Shortcut.OVERFLOW):
        error = arithmetic.overflowing(error, terms.total.abs())
    return rounded(terms.total, error)


def _rows_and_columns(op: Any, named: Named, outputs: Outputs) -> Splits:
    if "out" in named:
        return []
    *added, a, b = (name for name, value in named.items() if isinstance(value, Tensor))
    batch = [({a: 0, b: 0}, -3)] if axes.first(outputs).ndim == 3 else []
    return [
        [
            Axis(inputs | {name: dim for name in added if named[name].ndim >= -dim}, {0: dim})
            for inputs, dim in (({a: -2}, -2), ({b: -1}, -1), *batch)
        ]
    ]


define("addmm baddbmm bmm mm", axes=_rows_and_columns)
define("addmm baddbmm", Trait.CARRIES_MASKS)
define("addmm", Trait.CARRIES_NAN)
define(
    """
    _native_multi_head_attention _transformer_encoder_layer_fwd _trilinear affine_grid_generator
    linalg_matrix_exp linalg_pinv
    """,
    Trait.HOLDS_PRODUCTS,
)
define("_addmm_activation bmm mm mv", Trait.MATMUL)


@primitive("bmm dot matmul mm mv vdot", Trait.LINEAR | Trait.CARRIES_NAN)
def _product(op: Any, named: Named) -> Ball:
    a, b, *_ = named.values()
    return bilinear(torch.matmul, a, b)


@primitive("addbmm addmm addmv baddbmm", _PRODUCT)
def _product_and_sum(op: Any, named: Named) -> Tensor:
    c, a, b, *_ = named.values()
    function = (lambda a, b: (a @ b).sum(0)) if base_name(op) == "addbmm" else torch.matmul
    beta, alpha = named["beta"], named["alpha"]
    start = None if beta == 0 else c if beta == 1 else beta * c  # 0 · NaN is not taken
    y, arithmetic = bilinear(function, a if alpha == 1 else alpha * a, b, start), IN_FORCE.get()
    if alpha == 1 or not arithmetic.admits(Shortcut.OVERFLOW):
        return y
    unscaled = function(as_ball(a).mid.abs(), as_ball(b).mid.abs())  # which may come first
    return bounded(y.mid, arithmetic.overflowing(y.radius, unscaled))


def _beside_the_groups(op: Any, named: Named, _: object) -> Splits:
    is_split_inside = named["self"].ndim == 2 == named["mat2"].ndim
    sides = (("self", -2), ("mat2", -1))
    return [[Axis({n: dim}, {0: dim}) for n, dim in sides if is_split_inside or named[n].ndim == 3]]


@formula("_grouped_mm", _PRODUCT | Trait.TRUSTS_POSITIONS, axes=_beside_the_groups)
def _grouped_product(a: Tensor, b: Tensor, ends: Tensor | None, bias: Any, _: object) -> Tensor:
    """A matrix is split at `ends`. What lies past the last one is never written."""
    if bias is not None:
        raise NoLimit("a grouped product with a bias has no formula")
    if ends is None:
        return bilinear(torch.matmul, a, b)
    groups = [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
    if a.ndim == 2 == b.ndim:
        return torch.stack([a[:, each] @ b[each] for each in groups])
    dim, shape = int(b.ndim == 2), [a.shape[-2], b.shape[-1]]
    parts = [a[i] @ b[:, each] if dim else a[each] @ b[i] for i, each in enumerate(groups)]
    shape[dim] -= groups[-1].stop
    unwritten = torch.zeros(shape, dtype=torch.float64)
    return torch.cat([*parts, Ball(unwritten, unwritten + math.inf)], dim)


def _rows_and_features(op: Any, named: Named, outputs: Outputs) -> Splits:
    rows = [Axis({"input": axis}, {0: axis}) for axis in range(axes.first(outputs).ndim - 1)]
    return [[*rows, Axis({"weight": 0, "bias": 0}, {0: -1})]]


@formula("linear", _PRODUCT, axes=_rows_and_features)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return bilinear(torch.nn.functional.linear, x, weight, bias)


@formula("linear_backward", _PRODUCT)
def linear_backward(x: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    """Also the host's kernel, which torch lacks: only MPS takes a linear layer whole."""
    rows = gradient.reshape(x.shape[:-1].numel(), len(weight))
    results = gradient @ weight, rows.T @ x.reshape(len(rows), weight.shape[1]), rows.sum(0)
    return tuple(result if keep else None for result, keep in zip(results, wanted, strict=True))


define("linalg_cross", axes=axes.beside_dim)
