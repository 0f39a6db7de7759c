"""The backends of `scaled_dot_product_attention`, and which of them a device offers."""

from contextlib import AbstractContextManager

import torch
from torch.nn import attention, functional

from greenfit.devices.probes import Probe
from greenfit.devices.vendor import describe
from greenproof.capture.census import Census
from greenproof.device.under_test import DeviceUnderTest
from greenproof.diagnose.missing import is_refusal
from greenproof.limits.schema import base_name

# Each fused backend's name is a word of its op's name.
BACKENDS = {
    "math": "MATH",
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "overrideable": "OVERRIDEABLE",
}
NEEDS = {
    f"{backend}-attention-{dtype}": (backend, dtype)
    for backend in BACKENDS
    for dtype in ("float32", "float16")
    if backend != "math"
}
_NOT_OFFERED = ("No viable backend", "No available kernel")


def only(backend: str) -> AbstractContextManager[object]:
    return attention.sdpa_kernel(getattr(attention.SDPBackend, BACKENDS[backend]))


def is_of(backend: str, op: str) -> bool:
    return op.startswith("_scaled_dot_product") and backend in op


def probe(backend: str, dtype: str, dut: DeviceUnderTest) -> Probe:
    if not hasattr(attention.SDPBackend, BACKENDS[backend]):
        return Probe("absent", "this torch predates it")
    try:
        x = torch.ones(1, 2, 16, 16, dtype=getattr(torch, dtype)).to(dut.device)
        with only(backend), Census(dut.device) as taken:
            functional.scaled_dot_product_attention(x, x, x).cpu()
    except Exception as error:
        if any(words in str(error) for words in _NOT_OFFERED) or is_refusal(error):
            return Probe("absent", "the device does not offer it")
        return Probe("error", describe(error))
    names = (base_name(event.op) for event in taken.events)
    if op := next((name for name in names if is_of(backend, name)), None):
        return Probe("works", f"it dispatches {op}")
    return Probe("absent", "the device does not offer it")
