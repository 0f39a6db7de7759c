"""What is measured, by name. The workloads give the names their meaning. Needs no torch."""

import math
from typing import NamedTuple

from greenproof.records.timings import REPLAYED

PROCESSES = 6  # the least that gives a 95% interval
MOST_PROCESSES = 30
LONGEST_BENCH = 7200  # seconds, for one commit under asv
CHOLESKY = ("device", "hybrid")
CONTENDERS = (*CHOLESKY, "device64")
SOLVERS = ("lstsq", *CONTENDERS)
SOLVE_ROWS = 4096
ANCHORS = ("32", "64", "128", "256", "512", "1024")
USUAL_ANCHORS = 256  # where something other than R is varied
TARGETS = ("16", "256", "2000")
EPOCH_SIZES = ("small", "medium", "large")
RIDGES = tuple(f"1e-{power}" for power in range(1, 12))
PATHS = ("reference", "fast")
COMPILED = "compiled"  # a variant whose first call is timed apart
SEPARABLE = ("gaussian", "laplacian", "yukawa")
OPERATORS = (*SEPARABLE, "cauchy", "multiquadric", "helmholtz", "gabor", "mexican_hat", "soft_box")
# Those that do the workload's arithmetic. A pool's history has every op's margin.
WATCHED_OPS = ("mm", "bmm", "exp", "sum", "linalg_cholesky_ex", "linalg_solve_triangular")


class Benchmark(NamedTuple):
    name: str  # of a function; whatever follows a colon is its first argument
    sizes: tuple[str, ...]
    variants: tuple[str, ...]  # these take turns
    axis: str = "solver"  # what the variants are of

    def combinations(self) -> list[tuple[str, str]]:
        return [(size, variant) for size in self.sizes for variant in self.variants]


class Plan(NamedTuple):
    timed: tuple[Benchmark, ...]
    tracked: tuple[Benchmark, ...] = ()
    seconds: float = 0.25  # per case and process, unless one round takes longer
    budget: float = math.inf  # seconds for everything
    refines: bool = True  # whether what is left of a finite budget narrows the intervals


_STEP = Benchmark("step", EPOCH_SIZES, (*CONTENDERS, REPLAYED))
FULL = Plan(
    timed=(
        _STEP,
        Benchmark("solve", ANCHORS, SOLVERS),
        Benchmark("targets", TARGETS, SOLVERS),
        Benchmark("factorise", ANCHORS, CONTENDERS),
        Benchmark("epoch", EPOCH_SIZES, (*SOLVERS, REPLAYED)),
        Benchmark("read", ("idle", "full"), ("read", "none"), "host"),
        Benchmark("kernel", EPOCH_SIZES[:2], PATHS, "path"),
        Benchmark("kernel_backward", EPOCH_SIZES[:2], PATHS, "path"),
        Benchmark("tf32", EPOCH_SIZES[1:], ("off", "on"), "tf32"),
        Benchmark("cpu_branch", EPOCH_SIZES[:2], ("uncapped", "capped"), "threads"),
    ),
    tracked=(
        Benchmark("condition", RIDGES, ("oracle",)),
        Benchmark("step_error", RIDGES, SOLVERS),
        Benchmark("solve_error", RIDGES, SOLVERS),
        Benchmark("error", RIDGES[:5], SOLVERS),
        Benchmark("transfers", ("small",), SOLVERS),
        Benchmark("ops", ("small",), SOLVERS),
        Benchmark("memory", ("large",), ("device",)),
        Benchmark("margin", ("quick",), ("kernel", "solvers"), "checks"),
        Benchmark("op_margin", ("quick",), WATCHED_OPS, "op"),
    ),
    budget=300,
)

# What the choice of a solver rests on.
DEFAULT = Plan(
    timed=(_STEP, Benchmark("solve", ANCHORS[:5], CONTENDERS)),
    tracked=FULL.tracked[:3],
    seconds=0.2,
    budget=115,
)

QUICK = Plan(
    timed=(
        Benchmark("solve", ANCHORS[:4], SOLVERS),
        _STEP._replace(sizes=EPOCH_SIZES[:2]),
    ),
    tracked=FULL.tracked[:4],
    seconds=0.1,
    budget=300,
    refines=False,
)


def with_compiled(plan: Plan) -> Plan:
    """Compiling takes longer than all the rest, so it must be asked for."""
    added = (
        Benchmark("compiled_epoch", EPOCH_SIZES[:2], ("eager", COMPILED), "branch"),
        Benchmark("compiled_kernel", ("gaussian", "cauchy", "gabor"), ("fast", COMPILED), "path"),
    )
    return plan._replace(timed=plan.timed + added, budget=plan.budget + 600)


# One case for each part that a commit might slow down, and small enough to be repeated often.
GATE = Plan(
    timed=(
        Benchmark("solve", ("64",), SOLVERS[:3]),
        Benchmark("kernel", ("medium",), ("fast",)),
        Benchmark("kernel_backward", ("small",), PATHS),
        Benchmark("epoch", ("small",), ("device",)),
        Benchmark("cpu_branch", ("small",), ("uncapped",)),
    ),
)

PEER_SIZES = EPOCH_SIZES[1:]
IGL_COMPILED = f"igl {COMPILED}"
_BOTH = ("greenfit", "igl")
_PEER_VARIANTS = {"medium": (*_BOTH, COMPILED), "large": _BOTH}
PEER = Plan(
    timed=(
        *(Benchmark(f"beside_solve:{s}", PEER_SIZES, (*_BOTH, "floor")) for s in CHOLESKY),
        *(Benchmark(f"beside_one_off:{s}", PEER_SIZES, _BOTH) for s in CHOLESKY),
        *(
            Benchmark(f"beside_{passes}:{operator}", (size,), variants)
            for operator in OPERATORS
            for passes in ("forward", "backward")
            for size, variants in _PEER_VARIANTS.items()
        ),
        *(
            Benchmark("beside_epoch:generic", (size,), (*variants, "floor"))
            for size, variants in _PEER_VARIANTS.items()
        ),
        Benchmark("beside_epoch:cpu", PEER_SIZES, _BOTH),
        Benchmark("beside_step", PEER_SIZES[:1], (*_BOTH, COMPILED, IGL_COMPILED)),
    ),
    tracked=(
        Benchmark("beside_ops", PEER_SIZES, _BOTH),
        Benchmark("beside_memory", ("large",), _BOTH),
        Benchmark("final_solve", ("250000", "500000", "1000000"), ("device",)),
    ),
)
