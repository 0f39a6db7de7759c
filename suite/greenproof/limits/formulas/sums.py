"""Sums, and the other reductions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes, schema
from greenproof.limits.arithmetic import IN_FORCE, Shortcut, finfo
from greenproof.limits.ball import Ball, are_small_integers, as_ball, mids, rounded
from greenproof.limits.budgets import (
    ARITHMETIC,
    ELEMENTARY,
    EXACT_INTEGERS,
    FEW_TERMS,
    INTERMEDIATES,
    LONGEST_CHAIN,
    TINY,
    TYPICAL_SUM,
    unit_roundoff,
)
from greenproof.limits.formulas import moves
from greenproof.limits.registry import NoLimit, Sparsity, Trait, define, formula, primitive
from greenproof.limits.schema import Named

Dims = Sequence[int] | None
OnParts = Callable[[Callable[[Ball], Tensor]], Tensor]  # applies an op to one part of each ball

LONG_SUM = 2**14  # terms, of which the limit on real data may hide a missing one
_SUM = Trait.LINEAR | Trait.CARRIES_NAN
_GRIDS = 8  # binades of a running sum; below those it rounds 2⁸ times as finely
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
    narrow = None
    if arithmetic.admits(Shortcut.NARROW_SUMS):
        roundings = terms if arithmetic.is_linear else terms.clamp(max=1)
        # With terms of both signs, all of them together vary less than two of the whole size do.
        random = roundings.clamp(max=INTERMEDIATES) if arithmetic.noise else roundings
        narrow = random * arithmetic.coarse * size + roundings * arithmetic.underflow
        if arithmetic.is_systematic and arithmetic.is_short and not arithmetic.is_in_a_formula:
            stagnant = (roundings - FEW_TERMS).clamp(min=0)
            narrow += stagnant * unit_roundoff(arithmetic.dtype) * size
    elif arithmetic.coarse and arithmetic.admits(Shortcut.ROUNDED_INTERMEDIATES):
        narrow = INTERMEDIATES * (arithmetic.coarse * size + arithmetic.underflow)
    if narrow is not None:
        error += narrow.where(size * unit_roundoff(arithmetic.dtype) > 1, 0) if exact else narrow
    may_overflow = arithmetic.is_linear or arithmetic.dtype != torch.float16
    return arithmetic.overflowing(error, size) if may_overflow else error


@dataclass(slots=True)
class Terms:
    """What the limit needs to know of each sum. A long sum's blocks add up to the whole's."""

    total: Tensor
    carried: Tensor | None  # of the terms' own errors
    size: Tensor  # of their magnitudes
    count: Tensor  # of those that are not zero
    are_small_integers: bool
    drift: Tensor | float = 0.0  # see `_drift`

    def __add__(self, other: "Terms") -> "Terms":
        errors = [each for each in (self.carried, other.carried) if each is not None]
        return Terms(
            self.total + other.total,
            sum(errors[1:], errors[0]) if errors else None,
            self.size + other.size,
            self.count + other.count,
            self.are_small_integers and other.are_small_integers,
            self.drift + other.drift,
        )

    def _typical_error(self, each: float) -> Tensor:
        """Independent roundings, at the size that partial sums in no special order have."""
        arithmetic, root = IN_FORCE.get(), self.count.clamp(min=1).sqrt()
        partial = (self.size / root).add_(self.total.abs()).minimum(self.size)
        share = TYPICAL_SUM * root * arithmetic.unit + each
        if arithmetic.is_short and arithmetic.admits(Shortcut.NARROW_SUMS):
            share = share + arithmetic.coarse * (root / 2 if arithmetic.is_linear else 1)
        error = (share * partial).add_(self.size, alpha=ARITHMETIC * arithmetic.unit)
        return arithmetic.overflowing(error, partial) if arithmetic.is_linear else error

    def error(self, each: float = 0.0) -> Tensor:
        if IN_FORCE.get().is_estimate:
            return self._typical_error(each)
        own = summation_error(self.size, self.count, exact=self.are_small_integers, each=each)
        return own if self.carried is None else own + self.carried


def _terms(of: OnParts, *balls: Ball) -> Terms:
    carried = None if all(x.error is None for x in balls) else of(lambda x: x.radius)
    total, size, count = (
        of(lambda x: x.mid),
        of(lambda x: x.reach),
        of(lambda x: x.mid.bool().double()),
    )
    return Terms(total, carried, size, count, are_small_integers(*balls))


def _drift(values: Tensor, size: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """The most that a running sum of up to this `size` loses by rounding these terms."""
    grid = 4 * IN_FORCE.get().unit * 2.0 ** size.clamp(min=TINY).log2().floor()
    grids = (grid / 2**finer for finer in range(_GRIDS))
    losses = (((values / g).round() * g - values).sum(dim, keepdim).abs() for g in grids)
    return torch.stack(list(losses)).amax(0)


def _in_blocks(
    term: Callable[..., Tensor], operands: Sequence[Tensor], *over: Any, size: Tensor | None = None
) -> Terms:
    x, dims = operands[0], over[0] or range(operands[0].ndim)
    if x.numel() > axes.BLOCK and x.shape[dim := max(dims, key=x.size)] > 1:
        halves = zip(
            *(t.chunk(2, dim) if t.shape[dim] > 1 else (t, t) for t in operands), strict=True
        )
        first, second = (_in_blocks(term, half, *over, size=size) for half in halves)
        return first + second
    values = as_ball(term(*operands))
    terms = _terms(lambda part: part(values).sum(*over), values)
    terms.drift = 0.0 if size is None else _drift(values.mid, size, *over)
    return terms


def sum_of(term: Callable[..., Tensor], *operands: Tensor, dim: Dims, keepdim: bool) -> Ball:
    """Σ term(operands), a block at a time. The other operands have the first one's rank."""
    terms, arithmetic = _in_blocks(term, operands, dim, keepdim), IN_FORCE.get()
    may_be_narrow = arithmetic.is_short and arithmetic.admits(Shortcut.NARROW_SUMS)
    if arithmetic.is_systematic and (terms.count > LONGEST_CHAIN).any() and not may_be_narrow:
        kept = torch.empty(operands[0].shape, device="meta").sum(list(dim or ()), True)
        size = terms.size.reshape(kept.shape)
        drift = _in_blocks(term, operands, dim, keepdim, size=size).drift
        terms.count = terms.count.minimum(LONGEST_CHAIN + terms.count / 2**_GRIDS)
        return rounded(terms.total, terms.error() + 2 * drift)
    return rounded(terms.total, terms.error())


def magnitude(x: Tensor, dim: Dims) -> Tensor:
    """Σ|x|, with every axis kept."""
    return _in_blocks(as_ball, [x], dim, True).size


@formula("sum", _SUM, axes=axes.unreduced)
def _sum(x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> Tensor:
    return sum_of(as_ball, x, dim=dim, keepdim=keepdim)


@formula("mean", _SUM, axes=axes.unreduced)
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, **_: object) -> Tensor:
    total = _sum(x, dim, keepdim)
    return total / (x.numel() // max(total.numel(), 1))


@formula("linalg_vector_norm", Trait.MULTIPLIES_OUT, axes=axes.unreduced)
def _norm(x: Tensor, order: float, dim: Dims, keepdim: bool, **_: object) -> Any:
    """torch's own formula takes the norm of one element for exact."""
    if order in (0, math.inf, -math.inf):
        return NotImplemented
    if order == 1:
        return sum_of(torch.abs, x, dim=dim, keepdim=keepdim)
    if order == 2:
        return sum_of(lambda x: x * x, x, dim=dim, keepdim=keepdim).sqrt()
    return sum_of(lambda x: x.abs() ** order, x, dim=dim, keepdim=keepdim) ** (1 / order)


define("_unsafe_masked_index_put_accumulate nansum", Trait.LINEAR)
define("norm renorm", Trait.MULTIPLIES_OUT)
define("dist linalg_vector_norm norm renorm", Trait.ZEROS_ADD_NOTHING)
define("renorm", sparsity=Sparsity.ROWS)
define("logsumexp", Trait.CARRIES_MASKS, axes=axes.unreduced)


@formula("logcumsumexp _logcumsumexp", Trait.CARRIES_MASKS)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Kernels scan with logaddexp, so each step's rounding is carried to the next."""
    if not x.ndim or not x.numel():
        return x
    if x.shape[dim] > LONG_SUM:  # its formula takes one step at a time
        raise NoLimit(f"it scans more than {LONG_SUM:,} elements")
    return torch.stack(list(accumulate(x.unbind(dim), torch.logaddexp)), dim)


def _on_parts(op: Any, named: Named) -> OnParts:
    balls = {name: value for name, value in named.items() if isinstance(value, Ball)}
    others = mids(named)
    return lambda part: schema.invoke(op, others, **{k: part(x) for k, x in balls.items()})


@primitive(
    """
    col2im reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward scatter_add
    trace unfold_backward
    """,
    _SUM,
)
@primitive("cumsum", _SUM, axes=axes.beside_dim)
@primitive(
    """
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward upsample_nearest1d_backward upsample_nearest2d_backward
    upsample_nearest3d_backward
    """,
    _SUM,
    axes=axes.planes,
)
@primitive(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward",
    _SUM | Trait.TRUSTS_POSITIONS,
    axes=axes.planes,
)
@primitive(
    """
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward
    fractional_max_pool3d_backward
    """,
    _SUM | Trait.TRUSTS_POSITIONS,
)
def additive(op: Any, named: Named) -> Ball:
    """Each output is a plain sum of some elements of the float arguments."""
    named = moves.data_as_balls(named)
    terms = _terms(_on_parts(op, named), *(x for x in named.values() if isinstance(x, Ball)))
    return rounded(terms.total, terms.error())


@primitive("index_add", Trait.LINEAR)
def _index_add(op: Any, named: Named) -> Ball:
    source = named["source"] if named["alpha"] == 1 else named["alpha"] * named["source"]
    return additive(op, named | {"source": source, "alpha": 1})


@primitive(
    "_index_put_impl index_put put", Trait.MAY_ACCUMULATE | Trait.LINEAR, ties=moves.repeated_writes
)
def _put(op: Any, named: Named) -> Any:
    return (additive if named["accumulate"] else moves.move)(op, named)


@primitive("scatter", Trait.MAY_ACCUMULATE | Trait.LINEAR, ties=moves.repeated_writes)
def _scatter(op: Any, named: Named) -> Any:
    if "reduce" not in named:
        return moves.move(op, named)
    x, dim, index, source, reduce = named.values()
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


def _rounds(factor: Ball) -> Tensor:
    return (factor.reach != 1).double()


def _multiplied(function: OnParts) -> Ball:
    """Each output is a product of elements."""
    arithmetic = IN_FORCE.get()
    y, size = function(lambda x: x.mid), function(lambda x: x.mid.abs())
    grown = function(lambda x: x.reach * (1 + ARITHMETIC * arithmetic.unit * _rounds(x)))
    if arithmetic.admits(Shortcut.NARROW_SUMS):  # hundreds of roundings, but not all of one sign
        narrow = function(lambda x: 1 + arithmetic.coarse * _rounds(x))
        grown = grown * narrow.clamp(max=_MOST_GROWTH)
    # A partial product may underflow, and then meet the factors above 1.
    gain, least = function(lambda x: x.mid.abs().clamp(min=1)), arithmetic.wide_underflow
    if arithmetic.admits(Shortcut.FLUSHED_OPERANDS):
        least = finfo(arithmetic.dtype).tiny
    return rounded(y, arithmetic.overflowing(grown - size + (gain * least).minimum(size), gain))


@primitive("cumprod prod", Trait.LINEAR_IN_FIRST, sparsity=Sparsity.FACTORS)
def _prod(op: Any, named: Named) -> Ball:
    x, dim, arithmetic = named["self"], named.get("dim"), IN_FORCE.get()
    factors = x.numel() if dim is None or not x.ndim else x.shape[dim]
    arithmetic.longest_sum = max(arithmetic.longest_sum, factors)
    return _multiplied(_on_parts(op, moves.data_as_balls(named)))


def _count(op: Any, named: Named, is_counted: Callable[[Tensor], Tensor]) -> Tensor:
    """Of each output's terms. index_reduce has no "sum", so they are counted by a product."""
    product, step = _on_parts(op, named | {"reduce": "prod"}), 2.0**-30
    return product(lambda x: 1 + step * is_counted(x.mid).double()).log().div(step).round()


@primitive("index_reduce scatter_reduce", Trait.LINEAR)
def _reduce_into(op: Any, named: Named) -> Ball:
    of, reduce, arithmetic = _on_parts(op, named), named["reduce"], IN_FORCE.get()
    if reduce == "prod":
        factors = _count(op, named, torch.ones_like).numpy().max(initial=0)
        arithmetic.longest_sum = max(arithmetic.longest_sum, int(factors))
        return _multiplied(of)
    if reduce == "sum":
        return additive(op, named)
    y, carried = of(lambda x: x.mid), of(lambda x: x.radius)
    if reduce != "mean":
        return Ball(y, _on_parts(op, named | {"reduce": "amax"})(lambda x: x.radius))
    every, not_zero = _count(op, named, torch.ones_like), _count(op, named, Tensor.bool)
    # Kernels sum the divisor in the op's type too, which is exact for few terms.
    terms = 1 + every.where(every * unit_roundoff(arithmetic.dtype) > 1, not_zero)
    each = ELEMENTARY * arithmetic.unit + arithmetic.coarse
    size = of(lambda x: x.mid.abs()) + carried
    return rounded(y, carried + summation_error(size, terms, exact=False, each=each))
