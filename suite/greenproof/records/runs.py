"""A run's record, as `run.json` holds it, and the verdict that follows from it."""

import datetime
import math
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from greenproof.records import manifest, specification
from greenproof.records.kept_calls import KeptCall
from greenproof.records.specification import Level, Requirement
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.statuses import share_of_limit

SCHEMA = 1
DATE = "%Y-%m-%dT%H:%M:%SZ"  # the format of a stored date
REFERENCE_SUBJECT = "greenfit"
MOST_SHARDS = 256
# The evidence for the need "digests":
COMMITTED_DIGESTS, OWN_DIGESTS = "they are committed", "they are the runner's own"
STRAY_CRASH, FAILED_PROBE = "outside any check, ", "the probe of "  # in `Run.stopped`
# Strict JSON has no infinity. This stands for NaN, infinity, or an error where none is allowed.
UNBOUNDED = sys.float_info.max
# An error is loud, so it ranks below a silently wrong result, and above a loss of the last digits.
_SEVERITY_OF_AN_ERROR = 1e-3

Status = Literal["pass", "fail", "error", "warn", "missing", "unsupported", "waived"]
Verdict = Literal["conformant", "conformant-with-waivers", "not-conformant", "incomplete"]
WaiverState = Literal[
    "used", "unneeded", "expired", "unmatched", "out-of-scope", "idle", "too-long", "too-wide"
]
Outcome = Literal["works", "host-fallback", "narrowed", "absent", "wrong", "error"]
Evidence = Literal["hardware", "unknown hardware", "real runtime, no hardware", "emulated"]

_SOFTWARE_RENDERER = re.compile(
    r"llvmpipe|lavapipe|softpipe|swiftshader|basic render driver|\bwarp\b|software (raster|render)",
    re.IGNORECASE,
)
_BUILT_IN = ("cpu", "cuda", "rocm", "mps", "xpu", "npu", "mlu", "tpu", "xla", "lazy")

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
    card: str | None = None  # that of its shard or sitting, where it differs from the run's
    seed: int | None = None  # where it differs from the run's, after --soak
    not_offered: bool | None = None  # `unsupported` by the subject, not by the device
    hint: str | None = None  # a known fault that the miss resembles
    missing: bool | None = None  # the device lacks the op `cause`; this outlasts a waiver
    op_schema: str | None = None  # of the missing overload
    op_types: list[str] | None = None  # in which it was refused
    relative_error: float | None = None  # of a wrong result; 1 stands for 100% or more
    also_wrong: dict[str, float] | None = None  # other ops than the cause, with their shares
    further_failure: str | None = None  # after the measured miss, and of unknown size
    further_error: bool | None = None  # that failure was an error, which no waiver excuses
    crashed: bool | None = None  # the error ended its worker, or hung it
    output: str | None = None  # the end of what the backend printed
    kept: KeptCall | None = None

    @property
    def rule(self) -> Requirement:
        return specification.requirement(self.requirement)

    @property
    def failed(self) -> bool:
        is_needed = self.status == "missing" and not self.rule.may_be_missing
        return self.status in ("fail", "error") or is_needed

    @property
    def has_missed(self) -> bool:
        """A waiver does not end a failure."""
        return self.failed or self.status == "waived"

    @property
    def was_left_out(self) -> bool:
        """Since the device lacks its op, or something else that it needs."""
        return bool(self.missing) or self.status in ("missing", "unsupported")

    @property
    def exceeds(self) -> bool:
        return self.measured is not None and self.limit is not None and self.measured > self.limit

    @property
    def severity(self) -> float:
        """For ranking misses: a relative error. One of unknown size counts as the largest."""
        if self.status == "error":
            return _SEVERITY_OF_AN_ERROR
        return 1.0 if self.relative_error is None else self.relative_error

    @property
    def waivable(self) -> bool:
        is_a_miss = self.status == "waived" or (self.failed and self.status != "error")
        return is_a_miss and not (self.further_error or self.rule.is_bit_identity)

    @property
    def share(self) -> float | None:
        """How much of its limit a numeric check used."""
        if self.measured is None or self.limit is None:
            return None
        return share_of_limit(self.measured, self.limit)

    @property
    def times_limit(self) -> float:
        """Of a failure. One of unknown size may be of any size."""
        is_known = self.exceeds and self.measured != UNBOUNDED and not self.further_failure
        return (is_known and self.share) or math.inf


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
    described: bool | None = None  # by a `Vendor`; None in a result from before 0.3

    @property
    def is_software_renderer(self) -> bool:
        return bool(_SOFTWARE_RENDERER.search(self.name))

    @property
    def evidence(self) -> Evidence:
        """What a result on it says about hardware. Only a description can vouch for some."""
        if self.emulated:
            return "emulated"
        if self.on_host or self.is_software_renderer:
            return "real runtime, no hardware"
        seems_described = self.target in _BUILT_IN or self.facts or self.quirks
        is_described = seems_described if self.described is None else self.described
        return "hardware" if is_described else "unknown hardware"


@dataclass
class SettledNeed:
    """What was found, once for a whole run, about one thing that checks may need."""

    name: str
    outcome: Outcome
    evidence: str
    crashed: bool | None = None  # the probe ended its worker, or hung it

    @property
    def is_broken(self) -> bool:
        return self.outcome in ("wrong", "error")

    @property
    def severity(self) -> int:
        """It rises from a sound probe, through a wrong one and one that raised, to a crash."""
        return self.is_broken + (self.outcome == "error") + bool(self.crashed)

    @property
    def is_lacking(self) -> bool:
        """A broken feature is not lacking: its checks run, and meet the fault."""
        return self.outcome in ("absent", "narrowed")


def worse_probe(first: SettledNeed, second: SettledNeed) -> SettledNeed:
    return second if second.severity > first.severity else first


@dataclass
class MissingOp:
    name: str
    checks: int  # that it blocks
    types: list[str] = field(default_factory=list)  # in which it was refused
    schemas: list[str] = field(default_factory=list)


@dataclass
class Suite:
    version: str
    commit: str | None = None
    modified: bool | None = None
    code: str | None = None  # digests of the source that ran, and of its limits
    limits: str | None = None


@dataclass(kw_only=True)
class Waiver:
    check: str
    device: str
    torch_version: str | None = None
    driver_version: str | None = None
    max_times_limit: float | None = None  # the largest error that it excuses
    reason: str
    link: str
    expires: datetime.date


@dataclass
class WaiverUse:
    """What became of a waiver in one run."""

    waiver: Waiver
    state: WaiverState
    waived: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    def __post_init__(self) -> None:
        if not 1 <= self.number <= self.count <= MOST_SHARDS:
            raise ValueError(f"a shard is K/N, with K from 1 to N, and N up to {MOST_SHARDS}")

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


@dataclass(kw_only=True)
class Run:
    schema: Literal[1] = 1
    specification: str
    verdict: Verdict
    covers: Literal["core", "ops", "models", "compiled"] = "core"  # the verdict's suite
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
    shard: Shard | None = None
    merged_shards: int | None = None
    merged_from: str | None = None  # when its first shard began
    merged_until: str | None = None  # when its last ended; `date` is when the first did
    resumed_from: str | None = None  # the date of its first sitting
    stopped: str | None = None  # why the run ended early
    environment: dict[str, Any]
    capabilities: list[SettledNeed] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    not_run: list[str] = field(default_factory=list)
    missing_ops: list[MissingOp] = field(default_factory=list)
    waivers: list[WaiverUse] = field(default_factory=list)
    objections: list[str] | None = None  # where it departs from its manifest
    checks: list[Check]

    @property
    def settings(self) -> Settings:
        """Those that repeat it."""
        device = self.device.target if self.requested_device == "auto" else self.requested_device
        imports = tuple(self.imports)
        return Settings(device, imports, self.subject, self.profile, self.seed, suite=self.covers)

    @property
    def card(self) -> str:
        return card_of(self.requested_device, self.environment)

    @property
    def is_whole(self) -> bool:
        return bool(self.checks) and not self.not_run

    @property
    def is_all_unsupported(self) -> bool:
        return {check.status for check in self.checks} == {"unsupported"}

    @property
    def start(self) -> str:
        """It is dated as it ends, to the second."""
        with suppress(ValueError, OverflowError):
            end = datetime.datetime.strptime(f"{self.date}+0000", f"{DATE}%z")
            start = (end - datetime.timedelta(seconds=max(self.seconds - 1, 0))).strftime(DATE)
            return self.merged_from or min(start, self.resumed_from or start)
        return self.date

    @property
    def end(self) -> str:
        return self.merged_until or self.date

    @property
    def has_an_unexplained_fault(self) -> bool:
        """One that no check answers for. It leaves the run incomplete, though all have run."""
        return any(each in (self.stopped or "") for each in (STRAY_CRASH, FAILED_PROBE))

    @property
    def partial(self) -> bool:
        """Narrowed, cut short or unable to judge. A soak can be cut short after every check."""
        return not self.is_whole or bool(self.stopped) or self.verdict == "incomplete"


def card_of(requested_device: str, environment: dict[str, Any]) -> str:
    """Which of a machine's devices of one model it is."""
    index = int(next(iter(re.findall(r":(\d{1,9})", requested_device)), 0))
    visible = environment.get("visible_cards")
    return str(visible[index] if isinstance(visible, list) and index < len(visible) else index)


def with_cards(checks: Iterable[Check], own: str, of_the_run: str) -> list[Check]:
    """Each names its card, unless that is the run's. Those that name none ran on `own`."""
    cards = ((check, check.card or own) for check in checks)
    return [replace(check, card=None if card == of_the_run else card) for check, card in cards]


def manifest_of(run: Run) -> manifest.Manifest:
    return manifest.load(run.specification, run.covers)


def missing_ops(run: Run) -> list[MissingOp]:
    """As its checks have them, those that block most first."""
    types = {entry.id: entry.type for entry in manifest_of(run).checks}
    found: dict[str, MissingOp] = {}
    for check in run.checks:
        if check.missing and check.cause:
            op = found.setdefault(check.cause, MissingOp(check.cause, 0))
            op.checks += 1
            refused = [cell] if (cell := types.get(check.id)) else check.op_types or []
            op.types = list(dict.fromkeys([*op.types, *refused]))
            op.schemas = list(dict.fromkeys(filter(None, [*op.schemas, check.op_schema])))
    return sorted(found.values(), key=lambda op: -op.checks)


def add_observed(observed: dict[str, Any], more: dict[str, Any]) -> None:
    for name, value in more.items():
        earlier = observed.get(name)
        observed[name] = sorted({*earlier, *value}) if isinstance(earlier, list) else value


def may_leave_out(subject: str, requirement: str) -> bool:
    """Whether `not_offered` can excuse a check."""
    return subject != REFERENCE_SUBJECT and specification.requirement(requirement).uses_subject


def lacks_digests(check: Check) -> bool:
    return check.status == "unsupported" and not check.not_offered and check.rule.uses_digests


def unmet(run: Run) -> list[Check]:
    """Checks that came out `unsupported` although this run needed them."""
    levels = manifest_of(run).levels
    # Another implementation is judged on what it offers, provided that it offers something.
    judged = any(c.status != "unsupported" and c.rule.has_oracle for c in run.checks)

    def needed(check: Check) -> bool:
        if check.not_offered:
            return not (judged and may_leave_out(run.subject, check.requirement))
        if check.rule.uses_digests:
            return run.require_digests
        return levels.get(check.requirement) is Level.REQUIRED

    return [check for check in run.checks if check.status == "unsupported" and needed(check)]


def verdict(run: Run) -> Verdict:
    covered = {check_id for use in run.waivers for check_id in use.waived}

    def counts_against(check: Check) -> bool:
        if check.status == "waived":
            return not (check.waivable and check.id in covered)
        return check.failed or (check.status == "pass" and check.exceeds)

    if any(map(counts_against, run.checks)):
        return "not-conformant"
    if run.is_all_unsupported or not run.is_whole or run.stopped or run.objections or unmet(run):
        return "incomplete"
    waived = any(check.status == "waived" for check in run.checks)
    return "conformant-with-waivers" if waived else "conformant"


def concluded(run: Run) -> Run:
    """With what follows from the checks that it has run, on its own card or on others."""
    run = replace(run, checks=with_cards(run.checks, run.card, run.card))
    return replace(run, missing_ops=missing_ops(run), verdict=verdict(run))


def parse_run(path: Path) -> Run:
    """The run as it is stored. Whatever acts on its verdict uses `audit.read_run`."""
    run = files.read_record(Run, path, SCHEMA)
    manifest_of(run)  # refuses one that this release does not know
    if run.verdict != (found := verdict(run)):
        raise CommandError(
            f"{path} is damaged: it says {run.verdict}, and its checks say {found}. "
            "Restore it or produce it again."
        )
    return run
