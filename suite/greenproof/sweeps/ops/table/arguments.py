"""Choices that several entries share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from greenproof.sweeps.ops.operands import Operands

Make = Callable[[Operands], Any]
Transform = Callable[[Tensor], Tensor]


def shape(d: Operands) -> list[int]:
    return list(d.shape)


def row(d: Operands) -> Tensor:
    return d.shaped(d.shape[-1:])


def column(d: Operands) -> Tensor:
    return d.shaped((*d.shape[:-1], 1))


def scalar(d: Operands) -> Tensor:
    return d.shaped(())


def host_scalar(d: Operands) -> Tensor:
    return d.on_host(d.shaped(()))


def itself(d: Operands) -> Any:
    return d["self"]


def stacked(d: Operands) -> Tensor:
    """It broadcasts the first operand."""
    return d.shaped((2, *d.shape[:-1], 1))


# A pointwise op's first operand, and a further one.
FIRST = (Operands.values, Operands.values, scalar, host_scalar)
OTHER = (Operands.values, row, column, scalar, host_scalar, itself, stacked)


def changed(choices: tuple[Make, ...], change: Transform) -> tuple[Make, ...]:
    """The same choices, with values from the op's domain."""

    def with_change(make: Make) -> Make:
        def changed_choice(d: Operands) -> Tensor:
            tensor: Tensor = make(d)
            return tensor.copy_(change(tensor))  # which keeps the marks on it

        return changed_choice

    return tuple(map(with_change, choices))


def nonzero(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.masked_fill(x == 0, 3)


def size_along(d: Operands) -> int:
    return d.shape[d["dim"]] if d.shape else 1


def resized(d: Operands, size: int) -> tuple[int, ...]:
    """The case's shape, with another size along `dim`."""
    sizes = list(d.shape)
    sizes[d["dim"]] = size
    return tuple(sizes)


def mask(d: Operands) -> Tensor:
    return d.chance(0.5, d.shape)


MASKS: tuple[Make, ...] = (
    mask,
    lambda d: d.chance(0.5, d.shape[-1:]),
    lambda d: d.chance(0.5, (*d.shape[:-1], 1)),
    lambda d: d.chance(0, d.shape),
    lambda d: d.chance(1, ()),
)


def per_axis(*values: int) -> Make:
    """For the spatial axes, which take these values in turn."""
    return lambda d: [values[axis % len(values)] for axis in range(len(d.shape) - 2)]


def per_channel(d: Operands) -> Tensor:
    return d.normal_of(d.shape[1:2])
