"""Each op of the workload, swept along the axes on which real kernels break."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch

from greenproof import problems
from greenproof.conformance.expect import Expect, full, op, require_capability, requirement
from greenproof.primitives import execution, shadow, sweeps, table
from greenproof.primitives.call import base_name
from greenproof.primitives.draws import Draw
from greenproof.primitives.sweeps import Case
from greenproof.primitives.table import ROWS, Row
from greenproof.subjects import Branch, Subject
from greenproof.target import Target

Sweep = Callable[[Row, Iterable[Case]], None]

TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float64}
AXES = {
    "sizes": sweeps.by_size,
    "layouts": sweeps.by_layout,
    "values": sweeps.by_value,
    "history": sweeps.by_history,
}
FULL_AXES = {"large-sizes": sweeps.by_large_size, "long-history": sweeps.by_long_history}


def has_own_kernel(op_name: str, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op_name, key))


def require_op(target: Target, row: Row) -> None:
    name = base_name(row.op)
    if "host" in row.traits and not target.is_host:
        pytest.skip("the workload uses this op only on the CPU")
    if "whole-linear" in row.traits and not has_own_kernel("aten::linear_backward", target.device):
        pytest.skip("on this device a linear layer is addmm, mm and sum")
    if name == "_fused_adamw":
        require_capability(target.can.fused_adamw, "fused AdamW")
    elif "optional" in row.traits:
        require_capability(
            target.can.linear_algebra[name.removeprefix("linalg_")] != "missing", name
        )


def require_type(target: Target, name: str) -> None:
    offered = getattr(target.can, name) not in (False, "absent", "float32")
    require_capability(offered, name)


@pytest.fixture
def sweep(expect: Expect, target: Target, seed: int) -> Sweep:
    def run(row: Row, cases: Iterable[Case]) -> None:
        require_op(target, row)
        with target.vendor.full_precision():
            expect.op_is_right(execution.sweep(row, cases, target.device, seed))

    return run


def accuracy_cases() -> Iterable[Any]:
    for row in ROWS:
        number = requirement("1.3" if row.traits & {"optional", "host", "whole-linear"} else "1.2")
        for name, axis in (AXES | FULL_AXES).items():
            marks = [number, op(base_name(row.op)), *[full] * (name in FULL_AXES)]
            yield pytest.param(row, axis, id=f"{row.name}-{name}", marks=marks)


@pytest.mark.parametrize(("row", "axis"), list(accuracy_cases()))
def test_accuracy(sweep: Sweep, seed: int, row: Row, axis: Any) -> None:
    sweep(row, axis(row, seed))


@requirement("1.4")
@pytest.mark.parametrize(
    ("row", "name"),
    [
        pytest.param(row, name, id=f"{row.name}-{name}", marks=op(base_name(row.op)))
        for name in TYPES
        for row in ROWS
        if ("float64" if name == "float64" else "half") in row.traits
    ],
)
def test_other_type(sweep: Sweep, target: Target, seed: int, row: Row, name: str) -> None:
    require_type(target, name)
    sweep(row, sweeps.in_type(row, TYPES[name], seed))


@requirement("1.4")
@op("_to_copy")
@pytest.mark.parametrize("name", [*TYPES, "float8"])
def test_cast(sweep: Sweep, target: Target, seed: int, name: str) -> None:
    require_type(target, name)
    row = table.cast_row(TYPES.get(name, torch.float8_e4m3fn))
    sweep(row, [*sweeps.by_value(row, seed), *sweeps.by_size(row, seed)])


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(
            row,
            id=row.name,
            marks=[requirement("1.5" if carries else "1.6"), op(base_name(row.op))],
        )
        for row in ROWS
        if (carries := "carries-nan" in row.traits)
        or row in (*table.ELEMENTWISE, *table.REDUCTIONS)
    ],
)
def test_nonfinite(sweep: Sweep, row: Row) -> None:
    sweep(row, sweeps.with_nonfinite(row))


@requirement("1.7")
@pytest.mark.parametrize("name", ["float32", "float16"])
def test_subnormals(sweep: Sweep, target: Target, name: str) -> None:
    if name != "float32":
        require_type(target, name)
    for row in table.SUBNORMAL_ROWS:
        sweep(row, sweeps.with_subnormals(row, getattr(torch, name)))


def cholesky_info(expect: Expect, target: Target, seed: int, pivot: float) -> dict[str, int]:
    """`info` for matrices with one spoiled diagonal entry, by order and position."""
    require_capability(target.can.linear_algebra["cholesky_ex"] != "missing", "cholesky_ex")
    reported = {}
    for order in (1, 5, 33, 130, 257):
        for position in {0, order // 2, order - 1}:
            matrix = Draw(
                (order, 1), "normal", torch.Generator().manual_seed(seed)
            ).positive_definite()
            matrix[position] = matrix[:, position] = 0
            matrix[position, position] = pivot
            info = torch.linalg.cholesky_ex(matrix.to(target.device)).info
            reported[f"pivot {position} of {order}"] = int(info.cpu())
    return reported


@requirement("1.8")
@op("linalg_cholesky_ex")
@pytest.mark.parametrize("pivot", [-1.0, 0.0], ids=["negative", "zero"])
def test_cholesky_refuses(expect: Expect, target: Target, seed: int, pivot: float) -> None:
    for where, info in cholesky_info(expect, target, seed, pivot).items():
        expect.that(info != 0, f"cholesky_ex reports success with {pivot} as {where}")


@requirement("1.6")
@op("linalg_cholesky_ex")
def test_cholesky_refuses_nan(expect: Expect, target: Target, seed: int) -> None:
    for where, info in cholesky_info(expect, target, seed, math.nan).items():
        expect.that(info != 0, f"cholesky_ex reports success with NaN as {where}")


@requirement("1.9")
def test_claims(expect: Expect, target: Target) -> None:
    can, vendor = target.can, target.vendor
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
    seen = shadow.shadow(subject.learner(problem, device, Branch()).fit, device)
    expect.observe(ops_without_a_limit=sorted(seen.without_a_rule))
    expect.that(seen.closest, "the fit ran no op on the device")
    assert seen.closest
    expect.op_is_right(seen.closest)
