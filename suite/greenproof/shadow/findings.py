"""Judges the calls that were sampled, and keeps the worst of each op."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.device.under_test import DeviceUnderTest
from greenproof.numerics.measure import Measurement
from greenproof.ops import copies, locations, parts, replay, reproducer, shrinking
from greenproof.ops.assessment import Assessment, assess, standalone
from greenproof.ops.call import Call, Slots, base_name, tensors_in, type_name
from greenproof.ops.judge import Evidence
from greenproof.records.runs import UNBOUNDED
from greenproof.records.shadows import (
    Cause,
    NonFinite,
    Operand,
    OpResult,
    Origin,
    Reproducer,
    Shadowed,
    WorstCall,
)
from greenproof.support.errors import CommandError
from greenproof.support.text import anonymous, printable

_OPERANDS_KEPT = 12
# Elements in each tensor of the part that is judged.
_SIZE_OF_A_REPEAT, _SIZE_OF_A_REPLAY, _SIZE_OF_EVERY_CALL = 2**14, 2**18, 2**24


def operands_of(call: Call) -> list[Operand]:
    return [
        Operand(type_name(t.dtype), list(t.shape), list(t.stride()), int(t.storage_offset()))
        for t in call.tensors[:_OPERANDS_KEPT]
    ]


def is_finite(tensor: Tensor) -> bool:
    """A sum is the cheapest test. Where it overflows, or the device has none, the host decides."""
    if not (dtype := tensor.dtype).is_floating_point:
        return True
    try:
        total = tensor.sum(dtype=torch.float32) if dtype is torch.float16 else tensor.sum()
        if math.isfinite(total.item()):
            return True
    except RuntimeError:
        pass
    values = tensor.cpu()
    return bool((values.float() if values.element_size() == 1 else values).isfinite().all())


@dataclass(frozen=True)
class Sample:
    """A call that is to be judged, copied to the host."""

    call: Call
    slots: Slots
    operands: list[Operand]
    origin: Origin
    operand_roundoff: float
    is_first: bool  # of its signature
    makes_nonfinite: bool  # from finite inputs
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
        if sample.makes_nonfinite:
            self._note_nonfinite(sample, real, is_wrong=worst.found.status == "wrong")
        if worst.found.status == "unjudged":
            self.skip(name, reason := printable(anonymous(real.reason or ""))[:200])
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

    def _note_nonfinite(self, sample: Sample, found: Assessment, *, is_wrong: bool) -> None:
        if found.evidence and found.lost_value is None:  # only a statistic's padding, say
            return
        output = next(t for t in tensors_in(sample.slots) if not is_finite(t))
        size, most = found.lost_value or 0.0, torch.finfo(output.dtype).max
        cause: Cause = "intermediate"
        if not found.evidence:
            cause = "unknown"
        elif math.isnan(size):
            cause = "undefined"
        elif size >= most:
            cause = "overflow"
        elif is_wrong:
            cause = "device"
        name = base_name(sample.call.op)
        if all((event.op, event.cause) != (name, cause) for event in self.record.nonfinite):
            event = NonFinite(
                op=name,
                cause=cause,
                call=str(sample.call),
                origin=sample.origin,
                dtype=type_name(output.dtype),
                made="NaN" if output.float().isnan().any() else "an infinity",
                true_size=size if math.isfinite(size) and size else None,
                type_maximum=most,
            )
            self.record.nonfinite.append(event)
            self.has_news = True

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
