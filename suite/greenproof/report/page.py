"""The sections of REPORT.md."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import greenproof
from greenproof import findings, specification, summary
from greenproof.benchmarks.record import Case, Timings
from greenproof.report.store import Results
from greenproof.results import Device, Run, Suite
from greenproof.selftest.record import HEALTHY, Selftest
from greenproof.specification import REQUIREMENTS
from greenproof.text import markdown
from greenproof.torch_builds import BUILDS

_NEGLIGIBLE = 0.03  # a difference this small is no reason to choose a solver
_BUSY = 0.5  # load per core
_FINDINGS_SHOWN = 10

_METHOD = f"""\
## Method

- **Verdicts** come from `greenproof run`. [The specification](docs/specification.md) says what is
  required, and [tolerances](docs/tolerances.md) derives each limit.
- **Timings** come from `greenproof bench`: wall time with transfers included, after a warm-up, with
  the device synchronised at both ends. A solve has {SOLVE_ROWS:,} rows and 3 targets. An epoch
  is the device branch's, also on a CPU. A solver whose answer is wrong gets no timing.
- The two solvers take turns. The ratio is the median over rounds, and its interval is the sign
  test's, at 95% or more. A solver is called faster when the interval excludes 1 and the ratio is
  more than {_NEGLIGIBLE:.0%} from it. Emulated devices are never timed.
- The interval covers the noise within one process. On a CPU, a row can differ from one process to
  the next by more than that, so repeat a measurement before acting on a single row."""


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heading, ["---"] * len(heading), *([markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _evidence(device: Device) -> str:
    if device.emulated:
        return "emulated"
    return "real runtime, no hardware" if device.on_host else "hardware"


def _title(device: Device) -> str:
    return markdown(f"{device.target}: {device.name}")


def _commit(suite: Suite) -> str:
    notes = ["modified"] * bool(suite.modified)
    notes += [f"suite {suite.version}"] * (suite.version != greenproof.__version__)
    return ", ".join([(suite.commit or "no commit")[:8], *notes])


def _verdicts(runs: list[Run]) -> Iterator[str]:
    def row(run: Run) -> list[object]:
        counts = Counter(check.status for check in run.checks).most_common()
        tally = ", ".join(f"{count} {status}" for status, count in counts)
        subject = "" if run.subject == "greenfit" else f" ({run.subject})"
        older = "" if run.specification == specification.VERSION else " (older specification)"
        return [
            *(run.device.target + subject, run.device.name, _evidence(run.device)),
            *(run.verdict + older, f"{run.profile}, {run.seconds:.0f} s: {tally}"),
            *(run.environment.get("torch", ""), _commit(run.suite), run.date[:10]),
        ]

    judged = {run.device.target for run in runs}
    not_run = [
        [name, build.label, "not run", *[""] * 5]
        for name, build in BUILDS.items()
        if name not in judged
    ]
    ordered = sorted(runs, key=lambda run: (run.device.emulated, run.device.on_host))
    heading = ["Target", "Device", "Evidence", "Verdict", "Checks", "torch", "Commit", "Date"]
    yield "## Verdicts"
    yield _table(heading, [*map(row, ordered), *not_run])


def _timing_row(case: Case) -> list[object]:
    def cell(solver: str) -> str:
        if seconds := case.median(solver):
            return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"
        return "wrong answer" if solver in case.wrong else "not available"

    name = f"solve, R = {case.size}" if case.benchmark == "solve" else f"epoch, {case.size}"
    if not (ratio := case.ratio()):
        return [name, *map(cell, SOLVERS), "", ""]
    clear = abs(ratio.median - 1) > _NEGLIGIBLE and not ratio.low <= 1 <= ratio.high
    faster = "no difference" if not clear else "device" if ratio.median > 1 else "hybrid"
    return [name, *map(cell, SOLVERS), "{:.2f} ({:.2f} to {:.2f})".format(*ratio), faster]


def _timings(all_timings: list[Timings]) -> Iterator[str]:
    yield "## On-device or hybrid Cholesky"
    publishable = [timings for timings in all_timings if not timings.device.emulated]
    if not publishable:
        yield "Not measured. `nox -s bench` measures it."
    for timings in publishable:
        device, environment = timings.device, timings.environment
        notes = [
            f"Measured {timings.date[:10]} at {_commit(timings.suite)}, with torch "
            f"{environment.get('torch')} and {environment.get('threads')} host threads."
        ]
        if device.type == "cpu" or device.on_host:
            notes.append("This device is the host, so the hybrid's copies cross no bus.")
        if timings.factorisation == "host-fallback":
            notes.append("The runtime ran the device solver's factorisation on the host as well.")
        elif timings.factorisation == "unknown":
            notes.append("The runtime does not tell where the device solver's factorisation ran.")
        if (timings.load or 0) > _BUSY:
            notes.append(f"The machine had been busy: the load was {timings.load} per core.")
        yield f"### {_title(device)}"
        yield markdown(" ".join(notes))
        heading = ["Work", "device (ms)", "hybrid (ms)", "hybrid / device", "Faster"]
        yield _table(heading, map(_timing_row, timings.cases))


def _findings(runs: list[Run]) -> Iterator[str]:
    noted = [(run, [c for c in run.checks if c.failed or c.status == "warn"]) for run in runs]
    if any(checks for _, checks in noted):
        yield "## Failures and advisories"
    for run, checks in noted:
        if not checks:
            continue
        yield f"### {_title(run.device)}"
        if isinstance(fallbacks := run.observed.get("host_fallbacks"), list) and fallbacks:
            yield markdown(f"Ops that fell back to the host: {', '.join(map(str, fallbacks))}.")
        grouped = findings.group([c for c in checks if c.failed])
        grouped += findings.group([c for c in checks if not c.failed])
        rows = [
            [f.checks[0].status, f.title, len(f.checks), f.checks[0].detail or ""]
            for f in grouped[:_FINDINGS_SHOWN]
        ]
        yield _table(["Status", "Cause", "Checks", "First of them"], rows)
        if len(grouped) > _FINDINGS_SHOWN:
            yield f"{len(grouped) - _FINDINGS_SHOWN} more causes are in the run's own file."


def _margins(runs: list[Run]) -> Iterator[str]:
    worst: dict[str, list[object]] = {}
    ranked = [(check, run) for run in runs for check in summary.thinnest(run.checks)]
    for check, run in sorted(ranked, key=lambda pair: -(pair[0].share or 0)):
        where = run.device.target + " (emulated)" * run.device.emulated
        worst.setdefault(check.requirement, [f"{check.share:.0%}", where, check.id])
    if worst:
        yield "## Thinnest margins"
        yield "The largest share of its limit that any passed check used, per requirement."
        rows = [[f"{n} {r.title}", *worst[n]] for n, r in REQUIREMENTS.items() if n in worst]
        yield _table(["Requirement", "Used", "Target", "Check"], rows)


def _selftest(selftest: Selftest) -> Iterator[str]:
    yield "## What the suite catches"
    yield markdown(f"{selftest.summary()} Run {selftest.date[:10]} at {_commit(selftest.suite)}.")
    yield (
        "Each fault is an imitation. A source is the public report that it restates; bare numbers "
        "are pytorch/pytorch issues or pull requests."
    )
    rows = [
        [
            *(trial.kind, trial.description, trial.source),
            trial.outcome
            + " (full)" * (trial.profile == "full")
            + " WRONG" * (not trial.as_expected),
            trial.caught_by[0] if trial.caught_by else "",
        ]
        for trial in sorted(selftest.trials, key=lambda trial: (trial.kind == HEALTHY, trial.kind))
    ]
    yield _table(["Kind", "Variant", "Source", "Outcome", "First check to catch it"], rows)


def render(results: Results) -> str:
    blocks = [
        "# greenproof report",
        "Written by `greenproof report` from the results folder. Do not edit.",
        *_verdicts(results.runs),
        *_timings(results.timings),
        *_findings(results.runs),
        *_margins(results.runs),
        *(_selftest(results.selftest) if results.selftest else ()),
        _METHOD,
    ]
    return "\n\n".join(blocks) + "\n"
