"""Compares the outputs of any call with one of its two limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from greenproof.bounds import NoLimit, convolution, sums
from greenproof.bounds.arithmetic import Arithmetic
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement
from greenproof.ops import expectation
from greenproof.ops.call import Call, base_name, tensors_in
from greenproof.ops.expectation import Expected
from greenproof.ops.judge import Evidence
from greenproof.ops.parts import Part

_ENOUGH = 2**15  # elements, to tell whether a limit says much
# Loss scaling finds an overflow by the NaN that these pass on. Others may lose one to a maximum.
_CARRY_NAN = frozenset(f"{sums.ADDITIVE} {sums.PRODUCTS} add addmm div mean mul sub".split())
_SPREAD_NAN = frozenset(f"{convolution.FORWARD} {convolution.BACKWARD}".split())  # by transforms


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.sum())


def _beyond_the_type(
    actual: Tensor, expected: Expected, dtype: torch.dtype, *, lenient: bool
) -> Expected:
    """A result past the type's largest number is an infinity, and one near it may be."""
    value, allowed = expected
    kind = torch.finfo(dtype)
    overflows = value.abs() - allowed > kind.max * (1 + kind.eps)
    may_overflow = (value.abs() + allowed >= kind.max) & (actual == value.sign() * math.inf)
    saturates = lenient & overflows & value.isfinite() & (actual == value.sign() * kind.max)
    is_open = (may_overflow & value.isfinite()) | saturates
    return Expected(value.where(~overflows, value * math.inf), allowed.where(~is_open, math.inf))


def _with_nonfinite(
    call: Call, actual: Tensor, expected: Expected, arithmetic: Arithmetic
) -> Tensor:
    """The allowed error, where reordered arithmetic may make or lose a NaN."""
    value, allowed = expected
    is_open = ~actual.isfinite() & ~value.isfinite() & (actual.isnan() | value.isnan())
    if not arithmetic.lenient:
        return allowed.where(~is_open, math.inf)
    name, is_lost = base_name(call.op), ~actual.isfinite()
    if name not in _CARRY_NAN or call.named.get("alpha") == 0:  # BLAS then skips its product
        is_open |= value.isnan()
    if name == "pow" and isinstance(exponent := call.args[1], float) and abs(exponent) == 0.5:
        is_open |= (call.args[0] == 0) | (call.args[0] == -math.inf)  # where a root differs from it
    if name in _SPREAD_NAN and not all(t.isfinite().all() for t in call.tensors):
        is_open |= is_lost
    if torch.Tag.pointwise in call.op.tags and not expectation.has_formula(call.op):
        # Its factors may come in another order than in its decomposition.
        is_open |= (
            is_lost & value.isfinite() & (4 * value.abs() > torch.finfo(arithmetic.dtype).max)
        )
    return allowed.where(~is_open, math.inf)


def _says_much(expected: Expected, dtype: torch.dtype) -> bool:
    """Whether the limit would refuse zeros for at least half of the elements that are not zero."""
    value = _real(expected.value)
    step = 1 + value.numel() // _ENOUGH * 2  # odd, so as not to follow a column
    size, allowed = (
        value.flatten()[::step].abs(),
        expected.allowed.expand_as(value).flatten()[::step],
    )
    counted = ((size.to(dtype) > 0) & size.isfinite()) | allowed.isinf()
    return 2 * int((counted & (allowed < size)).sum()) >= int(counted.sum())


@dataclass
class Comparison:
    """Of all outputs of a part with one limit."""

    part: Part
    arithmetic: Arithmetic
    says_much: bool = False
    lost_value: float | None = None

    def worst(self) -> Evidence:
        worst = max(self._outputs(), key=lambda each: each.measurement.share, default=None)
        if worst is None:
            raise NoLimit("its formula gives none of its outputs")
        return worst

    def _outputs(self) -> Iterator[Evidence]:
        call, slots = self.part.call, self.part.slots
        is_exact = expectation.is_exact(call, slots)
        expectations = expectation.expectations(call, slots, self.arithmetic)
        # Beside its first output, an op has statistics that say little of it, unless it has lists.
        is_main, has_lists = True, isinstance(next(iter(call.args), None), list | tuple)
        for index, (slot, expected) in enumerate(zip(slots, expectations, strict=True)):
            if slot is None or expected is None:
                continue
            what = f"{call}: output{f' {index}' if len(slots) > 1 else ''}"
            evidence = self._output(what, _real(slot), expected, index, is_exact=is_exact)
            if (is_main or has_lists) and not self.says_much:
                self.says_much = (
                    is_exact
                    or not evidence.measurement.within
                    or _says_much(expected, _real(slot).dtype)
                )
            is_main = False
            yield replace(evidence, output=len(tensors_in(slots[:index])))

    def _output(
        self, what: str, actual: Tensor, expected: Expected, index: int, *, is_exact: bool
    ) -> Evidence:
        call, value = self.part.call, _real(expected.value)
        if actual.shape != value.shape:
            shapes = f"has shape {list(actual.shape)}, expected {list(value.shape)}"
            return Evidence(call, Measurement(math.inf, 1, f"{what} {shapes}"), expected=value)
        if is_exact and actual.dtype != value.dtype:
            types = f"has type {actual.dtype}, expected {value.dtype}"
            return Evidence(call, Measurement(math.inf, 1, f"{what} {types}"))
        if is_exact and measure.same_bits(actual, value):
            is_cast = call.op._schema.name in ("aten::_to_copy", "aten::copy_", "aten::copy")
            if is_cast and call.tensors[-1].is_floating_point() and not _is_finite(actual.float()):
                source = call.tensors[-1].double().expand(actual.shape)
                self._note_loss(source[~actual.float().isfinite()].abs())
            return Evidence(call, Measurement(0, 1, f"{what} is exact"))
        if not actual.is_floating_point():
            wrong = (actual != value) & (expected.allowed < 1)
            worst = measure.compare_exactly(what, actual.where(wrong, value), value)
            return Evidence(call, worst, 0, value, expected.allowed, wrong=wrong)

        dtype, actual, value = actual.dtype, actual.double(), value.double()
        # The last step may be a move, of a constant that has yet to be rounded.
        rounding = (value.to(dtype).double() - value).abs_()
        is_finite = _is_finite(actual) and _is_finite(rounding)
        allowed = rounding.nan_to_num_(0, 0).maximum(expected.allowed)
        if not is_finite or self.arithmetic.has_overflowed:
            is_padding = allowed.isinf() & bool(index)
            self._note_loss(value[~actual.isfinite() & ~is_padding].abs())
            if not is_exact:
                value, allowed = _beyond_the_type(
                    actual, Expected(value, allowed), dtype, lenient=self.arithmetic.lenient
                )
                allowed = _with_nonfinite(call, actual, Expected(value, allowed), self.arithmetic)
            if not is_exact and self.arithmetic.has_overflowed:
                # An infinity may turn into a number again, as in 1/√∞. float16 gets no such excuse.
                is_excused = value.isfinite() & (~actual.isfinite() | (dtype != torch.float16))
                allowed = allowed.masked_fill(
                    is_excused & self._reached_by_overflow[index], math.inf
                )
        share = measure.shares(actual, value, allowed)
        share.masked_fill_(allowed.isinf() | (actual.isnan() & value.isnan()), 0)
        worst = measure.worst(what, share, actual, value, allowed, self.part.kept.get(index))
        return Evidence(call, worst, 0, value, allowed, wrong=None if worst.within else share > 1)

    @cached_property
    def _reached_by_overflow(self) -> dict[int, Tensor]:
        """By output, the elements that follow from a step too large for the op's type."""
        tracing = replace(self.arithmetic, traces_overflow=True)
        found = enumerate(expectation.expectations(self.part.call, self.part.slots, tracing))
        return {i: _real(each.value).isnan() | each.allowed.isinf() for i, each in found if each}

    def _note_loss(self, lost: Tensor) -> None:
        if len(lost) and self.lost_value is None:
            finite = lost[lost.isfinite()]
            self.lost_value = float(finite.max()) if len(finite) else math.nan
