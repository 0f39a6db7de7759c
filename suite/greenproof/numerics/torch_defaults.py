"""Puts torch's global settings back, whatever a plug-in or an earlier check made of them."""

import torch

from greenproof.numerics import tf32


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
