"""A run in brief: each requirement's status, and the most of its limit that each op used."""

import re
from collections import defaultdict
from typing import Literal, get_args

from greenproof.records import runs
from greenproof.records.runs import Check, Run

Standing = Literal["fail", "incomplete", "waived", "warn", "pass", "unsupported"]  # the worst first
OFF_THE_SCALE = 1e9  # also for a failure that has no measurement
_OP = re.compile(r"(?:ops\.(?:accuracy|nonfinite|other_type)|aten\.\w+)\[([^-\]]+)")


def op_of(check_id: str) -> str | None:
    found = _OP.match(check_id)
    return found[1] if found else None


def _share(check: Check) -> float | None:
    if check.status in ("fail", "error", "waived") and not (check.exceeds or check.missing):
        return OFF_THE_SCALE
    if check.share is None or (check.rule.is_count and not check.exceeds):
        return None
    rounded = float(f"{min(check.share, OFF_THE_SCALE):.3g}")
    return max(rounded, 1.01) if check.exceeds else rounded


def by_requirement(checks: list[Check]) -> dict[str, dict[str, float]]:
    """Then by op, or by the check's name where it is about no single op."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for check in checks:
        if (share := _share(check)) is not None:
            shares, name = found[check.requirement], op_of(check.id) or check.id.partition("[")[0]
            shares[name] = max(share, shares.get(name, 0))
    return dict(found)


def _standing(check: Check) -> Standing:
    if check.failed or (check.status == "pass" and check.exceeds):
        return "fail"
    match check.status:
        case "waived" | "warn" | "pass":
            return check.status
    return "unsupported"


def standings(run: Run) -> dict[str, Standing]:
    """Each requirement stands as its worst check does."""
    lacking = {*run.not_run, *(check.id for check in runs.unmet(run))}
    found: dict[str, set[Standing]] = defaultdict(set)
    for check in run.checks:
        found[check.requirement].add(_standing(check))
    for entry in runs.manifest_of(run).checks:
        if entry.id in lacking:
            found[entry.requirement].add("incomplete")
    return {number: min(each, key=get_args(Standing).index) for number, each in found.items()}
