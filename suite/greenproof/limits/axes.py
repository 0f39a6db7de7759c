"""The axes along which an op computes independently, so that a large call can be split."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from greenproof.limits.schema import Named, Outputs, spatial_dims, tensors_in

BLOCK = 2**18  # elements of each tensor that are held in float64 at once


@dataclass(frozen=True)
class Axis:
    """Positions that are computed independently. A tensor of size 1 there is broadcast."""

    inputs: dict[str, int]  # by argument
    outputs: dict[int, int]  # by position. One that has no entry is not judged in this split.


Splits = list[list[Axis]]  # the axes of each; together the splits reach every output
Axes = Callable[[Any, Named, Outputs], Splits]


def first(values: Named | Outputs) -> Tensor:
    return tensors_in(list(values.values()) if isinstance(values, dict) else values)[0]


def shared(named: Named, outputs: Outputs, dim: int, rank: int = 1) -> Axis:
    """The same `dim` of every tensor that has it, and at least `rank` axes."""

    def has(value: object) -> bool:
        return any(each.ndim >= max(rank, dim + 1, -dim) for each in tensors_in(value))

    inputs = {name: dim for name, value in named.items() if has(value)}
    return Axis(inputs, {index: dim for index, output in enumerate(outputs) if has(output)})


def elementwise(op: Any, named: Named, outputs: Outputs) -> Splits:
    return [[shared(named, outputs, axis) for axis in range(-first(outputs).ndim, 0)]]


def beside_dim(op: Any, named: Named, outputs: Outputs) -> Splits:
    """Of a softmax or a scan."""
    rank = first(outputs).ndim
    return [[shared(named, outputs, axis) for axis in range(rank) if axis != named["dim"] % rank]]


def unreduced(op: Any, named: Named, outputs: Outputs) -> Splits:
    if not named.get("dim") or "out" in named:
        return []
    x, reduced = named["self"], named["dim"]
    left = [axis for axis in range(x.ndim) if axis not in [each % x.ndim for each in reduced]]
    places = left if first(outputs).ndim == x.ndim else range(len(left))
    pairs = zip(left, places, strict=True)
    return [[Axis({"self": a}, dict.fromkeys(range(len(outputs)), place)) for a, place in pairs]]


def planes(op: Any, named: Named, outputs: Outputs) -> Splits:
    """The samples and channels of a pool or an interpolation."""
    return [[shared(named, outputs, axis) for axis in range(first(named).ndim - spatial_dims(op))]]
