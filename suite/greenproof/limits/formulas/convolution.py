"""Convolutions and their gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from greenproof.limits.arithmetic import IN_FORCE, Shortcut
from greenproof.limits.axes import Axis, Splits
from greenproof.limits.ball import Ball
from greenproof.limits.formulas.products import bilinear
from greenproof.limits.registry import Trait, primitive
from greenproof.limits.schema import Named, either

aten = torch.ops.aten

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


def plane_maximum(x: Tensor, leading: int) -> Tensor:
    dims = list(range(leading, x.ndim))
    return x.amax(dims, keepdim=True) if x.numel() and dims else x


def _transforms(weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Winograd and FFT convolution spread the rounding errors of a tile over all its outputs."""
    arithmetic = IN_FORCE.get()
    if not arithmetic.admits(Shortcut.TRANSFORMS) or math.prod(weight.shape[2:]) == 1:
        return None
    short = max(arithmetic.coarse, arithmetic.operand_roundoff)
    gain = _WINOGRAD_4X4 * arithmetic.unit + _WINOGRAD_2X2 * short
    return lambda size: gain * plane_maximum(size, 2)


def _samples_and_channels(op: Any, named: Named, _: object) -> Splits:
    x = "input" if "input" in named else "self"
    is_plain = named["groups"] == 1 and not _geometry(op, named)[3]
    if "grad_output" not in named:
        channels = Axis({"weight": 0, "bias": 0}, {0: 1})
        return [[Axis({x: 0}, {0: 0}), *([channels] if is_plain else [])]]
    samples = Axis({"grad_output": 0, x: 0}, {0: 0})
    into, out = Axis({x: 1, "weight": 1}, {0: 1, 1: 1}), {"grad_output": 1, "weight": 0}
    by_parameters = [[Axis(out, {1: 0}), into], [Axis(out, {2: 0})]]
    return [[samples, into], *by_parameters] if is_plain else []


@primitive(
    """
    _convolution _mps_convolution _mps_convolution_transpose convolution convolution_overrideable
    cudnn_convolution cudnn_convolution_transpose miopen_convolution miopen_convolution_transpose
    miopen_depthwise_convolution mkldnn_convolution
    """,
    Trait.CONVOLUTION | Trait.LINEAR,
    axes=_samples_and_channels,
)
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

    return bilinear(convolve, x, weight, start, _transforms(weight))


@primitive(
    """
    cudnn_convolution_add_relu cudnn_convolution_relu miopen_convolution_add_relu
    miopen_convolution_relu
    """,
    Trait.CONVOLUTION,
)
def _convolution_and_relu(op: Any, named: Named) -> Tensor:
    y: Tensor = _convolution(op, named)
    if "z" in named:
        y = y + named["z"] * (1 if named["alpha"] is None else named["alpha"])
    return y.relu()


@primitive(
    """
    convolution_backward convolution_backward_overrideable mps_convolution_backward
    mps_convolution_transpose_backward
    """,
    Trait.CONVOLUTION | Trait.LINEAR,
    axes=_samples_and_channels,
)
def _convolution_backward(op: Any, named: Named) -> list[Tensor | None]:
    gradient, weight = named["grad_output"], named["weight"]
    x, geometry = either(named, "input", "self"), _geometry(op, named)

    def by(position: int, gradient: Tensor, other: Tensor) -> Any:
        operands = [gradient.new_empty(()).expand(each.shape) for each in (x, weight)]
        operands[1 - position] = other
        mask = [position == 0, position == 1, False]
        return aten.convolution_backward(gradient, *operands, None, *geometry, mask)[position]

    gradients: tuple[Callable[[], Tensor], ...] = (
        lambda: bilinear(partial(by, 0), gradient, weight, None, _transforms(weight)),
        lambda: bilinear(partial(by, 1), gradient, x, None, _transforms(weight)),
        lambda: gradient.sum([0, *range(2, gradient.ndim)]),
    )
    masked = zip(gradients, named["output_mask"], strict=False)
    return [compute() if is_wanted else None for compute, is_wanted in masked]
