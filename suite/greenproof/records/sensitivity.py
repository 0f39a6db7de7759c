"""The smallest relative fault of each op that is called wrong, as `sensitivity.json` holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal, get_args

from greenproof.records.runs import Suite
from greenproof.support import files

SCHEMA = 1
FILE = "sensitivity.json"

# The faults that are tried. The first is the aim for most ops, and the third that for all.
FAULTS = {
    "bfloat16": (0.02, 0.05, 0.1, 0.5),
    "float16": (0.003, 0.01, 0.02, 0.1, 0.5),
    "float32": (0.0001, 0.0003, 0.001, 0.01, 0.5),
}
Size = Literal["small", "real"]


@dataclass(frozen=True)
class OpSensitivity:
    op: str
    type: str
    size: Size
    smallest: float | None = None  # absent if every fault was missed
    reason: str | None = None  # for the largest fault that was missed


@dataclass(kw_only=True)
class Sensitivity:
    schema: Literal[1] = 1
    suite: Suite
    torch: str
    date: str
    ops: list[OpSensitivity]


def percent(fault: float | None) -> str:
    return f"{100 * fault:g}%" if fault else "none"


def summary(ops: Sequence[OpSensitivity]) -> list[list[str]]:
    """A heading, and a row for each type and size."""

    def caught(found: list[OpSensitivity], fault: float) -> str:
        count = sum(bool(each.smallest and each.smallest <= fault) for each in found)
        return f"{percent(fault)} in {count} ({100 * count // len(found)}%)"

    rows = [["Type", "Size", "Ops", "Aim for 95% of ops", "Aim for every op"]]
    for (name, faults), size in product(FAULTS.items(), get_args(Size)):
        if found := [each for each in ops if (each.type, each.size) == (name, size)]:
            rows += [[name, size, str(len(found)), *(caught(found, faults[i]) for i in (0, 2))]]
    return rows


def read_sensitivity(path: Path) -> Sensitivity:
    return files.read_record(Sensitivity, path, SCHEMA)
