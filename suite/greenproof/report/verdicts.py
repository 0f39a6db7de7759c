"""The sections on conformance: the matrix, what failed, the margins and the selftest."""

from collections.abc import Iterator
from typing import get_args

from greenproof.containers import matrix
from greenproof.records import scorecard, specification, view, waivers
from greenproof.records.runs import REFERENCE_SUBJECT, Evidence, Run
from greenproof.records.selftests import HEALTHY, Selftest
from greenproof.records.specification import REQUIREMENTS
from greenproof.report import markup
from greenproof.report.store import ResultFolder, Results
from greenproof.support.text import counted, listed, markdown

_FINDINGS_SHOWN = 10
_IDENTITY = ["Target", "Device", "Suite", "Evidence", "Verdict"]
_TERMS = """\
A *suite* is what was judged: `core` is this workload, `ops` each ATen op, `models` LoRA and
diffusion, and `compiled` torch.compile and Triton. *Evidence* says what a run shows about hardware;
an emulated one shows nothing."""


def _verdict(run: Run, entry: ResultFolder) -> str:
    notes = ["STALE: a later job left no result"] if entry.is_stale else []
    notes += [] if run.profile == "full" else [f"{run.profile} profile"]
    notes += ["MODIFIED SUITE"] if run.suite.modified else []
    if run.specification != specification.VERSION:
        notes.append(f"SUPERSEDED specification {run.specification}")
    return run.verdict + (f" ({', '.join(notes)})" if notes else "")


def _identity(run: Run, entry: ResultFolder) -> list[object]:
    evidence = run.device.evidence + (", submitted" if entry.submitted else "")
    device = markup.device(run.device)
    return [markup.target(run), device, run.covers, evidence, _verdict(run, entry)]


def _worst(run: Run) -> str:
    failing = [title.removeprefix("op ") for title in view.of(run).failing]
    faults = [listed("", failing).removeprefix(": ")] if failing else []
    faults += [counted(len(run.missing_ops), "missing op")] if run.missing_ops else []
    faults += [f"NOT AS SPECIFIED: {run.objections[0]:.80}"] if run.objections else []
    return "; ".join(faults)


def _judged(stored: Results) -> list[tuple[Run, ResultFolder]]:
    """The strongest evidence comes first."""
    judged = [(entry.run, entry) for entry in stored.entries if entry.run]
    return sorted(judged, key=lambda pair: get_args(Evidence).index(pair[0].device.evidence))


def verdicts_section(stored: Results) -> Iterator[str]:
    ours = [pair for pair in _judged(stored) if pair[0].subject == REFERENCE_SUBJECT]
    present = {run.device.target for run, _ in ours}
    targets = matrix.packaged().targets.items()
    not_run = [name for name, target in targets if name not in present and not target.emulates]
    rows = [[*_identity(*pair), _worst(pair[0]), pair[0].date[:10]] for pair in ours]
    rows += [[", ".join(not_run), "", "", "not run", "", "", ""]] if not_run else []
    yield from ("## Verdicts", _TERMS)
    yield markup.table([*_IDENTITY, "Worst faults", "Date"], rows)


def runs_section(stored: Results) -> Iterator[str]:
    """Other implementations of the workload included, on what they offer."""
    rows = [
        [
            *(*_identity(run, entry), f"{run.seconds:.0f} s: {view.of(run).tally}"),
            *(run.environment.get("torch", ""), markup.commit(run.suite), run.date[:10]),
        ]
        for run, entry in _judged(stored)
    ]
    if rows:
        yield markup.table([*_IDENTITY, "Checks", "torch", "Commit", "Date"], rows)


def _findings(run: Run) -> Iterator[str]:
    shown = view.of(run)
    yield from map(markdown, shown.caveats)
    grouped = [finding for section in shown.findings.values() for finding in section]
    rows = [
        [f.checks[0].status, f.headline, len(f.checks), f"{f.checks[0].id}: {f.checks[0].detail}"]
        for f in grouped[:_FINDINGS_SHOWN]
    ]
    if shown.scorecard:
        yield f"Each cell counts ops: {scorecard.LEGEND}."
        yield markup.table(shown.scorecard[0], shown.scorecard[1:])
    if shown.missing:
        yield markdown(listed("Missing ops", [op.name for op in run.missing_ops], _FINDINGS_SHOWN))
    if rows:
        yield markup.table(["Status", "Cause", "Checks", "First of them"], rows)
    if len(grouped) > _FINDINGS_SHOWN:
        yield f"The run's own file has {counted(len(grouped) - _FINDINGS_SHOWN, 'more cause')}."
    rows = [
        [use.waiver.check, waivers.outcome(use, run), use.waiver.reason, use.waiver.link]
        for use in run.waivers
        if use.waived
    ]
    if rows:
        yield markup.table(["Waiver", "Effect", "Reason", "Link"], rows)


def findings_section(runs: list[Run]) -> Iterator[str]:
    noted = [(run, blocks) for run in runs if (blocks := list(_findings(run)))]
    if noted:
        yield "## Failures, waivers and caveats"
    for run, blocks in noted:
        title = f"{markup.target(run)}: {markup.device(run.device)}"
        title += f", torch {run.environment.get('torch')}, {run.covers} suite"
        yield markup.folded(title, *blocks)


def margins_section(runs: list[Run]) -> Iterator[str]:
    worst: dict[str, list[object]] = {}
    ours = [run for run in runs if run.subject == REFERENCE_SUBJECT]
    ranked = [(check, run) for run in ours for check in view.of(run).closest]
    for check, run in sorted(ranked, key=lambda pair: -(pair[0].share or 0)):
        if check.requirement not in worst:
            where = run.device.target + (" (emulated)" if run.device.emulated else "")
            worst[check.requirement] = [f"{check.share:.0%}", where, check.id]
    if worst:
        yield "## Closest to a limit"
        yield "The largest share of its limit that a passed check of greenfit used."
        rows = [[f"{n} {r.title}", *worst[n]] for n, r in REQUIREMENTS.items() if n in worst]
        yield markup.table(["Requirement", "Used", "Target", "Check"], rows)


def selftest_section(selftest: Selftest) -> Iterator[str]:
    yield markdown(
        f"{selftest.summary()} Run {selftest.date[:10]} at {markup.commit(selftest.suite)}."
    )
    preface = (
        "Each fault is an imitation. A source is the public report that it restates; bare numbers "
        "are pytorch/pytorch issues or pull requests."
    )
    rows = [
        [
            *(trial.kind, trial.description, trial.source),
            trial.outcome
            + (" (full)" if trial.profile == "full" else "")
            + ("" if trial.as_expected else " WRONG"),
            trial.caught_by[0] if trial.caught_by else "",
        ]
        for trial in sorted(selftest.trials, key=lambda trial: (trial.kind == HEALTHY, trial.kind))
    ]
    heading = ["Kind", "Variant", "Source", "Outcome", "First check to catch it"]
    yield from (preface, markup.table(heading, rows))
