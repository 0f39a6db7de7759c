"""Shadow execution: real code runs on the device, and each op is judged as it happens."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from greenfit.devices import vendor_of
from greenproof.numerics import tf32
from greenproof.ops import census, rules
from greenproof.ops.call import MATRIX_PRODUCTS, Call, base_name
from greenproof.ops.dispatch import Watcher, proceed
from greenproof.ops.judge import HOST, Evidence, judge

NO_LIMIT = "no limit"
_OVERWRITING = ("copy", "fill", "zero")  # whose first argument may be uninitialised


class _Finished(BaseException):
    """Unwinds the code under the shadow, past any handler of its own."""


@torch.no_grad()
def _host_copy(tensor: Tensor) -> Tensor:
    """With the same strides, so that a reproducer meets the same kernel."""
    values = tensor.to(HOST, copy=True)
    if 0 in tensor.stride() or values.stride() == tensor.stride():
        return values
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(values)


class Shadow(Watcher):
    """`closest` is the first op outside its limit, or else the one nearest to it."""

    def __init__(self, device: torch.device, most_ops: float) -> None:
        super().__init__()
        self.device, self.ops_left = device, most_ops
        self.vendor = vendor_of(device)
        self.closest: Evidence | None = None
        self.not_judged: set[tuple[str, str]] = set()  # each op with its reason

    def _computes(self, call: Call) -> bool:
        on_device = any(t.device.type == self.device.type and t.numel() for t in call.tensors)
        return on_device and not (call.op.is_view or torch.Tag.view_copy in call.op.tags)

    def _why_not_judged(self, before: Call) -> str | None:
        name = base_name(before.op)
        if not rules.has_rule(name):
            return NO_LIMIT
        if name in MATRIX_PRODUCTS and tf32.is_reduced(self.vendor):
            return "reduced precision was on"
        inputs = before.tensors[1:] if name in _OVERWRITING else before.tensors
        # These have requirements of their own, some of them advisory.
        if not all(each.double().isfinite().all() for each in inputs):
            return "an input was not finite"
        return None

    def handle(self, call: Call) -> Any:
        if self.ops_left <= 0 and torch._C._current_graph_task_id() == -1:
            raise _Finished  # never from a backward pass, which some runtimes cannot unwind
        if self.ops_left <= 0 or not self._computes(call):
            return proceed(call)
        before = call.map(_host_copy, HOST)
        result = proceed(call)
        self.ops_left -= 1
        self.vendor.end_step(self.device)  # or each download would replay the step so far
        if reason := self._why_not_judged(before):
            self.not_judged.add((base_name(call.op), reason))
        else:
            self._judge(before, [_host_copy(each) for each in call.outputs(result)])
        return result

    def _judge(self, before: Call, outputs: list[Tensor]) -> None:
        with torch.no_grad():
            evidence = judge(before, outputs)
        if self.closest is None or evidence.measurement.share > self.closest.measurement.share:
            detail = f"{evidence.measurement.detail}, called at {census.call_site()}"
            self.closest = replace(
                evidence, measurement=replace(evidence.measurement, detail=detail)
            )
        if not evidence.measurement.within:
            self.ops_left = 0


def shadow(
    work: Callable[[], object], device: torch.device, most_ops: float = float("inf")
) -> Shadow:
    mode = Shadow(device, most_ops)
    with suppress(_Finished), mode:
        work()
    return mode
