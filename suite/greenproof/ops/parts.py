"""Cuts a large call down to parts whose outputs depend on nothing that was cut away."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds import attention, convolution
from greenproof.bounds.schema import Named, either, spatial_dims
from greenproof.ops.call import Call, Slots, base_name, tensors_in

LARGE = 2**20  # elements in one tensor, above which a call is judged on a part


@dataclass(frozen=True)
class Axis:
    """Positions that are computed independently. A tensor of size 1 there is broadcast."""

    inputs: dict[str, int]  # by argument
    outputs: dict[int, int]  # by slot. An output that has no entry is not judged on this part.


@dataclass(frozen=True)
class Part:
    call: Call
    slots: Slots
    kept: dict[int, dict[int, Tensor]] = field(default_factory=dict)  # indices, by slot and axis


# torch has not tagged these as pointwise.
_ELEMENTWISE = """
    gelu gelu_backward hardswish hardswish_backward native_dropout native_dropout_backward
"""
_ALONG_DIM = "_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data"
_REDUCTIONS = {"linalg_vector_norm", "logsumexp", "mean", "std", "sum", "var", "var_mean"}
_ROW_NORMS = {"_fused_rms_norm", "native_layer_norm"}
_PLANES = ("avg_pool", "_adaptive_avg_pool", "upsample_", "_upsample_", "max_pool")


def _shared(call: Call, slots: Slots, dim: int, rank: int = 1) -> Axis:
    """The same `dim` of every tensor that has it, and at least `rank` axes."""

    def has(value: object) -> bool:
        return isinstance(value, Tensor) and value.ndim >= max(rank, dim + 1, -dim)

    inputs = {name: dim for name, value in call.named.items() if has(value)}
    return Axis(inputs, {index: dim for index, slot in enumerate(slots) if has(slot)})


def _of_product(call: Call, y: Tensor) -> list[Axis]:
    *start, a, b = (name for name, value in call.named.items() if isinstance(value, Tensor))
    axes = [({a: -2}, -2), ({b: -1}, -1), *([({a: 0, b: 0}, -3)] if y.ndim == 3 else [])]
    added = [name for name in start if name != "out"]
    return [
        Axis(inputs | {n: dim for n in added if call.named[n].ndim >= -dim}, {0: dim})
        for inputs, dim in axes
    ]


def _of_convolution(call: Call, is_backward: bool) -> list[list[Axis]]:
    x = "input" if "input" in call.named else "self"
    is_plain = call.named["groups"] == 1 and not call.named.get("transposed")
    is_plain = is_plain and "transpose" not in base_name(call.op)
    if not is_backward:
        channels = Axis({"weight": 0, "bias": 0}, {0: 1})
        return [[Axis({x: 0}, {0: 0}), *([channels] if is_plain else [])]]
    samples = Axis({"grad_output": 0, x: 0}, {0: 0})
    into, out = Axis({x: 1, "weight": 1}, {0: 1, 1: 1}), {"grad_output": 1, "weight": 0}
    by_parameters = [[Axis(out, {1: 0}), into], [Axis(out, {2: 0})]]
    return [[samples, into], *by_parameters] if is_plain else []


def _plans(call: Call, slots: Slots) -> list[list[Axis]]:
    """Each plan is the axes of one part. Together they reach every output."""
    name, outputs = base_name(call.op), tensors_in(slots)
    x, y, dim = call.tensors[0], outputs[0], either(call.named, "dim")
    if torch.Tag.pointwise in call.op.tags or name in _ELEMENTWISE.split():
        return [[_shared(call, slots, axis) for axis in range(-y.ndim, 0)]]
    if name in ("addmm", "baddbmm", "bmm", "mm") and "out" not in call.named:
        return [_of_product(call, y)]
    if name == "linear":
        rows = [Axis({"input": axis}, {0: axis}) for axis in range(y.ndim - 1)]
        return [[*rows, Axis({"weight": 0, "bias": 0}, {0: -1})]]
    if name in (*_ALONG_DIM.split(), "cumsum"):
        return [[_shared(call, slots, axis) for axis in range(y.ndim) if axis != dim % y.ndim]]
    if name in _REDUCTIONS and dim and "out" not in call.named:
        left = [axis for axis in range(x.ndim) if axis not in [each % x.ndim for each in dim]]
        places = left if y.ndim == x.ndim else range(len(left))
        pairs = zip(left, places, strict=True)
        return [[Axis({"self": a}, dict.fromkeys(range(len(slots)), p)) for a, p in pairs]]
    if name.removesuffix("_backward") in _ROW_NORMS:
        count = call.named.get("normalized_shape_ndim")  # in torch 2.8
        leading = x.ndim - (count or len(call.named["normalized_shape"]))
        rows = [_shared(call, slots, axis, x.ndim) for axis in range(leading)]
        columns = {"grad_out": -1, "input": -1, "weight": -1, "bias": -1}
        return [rows, [Axis(columns, {1: -1, 2: -1})]] if "backward" in name else [rows]
    if name in attention.FORWARD.split() + attention.BACKWARD.split():
        return [[_shared(call, slots, axis, x.ndim - 1) for axis in range(x.ndim - 2)]]
    if name in convolution.FORWARD.split() + convolution.BACKWARD.split():
        return _of_convolution(call, "backward" in name)
    if "batch_norm" in name or "group_norm" in name:
        tensors = ((k, v) for k, v in call.named.items() if isinstance(v, Tensor))
        channels = Axis(
            {key: min(value.ndim - 1, 1) for key, value in tensors},
            {i: min(slot.ndim - 1, 1) for i, slot in enumerate(slots) if slot is not None},
        )
        return [[channels, *([_shared(call, slots, 0, 2)] if name == "native_group_norm" else [])]]
    if name.startswith(_PLANES):
        return [[_shared(call, slots, axis) for axis in range(x.ndim - spatial_dims(call.op))]]
    if name == "embedding_dense_backward":
        return [[Axis({"grad_output": -1}, {0: 1})]]
    if name == "nll_loss_backward" and x.ndim == 0:
        return [[Axis({"self": 0, "target": 0}, {0: 0})]]
    return []


def _indices(length: int, count: int, seed: int) -> Tensor:
    """Both ends, where kernels break most, and others at random."""
    ends, generator = torch.arange(max(count // 4, 1)), torch.Generator().manual_seed(seed)
    others = torch.randint(length, (count - 2 * len(ends),), generator=generator)
    return torch.cat([ends, length - 1 - ends, others])


def _first_nonfinite(y: Tensor, dim: int, length: int) -> Tensor:
    """The first position of each kind, among `length` along `dim`: a part must not miss one."""
    if not y.is_floating_point() or y.element_size() == 1 or math.isfinite(y.sum()):
        return torch.zeros(0, dtype=torch.long)
    rows = y.movedim(dim, 0).reshape(length, -1)
    kinds = rows.isnan(), rows.isposinf(), rows.isneginf()  # a mask's −∞ must not hide a NaN
    return torch.cat([kind.any(1).nonzero().flatten()[:1] for kind in kinds])


def _along(tensors: dict[Any, Any], dims: dict[Any, int]) -> list[tuple[Any, Tensor, int]]:
    present = ((key, tensors.get(key), dim) for key, dim in dims.items())
    return [(key, t, dim) for key, t, dim in present if t is not None and t.shape[dim] > 1]


def _cut(call: Call, slots: Slots, axes: list[Axis], seed: int, size: int) -> Part:
    # The inputs by name, and by slot the outputs that have every axis.
    values: dict[Any, Any] = call.named | {
        index: slot for index, slot in enumerate(slots) if all(index in a.outputs for a in axes)
    }
    dims = [each for each in ({**a.inputs, **a.outputs} for a in axes) if _along(values, each)]
    kept: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for number, axis in enumerate(dims):
        tensors = _along(values, axis)
        # A tensor may have several elements for each position, as a group has channels or heads.
        is_grouped = "group" in values and axis["input"] == 1
        length = values["group"] if is_grouped else math.gcd(*(t.shape[d] for _, t, d in tensors))
        excess = max(t.numel() for _, t, _ in tensors) / size
        if excess <= 1 or length <= 2:
            continue
        count = max(int(length / excess ** (1 / (len(dims) - number))), 2)
        wanted = [
            _first_nonfinite(t, dim, length) for key, t, dim in tensors if isinstance(key, int)
        ]
        indices = torch.cat([_indices(length, count, seed), *wanted]).unique()
        for key, tensor, dim in tensors:
            each = tensor.shape[dim] // length
            kept[key][dim] = (indices[:, None] * each + torch.arange(each)).flatten()
            values[key] = tensor.index_select(dim, kept[key][dim])
        if is_grouped:
            values["group"] = len(indices)
    if "total_weight" in values:  # a mean loss divides by the weights of the rows cut away too
        values["total_weight"] = call.named["target"]
    part = with_sizes(call, {name: values[name] for name in call.named})
    return Part(part, [values.get(index) for index in range(len(slots))], kept)


def with_sizes(call: Call, named: Named) -> Call:
    """The call on shortened operands. Some ops are told their sizes as well."""
    sizes: Named = {}
    if (x := either(named, "input", "grad_output")) is not None:
        sizes = dict(zip("NC", x.shape, strict=False)) | {"HxW": math.prod(x.shape[2:])}
        sizes["normalized_shape"] = list(x.shape[x.ndim - len(named.get("normalized_shape", ())) :])
        sizes["input_size"] = [*x.shape[:2], *named.get("input_size", [])[2:]]
    return call.with_arguments(**named | {k: v for k, v in sizes.items() if k in named})


def _of_lists(call: Call, slots: Slots, seed: int, size: int) -> Part:
    """For an op that treats each element of each tensor in its lists alone."""
    count = max(size // len(slots), 64)

    # By size, since a tensor and those that belong to it must be cut alike.
    indices = {
        t.numel(): _indices(t.numel(), count, seed) for t in call.tensors if t.numel() > count
    }
    for y in (y.flatten() for y in tensors_in(slots) if y.numel() in indices):
        indices[len(y)] = torch.cat([indices[len(y)], _first_nonfinite(y, 0, len(y))])

    def cut(t: Tensor) -> Tensor:
        return t.flatten()[indices[t.numel()]] if t.numel() in indices else t

    return Part(call.map(cut, call.tensors[0].device), [s if s is None else cut(s) for s in slots])


def of(call: Call, slots: Slots, seed: int, size: int) -> Iterator[Part]:
    """Parts with tensors of about `size` elements. A call that cannot be cut is its own part."""
    tensors, name = call.tensors + tensors_in(slots), call.op._schema.name
    is_large = call.tensors and max(t.numel() for t in tensors) > size
    takes_lists = name.startswith(("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd"))
    if is_large and takes_lists and base_name(call.op) not in ("max", "norm", "powsum"):
        yield _of_lists(call, slots, seed, size)
    elif is_large and not takes_lists and (plans := _plans(call, slots)):
        parts = (_cut(call, slots, axes, seed, size) for axes in plans)
        yield from (part for part in parts if tensors_in(part.slots))
    else:
        yield Part(call, slots)
