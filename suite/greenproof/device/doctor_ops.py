"""Tries each op that the core suite needs on one small case. As a program, prints that as JSON.

It has a process of its own, since a young backend's kernel may crash.
"""

import json
import os
import re
from typing import Any

import torch

from greenfit.devices.switches import vendor_full_precision
from greenfit.devices.vendor import describe
from greenproof.device.under_test import DeviceUnderTest, open_dut
from greenproof.diagnose.missing import Missing
from greenproof.judge import CORE
from greenproof.limits.schema import base_name
from greenproof.support.settings import Settings
from greenproof.support.text import publishable
from greenproof.sweeps.core import building
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.core.table import ROWS, Row
from greenproof.sweeps.runner import Sweep


def _fault(row: Row, dut: DeviceUnderTest) -> tuple[str, str] | None:
    """Its kind, and the kernel to blame."""
    forms = ("plain", "inplace") if "inplace" in row.traits else ("plain",)
    recipes = [Recipe(row.builds[0], row.sizes.typical[0], form=form) for form in forms]
    sweep = Sweep(dut.recorder, CORE).run(building.cases(row, recipes, seed=0))
    if (worst := sweep.worst) and worst.judgement.status == "wrong":
        return "wrong", worst.culprit or worst.judgement.recording.call.op.overloadpacket.__name__
    if isinstance(error := sweep.error, Missing):
        return "missing", re.split(r"::|[.(]", error.schema)[1] if error.schema else error.op
    return ("raising", error.op) if error else None


def _backward_fault(device: torch.device) -> str | None:
    try:
        x, ones = torch.zeros(2, 2).to(device), torch.ones(2, 2).to(device)
        torch.nn.functional.linear(x.requires_grad_(), ones).backward(ones)
        is_right = x.grad is not None and (x.grad.cpu() == 2).all()
        return None if is_right else "its gradient is wrong"
    except Exception as error:
        return describe(error)[:200]


def examine(dut: DeviceUnderTest) -> dict[str, Any]:
    rows = [row for row in ROWS if row.is_needed]
    with vendor_full_precision(dut.vendor):
        faults = {row: fault for row in rows if (fault := _fault(row, dut))}
        backward_fault = publishable(_backward_fault(dut.device))
    needed, faulty = ({base_name(row.op) for row in each} for each in (rows, faults))
    ops: dict[str, Any] = {"needed": len(needed), "right": len(needed - faulty)}
    for kind in ("wrong", "raising", "missing"):
        ops[kind] = list(dict.fromkeys(name for found, name in faults.values() if found == kind))
    return {"ops": ops, "backward_fault": backward_fault}


if __name__ == "__main__":
    print("\n" + json.dumps(examine(open_dut(Settings.from_environment()))), flush=True)
    os._exit(0)  # a broken runtime may hang in its own teardown
