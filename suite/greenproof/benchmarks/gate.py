"""`greenproof bench --against`: two versions of greenfit take turns, in pairs of processes.

Every case gets a few pairs. Only one that still looks slower gets more, which keeps the gate quick
on unchanged code and lets it be sure before it objects.
"""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from greenproof.benchmarks.plan import GATE
from greenproof.benchmarks.timer import (
    Timer,
    WorkFailed,
    calls_per_sample,
    on_one_real_device,
    with_threads,
)
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import note

SLOWDOWN = 1.05  # halfway to the 10% that must be caught
_FEWEST_PAIRS, _MOST_PAIRS = 2, 11
_CLEARED = 1.03  # for a case to leave early
_SECONDS = 0.4  # per case and pair
_FEWEST_ROUNDS = 6
# One thread, as the idle process's would spin. glibc's allocator keeps its memory, and no caches of
# small chunks, which fragment the heap: both make equal processes differ in speed.
_STEADY = with_threads(1) | {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


@dataclass
class GateCase:
    name: str
    size: str
    variant: str
    ratios: list[float] = field(default_factory=list)  # new over old, per pair of processes
    wrong: bool = False

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def is_slower(self) -> bool:
        return len(self.ratios) > _FEWEST_PAIRS and self.ratio > SLOWDOWN

    @property
    def is_open(self) -> bool:
        if self.wrong or len(self.ratios) < _FEWEST_PAIRS:
            return not self.wrong
        majority = sum(ratio > SLOWDOWN for ratio in self.ratios) > _MOST_PAIRS // 2
        return self.ratio > _CLEARED and len(self.ratios) < _MOST_PAIRS and not majority

    def __str__(self) -> str:
        title = f"{self.name} {self.size} {self.variant}"
        if self.wrong:
            return f"{title}: WRONG ANSWER"
        spread = f"{min(self.ratios):.2f} to {max(self.ratios):.2f} in {len(self.ratios)} pairs"
        return f"{title}: {self.ratio:.2f} ({spread})" + (" SLOWER" if self.is_slower else "")


def _ratio(old: Timer, new: Timer, variant: str) -> float:
    """In strict turns: a side that ran twice in a row would find its data in the cache."""
    for timer in (old, new, old, new):
        once = timer.ask("time", variant, 1)
    calls, ratios = calls_per_sample(once), []
    for _ in range(max(round(_SECONDS / (2 * once * calls)), _FEWEST_ROUNDS)):
        before = old.ask("time", variant, calls)
        ratios.append(new.ask("time", variant, calls) / before)
    return float(statistics.median(ratios))


def _advance(case: GateCase, old: Timer, new: Timer) -> bool:
    """False if the device does not have this case."""
    request = "prepare", case.name, case.size, case.variant
    try:
        if not old.ask(*request):
            return False
        if not case.ratios:
            old.ask("judge", case.variant)  # so that both fits are at the same epoch
    except WorkFailed as failure:
        raise CommandError(
            f"the old commit cannot run today's benchmark {case.name} ({failure}). "
            "Compare with a later one.",
            Exit.INCOMPLETE,
        ) from None
    case.wrong = not new.ask(*request) or not (
        case.ratios or new.ask("judge", case.variant)["right"]
    )
    if not case.wrong:
        case.ratios.append(_ratio(old, new, case.variant))
    return True


def _require_own_code(timer: Timer, folder: Path) -> None:
    if not Path(timer.about()["greenfit"]).resolve().is_relative_to(folder.resolve()):
        raise CommandError(
            "another greenfit was loaded at start-up, as by a sitecustomize module. Remove that."
        )


def compare(settings: Settings, old_code: Path, new_code: Path) -> list[GateCase]:
    settings = on_one_real_device(settings)
    cases = [GateCase(b.name, *each) for b in GATE.timed for each in b.combinations()]
    while undecided := [case for case in cases if case.is_open]:
        with (
            Timer(settings, _STEADY, old_code) as old,
            Timer(settings, _STEADY, new_code) as new,
        ):
            _require_own_code(new, new_code)
            _require_own_code(old, old_code)
            try:
                absent = [case for case in undecided if not _advance(case, old, new)]
            except WorkFailed as failure:
                raise CommandError(
                    f"a benchmark fails ({failure}). `greenproof run` looks for the cause.",
                    Exit.NOT_CONFORMANT,
                ) from None
        for case in absent:
            note(f"Note: the device lacks {case.name}, {case.size}, {case.variant}.")
        cases = [case for case in cases if case not in absent]
    return cases
