"""QR and the spectral factorisations, whose factors are not unique.

So the device's own factors are judged by their residuals: each is expected to be what it is, and
what it lacks to multiply out to the matrix. That holds however badly the matrix is conditioned.
"""

import math
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.ball import Ball, rounded
from greenproof.limits.formulas.linalg import backward_error, condition, exact_operands
from greenproof.limits.registry import NoLimit, Trait, define, primitive
from greenproof.limits.schema import Named

define("_linalg_eigh _linalg_svd linalg_lu linalg_lu_factor_ex linalg_qr", Trait.NOT_UNIQUE)


def finite_matrix(named: Named) -> Tensor:
    matrix: Tensor = exact_operands(named)["A"]
    if not (matrix.numel() and matrix.isfinite().all()):
        raise NoLimit("its matrix is empty or not finite")
    return matrix


def given(index: int, own: Tensor) -> Tensor:
    """The device's output, where it can stand in for the host's. A NaN in it is then a miss."""
    output = IN_FORCE.get().usable_output(index)
    if output is None or output.shape != own.shape:
        return own
    return output.to(own.dtype).resolve_conj().nan_to_num(0, 0, 0)


def _condition(matrix: Tensor) -> Tensor:
    """Of the leading columns, from which the factors follow."""
    return condition(matrix[..., : matrix.shape[-2]])[..., None, None]


def share_of(matrix: Tensor) -> Tensor | float:
    """The backward error of one element. Against the host's factors, it is a forward error."""
    share = 2 * backward_error(matrix) / math.sqrt(max(matrix.shape[-2:]))
    return share if IN_FORCE.get().may_use_outputs else share * _condition(matrix)


def within(y: Tensor, radius: Tensor | float) -> Ball:
    return rounded(y, torch.as_tensor(radius, dtype=torch.float64).expand(y.shape))


def _orthonormal(vectors: Tensor) -> Tensor:
    """The nearest such columns."""
    left, _, right = torch.linalg.svd(vectors, full_matrices=False)
    nearest: Tensor = left @ right
    return nearest


def _basis(vectors: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
    """Orthonormal `vectors`, with the `residual` of the first ones added, relative to `scale`."""
    moved, count = vectors.clone(), min(vectors.shape[-1], residual.shape[-1])
    moved[..., :count] += (residual / scale.masked_fill(scale == 0, 1))[..., :count]
    return moved


@primitive("linalg_qr", Trait.MATMUL | Trait.COMPLEX)
def _qr(op: Any, named: Named) -> list[Tensor | None]:
    matrix = finite_matrix(named)
    q, r = op(matrix, named["mode"])
    share, norms = share_of(matrix), torch.linalg.vector_norm(matrix, dim=-2, keepdim=True)
    if named["mode"] == "r":  # with no Q to go by, each row may have either sign
        signs = (given(1, r).diagonal(0, -2, -1) / r.diagonal(0, -2, -1)).sgn().nan_to_num(1)
        radius = (share * _condition(matrix) * norms).expand(r.shape).triu()
        return [None, within(signs.masked_fill(signs == 0, 1)[..., None] * r, radius)]
    q = _orthonormal(given(0, q))
    r = (q.mH @ matrix).triu()
    basis = _basis(q, matrix - q @ r, norms)
    return [within(basis, share), within(r, (share * norms).expand(r.shape).triu())]


def _spectrum(values: Tensor, matrix: Tensor) -> tuple[Ball, Tensor]:
    """By Weyl's inequality; and the matrix's norm."""
    norm = values.abs().amax(-1, keepdim=True)
    return within(values, backward_error(matrix) * norm), norm[..., None]


@primitive("_linalg_eigh", Trait.MATMUL | Trait.COMPLEX)
def _eigh(op: Any, named: Named) -> list[Tensor]:
    matrix = finite_matrix(named)
    values, vectors = schema.invoke(op, named, A=matrix)
    spectrum, norm = _spectrum(values, matrix)
    if not (named["compute_v"] and IN_FORCE.get().may_use_outputs):
        return [spectrum]
    whole = (vectors * values[..., None, :]) @ vectors.mH  # of the one triangle that is read
    vectors = _orthonormal(given(1, vectors))
    basis = _basis(vectors, whole @ vectors - vectors * values[..., None, :], norm)
    return [spectrum, within(basis, backward_error(matrix))]


@primitive("_linalg_svd", Trait.MATMUL | Trait.COMPLEX)
def _svd(op: Any, named: Named) -> list[Tensor | None]:
    matrix = finite_matrix(named)
    left, values, right = schema.invoke(op, named, A=matrix, driver=None)
    spectrum, norm = _spectrum(values, matrix)
    if not (named["compute_uv"] and IN_FORCE.get().may_use_outputs):
        return [None, spectrum]
    left, right = _orthonormal(given(0, left)), _orthonormal(given(2, right)).mH
    u, v = (each[..., : values.shape[-1]] for each in (left, right))
    radius, values = backward_error(matrix), values[..., None, :]
    left = _basis(left, matrix @ v - u * values, norm)
    right = _basis(right, matrix.mH @ u - v * values, norm)
    return [within(left, radius), spectrum, within(right.mH, radius)]
