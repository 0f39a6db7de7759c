"""A run's record, as `run.json` holds it, and the verdict that follows from it."""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from greenproof import files, specification
from greenproof.errors import CommandError, Exit
from greenproof.specification import REQUIREMENTS, Level

SCHEMA = 1
REFERENCE_SUBJECT = "greenfit"
# Strict JSON has no infinity. This stands for NaN, infinity, or an error where none is allowed.
UNBOUNDED = sys.float_info.max

Status = Literal["pass", "fail", "error", "warn", "unsupported", "waived"]
Verdict = Literal["conformant", "conformant-with-waivers", "not-conformant", "incomplete"]

EXIT_CODES = {
    "conformant": Exit.CONFORMANT,
    "conformant-with-waivers": Exit.CONFORMANT,
    "not-conformant": Exit.NOT_CONFORMANT,
    "incomplete": Exit.INCOMPLETE,
}


@dataclass
class Check:
    id: str
    requirement: str
    status: Status
    measured: float | None = None
    limit: float | None = None
    detail: str | None = None
    cause: str | None = None  # the op to blame
    reproducer: str | None = None  # relative to the run's folder
    seconds: float | None = None
    seed: int | None = None  # where it differs from the run's, after --soak
    not_offered: bool | None = None  # `unsupported` by the subject, not by the device

    @property
    def failed(self) -> bool:
        return self.status in ("fail", "error")

    @property
    def share(self) -> float | None:
        """How much of its limit a numeric check used."""
        if self.measured is None or self.limit is None:
            return None
        return self.measured / self.limit if self.limit else math.inf if self.measured else 0.0


@dataclass
class Device:
    type: str
    name: str
    emulated: bool
    target: str  # the name that selects it, such as "rocm" or "sim-mps"
    backend: str
    on_host: bool = False  # a real runtime, without the hardware
    facts: dict[str, Any] = field(default_factory=dict)
    quirks: dict[str, str] = field(default_factory=dict)


@dataclass
class Suite:
    version: str
    commit: str | None = None
    modified: bool | None = None


@dataclass(kw_only=True)
class Run:
    schema: Literal[1] = 1
    specification: str
    verdict: Verdict
    device: Device
    suite: Suite
    date: str
    seconds: float
    subject: str
    profile: str
    seed: int
    requested_device: str = "auto"
    imports: list[str] = field(default_factory=list)
    selection: str | None = None
    require_digests: bool = False
    stopped: str | None = None  # why the run ended early
    environment: dict[str, Any]
    observed: dict[str, Any] = field(default_factory=dict)
    not_run: list[str] = field(default_factory=list)
    checks: list[Check]


def unmet(run: Run) -> list[Check]:
    """Checks that came out `unsupported` although this run needed them."""

    def needed(requirement: str) -> bool:
        if requirement == specification.DIGESTS:
            return run.require_digests
        return requirement in REQUIREMENTS and REQUIREMENTS[requirement].level is Level.REQUIRED

    # Another implementation is judged on what it offers, provided that it offers something.
    judged = any(c.status != "unsupported" and c.requirement[:1] in "24" for c in run.checks)
    excused = run.subject != REFERENCE_SUBJECT and judged
    return [
        check
        for check in run.checks
        if check.status == "unsupported"
        and needed(check.requirement)
        and not (excused and check.not_offered)
    ]


def coverage(run: Run) -> str | None:
    """What a verdict on another implementation leaves out."""
    if run.subject == REFERENCE_SUBJECT:
        return None
    left_out = dict.fromkeys(c.requirement for c in run.checks if c.not_offered)
    judged = {c.requirement for c in run.checks if c.status != "unsupported"}
    gaps = [number + " (in part)" * (number in judged) for number in left_out]
    if not gaps:
        return f"The verdict covers {run.subject} on every requirement."
    return f"The verdict covers what {run.subject} offers, and leaves out {', '.join(gaps)}."


def verdict(run: Run) -> Verdict:
    if any(check.failed for check in run.checks):
        return "not-conformant"
    if run.not_run or run.stopped or not run.checks or unmet(run):
        return "incomplete"
    waived = any(check.status == "waived" for check in run.checks)
    return "conformant-with-waivers" if waived else "conformant"


def read_run(path: Path) -> Run:
    run = files.read_record(Run, path, SCHEMA)
    if run.specification == specification.VERSION and run.verdict != verdict(run):
        raise CommandError(
            f"{path} is damaged: it says {run.verdict}, and its checks say {verdict(run)}. "
            "Restore it or produce it again."
        )
    return run
