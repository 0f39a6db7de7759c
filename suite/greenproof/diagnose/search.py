"""Judges every op of some work under the core's policy, to find the one nearest to its limit."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from greenfit.devices import vendor_of
from greenproof.capture import census
from greenproof.capture.call import Call
from greenproof.capture.recorder import Recorder, RecordingMode
from greenproof.capture.recording import Recording
from greenproof.diagnose.suspect import Suspect
from greenproof.judge import CORE, Coverage, Judgement, judge
from greenproof.limits import schema


class _Finished(BaseException):
    """Unwinds the work, past any handler of its own."""


class Search(RecordingMode):
    def __init__(self, device: torch.device, most_ops: float) -> None:
        super().__init__(Recorder(device, vendor_of(device)), self._is_on_the_device)
        self.ops_left, self.coverage = most_ops, Coverage()
        self.closest: Suspect | None = None

    def _is_on_the_device(self, call: Call) -> bool:
        here = self.recorder.device.type
        is_here = any(t.device.type == here and t.numel() for t in call.tensors)
        return is_here and self.ops_left > 0 and not schema.has_tag(call.op, "view_copy")

    def handle(self, call: Call) -> Any:
        if self.ops_left <= 0 and torch._C._current_graph_task_id() == -1:
            raise _Finished  # never from a backward pass, which some runtimes cannot unwind
        return super().handle(call)

    def keep(self, recording: Recording) -> None:
        self.ops_left -= 1
        # Inputs that are not finite have requirements of their own, some of them advisory.
        if all(each.double().isfinite().all() for each in recording.call.read):
            found = judge(recording, CORE)
        else:
            found = Judgement(recording, "unjudged", reason="an input was not finite")
        self.coverage.add(found)
        if found.was_compared and not (self.closest and found.rank <= self.closest.judgement.rank):
            found = found.described(f"{found.measurement.detail}, called at {census.call_site()}")
            found.recording = recording.kept()
            self.closest = Suspect(found, CORE)
        if found.is_unbounded:
            self.ops_left = 0


def search(work: Callable[[], object], device: torch.device, most_ops: float = math.inf) -> Search:
    mode = Search(device, most_ops)
    with suppress(_Finished), mode:
        work()
    return mode
