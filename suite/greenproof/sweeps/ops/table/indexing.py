"""Ops that read or write elements by an index or a mask."""

import math

import torch
from torch import Tensor

from greenproof.sweeps.draws import Shape
from greenproof.sweeps.ops.entry import ALL, FLOATS, NUMBERS, Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.shapes import POSITIONS, Shapes
from greenproof.sweeps.ops.table.arguments import MASKS, Make, mask, resized, scalar, size_along


def _below(d: Operands, high: int, shape: Shape) -> Tensor:
    """Random, and with the last position among them."""
    if not high and all(shape):
        raise IndexError("an empty axis has no position")
    indices = d.integers(max(high, 1), *shape)
    indices.view(-1)[-1:] = max(high - 1, 0)
    return indices


def _positions(count: int, dtype: torch.dtype = torch.int64) -> Make:
    return lambda d: _below(d, size_along(d), (count,)).to(dtype)


def _permutation(d: Operands) -> Tensor:
    return d.normal(size_along(d)).argsort()


def _source(d: Operands) -> Tensor:
    return d.shaped(resized(d, d["index"].numel()) if d.shape else ())


def _smaller(d: Operands) -> Tensor:
    return _below(d, size_along(d), tuple(size - size // 3 for size in d.shape))


def _distinct(d: Operands) -> Tensor:
    return d.normal(*d.shape).argsort(d["dim"]).contiguous()


def _of_length(size: int) -> Make:
    return lambda d: _below(d, size_along(d), resized(d, size))


def _axis(d: Operands, axis: int, *shape: int) -> Tensor:
    """Indices that count from either end."""
    return _below(d, d.shape[axis], shape) - d.shape[axis] * d.chance(0.3, shape)


def _put_values(d: Operands) -> Tensor:
    return d.shaped(torch.ops.aten.index(d["self"], d["indices"]).shape)


_LISTS = (_positions(5), _permutation, _positions(1), _positions(0), _positions(9, torch.int32))
_ALONG = (_distinct, _smaller, _of_length(1), _of_length(11), _of_length(0))
_INDICES: tuple[Make, ...] = (
    lambda d: [_axis(d, 0, 4)],
    lambda d: [None, _axis(d, 1, 2, 3)],
    lambda d: [_axis(d, 0, 3, 1), _axis(d, 1, 5).int()],
    lambda d: [_axis(d, 0, 6), None, _axis(d, 2, 6)],
    lambda d: [mask(d)],
    lambda d: [d.chance(0.5, d.shape[:1])],
    lambda d: [_axis(d, 0, 0)],
)
_REDUCE = ("sum", "amax", "amin", "mean", "prod")

indexing = Family("indexing", POSITIONS)
indexing("index_select", ALL, index=(*_LISTS, lambda d: _below(d, size_along(d), ())))
indexing("index_add", ALL, index=_LISTS, source=_source, alpha=(1, -2))
indexing("index_copy", ALL, index=_LISTS[:4], source=_source)
indexing("index_fill.int_Scalar", ALL, index=_LISTS[:4])
indexing(
    "index_reduce", FLOATS, "forward optional", index=_LISTS[:4], source=_source, reduce=_REDUCE[1:]
)
indexing("gather", ALL, index=_ALONG, sparse_grad=False)
indexing(
    "scatter.src scatter.value scatter_add",
    ALL,
    index=_ALONG,
    src=(lambda d: d.shaped(d["index"].shape), Operands.values),
)
indexing(
    "scatter_reduce.two",
    NUMBERS,
    index=_ALONG,
    src=lambda d: d.shaped(d["index"].shape),
    reduce=_REDUCE,
)
indexing("index.Tensor", ALL, indices=_INDICES)
indexing("index_put", ALL, indices=_INDICES, values=(_put_values, scalar))
indexing("take", ALL, index=lambda d: _below(d, math.prod(d.shape), (3, 4)))
indexing(
    "put",
    NUMBERS,
    index=lambda d: _below(d, math.prod(d.shape), (7,)),
    source=lambda d: d.values(7),
)
indexing("masked_select masked_scatter", ALL, mask=MASKS)
indexing(
    "select_scatter",
    ALL,
    index=(0, -1),
    src=lambda d: d.shaped(d["self"].select(d["dim"], 0).shape),
)
indexing(
    "slice_scatter",
    ALL,
    start=(1, None),
    end=(None, -1),
    step=(1, 2),
    src=lambda d: d.shaped(
        resized(d, len(range(size_along(d))[d["start"] : d["end"] : d["step"]]))
    ),
)
indexing(
    "diagonal_scatter",
    "float32 int64",
    offset=(0, 1),
    src=lambda d: d.shaped(d["self"].diagonal(d["offset"]).shape),
)
indexing(
    "repeat_interleave.Tensor",
    "int64 int32",
    "structured",
    repeats=lambda d: d.integers(4, math.prod(d.shape)).to(d.dtype),
)

# (rows of the table, *positions, width)
_TABLES = Shapes(
    usual=((9, 5, 7), (3, 2, 40, 16), (203, 3, 21, 33), (17, 6, 1)),
    degenerate=((1, 1, 1), (5, 0, 3), (4, 3)),
    large=((65539, 67, 2), (2, 4099, 3), (5, 3, 4099)),
    full=((50257, 4, 128, 64),),
)
indexing(
    "embedding",
    f"{FLOATS} int64",
    "",
    _TABLES,
    weight=lambda d: d.values(d.shape[0], d.columns),
    indices=lambda d: _below(d, d.shape[0], d.shape[1:-1]).to(d["_index_type"]),
    _index_type=(torch.int64, torch.int32),
    padding_idx=(-1, 0, 2),
    sparse=False,
)
indexing(
    "_embedding_bag embedding_bag.padding_idx",
    FLOATS,
    "finite",
    _TABLES,
    weight=lambda d: d.values(d.shape[0], d.columns),
    indices=lambda d: d.dense(_below(d, d.shape[0], (12,))),
    offsets=lambda d: d.dense(torch.tensor([0, 3, 3, 8, *[12] * d["include_last_offset"]])),
    mode=(0, 1, 2),
    per_sample_weights=(None, lambda d: d.values(12) if d["mode"] == 0 else None),
    padding_idx=(-1, 0),
    scale_grad_by_freq=False,
    sparse=False,
)
