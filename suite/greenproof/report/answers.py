"""Per device: which solver to use, and the two plots that say why."""

from collections.abc import Iterator

from greenproof.benchmarks import advice
from greenproof.benchmarks.plan import ANCHORS, CONTENDERS, RIDGES, SOLVERS, USUAL_ANCHORS
from greenproof.records import answer
from greenproof.records.timings import Timings
from greenproof.report.annex import Annex
from greenproof.report.plot import Chart, DataPoint, Mark
from greenproof.report.store import Results
from greenproof.support.text import markdown

_SOLVERS = """\
Three solve the workload's R × R system: `device` in float32 on the accelerator, `hybrid` with the
factor in float64 on the host, and `device64` wholly in float64 on the accelerator. On CUDA, a
fit is also timed as it runs by default: `replayed` from a graph, which `hybrid` cannot be."""
_TERMS = """\
The system is ΦᵀΦ + λI, where `l2` sets λ, and its *condition* is about R / l2. The hybrid solver's
ΦᵀΦ is float32, so it breaks down at about the same point as `device`, the *on-device solver*. A
training *step* refines its solve once. A *one-off* solve iterates until its weights are within
1e-4, or gives up. An *epoch* is one pass of a *fit* over its data."""
_PLOTS = """\
In the first plot, a solver is faster than `device` where its bar, a 95% interval, lies below 1. In
the second, `lstsq` is a float32 QR on the host, which the CPU's own code path uses. A one-off
solve's error drops where it takes up slower, exact products."""


def heading(timings: Timings) -> str:
    return markdown(f"{timings.device.target}: {timings.device.name}")


def section(results: Results) -> Iterator[str]:
    yield "## Which Cholesky solver?"
    answers = (f"- **{heading(t)}.** {markdown(answer.of(t))}" for _, t in results.timed)
    yield "\n".join(answers) or "Not measured. `nox -s bench` measures it."
    yield _SOLVERS
    for entry, timings in results.timed:
        said = advice.of(timings)
        trust = ["These timings were submitted, and are taken on trust."] * bool(entry.submitted)
        certainty = " ".join([said.certainty, *answer.caveats(timings), *trust])
        lines = markdown(said.which), markdown(said.reach), markdown(certainty)
        yield f"### {heading(timings)}"
        yield "\n".join(f"- {line}" for line in lines)
    yield _TERMS


def _ratios(timings: Timings) -> Chart:
    cases = [case for case in timings.of("solve") if case.size in ANCHORS]
    series = {
        solver: [DataPoint(float(c.size), r.median, r[1:]) for c in cases if (r := c.ratio(solver))]
        for solver in CONTENDERS[1:]
    }
    return Chart("Time of a step's solve, over device's", "anchors, R", series, is_ratio=True)


def _errors(timings: Timings) -> Chart:
    """Timings from before 0.3 hold only the predictions' error, after a step's solve."""
    found = {l2: timings.value("condition", l2, "oracle") for l2 in RIDGES}
    conditions = {l2: condition for l2, condition in found.items() if condition}
    is_recent = any(each.name == "solve_error" for each in timings.tracked)
    figure = "solve_error" if is_recent else "error"
    series = {
        s: [DataPoint(x, timings.value(figure, l2, s) or 0) for l2, x in conditions.items()]
        for s in SOLVERS
    }
    marks = []
    for name, symbol in ("step_refusal", "△"), ("solve_refusal", "×"):
        for solver in CONTENDERS:
            refused = [x for l2, x in conditions.items() if timings.value(name, l2, solver)]
            marks += [Mark(solver, min(refused), symbol)] if refused else []
    what = "a one-off solve's weights" if is_recent else "predictions"
    return Chart(
        f"Relative error of {what}, R = {USUAL_ANCHORS}",
        "condition",
        series,
        upper_axis=("l2", {x: l2 for l2, x in list(conditions.items())[:: 1 + is_recent]}),
        marks=marks,
        key="It gives up from here: △ in a step, × in a one-off solve",
    )


def plots_section(results: Results, annex: Annex) -> Iterator[str]:
    if results.timed:
        yield from ("## Time and accuracy", _PLOTS)
    for entry, timings in results.timed:
        charts = {"time": _ratios(timings), "error": _errors(timings)}
        shown = [annex.plot(f"{name}-{entry.folder}", chart) for name, chart in charts.items()]
        if any(shown):
            yield from (f"### {heading(timings)}", "\n".join(filter(None, shown)))
