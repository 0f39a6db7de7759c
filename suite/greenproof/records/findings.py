"""A run's misses, grouped by their cause and ranked, so that one bad op is reported once."""

from dataclasses import dataclass

from greenproof.records.runs import UNBOUNDED, Check

_EXACT = 1e20  # times a limit, which only one that allows no rounding at all can give


def size(check: Check) -> str:
    """How bad a miss is, in words."""
    if check.status == "missing":
        return "is missing"
    if check.status == "error":
        return "raises an error"
    relative, share, words = check.relative_error, check.share, []
    if check.status == "warn" and check.rule.has_two_limits and check.measured == UNBOUNDED:
        return "differs at a special value, such as an overflow or a NaN"
    if relative == 1:
        return "off by 100% or more"
    if relative:
        words.append(
            f"off by {100 * relative:.2g}%" if relative >= 1e-3 else f"off by {relative:g}"
        )
    if share is not None and 1 < share < _EXACT:
        words.append(f"{share:.3g} times its limit")
    return ", ".join(words)


@dataclass(frozen=True)
class Finding:
    title: str
    checks: list[Check]  # the worst first

    @property
    def headline(self) -> str:
        return ": ".join(filter(None, [self.title, size(self.checks[0])]))


def _cause(check: Check) -> str:
    title = f" ({check.rule.title})" if check.rule.title else ""
    return f"op {check.cause}" if check.cause else f"requirement {check.requirement}{title}"


def _rank(finding: Finding) -> tuple[bool, float, bool, int]:
    """Of two equal faults, the one about which the backend says nothing is the worse."""
    worst = finding.checks[0]
    as_bad = sum(check.severity == worst.severity for check in finding.checks)
    return worst.cause is None, -worst.severity, bool(worst.output), -as_bad


def by_cause(checks: list[Check]) -> list[Finding]:
    """Faulty ops come before requirements, and in each the worst first.

    An op's own checks lead its finding, since they measure the fault and not its effects.
    """
    grouped: dict[str, list[Check]] = {}
    for check in sorted(checks, key=lambda c: (c.rule.layer, -c.severity, not c.reproducer)):
        grouped.setdefault(_cause(check), []).append(check)
    return sorted((Finding(*each) for each in grouped.items()), key=_rank)
