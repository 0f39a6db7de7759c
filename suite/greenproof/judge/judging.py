"""Judges one recording: right, imprecise or wrong, or unjudged with a reason."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.capture.dispatch import without_modes
from greenproof.capture.function import Function
from greenproof.capture.recording import Recording
from greenproof.judge import blocks, distributions, expectation
from greenproof.judge.blocks import Block
from greenproof.judge.comparison import compare
from greenproof.judge.judgement import VACUOUS, Judgement
from greenproof.judge.policy import DEFAULT, Policy
from greenproof.limits import axes, registry
from greenproof.limits.arithmetic import Arithmetic, Conventions, Shortcut
from greenproof.limits.registry import BrokenFormula, ImpossibleDraw, NoLimit, Trait, UnknownOp
from greenproof.limits.schema import Outputs, tensors_in
from greenproof.numerics.measure import Measurement


def _missing_output(call: Call, outputs: Outputs) -> str | None:
    """Autograd takes a missing gradient for zero. A parameter that is None has none."""
    absent = {i for i, name in ((1, "weight"), (2, "bias")) if call.named.get(name, True) is None}
    for index, is_wanted in enumerate(call.output_mask or [call.op.namespace == "aten"]):
        if is_wanted and outputs[index] is None and index not in absent:
            return f"gives no output {index}"
    return None


def _wrong_type(block: Block) -> str | None:
    """The op itself says which is right. On any backend, a statistic may be float32."""
    call, operands = block.call, {each.dtype for each in block.call.tensors}
    is_function = isinstance(call.op, Function)
    if not is_function and (call.written or call.op.namespace != "aten"):
        return None

    def is_in_doubt(index: int, output: Tensor) -> bool:
        if index:
            return output.is_floating_point() and output.dtype not in {*operands, torch.float32}
        return (
            operands != {output.dtype}
            or not output.is_floating_point()
            or bool(call.named.get("dtype"))
        )

    doubtful = [
        (i, y.dtype)
        for i, y in enumerate(block.outputs)
        if y is not None and (is_function or is_in_doubt(i, y))
    ]
    with suppress(Exception):  # an op that the host lacks
        right = expectation.on_the_host(call) if doubtful else []
        for index, dtype in doubtful:
            if (expected := right[index]) is not None and expected.dtype != dtype:
                return f"gives output {index} of type {dtype}, expected {expected.dtype}"
    return None


def _of_allocation(recording: Recording) -> Judgement:
    call, output = recording.call, tensors_in(recording.outputs)[0]
    right = tensors_in(expectation.on_the_host(call))[0]
    if (output.shape, output.dtype) != (right.shape, right.dtype):
        return Judgement.of_fault(recording, f"{call} gives {output.dtype}{list(output.shape)}")
    return Judgement(recording, "right", Measurement(0, 1, f"{call} has the right form"))


def _of_draws(recording: Recording) -> Judgement | None:
    """None if the op's formula has the say, as for dropout that drops nothing."""
    call, outputs = recording.call, tensors_in(recording.outputs)
    has_formula, draws = registry.has_formula(call.op), outputs[-1]
    if not (family := registry.definition(call.op).distribution):
        if has_formula:
            return None
        raise UnknownOp("its distribution is not known")
    if not has_formula and (fault := distributions.wrong_form(call, draws)):
        return Judgement.of_fault(recording, f"{call} {fault}")
    if draws.is_complex():
        raise NoLimit("complex arithmetic has no limit")
    measured = Measurement(0, 1, f"{call}: empty")
    try:
        if draws.numel() and (drawn := family(call.op, call.named, recording.outputs)):
            measured = distributions.measure(call, drawn, draws.dtype)
    except ImpossibleDraw as what:
        return Judgement.of_fault(recording, f"{call} drew {what}")
    if not measured.within:
        return Judgement(recording, "wrong", measured)
    return None if has_formula else Judgement(recording, "right", measured)


def _of_block(recording: Recording, label: str, block: Block, policy: Policy) -> Judgement:
    call, conventions = block.call, recording.conventions
    exact, dtype = (
        expectation.is_exact(call, block.outputs),
        expectation.working_type(call, block.outputs),
    )
    if conventions.operand_roundoff and dtype != torch.float32 and call.main_type != "float16":
        conventions = Conventions(0.0, conventions.log_sum_exp_in_base_2)

    def under(shortcuts: Shortcut) -> Judgement:
        arithmetic = Arithmetic(
            dtype, shortcuts, conventions, block.outputs, not policy.is_standalone
        )
        return compare(recording, label, block, arithmetic, exact=exact)

    found = precise = under(policy.precise)
    if precise.status == "wrong" and policy.legal != policy.precise:
        legal = under(policy.legal)
        found = precise if legal.status != "wrong" and policy.between == "imprecise" else legal
        found.status = "wrong" if legal.status == "wrong" else policy.between
        found.reason, found.longest_sum, found.lost_value = (
            "",
            precise.longest_sum,
            precise.lost_value,
        )
    if found.status != "wrong" and not exact and (fault := _wrong_type(block)):
        return Judgement.of_fault(recording, f"{label} {fault}")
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


def _of_group(
    recording: Recording, label: str, group: Iterator[Block], policy: Policy
) -> Judgement | None:
    """The blocks cover the same outputs, or are a sample of them."""
    worst, informative, masks = None, 0, dict[object, Tensor]()
    for block in group:
        found = _of_block(recording, label, block, policy)
        informative += -1 if found.reason == VACUOUS else 1
        found.is_sampled = bool(policy.sample and block.kept)
        if found.wrong is not None and (
            kept := block.kept.get(block.positions.index(found.output))
        ):
            found.wrong = None if found.is_sampled else _mark(masks, found, kept)
        if not policy.is_standalone:
            found.expected = found.allowed = None
        worst = _worse(worst, found)
    if worst and worst.status == "right" and informative < 0:
        worst.status, worst.reason = "unjudged", VACUOUS
    return worst


def _of_call(recording: Recording, policy: Policy) -> Judgement:
    call, outputs = recording.call, recording.outputs
    if not tensors_in(outputs):
        raise NoLimit("it returns no tensor")
    if call.has(Trait.ALLOCATES):
        return _of_allocation(recording)
    if fault := _missing_output(call, outputs):
        return Judgement.of_fault(recording, f"{call} {fault}")
    if call.is_random and (drawn := _of_draws(recording)):
        return drawn
    if len(set(map(id, written := call.written))) < len(written):
        raise NoLimit("it writes to one tensor twice")
    if policy.sample and expectation.is_exact(call, outputs):  # which costs little
        policy = Policy(policy.precise, policy.legal, policy.between)
    size = math.inf if policy.is_standalone else policy.sample or axes.BLOCK
    label, worst = str(call), None
    try:
        for group in blocks.of(call, outputs, size, policy.seed if policy.sample else None):
            if found := _of_group(recording, label, group, policy):
                worst = _worse(worst, found)
    except blocks.MissingOutputs:
        return Judgement.of_fault(recording, f"{call} gives {len(outputs)} outputs")
    if worst is None:
        raise NoLimit("its formula gives none of its outputs")
    return worst


def judge(recording: Recording, policy: Policy = DEFAULT) -> Judgement:
    """Never raises, since no call may crash the program that made it."""
    default_dtype = torch.get_default_dtype()
    try:
        if recording.default_dtype != default_dtype:
            torch.set_default_dtype(recording.default_dtype)
        # Without autograd in the way, a composite op reaches its own rule before it is decomposed.
        with without_modes(), torch.inference_mode(), torch._C._DisableAutocast():
            found = _of_call(recording, policy)
    except UnknownOp as why:
        return Judgement(recording, "unjudged", reason=str(why))
    except NoLimit as why:
        found = Judgement(
            recording, "unjudged", reason=str(why), is_error=isinstance(why, BrokenFormula)
        )
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        reason = f"its limit could not be derived ({type(error).__name__}: {message})"
        found = Judgement(recording, "unjudged", reason=reason)
    finally:
        if recording.default_dtype != default_dtype:
            torch.set_default_dtype(default_dtype)
    if recording.side_effect and not found.is_unbounded:
        return Judgement.of_fault(recording, f"{recording.call} {recording.side_effect}")
    return found
