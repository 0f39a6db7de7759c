"""Faults of real stacks that a run may meet. All were read in public reports; none was reproduced.

Bare numbers are pytorch/pytorch issues or pull requests. A hint never changes a status.
"""

import os
import re
import shutil
import sysconfig
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from greenproof.records.runs import Check, Run
from greenproof.records.waivers import in_range

_NO_TOOLCHAIN = (
    "From torch 2.13, a bmm with an inner size of 1 runs through Triton, which compiles C on first "
    "use (196977). Install gcc and Python's headers, or set TORCH_DISABLE_NATIVE_JIT=1."
)
_TOOLCHAIN_ERROR = re.compile(
    r"find (a )?C(\+\+)? compiler|Python\.h|CalledProcessError.*\b(g?cc|clang)"
)


class KnownFault(NamedTuple):
    target: str
    torch: str  # a range, as in a waiver
    checks: str  # a regular expression, over a check's id followed by its cause
    text: str
    devices: str = ""  # a regular expression, over the device's name

    def applies(self, target: str, name: str, torch: object) -> bool:
        is_affected = target == self.target and in_range(self.torch, torch)
        return is_affected and bool(re.search(self.devices, name))


KNOWN_FAULTS = (
    KnownFault(
        "cuda",
        ">=2.5",
        "cholesky_refuses_nan",
        "cuSOLVER reports success for NaN input (64818), so expect one advisory.",
    ),
    KnownFault(
        "mps",
        "==2.13",
        "native_layer_norm$",
        "Layer norm takes E[x²] − E[x]², which cancels (190491). It seems fixed in torch 2.14.",
    ),
    KnownFault(
        "mps",
        "==2.13",
        r"(mm|linear|linear_backward)$|solvers\.accuracy.*long",
        "On M1 and M2, products over more than 32,768 terms are wrong, greenfit's Gram included "
        "(193487). It seems fixed in torch 2.14.",
        devices=r"\bM[12]\b",
    ),
    KnownFault(
        "mps",
        "==2.13",
        "upload_outlives_its_source",
        "A non-blocking upload may read its source after that was freed (189690).",
    ),
)


def _lacks_toolchain() -> bool:
    if os.environ.get("TORCH_DISABLE_NATIVE_JIT") == "1" or not find_spec("triton"):
        return False
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include"), "Python.h")
    return not (any(map(shutil.which, compilers)) and header.exists())


def cautions(target: str, name: str, torch: str) -> list[str]:
    """What to expect of a device on this machine, before any check has run."""
    found = [fault.text for fault in KNOWN_FAULTS if fault.applies(target, name, torch)]
    if target in ("cuda", "rocm", "xpu") and in_range(">=2.13", torch) and _lacks_toolchain():
        found.insert(0, f"No C compiler or no Python.h was found. {_NO_TOOLCHAIN}")
    return found


def _hint(check: Check, run: Run) -> str | None:
    if _TOOLCHAIN_ERROR.search(check.detail or ""):
        return _NO_TOOLCHAIN
    for fault in KNOWN_FAULTS:
        applies = fault.applies(run.device.target, run.device.name, run.environment.get("torch"))
        if applies and re.search(fault.checks, f"{check.id} {check.cause}"):
            return fault.text
    return None


def annotate(run: Run) -> Run:
    """The run, with a hint on each miss that resembles a known fault."""
    checks = [
        check if check.status in ("pass", "unsupported") else replace(check, hint=_hint(check, run))
        for check in run.checks
    ]
    return replace(run, checks=checks)
