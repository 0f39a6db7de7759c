"""AdamW updates, with each element's error budget."""

from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.limits import budgets, workload


class Moments(NamedTuple):
    parameter: Tensor
    mean: Tensor
    square: Tensor


def update(
    before: Moments,
    gradient: Tensor,
    step: float,
    *,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    eps: float = 1e-8,
) -> tuple[Moments, Moments]:
    """The state after the update, and its allowed error in unit roundoffs."""
    mean = beta1 * before.mean + (1 - beta1) * gradient
    square = beta2 * before.square + (1 - beta2) * gradient**2
    rate = lr / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
    parameter = before.parameter * (1 - lr * weight_decay) - rate * mean

    magnitude = before.mean.abs() + (1 - beta1) * gradient.abs()
    return Moments(parameter, mean, square), Moments(
        budgets.ARITHMETIC * before.parameter.abs()
        + workload.adamw_budget(beta1, beta2) * rate * magnitude,
        budgets.ARITHMETIC * magnitude + gradient.abs(),
        2 * budgets.ARITHMETIC * square + gradient**2,
    )


class Follower:
    """Follows an optimizer that clips to norm 1 and keeps its moments to itself."""

    def __init__(self, lr: float) -> None:
        self.lr, self.steps = lr, 0
        self._moments: dict[str, tuple[Tensor, Tensor, Tensor]] = {}

    def step(
        self, parameters: dict[str, Tensor], gradients: dict[str, Tensor]
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Each parameter after the next step, and its allowed error."""
        self.steps += 1
        everything = torch.cat([each.double().flatten() for each in gradients.values()])
        clip = min(1 / (float(everything.norm()) + 1e-6), 1)
        expected = {}
        for name, parameter in parameters.items():
            gradient, zero = clip * gradients[name].double(), torch.zeros_like(parameter)
            mean, magnitude, square = self._moments.get(name, (zero, zero, zero))
            after, _ = update(Moments(parameter, mean, square), gradient, self.steps, lr=self.lr)
            # Earlier errors in the mean scale with its terms, which may since have cancelled.
            absolute, budget = update(
                Moments(parameter, magnitude, square), gradient.abs(), self.steps, lr=self.lr
            )
            self._moments[name] = after.mean, absolute.mean, after.square
            expected[name] = after.parameter, budgets.U * budget.parameter
        return expected
