"""The right weights, by a float64 QR that takes the rows in blocks, and an SVD of its triangle."""

import math

import torch
from torch import Tensor

from greenproof.advise.inputs import blocks
from greenproof.support.errors import CommandError

_SINGULAR = 1e24  # a condition at which float64's own rounding decides the weights


class Oracle:
    def __init__(self, phi: Tensor, y: Tensor, l2: float) -> None:
        triangle, rotated = phi[:0].double(), y[:0].double()
        for rows in blocks(len(phi), phi.shape[1] + y.shape[1]):
            reflectors, scales = torch.geqrf(torch.cat([triangle, phi[rows].double()]))
            triangle = reflectors[: len(scales)].triu()
            stacked = torch.cat([rotated, y[rows].double()])
            rotated = torch.ormqr(reflectors, scales, stacked, transpose=True)[: len(scales)]
        ridge = l2 * max(float(triangle.norm(dim=0).mean()), 1e-6) ** 2
        left, singular, right = torch.linalg.svd(triangle, full_matrices=False)
        least = ridge + (float(singular[-1]) ** 2 if len(phi) >= phi.shape[1] else 0)
        self.condition = (float(singular[0]) ** 2 + ridge) / least if least else math.inf
        if self.condition > _SINGULAR:
            raise CommandError(f"at l2={l2:g} the problem is singular for any solver. Raise --l2.")
        self.triangle, self.norm = triangle, math.sqrt(float(singular.square().sum()) + ridge)
        # As greenfit.solve has it: what cancels to nothing is held to one row of noise.
        self.one_row = torch.linalg.vector_norm(y, dim=0, dtype=torch.float64) / math.sqrt(len(y))
        self.weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ rotated))

    def errors(self, weights: Tensor) -> tuple[float, float]:
        """Relative, of the weights and of the predictions, each for its worst target."""
        missed = weights.cpu().double() - self.weights

        def worst(error: Tensor, size: Tensor, least: Tensor) -> float:
            shares = error.norm(dim=0) / size.norm(dim=0).maximum(least)
            return float(shares.where(error.any(0), 0).nan_to_num(1e30, 1e30).max())

        fitted = self.triangle @ self.weights
        return (
            worst(missed, self.weights, self.one_row / self.norm),
            worst(self.triangle @ missed, fitted, self.one_row),
        )
