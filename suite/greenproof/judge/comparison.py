"""Compares the outputs of a block with one limit."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.recording import Recording
from greenproof.judge import expectation, nonfinite
from greenproof.judge.blocks import Block
from greenproof.judge.expectation import Expected
from greenproof.judge.judgement import VACUOUS, Judgement
from greenproof.judge.spread import Spread
from greenproof.judge.statistics import Output
from greenproof.limits import schema
from greenproof.limits.arithmetic import Arithmetic
from greenproof.limits.ball import require_memory
from greenproof.limits.registry import NoLimit, Trait
from greenproof.limits.schema import as_real
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement

_ENOUGH = 2**15  # elements, to tell whether a limit says much
_LEAST = 2.0**-1000  # in place of a limit of 0, which a share divides by


def _says_much(expected: Expected, dtype: torch.dtype) -> bool:
    """Whether the limit would refuse zeros for at least half of the elements that are not zero."""
    value, allowed = as_real(expected.value).double().numpy(), expected.allowed.numpy()
    if value.size <= _ENOUGH:  # which mostly settles it
        size = np.abs(value)
        if 2 * np.count_nonzero((allowed < size) & (size < math.inf)) > size.size:
            return True
    step = 1 + value.size // _ENOUGH * 2  # odd, so as not to follow a column
    value, allowed = (each.reshape(-1)[::step] for each in np.broadcast_arrays(value, allowed))
    size = np.abs(value)
    is_nonzero = torch.from_numpy(size).to(dtype).double().numpy() > 0
    counted = (is_nonzero & (size < math.inf)) | np.isinf(allowed)
    return bool(2 * np.count_nonzero(counted & (allowed < size)) >= np.count_nonzero(counted))


@dataclass(slots=True)
class _Comparison:
    recording: Recording
    block: Block
    arithmetic: Arithmetic
    is_exact: bool
    lost_value: float | None = None

    def of_output(self, what: str, index: int, actual: Tensor, expected: Expected) -> Judgement:
        recording, value, kept = self.recording, expected.value, self.block.kept.get(index)
        if self.is_exact and value is self.block.outputs[index]:
            self._note_a_cast(value)
            return Judgement(recording, "right", Measurement(0, 1, f"{what} is exact"))
        value = as_real(value)
        if actual.shape != value.shape:
            shapes = f"has shape {list(actual.shape)}, expected {list(value.shape)}"
            return Judgement(
                recording, "wrong", Measurement(math.inf, 1, f"{what} {shapes}"), expected=value
            )
        if self.is_exact and actual.dtype != value.dtype:
            types = f"of type {actual.dtype}, expected {value.dtype}"
            return Judgement.of_fault(recording, f"gives output {index} {types}")
        allowed = expected.allowed
        if not actual.is_floating_point():
            wrong = (actual != value) & (allowed < 1)
            worst = measure.compare_exactly(what, actual.where(wrong, value), value, kept)
        elif usual := self._if_within(what, index, actual, Expected(value, allowed)):
            return Judgement(recording, "right", usual)
        else:
            require_memory(actual.numel())
            value, allowed = self._with_nonfinite(index, actual, Expected(value.double(), allowed))
            actual = actual.double()
            share = measure.shares(actual, value, allowed)
            share.masked_fill_(allowed.isinf() | (actual.isnan() & value.isnan()), 0)
            worst, wrong = measure.worst(what, share, actual, value, allowed, kept), share > 1
        if worst.within:
            return Judgement(recording, "right", worst)
        return Judgement(recording, "wrong", worst, wrong=wrong, expected=value, allowed=allowed)

    def _if_within(
        self, what: str, index: int, actual: Tensor, expected: Expected
    ) -> Measurement | None:
        """The usual case, in few passes: each element is within its limit, or the same NaN or ∞."""
        if self.is_exact or not actual.numel():
            return None
        found, right, allowed = (each.double().numpy() for each in (actual, *expected))
        with np.errstate(all="ignore"):
            shares = np.abs(found - right) / np.maximum(allowed, _LEAST)
        flat, is_lost = int(shares.argmax()), False  # which finds a NaN first
        if math.isnan(shares.item(flat)):
            are_alike = (np.isinf(found) & (found == right)) | (np.isnan(found) & np.isnan(right))
            flat = int((shares := np.where(are_alike, 0, shares)).argmax())
            is_lost = bool((are_alike & ~(np.isinf(allowed) & bool(index))).any())
        if not (share := shares.item(flat)) <= 1:
            return None
        if is_lost and self.lost_value is None:
            self.lost_value = math.nan
        values = found, right, allowed
        return measure.at_element(what, flat, share, values, self.block.kept.get(index))

    def _with_nonfinite(self, index: int, actual: Tensor, expected: Expected) -> Expected:
        arithmetic, dtype, actual, value = (
            self.arithmetic,
            actual.dtype,
            actual.double(),
            expected.value,
        )
        # The last step may be a move, of a constant that has yet to be rounded.
        rounding = (value.to(dtype).double() - value).abs_()
        is_finite = math.isfinite(actual.sum()) and math.isfinite(rounding.sum())
        allowed = rounding.nan_to_num_(0, 0).maximum(expected.allowed)
        if is_finite and not arithmetic.has_overflowed:
            return Expected(value, allowed)
        is_padding = allowed.isinf() & bool(index)
        self._note_loss(value[~actual.isfinite() & ~is_padding].abs())
        if self.is_exact:
            return Expected(value, allowed)
        value, allowed = nonfinite.beyond_the_type(
            actual, Expected(value, allowed), dtype, arithmetic
        )
        is_open = nonfinite.may_differ(self.block.call, actual, value, arithmetic)
        if arithmetic.has_overflowed:
            # An infinity may turn into a number again, as in 1/√∞. float16 gets no such excuse.
            is_excused = value.isfinite() & (~actual.isfinite() | (dtype != torch.float16))
            if self.block.call.has(Trait.LINEAR):  # a partial sum may pass the type's other end
                is_excused |= expected.value.isfinite() & actual.isinf()
            is_open |= is_excused & self._reached_by_overflow(index)
        return Expected(value, allowed.where(~is_open, math.inf))

    def _reached_by_overflow(self, index: int) -> Tensor:
        """The elements that follow from a step too large for the op's type."""
        tracing = replace(self.arithmetic, traces_overflow=True)
        traced = expectation.of(self.block.call, self.block.outputs, tracing, exact=False)[index]
        assert traced
        return as_real(traced.value).isnan() | traced.allowed.isinf()

    def _note_a_cast(self, actual: Tensor) -> None:
        if self.block.call.name in ("_to_copy", "copy") and actual.is_floating_point():
            source = schema.either(self.block.call.named, "src", "self")
            if source.is_floating_point() and not math.isfinite((wide := actual.float()).sum()):
                self._note_loss(source.double().expand(actual.shape)[~wide.isfinite()].abs())

    def _note_loss(self, lost: Tensor) -> None:
        if len(lost) and self.lost_value is None:
            finite = lost[lost.isfinite()]
            self.lost_value = float(finite.max()) if len(finite) else math.nan


def _sharpened(
    found: Judgement, block: Block, arithmetic: Arithmetic, outputs: list[Output]
) -> Judgement:
    """The judgement of outputs that are within their worst-case bounds."""
    spread = Spread(block, arithmetic, outputs)
    if (excess := spread.excess()) and not excess.measurement.within:
        value, allowed = next(y.expected for y in outputs if y.number == excess.number)
        found = Judgement.of(found.recording, excess.measurement)
        found.output, found.wrong = block.positions[excess.number], excess.wrong
        found.expected, found.allowed, found.statistic = as_real(value), allowed, excess.statistic
        return found
    # Beside its first output, an op has statistics that say little of it, unless it has lists.
    main = outputs if isinstance(block.call.args[0], list | tuple) else outputs[:1]
    if not any(
        _says_much(y.expected, y.actual.dtype) or spread.refuses_zeros(y.number) for y in main
    ):
        found.status, found.reason = "unjudged", VACUOUS
    return found


def compare(
    recording: Recording, block: Block, arithmetic: Arithmetic, *, exact: bool, sharp: bool = True
) -> Judgement:
    """Of the worst output: right or wrong by this limit, or unjudged if the limit says nothing.

    Unless `sharp`, the limit is the worst-case bound alone.
    """
    comparison = _Comparison(recording, block, arithmetic, exact)
    expectations = expectation.of(block.call, block.outputs, arithmetic, exact=exact)
    worst, call_name = None, str(recording.call)
    outputs: list[Output] = []
    # A mask says what is wanted, and a norm's statistics serve only its backward op.
    is_a_norm = block.call.has(Trait.MULTIPLIES_OUT) and "backward" not in block.call.name
    may_omit = is_a_norm or block.call.output_mask
    for index, (output, expected) in enumerate(zip(block.outputs, expectations, strict=False)):
        position = block.positions[index]
        if expected and recording.outputs[position] is None and not may_omit:
            return Judgement.of_fault(recording, f"gives no output {position}")
        if output is None or expected is None:
            continue
        what = f"{call_name}: output{f' {position}' if len(recording.outputs) > 1 else ''}"
        outputs.append(Output(what, index, as_real(output), expected))
        found = comparison.of_output(*outputs[-1])
        found.output = position
        if worst is None or found.measurement.share > worst.measurement.share:
            worst = found
    if worst is None:
        raise NoLimit("its formula gives none of its outputs")
    if worst.status == "right" and not exact and sharp:
        worst = _sharpened(worst, block, arithmetic, outputs)
    worst.longest_sum, worst.lost_value = arithmetic.longest_sum, comparison.lost_value
    return worst
