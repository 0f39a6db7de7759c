"""Whether a training step's weights are right, from estimates that cost it next to nothing.

A is ΦᵀΦ + λI, and u the unit roundoff of the products with Φ. One refinement leaves A⁻¹(Ed + δ),
where E is the Gram's error, d the correction and δ the rounding of Φᵀr.

- ‖E‖ is taken as (32 + (N + R)/8)u of the diagonal. Rows past 4,096 count only as far as the
  factor's smallest eigenvalue shows such an error.
- A's smallest eigenvalue is at least λ. The factor's counts only for what it exceeds the worst ‖E‖,
  which is (32 + (N + R)/2)u. Below that it may be rounding, which hides the error from d.
- δ is taken as 2u ‖Φ‖_F rms(y).
"""

import math

import numpy as np
import torch
from torch import Tensor

from greenfit.normal_equations import Factor
from greenfit.split_products import on_host

TOLERANCE = 2.0**-5  # of the weights, relative and in the 2-norm

_QR_ROUNDINGS = 8  # in the backward error of a column
_SLOPE_ROUNDINGS = 2  # in each entry of Φᵀr
_USUAL_ROWS = 4096


def ridge_protects_qr(norms: Tensor, root: float, y: Tensor, weights: Tensor) -> bool:
    """Whether QR's error of u·‖[Φ; √λ·I]‖·‖y‖ / λ will do, from Φ's column norms and √λ."""
    of_phi, of_y, of_weights = (
        np.linalg.norm(on_host(each.detach()), axis=0) for each in (norms, y, weights)
    )
    error = _QR_ROUNDINGS * 2.0**-24 * math.hypot(of_phi, root) * of_y
    return bool((error <= TOLERANCE * root**2 * of_weights).all())


def refinement_sufficed(
    factor: Factor,
    weights: Tensor,
    correction: Tensor,
    l2: float,
    *,
    rows: int,
    y_norm: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """A 0-d flag, with no host read. `dtype` is that of the products with Φ.

    A small correction alone proves nothing: where the Gram's error exceeds an eigenvalue of A, the
    factor hides the error along its eigenvector.
    """
    norm, anchors, unit = torch.linalg.vector_norm, len(weights), torch.finfo(dtype).eps / 2
    # Equal terms, as of categorical features, round alike, so the Gram's error grows with N.
    usual_error = unit * (32 + (min(rows, _USUAL_ROWS) + anchors) / 8)
    worst_error = unit * (32 + (rows + anchors) / 2)

    # Back substitution grows along the eigenvectors of the least eigenvalues, as in LINPACK's
    # condition estimate. Eigenvalues are shares of the diagonal, as Cholesky ignores its scale.
    growth = torch.linalg.solve_triangular(factor.upper, weights.new_ones(anchors, 1), upper=True)
    scaled_growth = norm(growth * norm(factor.lower, dim=1, keepdim=True))
    least_of_factor = (scaled_growth * scaled_growth).reciprocal()
    certain = (least_of_factor - worst_error).clamp(min=0)
    least = torch.addcdiv(certain, factor.mean_square, factor.matrix.max(), value=l2)

    change = norm(correction)
    if rows > _USUAL_ROWS:  # an error above the usual one shows in the factor's least eigenvalue
        change = change * (least_of_factor / usual_error).clamp(1, worst_error / usual_error)
    # The slope's noise may cancel the correction by chance, so it counts as part of it.
    noise = _SLOPE_ROUNDINGS * unit * math.sqrt(anchors / rows) / usual_error
    change = torch.addcmul(change, y_norm, norm(growth) / scaled_growth, value=noise)
    # Squares underflow, so each weight that is not 0 counts as corrected by at least this much.
    change = torch.add(change, norm(weights.sgn()), alpha=1e-20)
    # The refinement leaves the share usual_error / least of that.
    excess = torch.addcmul(change, norm(weights), least, value=-TOLERANCE / usual_error)
    # CUDA and MPS report success for NaN input. NaN or an infinite pivot makes the excess NaN.
    return (factor.info == 0) & (excess < torch.finfo(torch.float32).tiny)
