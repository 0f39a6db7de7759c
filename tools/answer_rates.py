"""How often `greenproof bench` names a winner on the CPU. Run it beside other work.

python tools/answer_rates.py [RUNS [SCENARIO...]]

In `planted` and `same`, the on-device solver stands in for the hybrid one. `planted` also makes its
solves and its steps take 10% longer. The timed processes import this file to do so.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from greenproof.benchmarks import advice, harness, plan
from greenproof.support.settings import Settings

SLOWDOWNS = {"real": None, "planted": 0.1, "same": 0.0}
_SCENARIO = "GREENPROOF_SCENARIO"


def _slowed(work: Callable[[], object], share: float) -> Callable[[], object]:
    def run() -> object:
        started = time.perf_counter()
        result = work()
        end = started + (1 + share) * (time.perf_counter() - started)
        while time.perf_counter() < end:
            pass
        return result

    return run


def _plant(share: float) -> None:
    from greenproof.benchmarks import fits, workloads

    def as_device(define: Callable[..., Any]) -> Callable[..., Any]:
        def defined(dut: object, size: str, solver: str) -> Any:
            if solver != "hybrid":
                return define(dut, size, solver)
            work = define(dut, size, "device")
            return work._replace(run=_slowed(work.run, share))

        return defined

    fits.step, workloads.solve = as_device(fits.step), as_device(workloads.solve)


def main(runs: int, scenarios: list[str]) -> None:
    os.chdir(Path(__file__).parent)  # where the timed processes look for this module
    for scenario in scenarios * runs:
        os.environ[_SCENARIO], started = scenario, time.monotonic()
        timings = harness.run(Settings("cpu", imports=(Path(__file__).stem,)), plan.DEFAULT)
        said, seconds = advice.of(timings), time.monotonic() - started
        print(
            f"{scenario}, {seconds:.0f} s:", said.headline, said.which, said.certainty, flush=True
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2:] or [*SLOWDOWNS])
elif (_share := SLOWDOWNS[os.environ[_SCENARIO]]) is not None:
    _plant(_share)
