"""The three readout solvers, against a float64 SVD."""

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch

from greenproof import problems
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import full, limit, needs_device_solver, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.numerics import limits
from greenproof.oracles import readout as oracle
from greenproof.problems import SolveCase, SolveShape
from greenproof.subjects import Subject

QUICK = {
    "easy": SolveShape(257, 16, 3, l2=1),
    "no-ridge": SolveShape(257, 2, 2, l2=0),
    "typical": SolveShape(1024, 64, 3),
    # With nothing left over in y, only refinement brings the error down to the limit.
    "consistent": SolveShape(256, 32, 16, l2=3e-3, noise=0),
    "hard": SolveShape(512, 64, 3, l2=1e-4),
    "harder": SolveShape(256, 32, 3, l2=2e-5),
    "float32-limit": SolveShape(256, 32, 3, l2=4e-6),
    "rank-deficient": SolveShape(300, 48, 2, rank=5),
    "few-rows": SolveShape(7, 33, 2),
    "single": SolveShape(1, 1, 1),
    "odd": SolveShape(131, 37, 1),
    "2000-targets": SolveShape(129, 17, 2000),
    "huge": SolveShape(129, 17, 2, phi_scale=1e12, y_scale=1e15),
    "tiny": SolveShape(129, 17, 2, phi_scale=1e-6, y_scale=1e-15),
    "below-the-floor": SolveShape(129, 17, 2, phi_scale=1e-9),
    "long": SolveShape(33001, 16, 2),
}
FULL = {
    "large": SolveShape(16384, 128, 10),
    "256-anchors": SolveShape(4096, 256, 3),
    "1024-anchors": SolveShape(4099, 1024, 3),
    "wide-and-long": SolveShape(4096, 128, 2000),
    "very-long": SolveShape(2**18 + 1, 24, 2),
}


def solve(subject: Subject, dut: DeviceUnderTest, case: SolveCase, method: str) -> tuple[Any, bool]:
    device = torch.device("cpu") if method == "lstsq" else dut.device
    weights, ok = subject.solve(case.phi.to(device), case.y.to(device), case.l2, method)
    return weights, bool(ok.cpu())


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(shape, id=name, marks=[full] if name in FULL else [])
        for name, shape in (QUICK | FULL).items()
    ],
)
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("device", marks=[requirement("2.4"), needs_device_solver]),
        *(pytest.param(method, marks=requirement("2.3")) for method in ("hybrid", "lstsq")),
    ],
)
@limit(1, may_refuse=True)
def test_accuracy(
    expect: Expect,
    subject: Subject,
    is_reference: bool,
    dut: DeviceUnderTest,
    seed: int,
    method: str,
    shape: SolveShape,
) -> None:
    case = problems.solve_case(shape, seed)
    expected = oracle.solve(*case, refined=is_reference)
    weights, ok = solve(subject, dut, case, method)
    may_refuse = limits.gram_perturbation(shape.rows, shape.anchors, expected.condition) >= 1
    expect.that(ok or may_refuse, f"a problem of condition {expected.condition:.1e} was refused")
    if ok:
        expect.that(
            weights.shape == expected.weights.shape, f"the readout is {list(weights.shape)}"
        )
        error = expected.error(weights)
        expect.close(
            "the prediction error of target", error, 0 * expected.allowed, expected.allowed
        )


def spoil(
    name: str, index: Any, value: float, l2: float = 1e-3
) -> Callable[[SolveCase], SolveCase]:
    def apply(case: SolveCase) -> SolveCase:
        getattr(case, name)[index] = value
        return case._replace(l2=l2)

    return apply


UNSOLVABLE = {
    "nan-feature": spoil("phi", (5, 3), math.nan),
    "infinite-feature": spoil("phi", (-1, -1), math.inf),
    "nan-target": spoil("y", (0, 1), math.nan),
    "overflow": spoil("phi", (7, 0), 1e30),
    "singular": spoil("phi", (..., 4), 0, l2=0),
}


@requirement("3.7")
@limit(None)
@pytest.mark.parametrize("damage", UNSOLVABLE.values(), ids=list(UNSOLVABLE))
@pytest.mark.parametrize("method", [pytest.param("device", marks=needs_device_solver), "hybrid"])
def test_failure_is_flagged(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int, method: str, damage: Any
) -> None:
    case = damage(problems.solve_case(SolveShape(65, 9, 2), seed))
    expect.that(not solve(subject, dut, case, method)[1], "the solve was reported as good")
