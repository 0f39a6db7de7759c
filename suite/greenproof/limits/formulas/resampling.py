"""Pooling, interpolation and grid sampling."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits import axes, schema
from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.ball import Ball, as_ball, mids, rounded
from greenproof.limits.budgets import ARITHMETIC, ELEMENTARY
from greenproof.limits.formulas import sums
from greenproof.limits.formulas.convolution import plane_maximum
from greenproof.limits.registry import NoLimit, Trait, define, formula, primitive
from greenproof.limits.schema import Named

aten = torch.ops.aten


def _window(x: Tensor, y: Tensor, dims: int, reach: int) -> int:
    """The most elements that meet in one, as the last `dims` sizes change from x's to y's."""
    pairs = zip(x.shape[-dims:], y.shape[-dims:], strict=True)
    return math.prod(reach * math.ceil(max(a / max(b, 1), 1)) + 1 for a, b in pairs)


@primitive(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    """,
    Trait.LINEAR,
    axes=axes.planes,
)
def _average_pool(op: Any, named: Named) -> Ball:
    (name, x), arithmetic, dims = next(iter(named.items())), IN_FORCE.get(), schema.spatial_dims(op)
    parts = x.mid, x.reach, x.radius, x.mid.bool().double(), torch.ones_like(x.mid)
    y, size, carried, used, whole = (schema.invoke(op, mids(named), **{name: p}) for p in parts)
    kernel = named.get("kernel_size")
    terms = math.prod((kernel * dims)[:dims]) if kernel else _window(x, y, dims, 1)
    count = (terms * used / whole).nan_to_num(0).ceil()  # of those that are not zero
    each = dims * (ELEMENTARY * arithmetic.unit + arithmetic.coarse)  # a division for each axis
    error = sums.summation_error(size.abs(), count, exact=False, each=each)
    return rounded(y, carried.abs() + error)


def _pair(sizes: list[int]) -> list[int]:
    return (list(sizes) * 2)[:2]


@formula("max_pool2d_backward", Trait.LINEAR_IN_FIRST | Trait.TRUSTS_POSITIONS, axes=axes.planes)
def _max_pool_backward(gradient: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    """MPS is given no indices, so a window's gradient may go to any of its equal maxima."""
    values = as_ball(x).mid
    peaks, indices = aten.max_pool2d_with_indices(values, *geometry)
    y = as_ball(aten.max_pool2d_with_indices_backward(gradient, x, *geometry, indices))
    kernel, (top, left), dilation = (_pair(geometry[i]) for i in (0, 2, 3))
    stride = _pair(geometry[1] or kernel)
    # With ceil_mode, the last window may pass the padding by up to a stride.
    padded = functional.pad(values, (left, left + stride[1], top, top + stride[0]), value=math.nan)

    def at(plane: Tensor, row: int, column: int) -> Tensor:
        strided = plane[..., row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        return strided[..., : peaks.shape[-2], : peaks.shape[-1]]

    is_peak = {place: at(padded, *place) == peaks for place in product(*map(range, kernel))}
    contested = as_ball(gradient).mid.abs() * (torch.stack([*is_peak.values()]).sum(0) > 1)
    slack = torch.zeros_like(padded)
    for place, is_here in is_peak.items():
        at(slack, *place).add_(contested * is_here)
    slack = slack[..., top : top + x.shape[-2], left : left + x.shape[-1]]
    return rounded(y.mid, y.radius + slack)


_WIDEST_BOX = 64
_INTERPOLATIONS = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_trilinear3d
"""


define(
    """
    grid_sampler_2d_backward grid_sampler_3d_backward upsample_bicubic2d_backward
    upsample_bilinear2d_backward upsample_linear1d_backward upsample_trilinear3d_backward
    """,
    Trait.LINEAR_IN_FIRST,
)


def _near(x: Tensor, y: Tensor, dims: int, taps: int) -> Tensor:
    """For each element of y, the sum of all of x that may reach it, however corners are aligned."""
    for axis in range(-dims, 0):
        ratio = x.shape[axis] / max(y.shape[axis], 1)
        reach, x = math.ceil((taps / 2 + 1) * max(ratio, 1)), x.movedim(axis, -1)
        if reach > _WIDEST_BOX or not x.numel():
            near = x.sum(-1, keepdim=True).expand(*x.shape[:-1], y.shape[axis])
        else:
            centres = ((torch.arange(y.shape[axis]) + 0.5) * ratio).long()
            near = functional.pad(x, (reach, reach)).unfold(-1, 2 * reach + 1, 1).sum(-1)
            near = near[..., centres]
        x = near.movedim(-1, axis)
    return x


@primitive(" ".join(f"{n} {n}_backward" for n in _INTERPOLATIONS.split()), axes=axes.planes)
def _interpolation(op: Any, named: Named) -> Any:
    """A weight follows from a coordinate in float32, so its error is absolute and grows with it."""
    if op._overloadname == "vec":  # by torch's kernel, as its decomposition has exact coordinates
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *named.values())
    (name, x), arithmetic, dims = next(iter(named.items())), IN_FORCE.get(), schema.spatial_dims(op)
    y = schema.invoke(op, named, **{name: x.mid})
    is_backward, is_linear = name == "grad_output", "linear" in op._schema.name
    taps = 2 if is_linear else 6
    source = y if is_backward else x
    terms = _window(x, y, dims, taps) if is_backward or "_aa" in op._schema.name else taps**dims
    count = _near(x.mid.bool().double(), y, dims, taps).clamp(max=terms)
    # The weights' magnitudes sum to 1, or with negative lobes to less than 1.6 for each axis.
    lobes = 1 if is_linear else 1.6**dims
    gain = lobes * (_window(x, y, dims, 1) if is_backward else 1)
    size = (gain * plane_maximum(x.mid.abs(), 2)).minimum(lobes * _near(x.mid.abs(), y, dims, taps))
    weights = dims * taps * arithmetic.coarse
    if arithmetic.noise:  # the terms' errors then add in squares
        size, weights = size.minimum(_near(x.mid.square(), y, dims, taps).sqrt()), weights / taps
    coordinates = 2 * ARITHMETIC * sum(source.shape[-dims:]) * arithmetic.unit
    each = coordinates + dims * taps * ELEMENTARY * arithmetic.unit + weights
    error = sums.summation_error(size, count, exact=False, each=each)
    return rounded(y, gain * plane_maximum(x.radius, 2) + error)


@primitive("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward")
def _grid_sample(op: Any, named: Named) -> Any:
    """Right for a nearby grid, which admits either side of a jump, but for rounded weights."""
    named, arithmetic, dims = mids(named), IN_FORCE.get(), schema.spatial_dims(op)
    x, grid, roundoff = named["input"], named["grid"], arithmetic.unit + arithmetic.coarse
    if ELEMENTARY * roundoff * max(x.shape[2:]) > 1:  # the corners say nothing of what lies between
        raise NoLimit("its type cannot tell the input's pixels apart")

    def at(signs: tuple[int, ...]) -> list[Tensor]:
        shift = ELEMENTARY * roundoff * (1 + grid.abs()) * torch.tensor(signs)
        wanted = {"output_mask": [True, True]} if "output_mask" in named else {}
        found = schema.invoke(op, named, grid=grid + shift, **wanted)
        return [found] if isinstance(found, Tensor) else list(found)

    middle, corners = at((0,) * dims), [at(signs) for signs in product((-1, 1), repeat=dims)]
    # The weights' magnitudes sum to less than 1.6 for each axis, and their slopes' to less than 4.
    sizes, terms = [1.6**dims * plane_maximum(x.abs(), 2)], 4**dims
    if (gradient := named.get("grad_output")) is not None:
        by_point = (gradient.abs() * sizes[0]).sum(1)[..., None] * 2 * max(x.shape[2:])
        sizes = [1.6**dims * gradient.abs().sum(list(range(2, x.ndim)), keepdim=True), by_point]
        terms += max(x.shape[1], math.prod(grid.shape[1:-1]))
    each, results = 4 * dims * ELEMENTARY * roundoff, []
    for index, (y, size) in enumerate(zip(middle, sizes, strict=True)):
        moved = torch.stack([(corner[index] - y).abs() for corner in corners]).amax(0)
        error = sums.summation_error(size, torch.tensor(terms), exact=False, each=each)
        results.append(rounded(y, moved + error))
    return results if gradient is not None else results[0]
