"""Everything that a check may need, and how a run settles whether the device has it.

A check is skipped only for a need that its `needs` mark declares and that was settled as lacking.
The manifest lists the same marks, and the audit holds each skip against them.
"""

from collections.abc import Callable
from functools import partial

import torch

from greenfit.devices.capabilities import FEATURES
from greenfit.devices.cuda import CudaRuntime
from greenfit.devices.probes import Probe
from greenfit.devices.vendor import describe
from greenproof import census, digests, identity, tf32
from greenproof.results import Capability
from greenproof.settings import Settings
from greenproof.target import Target
from greenproof.text import anonymous, printable


def _has(condition: object, if_so: str, otherwise: str) -> Probe:
    return Probe("works", if_so) if condition else Probe("absent", otherwise)


def _feature(name: str, target: Target, settings: Settings) -> Probe:
    return target.can.settle(name)


def _half(target: Target, settings: Settings) -> Probe:
    return _has(target.can.half, str(target.can.half), "neither float16 nor bfloat16 exists")


def _host(target: Target, settings: Settings) -> Probe:
    return _has(target.is_host, "the device is the CPU", "the workload uses this only on the CPU")


def _accelerator(target: Target, settings: Settings) -> Probe:
    return _has(not target.is_host, "the device is not the CPU", "the CPU transfers nothing")


def _whole_linear(target: Target, settings: Settings) -> Probe:
    key = torch._C._dispatch_key_for_device(target.device.type)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear_backward", key)
    return _has(has_kernel, "linear_backward has a kernel", "a linear layer is addmm, mm and sum")


def _fp32_precision(target: Target, settings: Settings) -> Probe:
    return _has(tf32.HAS_NEW_INTERFACE, "torch has this flag", "this torch predates the flag")


def _sync_debug_mode(target: Target, settings: Settings) -> Probe:
    if not hasattr(target.vendor.module, "set_sync_debug_mode"):
        return Probe("absent", "the runtime has no set_sync_debug_mode")
    try:
        with census.runtime_waits(target.vendor, target.device):
            return Probe("works", "it reports a known wait")
    except Exception as error:
        # CUDA's is known to warn in Python. Another runtime's may only print, as NPU's does.
        return Probe(
            "error" if isinstance(target.vendor, CudaRuntime) else "absent", describe(error)
        )


def _fallback_reports(target: Target, settings: Settings) -> Probe:
    reports = target.vendor.reports_every_fallback()
    return _has(reports, "the runtime tells", "the runtime does not tell whether an op falls back")


def _visible_waits(target: Target, settings: Settings) -> Probe:
    reason = target.vendor.hidden_waits()
    return _has(not reason, "no hidden wait is known", reason or "")


def _digests(target: Target, settings: Settings) -> Probe:
    key = identity.key() | {"instruction_set": digests.pinned_instruction_set()}
    if digests.committed(key):
        return Probe("works", "they are committed")
    return _has(
        digests.stored(key, settings.digests),
        digests.RUNNERS_OWN,
        f"none are committed for {digests.describe_key(key)}; --digests DIR keeps a runner's own",
    )


NEEDS: dict[str, Callable[[Target, Settings], Probe]] = {
    **{name: partial(_feature, name) for name in FEATURES},
    "half": _half,
    "host": _host,
    "accelerator": _accelerator,
    "whole-linear": _whole_linear,
    "fp32_precision": _fp32_precision,
    "sync-debug-mode": _sync_debug_mode,
    "fallback-reports": _fallback_reports,
    "visible-waits": _visible_waits,
    "digests": _digests,
}

_settled: dict[str, Capability] = {}


def adopt(capability: Capability, target: Target) -> None:
    """Take over what an earlier worker of this run found, for greenfit's own choices too."""
    _settled[capability.name] = capability
    if capability.name in FEATURES:
        target.can.settled[capability.name] = Probe(capability.outcome, capability.evidence)


def unsettled() -> list[str]:
    return [name for name in NEEDS if name not in _settled]


def settle(name: str, target: Target, settings: Settings) -> Capability:
    if name not in _settled:
        outcome, evidence = NEEDS[name](target, settings)
        _settled[name] = Capability(name, outcome, printable(anonymous(evidence))[:400])
    return _settled[name]
