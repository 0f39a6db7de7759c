"""Copies of a call's operands, between the device and the host, that keep their layout.

Kernels choose their path by strides and alignment, so a call that is run again must have the same.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from greenproof.numerics.measure import same_bits
from greenproof.ops.call import Call, Slots
from greenproof.ops.dispatch import proceed
from greenproof.ops.judge import HOST

_C: Any = torch._C
_ALIGNMENT = 64  # elements


def _shortened(gap: int) -> int:
    """Keeps a gap's alignment, and whether there is one."""
    return min(gap, _ALIGNMENT + gap % _ALIGNMENT)


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    """A host copy of `values`, which may be smaller than `like`, in that tensor's layout."""
    strides, extent, old_extent = list(like.stride()), 1, 1
    for axis in sorted(range(like.ndim), key=like.stride):
        if strides[axis] and like.shape[axis] > 1:
            strides[axis] = extent + _shortened(max(like.stride(axis) - old_extent, 0))
            extent = strides[axis] * values.shape[axis]
            old_extent = like.stride(axis) * like.shape[axis]
        elif values.shape != like.shape and strides[axis]:
            strides[axis] = extent
    offset = _shortened(int(like.storage_offset()))
    buffer = torch.zeros(offset + max(extent, 1), dtype=values.dtype, device=HOST)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy = buffer.as_strided(values.shape, strides, offset)
    copy[once].copy_(values[once])
    return copy


def download(call: Call, device: torch.device, earlier: Mapping[int, Tensor] | None = None) -> Call:
    """`earlier` has the values, by id, of the operands that have since been written to."""
    copy = call.map_once(
        lambda t: laid_out((earlier or {}).get(id(t), t).detach().to(HOST), t), HOST
    )
    on_host = frozenset(i for i, t in enumerate(call.tensors) if t.device.type != device.type)
    return replace(copy, on_host=on_host, label=str(call))


def changed_input(call: Call, before: Call) -> int | None:
    """The position of a float operand that the call had no right to change, and did."""
    for position, (now, copy) in enumerate(zip(call.tensors, before.tensors, strict=True)):
        is_free = not now.is_floating_point() or any(_C._is_alias_of(now, t) for t in call.written)
        if not (is_free or torch.equal(values := now.to(HOST), copy) or same_bits(values, copy)):
            return position
    return None


def on_host(slots: Slots) -> Slots:
    return [slot if slot is None else slot.detach().to(HOST) for slot in slots]


def storage_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=HOST).set_(tensor.untyped_storage())


def storage_key(tensor: Tensor) -> tuple[int, torch.dtype]:
    """Equal for operands that are pieces of one buffer."""
    return tensor.untyped_storage()._cdata, tensor.dtype


def run_on(call: Call, device: torch.device) -> Slots:
    """Runs a call whose operands are on the host, and leaves them as they are."""
    stay = {id(call.tensors[position]) for position in call.on_host}
    buffers: dict[object, Tensor] = {}

    def upload(tensor: Tensor) -> Tensor:
        if (key := storage_key(tensor)) not in buffers:
            options = {"device": HOST if id(tensor) in stay else device}
            copy = Call(torch.ops.aten._to_copy.default, (storage_of(tensor),), options)
            buffers[key] = proceed(copy)
        return buffers[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    placed = call.map_once(upload, device)
    return on_host(placed.slots(proceed(placed)))
