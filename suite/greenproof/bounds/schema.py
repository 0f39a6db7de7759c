"""Reads an op's arguments by the names in its schema."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

Named = dict[str, Any]


@cache
def _defaults(op: Any) -> Named:
    return {each.name: each.default_value for each in op._schema.arguments}


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
    """Every argument in the schema's order, with defaults filled in."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def either(named: Named, *names: str) -> Any:
    """The argument that the variants of an op know by these names, or None."""
    return next((named[name] for name in names if name in named), None)


def unbind(op: Any, named: Named) -> tuple[list[Any], Named]:
    keywords = {each.name: named[each.name] for each in op._schema.arguments if each.kwarg_only}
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


def _inputs(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


@cache
def functional(op: Any) -> Any:
    """The overload that returns what an in-place or `out=` form writes. Else the op itself."""
    if not written_names(op):
        return op
    name = op.overloadpacket.__name__.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    inputs = _inputs(op)
    # An `out=` form takes its type and device from the output, and so lacks those arguments.
    fitting = [o for o in overloads if not written_names(o) and _inputs(o)[: len(inputs)] == inputs]
    return min(fitting, key=lambda each: len(_inputs(each)), default=op)
