"""Times one case. Variants take turns, so that drift in the machine hits all of them alike."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from greenproof.benchmarks.plan import COMPILED
from greenproof.benchmarks.timer import Timer, WorkFailed, calls_per_sample
from greenproof.records.timings import TimedCase
from greenproof.support.text import note

_MOST_ROUNDS = 20
_WARM_AT_ONCE = 0.5  # seconds; a CPU's first call of longer work is no slower than its second


@dataclass(eq=False)
class Sampler:
    """How a case is sampled. The first process settles it for all."""

    case: TimedCase
    calls: dict[str, int]
    rounds: int  # in each of the first processes
    cold: list[str]  # variants that each process must warm up
    set_up: float  # seconds, before a process's first round
    one_round: float  # seconds

    def cost(self, rounds: int | None = None) -> float:
        """The seconds that one more process is expected to take."""
        return self.set_up + (rounds or self.rounds) * self.one_round

    def repeat(self, timer: Timer, rounds: int | None = None) -> None:
        started = time.monotonic()
        timer.ask("forget")
        for variant in [*self.case.seconds]:
            with _entering_failure(self.case, variant):
                _prepare(timer, self.case, variant)
                if variant in self.cold:
                    timer.ask("time", variant, _warm_up_calls(timer))
        self.set_up = time.monotonic() - started
        self.sample(timer, rounds)

    def sample(self, timer: Timer, rounds: int | None = None) -> None:
        """The order changes only between processes: two runs in a row would favour a variant."""
        order = sorted(self.case.seconds, reverse=len(self.case.rounds) % 2 == 1)
        seconds: dict[str, list[float]] = {variant: [] for variant in order}
        started, rounds = time.monotonic(), rounds or self.rounds
        for variant in (each for each in order * rounds if each in self.case.seconds):
            with _entering_failure(self.case, variant):
                taken = timer.ask("time", variant, self.calls[variant])
                seconds[variant].append(float(f"{taken:.4g}"))
        if self.case.seconds:
            self.one_round = (time.monotonic() - started) / rounds
            self.case.add_process({variant: seconds[variant] for variant in self.case.seconds})


@contextmanager
def _entering_failure(case: TimedCase, variant: str) -> Iterator[None]:
    try:
        yield
    except WorkFailed as failure:
        why = case.failed[variant] = f"work that had run once has failed since ({failure})"
        note(f"Note: {why}. `greenproof run --soak 600` looks for the cause.")
        del case.seconds[variant]


def _is_on_cpu(timer: Timer) -> bool:
    return bool(timer.about()["device"]["type"] == "cpu")


def _warm_up_calls(timer: Timer) -> int:
    """A tracing runtime compiles anew once a fit has an optimizer state."""
    return 1 if _is_on_cpu(timer) else 2


def _prepare(timer: Timer, case: TimedCase, variant: str) -> bool:
    started = time.monotonic()
    exists: bool = timer.ask("prepare", case.benchmark, case.size, variant)
    if exists and variant == COMPILED:
        timer.ask("time", variant, 1)
        case.compiling.append(float(f"{time.monotonic() - started:.3g}"))
    return exists


def _judge(timer: Timer, case: TimedCase, variants: tuple[str, ...]) -> None:
    """Enters in the case those variants that deserve samples, and what ails the others."""
    bits = []
    timer.ask("forget")
    for variant in variants:
        try:
            if not _prepare(timer, case, variant):
                continue
            answer = timer.ask("judge", variant)
        except WorkFailed as failure:
            case.failed[variant] = str(failure)
            continue
        if answer["error"] is not None and math.isfinite(answer["error"]):
            case.errors[variant] = float(f"{answer['error']:.3g}")
        if not answer["right"]:
            case.wrong.append(variant)
        if answer["right"] or variant.startswith(
            "igl"
        ):  # whose time is the yardstick, right or not
            case.seconds[variant] = []
            bits.append(answer["bits"])
    if len(bits) > 1 and all(bits):
        case.same_bits = len(set(bits)) == 1


def settle(timer: Timer, case: TimedCase, variants: tuple[str, ...], seconds: float) -> Sampler:
    """Judges each variant, and fits the rounds to about that many seconds per process."""
    _judge(timer, case, variants)
    once: dict[str, float] = {}
    for variant in [*case.seconds]:
        with _entering_failure(case, variant):
            once[variant] = timer.ask("time", variant, 1)
    calls = {variant: calls_per_sample(each) for variant, each in once.items()}
    one_round = sum(once[variant] * calls[variant] for variant in once)
    rounds = min(math.ceil(seconds / (one_round or seconds)), _MOST_ROUNDS)
    cold = [variant for variant in once if once[variant] < _WARM_AT_ONCE or not _is_on_cpu(timer)]
    warm_up = _warm_up_calls(timer) * sum(once[variant] for variant in cold)
    return Sampler(case, calls, rounds, cold, warm_up, one_round)
