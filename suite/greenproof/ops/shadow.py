"""The core suite's shadow: it judges every op of the workload, and keeps the worst."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from greenfit.devices import vendor_of
from greenproof.ops import assessment, census, copies, rules
from greenproof.ops.call import Call, Slots, base_name, tensors_in
from greenproof.ops.dispatch import Watcher, computes, operand_roundoff, proceed
from greenproof.ops.judge import Evidence, judge


class _Finished(BaseException):
    """Unwinds the code under the shadow, past any handler of its own."""


def evidence_of(before: Call, slots: Slots, operand_roundoff: float = 0.0) -> Evidence | str:
    """By the op's hand-written rule if that holds, else by its derived limit. Or why not."""
    if rules.covers(before) and not operand_roundoff:
        with torch.no_grad():
            return judge(before, tensors_in(slots))
    found = assessment.assess(before, slots, operand_roundoff, seed=None)
    if found.status == "imprecise":
        return "it is imprecise, yet within its legal limit"
    return found.reason or found.evidence or ""


class Shadow(Watcher):
    """`closest` is the op that used most of its limit."""

    def __init__(self, device: torch.device, most_ops: float) -> None:
        super().__init__()
        self.device, self.ops_left = device, most_ops
        self.vendor = vendor_of(device)
        self.closest: Evidence | None = None
        self.not_judged: set[tuple[str, str]] = set()  # each op with its reason

    def _computes(self, call: Call) -> bool:
        on_device = any(t.device.type == self.device.type and t.numel() for t in call.tensors)
        return on_device and computes(call.op) and torch.Tag.view_copy not in call.op.tags

    def handle(self, call: Call) -> Any:
        if self.ops_left <= 0 and torch._C._current_graph_task_id() == -1:
            raise _Finished  # never from a backward pass, which some runtimes cannot unwind
        if self.ops_left <= 0 or not self._computes(call):
            return proceed(call)
        before = copies.download(call, self.device)
        roundoff = operand_roundoff(call, self.vendor)
        result = proceed(call)
        self.ops_left -= 1
        self.vendor.end_step(self.device)  # or each download would replay the step so far
        # Inputs that are not finite have requirements of their own, some of them advisory.
        found: Evidence | str = "an input was not finite"
        if all(each.double().isfinite().all() for each in before.read):
            found = evidence_of(before, copies.on_host(call.slots(result)), roundoff)
        if isinstance(found, str):
            self.not_judged.add((base_name(call.op), found))
        else:
            self._keep(found)
        return result

    def _keep(self, evidence: Evidence) -> None:
        if self.closest is None or evidence.measurement.share > self.closest.measurement.share:
            detail = f"{evidence.measurement.detail}, called at {census.call_site()}"
            self.closest = replace(
                evidence, measurement=replace(evidence.measurement, detail=detail)
            )
        if evidence.measurement.share == math.inf:
            self.ops_left = 0


def shadow(work: Callable[[], object], device: torch.device, most_ops: float = math.inf) -> Shadow:
    mode = Shadow(device, most_ops)
    with suppress(_Finished), mode:
        work()
    return mode
