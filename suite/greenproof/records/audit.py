"""The one way to a verdict: a run's statuses and verdict, recomputed from its manifest.

`run`, `show`, `compare`, `report` and `verify` all go through `objections`.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from greenproof.records import kept_calls, manifest, runs, specification, waivers
from greenproof.records.manifest import ListedCheck, Manifest
from greenproof.records.runs import Check, Run
from greenproof.records.shadows import Shadowed
from greenproof.records.specification import Level
from greenproof.support.settings import PROFILES
from greenproof.support.statuses import SEVERITY
from greenproof.support.text import counted, listed

_FIRST = "1.0"  # its runs have no digests of their code, and hold any subject to greenfit's bits
_BEFORE_CAPABILITIES = (_FIRST, "1.1")  # their runs record only part of what was found
_STRICT_DEVICES = {"cuda", "mps", "rocm", "sim-cuda", "sim-mps"}
_AN_ERRORS_DETAIL = re.compile(
    r"^(the worker (was|exited)|no answer within|[\w.]+\(.*\) raised \w+:) |\(at \S+:\d+\)$"
)


def _is_date(text: str) -> bool:
    """As `provenance.now` writes it, since expiry is decided by comparing such texts."""
    try:
        return datetime.strptime(text, runs.DATE).isoformat() + "Z" == text
    except ValueError:
        return False


def _labels(run: Run, known: Manifest) -> Iterator[str]:
    device, choices = run.device, run.observed.get("choices")
    names = {device.type, device.target, run.requested_device.lower().partition(":")[0]}
    if run.profile not in PROFILES:
        yield f"there is no profile {run.profile!r:.40}"
    if not _is_date(run.date):
        yield f"{run.date!r:.40} is not the date of a run"
    # A run that is interrupted before its first check may not have its fingerprint yet.
    needs_fingerprint = run.checks and known.specification != _FIRST
    if run.suite.limits != known.limits and (run.suite.limits or needs_fingerprint):
        yield f"the run's limit formulas are not those of specification {known.specification}"
    if isinstance(choices, dict) and run.subject == runs.REFERENCE_SUBJECT:
        names.add(str(choices.get("backend")))
    if (strict := names & _STRICT_DEVICES) and Level.RESIDENT.is_advisory(device.backend):
        yield (
            f"the backend is given as {device.backend!r:.40} in a run on {min(strict)}, "
            "which would make residency advisory"
        )
    if names & {"sim", "sim-cuda", "sim-mps"} and not device.emulated:
        yield "the device is the emulator, and is not labelled as emulated"
    if "lazy" in names and not device.on_host:
        yield "the device computes on the host, and is not labelled so"


def _observed_lack(run: Run, need: str) -> bool | None:
    """For a run of specification 1.0 or 1.1. None where it cannot tell."""
    if need in ("digests", "fallback-reports", "whole-linear", "sync-debug-mode", "fp32_precision"):
        return None
    if not (isinstance(can := run.observed.get("capabilities"), dict) and can):
        # The check that records them did not finish, so no pass can rest on this.
        return False if run.verdict.startswith("conformant") else None
    if need == "half":
        return not can.get("float16") and can.get("bfloat16") == "absent"
    places = can.get("linear_algebra")
    value = (can | places if isinstance(places, dict) else can).get(need)
    return value in (False, "absent", "float32", "missing")


def _lacks(run: Run, need: str) -> bool | None:
    if need in ("host", "accelerator"):
        return (run.device.target == run.device.type == "cpu") != (need == "host")
    if need == "sync-debug-mode" and run.device.type == "cuda":
        return False
    if need == "fp32_precision" and waivers.in_range(">=2.10", run.environment.get("torch")):
        return False
    # Today's knowledge of a stack holds for older runs too, which took a crash for absence.
    guaranteed = manifest.load(specification.VERSION).guaranteed
    if any(need in guaranteed.get(name, ()) for name in (run.device.target, run.device.type)):
        return False
    if run.specification in _BEFORE_CAPABILITIES:
        return _observed_lack(run, need)
    return any(each.name == need and each.is_lacking for each in run.capabilities)


def _capabilities(run: Run) -> Iterator[str]:
    """Another attempt may have met a worse fault in a probe than its check did."""
    statuses = {check.id: check.status for check in run.checks}
    for each in run.capabilities:
        status = statuses.get(f"probes.feature[{each.name}]")
        if each.is_broken and status == "pass":
            yield f"the probe of {each.name:.40} failed, and its check is marked as passed"
        if each.outcome == "error" and status == "waived":
            yield f"the probe of {each.name:.40} raised or crashed, and its check is waived"


def _completeness(run: Run, expected: dict[str, ListedCheck]) -> Iterator[str]:
    seen = Counter([*(check.id for check in run.checks), *run.not_run])
    for what, names in (
        ("missing", [name for name in expected if name not in seen]),
        ("duplicate", [name for name, times in seen.items() if times > 1]),
        ("unknown", [name for name in seen if name not in expected]),
    ):
        if names:
            yield listed(counted(len(names), f"{what} check"), names)


def _measurement(check: Check, entry: ListedCheck) -> Iterator[str]:
    if check.limit is not None and check.limit != entry.limit:
        loosened = entry.limit is not None and check.limit > entry.limit
        yield "a loosened limit" if loosened else "a limit that the manifest does not have"
    if (check.measured is None) != (check.limit is None) or (check.measured or 0) < 0:
        yield "a measurement that no check gives"
    if check.measured is None:
        if check.status == "pass" and entry.limit is not None and not entry.may_refuse:
            yield "a pass without its measurement"
    elif check.status == "unsupported":
        yield "unsupported, yet measured"
    elif check.status != "pass" and not check.exceeds:
        yield "not passed, yet measured within its limit"
    elif check.status == "pass" and replace(check, limit=entry.limit).exceeds:
        yield "a pass that is over its limit"


def _kept_call(check: Check, run: Run) -> Iterator[str]:
    if not (call := check.kept):
        return
    if call.policy == "collective" or (call.policy == "default" and run.covers == "core"):
        yield "a kept call that was judged by laxer limits than its suite's"
    if call.is_undersampled or (call.sample and run.covers == "core"):
        yield "a kept call that was judged on a smaller sample than its suite's"
    is_excused = check.status == "warn" and check.rule.has_two_limits
    is_missed = check.status in ("pass", "unsupported") or (is_excused and call.status == "wrong")
    if call.status != "right" and is_missed:
        yield "a status that its kept call contradicts"
    is_comparable = call.status != "imprecise" and not check.rule.has_oracle
    share = math.inf if check.share is None else check.share
    if is_comparable and call.share > share and not kept_calls.agree(call.share, share):
        yield "a measurement that its kept call exceeds"


def _may_warn(entry: ListedCheck, level: Level, run: Run) -> bool:
    has_two_limits = specification.requirement(entry.requirement).has_two_limits
    return has_two_limits or level.is_advisory(run.device.backend)


def _status(check: Check, entry: ListedCheck, level: Level, run: Run) -> Iterator[str]:
    lacking = [_lacks(run, need) for need in entry.needs or ()]
    left_out = check.status == "unsupported" and runs.may_leave_out(run.subject, entry.requirement)
    if check.requirement != entry.requirement:
        yield "filed under another requirement"
    if check.not_offered and not left_out:
        yield "marked as not offered, which cannot excuse it"
    foreign = run.subject != runs.REFERENCE_SUBJECT and run.specification != _FIRST
    if foreign and check.rule.reference_only and check.status == "pass":
        yield "a pass that only greenfit can have, in a run of another subject"
    if check.status == "fail" and level.is_advisory(run.device.backend):
        yield "an advisory check marked as failed"
    if check.status == "warn" and not _may_warn(entry, level, run):
        yield "a required check marked as advisory"
    if check.status in ("fail", "warn", "waived") and _AN_ERRORS_DETAIL.search(check.detail or ""):
        yield f"an error marked as {check.status}"
    if check.status != "waived" and (check.status == "missing") != bool(check.missing):
        yield "only half marked as missing an op"
    if check.missing and (check.measured is not None or not check.cause):
        yield "marked as missing an op, yet measured or without its name"
    if check.status == "pass" and (check.detail or any(lacking)):
        yield "a pass with a failure's explanation, or of something that the device lacks"
    if check.status in ("pass", "unsupported") and (check.cause or check.reproducer):
        yield f"marked as {check.status}, with a failure's cause or reproducer"
    # An unsupported required check makes the verdict incomplete, and needs no objection here.
    excused = check.not_offered or level is Level.REQUIRED
    if check.status == "unsupported" and not excused and all(each is False for each in lacking):
        yield "unsupported, although the device lacks nothing that it needs"


def _waivers(run: Run, known: Manifest) -> Iterator[str]:
    for number, use in enumerate(run.waivers, start=1):
        if objection := waivers.objection(use.waiver, known):
            yield f"waiver {number} is not admissible: {objection}"
    if any(use.waived for use in run.waivers):  # older versions had no cap of their own
        in_force = [use.waiver for use in run.waivers if use.state in ("used", "unneeded", "idle")]
        if (covered := waivers.covered_checks(in_force, known)) > specification.MOST_WAIVED_CHECKS:
            yield f"its waivers cover {covered} checks, which is too many for a pass"


def _recomputed(run: Run, known: Manifest) -> Run:
    """The run as its measurements, its waivers and the manifest have it."""
    expected, levels = known.of_profile(run.profile), known.levels

    def recomputed(check: Check) -> Check:
        entry = expected[check.id]
        if check.requirement != entry.requirement or check.limit not in (None, entry.limit):
            check = replace(check, requirement=entry.requirement, limit=entry.limit)
        if check.status == "warn" and _may_warn(entry, levels[entry.requirement], run):
            return check
        if check.status == "warn" or (check.exceeds and check.status != "error"):
            advisory = levels[entry.requirement].is_advisory(run.device.backend)
            return replace(check, status="warn" if advisory else "fail")
        return check

    checks = {check.id: recomputed(check) for check in run.checks if check.id in expected}
    again = replace(
        run, checks=[*checks.values()], not_run=[n for n in expected if n not in checks]
    )
    admitted = [use.waiver for use in run.waivers if not waivers.objection(use.waiver, known)]
    again = waivers.apply(admitted, again)
    return replace(again, verdict=runs.verdict(again))


def objections(run: Run, known: Manifest) -> list[str]:
    """Every way in which the run differs from one that the suite could have written."""
    if len(run.waivers) > waivers.MOST_WAIVERS:
        return [f"it has more than {waivers.MOST_WAIVERS} waivers"]
    expected, levels = known.of_profile(run.profile), known.levels
    again = _recomputed(run, known)
    statuses = {check.id: check.status for check in again.checks}
    faults: dict[str, list[str]] = defaultdict(list)
    for check in run.checks:
        if entry := expected.get(check.id):
            level = levels[entry.requirement]
            of_its_status = _status(check, entry, level, run)
            for fault in (*_measurement(check, entry), *of_its_status, *_kept_call(check, run)):
                faults[fault].append(check.id)
            if check.status == "waived" != statuses[check.id]:
                faults["waived, with no waiver that can cover it"].append(check.id)
    found = [
        *_labels(run, known),
        *_completeness(run, expected),
        *_capabilities(run),
        *_waivers(run, known),
    ]
    found += [listed(fault, names) for fault, names in faults.items()]
    if run.missing_ops != runs.missing_ops(run):
        found.append("its list of missing ops is not that of its checks")
    if not found and again.waivers != run.waivers:
        found.append("the waivers did not have the effects that the run records")
    if again.verdict != run.verdict:
        found.append(f"the verdict is given as {run.verdict}, and the checks say {again.verdict}")
    return list(dict.fromkeys([*(run.objections or ()), *found]))


def _of_a_shadow(record: Shadowed) -> Iterator[str]:
    for op in record.ops:
        counted_as = "wrong" if op.wrong else "imprecise" if op.imprecise else "right"
        is_over = op.status == "right" and op.worst and op.worst.share > 1
        if op.status != (counted_as if op.judged else "unjudged") or is_over:
            yield f"the status of {op.name:.80} is not that of its calls"
        if op.calls != op.judged + op.repeats + op.skipped or op.skipped != sum(
            op.reasons.values()
        ):
            yield f"the calls of {op.name:.80} do not add up"
        if op.kept and SEVERITY.index(op.kept.status) > SEVERITY.index(op.status):
            yield f"the status of {op.name:.80} is better than that of its kept call"
        if op.kept and op.kept.is_undersampled:
            yield f"the kept call of {op.name:.80} was judged on too small a sample"


def objections_to(result: Run | Shadowed) -> list[str]:
    if isinstance(result, Run):
        return objections(result, runs.manifest_of(result))
    return [*_of_a_shadow(result)]


def judged(run: Run) -> Run:
    """The run with the verdict that it has earned: with any objection, that is never a pass."""
    known = runs.manifest_of(run)
    if not (found := objections(run, known)):
        return run
    has_failed = "not-conformant" in (run.verdict, _recomputed(run, known).verdict)
    return replace(run, verdict="not-conformant" if has_failed else "incomplete", objections=found)


def read_run(path: Path) -> Run:
    return judged(runs.parse_run(path))
