"""What a correct device may do while it computes one op."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from greenproof.numerics import limits

# Budgets in unit roundoffs, beside those of `limits`.
SPECIAL = 64  # 32 ULP, for Bessel, gamma and like functions, which are built from several others
FAST_MATH = 8  # how much more the legal limit allows a function than the precise one does


@dataclass
class Arithmetic:
    dtype: torch.dtype  # the coarsest type that the op works in
    lenient: bool = False  # for the legal limit, and not the precise one
    operand_roundoff: float = 0.0  # of a product's operands, while TF32 or the like is on
    narrow_sums: bool = False  # sums may be accumulated in `dtype`, though it has 16 bits
    multiplies_out: bool = False  # as norms take (x − μ)·r for x·r − μ·r, which is never exact
    outputs: Sequence[Tensor | None] = ()  # the device's
    may_use_outputs: bool = True  # False for a limit that must also hold for another run
    traces_overflow: bool = False  # a step too large for `dtype` gives NaN, to show what it reaches
    has_wide_steps: bool = False  # which cannot overflow

    # What the analysis met.
    longest_sum: int = 0
    has_overflowed: bool = False

    @property
    def unit(self) -> float:
        """The roundoff of each step. In float64 the oracle rounds as much as the device."""
        return 2.0**-52 if self.dtype == torch.float64 else limits.U

    @property
    def coarse(self) -> float:
        """The roundoff of a 16-bit type, to which any intermediate may be rounded or cut."""
        if self.dtype.itemsize > 2:
            return 0.0
        return limits.unit_roundoff(self.dtype) * (2 if self.lenient else 1)

    @property
    def underflow(self) -> float:
        """The absolute error of a tiny result. Flushing float16 loses values that models use."""
        kind = torch.finfo(self.dtype)
        return kind.tiny * kind.eps if self.dtype == torch.float16 else kind.tiny

    def flushing(self, mid: Tensor, radius: Tensor) -> Tensor:
        """`radius`, widened where the legal limit lets a subnormal value count as zero."""
        if not self.lenient:
            return radius
        size = mid.abs()
        return torch.where(
            size - radius < torch.finfo(self.dtype).tiny, size.maximum(radius), radius
        )

    def overflow(self, size: Tensor) -> Tensor | float:
        """To be added to the error of a step of this size: zero, or the NaN that traces it."""
        if not self.lenient or self.has_wide_steps:
            return 0.0
        is_too_large = size.isfinite() & (size > torch.finfo(self.dtype).max)
        self.has_overflowed |= bool(is_too_large.any())
        return torch.where(is_too_large, math.nan, 0.0) if self.traces_overflow else 0.0

    @contextmanager
    def wider_than_float16(self) -> Iterator[None]:
        """For the steps that no kernel may keep in that type."""
        before, self.has_wide_steps = self.has_wide_steps, self.dtype == torch.float16
        try:
            yield
        finally:
            self.has_wide_steps = before


IN_FORCE: ContextVar[Arithmetic] = ContextVar("arithmetic")
