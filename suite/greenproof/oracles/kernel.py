"""The Green kernel and its gradients, with the error that float32 may add to each element."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.limits import budgets, workload
from greenproof.problems import KernelCase

FLOOR = 1e-8

GreenPart = Callable[[Tensor, Tensor], Tensor]  # of t and σ


class Green(NamedTuple):
    """G(t, σ) = exp(−exponent) · factor."""

    exponent: GreenPart = lambda t, sigma: 0 * t * sigma
    factor: GreenPart = lambda t, sigma: 0 * t * sigma + 1
    floor: float = 0.0  # of |factor|, where the workload takes its logarithm
    cancelling: GreenPart = lambda t, sigma: 0 * t * sigma  # size of what the factor subtracts
    steepness: float = 0.0  # scales `cancelling` to the factor's derivative


def _square(t: Tensor, sigma: Tensor) -> Tensor:
    return (t / sigma) ** 2 / 2


def _abs(t: Tensor) -> Tensor:
    """The second derivative of `Tensor.abs` would import torch.compile, which takes seconds."""
    return t * t.detach().sign()


def _absolute(t: Tensor, sigma: Tensor) -> Tensor:
    return _abs(t) / sigma


def _cosine(t: Tensor, sigma: Tensor) -> Tensor:
    return torch.cos(math.pi * t / sigma)


def _box(t: Tensor, sigma: Tensor) -> Tensor:
    # sigmoid(a) − sigmoid(b) = sigmoid(a)·sigmoid(−b)·(1 − e^(b−a)), which cancels nothing.
    edges = torch.sigmoid(10 * (t + sigma)) * torch.sigmoid(10 * (sigma - t))
    return edges * -torch.expm1(-20 * sigma)


GREENS = {
    "gaussian": Green(_square),
    "laplacian": Green(_absolute),
    "yukawa": Green(_absolute),
    "cauchy": Green(factor=lambda t, sigma: 1 / (1 + (t / sigma) ** 2)),
    "multiquadric": Green(factor=lambda t, sigma: (1 + (t / sigma) ** 2) ** -0.5),
    "helmholtz": Green(_absolute, _cosine, FLOOR),
    "gabor": Green(_square, _cosine, FLOOR),
    "mexican_hat": Green(
        _square, lambda t, sigma: 1 - (t / sigma) ** 2, FLOOR, lambda t, sigma: (t / sigma) ** 2
    ),
    "soft_box": Green(
        factor=_box,
        floor=FLOOR,
        cancelling=lambda t, sigma: 2 * torch.sigmoid(10 * (sigma - _abs(t))),
        steepness=10,
    ),
}


def _terms(green: Green, inputs: dict[str, Tensor], mask: Tensor) -> Tensor:
    """The summands of Φ, as [N, R, K]."""
    t, sigma = inputs["z"][:, None, None] - inputs["anchors"][:, None], inputs["log_sigma"].exp()
    factor = green.factor(t, sigma)
    floored = torch.where(factor < 0, factor.clamp(max=-green.floor), factor.clamp(min=green.floor))
    product = torch.where(mask > 0, floored * torch.exp(-green.exponent(t, sigma)), 1).prod(-1)
    return inputs["anchor_logits"].sigmoid()[:, None] * inputs["scale_logits"].softmax(0) * product


def features(operator: str, inputs: dict[str, Tensor], mask: Tensor) -> Tensor:
    """Φ as a plain product, differentiable."""
    return _terms(GREENS[operator], inputs, mask).sum(-1)


class Expectation(NamedTuple):
    value: Tensor
    allowed: Tensor


def expectations(case: KernelCase, *, gradients: bool = True) -> dict[str, Expectation]:
    """Φ under the key "phi", and the gradient of each input under its name."""
    inputs = {name: value.double().requires_grad_(gradients) for name, value in case.inputs.items()}
    phi = features(case.operator, inputs, case.mask)
    values = {"phi": phi.detach()}
    if gradients:
        loss = (phi * case.upstream.double()).sum()
        values |= zip(inputs, torch.autograd.grad(loss, list(inputs.values())), strict=True)
    allowed = _allowed_errors(case, gradients)
    flushed = budgets.TINY * phi.numel() * len(inputs["scale_logits"])
    return {n: Expectation(value, allowed[n].detach() + flushed) for n, value in values.items()}


def _allowed_errors(case: KernelCase, gradients: bool) -> dict[str, Tensor]:
    """First-order propagation of relative errors in t, σ and every intermediate."""
    green, mask = GREENS[case.operator], case.mask.double()
    inputs = {name: value.double() for name, value in case.inputs.items()}
    differences = inputs["z"][:, None, None] - inputs["anchors"][:, None]
    t, sigma = (
        each.clone().requires_grad_()
        for each in torch.broadcast_tensors(differences, inputs["log_sigma"].exp())
    )
    scales, latent_dim = t.shape[2:]
    budget = workload.kernel_budget(latent_dim, scales)

    def slopes(h: Tensor, create_graph: bool = True) -> tuple[Tensor, Tensor]:
        """By t and by log σ."""
        by_t, by_sigma = torch.autograd.grad(
            (h + 0 * t * sigma).sum(), (t, sigma), retain_graph=True, create_graph=create_graph
        )
        return by_t, by_sigma * sigma

    def drift(h: Tensor) -> Tensor:
        """How far h moves per unit of relative error in t and σ."""
        by_t, by_log_sigma = slopes(h, create_graph=False)
        return (by_log_sigma.abs() + torch.mul(by_t, t).abs()).detach()

    exponent, factor = green.exponent(t, sigma), green.factor(t, sigma)
    size, cancelling = factor.abs().clamp(min=green.floor), green.cancelling(t, sigma)
    factor_error = drift(factor) + cancelling
    through_factor = mask * factor_error / size
    through_logs = mask * (exponent + size.log().abs() + drift(exponent))
    # The constant covers the softmax, the sigmoid and the last exponential.
    relative = 3 + (through_factor + through_logs).sum(-1)
    terms = _terms(green, inputs, mask).abs() + budgets.TINY / budgets.U
    allowed = {"phi": workload.kernel_value((terms * relative).sum(-1), budget)}
    if not gradients:
        return allowed
    weighted = terms * case.upstream.double().abs()[:, :, None]
    # At the floor the gradient jumps to zero, and rounding decides on which side a term falls.
    on_the_floor = (factor.abs() - green.floor).abs() <= budgets.U * budget * factor_error

    def summed(
        sensitivity: Tensor, magnitude: Tensor, over: tuple[int, ...], jump: Tensor | None = None
    ) -> Tensor:
        count = math.prod(magnitude.shape[axis] for axis in over)
        allowed = workload.kernel_gradient(
            sensitivity.sum(over), magnitude.sum(over), count, budget
        )
        return allowed if jump is None else allowed + jump.sum(over)

    uses = ({"z": (1, 2), "anchors": (0, 2)}, {"log_sigma": (0, 1)})
    for by_exponent, by_factor, chain, sums in zip(
        slopes(exponent), slopes(factor), (1, sigma), uses, strict=True
    ):
        weight, of_factor = weighted[..., None] * mask, by_factor.abs() / size
        slope_error = drift(by_factor) + green.steepness * chain * cancelling
        # The factor's own error cancels between Φ and the derivative of its logarithm.
        sensitivity = weight * (
            by_exponent.abs() * relative[..., None]
            + of_factor * (relative[..., None] - through_factor)
            + drift(by_exponent)
            + slope_error / size
        )
        magnitude = weight * (by_exponent.abs() + of_factor)
        jump = weight * of_factor * on_the_floor
        allowed |= {name: summed(sensitivity, magnitude, over, jump) for name, over in sums.items()}

    allowed["anchor_logits"] = summed(weighted * relative, weighted, (0, 2))
    per_scale = summed(weighted * relative, weighted, (0, 1))
    allowed["scale_logits"] = per_scale + inputs["scale_logits"].softmax(0) * per_scale.sum()
    return allowed
