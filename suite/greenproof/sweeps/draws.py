"""Seeded operands, in the value regimes where real kernels break."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

Shape = tuple[int, ...]

# Products and sums of these stay inside float32's range.
_REACH = 15
_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-8, 1 - 2.0**-24, 1 + 2.0**-23, math.pi / 2, math.pi)


@dataclass
class Draw:
    """Makes the operands of one case. `shape` is read as the op's family defines it."""

    shape: Shape
    regime: str
    generator: torch.Generator
    dtype: torch.dtype = torch.float32
    fixed_layouts: dict[int, str] = field(default_factory=dict)  # by an operand's id
    host_ids: set[int] = field(default_factory=set)
    mirrors: dict[int, Tensor] = field(default_factory=dict)

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self.generator)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator)

    def values(self, *shape: int) -> Tensor:
        """Numbers of the case's regime; in the case's shape unless another is given."""
        values = REGIMES[self.regime](self, shape or self.shape)
        if self.dtype == torch.float64:  # fill the bits that float32 lacks
            return values.double() * (1 + 2.0**-30)
        return values.to(self.dtype)

    def plain(self, *shape: int) -> Tensor:
        """Ordinary numbers, whatever the regime."""
        return self.normal(*shape or self.shape).to(self.dtype)

    def matrix(self) -> Tensor:
        return self.values(self.rows, self.columns)

    def any_float(self) -> Tensor:
        """As `values`, but across float32's whole range where the regime is a wide one."""
        return _wide(self, self.shape, 37) if self.regime == "wide" else self.values()

    def nonzero(self) -> Tensor:
        values = self.values()
        return values.masked_fill(values.abs() < 1e-18, 3)

    def flags(self, *shape: int) -> Tensor:
        return self.integers(2, *shape or self.shape).bool()

    def indices(self, high: int, count: int) -> Tensor:
        """Random, and always with both ends of the range."""
        indices = self.integers(high, count)
        indices[0], indices[-1] = 0, high - 1
        return indices

    def number(self) -> float:
        """A scalar argument that differs from call to call, as a step size does."""
        return float(self.normal(1).sign() * 10 ** self.uniform(-10, 0, 1))

    def scalar(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=self.dtype)

    def dense(self, tensor: Tensor) -> Tensor:
        """Mark an operand that the op's contract requires to be contiguous."""
        self.fixed_layouts[id(tensor)] = "contiguous"
        return tensor

    def column_major(self, matrix: Tensor) -> Tensor:
        self.fixed_layouts[id(matrix)] = "transposed"
        return matrix

    def on_host(self, scalar: Tensor) -> Tensor:
        """Mark a 0-d operand that stays on the host, as in `x * sigmas[3]`."""
        self.host_ids.add(id(scalar))
        return scalar

    def mirror(self, tensor: Tensor) -> Tensor:
        """The transpose, sharing memory with `tensor` on the device too."""
        transposed = tensor.mT
        self.mirrors[id(transposed)] = tensor
        return transposed

    def positive_definite(self) -> Tensor:
        """[*batch, n, n] for a shape of (*batch, n, right-hand sides)."""
        *batch, n, _ = self.shape
        root = self.normal(*batch, n, n).double()
        if self.regime == "offset":  # nearly parallel columns: a condition number near 10⁴
            matrix = (root + 8).mT @ (root + 8) / n + torch.eye(n) * n / 150
        else:
            matrix = root.mT @ root / n + torch.eye(n)
        if self.regime == "sparse":  # interleaved blocks: short sums at any size
            block = torch.arange(n) % max(n // 4, 1)
            matrix = matrix * (block[:, None] == block)
        exponents = {"tiny": (-9, -9), "huge": (9, 9), "wide": (-4, 4)}.get(self.regime, (0, 0))
        scales = 10 ** self.uniform(*exponents, n).double()
        matrix = (matrix * scales * scales[:, None]).to(self.dtype)
        return matrix.tril() + matrix.tril(-1).mT

    def lower_factor(self) -> Tensor:
        factor: Tensor = torch.linalg.cholesky(self.positive_definite().double())
        return factor.to(self.dtype).contiguous()

    def right_hand_sides(self) -> Tensor:
        return self.plain() if self.regime in ("tiny", "huge") else self.values()


def _wide(draw: Draw, shape: Shape, reach: int = _REACH) -> Tensor:
    return draw.normal(*shape).sign() * 10 ** draw.uniform(-reach, reach, *shape)


def _sparse(draw: Draw, shape: Shape) -> Tensor:
    """Few terms in every sum, however long, so that the limit stays tight. The ends are set."""
    kept = draw.uniform(0, 1, *shape) < 4 / max(shape)
    kept.view(-1)[[0, -1]] = True
    if len(shape) > 1 and min(shape[-2:]) > 1:
        kept[..., -1, :] = kept[..., -1] = True
    return draw.uniform(0.5, 2, *shape) * kept


def _one(special: float) -> Callable[[Draw, Shape], Tensor]:
    def regime(draw: Draw, shape: Shape) -> Tensor:
        values = draw.normal(*shape)
        values.view(-1)[draw.integers(values.numel(), 1)] = special
        return values

    return regime


REGIMES: dict[str, Callable[[Draw, Shape], Tensor]] = {
    "normal": lambda draw, shape: draw.normal(*shape),
    "integers": lambda draw, shape: draw.integers(12, *shape).float() - 3,
    "sparse": _sparse,
    "tiny": lambda draw, shape: draw.normal(*shape) * 10.0**-_REACH,
    "small": lambda draw, shape: draw.normal(*shape).sign() * 10 ** draw.uniform(-8, 0, *shape),
    "moderate": lambda draw, shape: draw.uniform(-20, 20, *shape),
    "large": lambda draw, shape: draw.uniform(-120, 120, *shape),
    "thousands": lambda draw, shape: draw.normal(*shape) * 10 ** draw.uniform(2, 4.5, *shape),
    "huge": lambda draw, shape: draw.normal(*shape) * 10.0**_REACH,
    "wide": _wide,
    "offset": lambda draw, shape: 4096 + draw.normal(*shape),
    "constant": lambda draw, shape: torch.full(shape, 0.1),
    "edges": lambda draw, shape: torch.tensor(_EDGES)[draw.integers(len(_EDGES), *shape)],
    "subnormal": lambda draw, shape: draw.uniform(0.1, 0.9, *shape) * torch.finfo(draw.dtype).tiny,
    "nan": _one(math.nan),
    "infinity": _one(math.inf),
    "minus-infinity": _one(-math.inf),
}
NONFINITE = ("nan", "infinity", "minus-infinity")
FINITE = tuple(name for name in REGIMES if name not in (*NONFINITE, "subnormal"))
