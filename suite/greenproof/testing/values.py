"""Finds the tensors in what a kernel takes and gives, and how they lie in memory."""

import dataclasses
import gc
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.utils import dlpack


def as_tensor(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value))  # a copy, which has no negative stride
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, Tensor)
    return dlpack.from_dlpack(value) if is_foreign else value


def state_of(value: object) -> str:
    """Of an input that is no tensor. A copy would not do, as a constant is known by identity."""
    if callable(value) or isinstance(value, Tensor):
        return ""
    return repr(getattr(value, "__dict__", value))


def _leaves(
    result: object, fields: list[tuple[str, ...]], path: str = ""
) -> Iterator[tuple[str, object]]:
    """Each with the keys that lead to it. `fields` collects those of the named tuples."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    if isinstance(result, Mapping):
        for key in sorted(result, key=str):
            if result[key] is not None:
                yield from _leaves(result[key], fields, f"{path}[{key!r}]")
    elif isinstance(result, list | tuple):
        fields += filter(None, [getattr(result, "_fields", ())])
        yield from (leaf for each in result for leaf in _leaves(each, fields, path))
    else:
        yield path, as_tensor(result)


@dataclasses.dataclass(frozen=True)
class Structure:
    """Of a result. How its sequences nest is left open, and so is None at its end."""

    keys: tuple[str, ...] = ()  # of each leaf
    fields: tuple[tuple[str, ...], ...] = ()  # of each named tuple

    def matches(self, other: "Structure") -> bool:
        pairs = zip(self.fields, other.fields, strict=False)
        are_swapped = any(a != b and {*a} == {*b} for a, b in pairs)
        return self.keys == other.keys and not are_swapped

    def __str__(self) -> str:
        return "; ".join(map(", ".join, (self.keys or ("nothing",), *self.fields)))


def tensors_of(result: object, whose: str) -> tuple[list[Tensor], Structure]:
    """A number counts as a tensor of the default type."""
    fields: list[tuple[str, ...]] = []
    leaves = [*_leaves(result, fields)]
    if others := [y for _, y in leaves if not isinstance(y, Tensor | int | float | None)]:
        raise TypeError(f"{whose} gives a {type(others[0]).__name__}. Return tensors or numbers.")
    while leaves and leaves[-1][1] is None:
        leaves.pop()
    keys = tuple("None" if y is None else key or "a tensor" for key, y in leaves)
    tensors = [torch.as_tensor(y) for _, y in leaves if y is not None]
    return tensors, Structure(keys, (*fields,))


def hides_a_tensor(value: object) -> bool:
    """In its attributes, at any depth. What a function or a class holds is its own."""
    pending, seen = [value], set[int]()
    while pending and not isinstance(value, Tensor):
        if isinstance(each := pending.pop(), Tensor):
            return True
        if id(each) not in seen and not isinstance(each, FunctionType | ModuleType | type):
            seen.add(id(each))
            pending += gc.get_referents(each)
    return False
