"""Ops that move or fill in values and round nothing, and those that give no values at all."""

from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes, schema
from greenproof.limits.ball import Ball, as_ball, bounded, exact, mids, writable
from greenproof.limits.registry import NoLimit, Tie, Trait, define, formula, primitive
from greenproof.limits.schema import Named, mapped, tensors_in

_NEAREST = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d
"""
_POSITIONS = {"index", "indices", "mask"}  # the arguments that hold no data

define(
    """
    _assert_async _assert_scalar _assert_tensor_metadata _cudnn_init_dropout_state
    _cudnn_rnn_flatten_weight _efficientzerotensor _fused_sdp_choice
    _has_compatible_shallow_copy_type _linalg_check_errors _pin_memory _unsafe_view
    _use_cudnn_ctc_loss _use_miopen_ctc_loss is_pinned is_same_size is_set_to record_stream
    resize_as set unsafe_split unsafe_split_with_sizes
    """,
    Trait.BOOKKEEPING,
)
define(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize",
    Trait.BOOKKEEPING | Trait.ALLOCATES,
)
define(
    """
    _efficientzerotensor _pack_padded_sequence _unsafe_masked_index eye full ones repeat_interleave
    scalar_tensor view_as_complex view_as_real zeros
    """,
    Trait.MOVES,
)
define("as_strided_copy as_strided_scatter", Trait.READS_STORAGE)
define("copy fill zero", Trait.OVERWRITES)
define("clone", axes=axes.elementwise)
define(_NEAREST, axes=axes.planes)


def data_as_balls(named: Named) -> Named:
    return {k: v if k in _POSITIONS else mapped(as_ball, v) for k, v in named.items()}


def _radii(named: Named) -> Named:
    """The arguments with each bound in place of its value."""

    def radius(name: str, value: Any) -> Any:
        if name == "value" and not isinstance(value, Tensor):
            return float(as_ball(value).radius)
        return mapped(lambda each: each.radius if isinstance(each, Ball) else each, value)

    return {name: radius(name, value) for name, value in named.items()}


@primitive(
    """
    _reshape_alias _unsafe_view alias as_strided detach diagonal expand lift_fresh permute select
    slice split split_with_sizes squeeze t transpose unbind unfold unsafe_split
    unsafe_split_with_sizes unsqueeze view
    """,
    Trait.MOVES,
)
def _view(op: Any, named: Named) -> Any:
    (x, *rest), options = schema.unbind(op, named)
    x = x if isinstance(x, Ball) else as_ball(x)
    return _rearranged(x, op, *rest, **options)


def _rearranged(x: Ball, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    view = method(x.numbers, *args, **kwargs)
    error = None if x.error is None else method(x.error, *args, **kwargs)
    if isinstance(view, Tensor):
        return Ball(view, error)
    return list(map(Ball, view, error or [None] * len(view)))


# Formulas call these often, so they skip torch's dispatcher.
for _name in "flatten", "reshape", "transpose", "unsqueeze":
    setattr(Ball, _name, partialmethod(_rearranged, getattr(Tensor, _name)))


@primitive(
    f"""
    _chunk_cat _unsafe_index alias_copy block_diag cat channel_shuffle clone constant_pad_nd copy
    diag_embed diagonal_backward diagonal_copy diagonal_scatter embedding expand_copy fill flip
    gather im2col index index_copy index_fill index_select lift_fresh_copy masked_scatter
    masked_scatter_backward masked_select max_unpool2d max_unpool3d narrow_copy permute_copy
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat
    replication_pad1d replication_pad2d replication_pad3d roll rot90 select_backward select_scatter
    slice_backward slice_scatter split_with_sizes_copy squeeze_copy stack t_copy take transpose_copy
    tril triu unbind_copy unfold_copy unsqueeze_copy view_copy zero {_NEAREST}
    """,
    Trait.MOVES,
)
def move(op: Any, named: Named) -> Any:
    """A bound travels with its value."""
    name, first = next(iter(named.items()))
    if isinstance(first, Ball) and not first.is_floating_point():
        mid = schema.invoke(op, mids(named | {name: first.mid}))
    else:
        named = data_as_balls(named)
        balls = [each for each in tensors_in(list(named.values())) if isinstance(each, Ball)]
        is_alone = isinstance(first, Ball) and len(balls) == 1 and "value" not in named
        if is_alone and first.error is None:  # only the chosen elements need widening
            return mapped(
                lambda y: exact(y.double()), schema.invoke(op, named | {name: first.numbers})
            )
        mid = schema.invoke(op, mids(named))
    radius = schema.invoke(op, _radii(named))
    return Ball(mid, radius) if isinstance(mid, Tensor) else list(map(Ball, mid, radius))


def repeated_writes(op: Any, named: Named, right: list[Tensor], _: object) -> Iterator[Tie]:
    """Of several writes to one position, any may land last, which matters only if they differ."""
    values = schema.either(named, "values", "src", "source")
    are_alike = values is None or values.numel() == 1
    if are_alike or named.get("accumulate") or "reduce" in named:
        return
    name, index = schema.base_name(op), named.get("index")
    counts = torch.zeros(named["self"].shape, dtype=torch.int64)
    if index is None:
        counts = torch.ops.aten.index_put(counts, named["indices"], counts.new_ones(()), True)
    elif name == "scatter":
        counts = counts.scatter_add(named["dim"], index, torch.ones_like(index).long())
    elif name == "index_copy":
        counts = counts.index_add(named["dim"], index, counts.new_ones(named["source"].shape))
    else:
        counts = counts.put(index, torch.ones_like(index), accumulate=True)
    yield 0, right[0], counts > 1


def _undefined_casts(
    op: Any, named: Named, right: list[Tensor], actual: list[Tensor]
) -> Iterator[Tie]:
    """Of a float that the new type cannot hold. torch's releases differ on float8's end."""
    source, y = schema.either(named, "src", "self"), right[0]
    if not source.is_floating_point() or y.is_complex() or y.dtype == torch.bool:
        return
    if not y.is_floating_point():
        yield 0, y, ~((source.double() - y).abs() < 1)
    elif y.element_size() == 1:
        most, found = torch.finfo(y.dtype).max, actual[0].double() * source.double().sign()
        yield 0, y, (source.double().abs() > most) & ~(found < most)


define("index_copy", ties=repeated_writes)
define("copy", ties=_undefined_casts, axes=axes.elementwise)


@primitive("empty_like new_empty new_empty_strided")
@primitive("full_like new_full new_ones new_zeros ones_like zeros_like", Trait.MOVES)
def _fill(op: Any, named: Named) -> Tensor:
    x = named["self"]
    filled = schema.invoke(op, named, self=x.mid if isinstance(x, Ball) else x)
    return writable(filled) if filled.is_floating_point() else filled


@formula("_to_copy", Trait.MOVES, ties=_undefined_casts, axes=axes.elementwise)
def _cast(x: Tensor, *, dtype: torch.dtype | None, **_: object) -> Tensor:
    """Inside an op, each step has the op's type already. Elsewhere `stepwise` rounds a cast."""
    if (dtype or x.dtype).is_floating_point:
        return writable(x)
    if dtype == torch.bool:
        return x != 0
    x = as_ball(x)
    if ((x.mid - x.radius).to(dtype) != (x.mid + x.radius).to(dtype)).any():
        raise NoLimit("rounding decides an index")
    return x.mid.to(dtype)


@formula("_local_scalar_dense", Trait.MOVES)
def _item(x: Ball) -> Any:
    if not x.is_exact:
        raise NoLimit("its formula reads a rounded value")
    return x.mid.item()


@formula("where", Trait.MOVES)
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


@formula("masked_fill", Trait.MOVES, axes=axes.elementwise)
def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return _where(mask, value, x)
