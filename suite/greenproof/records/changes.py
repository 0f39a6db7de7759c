"""How each check changed between two runs, and which changes are regressions."""

from dataclasses import dataclass
from typing import Literal, get_args

from greenproof.records import runs
from greenproof.records.runs import Check, Run

GROWTH = 2  # times the earlier error, past which one has grown markedly
# Past GROSS times its limit, a result may come from a race or from memory that was never written,
# and the worst such value differs between runs. It must then grow by more than GROSS_GROWTH.
GROSS, GROSS_GROWTH = 1e4, 1e3
# A float32 limit is about 1e-7 of its value, so this error is 1e13 times the value. Stray bits read
# as a number give that, and the next ones may be any number, or a NaN.
STRAY = 1e20

ChangeKind = Literal["new failure", "newly missing", "error grew", "fixed", "changed"]
REGRESSIONS: tuple[ChangeKind, ...] = ("new failure", "newly missing", "error grew")


@dataclass(frozen=True)
class Change:
    id: str
    kind: ChangeKind
    before: Check | None  # None: it did not run
    after: Check | None


def _is_wrong(check: Check) -> bool:
    return check.status in ("fail", "waived") and not check.missing


def _is_faulty(check: Check) -> bool:
    return check.status == "error" or _is_wrong(check)


def _may_have_ended_early(check: Check) -> bool:
    """Such a miss can hide whatever else is wrong."""
    return not check.exceeds or check.measured == runs.UNBOUNDED


def _fails_further(old: Check, new: Check) -> bool:
    could_not_show = _may_have_ended_early(old) and not _may_have_ended_early(new)
    was_known = old.further_error if new.further_error else old.further_failure
    return bool(new.further_failure) and not (was_known or could_not_show)


def _has_grown(old: Check, new: Check) -> bool:
    if old.share is None or old.measured == runs.UNBOUNDED:
        return False
    if old.relative_error == 1 and old.share >= STRAY:
        return False
    if new.share is None or new.measured == runs.UNBOUNDED:
        return new.share is not None or _is_wrong(new)
    if new.limit == 0:  # a count, of which none is allowed
        return (new.measured or 0) > GROWTH * (old.measured or 0)
    # A type's own rounding may put an error at 10⁸ times its limit, and still leave it small.
    if old.relative_error and (new.relative_error or 0) >= GROWTH * old.relative_error:
        return True
    # A relative error stops at 100%, so only the share can show one of 60% doubling.
    has_reached_the_cap = new.relative_error == 1 > (old.relative_error or 1)
    growth = GROWTH if old.share < GROSS or has_reached_the_cap else GROSS_GROWTH
    return new.exceeds and new.share > growth * old.share


def _hides_a_worse_op(old: Check, new: Check) -> bool:
    """Behind the op that it blames."""
    known = {str(old.cause): old.share or runs.UNBOUNDED} | (old.also_wrong or {})
    now = dict(new.also_wrong or {})
    if new.cause in (old.also_wrong or ()):
        now[str(new.cause)] = new.share or runs.UNBOUNDED
    before = ((known.get(op, 0), share) for op, share in now.items())
    return any(share / (GROWTH if was < GROSS else GROSS_GROWTH) > was for was, share in before)


class _Baseline:
    def __init__(self, run: Run) -> None:
        self.missing = {op.name for op in run.missing_ops}
        self.wrong = {c.cause for c in run.checks if _is_wrong(c) and c.cause}
        self.also_wrong = self.wrong.union(*(c.also_wrong or () for c in run.checks))
        self.crashing = {c.cause for c in run.checks if c.crashed and c.cause}
        self.raising = {c.cause for c in run.checks if c.status == "error" and c.cause}

    def _knows_the_rest(self, new: Check) -> bool:
        """What went wrong beside the op that it blames."""
        return self.also_wrong.issuperset(new.also_wrong or ()) and not new.further_error

    def _of_a_fault(self, old: Check | None, new: Check) -> ChangeKind | None:
        is_known = new.cause in (self.raising if new.status == "error" else self.wrong)
        if old and old.status == "waived" and new.status in ("fail", "error"):
            return "new failure"
        has_met_a_known_crash = old and old.missing and new.cause in self.crashing
        if old and new.crashed and not (old.crashed or has_met_a_known_crash):
            return "new failure"
        if old and _is_wrong(old) and (new.status, new.cause) == ("error", old.cause):
            was_there = old.further_error or _may_have_ended_early(old)
            return "changed" if was_there else "new failure"
        if old and (old.missing or (old.status == "error" and old.cause != new.cause)):
            # What blocked it is gone. It may now get as far as a fault that others had met.
            if is_known and new.cause != old.cause and self._knows_the_rest(new):
                return "changed"
        elif old and _is_faulty(old) and _is_wrong(old) == _is_wrong(new):
            if _hides_a_worse_op(old, new):
                return "new failure"
            if _fails_further(old, new) or (_is_wrong(new) and _has_grown(old, new)):
                return "error grew"
            if new.cause == old.cause:
                return None
            if is_known or not new.cause:
                return "changed"
        return "changed" if new.status == "waived" else "new failure"

    def kind(self, old: Check | None, new: Check) -> ChangeKind | None:
        was_bad = bool(old and (old.missing or _is_faulty(old)))
        if old and was_bad and old.seed not in (None, new.seed):  # a soak found it
            if new.status == "pass":  # perhaps only since that seed was not tried
                return "changed"
            if new.seed is None:  # the run's own, on which it had passed
                return self.kind(Check(old.id, old.requirement, "pass"), new)
        if _is_faulty(new):
            return self._of_a_fault(old, new)
        if new.missing:
            is_known = new.cause in self.missing and (was_bad or not old)
            has_lost_its_waiver = old and old.status == "waived" and new.failed
            if has_lost_its_waiver or (not is_known and new.status != "waived"):
                return "newly missing"
            return None if old and (old.missing, old.cause) == (True, new.cause) else "changed"
        if not old:
            return "changed"
        if new.status == "unsupported":
            is_lost = not (old.status == new.status or old.missing or runs.lacks_digests(new))
            return "newly missing" if is_lost else None if old.status == new.status else "changed"
        if new.status == "warn" and new.rule.has_two_limits and not was_bad:
            if _has_grown(old, new):
                return "error grew"
        elif was_bad:
            return "fixed"
        return None if old.status == new.status else "changed"


def between(before: Run, after: Run) -> list[Change]:
    """Regressions first."""
    baseline, earlier = _Baseline(before), {check.id: check for check in before.checks}
    found = []
    for check in after.checks:
        old = earlier.pop(check.id, None)
        kind = baseline.kind(old, check)
        if kind or (old and old.status != check.status):
            found.append(Change(check.id, kind or "changed", old, check))
    found += [Change(check.id, "changed", check, None) for check in earlier.values()]
    return sorted(found, key=lambda change: get_args(ChangeKind).index(change.kind))
