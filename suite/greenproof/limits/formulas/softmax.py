"""Softmax, its logarithm, and their gradients."""

import math

from torch import Tensor

from greenproof.limits import axes
from greenproof.limits.arithmetic import IN_FORCE, Shortcut
from greenproof.limits.ball import Ball, as_ball, bounded, rounded
from greenproof.limits.budgets import ARITHMETIC, ELEMENTARY
from greenproof.limits.registry import Trait, define, formula

FAR = 1e4  # exp(−FAR) is zero in every type, and FAR is finite in float16

define("_log_softmax _safe_softmax _softmax logsumexp", neutral=-FAR)


def shifted(x: Tensor, dim: int) -> tuple[Ball, Tensor]:
    """x less its maximum, and that maximum, which has no error: any shift gives one softmax."""
    x, arithmetic = as_ball(x), IN_FORCE.get()
    top = x.mid.amax(dim, keepdim=True) if x.numel() else x.mid.sum(dim, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    distance = x.mid - top
    # Online softmax rescales its sum at each new maximum, by a rounded exponential.
    error = arithmetic.unit * (ARITHMETIC * distance.abs() + ELEMENTARY)
    if arithmetic.admits(Shortcut.FAST_FUNCTIONS):  # both may first be multiplied by log₂ e
        error = error + ARITHMETIC * arithmetic.unit * top.abs()
    return rounded(distance, error if x.error is None else error + x.error), top


@formula("_softmax", axes=axes.beside_dim)
def _softmax(x: Tensor, dim: int, *_: object) -> Ball:
    terms = shifted(x, dim)[0].exp()
    p = as_ball(terms / terms.sum(dim, keepdim=True))
    return bounded(p.mid, p.radius.clamp(max=1))


@formula("_safe_softmax", axes=axes.beside_dim)
def safe_softmax(x: Tensor, dim: int, *_: object) -> Tensor:
    """A row that is masked throughout gives zeros."""
    is_masked = (as_ball(x).mid == -math.inf).all(dim, keepdim=True)
    return _softmax(x, dim).masked_fill(is_masked, 0)


def log_sum_exp(x: Tensor, dim: int) -> Tensor:
    distance, top = shifted(x, dim)
    return distance.exp().sum(dim, keepdim=True).log() + top


@formula("_log_softmax", Trait.CARRIES_MASKS, axes=axes.beside_dim)
def _log_softmax(x: Tensor, dim: int, _: object) -> Tensor:
    distance, _top = shifted(x, dim)
    return distance - distance.exp().sum(dim, keepdim=True).log()


@formula("_softmax_backward_data", Trait.LINEAR_IN_FIRST, axes=axes.beside_dim)
def _softmax_backward(gradient: Tensor, p: Tensor, dim: int, _: object) -> Tensor:
    weighted = gradient * p
    return weighted - p * weighted.sum(dim, keepdim=True)


@formula("_log_softmax_backward_data", Trait.LINEAR_IN_FIRST, axes=axes.beside_dim)
def _log_softmax_backward(gradient: Tensor, log_p: Tensor, dim: int, _: object) -> Tensor:
    return gradient - log_p.exp() * gradient.sum(dim, keepdim=True)
