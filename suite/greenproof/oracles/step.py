"""One step's loss and gradients, and how far rounding can move them.

A worst-case bound through the whole network would exceed the gradient itself. So the step's
conditioning is estimated instead: it is rerun with random relative errors, of the size that the
declared precision allows, in every intermediate and every gradient.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits import workload
from greenproof.oracles import kernel
from greenproof.problems import OUTPUTS, Problem


class Batch(NamedTuple):
    outer: Tensor
    inner: Tensor
    mask: Tensor


class _Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, shake: Any) -> Any:
        ctx.shake = shake
        return shake(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.shake(gradient), None


@dataclass(frozen=True)
class _Noise:
    size: float
    generator: torch.Generator

    def _shake(self, value: Tensor) -> Tensor:
        errors = torch.empty(value.shape).uniform_(-self.size, self.size, generator=self.generator)
        return torch.addcmul(value, value, errors.double())

    def __call__(self, value: Tensor) -> Tensor:
        return _Jitter.apply(value, self._shake) if self.size else value  # type: ignore[no-untyped-call]


def _features(
    operator: str, state: dict[str, Tensor], x: Tensor, mask: Tensor, noise: _Noise, coarse: _Noise
) -> Tensor:
    def layer(index: int) -> tuple[Tensor, Tensor]:
        return state[f"encoder.{index}.weight"], state[f"encoder.{index}.bias"]

    def linear(x: Tensor, index: int) -> Tensor:
        return coarse(functional.linear(coarse(x), *map(coarse, layer(index))))

    for index in (0, 3):
        x = linear(x, index)
        x = functional.silu(noise(functional.layer_norm(x, x.shape[1:], *layer(index + 1))))
    inputs = {
        name.removeprefix("kernel."): noise(value)
        for name, value in state.items()
        if name.startswith("kernel.")
    }
    return noise(kernel.features(operator, inputs | {"z": linear(x, 6)}, mask))


def _step(
    problem: Problem, state: dict[str, Tensor], batch: Batch, noise: _Noise, coarse: _Noise
) -> dict[str, Tensor]:
    x, classify = problem.x.double(), not problem.y.is_floating_point()
    targets = (functional.one_hot(problem.y, OUTPUTS) if classify else problem.y).double()
    with torch.no_grad():
        phi = _features(problem.operator, state, x[batch.inner], batch.mask, noise, coarse)
        ridge = problem.l2 * phi.norm(dim=0).mean().clamp(min=1e-6) ** 2
        gram = phi.T @ phi + ridge * torch.eye(phi.shape[1])
        readout = torch.linalg.solve(gram, phi.T @ (targets[batch.inner] - state["bias"]))
    phi = _features(problem.operator, state, x[batch.outer], batch.mask, noise, coarse)
    outputs = noise(phi @ noise(readout) + state["bias"])
    loss = (functional.cross_entropy if classify else functional.mse_loss)(
        outputs, targets[batch.outer]
    )
    gradients = torch.autograd.grad(loss, list(state.values()))
    return {"loss": loss.detach(), **dict(zip(state, gradients, strict=True))}


def expectations(
    problem: Problem, parameters: dict[str, Tensor], batch: Batch, encoder_roundoff: float
) -> dict[str, tuple[Tensor, float]]:
    """The loss and each parameter's gradient, with the allowed 2-norm of its error."""
    state = {name: value.double().requires_grad_() for name, value in parameters.items()}
    generator = torch.Generator().manual_seed(problem.seed)
    exact = _step(problem, state, batch, _Noise(0, generator), _Noise(0, generator))
    noise = _Noise(workload.STEP_NOISE, generator)
    coarse = _Noise(max(encoder_roundoff, workload.STEP_NOISE), generator)
    samples = [_step(problem, state, batch, noise, coarse) for _ in range(workload.STEP_SAMPLES)]

    def allowed(name: str) -> float:
        squares = sum(float((sample[name] - exact[name]).square().sum()) for sample in samples)
        return workload.step((squares / len(samples)) ** 0.5, float(exact[name].norm()))

    return {name: (value, allowed(name)) for name, value in exact.items()}


def stored_as_float8(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """The parameters with each linear weight as scaled float8 storage gives it back."""

    def rounded(weight: Tensor) -> Tensor:
        scale = weight.abs().max() / 448
        return (weight / scale).to(torch.float8_e4m3fn).float() * scale

    return {
        name: rounded(value) if name.startswith("encoder.") and value.ndim == 2 else value
        for name, value in parameters.items()
    }


def draw_batch(problem: Problem) -> Batch:
    size, random = problem.size, torch.Generator().manual_seed(problem.seed)
    outer, inner = (torch.randperm(size.rows, generator=random) for _ in range(2))
    mask = torch.arange(size.latent_dim) < size.latent_dim - 1
    return Batch(outer[: size.batch], inner[: size.inner_batch], mask.float())
