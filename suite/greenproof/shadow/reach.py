"""Which tensors the shadow can read: dense ones on its device, outside a trace or a capture."""

from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.capture.copies import is_dense
from greenproof.records.shadows import HOST
from greenproof.shadow.unseen import is_called_from

_C: Any = torch._C
NO_DISPATCH = Tensor.__torch_dispatch__
NOT_DENSE = "a tensor of it is sparse, nested or quantised"
CAPTURED = "it was recorded into a CUDA graph"


def devices_of(call: Call) -> list[torch.device]:
    arguments = [call.kwargs.get("device")] if call.op.namespace == "aten" else call.named.values()
    named = [each for each in arguments if isinstance(each, torch.device)]
    # A template on the meta device does not keep a call from computing elsewhere.
    tensors = (x for x in call.tensors if not (x.is_meta and named and call.reads_only_the_form))
    return [*(x.device for x in tensors), *named] or [torch.device(HOST)]


def _is_plain(kind: type[Tensor]) -> bool:
    """As a subclass of Parameter is that only holds more attributes."""
    is_inert = kind.__torch_function__ is _C._disabled_torch_function_impl
    return kind is Tensor or (is_inert and kind.__torch_dispatch__ is NO_DISPATCH)


class Reach:
    def __init__(self, device: torch.device) -> None:
        self._type, self._index = device.type, device.index

    def is_watched(self, device: torch.device) -> bool:
        return device.type == self._type and self._index in (None, device.index or 0)

    def is_capturing(self) -> bool:
        return self._type == "cuda" and torch.cuda.is_current_stream_capturing()

    def elsewhere(self, call: Call) -> str:
        """The device that the call runs on, unless that is the watched one."""
        devices = devices_of(call)
        if any(device.type == "meta" for device in devices):
            return "meta"
        if any(map(self.is_watched, devices)):
            return ""
        return str(next((each for each in devices if each.type != HOST), HOST))

    def unreadable(self, tensors: list[Tensor]) -> str | None:
        if self.is_capturing():
            return CAPTURED
        are_plain = all(_is_plain(type(x)) and is_dense(x) for x in tensors)
        return None if are_plain else NOT_DENSE

    def obstacle(self, tensors: list[Tensor]) -> str | None:
        """To judging a whole function of these."""
        if reason := self.unreadable(tensors):
            return reason
        is_here = not tensors or any(self.is_watched(x.device) for x in tensors)
        return None if is_here else "it ran on another device"

    def is_traced_for_real(self, call: Call) -> bool:
        """Whether a call inside a trace computes on the device."""
        if _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE):
            return False
        with _C.DisableTorchFunction():
            is_real = any(_is_plain(type(x)) and self.is_watched(x.device) for x in call.tensors)
        return is_real and not is_called_from("torch._dynamo.convert_frame", "torch.export")
