"""Judges the calls that were sampled, and keeps the worst of each op."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from greenproof.capture import copies
from greenproof.capture.call import Call, type_name
from greenproof.capture.recorder import Recorder
from greenproof.capture.recording import Recording
from greenproof.diagnose import locations, replay, reproducer, stand_ins
from greenproof.diagnose.more_draws import judged_with_more_draws
from greenproof.diagnose.suspect import Suspect
from greenproof.diagnose.witness import Witness
from greenproof.judge import DEFAULT, OVERFLOWS, POLICIES, VACUOUS, Judgement, judge
from greenproof.limits.registry import NoLimit
from greenproof.limits.schema import tensors_in
from greenproof.records.kept_calls import LEAST_SAMPLE
from greenproof.records.run_folder import SHADOWS_PREFIX
from greenproof.records.runs import UNBOUNDED
from greenproof.records.shadows import (
    Gap,
    Operand,
    OpResult,
    Origin,
    Reproducer,
    Shadowed,
    WorstCall,
)
from greenproof.shadow import nonfinite
from greenproof.shadow.sampling import History
from greenproof.support import signals
from greenproof.support.text import anonymous, printable

_MOST_ELEMENTS_REPLAYED = 2**24  # for side effects
_OPERANDS_KEPT = 12
_REASONS_KEPT = 5  # for each name of a gap
# Elements in each tensor of the sample that is judged.
_SIZE_OF_A_FIRST, _SIZE_OF_A_REPLAY, _SIZE_OF_A_REPEAT = 2**20, 2**18, LEAST_SAMPLE


def _one_line(reason: str) -> str:
    return printable(anonymous(reason))[:200]


def why_not(error: Exception) -> str:
    signals.pass_on(error)
    if isinstance(error, NoLimit):
        return str(error)
    return _one_line(f"it could not be recorded ({type(error).__name__}: {error})")


def _operands_of(call: Call) -> list[Operand]:
    return [
        Operand(type_name(t.dtype), list(t.shape), list(t.stride()), int(t.storage_offset()))
        for t in call.tensors[:_OPERANDS_KEPT]
    ]


def _may_write_beside_its_target(call: Call) -> bool:
    """And can be replayed without changing the program's draws, or a library's state."""
    is_small = sum(x.numel() for x in call.tensors) <= _MOST_ELEMENTS_REPLAYED
    writes = any(map(copies.capacity, call.written))
    return writes and is_small and call.op.namespace == "aten" and not call.is_random


class Ledger:
    def __init__(self, record: Shadowed, recorder: Recorder) -> None:
        self.record, self.recorder = record, recorder
        self.suspects: dict[str, Suspect] = {}  # each wrong op's worst call
        self.witnesses: dict[str, Witness] = defaultdict(Witness)  # with `keep_calls`
        self.has_news = False  # a finding that must not wait to be stored
        self._ops: dict[str, OpResult] = {}
        self._ranks: dict[str, tuple[float, float]] = {}
        self._nonfinite = nonfinite.Explainer(record.nonfinite)
        self._generator = torch.Generator().manual_seed(0)

    def op(self, name: str) -> OpResult:
        if name not in self._ops:
            self.has_news |= not self._ops  # a process that is killed must not seem idle
            self.record.ops.append(self._ops.setdefault(name, OpResult(name)))
        return self._ops[name]

    def is_wrong(self, name: str) -> bool:
        return name in self._ops and self._ops[name].status == "wrong"

    def skip(self, name: str, reason: str) -> None:
        result = self.op(name)
        result.calls += 1
        result.skipped += 1
        result.reasons[reason] = result.reasons.get(reason, 0) + 1

    def give_up(self, history: History, reason: str) -> None:
        history.reason = _one_line(reason)
        self.skip(history.name, history.reason)

    def leave_out(self, history: History) -> None:
        """A call that was not sampled."""
        if history.was_judged:
            result = self._ops[history.name]
            result.calls += 1
            result.repeats += 1
        else:
            self.skip(history.name, history.reason)
            history.uninformative += history.reason == VACUOUS

    def conclude(self, history: History, reason: str, *, is_blank: bool = False) -> None:
        """After a sampled call. One that is judged makes repeats of those that showed nothing."""
        if is_blank:
            history.calls.hasten()
        history.reason = reason
        history.was_judged |= not reason
        history.uninformative += reason == VACUOUS
        history.was_shown |= not (reason or is_blank)
        if history.was_shown and (count := history.uninformative):
            result, history.uninformative = self._ops[history.name], 0
            result.skipped -= count
            result.repeats += count
            result.reasons[VACUOUS] -= count
            if not result.reasons[VACUOUS]:
                del result.reasons[VACUOUS]

    def enter_function(
        self, history: History, found: Judgement, origin: Origin, compiler: str | None = None
    ) -> None:
        if found.reason == OVERFLOWS:  # as a loss scaler's first steps are meant to
            found.reason = VACUOUS
        reason = self._count(history.name, found.recording.call, origin, found, found, None)
        # Behind a layer that starts at zero, as LoRA's does, the first gradients are zero.
        blank = map(nonfinite.shows_nothing, tensors_in(found.recording.outputs))
        self.conclude(history, reason, is_blank=any(blank) if origin.backward else all(blank))
        if suspect := self.suspects.get(history.name):
            self.suspects[history.name] = replace(suspect, compiler=compiler)

    def gap(self, name: str, reason: str, origin: Callable[[], Origin]) -> None:
        reason = _one_line(reason)
        known = [gap.reason for gap in self.record.unseen if gap.name == name]
        if reason not in known and len(known) < _REASONS_KEPT:
            place = origin()
            self.record.unseen.append(Gap(name, reason, place if place.source else None))
            self.has_news = True

    def elsewhere(self, device: str) -> None:
        if device != "meta":  # where nothing is computed
            self.record.other_devices[device] = self.record.other_devices.get(device, 0) + 1

    def _judge(self, recording: Recording, size: int, seed: int = 0) -> Judgement:
        return judge(recording, DEFAULT if self.record.every_call else DEFAULT.sampling(size, seed))

    def _again(self, call: Call) -> Judgement:
        return self._judge(self.recorder.replay(call), _SIZE_OF_A_REPLAY)

    def _with_side_effects(self, call: Call) -> Judgement | None:
        with signals.suppress(RuntimeError):  # as when there is no memory for a second copy
            again = self.recorder.replay_with_side_effects(call)
            return Judgement.of_fault(again, again.side_effect) if again.side_effect else None
        return None

    def review(self, call: Call, recording: Recording, origin: Origin, *, is_first: bool) -> str:
        """`is_first` is of the call's signature. Returns why it was skipped, if it was."""
        size = _SIZE_OF_A_FIRST if is_first else _SIZE_OF_A_REPEAT
        operands, worst = None, (real := self._judge(recording, size, self.op(call.name).judged))
        if is_first and call.is_random and real.status == "right":
            worst = judged_with_more_draws(real, self.recorder)
        # A limit for 16-bit sums excuses almost anything, so a miss is always looked into.
        if real.shortcut or (is_first and worst.status != "wrong" and real.was_compared):
            operands, worst = replay.worst(real, self._again, self._generator)
        if is_first and worst.status != "wrong" and _may_write_beside_its_target(call):
            worst = self._with_side_effects(recording.call) or worst
        self.has_news |= self._nonfinite.review(real, origin, is_wrong=worst.status == "wrong")
        return self._count(call.name, call, origin, real, worst, operands)

    def review_view(self, call: Call, recording: Recording, origin: Callable[[], Origin]) -> None:
        """Views compute nothing, so one that is right is not counted as work."""
        if (found := judge(recording)).status != "right":
            self._count(call.name, call, origin(), found, found, None)

    def _count(
        self,
        name: str,
        call: Call,
        origin: Origin,
        real: Judgement,
        worst: Judgement,
        operands: str | None,
    ) -> str:
        result = self.op(name)
        if real.is_error and not any(e.startswith(f"{name}: ") for e in self.record.errors):
            self.record.errors.append(f"{name}: {_one_line(real.reason)}")
        if worst.status == "unjudged":
            self.skip(name, reason := _one_line(worst.reason))
            return reason
        if self.record.keep_calls:
            self.witnesses[name].offer(worst)
        result.calls += 1
        result.judged += 1
        result.in_part += worst.is_sampled or real.status == "unjudged"
        result.imprecise += worst.status == "imprecise"
        result.wrong += worst.status == "wrong"
        if worst.rank > self._ranks.get(name, (0, 0.0)):
            self.has_news |= worst.status not in ("right", result.status)
            self._ranks[name], result.status = worst.rank, worst.status
            # The program's own error matters, where it shows the same.
            relative = (real if real.status == worst.status else worst).measurement.relative
            result.worst = WorstCall(
                overload=str(call.op),
                operands=_operands_of(call),
                arguments=real.recording.call.arguments,
                origin=origin,
                share=min(worst.measurement.share, UNBOUNDED),
                detail=worst.measurement.detail,
                where=None if worst.wrong is None else locations.describe(worst.wrong),
                replayed_with=operands,
                relative_error=relative,
                shortcut=worst.shortcut or None,
                is_collective=worst.policy == POLICIES["collective"] or None,
            )
            if worst.status == "wrong":
                self.suspects[name] = Suspect(
                    replace(worst, recording=worst.recording.kept()), DEFAULT
                )
        return ""

    def draft_attachments(self, folder: Path, preamble: list[str]) -> None:
        """Runs smaller calls on the device, and so waits until the program has ended."""
        for name, witness in self.witnesses.items():
            self._ops[name].kept = witness.keep(folder, SHADOWS_PREFIX + name)
        for name, own in self.suspects.items():
            suspect = own if self.record.keep_calls else stand_ins.of(own, self.recorder)
            if drafted := suspect and reproducer.draft(suspect, self.recorder, folder, preamble):
                script, found = drafted
                call, where = str(found.recording.call), locations.describe(found.wrong)
                self._ops[name].reproducer = Reproducer(script.name, call, where)
        self.suspects.clear()
