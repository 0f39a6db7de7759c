"""Judges the calls that were sampled, and keeps the worst of each op."""

import math
from pathlib import Path

import torch
from torch import Tensor

from greenproof.device.under_test import DeviceUnderTest
from greenproof.ops import copies, locations, replay, reproducer, shrinking
from greenproof.ops.assessment import Assessment, assess
from greenproof.ops.call import Call, Slots, base_name, tensors_in, type_name
from greenproof.ops.dispatch import operand_roundoff
from greenproof.ops.judge import Evidence
from greenproof.records.runs import UNBOUNDED
from greenproof.records.shadows import (
    SEVERITY,
    Cause,
    NonFinite,
    Operand,
    OpResult,
    Origin,
    Reproducer,
    Shadowed,
    WorstCall,
)
from greenproof.support.text import anonymous, printable

_OPERANDS_KEPT = 12


def _arguments(call: Call) -> str:
    given = [*list(call.named)[: len(call.args)], *call.kwargs]
    others = (name for name in given if name != "output_mask" and not tensors_in(call.named[name]))
    return ", ".join(
        f"{name}={call.named[name]}" for name in others if call.named[name] is not None
    )[:300]


def operands_of(call: Call) -> list[Operand]:
    return [
        Operand(type_name(t.dtype), list(t.shape), list(t.stride()), int(t.storage_offset()))
        for t in call.tensors[:_OPERANDS_KEPT]
    ]


def is_finite(tensor: Tensor) -> bool:
    """A sum is the cheapest test. Where it overflows, or the device has none, the host decides."""
    if not tensor.is_floating_point():
        return True
    try:
        is_short = tensor.dtype == torch.float16 and not tensor.is_cpu
        if math.isfinite(tensor.sum(dtype=torch.float32 if is_short else None).item()):
            return True
    except RuntimeError:
        pass
    values = tensor.cpu()
    return bool((values.float() if values.element_size() == 1 else values).isfinite().all())


class Findings:
    def __init__(self, record: Shadowed, dut: DeviceUnderTest) -> None:
        self.record, self.device, self.vendor = record, dut.device, dut.vendor
        self.has_news = False  # a finding that must not wait to be stored
        self._ops: dict[str, OpResult] = {}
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
        result = self.op(name)
        result.calls += 1
        result.repeats += 1

    def _replays(
        self, call: Call, longest_sum: int, roundoff: float
    ) -> list[tuple[str, Call, Slots, Assessment]]:
        found = []
        other: Call | None
        for operands in ("small integer", "sparse"):
            if operands == "sparse":
                other = replay.with_sparse(call, longest_sum, self._generator)
            else:
                other = replay.with_integers(call, self._generator)
            if other is None:
                continue
            try:
                slots = copies.run_on(other, self.device)
            except RuntimeError:  # as when the device has no memory for a second copy
                break
            assessed = assess(other, slots, roundoff)
            longest_sum = max(longest_sum, assessed.longest_sum)
            found.append((operands, other, slots, assessed))
        return found

    def judge(
        self,
        call: Call,
        slots: Slots,
        operands: list[Operand],
        origin: Origin,
        roundoff: float,
        *,
        is_new: bool,
    ) -> tuple[Assessment, str]:
        """Of the call itself, and why it was skipped if it was. Both hold host tensors."""
        name = base_name(call.op)
        result = self.op(name)
        real = assess(call, slots, roundoff, seed=result.judged)
        attempts = [("", call, slots, real)]
        # A limit for 16-bit sums excuses almost anything, so a miss is always looked into.
        is_doubtful = real.status == "imprecise" or (is_new and real.status != "wrong")
        if is_doubtful and real.evidence and replay.is_worthwhile(call):
            attempts += self._replays(call, real.longest_sum, roundoff)
        # Between equal statuses, the program's own operands are the better witness.
        replayed, call, slots, found = max(attempts, key=lambda each: each[3].rank[0])
        if found.status == "skipped" or not found.evidence:
            self.skip(name, reason := printable(anonymous(real.reason or ""))[:200])
            return real, reason
        result.calls += 1
        result.judged += 1
        result.in_part += found.in_part
        result.imprecise += found.status == "imprecise"
        result.wrong += found.status == "wrong"
        share = min(found.evidence.measurement.share, UNBOUNDED)
        so_far = SEVERITY.index(result.status), result.worst.share if result.worst else -1.0
        if (SEVERITY.index(found.status), share) > so_far:
            self.has_news |= found.status not in ("right", result.status)
            wrong = None if found.in_part else found.evidence.wrong
            where = None if wrong is None else locations.describe(wrong)
            detail = found.evidence.measurement.detail
            result.status = found.status
            result.worst = WorstCall(
                str(call.op),
                operands,
                _arguments(call),
                origin,
                share,
                detail,
                where,
                replayed or None,
            )
            if found.status == "wrong":
                self._wrong[name] = call, [s if s is None else s.clone() for s in slots]
        return real, ""

    def note_nonfinite(self, call: Call, slots: Slots, found: Assessment, origin: Origin) -> None:
        """For a call with finite inputs, and an output that is not."""
        name = base_name(call.op)
        is_unused = found.evidence and found.lost_value is None  # such as a statistic's padding
        if is_unused or any(event.op == name for event in self.record.nonfinite):
            return
        output = next(t for t in tensors_in(slots) if not is_finite(t))
        size, most = found.lost_value or 0.0, torch.finfo(output.dtype).max
        cause: Cause = "intermediate"
        if not found.evidence:
            cause = "unknown"
        elif math.isnan(size):
            cause = "undefined"
        elif size >= most:
            cause = "overflow"
        elif found.status == "wrong":
            cause = "device"
        made = "NaN" if output.float().isnan().any() else "an infinity"
        true_size = size if math.isfinite(size) and size else None
        event = NonFinite(
            name, cause, str(call), origin, type_name(output.dtype), made, true_size, most
        )
        self.record.nonfinite.append(event)
        self.has_news = True

    def _standalone(self, call: Call, slots: Slots) -> Evidence | str:
        found = assess(call, slots, operand_roundoff(call, self.vendor), seed=None)
        return found.evidence if found.status == "wrong" and found.evidence else found.status

    def draft_reproducers(self, folder: Path, preamble: list[str]) -> None:
        """Runs smaller calls on the device, and so waits until the program has ended."""
        for name, (call, slots) in self._wrong.items():
            evidence = shrinking.smallest(call, self.device, self._standalone) or self._standalone(
                call, slots
            )
            if isinstance(evidence, Evidence) and evidence.expected is not None:
                script = reproducer.write(evidence, folder, self.device, preamble)
                where = locations.describe(evidence.wrong)
                self._ops[name].reproducer = Reproducer(script.name, str(evidence.call), where)
        self._wrong.clear()
