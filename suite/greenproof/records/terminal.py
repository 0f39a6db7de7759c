"""The view of a run, as `run` and `show` print it."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from greenproof.records import runs, scorecard, view, waivers
from greenproof.records.runs import Run
from greenproof.support.settings import Settings
from greenproof.support.text import as_lines, highlighted, printable

_FINDINGS_SHOWN = 12
_MARGINS_SHOWN = 3


def _findings(
    grouped: list[view.Finding], settings: Settings, out: Path | None, whole: bool
) -> Iterator[str]:
    shown = grouped if whole else grouped[:_FINDINGS_SHOWN]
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
    if not whole and sum(len(finding.checks) for finding in grouped) > len(shown):
        more = f"and {len(grouped) - len(shown)} more. " if len(grouped) > len(shown) else ""
        yield f"  {more}To list every check: greenproof show {shlex.quote(str(out))} --all"


def _times(share: float) -> str:
    return "unbounded" if share >= runs.UNBOUNDED else f"{share:.3g}"


def _some(lines: list[str], whole: bool) -> list[str]:
    if not whole and len(lines) > _FINDINGS_SHOWN:
        more = f"and {len(lines) - _FINDINGS_SHOWN} more, which `greenproof show --all` lists"
        lines = [*lines[:_FINDINGS_SHOWN], more]
    return [f"  {line}" for line in lines]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])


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
            yield f"     waived: {check.id}: {view.measurement(check) or check.detail}"
        if len(use.waived) > _FINDINGS_SHOWN:
            yield f"     and {len(use.waived) - _FINDINGS_SHOWN} more in run.json"


def render(run: Run, out: Path | None, *, whole: bool = False) -> str:
    """`out` is the run's folder, or None if it could not be stored."""
    device = run.device.target if run.requested_device == "auto" else run.requested_device
    settings = Settings(device, tuple(run.imports), run.subject, run.profile, run.seed)
    settings = replace(settings, suite=run.covers)
    shown, lines = view.of(run), [""]
    if shown.closest:
        lines.append("Closest to a limit (share of it used)")
        lines += [f"  {check.share:4.0%}  {check.id}" for check in shown.closest[:_MARGINS_SHOWN]]
    if shown.left_out:
        lines += ["", "Left out", *(f"  {reason}" for reason in shown.left_out)]
    if shown.scorecard:
        lines += ["", f"Scorecard ({scorecard.LEGEND})", *_aligned(shown.scorecard)]
    if imprecise := shown.findings.get("Imprecise results"):
        lines += ["", "Imprecise, yet within the legal limit (times the precise one)"]
        each_op = [f"{_times(f.checks[0].share or 0):>9}  {f.checks[0].id}" for f in imprecise]
        lines += _some(each_op, whole)
    if shown.missing:
        lines += ["", "Missing ops", *_some(shown.missing, whole)]
    # The failures come last, where the eye lands, and waived ones stand with their waivers.
    for heading in ("Advisories", "Failures"):
        if grouped := shown.findings.get(heading):
            lines += ["", f"{heading}, by cause", *_findings(grouped, settings, out, whole)]
    lines += waiver_lines(run)
    verdict = highlighted(shown.verdict.upper(), good=not runs.EXIT_CODES[run.verdict])
    place = f"results in {out}" if out else "NOT STORED"
    tally = f"{shown.tally} in {run.seconds:.0f} s ({run.profile}, seed {run.seed}); {place}"
    headline = f"Verdict: {verdict} on {printable(shown.device)}, for {shown.covers}"
    return f"{as_lines(lines)}\n\n{headline}\n{as_lines([tally, *shown.caveats])}"
