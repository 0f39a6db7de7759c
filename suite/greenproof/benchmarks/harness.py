"""`greenproof bench`: times a plan's cases, tracks its figures, and narrows the intervals."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from greenproof.benchmarks import advice, load, sampling
from greenproof.benchmarks.budget import Budget, by_priority
from greenproof.benchmarks.plan import DEFAULT, MOST_PROCESSES, PROCESSES, Benchmark, Plan
from greenproof.benchmarks.timer import Timer, WorkFailed, with_threads
from greenproof.records import answer, provenance, runs
from greenproof.records.runs import Device
from greenproof.records.timings import TimedCase, Timings, Tracked, milliseconds
from greenproof.run.supervisor import Supervisor
from greenproof.support import files, resources
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings
from greenproof.support.text import counted, listed, note, printable

MARGINS = ("margin", "op_margin")
_USUAL_FITS_WEIGHT = 6  # of its time over another case's, since the answer rests on it
_COUNTED = ("transfers", "ops", "beside_ops")
_IN_A_FRESH_PROCESS = ("memory", "beside_memory", "final_solve")


def _margins(settings: Settings, benchmark: Benchmark) -> Iterator[Tracked]:
    """The largest share of a limit, in each module of checks or for each op."""
    is_by_op = benchmark.name == "op_margin"
    starts = {v: f"ops.accuracy[{v}-" if is_by_op else f"{v}." for v in benchmark.variants}
    selection = " or ".join(start if is_by_op else f"test_{v}" for v, start in starts.items())
    supervisor = Supervisor(replace(settings, profile="quick"), 300, lambda _: None, selection)
    supervisor.run()
    if supervisor.pending:
        raise WorkFailed(supervisor.stopped)
    judged = [check for check in supervisor.checks.values() if check.status != "unsupported"]
    for variant, start in starts.items():
        own = [check for check in judged if check.id.startswith(start)]
        shares = [math.inf if c.failed and (c.share or 0) <= 1 else c.share or 0 for c in own]
        if shares:
            yield Tracked(benchmark.name, "quick", variant, _rounded(max(shares)))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}") if value < 1e300 else runs.UNBOUNDED


class _Tracker(ExitStack):
    """Keeps one process for as long as the figures allow."""

    def __init__(self, settings: Settings, variables: dict[str, str], *, is_host: bool) -> None:
        super().__init__()
        self.settings, self.variables, self.is_host = settings, variables, is_host
        self._open: tuple[Timer, bool] | None = None  # and whether its device is emulated

    def end_process(self) -> None:
        self.close()
        self._open = None

    def _timer(self, *, emulated: bool, fresh: bool) -> Timer:
        if fresh or not self._open or self._open[1] != emulated:
            self.end_process()
            where = replace(self.settings, device="sim-cuda") if emulated else self.settings
            self._open = self.enter_context(Timer(where, self.variables)), emulated
        return self._open[0]

    def figures(self, benchmark: Benchmark) -> Iterator[Tracked]:
        if benchmark.name in MARGINS:
            self.end_process()  # a device may admit one only
            yield from _margins(self.settings, benchmark)
            return
        # The host transfers nothing and has blocks of its own, so CUDA's branch is counted.
        emulated = self.is_host and benchmark.name in _COUNTED
        for size, variant in benchmark.combinations():
            timer = self._timer(emulated=emulated, fresh=benchmark.name in _IN_A_FRESH_PROCESS)
            for name, value in timer.ask("track", benchmark.name, size, variant).items():
                yield Tracked(name, size, variant, _rounded(value), emulated)


def _describe(case: TimedCase) -> str:
    parts = [f"{v} {milliseconds(seconds)} ms" for v in case.seconds if (seconds := case.median(v))]
    parts += [f"{variant} WRONG" for variant in case.wrong]
    parts += [f"{variant} FAILED ({why})" for variant, why in case.failed.items()]
    compiling = f"; compiling takes {words}" if (words := case.compile_time()) else ""
    return printable(f"{case.benchmark} {case.size}: {', '.join(parts)}{compiling}")


def summary(timings: Timings) -> str:
    lines = list(map(_describe, timings.cases))
    over = [t.variant for t in timings.tracked if t.name in MARGINS and t.value > 1]
    over += [
        f"{t.variant}'s {t.name} at l2 = {t.size}"
        for t in timings.tracked
        if t.value > advice.PROMISED_ERRORS.get(t.name, math.inf)
    ]
    if over:
        lines.append(printable(f"{listed('OVER A LIMIT', over)}. `greenproof run` judges that."))
    if omission := timings.omission():
        lines.append(
            printable(omission + ("" if timings.partial else " Raise --budget to get them."))
        )
    if answer.fits(timings) or timings.of("solve"):
        said = advice.of(timings)
        ending = [said.headline, said.which, said.reach, said.certainty]
        ending += answer.caveats(timings)
        lines += ["", *map(printable, ending)]
    elif noise := timings.noise():
        lines.append(f"The run is marked as noisy: {noise}.")
    return "\n".join(lines)


def _settle(first: Timer, plan: Plan, budget: Budget, cases: list[TimedCase]) -> None:
    """Adds to `cases`, so that a wrong answer outlasts a crash."""
    if notice := first.about()["notice"]:
        note(f"Note: {notice}.")
    within = f", with {plan.budget:,.0f} s for the whole" if plan.budget < math.inf else ""
    note(f"Timing in process 1 of {PROCESSES}{within}")
    for benchmark, size in by_priority(plan):
        if budget.admits(benchmark.name, size, PROCESSES - 1):
            cases.append(case := TimedCase(benchmark.name, size, {}))
            weight = _USUAL_FITS_WEIGHT if (benchmark.name, size) == answer.USUAL_FIT else 1
            sampler = sampling.settle(first, case, benchmark.variants, weight * plan.seconds)
            budget.samplers += [sampler] if case.seconds else []
            budget.trim(PROCESSES)
            if sampler in budget.samplers:
                sampler.sample(first)


def _repeat(settings: Settings, variables: dict[str, str], budget: Budget) -> None:
    for process in range(1, PROCESSES):
        budget.trim(left := PROCESSES - process)
        estimate = f"about {budget.estimate(left):,.0f} s of timing left"
        note(f"Timing in process {process + 1} of {PROCESSES}; {estimate}")
        with Timer(settings, variables) as timer:
            timer.about()
            for sampler in budget.samplers:
                sampler.repeat(timer)


def _time(
    settings: Settings, plan: Plan, variables: dict[str, str], budget: Budget
) -> tuple[Timer, list[TimedCase], bool]:
    """With whether the cases are whole. If not, only their faults are left."""
    cases, started, is_whole = list[TimedCase](), time.monotonic(), True
    try:
        with Timer(settings, variables) as first:
            first.require_real_device()
            budget.start_up = time.monotonic() - started
            _settle(first, plan, budget, cases)
        _repeat(first.pinned(), variables, budget)
    except (CommandError, KeyboardInterrupt) as stop:
        if not any(case.wrong or case.failed for case in cases):
            raise
        note(f"Note: {str(stop) or 'interrupted.'}")
        cases = [TimedCase(c.benchmark, c.size, {}, c.wrong, failed=c.failed) for c in cases]
        is_whole = False
    order = [(each.name, size) for each in plan.timed for size in each.sizes]
    cases.sort(key=lambda case: order.index((case.benchmark, case.size)))
    return first, [case for case in cases if case.seconds or case.wrong or case.failed], is_whole


def _refine(settings: Settings, variables: dict[str, str], budget: Budget, found: Timings) -> None:
    for process in range(PROCESSES, MOST_PROCESSES):
        if not (further := budget.further_rounds(answer.usual_fit(found))):
            return
        note(f"Timing in process {process + 1}, to narrow {counted(len(further), 'interval')}")
        try:
            with Timer(settings, variables) as timer:
                timer.about()
                for sampler, rounds in further.items():
                    sampler.repeat(timer, rounds)
        except (CommandError, KeyboardInterrupt) as stop:  # which must not cost the timings
            note(f"Note: {str(stop) or 'interrupted.'}")
            found.partial, found.omitted = True, [*found.omitted, "further samples"]
            return


def _track_all(tracker: _Tracker, plan: Plan, budget: Budget, found: Timings) -> None:
    untracked = list(plan.tracked)
    try:
        for benchmark in plan.tracked:
            try:
                if budget.admits_tracking(benchmark.name):
                    note(f"Tracking {benchmark.name}")
                    found.tracked += [*tracker.figures(benchmark)]
                untracked.remove(benchmark)
            except (WorkFailed, CommandError) as failure:  # which must not cost the timings
                note(f"Note: {benchmark.name} is not tracked: {failure}")
                tracker.end_process()
    finally:
        found.omitted = [*budget.omitted, *(benchmark.name for benchmark in untracked)]
        found.partial = bool(untracked) or None


def _under_contention(share: float, threads: int | None) -> dict[str, str]:
    """torch's threads spin while they wait, which is ruinous if one is kept off its core."""
    # Half of the idle cores, since a core may be a hardware thread.
    count = threads or max(int(resources.cores() * (1 - share) / 2), 1)
    if not threads and (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        count = min(count, max(int(asked), 1))
    note(
        f"Note: other processes use {share:.0%} of this machine. Timing on "
        f"{counted(count, 'host thread')}, without spinning."
    )
    return with_threads(count) | {"OMP_WAIT_POLICY": "passive"}


def run(settings: Settings, plan: Plan = DEFAULT, threads: int | None = None) -> Timings:
    budget, load_before, meter = Budget(plan), load.average(), load.Meter()
    variables = with_threads(threads) if threads else {}
    if contention := load.contention():
        variables = _under_contention(contention, threads)
    # An empty cache makes the first process's compile times those of a new user.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        with_cache = variables | {"TORCHINDUCTOR_CACHE_DIR": cache}
        first, cases, is_whole = _time(settings, plan, with_cache, budget)
        about, settings = first.about(), first.pinned()
        found = Timings(
            device=files.convert(Device, about["device"]),
            requested_device=settings.device,
            suite=provenance.suite(),
            date=provenance.now(),
            environment=about["environment"],
            factorisation=about["factorisation"],
            load=load_before,
            peer=about.get("peer"),
            cases=cases,
        )
        if not is_whole:
            return replace(found, partial=True, omitted=["every time"])
        with suppress(KeyboardInterrupt):  # what has been timed is kept
            with _Tracker(settings, variables, is_host=found.device.type == "cpu") as tracker:
                _track_all(tracker, plan, budget, found)
            if plan.refines and plan.budget < math.inf:
                _refine(settings, with_cache, budget, found)
    others = meter.share_of_others()
    found.others = max(contention, others or 0) if contention else others
    return found
