"""What `advise` found, the recommendation that follows, and both as text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from greenproof.records import answer, view
from greenproof.records.runs import Device
from greenproof.records.timings import CROWDED, Ratio, milliseconds
from greenproof.support import files
from greenproof.support.text import aligned, as_lines, counted

_ACCURATE = 1e-4  # relative error of the weights
_DIGIT = 3  # times the least error, up to which another is as good
_PLAIN_LEAD = 1.3  # which counts however wide the intervals are
_CLEAR_LEAD = 1.1  # rounds in one process are correlated, so their intervals alone are too narrow


@dataclass
class Interval:
    """Seconds: the median, and the sign test's interval of at least 95%."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{} ({} to {})".format(*map(milliseconds, (self.median, self.low, self.high)))


@dataclass
class Solver:
    name: str
    obstacle: str | None = None  # why it gave no weights
    weight_error: float | None = None
    prediction_error: float | None = None
    converges_in_a_step: bool | None = None
    alone: Interval | None = None
    behind_a_queue: Interval | None = None
    step_error: float | None = None  # of the weights of a step's solve, if its flag was true
    replayed: Interval | None = None  # a step's solve from a graph, behind a full queue

    @property
    def in_a_step(self) -> Interval | None:
        """As a fit runs it by default."""
        return self.replayed or self.behind_a_queue


@dataclass
class Findings:
    device: Device
    rows: int
    anchors: int
    targets: int
    l2: float
    is_drawn: bool
    condition: float
    step_rows: int
    others: float | None  # the share of the machine that other processes used
    solvers: list[Solver]
    ratio: Ratio | None = None  # of a step's solve: the hybrid one's time over the on-device one's


@dataclass
class Recommendation:
    solver: str | None
    reason: str
    in_a_step: str | None = None


def _is_slower(own: Interval, fastest: Interval) -> bool:
    lead = own.median / fastest.median
    return lead > _PLAIN_LEAD or (lead > _CLEAR_LEAD and own.low > fastest.high)


def _best(
    solvers: list[Solver],
    time: Callable[[Solver], Interval | None],
    error: Callable[[Solver], float | None],
) -> list[Solver]:
    """Those that are not clearly slower than the fastest. The most accurate come first."""
    times = {each.name: found for each in solvers if (found := time(each))}
    if fastest := min(times.values(), key=lambda each: each.median, default=None):
        solvers = [s for s in solvers if s.name in times and not _is_slower(times[s.name], fastest)]
        solvers.sort(key=lambda each: times[each.name].median)
    least = min((error(each) or 0 for each in solvers), default=0)
    return sorted(solvers, key=lambda each: (error(each) or 0) > _DIGIT * least)


def _why(best: list[Solver], accurate: list[Solver]) -> str:
    first, *tied = best
    rivals = [each for each in accurate if each.alone and each not in best]
    if len(accurate) == 1:
        return "it alone is accurate here"
    if not first.alone:
        return "it is the most accurate, and an emulated device is not timed"
    if tied:
        others = " and ".join(each.name for each in tied)
        return f"its time cannot be told from that of {others}, and it is as accurate or more so"
    seconds, name = min((each.alone.median, each.name) for each in rivals if each.alone)
    return f"it is {seconds / first.alone.median:.1f} times as fast as {name}, the next"


def _is_accurate(error: float | None) -> bool:
    return error is not None and error <= _ACCURATE


def recommendation(found: Findings) -> Recommendation:
    accurate = [each for each in found.solvers if _is_accurate(each.weight_error)]
    if not accurate:
        remedy = "Raise l2" + ("." if found.device.type == "cpu" else ", or try --device cpu.")
        return Recommendation(None, f"no solver gets the weights within {_ACCURATE:.0e}. {remedy}")
    best = _best(accurate, lambda each: each.alone, lambda each: each.weight_error)
    steps = [each for each in accurate if _is_accurate(each.step_error)]
    steps = _best(steps, lambda each: each.in_a_step, lambda each: each.step_error)
    in_a_step = best[0] if best[0] in steps else next(iter(steps), None)
    reason = f"{_why(best, accurate)}. Its weights are within {best[0].weight_error:.1e}."
    return Recommendation(best[0].name, reason, in_a_step.name if in_a_step else None)


def _answer(found: Findings) -> str | None:
    return found.ratio and answer.sentence(
        "In a training step's solve",
        found.ratio,
        is_replayed=any(each.replayed for each in found.solvers if each.name == "device"),
        negligible=_CLEAR_LEAD - 1,
    )


def _caveats(found: Findings) -> Iterator[str]:
    if found.is_drawn:
        yield "The problem was drawn. Your own conditioning may differ: give --phi and --y."
    if found.device.evidence == "emulated":
        yield "EMULATED: nothing is timed, and this says nothing about any hardware."
    elif found.device.type == "cpu":
        yield "The CPU has no queue, and the hybrid solver's copies cross no bus."
    if (found.others or 0) > CROWDED and found.device.evidence != "emulated":
        yield f"Other processes used {found.others:.0%} of the machine, which widens the intervals."


def as_json(found: Findings) -> dict[str, Any]:
    advice = {"recommendation": vars(recommendation(found)), "caveats": list(_caveats(found))}
    solvers = [dict.fromkeys(vars(each)) | files.plain(each) for each in found.solvers]
    return {
        "schema": 1,
        **files.plain(found),
        "solvers": solvers,
        "answer": _answer(found),
        **advice,
    }


def _row(solver: Solver) -> list[str]:
    errors = (f"{error:.1e}" for error in (solver.weight_error, solver.prediction_error))
    step = ["does not converge", "-"]
    if solver.step_error is not None:
        step = [str(solver.behind_a_queue or "-"), f"{solver.step_error:.1e}"]
    return [solver.name, str(solver.alone or "-"), *errors, *step]


def render(found: Findings) -> str:
    advice = recommendation(found)
    heading = ["Solver", "Alone (ms)", "Weights", "Predictions"]
    heading += ["Behind a full queue (ms)", "Step's weights"]
    table = aligned([heading, *(_row(each) for each in found.solvers if not each.obstacle)])
    ending = f"Use {advice.solver}: {advice.reason}" if advice.solver else f"None: {advice.reason}"
    if advice.solver and advice.in_a_step != advice.solver:
        none = f"none is within {_ACCURATE:.0e}: raise l2"
        step = f"use {advice.in_a_step}" if advice.in_a_step else none
        ending += f" In a training step, {step}."
    lines = [
        f"{counted(found.rows, 'row')}, {counted(found.anchors, 'anchor')} and "
        f"{counted(found.targets, 'target')} on {view.describe_device(found.device)}",
        f"Condition of ΦᵀΦ + λI at l2={found.l2:g}: {found.condition:.1e}",
        "",
        *table,
        *(f"{each.name}: {each.obstacle}" for each in found.solvers if each.obstacle),
        *(f"{s.name}, from a graph: {s.replayed} ms a step" for s in found.solvers if s.replayed),
        "",
        "Alone is greenfit.solve, with its relative errors against float64. Behind a full queue is",
        f"a training step's solve, on {counted(found.step_rows, 'row')}, with its own error.",
        "Intervals are 95%, within one process.",
        *_caveats(found),
        "",
        *filter(None, [_answer(found)]),
        f"Recommendation. {ending}",
    ]
    return as_lines(lines)
