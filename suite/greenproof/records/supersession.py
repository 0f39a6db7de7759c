"""When a new result may take the place of an earlier one, with no work and no failure lost."""

from collections.abc import Iterable
from dataclasses import replace

from greenproof.records import shadows
from greenproof.records.runs import Check, Run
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
    judged = (check for check in result.checks if check.status != "unsupported")
    return {each for check in judged for each in _work_of(result, check)}


def _has_a_fault_outside_checks(run: Run) -> bool:
    """A run that ended early may not have reached the checks that bear a failed probe out."""
    has_a_failed_probe = any(need.is_broken for need in run.capabilities)
    return run.has_an_unexplained_fault or bool(run.stopped and has_a_failed_probe)


def is_empty(result: Result) -> bool:
    """It has judged nothing, and seen no fault. `merge` needs even such a shard."""
    if isinstance(result, Run) and result.shard and not result.stopped:
        return False
    return not (work(result) or (isinstance(result, Run) and _has_a_fault_outside_checks(result)))


def _work_of(run: Run, check: Check) -> set[tuple[object, ...]]:
    # The ops suite's checks have one id in both profiles, and try more in the full one.
    profiles = {"quick", run.profile if run.covers == "ops" else "quick"}
    scope = run.device.target, run.device.name, run.subject
    return {(*scope, check.id, run.seed if check.seed is None else check.seed, p) for p in profiles}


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


def _work_by_card(run: Run, checks: Iterable[Check]) -> set[tuple[object, ...]]:
    return {(check.card or run.card, *each) for check in checks for each in _work_of(run, check)}


def _leaves_out_a_miss(new: Run, earlier: Run) -> bool:
    is_later = new.start >= earlier.end  # or it may have passed a check before that failed
    failed = {check.id for check in earlier.checks if check.failed}
    left_out = {check.id for check in earlier.checks if check.was_left_out}

    def is_a_retry(check: Check) -> bool:
        is_as_bad = check.failed or (check.has_missed and check.id not in failed)
        was_tried = not check.was_left_out or check.id in left_out
        return was_tried and (is_as_bad or (is_later and check.status != "unsupported"))

    if _has_a_fault_outside_checks(earlier):  # which any of its checks may have set off
        is_repeated = _work_by_card(earlier, earlier.checks) <= _work_by_card(new, new.checks)
        is_alike = _scope(new) == _scope(earlier) and (earlier.checks or new.card == earlier.card)
        if not (is_later and is_repeated and is_alike):
            return True
    missed = _work_by_card(earlier, (check for check in earlier.checks if check.has_missed))
    return not missed <= _work_by_card(new, filter(is_a_retry, new.checks))


def leaves_out_a_failure(new: Result, earlier: Result) -> bool:
    """As a quick run does after a full one, if what failed is not in the quick profile."""
    if isinstance(earlier, Shadowed) and isinstance(new, Shadowed):
        # Nothing shows that a program made the same calls again, unless they failed again.
        return any(call not in _findings(new) for call in _findings(earlier))
    if isinstance(earlier, Run) and isinstance(new, Run):
        return _leaves_out_a_miss(new, earlier)
    if not (isinstance(earlier, Timings) and isinstance(new, Timings)):
        return False
    retried = work(new if new.date >= earlier.date else _only_failures(new))
    return not work(_only_failures(earlier)) <= (retried if new.card == earlier.card else set())


def _lost_processes(result: Result) -> set[str]:
    gaps = result.unseen if isinstance(result, Shadowed) else []
    return {gap.reason for gap in gaps if gap.name in (shadows.CHILD_PROCESSES, shadows.RANKS)}


def _has_finished(result: Result) -> bool:
    """As a narrowed run may have, a shard, or timings that their budget trimmed."""
    return not (result.stopped if isinstance(result, Run) else result.partial)


def _is_as_usable(new: Result, earlier: Result) -> bool:
    if not _has_finished(earlier):
        return True
    if isinstance(earlier, Run) and isinstance(new, Run) and new.partial:
        return _has_finished(new) and earlier.shard in (None, new.shard)  # which `merge` needs
    return _has_finished(new)


def supersedes(new: Result, earlier: Result) -> bool:
    """A whole result yields to a whole one of its scope, and a partial one to a repeat of it."""
    if is_partial(earlier):
        is_comparable = work(earlier) <= work(new) and _is_as_usable(new, earlier)
    else:
        is_whole = not (is_partial(new) or _lost_processes(new) - _lost_processes(earlier))
        is_comparable = is_whole and _scope(new) == _scope(earlier)
    return is_comparable and not leaves_out_a_failure(new, earlier)


def _processes(result: Result) -> set[str]:
    if not isinstance(result, Shadowed):
        return set()
    own = [f"rank {result.rank.index}"] if result.rank else []
    return {*own, *(result.processes or ())}


def repeats(new: Result, earlier: Result) -> bool:
    """Whether it also has all of the earlier one's work, as a quick run lacks a full one's."""
    has_all = work(earlier) <= work(new) and _processes(earlier) <= _processes(new)
    return has_all and supersedes(new, earlier)
