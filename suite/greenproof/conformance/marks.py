"""What a check declares about itself. The run, the manifest and the audit follow these marks."""

from collections.abc import Mapping
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
DIGESTS_ON_DEMAND = pytest.StashKey[bool]()  # set in all workers but one

MARKS = (
    "requirement(number): where the specification demands it",
    "op(name): the one op that it exercises, which is blamed even if the process dies",
    "full: runs in the full profile only",
    "needs(*names): it is skipped where one of these is lacking; needs.py has the names",
    "needs_to_pass(*names): where one of these is lacking it still runs, and can only miss",
    "limit(value, may_refuse=False): its limit, if not 1; None if it measures nothing",
    "child(**options): needs digests from a fresh process",
    "cell(family, type): where the scorecard counts it",
)
requirement = pytest.mark.requirement
op = pytest.mark.op
full = pytest.mark.full
needs = pytest.mark.needs
needs_to_pass = pytest.mark.needs_to_pass
limit = pytest.mark.limit
child = pytest.mark.child
cell = pytest.mark.cell

needs_device_solver = needs("cholesky_ex", "solve_triangular")


def each_shape_of(
    quick: Mapping[str, object], full_only: Mapping[str, object]
) -> pytest.MarkDecorator:
    shapes = [pytest.param(shape, id=name) for name, shape in quick.items()]
    shapes += [pytest.param(shape, id=name, marks=full) for name, shape in full_only.items()]
    return pytest.mark.parametrize("shape", shapes)


def check_id(item: pytest.Item) -> str:
    return f"{item.path.stem.removeprefix('test_')}.{item.name.removeprefix('test_')}"


def requirement_of(item: pytest.Item) -> str:
    marker = item.get_closest_marker("requirement")
    if marker is None:
        raise LookupError(f"{item.name} names no requirement")
    return str(marker.args[0])


def op_of(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker("op")
    return str(marker.args[0]) if marker else None


def needs_of(item: pytest.Item, mark: str = "needs") -> list[str]:
    return [name for marker in item.iter_markers(mark) for name in marker.args]
