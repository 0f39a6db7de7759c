"""The ridge readout, through a float64 SVD: no normal equations and no code path of a solver."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from greenproof.limits import workload
from greenproof.numerics.measure import on_host


@dataclass(frozen=True)
class ExpectedReadout:
    phi: Tensor
    ridge: float
    condition: float  # of ΦᵀΦ + λI, with its trace for its norm
    weights: Tensor
    allowed: Tensor

    def error(self, weights: Tensor) -> Tensor:
        """‖[Φ; √λ·I](ŵ − w)‖ per target, which bounds the error of predictions and of weights."""
        difference = on_host(weights) - self.weights
        squares = (self.phi @ difference).square().sum(0) + self.ridge * difference.square().sum(0)
        return squares.sqrt()

    def weight_error(self, weights: Tensor) -> Tensor:
        """‖ŵ − w‖ / ‖w‖ per target."""
        error: Tensor = (on_host(weights) - self.weights).norm(dim=0) / self.weights.norm(dim=0)
        return error

    def prediction_error(self, weights: Tensor) -> float:
        """‖Φ(ŵ − w)‖ / ‖Φw‖."""
        missed = self.phi @ (on_host(weights) - self.weights)
        return float(missed.norm() / (self.phi @ self.weights).norm())


def solve(phi: Tensor, y: Tensor, l2: float, *, refined: bool = True) -> ExpectedReadout:
    phi, y = on_host(phi), on_host(y)
    rows, anchors = phi.shape
    ridge = l2 * max(float(phi.norm(dim=0).mean()), 1e-6) ** 2
    left, singular, right = torch.linalg.svd(phi, full_matrices=False)
    weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ y))
    smallest = float(singular[-1]) ** 2 if rows >= anchors else 0.0
    condition = (float(phi.square().sum()) + ridge) / (smallest + ridge)
    allowed = workload.readout(
        rows=rows,
        anchors=anchors,
        condition=condition,
        fit=phi.norm() * weights.norm(dim=0) + y.norm(dim=0),
        residual=(y - phi @ weights).norm(dim=0),
        penalty=math.sqrt(ridge) * weights.norm(dim=0),
        refined=refined,
    )
    return ExpectedReadout(phi, ridge, condition, weights, allowed)
