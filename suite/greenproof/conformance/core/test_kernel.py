"""The Green kernel on both paths, against the float64 formula."""

import zlib

import pytest
import torch

from greenproof import problems
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import each_shape_of, full, needs, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.oracles import kernel as oracle
from greenproof.problems import KernelCase, KernelShape
from greenproof.subjects import Subject

QUICK = {
    "masked": KernelShape(37, 19, 3, 5, masked=True),
    "single": KernelShape(1, 1, 1, 1),
    "far": KernelShape(21, 13, 2, 3, offset=1000, apart=300),
    "narrow": KernelShape(33, 17, 2, 2, spread=0.1, log_sigma=(-5, -2)),
}
FULL = {
    "wide": KernelShape(21, 13, 2, 3, spread=30, log_sigma=(2, 6)),
    "deep": KernelShape(65, 33, 4, 16, spread=0.3),
    "batch": KernelShape(257, 64, 4, 8),
    "long": KernelShape(32771, 3, 2, 2),
}

pytestmark = pytest.mark.parametrize("operator", oracle.GREENS)
each_shape = each_shape_of(QUICK, FULL)
PATHS = ("reference", "fast")


@pytest.fixture
def case(operator: str, shape: KernelShape, seed: int) -> KernelCase:
    return problems.kernel_case(operator, shape, seed)


@requirement("2.1")
@each_shape
def test_values(expect: Expect, subject: Subject, device: torch.device, case: KernelCase) -> None:
    expected = oracle.expectations(case, gradients=False)["phi"]
    inputs = {name: value.to(device) for name, value in case.inputs.items()}
    for path in PATHS:
        phi = subject.kernel(case.operator, inputs, case.mask.to(device), path)
        expect.close(f"on the {path} path, Φ", phi, *expected)


@requirement("2.2")
@each_shape
def test_gradients(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, case: KernelCase
) -> None:
    expected, device = oracle.expectations(case), dut.device
    inputs = {
        name: value.to(device, copy=True).requires_grad_() for name, value in case.inputs.items()
    }
    for path in PATHS:
        phi = subject.kernel(case.operator, inputs, case.mask.to(device), path)
        gradients = torch.autograd.grad(phi, list(inputs.values()), case.upstream.to(device))
        dut.end_step()
        for name, gradient in zip(inputs, gradients, strict=True):
            expect.close(f"on the {path} path, the gradient of {name}", gradient, *expected[name])


@requirement("4.5")
@full
@needs("compiler")
def test_compiled(
    expect: Expect, subject: Subject, device: torch.device, operator: str, seed: int
) -> None:
    """Every range of values at one size, since each size is a graph of its own."""
    for name, shape in (QUICK | FULL).items():
        sized = shape._replace(rows=37, anchors=19, scales=2, latent_dim=5)
        case = problems.kernel_case(operator, sized, seed ^ zlib.crc32(name.encode()))
        expected = oracle.expectations(case)
        inputs = {
            n: value.to(device, copy=True).requires_grad_() for n, value in case.inputs.items()
        }
        phi = subject.kernel(operator, inputs, case.mask.to(device), "compiled")
        expect.close(f"compiled, in the {name} case, Φ", phi, *expected["phi"])
        gradients = torch.autograd.grad(phi, list(inputs.values()), case.upstream.to(device))
        for of, gradient in zip(inputs, gradients, strict=True):
            expect.close(
                f"compiled, in the {name} case, the gradient of {of}", gradient, *expected[of]
            )
