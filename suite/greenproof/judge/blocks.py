"""Splits a large call into blocks whose outputs depend on nothing outside them.

They cover the call, so that float64 copies stay small. Or one of them is a sample of it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.judge.judgement import WrongCount
from greenproof.limits import axes, registry, schema
from greenproof.limits.axes import Axis, Splits
from greenproof.limits.registry import Trait
from greenproof.limits.schema import Named, Outputs, either, tensors_in

Places = dict[Any, int]  # of one axis: in the inputs by name, and in the outputs by position
# From the length of an axis, how many positions to keep and the outputs along it, to their sets.
Chooser = Callable[[int, int, list[tuple[Tensor, int]]], Iterator[Tensor]]

_LEAST_OF_A_LIST = 64  # elements that are sampled from each tensor


@dataclass(slots=True)
class Block:
    call: Call
    outputs: Outputs
    positions: Sequence[int]  # of these among the recording's outputs
    kept: dict[Any, dict[int, Tensor]] = field(default_factory=dict)  # indices, by output and axis


def with_sizes(call: Call, named: Named) -> Call:
    """The call on shortened operands. Some ops are told their sizes as well."""
    sizes: Named = {}
    if (x := either(named, "input", "grad_output")) is not None:
        sizes = dict(zip("NC", x.shape, strict=False)) | {"HxW": math.prod(x.shape[2:])}
        sizes["normalized_shape"] = list(x.shape[x.ndim - len(named.get("normalized_shape", ())) :])
        sizes["input_size"] = [*x.shape[:2], *named.get("input_size", [])[2:]]
    return call.with_arguments(**named | {k: v for k, v in sizes.items() if k in named})


def _each_of_the_lists(call: Call, outputs: Outputs) -> list[Block]:
    """An op that treats the tensors of its lists alike stands for one call for each."""
    count, first = len(outputs), next(iter(call.args), None)
    if schema.is_foreach(call.op):
        calls = [Call(*each) for each in schema.one_by_one(call.op, call.args, call.kwargs)]
    elif isinstance(first, list | tuple) and registry.definition(call.op).axes:
        lists = {k: v for k, v in call.named.items() if isinstance(v, list | tuple)}
        ones = ({name: each[i : i + 1] for name, each in lists.items()} for i in range(len(first)))
        calls = [call.with_arguments(**one) for one in ones]
    else:
        return [Block(call, outputs, range(count))]
    if count % len(calls):
        raise WrongCount
    return [
        Block(c, outputs[i :: len(calls)], range(i, count, len(calls))) for i, c in enumerate(calls)
    ]


def _first_nonfinite(y: Tensor, dim: int, length: int) -> Tensor:
    """The first position of each kind, among `length` along `dim`: a sample must not miss one."""
    if not y.is_floating_point() or y.element_size() == 1 or math.isfinite(y.sum()):
        return torch.zeros(0, dtype=torch.long)
    tests = torch.isnan, torch.isposinf, torch.isneginf  # a mask's −∞ must not hide a NaN
    rows = (test(y).movedim(dim, 0).reshape(length, -1).any(1) for test in tests)
    return torch.cat([each.nonzero().flatten()[:1] for each in rows])


def _sampler(seed: int) -> Chooser:
    def choose(length: int, count: int, outputs: list[tuple[Tensor, int]]) -> Iterator[Tensor]:
        """Both ends, where kernels break most, and others at random."""
        count = max(count, 2)
        ends, generator = torch.arange(max(count // 4, 1)), torch.Generator().manual_seed(seed)
        others = torch.randint(length, (count - 2 * len(ends),), generator=generator)
        nonfinite = (_first_nonfinite(y, dim, length) for y, dim in outputs)
        yield torch.cat([ends, length - 1 - ends, others, *nonfinite]).unique()

    return choose


def _all_in_turn(length: int, count: int, _: object) -> Iterator[Tensor]:
    pieces = math.ceil(length / max(count, 2))
    return (torch.arange(n * length // pieces, (n + 1) * length // pieces) for n in range(pieces))


def _along(values: dict[Any, Any], dims: Places) -> list[tuple[Any, Tensor, int]]:
    present = ((key, t, dim) for key, dim in dims.items() for t in tensors_in(values.get(key)))
    return [(key, t, dim) for key, t, dim in present if t.shape[dim] > 1]


def _cut(
    values: dict[Any, Any], kept: dict[Any, Any], dims: list[Places], size: int, choose: Chooser
) -> Iterator[tuple[dict[Any, Any], dict[Any, Any]]]:
    if not dims:
        yield values, kept
        return
    tensors = _along(values, dims[0])
    # A tensor may have several elements for each position, as a group has channels or heads.
    is_grouped = "group" in values and dims[0]["input"] == 1
    length = values["group"] if is_grouped else math.gcd(*(t.shape[d] for _, t, d in tensors))
    excess = max(t.numel() for _, t, _ in tensors) / size
    if excess <= 1 or length <= 2:
        yield from _cut(values, kept, dims[1:], size, choose)
        return
    # Later axes take their share of the excess, as far as they are long enough.
    later = math.prod(max(t.shape[d] for _, t, d in _along(values, each)) / 2 for each in dims[1:])
    count = int(length / max(excess ** (1 / len(dims)), excess / later))
    outputs = [(t, dim) for key, t, dim in tensors if isinstance(key, int)]
    for positions in choose(length, count, outputs):
        shorter, places = dict(values), dict(kept)
        for key, tensor, dim in tensors:
            each = tensor.shape[dim] // length
            indices = (positions[:, None] * each + torch.arange(each)).flatten()
            places[key] = places.get(key, {}) | {dim % tensor.ndim: indices}
            if choose is _all_in_turn:  # a view, since later axes may shorten it further
                cut = tensor.narrow(dim, int(indices[0]), len(indices))
            else:
                cut = tensor.index_select(dim, indices)
            shorter[key] = cut if values[key] is tensor else [cut]
        if is_grouped:
            shorter["group"] = len(positions)
        yield from _cut(shorter, places, dims[1:], size, choose)


def _split(whole: Block, split: list[Axis], size: int, choose: Chooser) -> Iterator[Block]:
    call, count = whole.call, len(whole.outputs)
    judged = {i: y for i, y in enumerate(whole.outputs) if all(i in a.outputs for a in split)}
    values: dict[Any, Any] = {**call.named, **judged}
    if "total_weight" in values:  # a mean loss divides by the weights of the other rows too
        values["total_weight"] = call.named["target"]
    dims = [each for each in ({**a.inputs, **a.outputs} for a in split) if _along(values, each)]
    for cut, kept in _cut(values, {}, dims, size, choose) if tensors_in([*judged.values()]) else ():
        shorter = with_sizes(call, {name: cut[name] for name in call.named})
        yield replace(whole, call=shorter, outputs=[cut.get(i) for i in range(count)], kept=kept)


def _splits_of(whole: Block) -> Splits:
    """None if they would pass over an output that matters, as over one with too few axes."""
    call, outputs = whole.call, whole.outputs
    default = axes.elementwise if schema.has_tag(call.op, "pointwise") else None
    if not (call.tensors and (independent := registry.definition(call.op).axes or default)):
        return []
    splits = independent(call.op, call.named, outputs)
    reached = [
        y.numel() and any(all(index in axis.outputs for axis in split) for split in splits)
        for index, y in enumerate(outputs)
        if y is not None
    ]
    # Beside its first output, a forward op may have notes for its backward op, in any shape.
    has_notes = call.has(Trait.MULTIPLIES_OUT | Trait.ATTENTION) and "backward" not in call.name
    return splits if all(reached[:1] if has_notes else reached) else []


def of(call: Call, outputs: Outputs, size: float, seed: int | None) -> Iterator[Iterator[Block]]:
    """Groups of blocks with about `size` elements in a tensor. Each group has outputs of its own.

    With a `seed`, a group is one sample. A call that cannot be split is its own block.
    """
    wholes = _each_of_the_lists(call, outputs)
    if call.has(Trait.ATTENTION) and (key := call.named.get("key")) is not None:
        size *= min(key.shape[-1] / max(key.shape[-2], 1), 1)  # since its scores are larger still
    size = size if seed is None else max(size / len(wholes), _LEAST_OF_A_LIST)
    for whole in wholes:
        largest = max(map(Tensor.numel, whole.call.tensors + tensors_in(whole.outputs)))
        splits = _splits_of(whole) if largest > size else []
        choose = _all_in_turn if seed is None else _sampler(seed)
        yield from (_split(whole, split, max(int(size), 1), choose) for split in splits)
        if not splits:
            yield iter([whole])
