"""Variances and the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes
from greenproof.limits.arithmetic import IN_FORCE, Shortcut
from greenproof.limits.axes import Axis, Splits
from greenproof.limits.ball import Ball, as_ball, bounded, observed
from greenproof.limits.budgets import ARITHMETIC, ELEMENTARY
from greenproof.limits.formulas.sums import LONG_SUM, magnitude, sum_of
from greenproof.limits.registry import Trait, define, formula, primitive
from greenproof.limits.schema import Named, Outputs, either

_NORM = Trait.MULTIPLIES_OUT
_GRADIENT = _NORM | Trait.LINEAR_IN_FIRST


def _squared_distance(x: Tensor, mean: Tensor) -> Tensor:
    centred = x - mean
    return centred * centred


def _moments(x: Tensor, dims: list[int] | None) -> tuple[Ball, Ball]:
    """The mean, and the sum of squared deviations from it.

    The precise limit admits two passes and Welford's method, whose errors are linear in mean/σ.
    The legal one also admits Σx² − (Σx)²/n, whose error is quadratic in it.
    """
    x, arithmetic = as_ball(x), IN_FORCE.get()
    with arithmetic.of_statistics():
        mean = as_ball(x.mean(dims, keepdim=True))
        count = x.numel() // max(mean.numel(), 1)
        # A running mean changes at every element, so zeros are not free as they are in a sum.
        size = magnitude(x, dim=dims) / count
        running = (arithmetic.roundings(count) + ELEMENTARY) * arithmetic.unit * size
        mean = bounded(mean.mid, mean.radius.maximum(running))
        squares = sum_of(_squared_distance, x, mean, dim=dims, keepdim=True)
        if arithmetic.admits(Shortcut.ONE_PASS_VARIANCE):
            offset = count * mean.mid.square()
            cancelled = 3 * (arithmetic.roundings(count) + ARITHMETIC) * arithmetic.unit * offset
            cancelled = arithmetic.overflowing(cancelled, squares.mid + offset)
            squares = bounded(squares.mid, squares.radius + cancelled)
    return mean, squares


@primitive("std std_mean var var_mean", Trait.ZEROS_ADD_NOTHING, axes=axes.unreduced)
def _variance(op: Any, named: Named) -> Any:
    x, name = named["self"], op.overloadpacket.__name__
    mean, squares = _moments(x, named.get("dim") or None)
    correction = 1 if (given := either(named, "correction", "unbiased")) is None else given
    spread = squares / max(x.numel() // max(mean.numel(), 1) - correction, 0)
    shape = mean.mid.sum(named.get("dim"), named.get("keepdim", False)).shape
    spread = (spread.sqrt() if "std" in name else spread).reshape(shape)
    return (spread, mean.reshape(shape)) if "mean" in name else spread


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).rsqrt()


def _standardised(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """For an op whose second and third outputs are the mean and 1/σ."""
    mean, squares = _moments(x, dims)
    rstd = _inverse_deviation(squares / math.prod(x.shape[dim] for dim in dims), eps)
    return (x - observed(1, mean)) * observed(2, rstd), mean, rstd


def _like_output(index: int, statistic: Tensor) -> Tensor:
    """Backends differ in which axes of size 1 they keep."""
    output = IN_FORCE.get().output(index)
    fits = output is not None and output.numel() == statistic.numel()
    return statistic.reshape(output.shape) if output is not None and fits else statistic


def _rows(op: Any, named: Named, outputs: Outputs) -> Splits:
    rank = named["input"].ndim
    count = named.get("normalized_shape_ndim") or len(named["normalized_shape"])  # as in torch 2.8
    rows = [axes.shared(named, outputs, axis, rank) for axis in range(rank - count)]
    columns = Axis({"grad_out": -1, "input": -1, "weight": -1, "bias": -1}, {1: -1, 2: -1})
    return [rows, [columns]] if "grad_out" in named else [rows]


def _channels(op: Any, named: Named, outputs: Outputs) -> Splits:
    channels = Axis(
        {name: min(x.ndim - 1, 1) for name, x in named.items() if isinstance(x, Tensor)},
        {index: min(y.ndim - 1, 1) for index, y in enumerate(outputs) if y is not None},
    )
    has_samples = op._schema.name == "aten::native_group_norm"
    return [[channels, *([axes.shared(named, outputs, 0, 2)] if has_samples else [])]]


define("_fused_rms_norm_backward", _GRADIENT, axes=_rows)
define("native_group_norm_backward", _GRADIENT, axes=_channels)
define("_batch_norm_with_update_functional _native_batch_norm_legit_functional", _NORM)
define(
    """
    _batch_norm_with_update _fused_rms_norm _native_batch_norm_legit cudnn_batch_norm
    miopen_batch_norm native_batch_norm native_group_norm native_layer_norm
    """,
    Trait.ZEROS_ADD_NOTHING,
)
define(
    "batch_norm cudnn_batch_norm instance_norm miopen_batch_norm native_batch_norm",
    Trait.UPDATES_STATISTICS,
)


@formula("native_layer_norm", _NORM, axes=_rows)
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    y, mean, rstd = _standardised(x, list(range(-len(shape), 0)), eps)
    return [_affine(y, weight, bias, shape), _like_output(1, mean), _like_output(2, rstd)]


@formula("native_layer_norm_backward", _GRADIENT, axes=_rows)
def _layer_norm_backward(gradient: Tensor, x: Tensor, shape: list[int], *rest: Any) -> Any:
    mean, rstd, weight, bias, wanted = rest
    sizes = x.shape[: x.ndim - len(shape)].numel(), math.prod(shape)
    rows, width = gradient.reshape(sizes), sizes[1]
    standardised = (x.reshape(sizes) - mean.reshape(-1, 1)) * rstd.reshape(-1, 1)
    by_x = by_weight = by_bias = None
    if wanted[0]:
        scaled = _affine(rows, weight, None, [width])
        along = standardised * (scaled * standardised).sum(1, keepdim=True)
        centred = scaled * width - scaled.sum(1, keepdim=True) - along
        by_x = (rstd.reshape(-1, 1) / width * centred).reshape(x.shape)
    if wanted[1] and weight is not None:
        by_weight = (rows * standardised).sum(0).reshape(shape)
    if wanted[2] and bias is not None:
        by_bias = rows.sum(0).reshape(shape)
    return by_x, by_weight, by_bias


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Inside a larger op, whose outputs hold no statistics."""
    mean, squares = _moments(x, [-1])
    return (x - mean) * _inverse_deviation(squares / x.shape[-1], eps) * weight + bias


@formula("native_group_norm", _NORM, axes=_channels)
def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> list[Tensor]:
    samples, channels, area, groups, eps = sizes
    y, mean, rstd = _standardised(x.reshape(samples, groups, channels // groups * area), [2], eps)
    y = _affine(y.reshape(samples, channels, area), weight, bias, [channels, 1])
    return [y.reshape(x.shape), mean.squeeze(2), rstd.squeeze(2)]


@formula("_fused_rms_norm", _NORM, axes=_rows)
def _rms_norm(x: Tensor, shape: list[int] | int, weight: Tensor | None, eps: float | None) -> Any:
    if isinstance(shape, int):  # torch 2.8 gives a count of axes, and has one output
        return _rms_norm(x, list(x.shape[x.ndim - shape :]), weight, eps)[0]
    if eps is None:
        eps = torch.finfo(torch.promote_types(IN_FORCE.get().dtype, torch.float32)).eps
    rstd = _inverse_deviation((x * x).mean(list(range(-len(shape), 0)), keepdim=True), eps)
    if (saved := IN_FORCE.get().output(1)) is None or not saved.numel():  # MPS saves no statistic
        return [_affine(x * rstd, weight, None, shape)]
    return [_affine(x * observed(1, rstd), weight, None, shape), _like_output(1, rstd)]


def _batch_statistics(named: Named, training: bool) -> tuple[list[int], Tensor, Tensor]:
    x = named["input"]
    dims, shape = [0, *range(2, x.ndim)], [1, -1, *[1] * (x.ndim - 2)]
    if not training:
        return dims, named["running_mean"].reshape(shape), named["running_var"].reshape(shape)
    mean, squares = _moments(x, dims)
    return dims, mean, squares / (x.numel() // x.shape[1])


@primitive(
    """
    _batch_norm_no_update _batch_norm_with_update _native_batch_norm_legit
    _native_batch_norm_legit_no_training cudnn_batch_norm miopen_batch_norm native_batch_norm
    """,
    _NORM,
    axes=_channels,
)
def _batch_norm(op: Any, named: Named) -> list[Tensor]:
    """What it saves is judged through the backward op, unless the sums are too long for that."""
    x, training = named["input"], named.get("training", "with_update" in op._schema.name)
    _, mean, variance = _batch_statistics(named, training)
    eps, count = either(named, "eps", "epsilon"), x.numel() // max(x.shape[1], 1)
    rstd = _inverse_deviation(variance, eps)
    if training and named.get("running_mean") is not None:
        momentum = either(named, "momentum", "exponential_average_factor")
        for name, new in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
            named[name].copy_((1 - momentum) * named[name] + momentum * new.flatten())
    y = _affine((x - mean) * rstd, named["weight"], named["bias"], mean.shape)
    saved = IN_FORCE.get().usable_output(2) if training and count > LONG_SUM else None
    if saved is None or saved.numel() != mean.numel():
        return [y]
    # Most backends keep 1/σ, and MPS keeps σ².
    spreads = (as_ball(_like_output(2, each)) for each in (rstd, variance, variance + eps))
    nearest = min(spreads, key=lambda each: float((each.mid - saved).abs().nansum()))
    return [y, _like_output(1, mean), nearest]


def _near_the_saved(statistic: Tensor, saved: Tensor | None, count: int) -> Tensor:
    """A backward kernel reads it, so the wide bound of a long sum is of no use to that kernel."""
    if count <= LONG_SUM or saved is None or saved.numel() != statistic.numel():
        return statistic
    ball = as_ball(statistic)
    distance = (as_ball(saved).mid.reshape(ball.shape) - ball.mid).abs()
    return bounded(ball.mid, ball.radius.fmin(distance + ball.radius * LONG_SUM / count))


@primitive(
    """
    batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    native_batch_norm_backward
    """,
    _GRADIENT,
    axes=_channels,
)
def _batch_norm_backward(op: Any, named: Named) -> list[Tensor]:
    gradient = either(named, "grad_out", "grad_output")
    training = either(named, "train", "update") is not False
    dims, mean, variance = _batch_statistics(named, training)
    rstd = _inverse_deviation(variance, either(named, "eps", "epsilon"))
    count = gradient.numel() // gradient.shape[1]
    if training and not IN_FORCE.get().noise:
        mean = _near_the_saved(mean, named["save_mean"], count)
        rstd = _near_the_saved(rstd, either(named, "save_invstd", "save_var"), count)
    standardised = (named["input"] - mean) * rstd
    by_weight, by_bias = (
        each.sum(dims, keepdim=True) for each in (gradient * standardised, gradient)
    )
    if training:
        gradient = gradient - (by_bias + standardised * by_weight) / count
    by_input = _affine(gradient * rstd, named["weight"], None, mean.shape)
    return [by_input, by_weight.flatten(), by_bias.flatten()]


def _sum_beside(x: Tensor, dim: int, like: Tensor) -> Tensor:
    return x.movedim(dim, 0).reshape(x.shape[dim], -1).sum(1).reshape(like.shape)


@formula("_weight_norm_interface", _NORM | Trait.ZEROS_ADD_NOTHING)
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> list[Tensor]:
    norms = _sum_beside(v * v, dim, g).sqrt()
    return [v * g / norms, norms]


@formula("_weight_norm_interface_backward", _GRADIENT)
def _weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    by_g = _sum_beside(gradient * v, dim, g) / norms
    return g / norms * (gradient - v * by_g / norms), by_g
