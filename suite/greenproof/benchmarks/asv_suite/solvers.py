"""asv's view of `greenproof bench`, which runs once per commit on GREENPROOF_DEVICE.

asv's own timer would neither synchronise the device nor let variants take turns. As is usual with
asv, the benchmarks are the working tree's, and what they time is the installed commit's greenfit.
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

_SUITE = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(_SUITE))

from greenproof.benchmarks import plan  # noqa: E402
from greenproof.records.timings import Timings, read_timings  # noqa: E402
from greenproof.support import processes  # noqa: E402

_UNITS = {
    "transfers": "per epoch",
    "ops": "per step",
    "memory": "bytes",
    "margin": "share of limit",
    "op_margin": "share of limit",
}


class Solvers:
    # Without a version of its own, asv hides a benchmark's history whenever its source changes.
    version = "1"

    def setup_cache(self) -> Timings:
        with tempfile.TemporaryDirectory() as scratch:
            out = os.environ.get("GREENPROOF_BENCH_OUT", scratch)
            code, folder = (
                os.environ.get(f"GREENPROOF_BENCH_{name}") for name in ("CODE", "FOLDER")
            )
            command = processes.python("greenproof", "bench", greenfit=Path(code) if code else None)
            command += ["--out", str(Path(out).resolve())]
            command += ["--budget", str(plan.LONGEST_BENCH / 2)]  # a history should have no gaps
            command += ["--device", os.environ.get("GREENPROOF_DEVICE", "auto")]
            command += ["--quick" if os.environ.get("GREENPROOF_BENCH") == "quick" else "--full"]
            for module in os.environ.get("GREENPROOF_IMPORT", "").replace(",", " ").split():
                command += ["--import", module]
            if processes.run(
                command, timeout=plan.LONGEST_BENCH, folder=Path(folder or "."), capture=False
            ).code:
                raise RuntimeError("greenproof bench failed; its output is above")
            return read_timings(Path(out, "timings.json"))

    setup_cache.timeout = plan.LONGEST_BENCH  # type: ignore[attr-defined]


def _tracker(benchmark: plan.Benchmark) -> Callable[..., float]:
    name, is_timed = benchmark.name, benchmark in plan.FULL.timed

    def track(self: Solvers, timings: Timings, size: object, variant: str) -> float:
        case = timings.case(name, str(size))
        found = case.median(variant) if case else timings.value(name, str(size), variant)
        return math.nan if found is None else found

    track.__name__ = f"track_{name}"
    sizes = [int(size) if size.isdecimal() else size for size in benchmark.sizes]
    vars(track).update(
        params=(sizes, benchmark.variants),
        param_names=("size", benchmark.axis),
        unit="seconds" if is_timed else _UNITS.get(name, "relative"),
        pretty_name=name.replace("_", " "),
    )
    return track


for _benchmark in plan.FULL.timed + plan.FULL.tracked:
    if _benchmark.name != "condition":  # the oracle's, which no commit changes
        setattr(Solvers, f"track_{_benchmark.name}", _tracker(_benchmark))
