"""Each op of the workload, swept along the axes on which real kernels break."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch

from greenfit.devices.switches import vendor_full_precision
from greenproof import problems
from greenproof.capture.call import output_mask_position
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import full, limit, needs, op, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.diagnose.search import search
from greenproof.judge import CORE, KEEPS_SUBNORMALS, VACUOUS, Policy
from greenproof.limits.schema import base_name
from greenproof.subjects import Branch, Subject
from greenproof.sweeps.core import axes, building, table
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.core.table import ROWS, Row
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.runner import Sweep

RunSweep = Callable[..., None]

TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float64}
AXES = {
    "sizes": axes.by_size,
    "layouts": axes.by_layout,
    "values": axes.by_value,
    "history": axes.by_history,
}
FULL_AXES = {"large-sizes": axes.by_large_size, "long-history": axes.by_long_history}


def needs_of(row: Row) -> list[str]:
    names = sorted(row.traits & {"host", "whole-linear"})
    if "optional" in row.traits:
        names.append(base_name(row.op).removeprefix("linalg_").removeprefix("_"))
    return names


def marks_of(row: Row, *more_needs: str) -> list[pytest.MarkDecorator]:
    return [op(base_name(row.op)), needs(*needs_of(row), *more_needs)]


@pytest.fixture
def sweep(expect: Expect, dut: DeviceUnderTest, seed: int) -> RunSweep:
    def run(row: Row, recipes: Iterable[Recipe], policy: Policy = CORE) -> None:
        with vendor_full_precision(dut.vendor):
            found = Sweep(dut.recorder, policy).run(building.cases(row, recipes, seed))
        expect.sweep_is_right(found)
        if reasons := [why for _, why in found.coverage.not_judged if why != VACUOUS]:
            raise RuntimeError(f"a case could not be judged: {reasons[0]}")

    return run


def accuracy_cases() -> Iterable[Any]:
    for row in ROWS:
        number = requirement("1.3" if needs_of(row) else "1.2")
        masks = {"masks": axes.by_mask} if output_mask_position(row.op) else {}
        for name, axis in (AXES | masks | FULL_AXES).items():
            marks = [number, *marks_of(row), *([full] if name in FULL_AXES else [])]
            yield pytest.param(row, axis, id=f"{row.name}-{name}", marks=marks)


@pytest.mark.parametrize(("row", "axis"), list(accuracy_cases()))
def test_accuracy(sweep: RunSweep, seed: int, row: Row, axis: Any) -> None:
    sweep(row, axis(row, seed))


@requirement("1.4")
@pytest.mark.parametrize(
    ("row", "name"),
    [
        pytest.param(row, name, id=f"{row.name}-{name}", marks=marks_of(row, name))
        for name in TYPES
        for row in ROWS
        if name in row.other_types
    ],
)
def test_other_type(sweep: RunSweep, seed: int, row: Row, name: str) -> None:
    sweep(row, axes.in_type(row, TYPES[name], seed))


@requirement("1.4")
@op("_to_copy")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(name)) for name in (*TYPES, "float8")]
)
def test_cast(sweep: RunSweep, seed: int, name: str) -> None:
    row = table.cast_row(TYPES.get(name, torch.float8_e4m3fn))
    sweep(row, [*axes.by_value(row, seed), *axes.by_size(row, seed)])


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(
            row,
            id=row.name,
            marks=[requirement("1.5" if carries else "1.6"), *marks_of(row)],
        )
        for row in ROWS
        if (carries := "carries-nan" in row.traits)
        or row in (*table.ELEMENTWISE, *table.REDUCTIONS)
    ],
)
def test_nonfinite(sweep: RunSweep, row: Row) -> None:
    sweep(row, axes.with_nonfinite(row))


@requirement("1.7")
@pytest.mark.parametrize("name", ["float32", pytest.param("float16", marks=needs("float16"))])
def test_subnormals(sweep: RunSweep, name: str) -> None:
    for row in table.SUBNORMAL_ROWS:
        sweep(row, axes.with_subnormals(row, getattr(torch, name)), KEEPS_SUBNORMALS)


def cholesky_info(dut: DeviceUnderTest, seed: int, pivot: float) -> dict[str, int]:
    """`info` for matrices with one spoiled diagonal entry, by order and position."""
    reported = {}
    for order in (1, 5, 33, 130, 257):
        for position in {0, order // 2, order - 1}:
            matrix = Draw(
                (order, 1), "normal", torch.Generator().manual_seed(seed)
            ).positive_definite()
            matrix[position] = matrix[:, position] = 0
            matrix[position, position] = pivot
            info = torch.linalg.cholesky_ex(matrix.to(dut.device)).info
            reported[f"pivot {position} of {order}"] = int(info.cpu())
    return reported


@requirement("1.8")
@needs("cholesky_ex")
@limit(None)
@op("linalg_cholesky_ex")
@pytest.mark.parametrize("pivot", [-1.0, 0.0], ids=["negative", "zero"])
def test_cholesky_refuses(expect: Expect, dut: DeviceUnderTest, seed: int, pivot: float) -> None:
    for where, info in cholesky_info(dut, seed, pivot).items():
        expect.that(info != 0, f"cholesky_ex reports success with {pivot} as {where}")


@requirement("1.6")
@needs("cholesky_ex")
@limit(None)
@op("linalg_cholesky_ex")
def test_cholesky_refuses_nan(expect: Expect, dut: DeviceUnderTest, seed: int) -> None:
    for where, info in cholesky_info(dut, seed, math.nan).items():
        expect.that(info != 0, f"cholesky_ex reports success with NaN as {where}")


@requirement("1.9")
@limit(None)
def test_claims(expect: Expect, dut: DeviceUnderTest) -> None:
    can, vendor = dut.can, dut.vendor
    expect.observe(capabilities=can.as_dict())
    expect.that(can.float64 != "float32", "float64 is accepted, and computed as float32")
    expect.that(vendor.optional("device_count") != 0, "device_count() is 0, yet the device works")
    expect.that(
        can.bfloat16 == "native" or not vendor.optional("is_bf16_supported"),
        f"is_bf16_supported() is true, yet bfloat16 is {can.bfloat16}",
    )


@requirement("1.10")
@pytest.mark.parametrize(
    ("size", "operator", "classify"),
    [
        ("tiny", "gabor", True),
        pytest.param("tiny", "soft_box", False, marks=full),
        pytest.param("tiny", "multiquadric", True, marks=full),
        pytest.param("small", "gaussian", False, marks=full),
    ],
    ids=["gabor", "soft_box", "multiquadric", "small"],
)
def test_shadowed_fit(
    expect: Expect,
    subject: Subject,
    device: torch.device,
    seed: int,
    size: str,
    operator: str,
    classify: bool,
) -> None:
    problem = problems.fit_problem(size, seed, classify=classify, operator=operator, epochs=1)
    seen = search(subject.learner(problem, device, Branch()).fit, device)
    unknown = sorted(op for op, why in seen.coverage.not_judged if "no formula" in why)
    expect.observe(ops_without_a_limit=unknown, not_judged=seen.coverage.gaps)
    expect.that(seen.closest, "the fit ran no op on the device")
    assert seen.closest
    expect.op_is_right(seen.closest)
