"""The readout solvers, against a float64 SVD."""

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import greenfit
from greenproof import problems
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import (
    each_shape_of,
    limit,
    needs,
    needs_device_solver,
    requirement,
)
from greenproof.device.under_test import DeviceUnderTest
from greenproof.limits import workload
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


each_shape = each_shape_of(QUICK, FULL)
DEVICE = pytest.param("device", marks=[requirement("2.4"), needs_device_solver])


def expect_weights(
    expect: Expect, expected: oracle.ExpectedReadout, weights: Tensor, allowed: float
) -> None:
    expect.that(weights.shape == expected.weights.shape, f"the readout is {list(weights.shape)}")
    error = expected.weight_error(weights)
    what = f"at a condition of {expected.condition:.0e}, the weights' relative error for target"
    expect.close(what, error, torch.zeros_like(error), allowed)


@each_shape
@pytest.mark.parametrize(
    "method",
    [
        DEVICE,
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
    may_refuse = workload.may_refuse_in_a_step(
        shape.rows, shape.anchors, expected.condition, case.l2
    )
    expect.that(ok or may_refuse, f"a problem of condition {expected.condition:.1e} was refused")
    if ok:
        expect.that(
            weights.shape == expected.weights.shape, f"the readout is {list(weights.shape)}"
        )
        error = expected.error(weights)
        expect.close(
            "the prediction error of target", error, 0 * expected.allowed, expected.allowed
        )


@pytest.mark.parametrize("method", [DEVICE, pytest.param("hybrid", marks=requirement("2.3"))])
@limit(1, may_refuse=True)
def test_good_means_usable(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int, method: str
) -> None:
    """Up to where Cholesky breaks down, it succeeds with weights that are ever more wrong."""
    for l2 in (1e-2, 1e-4, 3e-5, 1e-5, 7e-6, 5e-6, 3e-6, 2e-6, 1e-6):
        case = problems.solve_case(SolveShape(1024, 128, 3, l2, noise=0), seed)
        weights, ok = solve(subject, dut, case, method)
        expect.that(ok or l2 < 1e-2, "an easy problem was refused")
        if ok:
            expect_weights(expect, oracle.solve(*case), weights, workload.USABLE_WEIGHTS)


@requirement("2.5")
@needs("cholesky64")
@each_shape
def test_device64(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int, shape: SolveShape
) -> None:
    case = problems.solve_case(shape, seed)
    expected, (weights, ok) = oracle.solve(*case), solve(subject, dut, case, "device64")
    expect.that(ok, f"a problem of condition {expected.condition:.1e} was refused")
    allowed = workload.float64_weights(shape.rows, shape.anchors, expected.condition)
    expect_weights(expect, expected, weights, allowed)


ONE_OFF = {
    "typical": QUICK["typical"],
    "no-ridge": QUICK["no-ridge"],
    "1e6": SolveShape(1024, 96, 3, l2=1e-4),
    "1e8": SolveShape(1024, 96, 3, l2=1.2e-6),
    "1e8-consistent": SolveShape(1024, 96, 3, l2=1.2e-6, noise=0),
    "1e10": SolveShape(1024, 96, 3, l2=1e-8),
    "1e13": SolveShape(1024, 96, 3, l2=2e-11),
}


@requirement("2.6")
@pytest.mark.usefixtures("subject")  # which leaves it out for any other than greenfit
@limit(1, may_refuse=True)
@pytest.mark.parametrize("shape", ONE_OFF.values(), ids=list(ONE_OFF))
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("device", marks=needs_device_solver),
        "hybrid",
        pytest.param("device64", marks=needs("cholesky64")),
    ],
)
def test_one_off(
    expect: Expect, dut: DeviceUnderTest, seed: int, method: str, shape: SolveShape
) -> None:
    phi, y, l2 = problems.solve_case(shape, seed)
    expected = oracle.solve(phi, y, l2)
    try:
        weights = greenfit.solve(phi.to(dut.device), y.to(dut.device), l2=l2, method=method)
    except greenfit.SolveError:
        reach = workload.FLOAT64_REACH if method == "device64" else workload.FLOAT32_REACH
        refusal = f"a problem of condition {expected.condition:.1e} was refused"
        expect.that(expected.condition > reach, refusal)
    else:
        expect_weights(expect, expected, weights, workload.CONVERGED_WEIGHTS)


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


@requirement("2.5")
@needs("cholesky64")
@limit(None)
@pytest.mark.parametrize("name", [name for name in UNSOLVABLE if name != "overflow"])
def test_device64_flags_failure(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int, name: str
) -> None:
    test_failure_is_flagged(expect, subject, dut, seed, "device64", UNSOLVABLE[name])
