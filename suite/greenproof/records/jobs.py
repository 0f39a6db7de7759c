"""The results of a program's processes, as one."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from greenproof.records import shadows
from greenproof.records.shadows import (
    CHILD_PROCESSES,
    NO_SUCH_OP,
    Gap,
    OpResult,
    Origin,
    Rank,
    Shadowed,
)
from greenproof.support.statuses import SEVERITY

MAIN = "the main process"
_COUNTS = "calls", "judged", "repeats", "skipped", "in_part", "imprecise", "wrong"
_UNFINISHED = {
    "running": "had not ended when the program did",
    "failed": "failed",
    "crashed": "died, and its last calls may be missing",
    "interrupted": "was interrupted",
}
# As torchrun, Open MPI, MPICH and Slurm's srun set them.
_RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


def rank_by_launcher() -> Rank | None:
    for names in _RANK_VARIABLES.items():
        index, size = (os.environ.get(name, "") for name in names)
        if index.isdecimal() and size.isdecimal() and int(size) > 1:
            return Rank(int(index), int(size))
    return None


def has_worked(record: Shadowed) -> bool:
    return bool(record.ops or record.other_devices or shadows.gaps(record))


def _placed(origin: Origin | None, name: str) -> Origin:
    origin = origin or Origin()
    return replace(origin, process=origin.process or name)


def _op(results: Mapping[str, OpResult]) -> OpResult:
    def badness(name: str) -> tuple[int, bool, float]:
        op = results[name]
        return SEVERITY.index(op.status), bool(op.reproducer), op.worst.share if op.worst else 0

    worst = results[name := max(results, key=badness)]
    counts: dict[str, Any] = {n: sum(getattr(op, n) for op in results.values()) for n in _COUNTS}
    wrong_in = [n for key, op in results.items() if op.wrong for n in op.wrong_in or [key]]
    return replace(
        worst,
        **counts,
        reasons=dict(sum((Counter(op.reasons) for op in results.values()), Counter[str]())),
        worst=worst.worst and replace(worst.worst, origin=_placed(worst.worst.origin, name)),
        wrong_in=wrong_in or None,
    )


def combined(main: Shadowed, parts: Mapping[str, Shadowed], *, with_main: bool = True) -> Shadowed:
    """`parts` are by name. Without `with_main`, that only lends its heading."""
    records = {MAIN: main, **parts} if with_main else dict(parts)
    ops: dict[str, dict[str, OpResult]] = {}
    for name, record in records.items():
        for op in record.ops:
            ops.setdefault(op.name, {})[name] = op
    events = [
        replace(event, origin=_placed(event.origin, name))
        for name, record in records.items()
        for event in record.nonfinite
    ]
    unseen = [
        replace(gap, origin=_placed(gap.origin, name))
        for name, record in records.items()
        for gap in record.unseen
    ]
    unseen += [
        Gap(CHILD_PROCESSES, f"{name} {_UNFINISHED[part.ending]}")
        for name, part in parts.items()
        if part.ending != "finished"
    ]
    # A launcher never defines the ops that its ranks' formulas are for.
    workers = [each for each in records.values() if each.ops] or [main]
    refuted = tuple(f"{name}: {NO_SUCH_OP}" for name in ops)  # by another process's calls
    errors = (error for each in workers for error in each.errors if not error.startswith(refuted))
    elsewhere = sum((Counter(each.other_devices) for each in records.values()), Counter[str]())
    return replace(
        main,
        processes=[*parts],
        ops=[*map(_op, ops.values())],
        # One that a rank was given has mostly come from another.
        nonfinite=sorted(events, key=lambda event: event.cause == "data"),
        compiled=sorted({region for each in records.values() for region in each.compiled}),
        other_devices=dict(elsewhere),
        unseen=unseen,
        errors=[*dict.fromkeys(errors)],
    )


def named(parts: list[Shadowed]) -> dict[str, Shadowed]:
    """Ranks come first. A process that only inherited its rank has started later than its owner."""
    ranks: dict[int, Shadowed] = {}
    others = [p for p in parts if not p.rank or ranks.setdefault(p.rank.index, p) is not p]
    found = {f"rank {index}": ranks[index] for index in sorted(ranks)}
    return found | {f"process {number}": part for number, part in enumerate(others, start=1)}
