"""Keeps the host's own arithmetic from a backend that is made of Python modes, as torchax is.

Such a backend sees every call, and takes over some that never name its device. The oracles would
then be computed by what they judge.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from greenproof.capture.dispatch import without_modes


class _HostGuard(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        self.device_type = device_type

    def _is_the_devices(self, value: object) -> bool:
        if isinstance(value, Tensor):
            return value.device.type != "cpu"
        return isinstance(value, str | torch.device) and str(value).startswith(self.device_type)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            is_for_the_device = any(map(self._is_the_devices, tree_leaves((args, kwargs))))
        if is_for_the_device:
            return function(*args, **(kwargs or {}))
        with without_modes():
            return function(*args, **(kwargs or {}))


def install(device: torch.device) -> None:
    """For the rest of the process, and only if a plug-in has left a mode on."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    if has_modes and device.type != "cpu":
        _HostGuard(device.type).__enter__()  # type: ignore[no-untyped-call]
