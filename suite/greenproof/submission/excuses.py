"""Whether a run's own account of its device bears out an `unsupported`."""

from typing import Any

from greenproof import waivers
from greenproof.results import Run

_NOT_RECORDED = ("digests", "fallback-reports", "whole-linear")


def _table(holder: dict[str, Any], key: str) -> dict[str, Any]:
    found = holder.get(key)
    return found if isinstance(found, dict) else {}


def lacks(run: Run, need: str) -> bool | None:
    """None where the run cannot tell."""
    device, can = run.device, _table(run.observed, "capabilities")
    is_host = device.target == device.type == "cpu"
    if need in _NOT_RECORDED:
        return None
    if need in ("host", "accelerator"):
        return is_host != (need == "host")
    if need == "sync-debug-mode":
        return False if device.type == "cuda" else None
    if need == "fp32_precision":  # builds between two releases may go either way
        return False if waivers.in_range(">=2.10", run.environment.get("torch")) else None
    if not can:  # the check that records them did not finish, so no pass can rest on this
        return False if run.verdict.startswith("conformant") else None
    if need == "half":
        return not can.get("float16") and can.get("bfloat16") == "absent"
    value = (can | _table(can, "linear_algebra")).get(need)
    return value in (False, "absent", "float32", "missing")
