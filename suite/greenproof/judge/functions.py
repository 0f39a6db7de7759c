"""Judges a whole function by samples of its rounding, since bounds compound until they say nothing.

It is evaluated once in float64. If the errors need explaining, it is evaluated again with each
step's rounding drawn at random, as the step's formula states it. docs/tolerances.md has the method.
"""

import copy
import math
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.call import HOST
from greenproof.capture.recording import Recording
from greenproof.judge import expectation, integers, nonfinite
from greenproof.judge.expectation import Expected
from greenproof.judge.integers import Range, Ties
from greenproof.judge.judgement import (
    NO_SAMPLES,
    OVERFLOWS,
    UNSETTLED,
    VACUOUS,
    ZEROS,
    Judgement,
    Lookalike,
)
from greenproof.judge.policy import COMBINABLE, HYPOTHESES, Policy
from greenproof.judge.spread import FEW_SAMPLES, worst_excess
from greenproof.judge.statistics import Errors, Output
from greenproof.limits import budgets
from greenproof.limits.arithmetic import Arithmetic, Shortcut
from greenproof.limits.ball import require_memory
from greenproof.limits.budgets import MAGNIFICATION, MANY_SAMPLES, SAMPLES
from greenproof.limits.registry import NoLimit, Trait
from greenproof.limits.schema import tensors_in
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement

_NO_BOUND = torch.tensor(math.inf, dtype=torch.float64, device="cpu")
OTHER_PLACES = 2  # times the limit, for code that may round in other places than its reference
_WIDESPREAD = 1 / 8  # of an output's elements: no jump that a few samples missed moves so many
_DOUBTFUL = 0.8  # of the limit that more samples are expected to give
_NOTABLE_GAIN = 0.02  # the least fault that should show in bfloat16
_SHORTCUTS = {each: COMBINABLE[each] for each in (Shortcut.CUT_OPERANDS, Shortcut.FLUSHED_OPERANDS)}
_SHORTCUTS |= HYPOTHESES
_TRUNCATING = Shortcut.TRUNCATION | Shortcut.CUT_OPERANDS | Shortcut.SHORT_ACCUMULATOR


def _value_and_error(output: Output) -> tuple[Tensor, Tensor]:
    value = output.expected.value.double().nan_to_num(0, 0, 0).flatten()
    return value, output.actual.double().nan_to_num(0, 0, 0).flatten() - value


def _candidates(output: Output) -> Shortcut:
    """No shortcut is grossly off, and only those that truncate give a common factor."""
    value, error = _value_and_error(output)
    if (error.abs() > budgets.GROSS * value.abs().maximum(value.square().mean().sqrt())).any():
        return Shortcut.NONE
    if len(value) >= measure.ENOUGH_FOR_A_GAIN and (gain := measure.common_gain(value, error)):
        return _TRUNCATING if gain < 0 else Shortcut.TRUNCATION  # of a divisor, say
    return ~Shortcut.NONE


def _may_be_a_factor(output: Output) -> bool:
    """Among few elements, a shortcut's errors can look like one."""
    value, error = _value_and_error(output)
    return (
        len(value) < measure.ENOUGH_FOR_A_GAIN
        and abs(measure.common_gain(value, error)) > _NOTABLE_GAIN
    )


def _is_notably_off(output: Output) -> bool:
    value, error = _value_and_error(output)
    return bool(error.norm() > _NOTABLE_GAIN * value.norm())


def _is_near(x: Tensor, value: Tensor) -> bool:
    distance, size = (y.where(value.isfinite(), 0).norm() for y in (x.double() - value, value))
    return bool(distance <= size / 2)


def _is_clearly_wrong(errors: Errors) -> bool:
    excess = errors.excess(FEW_SAMPLES)
    return not excess.measurement.within and bool(excess.wrong.double().mean() > _WIDESPREAD)


class _Trial:
    def __init__(self, recording: Recording) -> None:
        self.recording, call = recording, recording.call
        dtype = torch.float64 if call.main_type == "float64" else torch.float32  # to flush inputs
        self.exact = Arithmetic(dtype, conventions=recording.conventions, magnification=0)
        require_memory(
            max(map(Tensor.numel, call.tensors + tensors_in(recording.outputs)), default=0)
        )
        self.exact.noise = np.random.default_rng(0)
        self._function, self._choices = integers.with_choices(call.op)
        self._sample = self._evaluate(self.exact)
        values = self._sample[: len(recording.outputs)]
        self.values = {number: y for number, y in enumerate(values) if y is not None}
        if not self.values:
            raise NoLimit("its formula gives none of its outputs")
        self.outputs = [
            Output(
                call.op.describe_output(n),
                n,
                nonfinite.unsaturated(y, value),
                Expected(value, _NO_BOUND),
            )
            for n, value in self.values.items()
            if (y := recording.outputs[n]) is not None
        ]

    def of_one(self, output: Output) -> "_Trial":
        trial = copy.copy(self)
        trial.outputs = [output]
        return trial

    def fault_of_form(self) -> str | None:
        function = self.recording.call.op
        for number, (dtype, shape) in enumerate(function.forms):
            y, what = self.recording.outputs[number], function.describe_output(number)
            if number in self.values and (y is None or (y.dtype, [*y.shape]) != (dtype, shape)):
                found = "nothing" if y is None else f"{y.dtype}{[*y.shape]}"
                return f"gives {found} as its {what}, expected {dtype}{shape}"
        return None

    def _evaluate(self, arithmetic: Arithmetic) -> list[Tensor | None]:
        """The outputs, and then the operands of the choices."""
        call, outputs = self.recording.call, self.recording.outputs
        start, end = len(call.op.results), len(self._function.results)
        outputs = [*outputs[:start], *[None] * (end - start), *outputs[start:]]
        found = expectation.derived(replace(call, op=self._function), outputs, arithmetic)
        values = [each and each.value for each in found]
        return [*values[:start], *values[end:], *values[start:end]]

    def _limit_of_integers(self, output: Output) -> Range | Ties:
        if choice := self._choices.get(output.number):
            return Ties(output, choice, torch.as_tensor(self._sample[choice.position]))
        return Range(output)

    def _wrong(self, output: Output, measurement: Measurement, wrong: Tensor) -> Judgement:
        found = Judgement(self.recording, "wrong", measurement, output=output.number, wrong=wrong)
        found.expected = output.expected.value
        found.allowed = torch.where(wrong, 0, _NO_BOUND)
        return found

    def _noisy(self, shortcuts: Shortcut) -> Arithmetic:
        noise = np.random.default_rng(0)
        return replace(self.exact, shortcuts=shortcuts, noise=noise, magnification=MAGNIFICATION)

    def _reach(self, number: int) -> Tensor:
        """The largest size of each element, if it is as far off as a magnified sample."""
        noisy, value = self._noisy(self.exact.shortcuts), self.values[number]
        samples = torch.stack(
            tensors_in([self._evaluate(noisy)[number] for _ in range(FEW_SAMPLES)])
        )
        return value.abs() + (samples - value).abs().nan_to_num(0, 0, 0).amax(0)

    def lost_value(self) -> Judgement | None:
        for output in (each for each in self.outputs if each.actual.is_floating_point()):
            actual, value = output.actual.double(), output.expected.value.double()
            if math.isfinite(actual.sum() + value.sum()):
                continue
            call, reach = self.recording.call, partial(self._reach, output.number)
            if not (lost := nonfinite.lost_by_a_function(call, output, reach)).any():
                continue
            self._evaluate(probe := replace(self.exact, shortcuts=Shortcut.OVERFLOW))
            if probe.has_overflowed and not nonfinite.is_finite_on_the_host(call, output):
                raise NoLimit(OVERFLOWS)
            share = torch.zeros_like(value).masked_fill(lost, math.inf)
            return self._wrong(output, measure.worst(output.what, share, actual, value, 0), lost)
        return None

    def _errors(self, output: Output, shortcuts: Shortcut) -> Errors:
        negligible = (
            budgets.NEGLIGIBLE_IN_FLOAT32 * Arithmetic(output.actual.dtype).unit / budgets.U
        )
        is_cut = Shortcut.CUT_OPERANDS in shortcuts and self.exact.longest_sum
        cut = self.recording.conventions.operand_roundoff if is_cut else 0
        floats = (x for x in self.recording.call.tensors if x.is_floating_point())
        if cut or any(x.element_size() <= 2 for x in floats):  # matrix units truncate
            negligible += self.exact.longest_sum * budgets.U / 2 + cut
        return Errors(output, output.actual.dtype, negligible=negligible, always_has_gain=True)

    def _lookalikes(self, errors: list[Errors]) -> dict[int, Lookalike]:
        found: dict[int, Lookalike] = {}
        for each in errors:
            number, value = each.output.number, each.output.expected.value
            for position, x in enumerate(self.recording.call.tensors):
                is_alike = x.shape == value.shape and x.is_floating_point()
                if is_alike and _is_near(x, value) and not each.refuse(x, SAMPLES):
                    is_equal = x.double().allclose(value.double(), 0, 0, equal_nan=True)
                    found[number] = Lookalike(position, is_equal)
            if not each.refuse(torch.zeros(()), SAMPLES):
                found[number] = ZEROS
        return found

    def under(self, shortcuts: Shortcut) -> Judgement:
        filled = [each for each in self.outputs if each.actual.numel()]
        floats = [self._errors(y, shortcuts) for y in filled if y.actual.is_floating_point()]
        errors = [each for each in floats if each.are_unexplained()]
        limits = [self._limit_of_integers(y) for y in filled if not y.actual.is_floating_point()]
        missed, noisy = limits, self._noisy(shortcuts)
        for count in range(MANY_SAMPLES):
            if count == FEW_SAMPLES and errors:
                if any(map(_is_clearly_wrong, errors)):
                    break
                errors = [e for e in errors if not e.excess(SAMPLES).measurement.share < 0.5]
            if count == SAMPLES:
                is_open = all(e.excess(SAMPLES).measurement.within for e in errors)
                errors = [e for e in errors if is_open and e.gain_share(MANY_SAMPLES) > _DOUBTFUL]
                if not errors:
                    break
            missed = [each for each in missed if each.refused(each.output.actual).any()]
            if not (errors or missed):
                break
            sample = self._evaluate(noisy)
            for each in errors:
                values = torch.as_tensor(sample[each.output.number])
                each.add(values, MAGNIFICATION, may_jump=noisy.has_ties)
            for limit in missed:
                limit.add(sample)
        for limit in missed:
            output, actual, value = limit.output, limit.output.actual, limit.output.expected.value
            if (wrong := limit.refused(actual)).any():
                first = measure.compare_exactly(output.what, actual.where(wrong, value), value)
                return self._wrong(output, first, wrong)
        blank = (each for each in limits if not each.refused(each.output.actual * False).any())
        lookalikes = {each.output.number: ZEROS for each in blank}
        if not floats:
            exact = Measurement(0, 1, f"{self.recording.call} is exact")
            return replace(Judgement.of(self.recording, exact), lookalikes=lookalikes)
        excess = worst_excess(floats, SAMPLES)
        if not excess.measurement.within:
            [worst] = (each for each in floats if each.output.number == excess.number)
            if 2 * (excess.wrong & worst.unsampled).sum() > excess.wrong.sum():
                return Judgement(self.recording, "unjudged", reason=NO_SAMPLES)
            miss = self._wrong(worst.output, excess.measurement, excess.wrong)
            return replace(miss, allowed=_NO_BOUND, statistic=excess.statistic)
        found = Judgement.of(self.recording, excess.measurement)
        found.lookalikes = lookalikes | self._lookalikes(floats)
        informative = {each.output.number for each in floats if each.output.expected.value.any()}
        decisive = informative - {*self.recording.call.op.saved} or informative
        verdicts = {found.lookalikes.get(number) == ZEROS for number in decisive}
        return replace(found, status="unjudged", reason=VACUOUS) if verdicts == {True} else found


def _explanation(trial: _Trial, granted: Shortcut, further: Shortcut) -> str | None:
    """The name of the one further shortcut that explains a miss."""
    possible = [each for each in _SHORTCUTS if each in further and each in trial.exact.relevant]
    if len(possible) > 2 and trial.under(reduce(or_, possible, granted)).status == "wrong":
        return None
    fitting = (each for each in possible if trial.under(granted | each).status != "wrong")
    return next(map(_SHORTCUTS.get, fitting), None)


def _on_flushed_inputs(trial: _Trial, policy: Policy) -> Judgement | None:
    """If it is right there. Where subnormals are most of the data, their loss is a gross error."""
    call = trial.recording.call
    if Shortcut.FLUSHED_OPERANDS not in policy.legal or not expectation.has_subnormals(call):
        return None
    flushed = _Trial(replace(trial.recording, call=call.map_once(expectation.flushed, HOST)))
    found = flushed.lost_value() or flushed.under(policy.precise)
    return replace(found, recording=trial.recording) if found.status == "right" else None


def _imprecise(miss: Judgement, shortcut: str) -> Judgement:
    detail = f"{miss.measurement.detail}; {shortcut} would explain that"
    return replace(miss, status="imprecise", shortcut=shortcut).described(detail)


def _explained(
    trial: _Trial, miss: Judgement, policy: Policy, flushed: Judgement | None
) -> Judgement:
    """For a result beyond the precise limit. It may be right on `flushed` inputs."""
    if flushed:
        if flushed.lookalikes.get(miss.output) == ZEROS:
            return replace(miss, status="unjudged", reason=UNSETTLED)
        is_intended = Shortcut.FLUSHED_OPERANDS in policy.intended
        return flushed if is_intended else _imprecise(miss, _SHORTCUTS[Shortcut.FLUSHED_OPERANDS])
    [output] = (each for each in trial.outputs if each.number == miss.output)
    further = policy.legal & ~policy.precise & _candidates(output)
    granted = policy.precise | policy.intended & further
    if granted == policy.precise or (found := trial.under(granted)).status == "wrong":
        if not (shortcut := _explanation(trial, granted, further & ~granted)):
            return miss
        found = _imprecise(miss, shortcut)
        if found.may_hide_a_fault and _is_notably_off(output):  # as if terms were missing
            return replace(found, status="unjudged", reason=UNSETTLED)
    return replace(miss, status="unjudged", reason=UNSETTLED) if _may_be_a_factor(output) else found


def judge(recording: Recording, policy: Policy) -> Judgement:
    trial = _Trial(recording)
    if fault := trial.fault_of_form():
        return Judgement.of_fault(recording, fault)
    if lost := trial.lost_value():
        return lost
    found = first = trial.under(policy.precise)
    if first.status == "wrong":
        if recording.call.has(Trait.NOT_UNIQUE):
            raise NoLimit("it differs, as the signs or pivots of its factorisation rightly may")
        flushed = _on_flushed_inputs(trial, policy)
        found = _explained(trial, first, policy, flushed)
        # What explains the worst output must not excuse a factor in another.
        for alone in (trial.of_one(y) for y in trial.outputs if y.number != first.output):
            if found.status != "wrong" and (miss := alone.under(policy.precise)).status == "wrong":
                other = _explained(alone, miss, policy, flushed)
                found = other if other.status == "wrong" or other.is_unsettled else found
    found.left_out = [n for n in range(len(recording.outputs)) if n not in trial.values]
    return found
