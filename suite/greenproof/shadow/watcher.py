"""The dispatch mode that sees each op of a program, and hands the sampled ones to the judge."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from greenproof.device.under_test import DeviceUnderTest
from greenproof.ops import copies
from greenproof.ops.call import Call, Slots, base_name, tensors_in, written_names
from greenproof.ops.dispatch import Watcher, computes, operand_roundoff, proceed
from greenproof.shadow.findings import Findings, is_finite, operands_of
from greenproof.shadow.origins import Origins
from greenproof.shadow.sampling import Histories, History, signature

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_OVERWRITING = ("copy", "fill", "zero")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@cache
def _treatment(op: Any, device_type: str) -> Literal["pass", "decompose", "judge", "opaque"]:
    if not isinstance(op, torch._ops.OpOverload):
        return "opaque"
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    # Autograd takes these apart, unless inference mode has switched it off.
    if _C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), _COMPOSITE):
        keys = _C._dispatch_key_for_device(device_type), "CompositeExplicitAutograd"
        if not any(has_kernel(op.name(), key) for key in keys):
            return "decompose"
    return "judge" if computes(op) else "pass"


def _has_finite_inputs(call: Call) -> bool:
    unread = call.written if base_name(call.op) in _OVERWRITING or "out" in call.kwargs else []
    numbers = [each for each in call.named.values() if isinstance(each, float)]
    read = (t for t in call.tensors if not any(t is each for each in unread))
    return all(map(math.isfinite, numbers)) and all(map(is_finite, read))


class ProgramWatcher(Watcher):
    supports_higher_order_operators = True

    def __init__(
        self, dut: DeviceUnderTest, findings: Findings, after_call: Callable[[], None]
    ) -> None:
        super().__init__()
        self.dut, self.findings, self.after_call = dut, findings, after_call
        self.is_active, self.process = True, os.getpid()
        self._histories, self._origins, self._lock = Histories(), Origins(), threading.RLock()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would give up, and the program's results would change."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_active or self.process != os.getpid():  # a data loader's fork
            return op(*args, **kwargs)
        if types and any(each not in _PLAIN_TYPES for each in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        self._origins.note_forward()
        treatment = _treatment(op, self.dut.device.type)
        if treatment == "pass":
            return proceed(Call(op, args, kwargs))
        if treatment == "opaque":
            self.findings.skip(op.name(), "it runs a graph of its own, whose ops are not seen")
            return op(*args, **kwargs)
        call = Call(op, args, kwargs)
        if treatment == "decompose" and not any(t.is_nested for t in call.tensors):
            torch.utils._python_dispatch._push_mode(self)
            try:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch.utils._python_dispatch._pop_mode()
        return self.handle(call)

    def _is_here(self, device: torch.device) -> bool:
        watched = self.dut.device
        is_that_one = watched.index is None or (device.index or 0) == watched.index
        return device.type == watched.type and is_that_one

    def _why_unseen(self, call: Call) -> str | None:
        for tensor in call.tensors:
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                return "an operand is sparse, nested or quantised"
        if self.dut.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "it was recorded into a CUDA graph"
        return None

    def handle(self, call: Call) -> Any:
        devices = [tensor.device for tensor in call.tensors]
        if (target := call.kwargs.get("device")) or not devices:
            devices.append(torch.device(target or "cpu"))
        if any(device.type == "meta" for device in devices):
            return proceed(call)
        if not any(map(self._is_here, devices)):
            others, name = self.findings.record.other_devices, str(devices[0])
            others[name] = others.get(name, 0) + 1
            return proceed(call)
        if reason := self._why_unseen(call):
            self.findings.skip(base_name(call.op), reason)
            return proceed(call)
        with _C.DisableTorchFunction():  # such as the program's default device
            result = self._watch(call)
        self.after_call()
        return result

    def _watch(self, call: Call) -> Any:
        roundoff = operand_roundoff(call, self.dut.vendor)
        key = call.op, signature(call.args), signature(tuple(call.kwargs.values())), roundoff
        history = self._histories[key]
        is_due = history.take() or self.findings.record.every_call
        earlier: dict[int, Tensor] = {}
        if written_names(call.op) and (is_due or base_name(call.op) not in _OVERWRITING):
            # Which call makes a NaN is known only afterwards, when it has changed its operand.
            for tensor in call.written:
                with suppress(RuntimeError):  # the judge then finds it missing, and says so
                    earlier[id(tensor)] = tensor.to("cpu", copy=True) if is_due else tensor.clone()
        result = proceed(call)
        with self._lock:
            try:
                self._review(call, call.slots(result), history, earlier, roundoff, is_due=is_due)
            except Exception as error:  # whatever it is, it is not the program's
                self.findings.skip(
                    base_name(call.op), f"it could not be read ({type(error).__name__})"
                )
        return result

    def _review(
        self,
        call: Call,
        slots: Slots,
        history: History,
        earlier: dict[int, Tensor],
        roundoff: float,
        *,
        is_due: bool,
    ) -> None:
        name, makes_nonfinite = base_name(call.op), False
        self.dut.vendor.end_step(self.dut.device)  # or each download would replay the step so far
        if call.named.get("non_blocking"):
            self.dut.synchronize()
        if not all(map(is_finite, tensors_in(slots))):
            makes_nonfinite = _has_finite_inputs(
                call.map(lambda t: earlier.get(id(t), t), self.dut.device)
            )
            is_due |= not history.nonfinite & (kind := 1 + makes_nonfinite)
            history.nonfinite |= kind
        if not is_due:
            if history.was_judged:
                self.findings.repeat(name)
            else:
                self.findings.skip(name, history.reason)
            return
        if name not in _OVERWRITING and not all(id(t) in earlier for t in call.written):
            raise MemoryError
        before, slots = copies.download(call, self.dut.device, earlier), copies.on_host(slots)
        origin, is_new = self._origins.current(), not history.was_judged
        found, history.reason = self.findings.judge(
            before, slots, operands_of(call), origin, roundoff, is_new=is_new
        )
        history.was_judged |= not history.reason
        if makes_nonfinite:
            self.findings.note_nonfinite(before, slots, found, origin)
