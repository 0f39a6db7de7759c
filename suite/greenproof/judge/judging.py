"""Judges one recording: right, imprecise or wrong, or unjudged with a reason."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import torch
from torch import Tensor

from greenproof.capture.dispatch import without_autograd, without_modes
from greenproof.capture.function import Function, of_one_step
from greenproof.capture.recording import Recording
from greenproof.judge import blocks, draws, expectation, flushing, forms, functions
from greenproof.judge.blocks import Block
from greenproof.judge.comparison import compare
from greenproof.judge.judgement import UNSETTLED, VACUOUS, Judgement, WrongCount
from greenproof.judge.policy import COMBINABLE, DEFAULT, HYPOTHESES, Policy
from greenproof.limits import axes
from greenproof.limits.arithmetic import Arithmetic, Shortcut
from greenproof.limits.budgets import GROSS, NEGLIGIBLE_IN_FLOAT32, unit_roundoff
from greenproof.limits.registry import (
    BrokenFormula,
    NoLimit,
    Trait,
    UnknownOp,
    has_formula,
)
from greenproof.limits.schema import as_real, tensors_in
from greenproof.numerics.measure import Measurement
from greenproof.support import signals

_SHORT_SUM = 2**10  # terms, whose bound in float32 is about 0.1% of a random sum


class _Trial:
    """Compares one block with the limits of a policy."""

    def __init__(self, recording: Recording, block: Block, policy: Policy) -> None:
        self.recording, self.block, self.policy = recording, block, policy
        call, outputs, conventions = block.call, block.outputs, recording.conventions
        self.is_exact = expectation.is_exact(call, outputs)
        dtype = expectation.working_type(call, outputs)
        if conventions.operand_roundoff and dtype != torch.float32 and call.main_type != "float16":
            conventions = replace(conventions, operand_roundoff=0.0)
        may_use_outputs = not policy.is_standalone
        self.precise = Arithmetic(dtype, policy.precise, conventions, outputs, may_use_outputs)
        self.precise.products = {} if call.has(Trait.LINEAR) else None

    def under(self, further: Shortcut, *, sharp: bool = True) -> Judgement:
        arithmetic = self.precise.admitting(further)
        return compare(self.recording, self.block, arithmetic, exact=self.is_exact, sharp=sharp)

    def _shrinks(self, miss: Judgement) -> bool:
        """As a truncated result does."""
        actual = self.block.outputs[self.block.positions.index(miss.output)]
        if actual is None or miss.expected is None or miss.wrong is None:
            return False
        found, expected = (each.double().abs() for each in (as_real(actual), miss.expected))
        return not (found > expected)[miss.wrong].any()

    def explained(self, miss: Judgement) -> Judgement:
        """For a result beyond the precise limit: the shortcut that explains it, or else wrong."""
        further = self.policy.legal & ~self.policy.precise
        if flushing.is_ruled_out(self.block, miss, self.precise):
            further &= ~Shortcut.FLUSHED_OPERANDS
        if (outer := self.under(further, sharp=False)).status == "wrong":
            return outer
        special, misses = further & reduce(or_, COMBINABLE), [miss] if miss.statistic else []
        hypotheses = [h for h in HYPOTHESES if h in further and h in self.precise.relevant]
        if self._shrinks(miss):
            hypotheses.sort(key=lambda each: each is not Shortcut.TRUNCATION)
        may_need_none = not misses or self.precise.conventions.operand_roundoff
        for shortcut in [Shortcut.NONE, *hypotheses] if may_need_none else hypotheses:
            if (found := self.under(special | shortcut)).status == "wrong":
                misses.append(found)
            elif self.policy.between == "right":
                return replace(found, status="right", reason="")
            else:
                return self._imprecise(miss, shortcut, says_much=found.status == "right")
        return min(misses, key=lambda each: each.measurement.share)

    def _has_finite_operands(self) -> bool:
        return all(as_real(x).double().isfinite().all() for x in self.block.call.values_read)

    def _is_gross(self, miss: Judgement, shortcut: Shortcut) -> bool:
        if (miss.measurement.relative or 1) < GROSS:
            return False
        if shortcut is Shortcut.FAST_FUNCTIONS and miss.expected is not None:
            # Beside a zero, its error is absolute, and excuses no result of an ordinary size.
            return bool(miss.expected.abs().max() > NEGLIGIBLE_IN_FLOAT32)
        can_stagnate = miss.longest_sum * unit_roundoff(self.precise.dtype) >= 1
        if shortcut is Shortcut.NARROW_SUMS and not can_stagnate:
            # Where terms cancel, two roundings of their size are a large part of the result.
            split_sum = Shortcut.ROUNDED_INTERMEDIATES | Shortcut.OVERFLOW
            return self.under(split_sum, sharp=False).status == "wrong"
        return True

    def _imprecise(self, miss: Judgement, shortcut: Shortcut, *, says_much: bool) -> Judgement:
        may_cut = bool(self.precise.conventions.operand_roundoff)
        possible = (each for each in COMBINABLE if may_cut or each is not Shortcut.CUT_OPERANDS)
        alone = (COMBINABLE[each] for each in possible if self.under(each).status != "wrong")
        miss.status = "imprecise"
        miss.shortcut = HYPOTHESES.get(shortcut) or next(alone, "special values")
        is_open = (shortcut or may_cut) and not says_much
        # A NaN that spreads has no size.
        if is_open and self._is_gross(miss, shortcut) and self._has_finite_operands():
            miss.status = "unjudged"  # until a replay settles it
            miss.reason = UNSETTLED
        return miss.described(f"{miss.measurement.detail}; {miss.shortcut} would explain that")


def _of_block(recording: Recording, block: Block, policy: Policy) -> Judgement:
    trial = _Trial(recording, block, policy)
    found = precise = trial.under(Shortcut.NONE)
    if precise.status == "wrong" and policy.legal != policy.precise:
        found = trial.explained(precise)
        found.lost_value = precise.lost_value
    is_open = found.status != "wrong" and not trial.is_exact
    if is_open and (fault := forms.wrong_type(block.call, block.outputs)):
        return Judgement.of_fault(recording, fault)
    return found


def _worse(first: Judgement | None, second: Judgement) -> Judgement:
    """With what either has met."""
    if first is None:
        return second
    worse = second if second.rank > first.rank else first
    worse.is_sampled = first.is_sampled or second.is_sampled
    worse.longest_sum = max(first.longest_sum, second.longest_sum)
    worse.lost_value = second.lost_value if first.lost_value is None else first.lost_value
    return worse


def _mark(masks: dict[object, Tensor], found: Judgement, kept: dict[int, Tensor]) -> Tensor:
    """Adds a block's wrong elements to those of the whole output that have the same status."""
    whole, key = found.recording.outputs[found.output], (found.status, found.output)
    assert whole is not None
    assert found.wrong is not None
    if key not in masks:
        masks[key] = torch.zeros(whole.shape, dtype=torch.bool)
    place = masks[key]
    for dim, indices in kept.items():
        place = place.narrow(dim, int(indices[0]), len(indices))
    place |= found.wrong.any(-1) if whole.is_complex() else found.wrong
    return masks[key]


def _of_group(recording: Recording, group: Iterator[Block], policy: Policy) -> Judgement | None:
    """The blocks cover the same outputs, or are a sample of them."""
    worst, informative, masks = None, 0, dict[object, Tensor]()
    for block in group:
        found = _of_block(recording, block, policy)
        informative += -1 if found.reason == VACUOUS else 1
        found.is_sampled = bool(policy.sample and block.kept)
        kept = found.wrong is not None and block.kept.get(block.positions.index(found.output))
        if kept:
            found.wrong = None if found.is_sampled else _mark(masks, found, kept)
        if not policy.is_standalone:
            found.expected = found.allowed = found.statistic = None
        worst = _worse(worst, found)
    if worst and worst.status == "right" and informative < 0:
        worst.status, worst.reason = "unjudged", VACUOUS
    return worst


def _of_call(recording: Recording, policy: Policy) -> Judgement:
    call, outputs = recording.call, recording.outputs
    if isinstance(call.op, Function):
        return functions.judge(recording, policy)
    if not tensors_in(outputs):
        raise NoLimit("it returns no tensor")
    has_no_formula = (call.is_random and not has_formula(call.op)) or call.has(Trait.ALLOCATES)
    find_fault = forms.unlike_its_meta_kernel if has_no_formula else forms.missing_output
    if fault := find_fault(call, outputs):
        return Judgement.of_fault(recording, fault)
    if call.has(Trait.ALLOCATES):
        return Judgement.of(recording, Measurement(0, 1, f"{call} has the right form"))
    if call.is_random and (not (drawn := draws.measure(recording)).within or has_no_formula):
        return Judgement.of(recording, drawn)
    if len(set(map(id, written := call.written))) < len(written):
        raise NoLimit("it writes to one tensor twice")
    if policy.sample and expectation.is_exact(call, outputs):  # which costs little
        policy = policy.sampling(None)
    size = math.inf if policy.is_standalone else policy.sample or axes.BLOCK
    worst, gap = None, None
    for group in blocks.of(call, outputs, size, policy.seed if policy.sample else None):
        try:
            if found := _of_group(recording, group, policy):
                worst = _worse(worst, found)
        except NoLimit as why:  # which must not hide a fault in another output
            gap = partial(type(why), *why.args)  # itself, it would hold the program's frames
    if worst and (worst.status == "wrong" or not gap):
        return worst
    raise gap() if gap else NoLimit("its formula gives none of its outputs")


def _judged(recording: Recording, policy: Policy) -> Judgement:
    default_dtype = torch.get_default_dtype()
    recorded_dtype = recording.default_dtype or default_dtype
    try:
        if recorded_dtype != default_dtype:
            torch.set_default_dtype(recorded_dtype)
        # Without autograd in the way, a composite op reaches its own rule before it is decomposed.
        with without_modes(), without_autograd(), torch._C._DisableAutocast():
            found = _of_call(recording, policy)
    except WrongCount:
        return Judgement.of_fault(recording, f"gives {len(recording.outputs)} outputs")
    except UnknownOp as why:
        return Judgement(recording, "unjudged", reason=str(why))
    except NoLimit as why:
        found = Judgement(recording, "unjudged", reason=str(why))
        found.is_error = isinstance(why, BrokenFormula)
    except Exception as error:
        signals.pass_on(error)
        message = str(error).strip().partition("\n")[0]
        reason = f"its limit could not be derived ({type(error).__name__}: {message})"
        found = Judgement(recording, "unjudged", reason=reason)
    finally:
        if recorded_dtype != default_dtype:
            torch.set_default_dtype(default_dtype)
    if recording.side_effect and not found.is_unbounded:
        return Judgement.of_fault(recording, recording.side_effect)
    return found


def _sharpened(found: Judgement, policy: Policy) -> Judgement:
    """The bound of a long sum can hide a factor, and a user's op is not safe to replay.

    So it is also judged as a whole function, by samples of its rounding.
    """
    recording = found.recording
    if found.status == "wrong" or not (found.shortcut or found.longest_sum > _SHORT_SUM):
        return found
    whole = _judged(replace(recording, call=of_one_step(recording.call, recording.outputs)), policy)
    if whole.status == "unjudged" and not whole.is_unsettled:
        return replace(found, status="unjudged", reason=whole.reason)
    if whole.status == "right" or whole.measurement.share <= functions.OTHER_PLACES:
        return found
    return replace(whole, recording=recording, lost_value=found.lost_value)


def judge(recording: Recording, policy: Policy = DEFAULT) -> Judgement:
    """Raises nothing of its own, since no call may crash the program that made it."""
    found = _judged(recording, policy)
    if recording.call.has(Trait.USERS_OWN):
        found = _sharpened(found, policy)
    found.policy = policy
    return found
