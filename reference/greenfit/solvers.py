"""Three solvers for w = argmin ‖Φw − y‖² + λ‖w‖², with λ = l2 · (mean column norm of Φ)²."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from greenfit.precision import full_precision

NORM_FLOOR = 1e-6
REFINEMENTS = 1
_RUN = 32


class Readout(NamedTuple):
    weights: Tensor
    ok: Tensor  # 0-d, beside the weights, so that using it needs no host read


def lstsq(phi: Tensor, y: Tensor, l2: float) -> Readout:
    """QR on [Φ; √λ·I], on the host."""
    device, phi, y = phi.device, phi.cpu(), y.cpu()
    anchors, targets = phi.shape[1], y.shape[1]
    weights = y.new_full((anchors, targets), math.nan)
    # No torch.sqrt here: its float32 rounding differs between CPUs, and the norm's does not.
    mean_norm = torch.linalg.vector_norm(phi, dim=0).mean().clamp(min=NORM_FLOOR)
    if mean_norm.isfinite() and y.isfinite().all():
        ridge = torch.eye(anchors, dtype=phi.dtype) * (math.sqrt(l2) * mean_norm)
        matrix, right = torch.cat([phi, ridge]), torch.cat([y, y.new_zeros(anchors, targets)])
        # The default driver, gelsy, truncates the rank and is not repeatable before torch 2.14.1.
        with suppress(LinAlgError), full_precision(phi.device):
            weights = torch.linalg.lstsq(matrix, right, driver="gels").solution.contiguous()
    return Readout(weights.to(device), weights.isfinite().all().to(device))


# Gives the rows of Φ and y in blocks. It is called once per pass, so Φ need never exist whole.
Rows = Callable[[], Iterable[tuple[Tensor, Tensor]]]


class _Factor(NamedTuple):
    lower: Tensor
    info: Tensor
    mean_square: Tensor  # λ / l2

    def solve(self, right: Tensor) -> Tensor:
        # Two triangular solves exist on more devices than cholesky_solve does.
        half = torch.linalg.solve_triangular(self.lower, right, upper=False)
        solution: Tensor = torch.linalg.solve_triangular(self.lower.T, half, upper=True)
        return solution

    def refine(self, weights: Tensor, slope: Tensor, l2: float) -> Tensor:
        return weights - self.solve(torch.addcmul(slope, self.mean_square, weights, value=l2))

    def succeeded(self, weights: Tensor) -> Tensor:
        # CUDA and MPS report success for NaN input, and an infinite pivot gives finite weights.
        return (self.info == 0) & ((self.lower.sum() + weights.sum()).abs() < math.inf)


def _factor(gram: Tensor, l2: float) -> _Factor:
    mean_norm = gram.diagonal().sqrt().mean().clamp(min=NORM_FLOOR)
    mean_square = mean_norm * mean_norm
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    lower, info = torch.linalg.cholesky_ex(torch.addcmul(gram, mean_square, identity, value=l2))
    return _Factor(lower, info, mean_square)


# Products with y are taken transposed: BLAS is several times faster with the few targets as rows.
def _normal_equations(rows: Rows) -> tuple[Tensor, Tensor]:
    """ΦᵀΦ and Φᵀy."""
    products = ((phi.T @ phi, y.T @ phi) for phi, y in rows())
    gram, right = reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), products)
    return gram, right.T


def _product_in_runs(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, summed in short runs: the rounding of one long sum would bound the accuracy."""
    length = max(_RUN, len(left))  # so that the partial sums are never larger than `right`
    whole = len(right) // length * length
    if whole <= length:
        return left @ right
    if whole < len(right):
        return _product_in_runs(left[:, :whole], right[:whole]) + left[:, whole:] @ right[whole:]
    runs = left.reshape(len(left), -1, length).permute(1, 0, 2)
    return torch.bmm(runs, right.reshape(-1, length, right.shape[1])).sum(0)


def _slope(rows: Rows, weights: Tensor) -> Tensor:
    """Φᵀ(Φw − y). Subtracting first keeps the digits that ΦᵀΦw − Φᵀy would cancel."""
    flat = weights.T.contiguous()
    parts = (_product_in_runs(flat @ phi.T - y.T, phi) for phi, y in rows())
    return reduce(torch.add, parts).T


def device_in_blocks(rows: Rows, l2: float, place: torch.device) -> Readout:
    """Float32 Cholesky with iterative refinement, without leaving the device."""
    with full_precision(place):
        gram, right = _normal_equations(rows)
        factor = _factor(gram, l2)
        weights = factor.solve(right)
        for _ in range(REFINEMENTS):
            weights = factor.refine(weights, _slope(rows, weights), l2)
    return Readout(weights, factor.succeeded(weights))


def hybrid_in_blocks(rows: Rows, l2: float, place: torch.device) -> Readout:
    """Float32 products on the device; ridge, factor and solves in float64 on the host."""
    with full_precision(place):
        normal = torch.cat(_normal_equations(rows), dim=1).cpu().double()
        factor = _factor(normal[:, : len(normal)], l2)
        weights = factor.solve(normal[:, len(normal) :]).float()
        for _ in range(REFINEMENTS):
            slope = _slope(rows, weights.to(place)).cpu().double()
            weights = factor.refine(weights.double(), slope, l2).float()
    # The flag travels as NaN in the weights, which saves a copy.
    weights = torch.where(factor.succeeded(weights), weights, math.nan).to(place)
    return Readout(weights, weights.sum().abs() < math.inf)


def device(phi: Tensor, y: Tensor, l2: float) -> Readout:
    return device_in_blocks(lambda: [(phi, y)], l2, phi.device)


def hybrid(phi: Tensor, y: Tensor, l2: float) -> Readout:
    return hybrid_in_blocks(lambda: [(phi, y)], l2, phi.device)


IN_BLOCKS = {"device": device_in_blocks, "hybrid": hybrid_in_blocks}
SOLVERS: dict[str, Callable[[Tensor, Tensor, float], Readout]] = {
    "lstsq": lstsq,
    "device": device,
    "hybrid": hybrid,
}
