"""When a new result may take the place of an earlier one, with no work and no failure lost."""

import re
from dataclasses import replace

from greenproof.records import shadows
from greenproof.records.runs import Run
from greenproof.records.selftests import Selftest
from greenproof.records.shadows import Shadowed
from greenproof.records.timings import Timings

Result = Run | Shadowed | Timings | Selftest


def work(result: Result) -> set[tuple[object, ...]]:
    if isinstance(result, Selftest):
        return {(trial.name,) for trial in result.trials}
    if isinstance(result, Shadowed):  # one that found nothing and did not finish is worth nothing
        faults = {(op.name,) for op in result.having("wrong") + result.having("imprecise")}
        events = {(event.op, event.cause) for event in result.nonfinite}
        found = {*faults, *events, *([] if result.partial else [()])}
        return {(*_scope(result), *each) for each in found}
    device = result.device.target, result.device.name
    if isinstance(result, Timings):
        tried = ((case, [*case.seconds, *case.wrong, *case.failed]) for case in result.cases)
        return {(*device, c.benchmark, c.size, each) for c, variants in tried for each in variants}
    # The ops suite's checks have one id in both profiles, and try more in the full one.
    profiles = {"quick", result.profile if result.covers == "ops" else "quick"}
    return {
        (*device, result.subject, check.id, result.seed if check.seed is None else check.seed, each)
        for check in result.checks
        for each in profiles
    }


def _scope(result: Result) -> tuple[object, ...]:
    """What it is a result of."""
    if isinstance(result, Selftest):
        return ()
    device = result.device.target, result.device.name
    if isinstance(result, Run):
        return *device, result.subject, result.covers
    return *device, result.program if isinstance(result, Shadowed) else None


def is_partial(result: Result) -> bool:
    return bool(result.partial or (isinstance(result, Timings) and result.omitted))


def has_failed(result: Result) -> bool:
    if isinstance(result, Run):
        return any(check.failed for check in result.checks)
    return isinstance(result, Timings) and bool(result.faults)


def _findings(result: Shadowed) -> list[object]:
    wrong = ((op.name, op.worst and op.worst.operands) for op in result.having("wrong"))
    return [*wrong, *((event.call, event.origin) for event in result.nonfinite)]


def _only_failures(timings: Timings) -> Timings:
    return replace(timings, cases=[replace(case, seconds={}) for case in timings.cases])


def _cards(result: Run | Timings) -> set[str]:
    """Their indices, among those of one model."""
    merged = result.merged_devices if isinstance(result, Run) else None
    requests = merged or [result.requested_device or ""]
    return {next(iter(re.findall(r":(\d+)", each)), "0") for each in requests}


def leaves_out_a_failure(new: Result, earlier: Result) -> bool:
    """As a quick run does after a full one, if what failed is not in the quick profile."""
    if isinstance(earlier, Shadowed) and isinstance(new, Shadowed):
        # Nothing shows that a program made the same calls again, unless they failed again.
        return any(call not in _findings(new) for call in _findings(earlier))
    if isinstance(earlier, Run) and isinstance(new, Run):
        # It may have passed a check before the other run saw it fail.
        is_later = new.start >= earlier.end
        is_a_retry = is_later and _cards(new) >= _cards(earlier)
        left_out = {check.id for check in earlier.checks if check.was_left_out}
        retried = [
            check
            for check in new.checks
            if check.has_missed or (is_a_retry and check.status != "unsupported")
            if not check.was_left_out or check.id in left_out
        ]
        earlier = replace(earlier, checks=[check for check in earlier.checks if check.has_missed])
        new = replace(new, checks=retried)
    elif isinstance(earlier, Timings) and isinstance(new, Timings):
        is_a_retry = new.date >= earlier.date and _cards(new) >= _cards(earlier)
        new = new if is_a_retry else _only_failures(new)
        earlier = _only_failures(earlier)
    else:
        return False
    return not work(earlier) <= work(new)


def _lost_children(result: Result) -> set[str]:
    gaps = result.unseen if isinstance(result, Shadowed) else []
    return {gap.reason for gap in gaps if gap.name == shadows.CHILD_PROCESSES}


def supersedes(new: Result, earlier: Result) -> bool:
    """A whole result yields to a whole one of its scope, and a partial one to a repeat of it."""
    if is_partial(earlier):
        # Timings that their budget trimmed have still finished.
        is_comparable = work(earlier) <= work(new) and bool(earlier.partial or not new.partial)
    else:
        is_whole = not (is_partial(new) or _lost_children(new) - _lost_children(earlier))
        is_comparable = is_whole and _scope(new) == _scope(earlier)
    return is_comparable and not leaves_out_a_failure(new, earlier)


def repeats(new: Result, earlier: Result) -> bool:
    """Whether it also has all of the earlier one's work, as a quick run lacks a full one's."""
    return supersedes(new, earlier) and work(earlier) <= work(new)
