"""Shares out the time of `bench`: which cases it leaves out, and which get further samples."""

import math
import time

from greenproof.benchmarks.plan import Benchmark, Plan
from greenproof.benchmarks.sampling import Sampler
from greenproof.records.timings import TimedCase

_SHARE_FOR_TRACKING = 0.1
# In a further process. More would only measure that process's luck more finely.
_SAMPLING_PER_START_UP = 2
_MOST_ROUNDS = 36


def by_priority(plan: Plan) -> list[tuple[Benchmark, str]]:
    """Every benchmark's small sizes come before anyone's largest."""
    cases = [(benchmark, size) for benchmark in plan.timed for size in benchmark.sizes]
    return sorted(cases, key=lambda case: case[0].sizes.index(case[1]) / len(case[0].sizes))


class Budget:
    def __init__(self, plan: Plan) -> None:
        now, share = time.monotonic(), 1 - _SHARE_FOR_TRACKING if plan.tracked else 1
        self.deadline, self.timing_deadline = now + plan.budget, now + share * plan.budget
        self.start_up = 0.0  # seconds, of one process
        self.samplers: list[Sampler] = []
        self.omitted: list[str] = []
        self._too_slow: set[str] = set()  # benchmarks, at any larger size

    def estimate(self, processes: int) -> float:
        """The seconds that so many more processes will take."""
        return processes * (self.start_up + sum(sampler.cost() for sampler in self.samplers))

    def _is_overdrawn(self, processes: int) -> bool:
        return time.monotonic() + self.estimate(processes) > self.timing_deadline

    def admits(self, benchmark: str, size: str, processes: int) -> bool:
        """The first case always runs, or a short budget would give nothing."""
        if benchmark in self._too_slow or (self.samplers and self._is_overdrawn(processes)):
            self.omitted.append(f"{benchmark} {size}")
            return False
        return True

    def _expendability(self, sampler: Sampler) -> tuple[bool, float]:
        """The smallest fit goes last, since the recommendation rests on fits."""
        fit = next((s for s in self.samplers if s.case.benchmark in ("step", "epoch")), None)
        return sampler is not fit, sampler.cost()

    def trim(self, processes: int) -> None:
        """Gives up the slowest cases. A wrong answer or an error stays on record."""
        while len(self.samplers) > 1 and self._is_overdrawn(processes):
            self.samplers.remove(slowest := max(self.samplers, key=self._expendability))
            slowest.case.seconds.clear()
            self._too_slow.add(slowest.case.benchmark)
            self.omitted.append(f"{slowest.case.benchmark} {slowest.case.size}")

    def admits_tracking(self, benchmark: str) -> bool:
        if not (has_time := time.monotonic() < self.deadline):
            self.omitted.append(benchmark)
        return has_time

    def _still_open(self) -> list[Sampler]:
        """Those that may yet change an answer; or else those with an interval wider than ±3%."""
        ratios = [(each, ratio) for each in self.samplers if (ratio := each.case.main_ratio())]
        undecided = [each for each, ratio in ratios if not ratio.is_decided]
        return undecided or [each for each, ratio in ratios if not ratio.is_narrow]

    def further_rounds(self, first: TimedCase | None) -> dict[Sampler, int]:
        """For one more process, by case. `first` gets half of the time while it is open."""
        cases = sorted(self._still_open(), key=lambda each: (each.case is not first, each.cost(1)))
        wanted = _SAMPLING_PER_START_UP * max([self.start_up, *(each.cost(1) for each in cases)])
        left, chosen = min(wanted, self.deadline - time.monotonic() - self.start_up), {}
        for place, sampler in enumerate(cases):
            sharers = len(cases) - place
            share = left / (min(sharers, 2) if sampler.case is first else sharers)
            rounds = math.floor((share - sampler.set_up) / sampler.one_round)
            if sampler.cost(rounds := min(max(rounds, 1), _MOST_ROUNDS)) <= left:
                chosen[sampler], left = rounds, left - sampler.cost(rounds)
        return chosen
