"""The probes that decide which checks apply. A broken feature must not pass for an absent one."""

import pytest

from greenfit.devices.capabilities import FEATURES
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import limit, op, requirement
from greenproof.device.under_test import DeviceUnderTest

OPS = {
    "float64": "sub",
    "float16": "mm",
    "bfloat16": "mm",
    "float8": "_to_copy",
    "fused_adamw": "_fused_adamw",
    "cholesky_ex": "linalg_cholesky_ex",
    "solve_triangular": "linalg_solve_triangular",
    "cholesky_solve": "cholesky_solve",
    "lstsq": "linalg_lstsq",
    "cholesky64": "linalg_cholesky_ex",
    "autocast": "mm",
}


@requirement("1.11")
@limit(None)
@pytest.mark.parametrize("name", [pytest.param(name, marks=op(OPS[name])) for name in FEATURES])
def test_feature(expect: Expect, dut: DeviceUnderTest, name: str) -> None:
    def outcome_of(when: str, outcome: str, evidence: str) -> str:
        if outcome == "error":
            remedy = "An absent feature must raise NotImplementedError"
            raise RuntimeError(f"{name} is broken {when}: {evidence.rstrip('.')}. {remedy}")
        expect.that(outcome != "wrong", f"{name} is wrong {when}: {evidence}")
        return outcome.replace("host-fallback", "works")  # a runtime may say so only once

    first = outcome_of("at the start of the run", *dut.can.settle(name))
    now = outcome_of("later in the run", *dut.can.probe(name))
    if now != first:
        raise RuntimeError(f"the probe of {name} first said {first!r}, and now says {now!r}")
