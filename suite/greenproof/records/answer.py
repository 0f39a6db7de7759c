"""Which Cholesky solver is faster, in the one sentence that every output gives."""

import math
from collections.abc import Iterator

from greenproof.records.timings import NEGLIGIBLE, REPLAYED, Ratio, TimedCase, Timings

TITLES = {  # of the cases in which the solvers meet, by benchmark
    "solve": "solve, R = {}",
    "targets": "solve, {} targets",
    "factorise": "factorisation, R = {}",
    "step": "step, {}",
    "epoch": "epoch, {}",
}
USUAL_FIT = "step", "medium"


def sentence(
    where: str, ratio: Ratio, *, is_replayed: bool = False, negligible: float = NEGLIGIBLE
) -> str:
    """`ratio` is the hybrid solver's time over the on-device solver's."""
    device = "the on-device solver" + ", replayed from a graph," * is_replayed
    if not ratio.is_clear(negligible):
        largest = math.ceil(round(100 * (max(ratio.high, 1 / ratio.low) - 1), 6))
        finding = f"{device} and the hybrid one show no difference larger than {max(largest, 1)}%"
    else:
        finding = f"{device if ratio.median > 1 else 'the hybrid solver'} is faster"
    rival = "replayed" if is_replayed else "on-device"
    return f"{where}, {finding}: hybrid time over {rival} time is {ratio}."


def fits(timings: Timings) -> list[TimedCase]:
    """By size. Release 0.3 timed whole epochs only."""
    cases = timings.of("step") or timings.of("epoch")
    return [case for case in cases if f"{case.benchmark} {case.size}" not in timings.omitted]


def usual_fit(timings: Timings) -> TimedCase | None:
    """One size answers, chosen beforehand: the clearest of several would often be chance."""
    timed = fits(timings)
    return next((case for case in timed if case.size == USUAL_FIT[1]), timed[-1] if timed else None)


def of(timings: Timings) -> str:
    if not (case := usual_fit(timings)):
        return "Undecided: no fit was timed."
    where = f"In a {case.size} fit"
    if ratio := case.ratio("hybrid", case.on_device):
        return sentence(where, ratio, is_replayed=case.on_device == REPLAYED)
    match bool(case.median(case.on_device)), bool(case.median("hybrid")):
        case True, True:
            return "Undecided: too few samples were taken."
        case False, False:
            return f"{where}, neither the on-device nor the hybrid solver works."
        case on_device, _:
            return f"{where}, only the {'on-device' if on_device else 'hybrid'} solver works."


def caveats(timings: Timings) -> Iterator[str]:
    if timings.device.type == "cpu" or timings.device.evidence == "real runtime, no hardware":
        yield "All work ran on the CPU, so the hybrid solver's copies cross no bus."
    if timings.device.evidence == "unknown hardware":
        yield "UNKNOWN HARDWARE: nobody has described the device, so it may be software."
    if timings.factorisation == "host-fallback":
        yield "The runtime ran the on-device solver's factorisation on the host as well."
    elif timings.factorisation == "unknown":
        yield "The runtime does not tell where the on-device solver's factorisation ran."
    if timings.faults:
        yield "SOME WORK FAILED or gave a wrong answer, and has no timing."
