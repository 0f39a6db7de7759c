"""Activation functions and their gradients. Most follow torch's own decompositions."""

import torch
from torch import Tensor

from greenproof.limits import axes
from greenproof.limits.ball import Ball
from greenproof.limits.registry import Trait, define, formula

# torch has not tagged these as pointwise.
define("gelu gelu_backward hardswish hardswish_backward", axes=axes.elementwise)


@formula("sigmoid_backward", Trait.REORDERS)
def _sigmoid_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * (y * (1 - y))


@formula("silu", Trait.REORDERS)
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@formula("silu_backward", Trait.REORDERS)
def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


@formula("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> list[Tensor]:
    """Its second output is a private note to the backward op."""
    return [x.clamp(max=0) - (-x.abs()).exp().log1p()]


@formula("log_sigmoid_backward", Trait.REORDERS)
def _log_sigmoid_backward(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
    """The forward op's note is not trusted."""
    share = (small := (-x.abs()).exp()) / (1 + small)
    return gradient * (1 - share).where(x < 0, share)


@formula("hardswish_backward")
def _hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """At its two kinks, torch's releases differ on which side's slope to take."""
    kink = Ball(*(torch.tensor(each, dtype=torch.float64) for each in (3, 1e-15)))
    return (gradient * (x / 3 + 0.5)).where(x < kink, gradient).where(x > -kink, 0)


@formula("hardshrink_backward softshrink_backward")
def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= threshold, 0)
