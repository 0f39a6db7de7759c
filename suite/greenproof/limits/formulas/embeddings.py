"""The gradient of an embedding, and bags of embeddings."""

from typing import Any

import torch
from torch import Tensor

from greenproof.limits.arithmetic import IN_FORCE, finfo
from greenproof.limits.axes import Axis
from greenproof.limits.ball import as_ball
from greenproof.limits.formulas.sums import additive
from greenproof.limits.registry import NoLimit, Sparsity, Trait, formula, primitive
from greenproof.limits.schema import Named

_MEAN, _MAXIMUM = 1, 2  # as torch numbers a bag's modes


@primitive(
    "embedding_dense_backward", Trait.LINEAR, axes=lambda *_: [[Axis({"grad_output": -1}, {0: 1})]]
)
def _embedding_backward(op: Any, named: Named) -> Tensor:
    gradient, indices = named["grad_output"], named["indices"].long()
    if named["scale_grad_by_freq"]:
        gradient = gradient / indices.flatten().bincount()[indices][..., None]
    return additive(op, named | {"grad_output": gradient, "scale_grad_by_freq": False})


def _bags(named: Named, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which indices count, the bag of each that does, and the size of each bag."""
    indices = named["indices"]
    bags = torch.bucketize(torch.arange(len(indices)), named["offsets"].long(), right=True) - 1
    used = (indices != named["padding_idx"]) & (bags < count)
    return used, bags[used], bags[used].bincount(minlength=count)[:, None]


@primitive("_embedding_bag_backward", Trait.LINEAR_IN_FIRST | Trait.TRUSTS_POSITIONS)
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


@formula("_embedding_bag_per_sample_weights_backward", Trait.TRUSTS_POSITIONS)
def _bag_weights_backward(gradient: Tensor, table: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    named = {"indices": indices, "offsets": rest[0], "padding_idx": rest[-1]}
    used, bags, _ = _bags(named, len(gradient))
    by_used = (gradient[bags] * table[indices[used].long()]).sum(1)
    return gradient.new_zeros(len(indices)).index_put((used,), by_used)


def _maximum_indices(table: Tensor, indices: Tensor, bags: Tensor, maxima: Tensor) -> Tensor | None:
    """The device's, where each is of a row in its bag that has the maximum, and else negative."""
    arithmetic = IN_FORCE.get()
    given = arithmetic.usable_output(3)
    if given is None or given.shape[1:] != maxima.shape[1:] or len(given) < len(maxima):
        return None
    chosen, numbers = given[: len(maxima)].long(), torch.arange(len(maxima))[:, None]
    rows = chosen.clamp(0, len(table) - 1)
    is_in_its_bag = torch.isin(numbers * len(table) + rows, bags * len(table) + indices)
    is_less = table.gather(0, rows) < maxima - finfo(arithmetic.dtype).tiny
    is_right = ((rows == chosen) & is_in_its_bag & ~is_less) | ~torch.isin(numbers, bags)
    return torch.cat([chosen.where(is_right, -1 - (chosen == -1).long()), given[len(maxima) :]])


@primitive(
    "_embedding_bag _embedding_bag_forward_only",
    Trait.TRUSTS_POSITIONS | Trait.ZEROS_ADD_NOTHING,
    sparsity=Sparsity.BAGS,
)
def _embedding_bag(op: Any, named: Named) -> list[Tensor | None]:
    indices, scales = named["indices"], named["per_sample_weights"]
    count = len(named["offsets"]) - named["include_last_offset"]
    used, bags, sizes = _bags(named, count)
    rows = named["weight"][indices.long()]
    rows = (rows if scales is None else rows * scales[:, None])[used]
    empty = rows.new_zeros(count, rows.shape[1])
    if named["mode"] == _MAXIMUM:
        spread = bags[:, None].expand(rows.shape)
        maxima = empty.scatter_reduce(0, spread, rows, "amax", include_self=False)
        if "forward_only" in op._schema.name or not len(bags):
            return [maxima]
        table, largest = as_ball(named["weight"]).mid, as_ball(maxima).mid
        return [maxima, None, None, _maximum_indices(table, indices[used], bags, largest)]
    return [empty.index_add(0, bags, rows) / (sizes.clamp(min=1) if named["mode"] == _MEAN else 1)]
