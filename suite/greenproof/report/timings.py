"""Per device: every timing and tracked figure."""

from collections.abc import Iterator

from greenproof.benchmarks import advice
from greenproof.benchmarks.plan import RIDGES, SOLVERS
from greenproof.records.answer import TITLES
from greenproof.records.timings import REPLAYED, Timings, Tracked
from greenproof.report import answers, markup
from greenproof.report.store import Results
from greenproof.support.text import markdown

# The row's title, then the two variants.
_OTHER_ROWS = {
    "step": ("step, {}", "hybrid", REPLAYED),
    "epoch": ("epoch, {}", "hybrid", REPLAYED),
    "read": ("host read, {} queue", "read", "none"),
    "kernel": ("kernel, {}", "reference", "fast"),
    "kernel_backward": ("kernel and its gradients, {}", "reference", "fast"),
    "tf32": ("epoch with TF32, {}", "off", "on"),
    "cpu_branch": ("CPU branch's epoch, {}", "uncapped", "capped"),
    "compiled_epoch": ("epoch, {}", "eager", "compiled"),
    "compiled_kernel": ("{} kernel and its gradients, medium", "fast", "compiled"),
}
_SAME_BITS = {True: "; bit-identical", False: "; results differ bitwise", None: ""}
_FIGURES = {
    "transfers": "host transfers per epoch",
    "ops": "ops per step",
    "memory": "peak memory of an epoch",
    "margin": "largest share of a limit",
    "op_margin": "largest share of an op's limit",
}


def _solver_rows(timings: Timings) -> Iterator[list[object]]:
    for name, title in TITLES.items():
        for case in timings.of(name):
            times = [markup.time_of(case, solver) for solver in SOLVERS]
            ratios = [case.ratio(solver) or "" for solver in ("hybrid", "device64")]
            yield [title.format(case.size), *times, *ratios, advice.outcome(case)]


def _other_rows(timings: Timings) -> Iterator[list[object]]:
    for name, (title, *variants) in _OTHER_ROWS.items():
        for case in timings.of(name):
            if name in TITLES and REPLAYED not in (*case.seconds, *case.wrong, *case.failed):
                continue
            times = [f"{variant}: {markup.time_of(case, variant)}" for variant in variants]
            compiling = f" (compiling: {words})" if (words := case.compile_time()) else ""
            ratio = f"{case.ratio(*variants) or ''}{_SAME_BITS[case.same_bits]}"
            yield [title.format(case.size) + compiling, *times, ratio]


def _figure_row(figure: Tracked) -> list[object]:
    value = markup.megabytes(figure.value) if figure.name == "memory" else f"{figure.value:.3g}"
    value += " (counted on sim-cuda, emulated)" if figure.emulated else ""
    return [f"{_FIGURES[figure.name]}, {figure.size}", figure.variant, value]


def _error_rows(timings: Timings) -> Iterator[list[object]]:
    def cell(kind: str, l2: str, solver: str) -> str:
        if (error := timings.value(f"{kind}_error", l2, solver)) is not None:
            return f"{error:.0e}"
        return "gives up" if timings.value(f"{kind}_refusal", l2, solver) else "n/a"

    for l2 in RIDGES:
        cells = [f"{cell('step', l2, s)}; {cell('solve', l2, s)}" for s in SOLVERS]
        if set(cells) != {"n/a; n/a"}:
            yield [l2, f"{timings.value('condition', l2, 'oracle') or 0:.0e}", *cells]


def _tables(timings: Timings) -> Iterator[str]:
    heading = ["Work", *(f"{solver} (ms)" for solver in SOLVERS)]
    heading += ["hybrid / device", "device64 / device", "Outcome"]
    yield markup.table(heading, _solver_rows(timings))
    if rows := list(_error_rows(timings)):
        yield "The weights' relative error, in a step and then in a one-off solve:"
        yield markup.table(["l2", "Condition", *SOLVERS], rows)
    if rows := list(_other_rows(timings)):
        yield markup.table(["Work", "A (ms)", "B (ms)", "A / B"], rows)
    if rows := [_figure_row(each) for each in timings.tracked if each.name in _FIGURES]:
        yield markup.table(["Figure", "Of", "Value"], rows)


def section(results: Results) -> Iterator[str]:
    for _, timings in results.timed:
        yield f"## {answers.heading(timings)}"
        yield markdown(markup.circumstances(timings))
        yield from _tables(timings)
