"""Judges one call of any op: right, imprecise or wrong, or unjudged with a reason."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from greenfit.devices.vendor import describe
from greenproof.bounds import NoLimit
from greenproof.bounds.arithmetic import Arithmetic
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement
from greenproof.ops import distributions, expectation, parts, replay
from greenproof.ops.call import Call, Slots, base_name, tensors_in
from greenproof.ops.expectation import Expected
from greenproof.ops.judge import HOST, Evidence
from greenproof.ops.parts import Part
from greenproof.records.shadows import SEVERITY, Status

VACUOUS = "its limit is as large as its result"
_ENOUGH = 2**15  # elements, to tell whether a limit says much
LARGEST = 2**26  # elements in one tensor of a call that cannot be cut


@dataclass(frozen=True)
class Assessment:
    status: Status
    evidence: Evidence | None = None  # by the legal limit if it is wrong, else by the precise one
    reason: str | None = None  # why it is unjudged
    in_part: bool = False
    longest_sum: int = 0
    # If an output is not finite where the float64 result is: the largest such result. NaN if that
    # result is not finite either.
    lost_value: float | None = None

    @property
    def rank(self) -> tuple[int, float]:
        share = self.evidence.measurement.share if self.evidence else 0.0
        return SEVERITY.index(self.status), share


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
    if arithmetic.lenient:
        floats = (t.double() for t in call.tensors if t.is_floating_point())
        # −∞ is how a mask is written, and excuses nothing.
        spreads = torch.Tag.pointwise not in call.op.tags and any(
            (~(t < math.inf)).any() for t in floats
        )
        is_open |= value.isnan() | (~actual.isfinite() & spreads)
        for marks in arithmetic.overflows:
            is_marked = marks if marks.shape == actual.shape else True
            is_open |= ~actual.isfinite() & value.isfinite() & is_marked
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
class _Comparison:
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
            is_cast = (
                base_name(call.op) in ("_to_copy", "copy") and call.tensors[-1].is_floating_point()
            )
            if is_cast and not _is_finite(actual.float()):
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
        if not is_finite:
            is_padding = allowed.isinf() & bool(index)
            self._note_loss(value[~actual.isfinite() & ~is_padding].abs())
            if not is_exact:
                value, allowed = _beyond_the_type(
                    actual, Expected(value, allowed), dtype, lenient=self.arithmetic.lenient
                )
                allowed = _with_nonfinite(call, actual, Expected(value, allowed), self.arithmetic)
        share = measure.shares(actual, value, allowed)
        share.masked_fill_(allowed.isinf() | (actual.isnan() & value.isnan()), 0)
        worst = measure.worst(what, share, actual, value, allowed, self.part.kept.get(index))
        return Evidence(call, worst, 0, value, allowed, wrong=None if worst.within else share > 1)

    def _note_loss(self, lost: Tensor) -> None:
        if len(lost) and self.lost_value is None:
            finite = lost[lost.isfinite()]
            self.lost_value = float(finite.max()) if len(finite) else math.nan


def _wrong_type(call: Call, slots: Slots) -> Evidence | None:
    """Of the first output; statistics differ in type between backends. The op itself says which."""
    if not slots or slots[0] is None or call.written or call.op.namespace != "aten":
        return None
    types = {t.dtype for t in call.tensors}
    if types == {slots[0].dtype} and slots[0].is_floating_point() and not call.named.get("dtype"):
        return None
    with suppress(Exception):  # an op that the host lacks
        right = call.map(torch.clone, HOST).run()[0].dtype
        if right != slots[0].dtype:
            detail = f"{call}: output has type {slots[0].dtype}, expected {right}"
            return Evidence(call, Measurement(math.inf, 1, detail))
    return None


def _of_part(part: Part, arithmetic: Arithmetic) -> Assessment:
    call, arithmetic = part.call, replace(arithmetic, outputs=part.slots)
    sizes = [t.numel() for t in call.tensors + tensors_in(part.slots)]
    if max(sizes) > LARGEST and not expectation.is_exact(call, part.slots):
        raise NoLimit(f"it has over {LARGEST:,} elements, and cannot be judged on a part")
    precise = _Comparison(part, replace(arithmetic))
    evidence = precise.worst()
    found = Assessment(
        "right", evidence, None, False, precise.arithmetic.longest_sum, precise.lost_value
    )
    if evidence.measurement.within:
        return found if precise.says_much else replace(found, status="unjudged", reason=VACUOUS)
    legal = _Comparison(part, replace(arithmetic, lenient=True, overflows=[])).worst()
    if legal.measurement.within:
        return replace(found, status="imprecise")
    return replace(found, status="wrong", evidence=legal)


def _of_call(
    call: Call, slots: Slots, arithmetic: Arithmetic, seed: int | None, size: int
) -> Assessment:
    if not (outputs := tensors_in(slots)):
        raise NoLimit("it returns no tensor")
    if torch.Tag.nondeterministic_seeded in call.op.tags and not expectation.has_formula(call.op):
        drawn = distributions.measure(call, outputs[0])
        return Assessment("right" if drawn.within else "wrong", Evidence(call, drawn))
    if call.output_mask and call.output_mask[0] and slots[0] is None:
        return Assessment(
            "wrong", Evidence(call, Measurement(math.inf, 1, f"{call} gives no output 0"))
        )
    is_whole = seed is None or expectation.is_exact(call, slots)
    pieces = (
        [Part(call, slots)] if seed is None or is_whole else list(parts.of(call, slots, seed, size))
    )
    found = [_of_part(piece, arithmetic) for piece in pieces]
    worst = max(found, key=lambda each: each.rank)
    if worst.status != "wrong" and not is_whole and (fault := _wrong_type(pieces[0].call, slots)):
        return Assessment("wrong", fault)
    lost = next((each.lost_value for each in found if each.lost_value is not None), None)
    longest = max(each.longest_sum for each in found)
    return replace(worst, in_part=pieces[0].call is not call, longest_sum=longest, lost_value=lost)


def assess(
    call: Call,
    slots: Slots,
    operand_roundoff: float = 0.0,
    *,
    seed: int | None = 0,
    size: int = parts.LARGE,
) -> Assessment:
    """Both hold host tensors: the operands before the call, and its outputs.

    `operand_roundoff` says how far TF32 or the like may cut a float32 product's operands. `seed`
    chooses the part of a call that is larger than `size`. With None, the evidence is fit for a
    reproducer: it is of the whole call, and rests on none of these outputs.
    """
    try:
        dtype = expectation.working_type(call, slots)
        arithmetic = Arithmetic(
            dtype,
            operand_roundoff=operand_roundoff if dtype == torch.float32 else 0.0,
            narrow_sums=replay.may_sum_in_16_bits(call.op),
            may_use_outputs=seed is not None,
        )
        with torch.no_grad(), torch._C._DisableAutocast():
            return _of_call(call, slots, arithmetic, seed, size)
    except NoLimit as why:
        return Assessment("unjudged", reason=str(why))
    except Exception as error:  # no call may crash the program that made it
        return Assessment("unjudged", reason=f"its limit could not be derived ({describe(error)})")
