"""Softmax, variances and the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds.arithmetic import IN_FORCE
from greenproof.bounds.ball import Ball, as_ball, bounded, formula, observed, primitive, rounded
from greenproof.bounds.schema import Named, either
from greenproof.numerics.limits import ARITHMETIC, ELEMENTARY


def shifted(x: Tensor, dim: int) -> tuple[Ball, Tensor]:
    """x less its maximum, and that maximum, which has no error: any shift gives one softmax."""
    x, arithmetic = as_ball(x), IN_FORCE.get()
    top = x.mid.amax(dim, keepdim=True) if x.numel() else x.mid.sum(dim, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    distance = x.mid - top
    # Online softmax rescales its sum at each new maximum, by a rounded exponential.
    error = arithmetic.unit * (ARITHMETIC * distance.abs() + ELEMENTARY)
    if arithmetic.lenient:  # both may first be multiplied by log₂ e
        error = error + ARITHMETIC * arithmetic.unit * top.abs()
    return rounded(distance, x.radius + error), top


@formula("_softmax")
def _softmax(x: Tensor, dim: int, *_: object) -> Ball:
    terms = shifted(x, dim)[0].exp()
    p = as_ball(terms / terms.sum(dim, keepdim=True))
    return bounded(p.mid, p.radius.clamp(max=1))


@formula("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, *_: object) -> Tensor:
    """A row that is masked throughout gives zeros."""
    is_masked = (as_ball(x).mid == -math.inf).all(dim, keepdim=True)
    return _softmax(x, dim).masked_fill(is_masked, 0)


def log_sum_exp(x: Tensor, dim: int) -> Tensor:
    distance, top = shifted(x, dim)
    return distance.exp().sum(dim, keepdim=True).log() + top


@formula("_log_softmax")
def _log_softmax(x: Tensor, dim: int, _: object) -> Tensor:
    distance, _top = shifted(x, dim)
    return distance - distance.exp().sum(dim, keepdim=True).log()


def _moments(x: Tensor, dims: list[int] | None) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of squared deviations from it.

    The precise limit admits two passes and Welford's method, whose errors are linear in mean/σ.
    The legal one also admits Σx² − (Σx)²/n, whose error is quadratic in it.
    """
    x, arithmetic = as_ball(x), IN_FORCE.get()
    with arithmetic.wider_than_float16():
        mean = as_ball(x.mean(dims, keepdim=True))
        count = x.numel() // max(mean.numel(), 1)
        # A running mean changes at every element, so zeros are not free as they are in a sum.
        running = (count + ELEMENTARY) * arithmetic.unit * x.mid.abs().mean(dims, keepdim=True)
        mean = bounded(mean.mid, mean.radius.maximum(running))
        centred = x - mean
        squares = as_ball((centred * centred).sum(dims, keepdim=True))
        if arithmetic.lenient:
            cancelled = 3 * (count + ARITHMETIC) * arithmetic.unit * count * mean.mid.square()
            cancelled += arithmetic.overflow(x.mid.square().sum(dims, keepdim=True))
            squares = bounded(squares.mid, squares.radius + cancelled)
    return mean, squares


@primitive("std std_mean var var_mean")
def _variance(op: Any, named: Named) -> Any:
    x, name = named["self"], op.overloadpacket.__name__
    mean, squares = _moments(x, named.get("dim") or None)
    correction = 1 if (given := either(named, "correction", "unbiased")) is None else given
    spread = squares / max(x.numel() // max(mean.numel(), 1) - correction, 0)
    shape = x.mid.sum(named.get("dim"), named.get("keepdim", False)).shape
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
    output = IN_FORCE.get().outputs[index]
    fits = output is not None and output.numel() == statistic.numel()
    return statistic.reshape(output.shape) if output is not None and fits else statistic


@formula("native_layer_norm")
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    y, mean, rstd = _standardised(x, list(range(-len(shape), 0)), eps)
    return [_affine(y, weight, bias, shape), _like_output(1, mean), _like_output(2, rstd)]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Inside a larger op, whose outputs hold no statistics."""
    mean, squares = _moments(x, [-1])
    return (x - mean) * _inverse_deviation(squares / x.shape[-1], eps) * weight + bias


@formula("native_group_norm")
def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> list[Tensor]:
    samples, channels, area, groups, eps = sizes
    y, mean, rstd = _standardised(x.reshape(samples, groups, channels // groups * area), [2], eps)
    y = _affine(y.reshape(samples, channels, area), weight, bias, [channels, 1])
    return [y.reshape(x.shape), mean.squeeze(2), rstd.squeeze(2)]


@formula("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int] | int, weight: Tensor | None, eps: float | None) -> Any:
    if isinstance(shape, int):  # torch 2.8 gives a count of axes, and has one output
        return _rms_norm(x, list(x.shape[x.ndim - shape :]), weight, eps)[0]
    if eps is None:
        eps = torch.finfo(torch.promote_types(IN_FORCE.get().dtype, torch.float32)).eps
    rstd = _inverse_deviation((x * x).mean(list(range(-len(shape), 0)), keepdim=True), eps)
    outputs = IN_FORCE.get().outputs
    if len(outputs) < 2 or outputs[1] is None or not outputs[1].numel():  # MPS saves no statistic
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
    """
)
def _batch_norm(op: Any, named: Named) -> list[Tensor]:
    """What it saves for the backward op is left unjudged: MPS keeps σ² where others keep 1/σ."""
    x, training = named["input"], named.get("training", "with_update" in op._schema.name)
    _, mean, variance = _batch_statistics(named, training)
    y = (x - mean) * _inverse_deviation(variance, either(named, "eps", "epsilon"))
    if training and named.get("running_mean") is not None:
        momentum = either(named, "momentum", "exponential_average_factor")
        count = x.numel() // x.shape[1]
        for name, new in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
            named[name].copy_((1 - momentum) * named[name] + momentum * new.flatten())
    return [_affine(y, named["weight"], named["bias"], mean.shape)]


@primitive(
    """
    batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    native_batch_norm_backward
    """
)
def _batch_norm_backward(op: Any, named: Named) -> list[Tensor]:
    gradient = either(named, "grad_out", "grad_output")
    training = either(named, "train", "update") is not False
    dims, mean, variance = _batch_statistics(named, training)
    rstd = _inverse_deviation(variance, either(named, "eps", "epsilon"))
    standardised, count = (named["input"] - mean) * rstd, gradient.numel() // gradient.shape[1]
    by_weight, by_bias = (
        each.sum(dims, keepdim=True) for each in (gradient * standardised, gradient)
    )
    if training:
        gradient = gradient - (by_bias + standardised * by_weight) / count
    by_input = _affine(gradient * rstd, named["weight"], None, mean.shape)
    return [by_input, by_weight.flatten(), by_bias.flatten()]


def _sum_beside(x: Tensor, dim: int, like: Tensor) -> Tensor:
    return x.movedim(dim, 0).reshape(x.shape[dim], -1).sum(1).reshape(like.shape)


@formula("_weight_norm_interface")
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> list[Tensor]:
    norms = _sum_beside(v * v, dim, g).sqrt()
    return [v * g / norms, norms]


@formula("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    by_g = _sum_beside(gradient * v, dim, g) / norms
    return g / norms * (gradient - v * by_g / norms), by_g
