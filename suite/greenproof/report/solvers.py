"""Per device: which solver to use, and the timings that say so."""

from collections.abc import Iterator
from itertools import groupby

from greenproof.benchmarks.plan import ANCHORS, CHOLESKY, RIDGES, SOLVERS, USUAL_ANCHORS
from greenproof.records.timings import TimedCase, Timings, Tracked
from greenproof.report import markup
from greenproof.report.plot import Gallery
from greenproof.report.store import ResultFolder, Results
from greenproof.support.text import markdown

_NO_DIFFERENCE, _UNDECIDED = "they tie", "undecided"
_NAMES = {"device": "the on-device solver", "hybrid": "the hybrid solver"}
_SOLVER_ROWS = {
    "solve": "solve, R = {}",
    "targets": "solve, {} targets",
    "factorise": "factorisation, R = {}",
    "epoch": "epoch, {}",
}
# The row's title, then the two variants.
_OTHER_ROWS = {
    "read": ("host read, {} queue", "read", "none"),
    "kernel": ("kernel, {}", "reference", "fast"),
    "kernel_backward": ("kernel and its gradients, {}", "reference", "fast"),
    "tf32": ("epoch with TF32, {}", "off", "on"),
    "cpu_branch": ("CPU branch's epoch, {}", "uncapped", "capped"),
}
_FIGURES = {
    "transfers": "host transfers per epoch",
    "ops": "ops per step",
    "memory": "peak memory of an epoch",
    "margin": "largest share of a limit",
}


def _choice(case: TimedCase) -> str:
    timed = [solver for solver in CHOLESKY if case.median(solver)]
    if len(timed) == 1:
        return f"only {timed[0]}"
    if not (ratio := case.ratio()):
        return _UNDECIDED
    return _NO_DIFFERENCE if not ratio.is_clear else "device" if ratio.median > 1 else "hybrid"


def _by_size(cases: list[TimedCase], unit: str = "size ") -> str:
    """Such as "the hybrid solver is faster at R = 32 to 64; they tie from R = 128"."""
    stretches = [(choice, [c.size for c in group]) for choice, group in groupby(cases, _choice)]

    def in_words(choice: str, sizes: list[str]) -> str:
        solver = _NAMES.get(choice.removeprefix("only "))
        if solver:
            choice = f"{solver} is faster" if choice in CHOLESKY else f"only {solver} works"
        if len(sizes) > 1 and sizes[-1] == cases[-1].size:
            return f"{choice} " + (
                f"from {unit}{sizes[0]}" if len(stretches) > 1 else "at every size"
            )
        return f"{choice} at {unit}{' to '.join(dict.fromkeys([sizes[0], sizes[-1]]))}"

    return "; ".join(in_words(*each) for each in stretches) or "not measured"


def _advice(epochs: list[TimedCase]) -> str:
    """From the fits, as that is where a solver is used."""
    choices = [_choice(case).removeprefix("only ") for case in epochs]
    winners = [choice for choice in dict.fromkeys(choices) if choice in CHOLESKY]
    if not winners:
        return "Use either" if set(choices) == {_NO_DIFFERENCE} else "Undecided"
    if len(winners) == 1:
        return f"Use {_NAMES[winners[0]]}"
    switch = len(choices) - choices[::-1].index(winners[0])
    if switch == len(choices) or winners[1] in choices[: switch - 1]:
        return "It depends on the size"
    return f"Use {_NAMES[winners[0]]}, and {_NAMES[winners[1]]} from size {epochs[switch].size}"


def _caveats(entry: ResultFolder, timings: Timings) -> Iterator[str]:
    if timings.device.type == "cpu" or timings.device.evidence == "real runtime, no hardware":
        yield "All work ran on the CPU, so the hybrid solver's copies cross no bus."
    if timings.device.evidence == "unknown hardware":
        yield "UNKNOWN HARDWARE: nobody has described the device, so it may be software."
    if timings.factorisation == "host-fallback":
        yield "The runtime ran the on-device solver's factorisation on the host as well."
    elif timings.factorisation == "unknown":
        yield "The runtime does not tell where the on-device solver's factorisation ran."
    if any(case.wrong or case.failed for case in timings.cases):
        yield "SOME WORK FAILED or gave a wrong answer, and has no timing."
    if entry.submitted:
        yield "These timings were submitted, and are taken on trust."
    yield markup.circumstances(timings)


def _plots(entry: ResultFolder, timings: Timings, gallery: Gallery) -> Iterator[str]:
    solves = [case for case in timings.of("solve") if case.size in ANCHORS]
    times = {s: [(float(c.size), (c.median(s) or 0) * 1e3) for c in solves] for s in SOLVERS}
    title, name = "Time of a solve, in ms", f"time-{entry.folder}"
    yield gallery.add(name, title, "anchors, R", times, ticks_at_points=True)
    conditions = {l2: timings.value("condition", l2, "oracle") or 0 for l2 in RIDGES}
    errors = {
        solver: [(conditions[l2], timings.value("error", l2, solver) or 0) for l2 in RIDGES]
        for solver in SOLVERS
    }
    title = f"Relative error of predictions, R = {USUAL_ANCHORS}"
    yield gallery.add(f"error-{entry.folder}", title, "condition number", errors)


def _solver_rows(timings: Timings) -> Iterator[list[object]]:
    for name, title in _SOLVER_ROWS.items():
        for case in timings.of(name):
            times = [markup.time_of(case, solver) for solver in SOLVERS]
            yield [title.format(case.size), *times, case.ratio() or "", _choice(case)]


def _other_rows(timings: Timings) -> Iterator[list[object]]:
    for name, (title, *variants) in _OTHER_ROWS.items():
        for case in timings.of(name):
            bits = {True: "; bit-identical", False: "; results differ bitwise", None: ""}[
                case.same_bits
            ]
            times = [f"{variant}: {markup.time_of(case, variant)}" for variant in variants]
            yield [title.format(case.size), *times, f"{case.ratio(*variants) or ''}{bits}"]


def _figure_row(figure: Tracked) -> list[object]:
    value = markup.megabytes(figure.value) if figure.name == "memory" else f"{figure.value:.3g}"
    value += " (counted on sim-cuda, emulated)" if figure.emulated else ""
    return [f"{_FIGURES[figure.name]}, {figure.size}", figure.variant, value]


def _tables(timings: Timings) -> Iterator[str]:
    heading = ["Work", *(f"{solver} (ms)" for solver in SOLVERS), "hybrid / device", "Faster"]
    yield markup.table(heading, _solver_rows(timings))
    if rows := list(_other_rows(timings)):
        yield markup.table(["Work", "A (ms)", "B (ms)", "A / B"], rows)
    if rows := [_figure_row(each) for each in timings.tracked if each.name in _FIGURES]:
        yield markup.table(["Figure", "Of", "Value"], rows)


def section(results: Results, gallery: Gallery) -> Iterator[str]:
    yield "## On-device or hybrid Cholesky"
    if not results.timed:
        yield "Not measured. `nox -s bench` measures it."
    for entry, timings in results.timed:
        alone, in_a_fit = _by_size(timings.of("solve"), "R = "), _by_size(timings.of("epoch"))
        yield f"### {markdown(f'{timings.device.target}: {timings.device.name}')}"
        advice = markdown(_advice(timings.of("epoch")))
        yield f"**{advice}.** " + markdown(f"In a fit: {in_a_fit}. Alone: {alone}.")
        yield markdown(" ".join(_caveats(entry, timings)))
        yield "\n".join(filter(None, _plots(entry, timings, gallery)))
        yield markup.folded("All timings and tracked figures", *_tables(timings))
