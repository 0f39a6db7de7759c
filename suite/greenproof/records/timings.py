"""What `timings.json` and `peer.json` hold."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from greenproof.records.runs import Device, Suite, card_of
from greenproof.support import files

TIMINGS_SCHEMA = 3
NEGLIGIBLE = 0.03  # a difference this small is no reason to choose a variant
_CLEARANCE = 0.01  # of an interval from 1, since a run has many that could just miss it by chance
REPLAYED = "replayed"  # the on-device solver's variant, in a step that is replayed from a graph
_BUSY = 0.5  # load per core
CROWDED = 0.1
_UNSTEADY = 0.1  # a typical round's distance from its case's median


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def is_clear(self, negligible: float = NEGLIGIBLE) -> bool:
        """Whether it names a winner."""
        is_apart = max(self.low, 1 / self.high) > 1 + _CLEARANCE
        return is_apart and max(self.median, 1 / self.median) > 1 + negligible

    @property
    def is_narrow(self) -> bool:
        """Whether its interval is within ±3%."""
        return max(self.high / self.median, self.median / self.low) <= 1 + NEGLIGIBLE

    @property
    def is_decided(self) -> bool:
        """Whether it is a narrow tie, or a lead of which no part is negligible."""
        is_a_tie = self.is_narrow and not self.is_clear()
        return is_a_tie or max(self.low, 1 / self.high) > 1 + NEGLIGIBLE

    def __str__(self) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(*self)


def with_interval(ratios: Sequence[float]) -> Ratio | None:
    """The median, with the sign test's interval of at least 95%. That takes six values."""
    ordered, n = sorted(ratios), len(ratios)
    tails = [sum(math.comb(n, i) for i in range(k + 1)) / 2**n for k in range(n // 2)]
    outside = sum(tail <= 0.025 for tail in tails) - 1
    if outside < 0:
        return None
    return Ratio(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


@dataclass
class TimedCase:
    benchmark: str
    size: str
    seconds: dict[str, list[float]]  # per variant and round; the rounds are paired
    wrong: list[str] = field(default_factory=list)  # variants whose answer is outside its limit
    processes: int = 1
    failed: dict[str, str] = field(default_factory=dict)  # variants that raised, and what
    errors: dict[str, float] = field(default_factory=dict)  # of predictions, relative
    same_bits: bool | None = None  # whether all variants gave one result
    # Seconds up to the compiled variant's first result, per process. The first has an empty cache.
    compiling: list[float] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)  # per process; before version 3, equal shares

    def __post_init__(self) -> None:
        for samples in self.seconds.values():
            if len(samples) > 1000 or not all(1e-12 < each < 1e6 for each in samples):
                raise ValueError("a variant needs at most 1,000 times, of 1e-12 to 1e6 seconds")
            shares = self._shares(samples) if 1 <= self.processes <= 1000 else []
            if len(shares) != self.processes or sum(shares) != len(samples) or min(shares) < 0:
                raise ValueError("the rounds do not match those of the processes")

    def _shares(self, samples: list[float]) -> list[int]:
        return self.rounds or [len(samples) // self.processes] * self.processes

    def add_process(self, seconds: dict[str, list[float]]) -> None:
        for variant, samples in seconds.items():
            self.seconds[variant] += samples
        self.rounds.append(max(map(len, seconds.values())))
        self.processes = len(self.rounds)

    def median(self, variant: str) -> float | None:
        samples = self.seconds.get(variant)
        return statistics.median(samples) if samples else None

    def compile_time(self) -> str | None:
        if len(self.compiling) < 2 or not self.seconds:
            return None
        cold, *cached = self.compiling
        return f"{cold:.3g} s, or {statistics.median(cached):.2g} s from the cache"

    def independent(self, samples: list[float]) -> list[float]:
        """One value per process, since timings within one process are correlated."""
        if self.processes == 1 or not samples:
            return samples
        spans = pairwise(accumulate(self._shares(samples), initial=0))
        return [statistics.median(samples[start:end]) for start, end in spans if end > start]

    def ratio(self, above: str = "hybrid", below: str = "device") -> Ratio | None:
        pairs = zip(self.seconds.get(above, []), self.seconds.get(below, []), strict=False)
        # In logarithms, or the median of two rounds would depend on which variant is above.
        found = with_interval(self.independent([math.log(top / bottom) for top, bottom in pairs]))
        return found and Ratio(*map(math.exp, found))

    @property
    def on_device(self) -> str:
        """The on-device solver's variant, as a fit runs it by default."""
        return REPLAYED if self.median(REPLAYED) else "device"

    def main_ratio(self) -> Ratio | None:
        """The hybrid solver's over the on-device one's; or else, of the first two variants."""
        if "hybrid" in self.seconds:
            return self.ratio("hybrid", self.on_device)
        return self.ratio(*[*self.seconds][:2]) if len(self.seconds) > 1 else None


@dataclass
class Tracked:
    """A figure beside the timings. Lower is better."""

    name: str
    size: str
    variant: str
    value: float
    emulated: bool = False  # counted on sim-cuda, because the device is the host


@dataclass(kw_only=True)
class Timings:
    schema: Literal[1, 2, 3] = 3
    device: Device
    requested_device: str | None = None
    suite: Suite
    date: str
    environment: dict[str, Any]
    factorisation: str  # where the "device" solver's Cholesky really ran
    load: float | None = None  # the one-minute load average beforehand, per core
    others: float | None = None  # the share of all cores that other processes used meanwhile
    peer: str | None = None  # the other implementation, with its version
    cases: list[TimedCase]
    tracked: list[Tracked] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)  # what did not fit the time budget
    partial: bool | None = None  # an interruption or an error came after the timing

    @property
    def faults(self) -> list[str]:
        """The work that gave a wrong answer or raised. A peer's wrong answers are not ours."""
        peer = (self.peer or "").partition(" ")[0]
        return [
            f"{case.benchmark} {case.size} ({variant}{' raised' * (variant in case.failed)})"
            for case in self.cases
            for variant in (*case.wrong, *case.failed)
            if variant in case.failed or variant.partition(" ")[0] != peer
        ]

    @property
    def card(self) -> str:
        return card_of(self.requested_device or "", self.environment)

    def of(self, benchmark: str) -> list[TimedCase]:
        return [case for case in self.cases if case.benchmark == benchmark]

    def case(self, benchmark: str, size: str) -> TimedCase | None:
        return next((case for case in self.of(benchmark) if case.size == size), None)

    def value(self, name: str, size: str, variant: str) -> float | None:
        wanted = (
            t.value for t in self.tracked if (t.name, t.size, t.variant) == (name, size, variant)
        )
        return next(wanted, None)

    def omission(self) -> str | None:
        cause = "An interruption or an error" if self.partial else "The time budget"
        return f"{cause} left out: {', '.join(self.omitted)}." if self.omitted else None

    def noise(self) -> str | None:
        """Why these timings deserve less trust than usual."""
        if (self.others or 0) > CROWDED:
            return f"other processes used {self.others:.0%} of the machine"
        if self.others is None and (self.load or 0) > _BUSY:
            return f"the load had been {self.load} per core"
        distances = [
            abs(math.log(sample / statistics.median(samples)))
            for case in self.cases
            for samples in case.seconds.values()
            for sample in samples
        ]
        if distances and (typical := math.expm1(statistics.median(distances))) > _UNSTEADY:
            return f"a typical round is {typical:.0%} from its median"
        return None


def timings_in(folder: Path) -> list[Path]:
    return [path for name in ("timings.json", "peer.json") if (path := folder / name).exists()]


def read_timings(path: Path) -> Timings:
    return files.read_record(Timings, path, TIMINGS_SCHEMA)


def parse_timings(content: bytes, name: str) -> Timings:
    return files.parse_record(Timings, content, name, TIMINGS_SCHEMA)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"
