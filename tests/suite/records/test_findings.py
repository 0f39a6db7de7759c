"""How misses are ranked, and how a device is labelled."""

from dataclasses import replace

import pytest

from greenproof.records import findings, terminal, view
from greenproof.records.runs import Check, Device


def test_wrong_ranks_above_an_error_and_that_above_lost_digits():
    checks = [
        Check("ops.a", "1.2", "fail", 3, 1, cause="exp", relative_error=1e-6),
        Check("ops.b", "1.2", "error", cause="sort"),
        Check("fits.c", "1.2", "fail"),
        Check("ops.d", "1.2", "fail", 2, 1, cause="mm", relative_error=0.11),
    ]
    assert [each.headline for each in findings.by_cause(checks)][:3] == [
        "op mm: off by 11%, 2 times its limit",
        "op sort: raises an error",
        "op exp: off by 1e-06, 3 times its limit",
    ]


PLUG_IN = Device("acme", "Acme 9000", False, "acme", "device")


@pytest.mark.parametrize(
    ("fields", "evidence", "caveat"),
    [
        ({"described": True}, "hardware", None),
        ({"described": False}, "unknown hardware", "UNKNOWN HARDWARE"),
        ({}, "unknown hardware", "UNKNOWN HARDWARE"),  # as 0.2 stored it
        ({"target": "cuda"}, "hardware", None),
        ({"described": True, "name": "llvmpipe (LLVM 15)"}, "real runtime, no hardware", "HOST"),
        ({"name": "SwiftShader Device"}, "real runtime, no hardware", "HOST"),
        ({"described": True, "emulated": True}, "emulated", "EMULATED"),
    ],
)
def test_only_a_described_device_is_hardware(make_run, fields, evidence, caveat):
    run = make_run(device=replace(PLUG_IN, **fields))
    assert run.device.evidence == evidence
    assert (view.describe_device(run.device).endswith(f"[{run.device.target}]")) == (not caveat)
    assert not caveat or caveat in terminal.render(run, None)
