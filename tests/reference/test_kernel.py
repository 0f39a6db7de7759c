import math

import numpy as np
import pytest
import torch

from greenfit import GreenKernel, reference_path
from greenfit.backends import base
from greenfit.blocks import Blocking
from greenfit.operators import OPERATORS
from greenproof import problems
from greenproof.capture.census import Census
from greenproof.numerics import measure
from greenproof.oracles import kernel as oracle
from greenproof.subjects.reference import Greenfit


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


FORMULAS = {
    "gaussian": lambda t, s: math.exp(-(t**2) / (2 * s**2)),
    "laplacian": lambda t, s: math.exp(-abs(t) / s),
    "yukawa": lambda t, s: math.exp(-abs(t) / s),
    "cauchy": lambda t, s: 1 / (1 + t**2 / s**2),
    "multiquadric": lambda t, s: 1 / math.sqrt(1 + t**2 / s**2),
    "helmholtz": lambda t, s: math.exp(-abs(t) / s) * math.cos(math.pi * t / s),
    "gabor": lambda t, s: math.exp(-(t**2) / (2 * s**2)) * math.cos(math.pi * t / s),
    "mexican_hat": lambda t, s: (1 - t**2 / s**2) * math.exp(-(t**2) / (2 * s**2)),
    "soft_box": lambda t, s: sigmoid((t + s) / 0.1) - sigmoid((t - s) / 0.1),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_oracle_is_the_formula(operator):
    case = problems.kernel_case(operator, problems.KernelShape(3, 2, 2, 3, masked=True), 0)
    z, mu, log_sigma, rho, g = (value.double().numpy() for value in case.inputs.values())
    weights = np.exp(g) / np.exp(g).sum()

    def product(n, r, k):
        green = FORMULAS[operator]
        return math.prod(green(z[n, j] - mu[r, j], math.exp(log_sigma[k, j])) for j in (0, 2))

    expected = [
        [sigmoid(rho[r]) * sum(weights[k] * product(n, r, k) for k in range(2)) for r in range(2)]
        for n in range(3)
    ]
    np.testing.assert_allclose(oracle.expectations(case)["phi"].value, expected, 1e-12, 1e-8)


def expect_within_limits(case, path):
    expected = oracle.expectations(case)
    inputs = {name: value.clone().requires_grad_() for name, value in case.inputs.items()}
    phi = Greenfit().kernel(case.operator, inputs, case.mask, path)
    phi.backward(case.upstream)
    for name, actual in ({"phi": phi} | {name: x.grad for name, x in inputs.items()}).items():
        assert (found := measure.compare(name, actual, *expected[name])).within, found.detail


@pytest.mark.parametrize("path", ["reference", "fast"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_random_shapes_in_several_blocks_stay_within_limits(monkeypatch, operator, path):
    monkeypatch.setattr(reference_path, "_BLOCK", 200)
    monkeypatch.setattr(base, "IN_CACHE", Blocking(8, 200, base_two=True))
    random = np.random.RandomState(0)
    for seed in range(6):
        shape = problems.KernelShape(
            *random.randint(1, [30, 12, 4, 6]),
            offset=10.0 ** random.randint(5),
            spread=10 ** random.uniform(-2, 1),
            masked=seed % 2,
        )
        expect_within_limits(problems.kernel_case(operator, shape, seed), path)


@pytest.mark.parametrize("path", ["reference", "fast"])
def test_a_latent_on_the_zero_of_the_hat_is_no_failure(path):
    case = problems.kernel_case("mexican_hat", problems.KernelShape(1, 1, 1, 1), 0)
    case.inputs["anchors"].zero_()
    case.inputs["z"].copy_(case.inputs["log_sigma"].exp())
    expect_within_limits(case, path)


@pytest.mark.parametrize("operator", OPERATORS)
def test_fast_path_never_holds_all_four_axes(operator):
    module, z = GreenKernel(5, n_anchors=7, n_scales=3, operator=operator), torch.randn(11, 5)
    with Census(z.device) as taken:
        module(z.requires_grad_(), path="fast").sum().backward()
    assert max(math.prod(shape) for event in taken.events for shape in event.shapes) == 11 * 7 * 5


@pytest.mark.parametrize("operator", ["gaussian", "gabor"])
def test_fast_path_has_second_derivatives(operator):
    module, z = GreenKernel(3, n_anchors=5, operator=operator), torch.rand(7, 3).requires_grad_()

    def curvature(path):
        [slope] = torch.autograd.grad(module(z, path=path).square().sum(), z, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [z, module.log_sigma])

    torch.testing.assert_close(curvature("fast"), curvature("reference"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("operator", ["gaussian", "laplacian"])
def test_the_paths_agree_below_the_floor(operator):
    module, z = GreenKernel(2, n_anchors=3, operator=operator), torch.zeros(4, 2)
    module.log_sigma.data[0], module.anchors.data = -25, module.anchors.data * 1e-8
    fast, reference = (
        torch.autograd.grad(module(z, path=path).sum(), [module.log_sigma, module.anchors])
        for path in ("fast", "reference")
    )
    assert not fast[0][0].any()
    torch.testing.assert_close(fast, reference, rtol=1e-4, atol=1e-12)


def test_initial_parameters():
    module = GreenKernel(50, n_anchors=200, n_scales=4)
    assert module.log_sigma[:, 0].tolist() == [-1.5, -0.5, 0.5, 1.5]
    assert module.anchors.std().item() == pytest.approx(0.5, rel=0.03)
    assert (module.anchor_logits.eq(1).all(), module.scale_logits.eq(0).all()) == (True, True)
