"""Solvers for w = argmin ‖Φw − y‖² + λ‖w‖², with λ = l2 · (mean column norm of Φ)².

Those of `SOLVERS` do fixed work, for a training step. Those of `IN_BLOCKS` iterate to convergence.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from greenfit import convergence
from greenfit.devices import capabilities
from greenfit.errors import ArgumentError
from greenfit.normal_equations import NORM_FLOOR, Factor, factorise, gram_and_right, slope
from greenfit.normal_equations import Readout as Readout
from greenfit.normal_equations import Rows as Rows
from greenfit.precision import full_precision

_LEFT_BY_A_REFINEMENT = 2.0**-7  # the largest error of the weights that a step should accept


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


def _largest_correction(anchors: int, l2: float) -> float:
    """As a share of the weights. It leaves about u·κ of itself, and κ is at most about R / l2."""
    return min(max(_LEFT_BY_A_REFINEMENT * 2**24 * l2 / anchors, 2.0**-5), 0.5)


def _has_converged(factor: Factor, weights: Tensor, correction: Tensor, l2: float) -> Tensor:
    size, change = map(torch.linalg.vector_norm, (weights, correction))
    excess = torch.sub(change, size, alpha=_largest_correction(len(weights), l2))
    return factor.succeeded(weights) & (excess < torch.finfo(torch.float32).tiny)


def _refined(phi: Tensor, y: Tensor, l2: float) -> Readout:
    gram, right = gram_and_right([(phi, y)])
    factor = factorise(gram, l2)
    weights = factor.solve(right)
    correction = factor.correction(weights, slope([(phi, y)], weights), l2)
    weights = weights - correction
    return Readout(weights, _has_converged(factor, weights, correction, l2))


def device(phi: Tensor, y: Tensor, l2: float) -> Readout:
    """Cholesky and one refinement, in the type of Φ and without leaving the device."""
    with full_precision(phi.device):
        return _refined(phi, y, l2)


def device64(phi: Tensor, y: Tensor, l2: float) -> Readout:
    """No switch reduces the precision of a float64 product."""
    weights, ok = _refined(phi.double(), y.double(), l2)
    weights = weights.float()
    return Readout(weights, ok & (weights.sum().abs() < math.inf))


def hybrid(phi: Tensor, y: Tensor, l2: float) -> Readout:
    """Float32 products on the device; ridge, factor and solves in float64 on the host."""
    with full_precision(phi.device):
        normal = torch.cat(gram_and_right([(phi, y)]), dim=1).cpu().double()
        factor = factorise(normal[:, : len(normal)], l2)
        weights = factor.solve(normal[:, len(normal) :]).float()
        downloaded = slope([(phi, y)], weights.to(phi.device)).cpu().double()
        correction = factor.correction(weights.double(), downloaded, l2)
    weights = weights - correction
    # The flag travels as NaN in the weights, which saves a copy.
    has_converged = _has_converged(factor, weights, correction, l2)
    weights = torch.where(has_converged, weights.float(), math.nan).to(phi.device)
    return Readout(weights, weights.sum().abs() < math.inf)


SOLVERS: dict[str, Callable[[Tensor, Tensor, float], Readout]] = {
    "lstsq": lstsq,
    "device": device,
    "hybrid": hybrid,
    "device64": device64,
}
# For a compiled graph: they read nothing on the host, and leave the precision to their caller.
TRACEABLE = {"device": _refined, "device64": device64}
IN_BLOCKS: dict[str, Callable[[Rows, float, torch.device], Readout]] = {
    method: partial(convergence.solve, method=method) for method in SOLVERS if method != "lstsq"
}
device_in_blocks, hybrid_in_blocks = IN_BLOCKS["device"], IN_BLOCKS["hybrid"]


def once(method: str, phi: Tensor, y: Tensor, l2: float) -> Readout:
    """Outside a step, where the host may wait for the device."""
    if method not in IN_BLOCKS:
        return SOLVERS[method](phi, y, l2)
    return IN_BLOCKS[method](lambda: [(phi, y)], l2, phi.device)


def require_available(method: str, place: torch.device) -> None:
    if method == "device64" and not capabilities(place).cholesky64:
        raise ArgumentError(
            f'method "device64" needs a real float64 Cholesky, which {place} lacks; '
            'use "hybrid", or move the data to the CPU'
        )
