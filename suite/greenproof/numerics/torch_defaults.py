"""Puts torch's global settings back, whatever a plug-in or an earlier check made of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _pop_mode, _push_mode

from greenproof.numerics import tf32


@contextmanager
def without_modes() -> Iterator[None]:
    """Plain torch, for the judge. A backend made of Python modes takes over host ops as well."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def restore() -> None:
    torch.set_default_dtype(torch.float32)
    # Only where one was set, since the call breaks `get_default_device` in torch 2.9.
    if getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None):
        torch.set_default_device(None)
    torch.set_grad_enabled(True)
    torch.set_flush_denormal(False)
    torch.set_anomaly_enabled(False)
    if torch.are_deterministic_algorithms_enabled():  # the call imports all of torch.compile
        torch.use_deterministic_algorithms(False)
    for device_type in (
        "cpu",
        "cuda",
        "mps",
        "xpu",
        "xla",
        torch._C._get_privateuse1_backend_name(),
    ):
        if torch.amp.is_autocast_available(device_type):
            torch.set_autocast_enabled(device_type, False)
    tf32.reset()
