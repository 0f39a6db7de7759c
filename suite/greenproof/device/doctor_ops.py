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
from greenproof.ops.call import base_name
from greenproof.ops.missing import Missing, Raised
from greenproof.support.settings import Settings
from greenproof.support.text import publishable
from greenproof.sweeps import execution
from greenproof.sweeps.axes import OpCase
from greenproof.sweeps.table import ROWS, Row


def _fault(row: Row, device: torch.device) -> tuple[str, str] | None:
    """Its kind, and the kernel to blame."""
    forms = ("plain", "inplace") if "inplace" in row.traits else ("plain",)
    cases = [OpCase(row.builds[0], row.sizes.typical[0], form=form) for form in forms]
    try:
        for evidence in execution.sweep(row, cases, device, seed=0):
            if not evidence.measurement.within:
                return "wrong", evidence.culprit or evidence.call.op.overloadpacket.__name__
    except Missing as error:
        return "missing", re.split(r"::|[.(]", error.schema)[1] if error.schema else error.op
    except Raised as error:
        return "raising", error.op
    return None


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
        faults = {row: fault for row in rows if (fault := _fault(row, dut.device))}
        backward_fault = publishable(_backward_fault(dut.device))
    needed, faulty = ({base_name(row.op) for row in each} for each in (rows, faults))
    ops: dict[str, Any] = {"needed": len(needed), "right": len(needed - faulty)}
    for kind in ("wrong", "raising", "missing"):
        ops[kind] = list(dict.fromkeys(name for found, name in faults.values() if found == kind))
    return {"ops": ops, "backward_fault": backward_fault}


if __name__ == "__main__":
    print("\n" + json.dumps(examine(open_dut(Settings.from_environment()))), flush=True)
    os._exit(0)  # a broken runtime may hang in its own teardown
