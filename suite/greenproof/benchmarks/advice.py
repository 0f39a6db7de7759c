"""What a device's timings say: which solver, how far it reaches, and how sure that is."""

from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple

from greenproof.benchmarks.plan import CONTENDERS, RIDGES
from greenproof.records.timings import TimedCase, Timings

NAMES = {
    "device": "the on-device solver",
    "hybrid": "the hybrid solver",
    "device64": "the float64 on-device solver",
}


class Advice(NamedTuple):
    headline: str
    is_firm: bool
    which: str
    reach: str
    certainty: str


def leaders(case: TimedCase) -> list[str]:
    """The solvers that work, and than which no other is clearly faster."""
    timed = list(filter(case.median, CONTENDERS))

    def is_beaten(solver: str) -> bool:
        ratios = filter(None, (case.ratio(solver, other) for other in timed))
        return any(ratio.is_clear and ratio.median > 1 for ratio in ratios)

    return [solver for solver in timed if not is_beaten(solver)] or timed


def outcome(case: TimedCase) -> str:
    best = leaders(case)
    if len(best) > 2:
        return "all three tie"
    if len(best) > 1:
        return f"{' and '.join(best)} tie"
    is_alone = sum(bool(case.median(solver)) for solver in CONTENDERS) == 1
    return "none works" if not best else f"only {best[0]} works" if is_alone else f"{best[0]} leads"


def _by_size(cases: list[TimedCase], unit: str) -> str:
    """Such as "hybrid leads at R = 32 to 64; device and hybrid tie from R = 128"."""
    stretches = [(words, [c.size for c in group]) for words, group in groupby(cases, outcome)]

    def in_words(words: str, sizes: list[str]) -> str:
        if len(sizes) > 1 and sizes[-1] == cases[-1].size:
            return f"{words} " + (f"from {unit}{sizes[0]}" if stretches[1:] else "at every size")
        return f"{words} at {unit}{' to '.join(dict.fromkeys([sizes[0], sizes[-1]]))}"

    return "; ".join(in_words(*each) for each in stretches) or "not measured"


def _choice(epochs: list[TimedCase]) -> tuple[str, str | None, bool]:
    """The headline, its solver, and whether that leads at most sizes. Fits decide it."""
    best = [leaders(case) for case in epochs]
    always = [solver for solver in CONTENDERS if best and all(solver in each for each in best)]
    if len(always) == 1 and 2 * sum(len(each) == 1 for each in best) > len(best):
        return f"Use {NAMES[always[0]]}", always[0], True
    if "device64" in always:
        return (
            f"No clear winner in time, and {NAMES['device64']} is the most accurate",
            "device64",
            False,
        )
    if len(always) == 1:
        return f"No clear winner, though no fit is slower with {NAMES[always[0]]}", always[0], False
    if always:
        return "No clear winner", always[0], False
    return "It depends on the size" if any(best) else "Undecided", None, False


def _holds_to(timings: Timings, figure: str, solver: str) -> str | None:
    """The hardest of the tried problems up to which the solver refused none."""
    solved = list(takewhile(lambda l2: timings.value(figure, l2, solver) is not None, RIDGES))
    if not (condition := solved and timings.value("condition", solved[-1], "oracle")):
        return None
    return f"{'at least ' * (solved[-1] == RIDGES[-1])}{condition:.0e} (l2 = {solved[-1]})"


def _reach(timings: Timings, solver: str | None) -> str:
    sizes = [case.size for case in timings.of("solve") if case.seconds]
    reach = f"Timed up to R = {sizes[-1]}. " if sizes else ""
    solver = solver or "device"
    step, once = (_holds_to(timings, f, solver) for f in ("step_error", "solve_error"))
    if not (step and once):
        return f"{reach}Its reach in conditioning was not measured."
    reach += f"{solver} converges in a training step up to a condition of {step}, and in a "
    reach += f"one-off solve up to {once}."
    if solver == "device64":
        return reach
    if further := _holds_to(timings, "step_error", "device64"):
        return f"{reach} Past those, use device64, which reaches {further}."
    return f"{reach} Past those, solve with device64 on the CPU."


def _lacks_epochs(timings: Timings) -> bool:
    return any(name.startswith("epoch ") for name in timings.omitted)


def _certainty(timings: Timings, solver: str | None, *, leads: bool) -> str:
    if noise := timings.noise():
        return f"Not sure: the run was NOISY, as {noise}."
    if _lacks_epochs(timings):
        return "Not sure: the time budget left out some sizes of the fit."
    if not (solver and leads):
        return "Not sure of any lead: none is clear at most sizes."
    case = next(each for each in reversed(timings.of("epoch")) if leaders(each) == [solver])
    ratios = [(r, s) for s in CONTENDERS if s != solver and (r := case.ratio(s, solver))]
    if not ratios:
        return "No other solver gave a right answer."
    ratio, rival = min(ratios)
    return f"At size {case.size}, an epoch with {rival} takes {ratio} times as long."


def of(timings: Timings) -> Advice:
    # A case that was left out stays on record if a variant was wrong, and then has no times.
    timed = [c for c in timings.cases if f"{c.benchmark} {c.size}" not in timings.omitted]
    timings = replace(timings, cases=timed)
    headline, solver, leads = _choice(timings.of("epoch"))
    in_a_fit, alone = _by_size(timings.of("epoch"), "size "), _by_size(timings.of("solve"), "R = ")
    is_firm = leads and not timings.noise() and not _lacks_epochs(timings)
    if leads and solver and not is_firm:
        headline = f"Perhaps {NAMES[solver]}"
    which = f"In a fit, {in_a_fit}. Alone, {alone}."
    return Advice(
        headline, is_firm, which, _reach(timings, solver), _certainty(timings, solver, leads=leads)
    )
