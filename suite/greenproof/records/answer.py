"""Which Cholesky solver is faster, in the one sentence that every output gives."""

import math

from greenproof.records.timings import NEGLIGIBLE, REPLAYED, Ratio, TimedCase, Timings

_USUAL_SIZE = "medium"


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


def usual_fit(timings: Timings) -> TimedCase | None:
    """One size answers, chosen beforehand: the clearest of several would often be chance."""
    fits = [c for c in timings.of("epoch") if f"epoch {c.size}" not in timings.omitted]
    return next((case for case in fits if case.size == _USUAL_SIZE), fits[-1] if fits else None)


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
