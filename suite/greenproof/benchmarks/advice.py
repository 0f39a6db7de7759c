"""What a device's timings say: which solver, how far it reaches, and how sure that is."""

from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple

from greenproof.benchmarks.plan import CONTENDERS, RIDGES
from greenproof.records import answer
from greenproof.records.timings import REPLAYED, TimedCase, Timings

_COMPARED = (*CONTENDERS, REPLAYED)
# Those of `limits.workload`, which needs torch.
PROMISED_ERRORS = {"step_error": 2.0**-5, "solve_error": 1e-4}


class Advice(NamedTuple):
    headline: str
    which: str
    reach: str
    certainty: str


def leaders(case: TimedCase) -> list[str]:
    """The solvers that work, and than which no other is clearly faster."""
    timed = list(filter(case.median, _COMPARED))

    def is_beaten(solver: str) -> bool:
        ratios = filter(None, (case.ratio(solver, other) for other in timed))
        return any(ratio.is_clear() and ratio.median > 1 for ratio in ratios)

    return [solver for solver in timed if not is_beaten(solver)] or timed


def outcome(case: TimedCase) -> str:
    best = leaders(case)
    if len(best) > 1:
        return f"{', '.join(best[:-1])} and {best[-1]} tie"
    is_alone = sum(bool(case.median(solver)) for solver in _COMPARED) == 1
    return "none works" if not best else f"only {best[0]} works" if is_alone else f"{best[0]} leads"


def _by_size(cases: list[TimedCase], unit: str) -> str:
    """Such as "hybrid leads at R = 32 to 64; device and hybrid tie from R = 128"."""
    stretches = [(words, [c.size for c in group]) for words, group in groupby(cases, outcome)]

    def in_words(words: str, sizes: list[str]) -> str:
        if len(sizes) > 1 and sizes[-1] == cases[-1].size:
            return f"{words} " + (f"from {unit}{sizes[0]}" if stretches[1:] else "at every size")
        return f"{words} at {unit}{' to '.join(dict.fromkeys([sizes[0], sizes[-1]]))}"

    return "; ".join(in_words(*each) for each in stretches) or "not measured"


def _holds_to(timings: Timings, figure: str, solver: str) -> str | None:
    """The hardest of the tried problems up to which the solver refused none, and got none wrong."""

    def is_solved(l2: str) -> bool:
        error = timings.value(figure, l2, solver)
        return error is not None and error <= PROMISED_ERRORS[figure]

    solved = list(takewhile(is_solved, RIDGES))
    if not (condition := solved and timings.value("condition", solved[-1], "oracle")):
        return None
    return f"{'at least ' * (solved[-1] == RIDGES[-1])}{condition:.0e} (l2 = {solved[-1]})"


def _reach(timings: Timings, solver: str) -> str:
    sizes = [case.size for case in timings.of("solve") if case.seconds]
    reach = f"Timed up to R = {sizes[-1]}. " if sizes else ""
    step, once = (_holds_to(timings, f, solver) for f in ("step_error", "solve_error"))
    if not (step and once):
        return f"{reach}Its reach in conditioning was not established."
    reach += f"{solver} converges in a training step up to a condition of {step}, and in a "
    reach += f"one-off solve up to {once}."
    if further := _holds_to(timings, "step_error", "device64"):
        return f"{reach} Past those, use device64, which reaches {further}."
    return f"{reach} Past those, solve with device64 on the CPU."


def _certainty(timings: Timings, fit: TimedCase | None) -> str:
    over = f", here over {fit.processes} processes" if fit and fit.processes > 1 else ""
    sentences = [f"Intervals are 95%{over}."]
    if noise := timings.noise():
        sentences.append(f"They are wider than on a quiet machine, as {noise}.")
    if any(name.startswith(f"{fit.benchmark} " if fit else "") for name in timings.omitted):
        sentences.append("The time budget left out some sizes of the fit.")
    return " ".join(sentences)


def of(timings: Timings) -> Advice:
    # A case that was left out stays on record if a variant was wrong, and then has no times.
    timed = [c for c in timings.cases if f"{c.benchmark} {c.size}" not in timings.omitted]
    timings = replace(timings, cases=timed)
    fits, fit = answer.fits(timings), answer.usual_fit(timings)
    which = f"In a fit, {_by_size(fits, 'size ')}. Alone, {_by_size(timings.of('solve'), 'R = ')}."
    if fits and all("device64" in leaders(case) for case in fits):
        which += " No fit is clearly slower with device64, which is the most accurate."
    solver = "hybrid" if fit and leaders(fit) == ["hybrid"] else "device"
    return Advice(answer.of(timings), which, _reach(timings, solver), _certainty(timings, fit))
