"""What the Cholesky solvers share: the products with Φ, and the factor of ΦᵀΦ + λI."""

from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NORM_FLOOR = 1e-6
_RUN = 32
_NARROWEST = 32  # columns of a strip

# Gives the rows of Φ and y in blocks. It is called once per pass, so Φ need never exist whole.
Rows = Callable[[], Iterable[tuple[Tensor, Tensor]]]


class Readout(NamedTuple):
    weights: Tensor
    ok: Tensor  # 0-d, beside the weights, so that using it needs no host read


class Factor(NamedTuple):
    matrix: Tensor  # ΦᵀΦ + λI
    lower: Tensor
    upper: Tensor
    info: Tensor
    mean_square: Tensor  # λ / l2

    def solve(self, right: Tensor) -> Tensor:
        # Two triangular solves exist on more devices than cholesky_solve does.
        half = torch.linalg.solve_triangular(self.lower, right, upper=False)
        solution: Tensor = torch.linalg.solve_triangular(self.upper, half, upper=True)
        return solution

    def correction(self, weights: Tensor, slope: Tensor, l2: float) -> Tensor:
        """What one refinement subtracts from the weights."""
        return self.solve(torch.addcmul(slope, self.mean_square, weights, value=l2))


def factorise(gram: Tensor, l2: float) -> Factor:
    mean_norm = gram.diagonal().sqrt().mean().clamp(min=NORM_FLOOR)
    mean_square = mean_norm * mean_norm
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    matrix = torch.addcmul(gram, mean_square, identity, value=l2)
    lower, info = torch.linalg.cholesky_ex(matrix)
    return Factor(matrix, lower, lower.T, info, mean_square)


def _gram(phi: Tensor) -> Tensor:
    return phi.T @ phi


def gram_in_strips(phi: Tensor) -> Tensor:
    """Symmetry saves up to half of the work. It costs launches, which a step cannot afford."""
    if phi.shape[1] < 2 * _NARROWEST:
        return _gram(phi)
    width = max(phi.shape[1] // 4, _NARROWEST)
    top, corner = phi[:, :width].T @ phi, gram_in_strips(phi[:, width:])
    return torch.cat([top, torch.cat([top[:, width:].T, corner], dim=1)])


# Products with y are taken transposed: BLAS is several times faster with the few targets as rows.
def gram_and_right(
    blocks: Iterable[tuple[Tensor, Tensor]], gram_of: Callable[[Tensor], Tensor] = _gram
) -> tuple[Tensor, Tensor]:
    """ΦᵀΦ and Φᵀy."""
    products = ((gram_of(phi), y.T @ phi) for phi, y in blocks)
    gram, right = reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), products)
    return gram, right.T


def product_in_runs(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, summed in short runs: the rounding of one long sum would bound the accuracy."""
    length = max(_RUN, len(left))  # so that the partial sums are never larger than `right`
    whole = len(right) // length * length
    if whole <= length:
        return left @ right
    if whole < len(right):
        return product_in_runs(left[:, :whole], right[:whole]) + left[:, whole:] @ right[whole:]
    runs = left.reshape(len(left), -1, length).permute(1, 0, 2)
    return torch.bmm(runs, right.reshape(-1, length, right.shape[1])).sum(0)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float64, one long sum mostly does."""
    return left @ right if right.dtype == torch.float64 else product_in_runs(left, right)


def slope(
    blocks: Iterable[tuple[Tensor, Tensor]],
    weights: Tensor,
    product: Callable[[Tensor, Tensor], Tensor] = _product,
) -> Tensor:
    """Φᵀ(Φw − y). Subtracting first keeps the digits that ΦᵀΦw − Φᵀy would cancel."""
    flat = weights.T.contiguous()
    parts = (product(flat @ phi.T - y.T, phi) for phi, y in blocks)
    return reduce(torch.add, parts).T


@lru_cache(4)
def _shares(count: int) -> Tensor:
    """From ½ to 1, so that a number's share and the rest add up exactly."""
    return torch.from_numpy(1 - np.random.default_rng(0).random(count, np.float32) / 2)


def slope_and_noise(blocks: Iterable[tuple[Tensor, Tensor]], weights: Tensor) -> Tensor:
    """The slope from each residual cut in two at random, and beside it the plain one's error.

    Equal terms round alike, as with categorical features, and their errors then add up. The cut
    makes them differ.
    """
    flat = weights.T.contiguous()

    def of_block(phi: Tensor, y: Tensor) -> Tensor:
        residual = flat @ phi.T - y.T
        larger = residual * _shares(len(phi)).to(phi.device)
        return _product(torch.cat([residual, larger, residual - larger]), phi)

    total, targets = reduce(torch.add, (of_block(*block) for block in blocks)), len(flat)
    both = total[targets : 2 * targets] + total[2 * targets :]
    return torch.cat([both, total[:targets] - both]).T
