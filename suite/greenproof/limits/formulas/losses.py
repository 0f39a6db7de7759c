"""Loss functions and their gradients."""

from typing import Any

import torch
from torch import Tensor

from greenproof.limits.axes import Axis, Splits
from greenproof.limits.formulas.activations import log_sigmoid
from greenproof.limits.formulas.sums import sum_of
from greenproof.limits.registry import Trait, define, formula, primitive
from greenproof.limits.schema import Named

_MEAN = 1  # as torch numbers its reductions


def _squared_error(x: Tensor, target: Tensor) -> Tensor:
    error = x - target
    return error * error


@formula("mse_loss")
def _mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    if not reduction:
        return _squared_error(x, target)
    x, target = torch.broadcast_tensors(x, target)
    total = sum_of(_squared_error, x, target, dim=None, keepdim=False)
    return total / x.numel() if reduction == _MEAN else total


@formula("mse_loss_backward")
def _mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (2 / x.numel() if reduction == _MEAN else 2) * (x - target) * gradient


def _label_weights(x: Tensor, labels: Tensor, weight: Any, ignored: int) -> tuple[Tensor, Tensor]:
    """The labels as positions among the classes, and their weights."""
    is_ignored = labels == ignored
    labels = labels.long().masked_fill(is_ignored, 0)
    weights = x.new_ones(labels.shape) if weight is None else weight[labels]
    return labels, weights.masked_fill(is_ignored, 0)


def _total_weight(x: Tensor, labels: Tensor, weight: Any, ignored: int) -> Tensor | int:
    """Without weights it is a count, which no kernel may add up in 16 bits."""
    if weight is None:
        return int((labels != ignored).sum())
    return _label_weights(x, labels, weight, ignored)[1].sum()


def _as_index(x: Tensor, per_row: Tensor) -> Tensor:
    axis = min(x.ndim - 1, 1)
    return per_row.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])


@primitive("nll_loss_forward nll_loss2d_forward", Trait.LINEAR_IN_FIRST)
def _nll_loss(op: Any, named: Named) -> list[Tensor]:
    """The total weight is a private note to the backward op, for which XLA leaves a placeholder."""
    x, labels = named["self"], named["target"]
    classes, weights = _label_weights(x, labels, named["weight"], named["ignore_index"])
    picked = x.gather(min(x.ndim - 1, 1), _as_index(x, classes)).reshape(labels.shape)
    weighted = picked if named["weight"] is None else picked * weights
    losses = (-weighted).masked_fill(labels == named["ignore_index"], 0)
    if named["reduction"] == _MEAN:
        return [losses.sum() / _total_weight(x, labels, named["weight"], named["ignore_index"])]
    return [losses.sum() if named["reduction"] else losses]


@formula("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    note: Any,
) -> Tensor:
    """The forward op's `note` is not trusted. A block of a call has all rows' labels there."""
    classes, weights = _label_weights(x, labels, weight, ignored)
    if reduction == _MEAN:
        every_label = labels if note.is_floating_point() else note
        weights = weights / _total_weight(x, every_label, weight, ignored)
    by_picked = _as_index(x, (-gradient * weights).masked_fill(labels == ignored, 0))
    return torch.zeros_like(x).scatter(min(x.ndim - 1, 1), _as_index(x, classes), by_picked)


@formula("binary_cross_entropy_with_logits")
def _logistic_loss(x: Tensor, target: Tensor, weight: Any, positive: Any, reduction: int) -> Tensor:
    scale = 1 if positive is None else (positive - 1) * target + 1
    losses: Tensor = (1 - target) * x - scale * log_sigmoid(x)[0]
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction else losses


def _rows(op: Any, named: Named, _: object) -> Splits:
    return [[Axis({"self": 0, "target": 0}, {0: 0})]] if not named["grad_output"].ndim else []


define("nll_loss_backward", axes=_rows)
