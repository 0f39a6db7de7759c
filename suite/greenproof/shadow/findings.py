"""Judges the calls that were sampled, and keeps the worst of each op."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from greenproof.device.under_test import DeviceUnderTest
from greenproof.numerics.measure import Measurement
from greenproof.ops import copies, locations, parts, replay, reproducer, shrinking
from greenproof.ops.assessment import Assessment, assess, standalone
from greenproof.ops.call import Call, Slots, base_name, type_name
from greenproof.ops.judge import Evidence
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
from greenproof.support.errors import CommandError
from greenproof.support.text import anonymous, printable

_OPERANDS_KEPT = 12
_REASONS_KEPT = 5  # for each name of a gap
# Elements in each tensor of the part that is judged.
_SIZE_OF_A_REPEAT, _SIZE_OF_A_REPLAY, _SIZE_OF_EVERY_CALL = 2**14, 2**18, 2**24


def _one_line(reason: str) -> str:
    return printable(anonymous(reason))[:200]


def operands_of(call: Call) -> list[Operand]:
    return [
        Operand(type_name(t.dtype), list(t.shape), list(t.stride()), int(t.storage_offset()))
        for t in call.tensors[:_OPERANDS_KEPT]
    ]


@dataclass(frozen=True)
class Sample:
    """A call that is to be judged, copied to the host."""

    call: Call
    slots: Slots
    operands: list[Operand]
    origin: Origin
    operand_roundoff: float
    is_first: bool  # of its signature
    changed_input: int | None


class _Attempt(NamedTuple):
    operands: str | None  # how they were drawn, if they are not the program's
    call: Call
    slots: Slots
    found: Assessment


class Findings:
    def __init__(self, record: Shadowed, dut: DeviceUnderTest) -> None:
        self.record, self.device, self.vendor = record, dut.device, dut.vendor
        self.has_news = False  # a finding that must not wait to be stored
        self._ops: dict[str, OpResult] = {}
        self._ranks: dict[str, tuple[int, float]] = {}
        self._wrong: dict[str, tuple[Call, Slots]] = {}  # each op's worst call
        self._nonfinite = nonfinite.Explainer(record.nonfinite)
        self._generator = torch.Generator().manual_seed(0)

    def op(self, name: str) -> OpResult:
        if name not in self._ops:
            self.record.ops.append(self._ops.setdefault(name, OpResult(name)))
        return self._ops[name]

    def skip(self, name: str, reason: str) -> None:
        result = self.op(name)
        result.calls += 1
        result.skipped += 1
        result.reasons[reason] = result.reasons.get(reason, 0) + 1

    def repeat(self, name: str) -> None:
        result = self._ops[name]
        result.calls += 1
        result.repeats += 1

    def count_as_repeats(self, name: str, reason: str, count: int) -> None:
        """Skipped calls, once another with their signature has been judged."""
        result = self._ops[name]
        result.skipped -= count
        result.repeats += count
        result.reasons[reason] -= count
        if not result.reasons[reason]:
            del result.reasons[reason]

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

    def _replays(self, sample: Sample, longest_sum: int) -> Iterator[_Attempt]:
        size = parts.LARGE if self.record.every_call else _SIZE_OF_A_REPLAY
        for operands, draw in replay.OPERANDS.items():
            if not (call := draw(sample.call, longest_sum, self._generator)):
                continue
            try:
                slots = copies.run_on(call, self.device)
            except RuntimeError:  # as when the device has no memory for a second copy
                return
            found = assess(call, slots, sample.operand_roundoff, size=size)
            longest_sum = max(longest_sum, found.longest_sum)
            yield _Attempt(operands, call, slots, found)

    def judge(self, sample: Sample) -> str:
        """Returns why the call was skipped, if it was."""
        name = base_name(sample.call.op)
        result, size = self.op(name), parts.LARGE if sample.is_first else _SIZE_OF_A_REPEAT
        size = _SIZE_OF_EVERY_CALL if self.record.every_call else size
        real = assess(
            sample.call, sample.slots, sample.operand_roundoff, seed=result.judged, size=size
        )
        if sample.changed_input is not None and real.evidence:
            detail = f"{sample.call} changed its input {sample.changed_input}"
            real = Assessment("wrong", Evidence(sample.call, Measurement(math.inf, 1, detail)))
        attempts = [_Attempt(None, sample.call, sample.slots, real)]
        # A limit for 16-bit sums excuses almost anything, so a miss is always looked into.
        is_miss = real.status == "imprecise"
        is_open = is_miss or (sample.is_first and real.evidence and real.status != "wrong")
        if is_open and replay.is_worthwhile(sample.call, is_urgent=is_miss):
            attempts += self._replays(sample, real.longest_sum)
        # Between equal statuses, the program's own operands are the better witness.
        worst = max(attempts, key=lambda each: each.found.rank[0])
        overall = replace(real, status=worst.found.status)
        self.has_news |= self._nonfinite.review(sample.call, sample.slots, sample.origin, overall)
        if real.is_error and not any(e.startswith(f"{name}: ") for e in self.record.errors):
            self.record.errors.append(f"{name}: {_one_line(real.reason or '')}")
        if worst.found.status == "unjudged":
            self.skip(name, reason := _one_line(real.reason or ""))
            return reason
        result.calls += 1
        result.judged += 1
        result.in_part += worst.found.in_part or real.status == "unjudged"
        result.imprecise += worst.found.status == "imprecise"
        result.wrong += worst.found.status == "wrong"
        if worst.found.rank > self._ranks.get(name, (0, 0.0)):
            self._keep(result, sample, worst)
        return ""

    def _keep(self, result: OpResult, sample: Sample, attempt: _Attempt) -> None:
        found = attempt.found
        assert found.evidence
        self.has_news |= found.status not in ("right", result.status)
        self._ranks[result.name], result.status = found.rank, found.status
        wrong = None if found.in_part else found.evidence.wrong
        result.worst = WorstCall(
            overload=str(sample.call.op),
            operands=sample.operands,
            arguments=sample.call.arguments,
            origin=sample.origin,
            share=min(found.evidence.measurement.share, UNBOUNDED),
            detail=found.evidence.measurement.detail,
            where=None if wrong is None else locations.describe(wrong),
            replayed_with=attempt.operands,
        )
        if found.status == "wrong":
            self._wrong[result.name] = (
                attempt.call,
                [s if s is None else s.clone() for s in attempt.slots],
            )

    def evidence_against(self, name: str) -> Evidence | str:
        return standalone(*self._wrong[name], self.vendor) if name in self._wrong else "not wrong"

    def draft_reproducers(self, folder: Path, preamble: list[str]) -> None:
        """Runs smaller calls on the device, and so waits until the program has ended."""
        for name, (call, _) in self._wrong.items():
            smaller = shrinking.smallest(call, self.device, partial(standalone, vendor=self.vendor))
            evidence = smaller or self.evidence_against(name)
            if isinstance(evidence, Evidence) and evidence.expected is not None:
                with suppress(CommandError):  # a full disk must not hide the finding itself
                    script = reproducer.write(evidence, folder, self.device, preamble)
                    where = locations.describe(evidence.wrong)
                    self._ops[name].reproducer = Reproducer(script.name, str(evidence.call), where)
        self._wrong.clear()
