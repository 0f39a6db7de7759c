"""The gate's result in Markdown, for a CI run's summary. It holds this fleet's results alone."""

from collections.abc import Iterator, Sequence

from greenproof.fleet import gate
from greenproof.fleet.gate import Judged
from greenproof.records import view, waivers
from greenproof.report import markup
from greenproof.support.text import counted, markdown

_FINDINGS_SHOWN = 10


def _headline(fleet: Sequence[Judged]) -> str:
    skipped = [each.pool.name for each in fleet if each.is_skipped]
    ending = f". SKIPPED, and so not judged: {', '.join(skipped)}" if skipped else ""
    if gate.exit_code(fleet):
        bad = [f"{e.pool.name} ({e.outcome})" for e in fleet if e.pool.required and e.code]
        none = "no pool ran" if len(skipped) == len(fleet) else "no pool passed"
        return f"Not passed: {', '.join(bad) or none}{ending}"
    passed = sum(each.outcome == "passed" for each in fleet)
    return f"Passed on {passed} of {counted(len(fleet), 'pool')}{ending}"


def _row(judged: Judged) -> list[str]:
    pool, runs = judged.pool, judged.runs
    verdicts = "; ".join(f"{run.covers}: {run.verdict}" for run in runs)
    return [
        pool.name + ("" if pool.required else " (not required)"),
        judged.outcome + (", against its baseline" if pool.baseline and runs else ""),
        verdicts,
        markup.device(runs[0].device) if runs else "",
        runs[0].device.evidence if runs else "",
        str(runs[0].environment.get("torch")) if runs else "",
        runs[0].date[:10] if runs else "",
    ]


def _details(judged: Judged) -> Iterator[str]:
    yield from judged.reasons
    if judged.timings and (omission := judged.timings.omission()):
        yield omission
    for run in judged.runs:
        shown = view.of(run)
        found = [(heading, each) for heading, group in shown.findings.items() for each in group]
        for heading, finding in found[:_FINDINGS_SHOWN]:
            yield f"{run.covers}, {heading.lower()}: {finding.headline}, in {finding.checks[0].id}"
        if more := len(found[_FINDINGS_SHOWN:]):
            yield f"{run.covers}: {more} more, which `greenproof show --all` lists"
        yield from (f"{run.covers}: {caveat}" for caveat in shown.caveats)
        for use in (use for use in run.waivers if use.state != "used"):
            yield f"{run.covers}, waiver of {use.waiver.check}: {waivers.outcome(use, run)}"


def render(fleet: Sequence[Judged]) -> str:
    heading = ["Pool", "Outcome", "Verdicts", "Device", "Evidence", "torch", "Date"]
    blocks = [f"## {markdown(_headline(fleet))}", markup.table(heading, map(_row, fleet))]
    for judged in fleet:
        if lines := [f"- {markdown(line)}" for line in _details(judged)]:
            blocks += [f"### {markdown(judged.pool.name)}", "\n".join(lines)]
    return "\n\n".join(blocks)
