"""AdamW updates, with each element's error budget."""

import torch
from torch import Tensor

from greenproof.limits import budgets, workload

_BETA1, _BETA2, _WEIGHT_DECAY, _EPS = 0.9, 0.999, 0.01, 1e-8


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
            mean = _BETA1 * mean + (1 - _BETA1) * gradient
            square = _BETA2 * square + (1 - _BETA2) * gradient**2
            denominator = (square / (1 - _BETA2**self.steps)).sqrt() + _EPS
            rate = self.lr / (1 - _BETA1**self.steps) / denominator
            after = parameter * (1 - self.lr * _WEIGHT_DECAY) - rate * mean

            # Earlier errors in the mean scale with its terms, which may since have cancelled.
            new_term = (1 - _BETA1) * gradient.abs()
            of_update = workload.adamw_budget(_BETA1, _BETA2) * rate * (magnitude + new_term)
            expected[name] = after, budgets.U * (budgets.ARITHMETIC * parameter.abs() + of_update)
            self._moments[name] = mean, _BETA1 * magnitude + new_term, square
        return expected
