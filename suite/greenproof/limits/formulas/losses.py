"""Loss functions and their gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.axes import Axis, Splits
from greenproof.limits.ball import Ball, rounded
from greenproof.limits.budgets import ARITHMETIC, ELEMENTARY
from greenproof.limits.formulas.activations import log_sigmoid
from greenproof.limits.formulas.linalg import exact_operands
from greenproof.limits.formulas.softmax import FAR
from greenproof.limits.formulas.sums import sum_of
from greenproof.limits.registry import Sparsity, Trait, define, formula, primitive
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


@formula("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """torch's decomposition also counts the labels after the first −1."""
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    is_used = (labels >= 0).cumprod(-1)
    labels = labels * is_used
    is_a_label = torch.zeros_like(labels).scatter_add(-1, labels, is_used) > 0
    margins = (1 - rows.gather(-1, labels)[..., None] + rows[:, None]).clamp(min=0)
    is_left_out = (is_used == 0)[..., None] | is_a_label[:, None]
    losses: Tensor = margins.masked_fill(is_left_out, 0).sum((1, 2)) / rows.shape[-1]
    if not reduction:
        return losses.reshape(x.shape[:-1])
    return losses.mean() if reduction == _MEAN else losses.sum()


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


@primitive("nll_loss_forward nll_loss2d_forward", Trait.LINEAR_IN_FIRST, sparsity=Sparsity.LABELS)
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


def _used_steps(named: Named) -> Tensor:
    return torch.arange(len(named["log_probs"]))[:, None] < torch.as_tensor(named["input_lengths"])


def _alignments(named: Named) -> tuple[Named, Tensor, Tensor, Tensor]:
    """The arguments of CTC's forward op, its two outputs, and the bound of each sample's loss.

    Each step of the recursion rounds twice at the size of the logarithms that it carries. Those of
    the paths that matter are no larger than the loss, if the inputs are normalised.
    """
    named = exact_operands(named)
    x, forward = named["log_probs"], torch.ops.aten._ctc_loss
    loss, log_alpha = forward(*(named[name] for name in schema.bind(forward.default, (), {})))
    steps = torch.as_tensor(named["input_lengths"])
    size = loss.abs() + 2 * x.logsumexp(-1).clamp(min=0).where(_used_steps(named), 0).sum(0)
    return named, loss, log_alpha, IN_FORCE.get().unit * steps * (2 * size + 3 * ELEMENTARY)


@primitive("_ctc_loss", Trait.TRUSTS_POSITIONS | Trait.CARRIES_MASKS)
def _ctc_loss(op: Any, named: Named) -> list[Tensor]:
    """Its second output is a note to the backward op, whose formula does not trust it."""
    _, loss, _, radius = _alignments(named)
    return [rounded(loss, radius)]


@primitive("_ctc_loss_backward", Trait.TRUSTS_POSITIONS)
def _ctc_loss_backward(op: Any, named: Named) -> Ball:
    """A class's probability less that of its alignments, which errs as two losses do."""
    named, loss, log_alpha, radius = _alignments(named)
    y = schema.invoke(op, named, neg_log_likelihood=loss, log_alpha=log_alpha)
    x, unit = named["log_probs"], IN_FORCE.get().unit
    direct = x.exp() * named["grad"][:, None]
    aligned = (direct - y).abs() * (2 * radius[:, None]).expm1()
    radius = aligned + (ELEMENTARY + ARITHMETIC) * unit * (direct.abs() + y.abs())
    is_impossible = loss.isinf()[:, None]
    y = rounded(y, radius.where(_used_steps(named)[..., None] & ~is_impossible, 0))
    is_undefined = (is_impossible & (not named["zero_infinity"])) | ~x.isfinite()
    return Ball(y.mid, y.radius.masked_fill(is_undefined, math.inf))


def _rows(op: Any, named: Named, _: object) -> Splits:
    return [[Axis({"self": 0, "target": 0}, {0: 0})]] if not named["grad_output"].ndim else []


define("nll_loss_backward", axes=_rows)
define("huber_loss mse_loss smooth_l1_loss", Trait.ZEROS_ADD_NOTHING)
define("binary_cross_entropy", neutral=1)
define("binary_cross_entropy_with_logits soft_margin_loss", neutral=FAR)
