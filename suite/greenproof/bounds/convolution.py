"""Convolution, pooling, interpolation and sampling."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.bounds import schema, sums
from greenproof.bounds.arithmetic import IN_FORCE
from greenproof.bounds.ball import Ball, as_ball, formula, mids, primitive, rounded
from greenproof.bounds.schema import Named, either
from greenproof.numerics.limits import ARITHMETIC, ELEMENTARY

aten = torch.ops.aten

FORWARD = """
    _convolution _mps_convolution _mps_convolution_transpose convolution convolution_overrideable
    cudnn_convolution cudnn_convolution_transpose miopen_convolution miopen_convolution_transpose
    miopen_depthwise_convolution mkldnn_convolution
"""
BACKWARD = """
    convolution_backward convolution_backward_overrideable mps_convolution_backward
    mps_convolution_transpose_backward
"""
# By how much Winograd's transforms can magnify a rounding error, against a direct sum's magnitude.
_WINOGRAD_4X4, _WINOGRAD_2X2 = 256, 8
_UNFOLDED = 2**24


def _geometry(op: Any, named: Named) -> list[Any]:
    transposed = named.get("transposed", "transpose" in op._schema.name)
    extra = named.get("output_padding", [0])
    return [
        *(named[k] for k in ("stride", "padding", "dilation")),
        transposed,
        extra,
        named["groups"],
    ]


def _plane_maximum(x: Tensor, leading: int) -> Tensor:
    dims = list(range(leading, x.ndim))
    return x.amax(dims, keepdim=True) if x.numel() and dims else x


def _transforms(weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Winograd and FFT convolution spread the rounding errors of a tile over all its outputs."""
    arithmetic = IN_FORCE.get()
    if not arithmetic.lenient or math.prod(weight.shape[2:]) == 1:
        return None
    short = max(arithmetic.coarse, arithmetic.operand_roundoff)
    gain = _WINOGRAD_4X4 * arithmetic.unit + _WINOGRAD_2X2 * short
    return lambda size: gain * _plane_maximum(size, 2)


@primitive(FORWARD)
def _convolution(op: Any, named: Named) -> Ball:
    x, weight, bias = next(iter(named.values())), named["weight"], named.get("bias")
    geometry = _geometry(op, named)
    start = None if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2))

    def convolve(x: Tensor, weight: Tensor) -> Any:
        # The host unfolds a float64 input whole, so a large one goes a few channels at a time.
        is_plain = named["groups"] == 1 and not geometry[3]
        pieces = 1 + x.numel() * math.prod(weight.shape[2:]) // _UNFOLDED if is_plain else 1
        pairs = zip(x.chunk(pieces, 1), weight.chunk(pieces, 1), strict=True)
        return sum(aten.convolution(*pair, None, *geometry) for pair in pairs)

    return sums.bilinear(convolve, x, weight, start, _transforms(weight))


@primitive(
    """
    cudnn_convolution_add_relu cudnn_convolution_relu miopen_convolution_add_relu
    miopen_convolution_relu
    """
)
def _convolution_and_relu(op: Any, named: Named) -> Tensor:
    y: Tensor = _convolution(op, named)
    if "z" in named:
        y = y + named["z"] * (1 if named["alpha"] is None else named["alpha"])
    return y.relu()


@primitive(BACKWARD)
def _convolution_backward(op: Any, named: Named) -> list[Tensor | None]:
    gradient, weight = named["grad_output"], named["weight"]
    x, geometry = either(named, "input", "self"), _geometry(op, named)

    def by(position: int, gradient: Tensor, other: Tensor) -> Any:
        operands = [gradient.new_empty(()).expand(each.shape) for each in (x, weight)]
        operands[1 - position] = other
        mask = [position == 0, position == 1, False]
        return aten.convolution_backward(gradient, *operands, None, *geometry, mask)[position]

    gradients: tuple[Callable[[], Tensor], ...] = (
        lambda: sums.bilinear(partial(by, 0), gradient, weight, None, _transforms(weight)),
        lambda: sums.bilinear(partial(by, 1), gradient, x, None, _transforms(weight)),
        lambda: gradient.sum([0, *range(2, gradient.ndim)]),
    )
    masked = zip(gradients, named["output_mask"], strict=False)
    return [compute() if is_wanted else None for compute, is_wanted in masked]


def _window(x: Tensor, y: Tensor, dims: int, reach: int) -> int:
    """The most elements that meet in one, as the last `dims` sizes change from x's to y's."""
    pairs = zip(x.shape[-dims:], y.shape[-dims:], strict=True)
    return math.prod(reach * math.ceil(max(a / max(b, 1), 1)) + 1 for a, b in pairs)


@primitive(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    """
)
def _average_pool(op: Any, named: Named) -> Ball:
    (name, x), arithmetic, dims = next(iter(named.items())), IN_FORCE.get(), schema.spatial_dims(op)
    parts = x.mid, x.mid.abs() + x.radius, x.radius
    y, size, carried = (schema.invoke(op, mids(named), **{name: part}) for part in parts)
    kernel = named.get("kernel_size")
    terms = math.prod((kernel * dims)[:dims]) if kernel else _window(x, y, dims, 1)
    each = dims * (ELEMENTARY * arithmetic.unit + arithmetic.coarse)  # a division for each axis
    error = sums.summation_error(size.abs(), torch.tensor(terms), exact=False, each=each)
    return rounded(y, carried.abs() + error)


def _pair(sizes: list[int]) -> list[int]:
    return (list(sizes) * 2)[:2]


@formula("max_pool2d_backward")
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


_INTERPOLATIONS = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_trilinear3d
"""


@primitive(" ".join(f"{name} {name}_backward" for name in _INTERPOLATIONS.split()))
def _interpolation(op: Any, named: Named) -> Any:
    """A weight follows from a coordinate in float32, so its error is absolute and grows with it."""
    if op._overloadname == "vec":
        return NotImplemented
    (name, x), arithmetic, dims = next(iter(named.items())), IN_FORCE.get(), schema.spatial_dims(op)
    y = schema.invoke(op, named, **{name: x.mid})
    is_backward, is_linear = name == "grad_output", "linear" in op._schema.name
    taps = 2 if is_linear else 6
    source = y if is_backward else x
    terms = _window(x, y, dims, taps) if is_backward or "_aa" in op._schema.name else taps**dims
    # The weights' magnitudes sum to 1, or with negative lobes to less than 1.6 for each axis.
    gain = (1 if is_linear else 1.6**dims) * (_window(x, y, dims, 1) if is_backward else 1)
    coordinates = 2 * ARITHMETIC * sum(source.shape[-dims:]) * arithmetic.unit
    each = coordinates + dims * taps * (ELEMENTARY * arithmetic.unit + arithmetic.coarse)
    size = gain * _plane_maximum(x.mid.abs(), 2)
    error = sums.summation_error(size, torch.tensor(terms), exact=False, each=each)
    return rounded(y, (gain * _plane_maximum(x.radius, 2) + error).expand_as(y))


@primitive("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward")
def _grid_sample(op: Any, named: Named) -> Any:
    """Right for a nearby grid, which admits either side of a jump, but for rounded weights."""
    named, arithmetic, dims = mids(named), IN_FORCE.get(), schema.spatial_dims(op)
    x, grid, roundoff = named["input"], named["grid"], arithmetic.unit + arithmetic.coarse

    def at(signs: tuple[int, ...]) -> list[Tensor]:
        shift = ELEMENTARY * roundoff * (1 + grid.abs()) * torch.tensor(signs)
        wanted = {"output_mask": [True, True]} if "output_mask" in named else {}
        found = schema.invoke(op, named, grid=grid + shift, **wanted)
        return [found] if isinstance(found, Tensor) else list(found)

    middle, corners = at((0,) * dims), [at(signs) for signs in product((-1, 1), repeat=dims)]
    # The weights' magnitudes sum to less than 1.6 for each axis, and their slopes' to less than 4.
    sizes, terms = [1.6**dims * _plane_maximum(x.abs(), 2)], 4**dims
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
