"""Measures what a large site costs. Its history is made up from the largest of the real results."""

import random
import resource
import sys
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from greenproof.dashboard import sources
from greenproof.records import history
from greenproof.records.history import Point, SuiteResult
from greenproof.support import files, processes

POOLS, RUNS = 20, 365


def _jittered(suite: SuiteResult, draw: random.Random) -> SuiteResult:
    margins = {
        number: {op: float(f"{share * draw.uniform(0.9, 1):.3g}") for op, share in shares.items()}
        for number, shares in suite.margins.items()
    }
    return replace(suite, margins=margins)


def _fill(folder: Path, model: Point) -> None:
    draw = random.Random(0)
    for day in reversed(range(RUNS)):
        date = f"{model.time - timedelta(days=day):%Y-%m-%dT%H:%M:%SZ}"
        suites = {name: _jittered(suite, draw) for name, suite in model.suites.items()}
        point = replace(model, date=date, suites=suites, driver=f"made-up {20 - day // 60}")
        for number in range(POOLS):
            history.add(folder, replace(point, pool=f"made-up-{number}"))


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main(results: Path) -> int:
    real = (points[0] for _, points, _ in sources.from_results(results))
    model = max(real, key=lambda point: len(files.to_json(point)))
    with tempfile.TemporaryDirectory() as scratch:
        store, out = Path(scratch, "history"), Path(scratch, "site")
        _fill(store, model)
        command = processes.python("greenproof", "dashboard", f"--history={store}", f"--out={out}")
        started = time.monotonic()
        code = processes.run(command, timeout=1800, capture=False).code
        seconds = time.monotonic() - started
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e6
        print(
            f"{POOLS} pools of {RUNS} runs ({', '.join(model.suites)}; "
            f"{_megabytes(store) * 1e3 / POOLS / RUNS:.1f} kB each): {seconds:.0f} s, "
            f"{peak:.0f} MB of memory, and a site of {_megabytes(out):.0f} MB"
        )
    return code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "results")))
