"""Formulas for the other ops that torch does not decompose, or not into our primitives."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds.arithmetic import IN_FORCE
from greenproof.bounds.ball import Ball, NoLimit, as_ball, formula, primitive
from greenproof.bounds.schema import Named
from greenproof.bounds.sums import bilinear

_MEAN, _MAXIMUM = 1, 2  # as torch numbers its reductions


@formula("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    """Whatever the mask that the device drew, the output must agree with it."""
    arithmetic = IN_FORCE.get()
    if train is False:
        return [x]
    if not arithmetic.may_use_outputs or (kept := arithmetic.outputs[1]) is None:
        raise NoLimit("its mask is drawn anew in each call")
    return [x * kept * (0.0 if p == 1 else 1 / (1 - p))]


def _counting(count: int) -> Tensor:
    """Positions, which may be rounded to a 16-bit type, yet not overflow it."""
    positions = torch.arange(count, dtype=torch.float64)
    stored = positions.to(IN_FORCE.get().dtype).double()
    return Ball(positions, (stored - positions).abs().nan_to_num(0, 0))


@primitive("arange")
def _arange(op: Any, named: Named) -> Tensor:
    start, step = named.get("start", 0), named.get("step", 1)
    count = len(torch.arange(start, named["end"], step, dtype=torch.float64))
    return as_ball(start).add(_counting(count) * step)


@primitive("linspace")
def _linspace(op: Any, named: Named) -> Tensor:
    """Kernels count from either end, so the error is relative to both."""
    start, end, steps = as_ball(named["start"]), as_ball(named["end"]), named["steps"]
    step = (end - start) / max(steps - 1, 1)
    up = as_ball(start + _counting(steps) * step)
    down = as_ball(end - _counting(steps).flip(0) * step)
    up.radius.copy_(up.radius.maximum(down.radius))
    return up


@primitive("logspace")
def _logspace(op: Any, named: Named) -> Tensor:
    return torch.pow(named["base"], _linspace(op, named))


def _label_weights(x: Tensor, labels: Tensor, weight: Any, ignored: int) -> tuple[Tensor, Tensor]:
    """The labels as positions among the classes, and their weights."""
    is_ignored = labels == ignored
    labels = labels.long().masked_fill(is_ignored, 0)
    weights = x.new_ones(labels.shape) if weight is None else weight[labels]
    return labels, weights.masked_fill(is_ignored, 0)


def _as_index(x: Tensor, per_row: Tensor) -> Tensor:
    axis = min(x.ndim - 1, 1)
    return per_row.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])


@primitive("nll_loss_forward nll_loss2d_forward")
def _nll_loss(op: Any, named: Named) -> list[Tensor]:
    """The total weight is a private note to the backward op, for which XLA leaves a placeholder."""
    x, labels = named["self"], named["target"]
    classes, weights = _label_weights(x, labels, named["weight"], named["ignore_index"])
    picked = x.gather(min(x.ndim - 1, 1), _as_index(x, classes)).reshape(labels.shape)
    losses = (-picked * weights).masked_fill(labels == named["ignore_index"], 0)
    if named["reduction"] == _MEAN:
        return [losses.sum() / weights.sum()]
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
    """The forward op's `note` is not trusted. A part of a call has all rows' labels there."""
    classes, weights = _label_weights(x, labels, weight, ignored)
    if reduction == _MEAN:
        every_label = labels if note.is_floating_point() else note
        weights = weights / _label_weights(x, every_label, weight, ignored)[1].sum()
    by_picked = _as_index(x, (-gradient * weights).masked_fill(labels == ignored, 0))
    return torch.zeros_like(x).scatter(min(x.ndim - 1, 1), _as_index(x, classes), by_picked)


@formula("binary_cross_entropy_with_logits")
def _logistic_loss(x: Tensor, target: Tensor, weight: Any, positive: Any, reduction: int) -> Tensor:
    scale = 1 if positive is None else (positive - 1) * target + 1
    losses: Tensor = (1 - target) * x - scale * _log_sigmoid(x)[0]
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction else losses


@formula("log_sigmoid_forward")
def _log_sigmoid(x: Tensor) -> list[Tensor]:
    """Its second output is a private note to the backward op."""
    return [x.clamp(max=0) - (-x.abs()).exp().log1p()]


@formula("hardswish_backward")
def _hardswish_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """At its two kinks, torch's releases differ on which side's slope to take."""
    kink = Ball(*(torch.tensor(each, dtype=torch.float64) for each in (3, 1e-15)))
    return (gradient * (x / 3 + 0.5)).where(x < kink, gradient).where(x > -kink, 0)


@formula("hardshrink_backward softshrink_backward")
def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= threshold, 0)


@formula("logcumsumexp _logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Kernels scan with logaddexp, so each step's rounding is carried to the next."""
    if not x.ndim or not x.numel():
        return x
    return torch.stack(list(accumulate(x.unbind(dim), torch.logaddexp)), dim)


@formula("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    if p == 2 and (mode == 1 or (not mode and max(a.shape[-2], b.shape[-2]) > 25)):
        return _euclidean_distances(a, b)  # as torch documents
    distances: Tensor = torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)
    return distances


@formula("_euclidean_dist")
def _euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :]
    return bilinear(torch.matmul, -2 * a, b.mT, squares).clamp(min=0).sqrt()


@formula("_pdist_forward")
def _pdist(x: Tensor, p: float) -> Tensor:
    rows, columns = torch.triu_indices(len(x), len(x), 1)
    return _cdist(x, x, p, mode=2)[rows, columns]


@formula("_cdist_backward")
def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if not gradient.numel():
        return torch.zeros_like(a)
    gaps, distances = a[..., None, :] - b[..., None, :, :], distances[..., None]
    if p == 0:
        slopes = torch.zeros_like(gaps)
    elif p == math.inf:
        arithmetic = IN_FORCE.get()  # the distance is one of the gaps, rounded
        least = distances * (1 - 2 * (arithmetic.unit + arithmetic.coarse))
        slopes = gaps.sign().where(gaps.abs() >= least, 0)
    else:
        slopes = gaps.sign() * ((gaps.abs() / distances) ** (p - 1) if p != 1 else 1)
    return (gradient[..., None] * slopes).masked_fill(distances == 0, 0).sum(-2)


@formula("_pdist_backward")
def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(len(x), len(x), 1)

    def square(pairs: Tensor) -> Tensor:
        upper = pairs.new_zeros(len(x), len(x)).index_put((rows, columns), pairs)
        return upper.index_put((columns, rows), pairs)

    return _cdist_backward(square(gradient), x, x, p, square(distances))


def _bags(named: Named, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which indices count, the bag of each that does, and the size of each bag."""
    indices = named["indices"]
    bags = torch.bucketize(torch.arange(len(indices)), named["offsets"].long(), right=True) - 1
    used = (indices != named["padding_idx"]) & (bags < count)
    return used, bags[used], bags[used].bincount(minlength=count)[:, None]


@primitive("_embedding_bag_backward")
def _embedding_bag_backward(op: Any, named: Named) -> Tensor:
    if named["scale_grad_by_freq"] or named["sparse"]:
        raise NoLimit("no formula for this form of an embedding bag's gradient")
    gradient: Tensor = named["grad"]
    scales = named["per_sample_weights"]
    used, bags, sizes = _bags(named, len(gradient))
    empty = gradient.new_zeros(named["num_weights"], gradient.shape[1])
    if named["mode"] == _MAXIMUM:
        is_filled = sizes[:, 0] > 0
        chosen = named["maximum_indices"][: len(gradient)][is_filled].long()
        return empty.scatter_add(0, chosen, gradient[is_filled])
    rows = (gradient / sizes.clamp(min=1) if named["mode"] == _MEAN else gradient)[bags]
    rows = rows if scales is None else rows * scales[used, None]
    return empty.index_add(0, named["indices"][used].long(), rows)


@formula("_embedding_bag_per_sample_weights_backward")
def _bag_weights_backward(gradient: Tensor, table: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    named = {"indices": indices, "offsets": rest[0], "padding_idx": rest[-1]}
    used, bags, _ = _bags(named, len(gradient))
    by_used = (gradient[bags] * table[indices[used].long()]).sum(1)
    return gradient.new_zeros(len(indices)).index_put((used,), by_used)


@primitive("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(op: Any, named: Named) -> list[Tensor]:
    indices, scales = named["indices"], named["per_sample_weights"]
    count = len(named["offsets"]) - named["include_last_offset"]
    used, bags, sizes = _bags(named, count)
    rows = named["weight"][indices.long()]
    rows = (rows if scales is None else rows * scales[:, None])[used]
    empty = rows.new_zeros(count, rows.shape[1])
    if named["mode"] == _MAXIMUM:
        spread = bags[:, None].expand(rows.shape)
        return [empty.scatter_reduce(0, spread, rows, "amax", include_self=False)]
    return [empty.index_add(0, bags, rows) / (sizes.clamp(min=1) if named["mode"] == _MEAN else 1)]
