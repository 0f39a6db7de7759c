"""An entry of the table: an op, its number types, and the choices for each of its arguments."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from greenproof.capture.call import HOST
from greenproof.limits import schema
from greenproof.limits.schema import plain_name
from greenproof.sweeps.ops import shapes as sizes
from greenproof.sweeps.ops.operands import Operands

FLOATS = "float32 float16 bfloat16 float64"
INTEGERS = "int64 int32 small-int"
NUMBERS = f"{FLOATS} {INTEGERS}"
BITS = f"{INTEGERS} bool"
ALL = f"{NUMBERS} bool"
COMPLEX = "complex64"

_DIMS = (-1, 0, 1, -2)
_DIM_LISTS = ([-1], [0], [1], [0, -1], [-1, -2])
_SPECIAL_SCALARS = (0, 1, -1, 2, 0.5)  # the scalars for which kernels have paths of their own


def _usual_choices(argument: Any) -> tuple[Any, ...]:
    """For an argument that the entry says nothing of. None leaves it to the op's default."""
    kind, name = str(argument.type), argument.name
    is_optional = kind.startswith("Optional")
    if kind == "Tensor":
        return (Operands.values,)
    if kind == "bool" and name != "non_blocking":
        return bool(argument.default_value), not argument.default_value
    if name in ("dim", "dims"):
        return (*(_DIM_LISTS if "List" in kind else _DIMS), *([None] if is_optional else []))
    if kind == "number" and not argument.has_default_value():
        return 2, -3, 0.3, 0, 1
    return ()


@dataclass(frozen=True, eq=False)
class Entry:
    """`types` names the number types, of which a device must have the first. `traits` are:

    structured: its operands are not arbitrary numbers, so the value ranges and broadcasts are left.
    aligned: CUDA's kernel needs operands at aligned addresses.
    finite: it is not defined for NaN or infinity.
    forward: its backward pass is not tried.
    optional: few models use it, so a device may lack it in every type.
    claimed: a device claims the calls that it takes, and may refuse the others as invalid.
    Any other trait is a need, as `conformance/needs.py` names them.

    Each of `arguments` is a value, a function of the case's `Operands`, or a tuple of such choices
    with the plainest first. A name that starts with `_` is an axis for those functions to read.
    """

    name: str  # the overload, such as "sum.dim_IntList"; a further entry adds "+" and a word
    family: str
    types: tuple[str, ...]
    shapes: sizes.Shapes
    traits: frozenset[str]
    arguments: dict[str, Any]

    @property
    def packet(self) -> str:
        return re.split(r"[.+]", self.name)[0]

    @property
    def base_name(self) -> str:
        return plain_name(self.packet)

    @property
    def needs(self) -> frozenset[str]:
        return self.traits - {"structured", "aligned", "finite", "forward", "optional", "claimed"}

    @cached_property
    def op(self) -> Any:
        name, _, overload = self.name.partition("+")[0].partition(".")
        return getattr(getattr(torch.ops.aten, name), overload or "default")

    @cached_property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        declared = self.op._schema.arguments
        choices = {each.name: _usual_choices(each) for each in declared}
        if "device" in choices and not any(str(each.type) == "Tensor" for each in declared):
            choices |= {"device": (HOST,), "dtype": (lambda d: d.dtype,)}
        for name, given in self.arguments.items():
            if name in choices or name.startswith("_"):
                choices[name] = given if isinstance(given, tuple) else (given,)
        return {name: each for name, each in choices.items() if each}

    @cached_property
    def special_scalars(self) -> dict[str, tuple[float, ...]]:
        """For each scalar argument, those that its choices lack."""
        scalars = (a.name for a in self.op._schema.arguments if "number" in str(a.type))
        chosen = {name: self.choices[name] for name in scalars if name in self.choices}
        return {
            name: tuple(each for each in _SPECIAL_SCALARS if each not in choices)
            for name, choices in chosen.items()
            if not any(map(callable, choices))
        }

    @cached_property
    def forms(self) -> dict[str, Any]:
        """The op, and its in-place and `out=` overloads. torch's generated ones reach no kernel."""
        forms, name = {"plain": self.op}, self.op.overloadpacket.__name__
        for form, packet in ("in place", f"{name}_"), ("out", name):
            packet = getattr(torch.ops.aten, packet, None)
            for each in (getattr(packet, o) for o in packet.overloads()) if packet else ():
                is_native = torch._C._dispatch_has_kernel(each.name()) and not (
                    {torch.Tag.generated, torch.Tag.inplace_view} & set(each.tags)
                )
                is_native &= form != "out" or "running_mean" not in self.choices  # it has no limit
                if is_native and each is not self.op and schema.functional(each) is self.op:
                    forms[form] = each
        return forms


@dataclass
class Family:
    name: str
    shapes: sizes.Shapes = sizes.ARRAYS
    entries: list[Entry] = field(default_factory=list)

    def __call__(
        self,
        names: str,
        types: str,
        traits: str = "",
        shapes: sizes.Shapes | None = None,
        /,
        **arguments: Any,
    ) -> None:
        """Adds an entry for each name. Each takes those of the arguments that it has."""
        shared = tuple(types.split()), shapes or self.shapes, frozenset(traits.split()), arguments
        self.entries += [Entry(name, self.name, *shared) for name in names.split()]
