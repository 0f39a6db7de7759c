"""Ops that move or select values and round nothing. A bound travels with its value."""

from typing import Any

import torch
from torch import Tensor

from greenproof.bounds import schema
from greenproof.bounds.ball import (
    Ball,
    NoLimit,
    as_ball,
    bounded,
    formula,
    mapped,
    mids,
    primitive,
)
from greenproof.bounds.schema import Named

VIEWS = """
    _reshape_alias _unsafe_view alias as_strided detach diagonal expand lift_fresh permute select
    slice split split_with_sizes squeeze t transpose unbind unfold unsafe_split
    unsafe_split_with_sizes unsqueeze view
"""
COPIES = """
    _chunk_cat _unsafe_index _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d alias_copy block_diag cat channel_shuffle clone constant_pad_nd copy
    diag_embed diagonal_backward diagonal_copy diagonal_scatter embedding expand_copy fill flip
    gather im2col index index_copy index_fill index_select masked_scatter masked_scatter_backward
    masked_select max_unpool2d max_unpool3d narrow_copy permute_copy pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d
    replication_pad3d roll rot90 select_backward select_scatter slice_backward slice_scatter
    split_with_sizes_copy squeeze_copy stack t_copy take transpose_copy tril triu unbind_copy
    unfold_copy unsqueeze_copy upsample_nearest1d upsample_nearest2d upsample_nearest3d view_copy
    zero
"""
FILLS = "full_like new_full new_ones new_zeros ones_like zeros_like"
_POSITIONS = {"index", "indices", "mask"}  # the arguments that hold no data


def data_as_balls(named: Named) -> Named:
    def convert(value: Any) -> Any:
        return as_ball(value) if isinstance(value, Tensor) else value

    return {k: v if k in _POSITIONS else mapped(convert, v) for k, v in named.items()}


def radii(named: Named) -> Named:
    """The arguments with each bound in place of its value."""

    def radius(name: str, value: Any) -> Any:
        if name == "value" and not isinstance(value, Tensor):
            return float(as_ball(value).radius)
        return mapped(lambda each: each.radius if isinstance(each, Ball) else each, value)

    return {name: radius(name, value) for name, value in named.items()}


@primitive(VIEWS + COPIES)
def move(op: Any, named: Named) -> Any:
    first = next(iter(named.values()))
    if isinstance(first, Ball) and not first.is_floating_point():
        mid = schema.invoke(op, mids(named | {next(iter(named)): first.mid}))
    else:
        named = data_as_balls(named)
        mid = schema.invoke(op, mids(named))
    radius = schema.invoke(op, radii(named))
    return Ball(mid, radius) if isinstance(mid, Tensor) else list(map(Ball, mid, radius))


@primitive(FILLS + " empty_like new_empty new_empty_strided")
def _fill(op: Any, named: Named) -> Tensor:
    filled = schema.invoke(op, named, self=named["self"].mid)
    return as_ball(filled) if filled.is_floating_point() else filled


@formula("_to_copy")
def _cast(x: Ball, *, dtype: torch.dtype | None, **_: object) -> Tensor:
    if (dtype or x.dtype).is_floating_point:
        x = as_ball(x)
        return Ball(x.mid.clone(), x.radius.clone())
    if dtype == torch.bool:
        return x != 0
    x = as_ball(x)
    if ((x.mid - x.radius).to(dtype) != (x.mid + x.radius).to(dtype)).any():
        raise NoLimit("rounding decides an index")
    return x.mid.to(dtype)


@formula("_local_scalar_dense")
def _item(x: Ball) -> Any:
    if x.radius.any():
        raise NoLimit("its formula reads a rounded value")
    return x.mid.item()


@formula("where")
def _where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    if not torch.result_type(a, b).is_floating_point:
        raise NoLimit("rounding decides an index")
    a, b = as_ball(a), as_ball(b)
    chosen = condition.mid if isinstance(condition, Ball) else condition
    radius = torch.where(chosen, a.radius, b.radius)
    if isinstance(condition, Ball):  # a tie, which may fall either way
        either = (a.mid - b.mid).abs() + a.radius.maximum(b.radius)
        radius = torch.where(condition.radius > 0, either, radius)
    return bounded(torch.where(chosen, a.mid, b.mid), radius)


@formula("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return _where(mask, value, x)


@primitive("amax amin aminmax max min")
def _extreme(op: Any, named: Named) -> Any:
    """These rise with each element, so the ends of the bounds give the ends of the result."""
    if op._overloadname in ("dim", "other"):
        return NotImplemented
    x = named["self"]
    ends = [schema.invoke(op, named, self=x.mid + sign * x.radius) for sign in (0, -1, 1)]

    def between(y: Tensor, low: Tensor, high: Tensor) -> Ball:
        return bounded(y, (y - low).maximum(high - y))

    return between(*ends) if isinstance(ends[0], Tensor) else tuple(map(between, *ends))
