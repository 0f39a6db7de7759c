"""Known failures that do not count against a run: reading them, and what each one covers."""

import datetime
import hashlib
import json
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Literal

from greenproof.records import manifest, specification
from greenproof.records.manifest import Manifest
from greenproof.records.runs import (
    Check,
    Run,
    Status,
    Waiver,
    WaiverState,
    WaiverUse,
    manifest_of,
)
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import counted, listed, printable

MOST_WAIVERS = 200
LONGEST_PATTERN = 200
WIDEST_PATTERN = 50  # checks

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12}){0,7}"
_CLAUSE = re.compile(rf"({'|'.join(_COMPARISONS)})? ?v?({_NUMBER})(?:\.[*x]|\+[\w.]+)?")


@dataclass
class _File:
    schema: Literal[1] = 1
    waiver: list[Waiver] = field(default_factory=list)


@lru_cache(maxsize=4096)
def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def matches(pattern: str, name: str) -> bool:
    """Only * is special, since check ids hold brackets. Letter case and spacing do not count."""
    return fnmatchcase(_folded(name), _folded(pattern).replace("[", "[[]").replace("?", "[?]"))


def _clauses(versions: str) -> list[tuple[str, list[int]]] | None:
    found = [_CLAUSE.fullmatch(" ".join(clause.split())) for clause in versions.split(",")]
    clauses = [(each[1] or "==", [*map(int, each[2].split("."))]) for each in found if each]
    return clauses if len(clauses) == len(found) else None


def in_range(versions: str, version: object) -> bool:
    """Compared on as many parts as a bound gives, so that ==2.13 and <=2.13 admit 2.13.1."""
    clauses = _clauses(versions)
    number = re.search(rf"(?<![\w.])v?({_NUMBER})", str(version))
    if not clauses or not number:
        return False
    parts = [*map(int, number[1].split(".")), *[0] * 8]
    return all(_COMPARISONS[sign](parts[: len(bound)], bound) for sign, bound in clauses)


def _pattern_objection(pattern: str, known: Manifest) -> str | None:
    if not 0 < len(pattern.strip()) <= LONGEST_PATTERN:
        return f"check must be a check's id, or a pattern of up to {LONGEST_PATTERN} characters"
    covered = [entry for entry in known.checks if matches(pattern, entry.id)]
    spared = {entry.group for entry in known.checks if not matches(pattern, entry.id)}
    identity = [
        entry.id
        for entry in covered
        if specification.requirement(entry.requirement).is_bit_identity
    ]
    too_many = len(covered) > WIDEST_PATTERN
    if identity and not too_many:
        return f"it covers {identity[0]}, and the CPU branch's bit identity cannot be waived"
    if too_many or any(entry.group not in spared for entry in covered):
        return (
            f"it is a catch-all, covering {len(covered)} checks. A pattern may cover up to "
            f"{WIDEST_PATTERN}, and no whole group. Name the op or the case: ops.accuracy[cos-*]"
        )
    return None


def objection(waiver: Waiver, known: Manifest) -> str | None:
    """Why a waiver is not admissible, whatever the run."""
    if found := _pattern_objection(waiver.check, known):
        return found
    if not any(map(str.isalnum, waiver.device)) or len(waiver.device) > LONGEST_PATTERN:
        return "device must name a device, such as cuda or NVIDIA H100*, and not be a catch-all"
    ranges = [each for each in (waiver.torch_version, waiver.driver_version) if each is not None]
    if not ranges:
        return 'it needs a torch_version or a driver_version, such as ">=2.10, <2.14"'
    if unreadable := [each for each in ranges if not _clauses(each)]:
        return f'{unreadable[0]!r:.60} is not a version range such as ">=2.10, <2.14"'
    if waiver.max_times_limit is not None and waiver.max_times_limit <= 1:
        return "max_times_limit must be over 1: it is the largest error, as a multiple of the limit"
    if not printable(waiver.reason):
        return "reason is empty"
    if not re.fullmatch(r"(?i)https?://[^\s/]\S*", waiver.link.strip()):
        return "link must be the address of a bug report, starting with https://"
    return None


def read(path: Path) -> tuple[Waiver, ...]:
    waivers = files.read_toml(_File, path).waiver
    if len(waivers) > MOST_WAIVERS:
        raise CommandError(f"{path} has {len(waivers)} waivers, and the limit is {MOST_WAIVERS}.")
    for number, waiver in enumerate(waivers, start=1):
        known = (manifest.load(specification.VERSION, suite) for suite in SUITES)
        if found := next(filter(None, (objection(waiver, each) for each in known)), None):
            raise CommandError(f"{path}: waiver {number} ({waiver.check:.80}) is refused: {found}.")
    return tuple(waivers)


def for_suite(waivers: Sequence[Waiver], suite: str) -> tuple[Waiver, ...]:
    """One file serves all suites. A waiver that fits none stays, to be reported as unmatched."""

    def fits(waiver: Waiver, name: str) -> bool:
        return bool(covered_checks([waiver], manifest.load(specification.VERSION, name)))

    return tuple(w for w in waivers if fits(w, suite) or not any(fits(w, s) for s in SUITES))


def to_toml(waivers: Sequence[Waiver]) -> str:
    lines = ["schema = 1"]
    for waiver in waivers:
        lines += ["", "[[waiver]]"]
        for key, value in files.plain(waiver).items():
            plain = value if isinstance(value, float) else printable(value)
            lines.append(f"{key} = {json.dumps(plain, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def _out_of_scope(waiver: Waiver, run: Run) -> str | None:
    device = run.device
    if not any(matches(waiver.device, name) for name in (device.target, device.name)):
        return f"it is for {waiver.device}, and this is {device.target} ({device.name})"
    for what, versions, version in (
        ("torch", waiver.torch_version, run.environment.get("torch")),
        ("driver", waiver.driver_version, device.facts.get("driver")),
    ):
        if versions is not None and not in_range(versions, version):
            return f"it is for {what} {versions}, and this run reports {version or 'none'}"
    return None


def _barred(waiver: Waiver, run: Run, known: Manifest, day: str) -> WaiverState | None:
    """Why a waiver does not count in this run, whatever the other waivers are."""
    if waiver.expires.isoformat() < day:
        return "expired"
    if _out_of_scope(waiver, run):
        return "out-of-scope"
    if known.longest_waiver_days is None:
        return None
    first_day = waiver.expires.toordinal() - known.longest_waiver_days
    is_early = day < datetime.date.fromordinal(max(first_day, 1)).isoformat()
    return "too-long" if is_early else None


def covered_checks(waivers: Sequence[Waiver], known: Manifest) -> int:
    return sum(any(matches(waiver.check, entry.id) for waiver in waivers) for entry in known.checks)


def _is_under_the_ceiling(waiver: Waiver, check: Check) -> bool:
    return waiver.max_times_limit is None or check.times_limit <= waiver.max_times_limit


def _use(waiver: Waiver, run: Run) -> WaiverUse:
    covered = [check for check in run.checks if matches(waiver.check, check.id)]
    pending = any(matches(waiver.check, check_id) for check_id in run.not_run)
    waived = [
        check.id for check in covered if check.waivable and _is_under_the_ceiling(waiver, check)
    ]
    if waived:
        return WaiverUse(waiver, "used", waived)
    if pending or any(check.failed for check in covered):
        return WaiverUse(waiver, "idle")
    return WaiverUse(waiver, "unneeded" if covered else "unmatched")


def _unwaived(check: Check) -> Status:
    return check.status if check.status != "waived" else "missing" if check.missing else "fail"


def apply(waivers: Sequence[Waiver], run: Run, on: datetime.date | None = None) -> Run:
    """The run with exactly those failures waived that these waivers cover on its date, or `on`."""
    known, day = manifest_of(run), on.isoformat() if on else run.end[:10]
    bars = [_barred(waiver, run, known, day) for waiver in waivers]
    in_force = [waiver for waiver, bar in zip(waivers, bars, strict=True) if not bar]
    if known.most_waived_checks and covered_checks(in_force, known) > known.most_waived_checks:
        bars = [bar or "too-wide" for bar in bars]
    uses = [
        WaiverUse(w, bar) if bar else _use(w, run) for w, bar in zip(waivers, bars, strict=True)
    ]
    waived = {check_id for use in uses for check_id in use.waived}
    checks = [
        replace(check, status="waived" if check.id in waived else _unwaived(check))
        for check in run.checks
    ]
    return replace(run, checks=checks, waivers=uses)


def outcome(use: WaiverUse, run: Run) -> str:
    """What became of a waiver, and what to do about it."""
    covered = [c for c in run.checks if c.waivable and matches(use.waiver.check, c.id)]
    above = [check.id for check in covered if not _is_under_the_ceiling(use.waiver, check)]
    excess = above and listed(f"PAST ITS CEILING of {use.waiver.max_times_limit:g}", above)
    match use.state:
        case "used":
            effect = f"waives {counted(len(use.waived), 'check')} until {use.waiver.expires}"
            return f"{effect}; {excess}" if excess else effect
        case "idle" if excess:
            return f"waives nothing; {excess}"
        case "expired":
            return f"EXPIRED on {use.waiver.expires}, so it waives nothing. Renew or remove it."
        case "out-of-scope":
            return f"does not apply: {_out_of_scope(use.waiver, run)}"
        case "too-long":
            return (
                f"waives nothing: {use.waiver.expires} is more than "
                f"{specification.LONGEST_WAIVER_DAYS} days after the run. Give an earlier expiry."
            )
        case "too-wide":
            return (
                "waives nothing: together, the waivers cover more than "
                f"{specification.MOST_WAIVED_CHECKS} checks. Narrow them to those that fail."
            )
        case "unneeded":
            return "no longer needed: nothing that it covers failed in this run"
        case "idle" if any(c.failed and matches(use.waiver.check, c.id) for c in run.checks):
            return "waives nothing: an error cannot be waived"
        case "idle":
            return "waives nothing: not all of its checks ran"
    meant = files.nearest(use.waiver.check, [*(c.id for c in run.checks), *run.not_run])
    hint = f"; the nearest is {meant}" if meant else ""
    return f"unmatched: the {run.profile} profile has no such check{hint}"


def lapsed(run: Run, today: datetime.date) -> list[Waiver]:
    """Waivers that the verdict rests on, and that have expired since."""
    return [use.waiver for use in run.waivers if use.waived and use.waiver.expires < today]


def digest(waivers: Sequence[Waiver]) -> str:
    return hashlib.sha256(files.encoded(to_toml(waivers))).hexdigest()[:8] if waivers else ""
