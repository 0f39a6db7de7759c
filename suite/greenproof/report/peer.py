"""greenfit beside igl, against the project's goals."""

from collections.abc import Iterator

from greenproof.benchmarks.plan import (
    CHOLESKY,
    COMPILED,
    IGL_COMPILED,
    OPERATORS,
    PEER_SIZES,
    SEPARABLE,
)
from greenproof.records.timings import Ratio, Timings
from greenproof.report import markup
from greenproof.report.store import Results
from greenproof.support.text import markdown

# By benchmark: its title, and how many times as fast greenfit should be.
_MAIN = {
    **{f"beside_solve:{solver}": (f"{solver} solve", 2.0) for solver in CHOLESKY},
    **{f"beside_one_off:{s}": (f"{s} solve through greenfit.solve", 2.0) for s in CHOLESKY},
    "beside_forward:gaussian": ("gaussian kernel", 4.0),
    "beside_backward:gaussian": ("gaussian kernel and its gradients", 2.0),
    "beside_epoch:generic": ("epoch, device branch", 2.0),
    "beside_epoch:cpu": ("epoch, CPU branch", 1.0),
    "beside_step": ("step of a later epoch, from graphs on CUDA", 1.5),
}
_OTHER_OPERATORS = {
    f"beside_{passes}:{operator}": (f"{operator} kernel{words}", 1.5)
    for operator in OPERATORS[1:]
    for passes, words in (("forward", ""), ("backward", " and its gradients"))
}
# By benchmark: its title, what the compiled branch is held against, and the goal.
_COMPILED = {
    "beside_epoch:generic": ("epoch", "igl", 2.0),
    "beside_step": ("step of a later epoch", IGL_COMPILED, 1.5),
    "beside_forward:gaussian": ("gaussian kernel", "igl", 7.0),
    **{
        name: (title, "greenfit", 3.0)
        for name, (title, _) in _OTHER_OPERATORS.items()
        if not name.endswith(SEPARABLE)
    },
}
_TIME_HEADING = ["Work", "greenfit (ms)", "igl (ms)", "Floor (ms)", "igl / greenfit", "Goal"]
_MET = "met"


def _outcome(ratio: Ratio | None, goal: float) -> str:
    if not ratio:
        return "not measured"
    return _MET if ratio.low >= goal else "MISSED" if ratio.high < goal else "too close to tell"


def _beside(value: float, goal: float | None) -> str:
    """With as many decimals as tell it from a goal that it does not equal."""
    texts = (f"{value:.{decimals}f}" for decimals in range(2, 17))
    return next((text for text in texts if float(text) != goal or value == goal), repr(value))


def _against(goal: float, ratio: Ratio | None) -> list[str]:
    figures = "{} ({} to {})".format(*(_beside(each, goal) for each in ratio)) if ratio else ""
    return [figures, f"{goal:g} or more: {_outcome(ratio, goal)}"]


def _time_rows(timings: Timings, goals: dict[str, tuple[str, float]]) -> Iterator[list[str]]:
    for name, (title, goal) in goals.items():
        for case in timings.of(name):
            yield [
                f"{title}, {case.size}",
                markup.time_of(case, "greenfit"),
                markup.time_of(case, "igl") + (" (wrong answer)" if "igl" in case.wrong else ""),
                markup.time_of(case, "floor") if "floor" in case.seconds else "",
                *_against(goal, case.ratio("igl", "greenfit")),
            ]


def _compiled_rows(timings: Timings) -> Iterator[list[str]]:
    for name, (title, rival, goal) in _COMPILED.items():
        for case in (each for each in timings.of(name) if each.compiling):
            if rival == IGL_COMPILED and not case.median(rival):
                continue
            yield [
                f"{title}, {case.size}",
                markup.time_of(case, COMPILED),
                f"{'uncompiled' if rival == 'greenfit' else rival}: {markup.time_of(case, rival)}",
                *_against(goal, case.ratio(rival, COMPILED)),
                case.compile_time() or "",
            ]


def _figures(timings: Timings) -> Iterator[tuple[str, list[float | None], float | None]]:
    """A title, the two values, and the share of igl's that greenfit's should stay within."""
    both = ("greenfit", "igl")
    for solver in CHOLESKY:
        for case in timings.of(f"beside_solve:{solver}"):
            yield (
                f"prediction error, {solver} solve, {case.size}",
                [*map(case.errors.get, both)],
                0.2,
            )
    where = " (on sim-cuda, emulated)" * any(each.emulated for each in timings.tracked)
    for name, title, goal in (("ops", "ops", 0.5), ("launches", "ops but for views", None)):
        for size in PEER_SIZES:
            values = [timings.value(name, size, each) for each in both]
            yield f"{title} per step, {size}{where}", values, goal
    peaks = [timings.value("memory", "large", each) for each in both]
    yield "peak memory of an epoch in MB, large", [peak and peak / 1e6 for peak in peaks], 0.5


def _figure_rows(timings: Timings) -> Iterator[list[str]]:
    for title, (ours, theirs), goal in _figures(timings):
        if ours is not None and theirs:
            outcome = (
                f"{goal} or less: {_MET if ours <= goal * theirs else 'MISSED'}" if goal else ""
            )
            yield [title, f"{ours:.3g}", f"{theirs:.3g}", _beside(ours / theirs, goal), outcome]


def _long_solves(timings: Timings) -> Iterator[list[str]]:
    for rows in (t.size for t in timings.tracked if t.name == "final_solve seconds"):
        seconds, memory, share = (
            timings.value(f"final_solve {name}", rows, "device")
            for name in ("seconds", "memory", "share")
        )
        peak = "" if memory is None else markup.megabytes(memory)
        yield [rows, f"{seconds or 0:.3g}", peak, "" if share is None else f"{100 * share:.2g}%"]


def _blocks(timings: Timings) -> Iterator[str]:
    yield f"## {markdown(f'greenfit beside {timings.peer}')}"
    yield markdown(f"On {timings.device.name}. {markup.circumstances(timings)}") + (
        " A floor is the Gram alone for a solve, and the encoder alone for an epoch."
        " `nox -s conformance-igl` measures all this."
    )
    yield markup.table(_TIME_HEADING, _time_rows(timings, _MAIN))
    heading = ["Figure", "greenfit", "igl", "greenfit / igl", "Goal"]
    yield markup.table(heading, _figure_rows(timings))
    if rows := list(_compiled_rows(timings)):
        heading = ["Work", "Compiled (ms)", "Rival (ms)", "Rival / compiled", "Goal", "Compiling"]
        yield markup.table(heading, rows)
    others = list(_time_rows(timings, _OTHER_OPERATORS))
    met = sum(row[-1].endswith(f": {_MET}") for row in others)
    title = f"The other operators: {met} of {len(others)} goals met"
    yield markup.folded(title, markup.table(_TIME_HEADING, others))
    heading = ["Rows", "Seconds", "Memory above the data", "Share of the error limit"]
    title = "greenfit's final solve over many rows, once each"
    yield markup.folded(title, markup.table(heading, _long_solves(timings)))


def section(results: Results) -> Iterator[str]:
    for entry in results.entries:
        if entry.peer and not entry.peer.device.emulated:
            yield from _blocks(entry.peer)
