"""Sums, products of tensors, and the other reductions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds import moves, schema
from greenproof.bounds.arithmetic import IN_FORCE
from greenproof.bounds.ball import (
    Ball,
    are_small_integers,
    as_ball,
    bounded,
    formula,
    mids,
    primitive,
    rounded,
)
from greenproof.bounds.schema import Named
from greenproof.numerics.limits import ARITHMETIC, ELEMENTARY, EXACT_INTEGERS, PRODUCT

Dims = list[int] | None
OnParts = Callable[[Callable[[Ball], Tensor]], Tensor]  # applies an op to one part of each ball

# Each output is a plain sum of some elements of the float arguments.
ADDITIVE = """
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    col2im cumsum fractional_max_pool2d_backward fractional_max_pool3d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward reflection_pad1d_backward
    reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward scatter_add sum trace unfold_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
"""
PRODUCTS = "bmm dot matmul mm mv vdot"
_MOST_GROWTH = 1.75  # of a product by rounding, which never makes it zero


def summation_error(size: Tensor, terms: Tensor, *, exact: bool, each: float = 0.0) -> Tensor:
    """Of a sum in any order, where `size` is the sum of its `terms`' magnitudes.

    `each` is the relative error of a term. Sums of small integers are `exact` in float32.
    """
    arithmetic = IN_FORCE.get()
    if terms.numel():
        arithmetic.longest_sum = max(arithmetic.longest_sum, int(terms.max()))
    error = (terms * arithmetic.unit + each) * size
    if exact:
        error.masked_fill_(size < EXACT_INTEGERS, 0)
    if arithmetic.lenient:  # each term, and with narrow sums each partial sum, may be rounded
        roundings = terms if arithmetic.narrow_sums else terms.clamp(max=1)
        narrow = roundings * (arithmetic.coarse * size + arithmetic.underflow)
        error += narrow.where(size * arithmetic.coarse > 2, 0) if exact else narrow
        if arithmetic.narrow_sums or arithmetic.dtype != torch.float16:
            error += arithmetic.overflow(size)
    return error


def _on_parts(op: Any, named: Named) -> OnParts:
    def function(part: Callable[[Ball], Tensor]) -> Any:
        parts = {name: part(value) for name, value in named.items() if isinstance(value, Ball)}
        return schema.invoke(op, mids(named), **parts)

    return function


@primitive(ADDITIVE)
def additive(op: Any, named: Named) -> Ball:
    named = moves.data_as_balls(named)
    of, balls = _on_parts(op, named), [each for each in named.values() if isinstance(each, Ball)]
    y, carried = of(lambda x: x.mid), of(lambda x: x.radius)
    size, terms = of(lambda x: x.mid.abs()) + carried, of(lambda x: (x.mid != 0).double())
    return rounded(y, carried + summation_error(size, terms, exact=are_small_integers(*balls)))


def bilinear(
    function: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    start: Tensor | None = None,
    spread: Callable[[Tensor], Tensor] | None = None,
) -> Ball:
    """`start` plus sums of products of an element of `a` and one of `b`.

    From the sums' magnitudes, `spread` gives the error that an algorithm adds to theirs.
    """
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    a_size, b_size = a.mid.abs(), b.mid.abs()
    y, size = function(a.mid, b.mid), function(a_size, b_size)
    carried = torch.zeros_like(y)
    if a.radius.any():
        carried += function(a.radius, b_size + b.radius)
    if b.radius.any():
        carried += function(a_size, b.radius)
    terms = function((a.mid != 0).float(), (b.mid != 0).float()).double()
    size, exact = size + carried, are_small_integers(a, b)
    if spread:
        carried += spread(size)
    if start is not None:  # the sum may begin with it, or be rounded before it is added
        start = as_ball(start)
        carried += start.radius + arithmetic.coarse * y.abs()
        y, size, terms = y + start.mid, size + start.mid.abs(), terms + 1
        exact = exact and are_small_integers(start)
    each = (PRODUCT + 1) * arithmetic.unit + 2 * arithmetic.operand_roundoff
    if arithmetic.lenient:
        carried += arithmetic.overflow(y.abs())
    underflow = terms * torch.finfo(torch.promote_types(arithmetic.dtype, torch.float32)).tiny
    return rounded(y, carried + underflow + summation_error(size, terms, exact=exact, each=each))


@primitive(PRODUCTS)
def _product(op: Any, named: Named) -> Ball:
    a, b, *_ = named.values()
    return bilinear(torch.matmul, a, b)


@primitive("addmm addmv baddbmm addbmm")
def _product_and_sum(op: Any, named: Named) -> Tensor:
    c, a, b, *_ = named.values()
    batched = op.overloadpacket.__name__ == "addbmm"
    function = (lambda a, b: (a @ b).sum(0)) if batched else torch.matmul
    beta, alpha = named["beta"], named["alpha"]
    start = None if beta == 0 else c if beta == 1 else beta * c  # 0 · NaN is not taken
    y, arithmetic = bilinear(function, a if alpha == 1 else alpha * a, b, start), IN_FORCE.get()
    if alpha == 1 or not arithmetic.lenient:
        return y
    unscaled = function(as_ball(a).mid.abs(), as_ball(b).mid.abs())  # which may come first
    return bounded(y.mid, y.radius + arithmetic.overflow(unscaled))


@formula("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return bilinear(torch.nn.functional.linear, x, weight, bias)


@formula("linear_backward")
def _linear_backward(x: Tensor, gradient: Tensor, weight: Tensor, _: object) -> Any:
    rows = gradient.reshape(-1, len(weight))
    return gradient @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0)


@formula("linalg_vector_norm")
def _norm(x: Tensor, order: float, dim: Dims, keepdim: bool, **_: object) -> Any:
    """torch's own formula takes the norm of one element for exact."""
    if order in (0, 1, math.inf, -math.inf):
        return NotImplemented
    if order == 2:
        return (x * x).sum(dim, keepdim).sqrt()
    return (x.abs() ** order).sum(dim, keepdim) ** (1 / order)


@formula("mean")
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() // max(total.numel(), 1))


@primitive("index_add")
def _index_add(op: Any, named: Named) -> Ball:
    source = named["source"] if named["alpha"] == 1 else named["alpha"] * named["source"]
    return additive(op, named | {"source": source, "alpha": 1})


@primitive("_index_put_impl index_put put")
def _put(op: Any, named: Named) -> Any:
    return (additive if named["accumulate"] else moves.move)(op, named)


@primitive("scatter")
def _scatter(op: Any, named: Named) -> Any:
    if "reduce" not in named:
        return moves.move(op, named)
    x, dim, index, source, reduce = named.values()
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@primitive("embedding_dense_backward")
def _embedding_backward(op: Any, named: Named) -> Tensor:
    gradient, indices = named["grad_output"], named["indices"].long()
    if named["scale_grad_by_freq"]:
        gradient = gradient / indices.flatten().bincount()[indices][..., None]
    return additive(op, named | {"grad_output": gradient, "scale_grad_by_freq": False})


def _multiplied(function: OnParts) -> Ball:
    """Each output is a product of elements."""
    arithmetic = IN_FORCE.get()
    y, size = function(lambda x: x.mid), function(lambda x: x.mid.abs())
    grown = function(lambda x: (x.mid.abs() + x.radius) * (1 + ARITHMETIC * arithmetic.unit))
    if arithmetic.lenient:  # in 16 bits: hundreds of roundings, but not all of one sign
        narrow = function(lambda x: torch.full_like(x.mid, 1 + arithmetic.coarse))
        grown = grown * narrow.clamp(max=_MOST_GROWTH)
    # A partial product may underflow, and then meet the factors above 1.
    gain = function(lambda x: x.mid.abs().clamp(min=1))
    lost = gain * torch.finfo(torch.promote_types(arithmetic.dtype, torch.float32)).tiny
    if arithmetic.lenient:
        lost = gain * torch.finfo(arithmetic.dtype).tiny
    return rounded(y, grown - size + lost.minimum(size) + arithmetic.overflow(gain))


@primitive("cumprod prod")
def _prod(op: Any, named: Named) -> Ball:
    return _multiplied(_on_parts(op, moves.data_as_balls(named)))


@primitive("index_reduce scatter_reduce")
def _reduce_into(op: Any, named: Named) -> Ball:
    of, reduce, arithmetic = _on_parts(op, named), named["reduce"], IN_FORCE.get()
    if reduce == "prod":
        return _multiplied(of)
    if reduce == "sum":
        return additive(op, named)
    y, carried = of(lambda x: x.mid), of(lambda x: x.radius)
    if reduce != "mean":
        return Ball(y, _on_parts(op, named | {"reduce": "amax"})(lambda x: x.radius))
    index = torch.atleast_1d(named["index"])
    terms = torch.tensor(1 + index.shape[named["dim"] % index.ndim])
    each = ELEMENTARY * arithmetic.unit + arithmetic.coarse
    size = of(lambda x: x.mid.abs()) + carried
    return rounded(y, carried + summation_error(size, terms, exact=False, each=each))
