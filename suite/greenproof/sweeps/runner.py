"""Runs the cases of one op on a device, forward and backward, and keeps the worst judgement."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from greenfit.devices.refusals import is_crash
from greenproof.capture import side_effects
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import is_composite
from greenproof.capture.recorder import Recorder, RecordingMode
from greenproof.capture.recording import Recording
from greenproof.diagnose import missing, replay
from greenproof.diagnose.missing import Missing, Raised
from greenproof.diagnose.suspect import Suspect
from greenproof.diagnose.witness import Witness
from greenproof.judge import Coverage, Judgement, Policy, judge
from greenproof.limits.registry import has_formula
from greenproof.limits.schema import tensors_in
from greenproof.numerics.measure import same_bits
from greenproof.sweeps.case import Case
from greenproof.sweeps.transport import Transport, is_alive

# Programs count on these to take a 0-d operand from the host. Any other op may decline one.
_TAKE_HOST_SCALARS = "add copy div eq fill ge gt le lt masked_fill mul ne sub where"
_LARGE = 2**20  # elements
_WRONG_DEVICE = re.compile(r"same device|expected .*(device|cpu)|found cpu", re.IGNORECASE)


def _dirty_the_allocator(buffers: Iterable[Tensor], device: torch.device) -> None:
    """Leave NaN in freed blocks of the sizes in play, for a kernel that assumes they are clean."""
    sizes = {buffer.numel() for buffer in buffers} | {1, 1024}
    dirty_blocks = [torch.full((size,), math.nan).to(device) for size in sizes]
    del dirty_blocks


def _are_large_and_equal(results: list[Tensor], earlier: list[Tensor]) -> bool:
    """Compared on the device, since to download each would take longer than the calls."""
    is_large = len(results) == len(earlier) and sum(map(Tensor.numel, results)) > _LARGE
    return is_large and all(map(torch.equal, results, earlier))


@dataclass
class Sweep:
    """The fields after `swept` hold what was found."""

    recorder: Recorder
    policy: Policy
    swept: Collection[str] = ()  # ops with sweeps of their own: a backward pass judges each once

    worst: Suspect | None = None
    witness: Witness = field(default_factory=Witness)
    relative: float | None = None  # the largest error of any wrong call
    wrong_ops: dict[str, float] = field(default_factory=dict)  # with the largest share of a limit
    coverage: Coverage = field(default_factory=Coverage)
    count: int = 0  # of cases
    is_judged: bool = False  # the whole forward pass was, in a usual case
    is_device_alive: bool = True
    _errors: list[Raised] = field(default_factory=list)
    _refused_by_both: Raised | None = None  # by the host too
    _met: set[Any] = field(default_factory=set)
    # Of the case that is running:
    _running: Call = field(init=False)
    _moved: Transport = field(init=False)
    _repeats: int = 1
    _is_in_backward: bool = False

    @property
    def error(self) -> Raised | None:
        if self._errors:
            return missing.worst(self._errors)
        return None if self.worst else self._refused_by_both

    def run(self, cases: Iterable[Case]) -> "Sweep":
        """It goes on after a wrong result or an error, lest one hide the other."""
        for case in cases:
            if self.is_device_alive:
                self.attempt(case)
        return self

    def attempt(self, case: Case) -> bool:
        """Returns whether the case is a valid one."""
        self.count += 1
        self._running, self._is_in_backward = case.call, False
        self._moved = Transport(case.placement, self.recorder.device)
        try:
            for found in self._judgements(case):  # one by one, lest a later refusal hide a fault
                self._keep(found, case)
        except Exception as error:
            return self._note(error, case)
        return True

    def _note(self, error: Exception, case: Case) -> bool:
        may_decline = case.call.on_host and case.call.name not in _TAKE_HOST_SCALARS.split()
        if may_decline and case.may_be_invalid and _WRONG_DEVICE.search(str(error)):
            self.coverage.not_judged.add(
                (self._running.name, "it declines an operand from the host")
            )
            return False
        found = missing.raised(error, self._running, self._moved.culprit(error))
        if case.may_be_invalid and not self._runs_on_the_host(case):
            self._refused_by_both = found if isinstance(found, Missing) else self._refused_by_both
            return False
        self.is_device_alive = is_alive(self.recorder.device)
        # torch's checks of arguments raise these two. A driver's errors have classes of their own.
        is_a_check = type(error) in (RuntimeError, ValueError) and not is_crash(error)
        if case.may_be_refused and is_a_check and self.is_device_alive:
            found = Missing(error, self._running)
        self._errors.append(found)
        return True

    def _runs_on_the_host(self, case: Case) -> bool:
        try:
            call = case.call_on(case.placement.upload(HOST), HOST)
            outputs = tensors_in(call.run())
            case.backward(call, outputs if self._is_in_backward else [], HOST)
        except Exception:
            return False
        return True

    def _keep(self, found: Judgement, case: Case) -> None:
        culprit, call = None, found.recording.call
        self.witness.offer(found)
        if found.status == "wrong":
            share, relative = found.measurement.share, found.measurement.relative
            self.wrong_ops[call.name] = max(self.wrong_ops.get(call.name, 0), share)
            self.relative = max(filter(None, [self.relative, relative]), default=None)
        if found.is_unsettled:
            self._errors.append(Raised(call.name, f"{found.reason}: {found.measurement.detail}"))
        if found.status == "unjudged" or (self.worst and found.rank <= self.worst.judgement.rank):
            return
        if found.status == "wrong" and found.is_sampled:  # to say which elements are wrong
            whole = judge(found.recording, self.policy.sampling(None))
            found = whole if whole.status == "wrong" else found
        inputs = f"inputs: {case.draw.regime}" + f", call {self._repeats}" * (self._repeats > 1)
        detail = f"{found.measurement.detail} ({'; '.join(filter(None, [call.arguments, inputs]))})"
        if found.status == "wrong" and (blamed := self._moved.blame()):
            culprit, detail = blamed[0], f"{blamed[1]}: {detail}"
        self.worst = Suspect(found.described(detail), self.policy, culprit, self._repeats)

    def _judge(self, recording: Recording) -> Judgement:
        policy = self.policy.sampling(self.policy.sample, self.count)
        if (found := judge(recording, policy)).shortcut:  # which a wrong kernel may hide behind
            generator = torch.Generator().manual_seed(self.count)
            operands, found = replay.worst(
                found, lambda call: judge(self.recorder.replay(call), policy), generator
            )
            if operands:
                found = found.described(f"{found.measurement.detail}, on {operands} operands")
        self.coverage.add(found)
        return found

    def _is_wanted(self, call: Call) -> bool:
        """Of a call inside a composite op, or in a backward pass."""
        self._running, is_new = call, call.op not in self._met
        self._met.add(call.op)
        return is_new or not self._is_in_backward or call.name not in self.swept

    def _judgements(self, case: Case) -> Iterator[Judgement]:
        placement, device = case.placement, self.recorder.device
        if case.used_allocator:
            _dirty_the_allocator(placement.buffers, device)
        inside = RecordingMode(self.recorder, self._is_wanted)
        has_parts, writes = is_composite(case.call.op, device.type), bool(case.call.written)
        earlier: list[Tensor] = []
        accepted: list[Tensor] = []
        for self._repeats in range(1, case.repeats + 1):
            if self._repeats == 1 or writes:
                buffers = self._moved.buffers = placement.upload(device)
                call = case.call_on(buffers, device)
                self._moved.written = call.written
            with inside if has_parts else nullcontext():
                result = call.op(*call.args, **call.kwargs)
            # No step is ended first. That would save XLA compiles, and hide a fault of its cache.
            results = self._moved.results = tensors_in(result)
            outputs, is_last = call.outputs(result), self._repeats == case.repeats
            if not (writes or is_last) and _are_large_and_equal(results, earlier):
                inside.recordings.clear()
                continue
            earlier = results
            after = [each.cpu() for each in buffers] if writes or is_last else []
            if writes:  # through the buffer, in case the op wrote to a temporary copy
                written = placement.call_on(after, HOST).written
                outputs[-len(written) :] = written
            side_effect = self._misplaced(results) or (placement.damage(after) if is_last else None)
            side_effect = side_effect or side_effects.wrong_aliasing(call, case.call, result)
            recording = self.recorder.of(case.call, outputs, side_effect)
            outputs_here = tensors_in(recording.outputs)
            if side_effect or not accepted or not all(map(same_bits, outputs_here, accepted)):
                yield from self._of_forward(case, recording, inside.recordings, has_parts)
                accepted = outputs_here
        inside.recordings, self._is_in_backward = [], True
        case.backward(call, results, device, inside)
        yield from map(self._judge, inside.recordings)

    def _of_forward(
        self, case: Case, whole: Recording, parts: list[Recording], has_parts: bool
    ) -> Iterator[Judgement]:
        found = [self._judge(each) for each in parts]
        yield from found
        is_judged = bool(found) and all(each.status != "unjudged" for each in found)
        # A backend may take a composite op apart in a way of its own.
        has_a_culprit = any(each.status in ("imprecise", "wrong") for each in found)
        is_open = has_formula(whole.call.op) and not has_a_culprit
        if is_open or not has_parts:
            yield (overall := self._judge(whole))
            is_judged |= overall.status != "unjudged"
        if whole.side_effect:
            yield Judgement.of_fault(whole, whole.side_effect)
        self.is_judged |= is_judged and case.is_usual

    def _misplaced(self, results: list[Tensor]) -> str | None:
        """Further outputs, such as a seed, may lie on the host."""
        found, device = results[0].device if results else self.recorder.device, self.recorder.device
        is_here = found.type == device.type and device.index in (None, found.index or 0)
        return None if is_here else f"left its result on {found}"
