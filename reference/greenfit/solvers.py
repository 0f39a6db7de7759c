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

from greenfit import convergence, step_accuracy
from greenfit.devices import capabilities
from greenfit.errors import ArgumentError
from greenfit.normal_equations import NORM_FLOOR, factorise, gram_and_right, slope
from greenfit.normal_equations import Readout as Readout
from greenfit.normal_equations import Rows as Rows
from greenfit.precision import full_precision


def lstsq(phi: Tensor, y: Tensor, l2: float) -> Readout:
    """QR on [Φ; √λ·I], on the host. Float64 takes over where float32 would not do for a step."""
    device, phi, y = phi.device, phi.cpu(), y.cpu()
    anchors, targets = phi.shape[1], y.shape[1]
    weights = y.new_full((anchors, targets), math.nan)
    # No torch.sqrt here: its float32 rounding differs between CPUs, and the norm's does not.
    norms = torch.linalg.vector_norm(phi, dim=0)
    mean_norm = norms.mean().clamp(min=NORM_FLOOR)
    root = math.sqrt(l2) * mean_norm
    if mean_norm.isfinite() and y.isfinite().all():
        ridge = torch.eye(anchors, dtype=phi.dtype) * root
        matrix, right = torch.cat([phi, ridge]), torch.cat([y, y.new_zeros(anchors, targets)])
        # The default driver, gelsy, truncates the rank and is not repeatable before torch 2.14.1.
        with suppress(LinAlgError), full_precision(phi.device):
            weights = torch.linalg.lstsq(matrix, right, driver="gels").solution.contiguous()
    found = Readout(weights.to(device), (is_finite := weights.isfinite().all()).to(device))
    if is_finite and not step_accuracy.ridge_protects_qr(norms, float(root), y, weights):
        return convergence.confirm(found, phi, y, l2, step_accuracy.TOLERANCE)
    return found


def _refined(phi: Tensor, y: Tensor, l2: float) -> Readout:
    gram, right = gram_and_right([(phi, y)])
    factor = factorise(gram, l2)
    weights = factor.solve(right)
    correction = factor.correction(weights, slope([(phi, y)], weights), l2)
    weights = weights - correction
    y_norm = torch.linalg.vector_norm(y)
    ok = step_accuracy.refinement_sufficed(
        factor, weights, correction, l2, rows=len(y), y_norm=y_norm, dtype=phi.dtype
    )
    return Readout(weights, ok)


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
        y_norms = torch.linalg.vector_norm(y, dim=0)[None]  # which travel with the slope
        both = torch.cat([slope([(phi, y)], weights.to(phi.device)), y_norms]).cpu().double()
        correction = factor.correction(weights.double(), both[:-1], l2)
        weights, y_norm = weights - correction, torch.linalg.vector_norm(both[-1])
        ok = step_accuracy.refinement_sufficed(
            factor, weights, correction, l2, rows=len(y), y_norm=y_norm, dtype=phi.dtype
        )
    # The flag travels as NaN in the weights, which saves a copy.
    weights = torch.where(ok, weights.float(), math.nan).to(phi.device)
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


def once(
    method: str, phi: Tensor, y: Tensor, l2: float, unrounded: tuple[Tensor, Tensor] | None = None
) -> Readout:
    """Outside a step, where the host may wait for the device. The flag vouches for `TOLERANCE`.

    `unrounded` is the problem to be solved, if Φ and y are only its rounding to float32.
    """
    if method in IN_BLOCKS:
        found = IN_BLOCKS[method](lambda: [(phi, y)], l2, phi.device)
        if not unrounded:
            return found
    else:
        found = SOLVERS[method](phi, y, l2)
    if not found.ok:
        return found
    stays = method in IN_BLOCKS and capabilities(phi.device).cholesky64
    phi, y = (each.detach().to(phi.device if stays else "cpu") for each in unrounded or (phi, y))
    return convergence.confirm(found, phi, y.double(), l2, convergence.TOLERANCE)


def require_available(method: str, place: torch.device) -> None:
    if method == "device64" and not capabilities(place).cholesky64:
        raise ArgumentError(
            f'method "device64" needs a real float64 Cholesky, which {place} lacks; '
            'use "hybrid", or move the data to the CPU'
        )
