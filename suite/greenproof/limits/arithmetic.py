"""What a correct device may do while it computes one op."""

import enum
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenproof.limits import budgets

finfo = cache(torch.finfo)


class Shortcut(enum.Flag):
    """A way to trade accuracy for speed, which a limit may admit."""

    NONE = 0
    FLUSHED_RESULTS = enum.auto()  # a subnormal float32 or bfloat16 result is zero
    FLUSHED_OPERANDS = enum.auto()  # so is a subnormal operand, and a float16 result
    ROUNDED_INTERMEDIATES = enum.auto()  # a split sum's parts, or a sigmoid's steps, have 16 bits
    NARROW_SUMS = enum.auto()  # terms are rounded to 16 bits, and in a linear op each partial sum
    SHORT_ACCUMULATOR = enum.auto()  # of 14 bits, in a float8 product
    CUT_OPERANDS = enum.auto()  # of a product, as far as its `Conventions` allow
    TRUNCATION = enum.auto()  # in place of rounding to nearest
    FAST_FUNCTIONS = enum.auto()
    ONE_PASS_VARIANCE = enum.auto()
    TRANSFORMS = enum.auto()  # Winograd's and Fourier's, in a convolution
    OVERFLOW = enum.auto()  # of a step inside the op; or saturation of its result
    LOST_NAN = enum.auto()

    __hash__ = object.__hash__  # each is a singleton, and an enum's own hash is slow


@dataclass(frozen=True)
class Conventions:
    """What a device's settings and libraries let a call do."""

    operand_roundoff: float = 0.0  # of a product's operands, while TF32 or the like is on
    log_sum_exp_in_base_2: bool = False  # fused attention may save it so
    packing: str = ""  # of weights and scales: "cuda", "rocm", or a CPU's instruction set


@dataclass(slots=True)
class Arithmetic:
    dtype: torch.dtype  # the coarsest type that the op works in
    shortcuts: Shortcut = Shortcut.FLUSHED_RESULTS
    conventions: Conventions = field(default_factory=Conventions)
    outputs: Sequence[Tensor | None] = ()  # the device's
    may_use_outputs: bool = True  # False for a limit that must also hold for another run
    traces_overflow: bool = False  # a step too large for `dtype` gives NaN, to show what it reaches
    has_wide_steps: bool = False  # which cannot overflow
    is_in_a_formula: bool = False  # a user's, or a recorded function
    # With neither of these two, every rounding is at its worst.
    is_systematic: bool = False  # the bound leaves out the errors that vary at random
    noise: np.random.Generator | None = None  # each step errs at random, and carries no bound
    # For a whole function, which has no useful bound: with `noise`, float32 steps err too, sums
    # err as much as they typically do, and every error is multiplied by this.
    magnification: float | None = None
    # What the evaluations of one call of a built-in op share, by the operands that it came from.
    products: dict[Hashable, Any] | None = None
    # From the op's traits:
    is_linear: bool = False
    multiplies_out: bool = False
    # What the analysis met:
    longest_sum: int = 0
    has_overflowed: bool = False
    relevant: set[Shortcut] = field(default_factory=set)  # those that could make a difference
    undefined: set[str] = field(default_factory=set)  # functions given an operand that has no value
    has_ties: bool = False  # rounding could decide a comparison, so that a result may jump

    def admitting(self, further: Shortcut) -> "Arithmetic":
        """A copy. This is several times as fast as `dataclasses.replace`."""
        copy = Arithmetic(*_FIELDS(self))
        if further is not Shortcut.NONE:
            copy.shortcuts |= further
        return copy

    def admits(self, shortcut: Shortcut) -> bool:
        self.relevant.add(shortcut)
        return bool(shortcut._value_ & self.shortcuts._value_)  # `in` is slow

    def output(self, index: int) -> Tensor | None:
        return self.outputs[index] if index < len(self.outputs) else None

    def usable_output(self, index: int) -> Tensor | None:
        """The device's, if a formula may carry on from it."""
        return self.output(index) if self.may_use_outputs else None

    @property
    def is_estimate(self) -> bool:
        return self.magnification is not None

    @property
    def samples_an_op(self) -> bool:
        """Whose formula has run with bounds before."""
        return self.noise is not None and self.magnification is None

    @property
    def is_a_function(self) -> bool:
        """A whole one, and none of its steps. It works in no type of its own, as an op does."""
        return self.is_estimate and not self.is_in_a_formula

    def roundings(self, count: int) -> float:
        """Of how many roundings the error is that so many in a row make."""
        return min(count, budgets.TYPICAL_SUM * math.sqrt(count)) if self.is_estimate else count

    @property
    def is_short(self) -> bool:
        return self.dtype.itemsize <= 2

    @property
    def unit(self) -> float:
        """The roundoff of each step. In float64 the oracle rounds as much as the device."""
        return 2.0**-52 if self.dtype == torch.float64 else budgets.U

    @property
    def coarse(self) -> float:
        """The roundoff of a 16-bit type, to which any intermediate may be rounded or cut."""
        if self.is_systematic or not self.is_short:
            return 0.0
        is_cut = self.admits(Shortcut.TRUNCATION) and not self.noise  # which has that as its mean
        return budgets.unit_roundoff(self.dtype) * (1 + is_cut)

    @property
    def operand_roundoff(self) -> float:
        roundoff = self.conventions.operand_roundoff
        return roundoff and roundoff * self.admits(Shortcut.CUT_OPERANDS)

    def fast_coarse(self, at_worst: int) -> float:
        """The error of a fast 16-bit function. It is mostly far below its worst."""
        return self.coarse * (1 if self.noise else at_worst)

    @property
    def underflow(self) -> float:
        """The absolute error of a tiny result. Flushing float16 loses values that models use."""
        if self.dtype == torch.float16:
            return finfo(self.dtype).tiny * finfo(self.dtype).eps
        return self.wide_underflow

    @property
    def wide_underflow(self) -> float:
        """That of a step in float32 or wider, as a product's terms are."""
        kind = finfo(torch.float32 if self.dtype == torch.float16 else self.dtype)
        return kind.tiny * (1 if self.admits(Shortcut.FLUSHED_RESULTS) else kind.eps)

    def flushing(self, mid: Tensor, radius: Tensor) -> Tensor:
        """`radius`, widened where a subnormal value may count as zero."""
        if not self.admits(Shortcut.FLUSHED_OPERANDS):
            return radius
        size = mid.abs()
        return torch.where(size - radius < finfo(self.dtype).tiny, size.maximum(radius), radius)

    def overflowing(self, error: Tensor, size: Tensor) -> Tensor:
        """The `error` of a step of this size; or NaN, to trace what its overflow reaches."""
        if not self.admits(Shortcut.OVERFLOW) or self.has_wide_steps:
            return error
        is_too_large = size.isfinite() & (size > finfo(self.dtype).max)
        self.has_overflowed |= bool(is_too_large.any())
        return torch.where(is_too_large, math.nan, error) if self.traces_overflow else error

    @contextmanager
    def of_statistics(self) -> Iterator[None]:
        """For the steps that no kernel may keep in float16, or accumulate in 16 bits."""
        before = self.has_wide_steps, self.is_linear
        self.has_wide_steps, self.is_linear = self.dtype == torch.float16, False
        try:
            yield
        finally:
            self.has_wide_steps, self.is_linear = before


_FIELDS = attrgetter(*Arithmetic.__slots__)
IN_FORCE: ContextVar[Arithmetic] = ContextVar("arithmetic")


@contextmanager
def in_force(arithmetic: Arithmetic) -> Iterator[None]:
    token = IN_FORCE.set(arithmetic)
    try:
        yield
    finally:
        IN_FORCE.reset(token)


@cache
def coarsest(dtypes: frozenset[torch.dtype]) -> torch.dtype:
    """Of the float types among them. Nothing computes in float8."""
    floats = {each.to_real() for each in dtypes if each.is_floating_point or each.is_complex}
    usable = (each for each in floats if each.itemsize > 1)
    return max(usable, key=budgets.unit_roundoff, default=torch.float32)
