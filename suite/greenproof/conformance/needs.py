"""Everything that a check may need, and how a run settles whether the device has it.

A check is skipped only for a need that its `needs` mark declares and that was settled as lacking.
The manifest lists the same marks, and the audit holds each skip against them.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec

import torch

from greenfit.devices import probes, vendor_of
from greenfit.devices.capabilities import FEATURES
from greenfit.devices.cuda import CudaRuntime
from greenfit.devices.probes import Probe
from greenfit.devices.vendor import describe
from greenproof.capture import census
from greenproof.capture.call import HOST
from greenproof.device.under_test import DeviceUnderTest
from greenproof.identity import cpu_fits, digests
from greenproof.models import attention
from greenproof.numerics import tf32
from greenproof.records.runs import COMMITTED_DIGESTS, OWN_DIGESTS, SettledNeed
from greenproof.support.settings import Settings
from greenproof.support.text import anonymous, printable
from greenproof.sweeps import transport

_VAST_BYTES = 3 * 2**30  # two operands or outputs of just over 2²⁸ floats, and room to work


def _has(condition: object, otherwise: str) -> Probe:
    return Probe("works", "present") if condition else Probe("absent", otherwise)


def _whole_linear(dut: DeviceUnderTest) -> Probe:
    key = torch._C._dispatch_key_for_device(dut.device.type)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear_backward", key)
    return _has(has_kernel, "this device has no single kernel for `linear`")


def _sync_debug_mode(dut: DeviceUnderTest) -> Probe:
    if not hasattr(dut.vendor.module, "set_sync_debug_mode"):
        return Probe("absent", "the runtime has no set_sync_debug_mode")
    try:
        with census.runtime_waits(dut.vendor, dut.device):
            return Probe("works", "it reports a known wait")
    except Exception as error:
        # CUDA's is known to warn in Python. Another runtime's may only print, as NPU's does.
        return Probe("error" if isinstance(dut.vendor, CudaRuntime) else "absent", describe(error))


def _digests(_: DeviceUnderTest) -> Probe:
    key = cpu_fits.key() | {"instruction_set": digests.pinned_instruction_set()}
    if digests.stored(key, Settings.from_environment().digests):
        return Probe("works", COMMITTED_DIGESTS if digests.committed(key) else OWN_DIGESTS)
    remedy = "--digests DIR keeps a runner's own"
    return Probe("absent", f"none are committed for {digests.describe_key(key)}; {remedy}")


def _compiler(dut: DeviceUnderTest) -> Probe:
    from greenfit import compiler  # which an earlier commit's greenfit lacks

    return _has(not (why := compiler.obstacle(dut.device)), why or "")


def _graphs(dut: DeviceUnderTest) -> Probe:
    """A capture that then fails is an error, and no lack."""
    if dut.backend != "cuda":
        return Probe("absent", "only the CUDA branch replays its steps")
    return _has(not (why := dut.vendor.graph_obstacle(dut.device)), why or "")


def _triton(dut: DeviceUnderTest) -> Probe:
    """A kernel that then fails to compile is an error, and no lack."""
    if not find_spec("triton"):
        return Probe("absent", "Triton is not installed")
    if dut.is_host:
        is_on = os.environ.get("TRITON_INTERPRET") == "1"
        return _has(is_on, "on a CPU, it runs only with TRITON_INTERPRET=1")
    return _has(dut.vendor.compiler == "inductor" and dut.device.type != "mps", "it has no driver")


def _complex64(dut: DeviceUnderTest) -> Probe:
    def trial(device: torch.device) -> Probe:
        values = torch.tensor([1 + 2j])
        if (returned := transport.round_trip(values, device)).equal(values):
            return Probe("works", "1 + 2i, copied there and back")
        return Probe("wrong", f"1 + 2i, copied there and back, is {returned.tolist()}")

    return probes.probe("complex", trial, dut.vendor, dut.device)


def _memory(dut: DeviceUnderTest) -> Probe:
    """A device that does not say how much it has may share the host's."""
    memory = dut.vendor.memory(dut.device) or vendor_of(HOST).memory(HOST)
    enough = memory and memory[0] >= _VAST_BYTES
    return _has(enough, f"{_VAST_BYTES / 2**30:g} GiB of free memory were not found")


# Beside the device's features, which greenfit probes.
_OTHER_NEEDS: dict[str, Callable[[DeviceUnderTest], Probe]] = {
    "half": lambda dut: _has(dut.can.half, "neither float16 nor bfloat16 exists"),
    "host": lambda dut: _has(dut.is_host, "the workload uses this only on the CPU"),
    "accelerator": lambda dut: _has(not dut.is_host, "the CPU transfers nothing"),
    "whole-linear": _whole_linear,
    "fp32_precision": lambda _: _has(tf32.HAS_NEW_INTERFACE, "this torch predates the flag"),
    "sync-debug-mode": _sync_debug_mode,
    "fallback-reports": lambda dut: _has(
        dut.vendor.reports_every_fallback(), "the runtime does not tell whether an op falls back"
    ),
    "visible-waits": lambda dut: _has(not (why := dut.vendor.hidden_waits()), why or ""),
    "digests": _digests,
}
_CORE_NEEDS = (*FEATURES, *_OTHER_NEEDS)
_OTHER_NEEDS |= {
    "compiler": _compiler,
    "compiler-backend": lambda dut: _has(dut.vendor.compiler, "its vendor names none"),
    "graphs": _graphs,
    "triton": _triton,
    "memory": _memory,
    "complex64": _complex64,
    "microscaling": lambda _: _has(hasattr(torch, "float8_e8m0fnu"), "this torch predates it"),
    "known-packing": lambda dut: _has(
        dut.recorder.packing("_weight_int4pack_mm"), "it is not known how it packs int4 weights"
    ),
    "second-device": lambda dut: _has(dut.vendor.count() > 1, "there is one device"),
    **{name: partial(attention.probe, *each) for name, each in attention.NEEDS.items()},
}
NEEDS = {
    "core": _CORE_NEEDS,
    "ops": (
        *("float64", "float16", "bfloat16", "float8", "complex64", "microscaling"),
        *("host", "known-packing", "memory", "second-device"),
    ),
    "models": (
        *("float16", "bfloat16", "float8", "autocast", "half", *attention.NEEDS),
        "compiler-backend",  # by which `--suite all` knows whether to go on
    ),
    "compiled": ("float16", "bfloat16", "accelerator", "compiler", "triton"),
}
ALL_NEEDS = (*FEATURES, *_OTHER_NEEDS)

_settled: dict[str, SettledNeed] = {}


def adopt(capability: SettledNeed, dut: DeviceUnderTest) -> None:
    """Take over what an earlier worker of this run found, for greenfit's own choices too."""
    _settled[capability.name] = capability
    if capability.name in FEATURES:
        dut.can.settled[capability.name] = Probe(capability.outcome, capability.evidence)


def unsettled(of_checks: Iterable[str] = ()) -> list[str]:
    """The suite's usual needs, and the slow ones that the selected checks have besides."""
    names = dict.fromkeys([*NEEDS[Settings.from_environment().suite], *of_checks])
    return [name for name in names if name not in _settled]


def settle(name: str, dut: DeviceUnderTest) -> SettledNeed:
    if name not in _settled:
        outcome, evidence = dut.can.settle(name) if name in FEATURES else _OTHER_NEEDS[name](dut)
        _settled[name] = SettledNeed(name, outcome, printable(anonymous(evidence))[:400])
    return _settled[name]
