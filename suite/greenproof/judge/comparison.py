"""Compares the outputs of a block with one limit."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import expectation
from greenproof.judge.blocks import Block
from greenproof.judge.expectation import Expected, as_real
from greenproof.judge.judgement import VACUOUS, Judgement
from greenproof.judge.spread import Spread
from greenproof.judge.statistics import Output
from greenproof.limits import registry, schema
from greenproof.limits.arithmetic import Arithmetic, Shortcut, finfo
from greenproof.limits.ball import require_memory
from greenproof.limits.registry import NoLimit, Trait
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement

_ENOUGH = 2**15  # elements, to tell whether a limit says much
_LEAST = 2.0**-1000  # in place of a limit of 0, which a share divides by


def _beyond_the_type(
    actual: Tensor, expected: Expected, dtype: torch.dtype, arithmetic: Arithmetic
) -> Expected:
    """A result past the type's largest number is an infinity, and one near it may be."""
    (value, allowed), kind = expected, finfo(dtype)
    overflows = value.abs() - allowed > kind.max * (1 + kind.eps)
    is_open = (value.abs() + allowed >= kind.max) & (actual == value.sign() * math.inf)
    if arithmetic.admits(Shortcut.OVERFLOW):
        is_open |= overflows & (actual == value.sign() * kind.max)
    is_open &= value.isfinite() | (dtype.itemsize == 1)  # a float8 may have no infinity
    allowed = allowed.where(~is_open, math.inf)
    return Expected(value.where(~overflows, value * math.inf), allowed)


def _is_one_step(call: Call) -> bool:
    has_a_rule = registry.definition(call.op).rule is not None
    return schema.has_tag(call.op, "pointwise") and has_a_rule and not call.has(Trait.REORDERS)


def _must_stay_infinite(call: Call, value: Tensor, arithmetic: Arithmetic) -> Tensor | bool:
    """Where no order of evaluation makes NaN of it: in a single step, and under a mask."""
    if arithmetic.has_overflowed or any(x.is_complex() for x in call.tensors):
        return False
    if call.has(Trait.CARRIES_MASKS):
        return (value == -math.inf) & all(x.isfinite().all() for x in call.values_read[1:])
    if not _is_one_step(call) or call.named.get("rounding_mode") == "floor":  # ∞ // 2 is NaN
        return False
    is_basic = call.has(Trait.CARRIES_NAN)  # a sum, product or quotient, which has no fast form
    stays = value.isinf() & (is_basic or not arithmetic.admits(Shortcut.FAST_FUNCTIONS))
    tiny, numbers = finfo(arithmetic.dtype).tiny, (x for x in call.args if isinstance(x, float))
    for operand in *call.values_read, *numbers:  # it or its reciprocal may be flushed: 0 × ∞
        size = torch.as_tensor(operand, dtype=torch.float64).abs()
        stays &= (size == 0) | size.isinf() | ((size >= tiny) & (size <= 1 / tiny))
    return stays


def _where_nan_may_differ(
    call: Call, actual: Tensor, value: Tensor, arithmetic: Arithmetic
) -> Tensor:
    """Reordered arithmetic may swap an infinity and NaN, and shortcuts may make or lose one."""
    is_lost, admits = ~actual.isfinite(), arithmetic.admits
    is_open = is_lost & ~value.isfinite() & (actual.isnan() | value.isnan())
    if (is_open & ~value.isnan()).any():
        is_open &= ~torch.as_tensor(_must_stay_infinite(call, value, arithmetic))
    carries_nan = call.has(Trait.CARRIES_NAN) and call.named.get("alpha") != 0  # or BLAS skips it
    if admits(Shortcut.LOST_NAN) and not carries_nan:
        is_open |= value.isnan()
    exponent = call.named.get("exponent")
    if admits(Shortcut.FAST_FUNCTIONS) and isinstance(exponent, float) and abs(exponent) == 0.5:
        is_open |= (call.args[0] == 0) | (call.args[0] == -math.inf)  # where a root differs from it
    if admits(Shortcut.TRANSFORMS) and call.has(Trait.CONVOLUTION) and call.has(Trait.LINEAR):
        is_open |= is_lost & (not all(t.isfinite().all() for t in call.tensors))
    if (
        admits(Shortcut.OVERFLOW)
        and schema.has_tag(call.op, "pointwise")
        and not _is_one_step(call)
    ):
        is_open |= is_lost & value.isfinite() & (4 * value.abs() > finfo(arithmetic.dtype).max)
    return is_open


def _says_much(expected: Expected, dtype: torch.dtype) -> bool:
    """Whether the limit would refuse zeros for at least half of the elements that are not zero."""
    value = as_real(expected.value)
    if value.dtype == torch.float64 and value.numel() <= _ENOUGH:  # which mostly settles it
        refused = np.count_nonzero(expected.allowed.numpy() < np.abs(value.numpy()))
        if 2 * refused > value.numel() and math.isfinite(value.sum()):
            return True
    step = 1 + value.numel() // _ENOUGH * 2  # odd, so as not to follow a column
    size = value.flatten()[::step].abs()
    allowed = expected.allowed.expand_as(value).flatten()[::step]
    counted = ((size.to(dtype).to(size.dtype) > 0) & size.isfinite()) | allowed.isinf()
    return 2 * int((counted & (allowed < size)).sum()) >= int(counted.sum())


def _if_within(
    what: str, actual: Tensor, expected: Expected, kept: dict[int, Tensor] | None
) -> Measurement | None:
    """The usual case, in few passes: every element is finite and within its limit."""
    values = actual.double().numpy(), expected.value.double().numpy(), expected.allowed.numpy()
    with np.errstate(all="ignore"):
        shares = np.abs(values[0] - values[1]) / np.maximum(values[2], _LEAST)
    flat = int(shares.argmax())  # which finds a NaN first
    share = shares.item(flat)
    return measure.at_element(what, flat, share, values, kept) if share <= 1 else None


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
        elif (
            not self.is_exact
            and actual.numel()
            and (usual := _if_within(what, actual, Expected(value, allowed), kept))
        ):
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
        value, allowed = _beyond_the_type(actual, Expected(value, allowed), dtype, arithmetic)
        is_open = _where_nan_may_differ(self.block.call, actual, value, arithmetic)
        if arithmetic.has_overflowed:
            # An infinity may turn into a number again, as in 1/√∞. float16 gets no such excuse.
            is_excused = value.isfinite() & (~actual.isfinite() | (dtype != torch.float16))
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
    worst, outputs = None, list[Output]()
    # A mask says what is wanted, and a norm's statistics serve only its backward op.
    is_a_norm = block.call.has(Trait.MULTIPLIES_OUT) and "backward" not in block.call.name
    may_omit = is_a_norm or block.call.output_mask
    for index, (output, expected) in enumerate(zip(block.outputs, expectations, strict=False)):
        position = block.positions[index]
        if expected and recording.outputs[position] is None and not may_omit:
            return Judgement.of_fault(recording, f"gives no output {position}")
        if output is None or expected is None:
            continue
        what = f"{recording.call}: output{f' {position}' if len(recording.outputs) > 1 else ''}"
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
