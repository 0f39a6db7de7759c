"""Where an exact op may rightly answer otherwise than the host does."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds.schema import spatial_dims
from greenproof.numerics.measure import same_bits
from greenproof.ops.call import Call, Slots, base_name, tensors_in

_POOLS = """
    adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices
"""
SELECTIONS = (
    f"{_POOLS} argmax argmin cummax cummin kthvalue max median min mode nanmedian sort topk"
)

Choice = tuple[int, Tensor, Tensor]  # an output, its right value, and where any value will do


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _picked(call: Call, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The elements that `indices` name, and which of the indices are in range."""
    x, dim = call.args[0], call.named.get("dim")
    if base_name(call.op) in _POOLS.split():
        spatial = spatial_dims(call.op)
        x, dim, shaped = x.flatten(-spatial), -1, indices.flatten(-spatial)
    elif dim is None or not x.ndim:
        x, dim, shaped = x.flatten(), 0, indices.flatten()
    else:
        shaped = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    inside = shaped.clamp(0, x.shape[dim] - 1)
    return x.gather(dim, inside).reshape(indices.shape), (inside == shaped).reshape(indices.shape)


def _in_one_window(call: Call, a: Tensor, b: Tensor) -> Tensor:
    spatial = spatial_dims(call.op)
    sizes, is_near = call.args[0].shape[-spatial:], torch.ones_like(a, dtype=torch.bool)
    for axis in range(-1, -spatial - 1, -1):
        kernel, dilation = (call.named.get(name) for name in ("kernel_size", "dilation"))
        reach = math.ceil(sizes[axis] / a.shape[axis])
        if kernel:
            reach = ((kernel * spatial)[axis] - 1) * ((dilation or [1]) * spatial)[axis]
        is_near &= (a % sizes[axis] - b % sizes[axis]).abs() <= reach
        a, b = a // sizes[axis], b // sizes[axis]
    return is_near


def _are_distinct(indices: Tensor, dim: int) -> Tensor:
    return (indices.sort(dim)[0].diff(dim=dim) != 0).all(dim, keepdim=True)


def _of_selection(call: Call, right: list[Tensor], actual: list[Tensor]) -> Iterator[Choice]:
    """An index is right if it names an equal element, and none twice."""
    name, last, dim = base_name(call.op), len(right) - 1, call.named.get("dim", 0)
    if call.named.get("stable") or (last == 0 and not name.startswith("arg")):
        return
    (chosen, is_valid), values = _picked(call, actual[-1]), _picked(call, right[-1])[0]
    if name == "topk" and not call.named["sorted"]:  # the order is free as well
        ranks = chosen.argsort(dim=dim).argsort(dim=dim)
        values = values.sort(dim)[0].gather(dim, ranks)
        yield 0, values, torch.zeros_like(is_valid)
    if name == "mode" and call.args[0].ndim:  # any of the most frequent values will do

        def count(value: Tensor) -> Tensor:
            x: Tensor = call.args[0]
            kept = value if value.ndim == x.ndim else value.unsqueeze(dim)
            return (x == kept).sum(dim).reshape(value.shape)

        values = chosen.where(count(chosen) == count(values), values)
        yield 0, values, torch.zeros_like(is_valid)
    is_valid &= _same(chosen, values)
    if name in ("sort", "topk") and is_valid.ndim:
        is_valid &= _are_distinct(actual[-1], dim)
    if name in _POOLS.split():
        is_valid &= _in_one_window(call, actual[-1], right[-1])
    yield last, right[-1], is_valid & (actual[-1] != right[-1])


def _is_too_close_to_call(x: Tensor, other: Tensor | float) -> Tensor:
    """A scalar may or may not be rounded to x's type first, and a subnormal may count as zero."""
    wide, tiny = torch.as_tensor(other, dtype=torch.float64), torch.finfo(torch.float32).tiny
    is_rounded_to_x = (wide.to(x.dtype) == x) & (wide != x.double()) & (not wide.ndim)
    return is_rounded_to_x | ((x.double().abs().maximum(wide.abs()) < tiny) & (wide != x.double()))


def _times_written(call: Call) -> Any:
    name, named = base_name(call.op), call.named
    counts = torch.zeros(call.args[0].shape, dtype=torch.int64)
    if name == "scatter":
        return counts.scatter_add(
            named["dim"], named["index"], torch.ones_like(named["index"]).long()
        )
    if name == "index_copy":
        return counts.index_add(
            named["dim"], named["index"], counts.new_ones(named["source"].shape)
        )
    if name == "put":
        return counts.put(named["index"], torch.ones_like(named["index"]), accumulate=True)
    return torch.ops.aten.index_put(counts, named["indices"], counts.new_ones(()), True)


def open_choices(call: Call, right: Slots, actual: Slots) -> Iterator[Choice]:
    name, rights, actuals = base_name(call.op), tensors_in(right), tensors_in(actual)
    forms = ([(t.shape, t.dtype) for t in each] for each in (rights, actuals))
    if next(forms) != next(forms) or all(map(same_bits, rights, actuals)):
        return
    if name in SELECTIONS.split():
        yield from _of_selection(call, rights, actuals)
    elif name in ("_index_put_impl", "index_copy", "index_put", "put", "scatter"):
        if not (call.named.get("accumulate") or "reduce" in call.named):
            yield 0, rights[0], _times_written(call) > 1  # any of the writes may land last
    elif name in ("eq", "ge", "gt", "le", "lt", "ne") and call.args[0].is_floating_point():
        yield 0, rights[0], _is_too_close_to_call(*call.args[:2])
    elif name in ("_to_copy", "copy") and not rights[0].is_floating_point():
        source = call.args[name == "copy"]
        if source.is_floating_point() and rights[0].dtype != torch.bool:
            fits = (source.double() - rights[0]).abs() < 1  # C leaves any other cast undefined
            yield 0, rights[0], ~fits
