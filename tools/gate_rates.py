"""Measures the gate itself: how often it objects to unchanged code, and to a planted slowdown."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from greenproof.benchmarks import gate
from greenproof.records import provenance
from greenproof.support.settings import Settings

_SLOWED = """

def _slowed(function):
    import time

    def slowed(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        until = started + (time.perf_counter() - started) * {factor}
        while time.perf_counter() < until:
            pass
        return result

    return slowed


{name} = _slowed({name})
"""
# The module, what is slowed in it, and the case that must object.
PLANTS = (
    ("solvers.py", 'SOLVERS["device"]', "solve 64 device"),
    ("kernel.py", "GreenKernel.forward", "kernel medium fast"),
    ("solvers.py", 'SOLVERS["hybrid"]', "solve 64 hybrid"),
    ("trainer.py", "Trainer.epoch", "epoch small device"),
    ("solvers.py", 'SOLVERS["lstsq"]', "solve 64 lstsq"),
)


def plant(code: Path, module: str, name: str, factor: float) -> None:
    """Make one function of a copy of reference/ wait until it has taken `factor` times as long."""
    with (code / "greenfit" / module).open("a", encoding="utf-8") as file:
        file.write(_SLOWED.format(name=name, factor=factor))


def _objections(planted: tuple[str, str] | None) -> list[str]:
    code = provenance.CHECKOUT / "reference"
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(code, Path(scratch, "reference")))
        if planted:
            plant(copy, *planted, factor=1.1)
        cases = gate.compare(Settings(device="cpu"), code, copy)
    return [str(case) for case in cases if case.is_slower or case.wrong]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="of each kind; default: 20")
    runs, alarms, misses = parser.parse_args().runs, 0, 0
    for run in range(runs):
        started = time.monotonic()
        unfounded = _objections(None)
        halfway = time.monotonic()
        module, name, case = PLANTS[run % len(PLANTS)]
        founded = _objections((module, name))
        alarms += bool(unfounded)
        misses += not any(line.startswith(case) for line in founded)
        print(f"unchanged, {halfway - started:.0f} s: {unfounded}")
        print(f"{name} slowed, {time.monotonic() - halfway:.0f} s: {founded}", flush=True)
    print(f"False alarms: {alarms} of {runs}. Slowdowns of 10% caught: {runs - misses} of {runs}.")
    return int(max(alarms, misses) > runs // 20)


if __name__ == "__main__":
    sys.exit(main())
