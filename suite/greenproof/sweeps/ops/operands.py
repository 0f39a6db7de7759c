"""The operands of one case: in any number type, and in the ranges where kernels break."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from greenproof.sweeps.draws import REGIMES, Draw, Shape

Regime = Callable[["Operands", Shape, torch.dtype], Tensor]

_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.0, 3.0, -3.0, 6.0, 20.0, math.pi / 2)


@dataclass
class Operands(Draw):
    """`d["name"]` is the argument of that name, which is made when it is first asked for."""

    other_dtype: torch.dtype | None = None  # of all operands but the first, where types are mixed
    chosen: Mapping[str, Any] = field(default_factory=dict)  # a value, or a function of this
    made: dict[str, Any] = field(default_factory=dict)
    constant_ids: set[int] = field(default_factory=set)
    _has_drawn: bool = False

    def __getitem__(self, name: str) -> Any:
        if name not in self.made:
            choice = self.chosen[name]
            self.made[name] = choice(self) if callable(choice) else choice
        return self.made[name]

    def shaped(self, shape: Shape) -> Tensor:
        dtype = (self._has_drawn and self.other_dtype) or self.dtype
        regimes, self._has_drawn = regimes_of(dtype), True
        # Among mixed types, a 0-d integer is converted to the other's, and must fit it.
        must_fit = self.other_dtype and not shape and regimes is not _FLOATS
        wanted = regimes.get(self.regime) or _ON_REQUEST.get(self.regime)
        regime = (not must_fit and wanted) or next(iter(regimes.values()))
        if dtype.is_complex:
            return torch.complex(*(regime(self, tuple(shape), torch.float32) for _ in range(2)))
        return regime(self, tuple(shape), dtype).to(dtype)

    def values(self, *shape: int) -> Tensor:
        return self.shaped(shape or self.shape)

    def normal_of(self, shape: Shape) -> Tensor:
        """Ordinary numbers, whatever the regime."""
        kind = self.dtype if self.dtype.is_complex else torch.float32
        return torch.randn(tuple(shape), dtype=kind, generator=self.generator).to(self.dtype)

    def constant(self, tensor: Tensor) -> Tensor:
        """Mark an operand that the op has no gradient for."""
        self.constant_ids.add(id(tensor))
        return tensor

    def chance(self, share: float, shape: Shape) -> Tensor:
        return self.uniform(0, 1, *shape) < share

    def one_of(self, values: tuple[float, ...], shape: Shape, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).take(self.integers(len(values), *shape))


def _as_in_core(name: str) -> Regime:
    return lambda d, shape, _: REGIMES[name](d, shape)


def _wide(d: Operands, shape: Shape, dtype: torch.dtype) -> Tensor:
    """As far as leaves room for a product of two."""
    reach = 2 if torch.finfo(dtype).max < 1e5 else 15
    return d.normal(*shape).sign() * 10 ** d.uniform(-reach, reach, *shape)


def _shifted(d: Operands, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A common shift of either sign, with enough bits left to tell the elements apart."""
    return d.normal(*shape) + math.copysign(torch.finfo(dtype).eps ** -0.6, d.normal(1))


def _nonfinite(d: Operands, shape: Shape, dtype: torch.dtype) -> Tensor:
    special = d.one_of((math.nan, math.inf, -math.inf), shape, torch.float32)
    return special.where(d.chance(3 / max(math.prod(shape), 3), shape), d.normal(*shape))


def _any_integers(d: Operands, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Of every length up to the type's, so that a detour through a float or 32 bits shows."""
    bits = torch.iinfo(dtype).bits - dtype.is_signed
    magnitudes = d.integers(2**63 - 1, *shape) >> (63 - bits + d.integers(bits // 2, *shape))
    return magnitudes * (1 - 2 * d.integers(2, *shape)) if dtype.is_signed else magnitudes


def _integer_edges(d: Operands, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Without the least number, whose negation C leaves undefined."""
    most = torch.iinfo(dtype).max
    return d.one_of((0, 1, -1, 2, most, -most, most - 1, most // 2 + 1), shape, torch.int64)


# The first of each is the plainest.
_FLOATS: dict[str, Regime] = {
    "standard normal": _as_in_core("normal"),
    "small integers": _as_in_core("integers"),
    "sparse": lambda d, shape, _: d.normal(*shape) * d.chance(4 / max((4, *shape)), shape),
    "near zero": _as_in_core("small"),
    "up to 120": lambda d, shape, _: d.uniform(-1, 1, *shape) * (20 + 100 * d.chance(0.5, shape)),
    "wide": _wide,
    "shifted": _shifted,
    "edges": lambda d, shape, _: d.one_of(_EDGES, shape, torch.float32),
    "NaN and infinities": _nonfinite,
}
_ON_REQUEST: dict[str, Regime] = {"signs": lambda d, shape, _: d.integers(3, *shape) - 1.0}
_INTEGERS: dict[str, Regime] = {
    "small integers": _as_in_core("integers"),
    "negative": lambda d, shape, _: -1 - d.integers(100, *shape),
    "wide": _any_integers,
    "edges": _integer_edges,
}
_FLAGS: dict[str, Regime] = {
    "half true": lambda d, shape, _: d.chance(0.5, shape),
    "few true": lambda d, shape, _: d.chance(2 / max(math.prod(shape), 4), shape),
    "few false": lambda d, shape, _: ~d.chance(2 / max(math.prod(shape), 4), shape),
    "all false": lambda d, shape, _: d.chance(0, shape),
}


def regimes_of(dtype: torch.dtype) -> dict[str, Regime]:
    if dtype.is_floating_point or dtype.is_complex:
        return _FLOATS
    return _FLAGS if dtype == torch.bool else _INTEGERS
