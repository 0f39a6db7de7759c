"""Ops that choose among their operand's elements, and the ties in which they are free."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes, schema
from greenproof.limits.ball import Ball, bounded
from greenproof.limits.registry import Tie, Trait, define, primitive
from greenproof.limits.schema import Named, base_name, spatial_dims


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _picked(x: Tensor, dim: int | None, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The elements that `indices` name, and which of the indices are in range."""
    if dim is None or not x.ndim:
        x, dim, shaped = x.flatten(), 0, indices.flatten()
    else:
        shaped = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    inside = shaped.clamp(0, x.shape[dim] - 1)
    return x.gather(dim, inside).reshape(indices.shape), (inside == shaped).reshape(indices.shape)


def _are_distinct(indices: Tensor, dim: int) -> Tensor:
    return (indices.sort(dim)[0].diff(dim=dim) != 0).all(dim, keepdim=True)


def _equal_elements(
    op: Any, named: Named, right: list[Tensor], actual: list[Tensor]
) -> Iterator[Tie]:
    """An index is right if it names an equal element, and none twice."""
    name, last, x, dim = base_name(op), len(right) - 1, named["self"], named.get("dim")
    if named.get("stable") or (last == 0 and not name.startswith("arg")):
        return
    (chosen, is_valid), values = _picked(x, dim, actual[-1]), _picked(x, dim, right[-1])[0]
    dim = dim or 0
    if name == "topk" and not named["sorted"]:  # the order is free as well
        ranks = chosen.argsort(dim=dim).argsort(dim=dim)
        values = values.sort(dim)[0].gather(dim, ranks)
        yield 0, values, torch.zeros_like(is_valid)
    if name == "mode" and x.ndim:  # any of the most frequent values will do

        def count(value: Tensor) -> Any:
            kept = value if value.ndim == x.ndim else value.unsqueeze(dim)
            return (x == kept).sum(dim).reshape(value.shape)

        values = chosen.where(count(chosen) == count(values), values)
        yield 0, values, torch.zeros_like(is_valid)
    is_valid &= _same(chosen, values)
    if name in ("sort", "topk") and is_valid.ndim:
        is_valid &= _are_distinct(actual[-1], dim)
    yield last, right[-1], is_valid & (actual[-1] != right[-1])


def _equal_in_a_window(
    op: Any, named: Named, right: list[Tensor], actual: list[Tensor]
) -> Iterator[Tie]:
    spatial, a, b = spatial_dims(op), actual[-1], right[-1]
    x, sizes = named["self"].flatten(-spatial), named["self"].shape[-spatial:]
    chosen, is_inside = _picked(x, -1, a.flatten(-spatial))
    is_equal = is_inside & _same(chosen, _picked(x, -1, b.flatten(-spatial))[0])
    is_valid = is_equal.reshape(a.shape) & (a != b)
    for axis in range(-1, -spatial - 1, -1):
        reach = math.ceil(sizes[axis] / a.shape[axis])
        if kernel := named.get("kernel_size"):
            reach = ((kernel * spatial)[axis] - 1) * ((named.get("dilation") or [1]) * spatial)[
                axis
            ]
        is_valid &= (a % sizes[axis] - b % sizes[axis]).abs() <= reach
        a, b = a // sizes[axis], b // sizes[axis]
    yield len(right) - 1, right[-1], is_valid


define(
    """
    _unique _unique2 angle frexp hardtanh heaviside max_pool2d nan_to_num nextafter threshold
    unique_consecutive unique_dim
    """,
    Trait.SELECTS,
)
define(
    "argmax argmin cummax cummin kthvalue max median min mode nanmedian sort topk",
    Trait.SELECTS,
    ties=_equal_elements,
)
define(
    """
    adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices
    """,
    Trait.SELECTS,
    ties=_equal_in_a_window,
)
define("max_pool2d max_pool2d_with_indices max_pool3d_with_indices", axes=axes.planes)


@primitive("amax amin aminmax max min", Trait.SELECTS)
def _extreme(op: Any, named: Named) -> Any:
    """These rise with each element, so the ends of the bounds give the ends of the result."""
    if op._overloadname in ("dim", "other"):
        return NotImplemented
    x = named["self"]
    ends = [schema.invoke(op, named, self=x.mid + sign * x.radius) for sign in (0, -1, 1)]

    def between(y: Tensor, low: Tensor, high: Tensor) -> Ball:
        return bounded(y, (y - low).maximum(high - y))

    return between(*ends) if isinstance(ends[0], Tensor) else tuple(map(between, *ends))
