"""The view of a run, as `run` and `show` print it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from greenproof.records import findings, runs, scorecard, view, waivers
from greenproof.records.findings import Finding
from greenproof.records.runs import Run
from greenproof.records.view import RunView
from greenproof.support.text import aligned, as_lines, highlighted, listed, printable, shortened

# Findings. The next few get a line each, so that missing ops share the first screen.
_IN_DETAIL = 3
_WAIVED_SHOWN = 12
_MARGINS_SHOWN = 3
_NAMED_WITH_THE_VERDICT = 8
_SHOW_ALL = "`greenproof show --all`"


def _in_detail(finding: Finding, run: Run, out: Path | None) -> Iterator[str]:
    first, others = finding.checks[0], len(finding.checks) - 1
    yield f"{first.status}: {first.id}" + (f" and {others} more" if others else "")
    yield first.detail or ""
    if ops := {op: None for check in finding.checks for op in check.also_wrong or ()}:
        yield f"also wrong: {', '.join(ops)}"
    if first.further_failure:
        yield f"and then: {first.further_failure}"
    if output := next((check.output for check in finding.checks if check.output), None):
        yield from (f"printed: {line}" for line in output.splitlines()[-3:])
    if hint := next((check.hint for check in finding.checks if check.hint), None):
        yield f"possibly this known fault: {hint}"
    yield f"rerun: {view.rerun_command(run, first)}"
    if out and (shown := next((check for check in finding.checks if check.reproducer), None)):
        whose = "" if shown is first else f" of {shown.id}"
        yield f"reproducer{whose}: {out / str(shown.reproducer)}"


def _findings(grouped: list[Finding], run: Run, out: Path | None, whole: bool) -> Iterator[str]:
    in_detail = grouped if whole else grouped[:_IN_DETAIL]
    for number, finding in enumerate(in_detail, start=1):
        lines = list(_in_detail(finding, run, out))
        lines += [f"also {check.status}: {check.id}" for check in finding.checks[1:] if whole]
        yield f"  {number}. {finding.headline}"
        yield from (f"     {line}" for line in lines)
    numbered = list(enumerate(grouped, start=1))[len(in_detail) :]
    brief = [f"{n}. {each.headline}: {each.checks[0].detail}"[:118] for n, each in numbered]
    yield from shortened(brief, _SHOW_ALL, whole=whole, shown=8)
    if not whole and sum(len(finding.checks) for finding in grouped) > len(in_detail):
        yield f"  To list every check: greenproof show {shlex.quote(str(out))} --all"


def _missing(rows: list[list[str]], whole: bool) -> list[str]:
    lines = [line if whole else line[:158] for line in aligned(rows, right=[0])]
    return shortened(lines, _SHOW_ALL, whole=whole)


def _sections(run: Run, shown: RunView, out: Path | None, whole: bool) -> dict[str, list[str]]:
    """The worst comes first. Waived failures stand with their waivers."""

    def of(kind: str) -> list[str]:
        return list(_findings(shown.findings.get(kind, []), run, out, whole))

    imprecise = [
        f"{each.checks[0].id}: {findings.size(each.checks[0])}"
        for each in shown.findings.get("Imprecise results", [])
    ]
    scores = aligned(shown.scorecard, right=range(1, 20))
    return {
        "Failures, by cause and worst first": of("Failures"),
        "Missing ops (checks blocked, op, types, schema)": _missing(shown.missing, whole),
        "Imprecise, yet within the legal limit": shortened(imprecise, _SHOW_ALL, whole=whole),
        "Advisories, by cause": of("Advisories"),
        f"Scorecard ({scorecard.LEGEND})": [f"  {row}" for row in scores],
        "Left out": [f"  {reason}" for reason in shown.left_out],
        "Closest to a limit (share of it used)": [
            f"  {check.share:4.0%}  {check.id}" for check in shown.closest[:_MARGINS_SHOWN]
        ],
    }


def _causes(run: Run, shown: RunView) -> Iterator[str]:
    """Again beside the verdict, since a long summary scrolls past."""
    failing = [title.removeprefix("op ") for title in shown.failing]
    for what, names in ("Failing", failing), ("Missing", [op.name for op in run.missing_ops]):
        if names:
            yield listed(what, names, _NAMED_WITH_THE_VERDICT)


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
        for check in filter(None, map(by_id.get, use.waived[:_WAIVED_SHOWN])):
            yield f"     waived: {check.id}: {view.measurement(check) or check.detail}"
        if len(use.waived) > _WAIVED_SHOWN:
            yield f"     and {len(use.waived) - _WAIVED_SHOWN} more in run.json"


def render(run: Run, out: Path | None, *, whole: bool = False) -> str:
    """`out` is the run's folder, or None if it could not be stored."""
    shown, lines = view.of(run), list[str]()
    for heading, section in _sections(run, shown, out, whole).items():
        lines += ["", heading, *section] if section else []
    lines += waiver_lines(run)
    verdict = highlighted(run.verdict.upper(), good=not runs.EXIT_CODES[run.verdict])
    place = f"results in {out}" if out else "NOT STORED"
    tally = f"{shown.tally} in {run.seconds:.0f} s ({run.profile}, seed {run.seed}); {place}"
    headline = f"Verdict: {verdict} on {printable(shown.device)}, for {shown.covers}"
    ending = [tally, *_causes(run, shown), *shown.caveats]
    return f"{as_lines(lines)}\n\n{headline}\n{as_lines(ending)}"
