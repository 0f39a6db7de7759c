"""The half of `greenproof doctor` that loads torch. As a program, prints its findings as JSON."""

import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

import greenfit
from greenfit import devices
from greenfit.devices import ORDERS
from greenfit.devices.capabilities import FEATURES
from greenfit.devices.registry import BUILT_IN
from greenfit.devices.vendor import describe
from greenproof.device import environment, vulkan
from greenproof.device.under_test import DeviceUnderTest, import_plug_in, open_device
from greenproof.numerics import torch_defaults
from greenproof.records import known_faults
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import publishable

_LEAST_MEMORY = 4 * 10**9
_NO_HARDWARE = {
    "emulated": "it is emulated, and says nothing about any hardware",
    "real runtime, no hardware": "it computes on the CPU, and says nothing about any hardware",
    "unknown hardware": "nobody has described it, so its results are labelled unknown hardware",
}


def _details(vendor: devices.Vendor) -> dict[str, Any]:
    device = open_device(vendor)
    free, total = vendor.memory(device) or (None, None)
    cautions = []
    if total is not None and total < _LEAST_MEMORY:
        cautions.append(
            f"it has {total / 1e9:.1f} GB of memory, under 4 GB; "
            "if the full profile runs out of it, use --profile quick"
        )
    backend = greenfit.select_backend(device)
    evidence = DeviceUnderTest(device, vendor, backend.name).description().evidence
    cautions += [_NO_HARDWARE[evidence]] if evidence in _NO_HARDWARE else []
    if reason := vendor.hidden_waits():
        cautions.append(f"requirement 3.2 cannot be shown: {reason}")
    cautions += known_faults.cautions(vendor.name, vendor.device_name(device), torch.__version__)
    can = devices.capabilities(device)
    for feature in FEATURES:
        if (probe := can.settle(feature)).outcome in ("wrong", "error"):
            cautions.append(f"{feature} is broken: {probe.evidence:.200}")
    measured: dict[str, object] = {"linear_algebra": {}}
    choices: dict[str, object] = {}
    try:
        measured, choices = can.as_dict(), backend.choices(device).as_dict()
    except Exception as error:
        cautions.append(f"what it can do was not measured, as an op fails: {describe(error):.200}")
    return {
        "usable": True,
        "plug_in": vendor.name not in BUILT_IN,
        "name": vendor.device_name(device),
        "count": vendor.count(),
        "facts": publishable(vendor.facts(device)) | {"free_memory": free, "total_memory": total},
        "capabilities": measured,
        "backend": {"name": backend.name} | choices,
        "quirks": dict(vendor.quirks(device)),
        "cautions": cautions,
    }


def _diagnosis(vendor: devices.Vendor) -> dict[str, Any]:
    try:
        return _details(vendor)
    except greenfit.DeviceUnavailableError as error:
        return {"usable": False, "reason": error.reason, "fix": error.remedy}
    except Exception as error:  # a half-working runtime is a finding, not a crash
        reason = f"it runs a kernel, but fails when asked about itself ({describe(error)})"
        place = traceback.extract_tb(error.__traceback__)[-1]
        fix = f"See {Path(place.filename).name}, line {place.lineno}. {vendor.install_hint}"
        return {"usable": False, "reason": reason, "fix": fix}


def examine(imports: list[str]) -> dict[str, Any]:
    problems = []
    torch_defaults.restore()
    for module in imports:
        try:
            import_plug_in(module)
        except CommandError as error:
            if error.code == Exit.USAGE:
                return {"usage": str(error)}
            problems.append(str(error))
    vulkan.describe()
    known = devices.vendors()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {name: {"label": v.label} | _diagnosis(v) for name, v in known.items()}
        orders = {order: devices.vendor_of(greenfit.get_device(order)).name for order in ORDERS}
    hiding = {name for vendor in known.values() for name in vendor.visibility_variables}
    return {
        "problems": problems,
        "environment": environment.describe(),
        "visibility": {name: os.environ[name] for name in sorted(hiding) if name in os.environ},
        "devices": found,
        "orders": orders,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(examine(sys.argv[1:]), default=str), flush=True)
