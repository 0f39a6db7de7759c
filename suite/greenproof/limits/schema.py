"""Reads an op's arguments by the names in its schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

Named = dict[str, Any]
Outputs = list[Tensor | None]  # None for one that is absent, or was not asked for

_PER_TENSOR = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def tensors_in(value: object) -> list[Tensor]:
    if not isinstance(value, (list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    found: list[Tensor] = []
    for item in value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found


def outputs_in(result: object) -> Outputs:
    if isinstance(result, (list, tuple)):
        return [output for item in result for output in outputs_in(item)]
    return [result if isinstance(result, Tensor) else None]


def mapped(convert: Callable[[Tensor], Any], value: Any) -> Any:
    """An argument or a result, with each tensor in it converted."""
    if isinstance(value, (list, tuple)):
        return [mapped(convert, item) for item in value]
    return convert(value) if isinstance(value, Tensor) else value


@cache
def _defaults(op: Any) -> Named:
    return {each.name: each.default_value for each in op._schema.arguments}


@cache
def _keywords(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.kwarg_only]


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
    """Every argument in the schema's order, with defaults filled in."""
    named = (defaults := _defaults(op)).copy()
    named.update(zip(defaults, args, strict=False), **kwargs)
    return named


def either(named: Named, *names: str) -> Any:
    """The argument that the variants of an op know by these names, or None."""
    return next((named[name] for name in names if name in named), None)


def unbind(op: Any, named: Named) -> tuple[list[Any], Named]:
    if not (names := _keywords(op)):
        return [*named.values()], {}
    keywords = {name: named[name] for name in names}
    return [value for name, value in named.items() if name not in keywords], keywords


def invoke(op: Any, named: Named, **changes: Any) -> Any:
    args, kwargs = unbind(op, named | changes)
    return op(*args, **kwargs)


@cache
def written_names(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def spatial_dims(op: Any) -> int:
    """Of a pool or an interpolation, whose name says it."""
    return next(dims for dims in (1, 2, 3) if f"{dims}d" in op._schema.name)


def plain_name(name: str) -> str:
    """The arithmetic that an op shares with its in-place, `out=` and `_foreach_` forms."""
    return name if name.endswith("__") else name.removeprefix("_foreach_").removesuffix("_")


@cache
def base_name(op: Any) -> str:
    name = str(op._schema.name)
    return plain_name(name.removeprefix("aten::")) if op.namespace == "aten" else name


@cache
def has_tag(op: Any, name: str) -> bool:
    return getattr(torch.Tag, name) in op.tags


@cache
def count_of_returns(op: Any) -> int:
    return len(op._schema.returns)


@cache
def is_in_place(op: Any) -> bool:
    return bool(op._schema.name.endswith("_"))


@cache
def is_foreach(op: Any) -> bool:
    return bool(op._schema.name.startswith("aten::_foreach_"))


def one_by_one(op: Any, args: Sequence[Any], kwargs: Named) -> Iterator[tuple[Any, Any, Named]]:
    """The calls of the plain op for which a `_foreach_` op stands."""
    name = _PER_TENSOR.get(base_name(op), base_name(op)) + "_" * is_in_place(op)
    for position in range(max(len(each) for each in args[:2] if isinstance(each, list | tuple))):
        own = [each[position] if isinstance(each, list | tuple) else each for each in args]
        keywords = dict(kwargs)
        if name.startswith("addc") and len(own) == 4:
            scalar = own.pop()
            keywords["value"] = scalar[position].item() if torch.is_tensor(scalar) else scalar
        if name == "linalg_vector_norm" and len(own) == 3:
            keywords["dtype"] = own.pop()
        overload = torch._C._jit_resolve_packet(f"aten::{name}", *own, **keywords)
        yield getattr(getattr(torch.ops.aten, name), overload), tuple(own), keywords


def _inputs(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


@cache
def functional(op: Any) -> Any:
    """The overload that returns what an in-place or `out=` form writes. Else the op itself."""
    if not written_names(op):
        return op
    name = op._schema.name.partition("::")[2].removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    inputs = _inputs(op)
    # An `out=` form takes its type and device from the output, and so lacks those arguments.
    fitting = [o for o in overloads if not written_names(o) and _inputs(o)[: len(inputs)] == inputs]
    return min(fitting, key=lambda each: len(_inputs(each)), default=op)
