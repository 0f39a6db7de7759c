"""What the authors of igl have published, each beside what this suite has measured."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from greenproof.records.timings import REPLAYED, Timings, milliseconds
from greenproof.report import markup
from greenproof.report.store import Results


def _ratio(benchmark: str, size: str, above: str, below: str, timings: Timings) -> str | None:
    case = timings.case(benchmark, size)
    ratio = case.ratio(above, below) if case else None
    return f"{above} / {below} is {ratio}" if ratio else None


def _thread_cap(timings: Timings) -> str | None:
    case = timings.case("cpu_branch", "medium")
    if not case or not (ratio := case.ratio("capped", "uncapped")):
        return None
    return (
        f"half of {timings.environment.get('threads')} threads take {ratio} times as long, and "
        f"results {'are bit-identical' if case.same_bits else 'differ bitwise'}"
    )


def _transfers(timings: Timings) -> str | None:
    count = timings.value("transfers", "small", "device")
    return None if count is None else f"{count:g} transfers, the upload of the draws included"


def _time(benchmark: str, size: str, variant: str, timings: Timings) -> str | None:
    case = timings.case(benchmark, size)
    seconds = case.median(variant) if case else None
    return f"{milliseconds(seconds)} ms at the medium size" if seconds else None


class _Claim(NamedTuple):
    words: str
    hardware: str
    target: str
    ours: Callable[[Timings], str | None]


_CLAIMS = (
    _Claim(
        "Alone, the hybrid solve is 3 times as fast at R = 256",
        *("M4 Max", "mps"),
        partial(_ratio, "solve", "256", "device", "hybrid"),
    ),
    _Claim(
        "Yet it slows a fit by 10 to 20%",
        *("M4 Max", "mps"),
        partial(_ratio, "epoch", "medium", "hybrid", "device"),
    ),
    _Claim(
        "6 threads are 13% faster than 12; results differ bitwise", "M4 Max", "cpu", _thread_cap
    ),
    _Claim("An epoch waits for the device once", "H100", "cuda", _transfers),
    _Claim("A solve takes 0.76 to 0.9 ms", "H100", "cuda", partial(_time, "solve", "64", "device")),
    _Claim(
        "A step takes 2.5 to 2.9 ms",
        *("H100", "cuda"),
        partial(_time, "step", "medium", "device"),
    ),
    _Claim(
        "From a CUDA graph, a step takes 0.74 to 0.92 ms",
        *("H100", "cuda"),
        partial(_time, "step", "medium", REPLAYED),
    ),
)


def _row(claim: _Claim, results: Results) -> list[object]:
    measured = [
        f"{timings.device.name}: {found}"
        for _, timings in results.timed
        if timings.device.target == claim.target and (found := claim.ours(timings))
    ]
    command = markup.Command(f"nox -s bench -- --device {claim.target}")
    where = f"{claim.hardware}, {claim.target}"
    return [claim.words, where, "; ".join(measured) or "not measured", command]


def section(results: Results) -> Iterator[str]:
    yield "## Published claims"
    yield "The authors of igl report these for their code. Our figures are greenfit's."
    rows = [_row(claim, results) for claim in _CLAIMS]
    yield markup.table(["Claim", "Made for", "Here", "Command"], rows)
