"""Which devices can be used, and which one an order picks."""

import os
import re
import warnings
from collections.abc import Sequence
from functools import cache

import torch

from greenfit.devices.registry import BUILT_IN, note_opened, vendors
from greenfit.devices.vendor import Vendor, describe
from greenfit.errors import ArgumentError, DeviceUnavailableError

FORCE_CPU = "GREENFIT_FORCE_CPU"
PLUG_INS = "plug-in"

# ROCm stands beside CUDA wherever an order says "cuda", as torch gives both that type.
ORDERS = {
    "auto": ("mps", "cuda", "mlu", "xpu", "npu", "tpu", PLUG_INS, "cpu"),
    "igl": ("mps", "cuda", "cpu"),
    "peft": ("cuda", "mps", "mlu", "xpu", "npu", "cpu"),
    "webui": ("cuda", "mps", "xpu", "npu", "cpu"),
}


class CpuFallbackWarning(UserWarning):
    """A named order found no accelerator."""


def cpu_is_forced() -> bool:
    return os.environ.get(FORCE_CPU, "").strip().lower() not in ("", "0", "false", "no", "off")


@cache
def _count(vendor: Vendor) -> int | DeviceUnavailableError:
    try:
        vendor.load()
        return vendor.count() or vendor.explain_absence()
    except DeviceUnavailableError as error:
        return error
    except Exception as error:  # a vendor's runtime may raise anything
        reason = f"the {vendor.label} runtime does not start ({describe(error)})"
        return DeviceUnavailableError(reason, vendor.install_hint)


def _run_a_kernel(vendor: Vendor, device: torch.device) -> None:
    # Only whether it runs: a device that computes wrongly is there, and is for the suite to judge.
    total = (torch.ones(8, 8, dtype=torch.float32, device=device) * 2).sum()
    if total.device.type != device.type:
        raise RuntimeError(f"its result is on {total.device}")
    total.cpu()
    vendor.synchronize(device)


def open_device(vendor: Vendor, index: int | None = None, *, deep: bool = False) -> torch.device:
    """The vendor's device, ready for use, or `DeviceUnavailableError` with reason and remedy.

    The plain check is cached and starts no kernel. The `deep` one runs a kernel every time.
    """
    if vendor.name != "cpu" and cpu_is_forced():
        raise DeviceUnavailableError(f"{FORCE_CPU} forces the CPU", f"Unset {FORCE_CPU}")
    count = _count(vendor)
    if isinstance(count, DeviceUnavailableError):
        raise DeviceUnavailableError(count.reason, count.remedy)
    if index is not None and index >= count:
        raise DeviceUnavailableError(
            f"there is no {vendor.name}:{index}; the {vendor.label} devices visible number {count}",
            f"Use an index from 0 to {count - 1}",
        )
    device = vendor.device(index)
    is_host_in_disguise = device.type == "cpu" and vendor.name != "cpu"
    if (
        is_host_in_disguise
        or device.type != vendor.device_type
        or (index and device.index != index)
    ):
        asked = vendor.name if index is None else f"{vendor.name}:{index}"
        raise DeviceUnavailableError(
            f"asked for {asked}, the description of {vendor.label} gives {device}",
            f"Correct the device and the device_type of {type(vendor).__name__}",
        )
    try:
        vendor.activate(device)
        if deep:
            _run_a_kernel(vendor, device)
    except Exception as error:
        raise vendor.explain_failure(device, error) from error
    note_opened(vendor)
    return device


def parse_device(text: str) -> tuple[Vendor, int | None]:
    """The vendor and index that a string such as "cuda:1" names."""
    known = vendors()
    parts = re.fullmatch(r"([\w-]+)(?::([0-9]{1,9}))?", text.strip())
    name = parts and (parts[1] if parts[1] in known else parts[1].lower())
    if not parts or name not in known:
        raise ArgumentError(
            f"order names the unknown device {text!r}; choose an order ({', '.join(ORDERS)}) "
            f"or devices ({', '.join(known)}), each with an optional index as in cuda:1"
        )
    if name == "cuda" and torch.version.hip:
        name = "rocm"
    return known[name], None if parts[2] is None else int(parts[2])


def _candidates(names: Sequence[str]) -> list[tuple[Vendor, int | None]]:
    plug_ins = [name for name in vendors() if name not in BUILT_IN]
    expanded = [each for name in names for each in (plug_ins if name == PLUG_INS else [name])]
    return [parse_device(str(name)) for name in expanded]


def get_device(order: str | Sequence[str] = "auto", *, deep: bool = False) -> torch.device:
    """The first usable device of a named order, or of an explicit device or list of devices.

    Only what the order lists can be chosen, so an explicit device never falls back.
    """
    named = ORDERS.get(order) if isinstance(order, str) else None
    listed = str(order).split(",") if isinstance(order, str | torch.device) else order
    if not listed:
        raise ArgumentError("order is empty; name at least one device")
    refusals: list[DeviceUnavailableError] = []
    for vendor, index in _candidates(named or listed):
        try:
            device = open_device(vendor, index, deep=deep)
        except DeviceUnavailableError as refusal:
            refusals.append(refusal)
            continue
        if named and device.type == "cpu" and not cpu_is_forced():
            message = "no accelerator is usable, so the CPU is used; `greenproof doctor` says why"
            warnings.warn(message, CpuFallbackWarning, stacklevel=2)
        return device
    reasons = "; ".join(refusal.reason for refusal in refusals)
    remedy = refusals[0].remedy if refusals else "Import the vendor's module first"
    raise DeviceUnavailableError(reasons or "no plug-in is loaded", remedy)
