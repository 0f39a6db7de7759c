"""`greenproof bench`: variants take turns, so that drift in the machine hits all of them alike."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from greenproof.benchmarks import advice, load
from greenproof.benchmarks.plan import DEFAULT, PROCESSES, Benchmark, Plan
from greenproof.benchmarks.timer import Timer, WorkFailed, calls_per_sample, with_threads
from greenproof.records import provenance, runs
from greenproof.records.runs import Device
from greenproof.records.timings import TimedCase, Timings, Tracked, milliseconds
from greenproof.run.supervisor import Supervisor
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import note, printable

_MOST_ROUNDS = 12
_WARM_AT_ONCE = 1.0  # seconds; a CPU's first call of longer work is no slower than its second
_COUNTED = ("transfers", "ops", "beside_ops")
_IN_A_FRESH_PROCESS = ("memory", "beside_memory", "final_solve")


@dataclass
class _Schedule:
    """How a case is sampled. The first process settles it for all."""

    case: TimedCase
    calls: dict[str, int]
    rounds: int
    cold: list[str]  # variants that each process must warm up


def _admit(timer: Timer, benchmark: Benchmark, size: str) -> TimedCase:
    """A case with no samples yet, of the variants that deserve them."""
    case, bits = TimedCase(benchmark.name, size, {}, processes=PROCESSES), []
    timer.ask("forget")
    for variant in benchmark.variants:
        try:
            if not timer.ask("prepare", benchmark.name, size, variant):
                continue
            answer = timer.ask("judge", variant)
        except WorkFailed as failure:
            case.failed[variant] = str(failure)
            continue
        if answer["error"] is not None and math.isfinite(answer["error"]):
            case.errors[variant] = float(f"{answer['error']:.3g}")
        if not answer["right"]:
            case.wrong.append(variant)
        if answer["right"] or variant == "igl":  # whose time is the yardstick, right or not
            case.seconds[variant] = []
            bits.append(answer["bits"])
    if len(bits) > 1 and all(bits):
        case.same_bits = len(set(bits)) == 1
    return case


def _schedule(timer: Timer, case: TimedCase, budget: float) -> _Schedule:
    once = {variant: timer.ask("time", variant, 1) for variant in case.seconds}
    calls = {variant: calls_per_sample(seconds) for variant, seconds in once.items()}
    one_round = sum(once[variant] * calls[variant] for variant in once) or budget
    on_cpu = timer.about()["device"]["type"] == "cpu"
    cold = [variant for variant in once if once[variant] < _WARM_AT_ONCE or not on_cpu]
    return _Schedule(case, calls, min(math.ceil(budget / one_round), _MOST_ROUNDS), cold)


def _warm_up(timer: Timer, schedule: _Schedule) -> None:
    case = schedule.case
    timer.ask("forget")
    for variant in case.seconds:
        timer.ask("prepare", case.benchmark, case.size, variant)
    for variant in schedule.cold:
        # A tracing runtime compiles anew once a fit has an optimizer state.
        timer.ask("time", variant, 1 if timer.about()["device"]["type"] == "cpu" else 2)


def _sample(timer: Timer, schedule: _Schedule, process: int) -> None:
    """The order changes only between processes: running twice in a row would favour a variant."""
    for _ in range(schedule.rounds):
        for variant in sorted(schedule.calls, reverse=process % 2 == 1):
            seconds = timer.ask("time", variant, schedule.calls[variant])
            schedule.case.seconds[variant].append(float(f"{seconds:.4g}"))


def _margin(settings: Settings, checks: str) -> dict[str, float]:
    supervisor = Supervisor(
        replace(settings, profile="quick"), 300, lambda _: None, f"test_{checks}"
    )
    supervisor.run()
    judged = [check for check in supervisor.checks.values() if check.status != "unsupported"]
    shares = [math.inf if c.failed and (c.share or 0) <= 1 else c.share or 0 for c in judged]
    return {"margin": max(shares)} if shares and not supervisor.pending else {}


def _track(
    settings: Settings, plan: Plan, variables: dict[str, str], host: bool
) -> Iterator[Tracked]:
    for benchmark in plan.tracked:
        # The host transfers nothing and has blocks of its own, so CUDA's branch is counted.
        emulated = host and benchmark.name in _COUNTED
        where = replace(settings, device="sim-cuda") if emulated else settings
        with ExitStack() as stack:
            timer = None
            for size, variant in benchmark.combinations():
                if benchmark.name == "margin":
                    figures = _margin(settings, variant)
                else:
                    if timer is None or benchmark.name in _IN_A_FRESH_PROCESS:
                        stack.close()
                        timer = stack.enter_context(Timer(where, variables))
                    try:
                        figures = timer.ask("track", benchmark.name, size, variant)
                    except (WorkFailed, CommandError) as failure:
                        note(f"Note: {benchmark.name} is not tracked: {failure}")
                        break
                for name, value in figures.items():
                    rounded = float(f"{value:.4g}") if value < 1e300 else runs.UNBOUNDED
                    yield Tracked(name, size, variant, rounded, emulated)


def _describe(case: TimedCase) -> str:
    parts = [f"{v} {milliseconds(seconds)} ms" for v in case.seconds if (seconds := case.median(v))]
    parts += [f"{variant} WRONG" for variant in case.wrong]
    parts += [f"{variant} FAILED ({why})" for variant, why in case.failed.items()]
    return printable(f"{case.benchmark} {case.size}: {', '.join(parts)}")


def summary(timings: Timings) -> str:
    lines = list(map(_describe, timings.cases))
    if timings.of("epoch") or timings.of("solve"):
        said = advice.of(timings)
        ending = [f"Recommendation. {said.headline}. {said.which}", said.reach, said.certainty]
        lines += ["", *map(printable, ending)]
    elif noise := timings.noise():
        lines.append(f"The run is marked as noisy: {noise}.")
    return "\n".join(lines)


def _time(
    settings: Settings, plan: Plan, variables: dict[str, str]
) -> tuple[Timer, list[TimedCase]]:
    schedules = []
    with Timer(settings, variables) as first:
        first.require_real_device()
        if notice := first.about()["notice"]:
            note(f"Note: {notice}.")
        note(f"Timing in process 1 of {PROCESSES}")
        for benchmark in plan.timed:
            for size in benchmark.sizes:
                schedules.append(_schedule(first, _admit(first, benchmark, size), plan.seconds))
                _sample(first, schedules[-1], 0)
    for process in range(1, PROCESSES):
        note(f"Timing in process {process + 1} of {PROCESSES}")
        with Timer(settings, variables) as timer:
            for schedule in schedules:
                _warm_up(timer, schedule)
                _sample(timer, schedule, process)
    return first, [s.case for s in schedules if s.case.seconds or s.case.wrong or s.case.failed]


def run(settings: Settings, plan: Plan = DEFAULT, threads: int | None = None) -> Timings:
    load_before, meter = load.average(), load.Meter()
    variables = with_threads(threads) if threads else {}
    try:
        first, cases = _time(settings, plan, variables)
    except WorkFailed as failure:
        raise CommandError(
            f"work that had run once has failed since ({failure}). "
            "`greenproof run --soak 600` looks for the cause.",
            Exit.NOT_CONFORMANT,
        ) from None
    about = first.about()
    device = files.convert(Device, about["device"])
    return Timings(
        device=device,
        suite=provenance.suite(),
        date=provenance.now(),
        environment=about["environment"],
        factorisation=about["factorisation"],
        load=load_before,
        others=meter.share_of_others(),
        peer=about.get("peer"),
        cases=cases,
        tracked=list(_track(settings, plan, variables, host=device.type == "cpu")),
    )
