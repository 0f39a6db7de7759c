"""What `greenproof run` prints at the end."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from greenproof import findings, results, waivers
from greenproof.results import Check, Device, Run
from greenproof.settings import Settings
from greenproof.text import counted, highlighted, printable

_FINDINGS_SHOWN = 12
_MARGINS_SHOWN = 3


def describe_device(device: Device) -> str:
    kind = ", EMULATED" if device.emulated else ", on the host" if device.on_host else ""
    return f"{device.name} [{device.target}{kind}]"


def measurement(check: Check) -> str:
    """A numeric check's result in words, and nothing for any other."""
    if check.measured is None or check.limit is None:
        return ""
    measured = "unbounded" if check.measured == results.UNBOUNDED else f"{check.measured:.4g}"
    return f"measured {measured}, limit {check.limit:g}"


def tally(run: Run) -> str:
    counts = Counter(check.status for check in run.checks)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no checks"


def thinnest(checks: list[Check]) -> list[Check]:
    """Passed error bounds, the most used first. Counts that sit on their limit say nothing."""
    bounded = [c for c in checks if c.status == "pass" and c.share and c.requirement != "3.2"]
    return sorted(bounded, key=lambda check: -(check.share or 0))


def _findings(
    heading: str, checks: list[Check], settings: Settings, out: Path | None, whole: bool
) -> Iterator[str]:
    grouped = findings.group(checks)
    shown = grouped if whole else grouped[:_FINDINGS_SHOWN]
    if grouped:
        yield ""
        yield heading
    for number, finding in enumerate(shown, start=1):
        first, others = finding.checks[0], len(finding.checks) - 1
        seeded = settings if first.seed is None else replace(settings, seed=first.seed)
        yield f"  {number}. {finding.title}"
        yield f"     {first.status}: {first.id}" + (f" and {others} more" if others else "")
        yield f"     {first.detail or ''}"
        if hint := next((c.hint for c in finding.checks if c.hint), None):
            yield f"     possibly this known fault: {hint}"
        yield f"     rerun: {seeded.rerun_command(first.id)}"
        if out and (
            reproducer := next((c.reproducer for c in finding.checks if c.reproducer), None)
        ):
            yield f"     reproducer: {out / reproducer}"
        if whole:
            yield from (f"     also {check.status}: {check.id}" for check in finding.checks[1:])
    if len(checks) > len(shown) and not whole:
        more = f"and {len(grouped) - len(shown)} more. " * (len(grouped) > len(shown))
        yield f"  {more}To list every check: greenproof show {shlex.quote(str(out))} --all"


def waiver_lines(run: Run) -> Iterator[str]:
    """Every waiver with what became of it, and the measurements that it excuses."""
    by_id = {check.id: check for check in run.checks}
    if run.waivers:
        yield ""
        yield "Waivers"
    for number, use in enumerate(run.waivers, start=1):
        yield f"  {number}. {use.waiver.check}: {waivers.outcome(use, run)}"
        if use.waived:
            yield f"     {use.waiver.reason} ({use.waiver.link})"
        for check in filter(None, map(by_id.get, use.waived[:_FINDINGS_SHOWN])):
            yield f"     waived: {check.id}: {measurement(check) or check.detail}"
        if len(use.waived) > _FINDINGS_SHOWN:
            yield f"     and {len(use.waived) - _FINDINGS_SHOWN} more in run.json"


def left_out(run: Run) -> Iterator[str]:
    """Each reason for which checks were skipped or calls went unjudged."""
    reasons = Counter(check.detail for check in run.checks if check.status == "unsupported")
    yield from (f"{counted(count, 'check')}: {reason}" for reason, count in reasons.most_common())
    if isinstance(calls := run.observed.get("not_judged"), list) and calls:
        yield f"Calls not judged in the shadowed fit: {', '.join(map(str, calls))}"


def as_lines(lines: Iterable[str]) -> str:
    """Each line made printable, with its indentation."""
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line) for line in lines)


def _caveats(run: Run) -> Iterator[str]:
    for objection in run.objections or ():
        yield f"It departs from the manifest of specification {run.specification}: {objection}."
    if run.stopped:
        yield f"The run ended early: {run.stopped}."
    if run.not_run:
        narrowed = " (-k narrowed the run)" if run.selection else ""
        yield f"{counted(len(run.not_run), 'check')} did not run{narrowed}."
    for check in results.unmet(run)[:_FINDINGS_SHOWN]:
        yield f"Required, and left out: {check.id}: {check.detail}"
    if coverage := results.coverage(run):
        yield coverage
    if results.cpu_was_forced(run):
        yield "GREENFIT_FORCE_CPU was set, so no accelerator was looked for."
    if run.device.emulated:
        yield "The device is emulated: this says nothing about any hardware."


def render(run: Run, out: Path | None, *, whole: bool = False) -> str:
    """`out` is the run's folder, or None if it could not be stored."""
    device = run.device.target if run.requested_device == "auto" else run.requested_device
    settings = Settings(device, tuple(run.imports), run.subject, run.profile, run.seed)
    lines = [""]
    if margins := thinnest(run.checks)[:_MARGINS_SHOWN]:
        lines.append("Thinnest margins (share of the limit used)")
        lines += [f"  {check.share:4.0%}  {check.id}" for check in margins]
    if reasons := list(left_out(run)):
        lines += ["", "Left out", *(f"  {reason}" for reason in reasons)]
    for heading, statuses in (("Advisories", ["warn"]), ("Failures, by cause", ["fail", "error"])):
        checks = [check for check in run.checks if check.status in statuses]
        lines += _findings(heading, checks, settings, out, whole)
    lines += waiver_lines(run)
    verdict = highlighted(run.verdict.upper(), good=not results.EXIT_CODES[run.verdict])
    place = f"results in {out}" if out else "NOT STORED"
    closing = [
        f"{tally(run)} in {run.seconds:.0f} s ({run.profile}, seed {run.seed}); {place}",
        *_caveats(run),
    ]
    headline = f"Verdict: {verdict} on {printable(describe_device(run.device))}"
    return f"{as_lines(lines)}\n\n{headline}\n{as_lines(closing)}"
