"""LU, QR and the spectral factorisations, whose factors are not unique.

So the device's own factors are judged by their residuals: each is expected to be what it is, and
what it lacks to multiply out to the matrix. That holds however badly the matrix is conditioned.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE, finfo
from greenproof.limits.ball import Ball, rounded
from greenproof.limits.formulas.linalg import backward_error, condition, exact_operands
from greenproof.limits.registry import NoLimit, Trait, primitive
from greenproof.limits.schema import Named


def _matrix(named: Named) -> Tensor:
    matrix: Tensor = exact_operands(named)["A"]
    if not (matrix.numel() and matrix.isfinite().all()):
        raise NoLimit("its matrix is empty or not finite")
    return matrix


def _given(index: int, own: Tensor) -> Tensor:
    """The device's output, where it can stand in for the host's. A NaN in it is then a miss."""
    arithmetic = IN_FORCE.get()
    output = arithmetic.output(index) if arithmetic.may_use_outputs else None
    if output is None or output.shape != own.shape:
        return own
    return output.to(own.dtype).resolve_conj().nan_to_num(0, 0, 0)


def _condition(matrix: Tensor) -> Tensor:
    """Of the leading columns, from which the factors follow."""
    return condition(matrix[..., : matrix.shape[-2]])[..., None, None]


def _share(matrix: Tensor) -> Tensor | float:
    """The backward error of one element. Against the host's factors, it is a forward error."""
    share = 2 * backward_error(matrix) / math.sqrt(max(matrix.shape[-2:]))
    return share if IN_FORCE.get().may_use_outputs else share * _condition(matrix)


def _within(y: Tensor, radius: Tensor | float) -> Ball:
    return rounded(y, torch.as_tensor(radius, dtype=torch.float64).expand(y.shape))


def _eliminated(matrix: Tensor, packed: Tensor, *, pivots: bool) -> tuple[Tensor, Tensor]:
    """Each element of L and U by Doolittle's recurrence from the others, and its bound."""
    lower, upper = _triangles(packed)
    residual, radius = matrix - lower @ upper, _share(matrix) * (lower.abs() @ upper.abs())
    is_below = torch.ones(packed.shape[-2:], dtype=torch.bool).tril(-1)
    diagonal = packed.diagonal(0, -2, -1)
    if ((diagonal != 0) & (diagonal.abs() < finfo(IN_FORCE.get().dtype).tiny)).any():
        raise NoLimit("a pivot is subnormal, and its reciprocal may overflow")
    diagonal = functional.pad(diagonal, (0, packed.shape[-1] - diagonal.shape[-1]))[..., None, :]
    divisor = diagonal.where(is_below & (diagonal != 0), 1)  # below a 0, all must be 0
    mid = packed + residual / divisor
    if pivots:  # on the largest element, or the largest sum of a real and an imaginary part
        mid /= (mid.abs() * is_below / (math.sqrt(2) if mid.is_complex() else 1)).clamp(min=1)
    return mid, radius / divisor.abs()


def _triangles(packed: Tensor, diagonal: float = 1) -> tuple[Tensor, Tensor]:
    count = min(packed.shape[-2:])
    lower = packed[..., :count].tril(-1) + diagonal * torch.eye(packed.shape[-2], count)
    return lower, packed[..., :count, :].triu()


@primitive("linalg_lu", Trait.MATMUL | Trait.COMPLEX)
def _lu(op: Any, named: Named) -> list[Tensor | None]:
    matrix, pivots = _matrix(named), named["pivot"]
    own, lower, upper = op(matrix)
    packed, count = torch.zeros_like(matrix), upper.shape[-2]
    packed[..., :count] += _given(1, lower).tril(-1)
    packed[..., :count, :] += _given(2, upper).triu()
    order = (_given(0, own) == 1).to(own.dtype)
    order = order if (order @ order.mT).equal(own @ own.mT) else own  # unless it is no permutation
    mid, radius = _eliminated(order.mT @ matrix if pivots else matrix, packed, pivots=pivots)
    factors = map(_within, _triangles(mid), _triangles(radius, 0))
    return [_within(order, 0) if pivots else None, *factors]


@primitive("linalg_lu_factor_ex", Trait.MATMUL | Trait.COMPLEX)
def _lu_factor(op: Any, named: Named) -> list[Tensor]:
    matrix, pivots = _matrix(named), named["pivot"]
    packed, own, _ = op(matrix)
    unswapped = torch.arange(1, own.shape[-1] + 1, dtype=own.dtype).expand_as(own)
    packed, swaps = _given(0, packed), _given(1, own) if pivots else unswapped
    swaps = swaps.where((swaps >= unswapped) & (swaps <= matrix.shape[-2]), own).contiguous()
    order, is_zero = torch.lu_unpack(packed, swaps)[0], packed.diagonal(0, -2, -1) == 0
    info = (is_zero.any(-1) * (is_zero.int().argmax(-1) + 1)).int()
    return [_within(*_eliminated(order.mT @ matrix, packed, pivots=pivots)), swaps, info]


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
    matrix = _matrix(named)
    q, r = op(matrix, named["mode"])
    share, norms = _share(matrix), torch.linalg.vector_norm(matrix, dim=-2, keepdim=True)
    if named["mode"] == "r":  # with no Q to go by, each row may have either sign
        signs = (_given(1, r).diagonal(0, -2, -1) / r.diagonal(0, -2, -1)).sgn().nan_to_num(1)
        radius = (share * _condition(matrix) * norms).expand(r.shape).triu()
        return [None, _within(signs.masked_fill(signs == 0, 1)[..., None] * r, radius)]
    q = _orthonormal(_given(0, q))
    r = (q.mH @ matrix).triu()
    basis = _basis(q, matrix - q @ r, norms)
    return [_within(basis, share), _within(r, (share * norms).expand(r.shape).triu())]


def _spectrum(values: Tensor, matrix: Tensor) -> tuple[Ball, Tensor]:
    """By Weyl's inequality; and the matrix's norm."""
    norm = values.abs().amax(-1, keepdim=True)
    return _within(values, backward_error(matrix) * norm), norm[..., None]


@primitive("_linalg_eigh", Trait.MATMUL | Trait.COMPLEX)
def _eigh(op: Any, named: Named) -> list[Tensor]:
    matrix = _matrix(named)
    values, vectors = schema.invoke(op, named, A=matrix)
    spectrum, norm = _spectrum(values, matrix)
    if not (named["compute_v"] and IN_FORCE.get().may_use_outputs):
        return [spectrum]
    whole = (vectors * values[..., None, :]) @ vectors.mH  # of the one triangle that is read
    vectors = _orthonormal(_given(1, vectors))
    basis = _basis(vectors, whole @ vectors - vectors * values[..., None, :], norm)
    return [spectrum, _within(basis, backward_error(matrix))]


@primitive("_linalg_svd", Trait.MATMUL | Trait.COMPLEX)
def _svd(op: Any, named: Named) -> list[Tensor | None]:
    matrix = _matrix(named)
    left, values, right = schema.invoke(op, named, A=matrix, driver=None)
    spectrum, norm = _spectrum(values, matrix)
    if not (named["compute_uv"] and IN_FORCE.get().may_use_outputs):
        return [None, spectrum]
    left, right = _orthonormal(_given(0, left)), _orthonormal(_given(2, right)).mH
    u, v = (each[..., : values.shape[-1]] for each in (left, right))
    radius, values = backward_error(matrix), values[..., None, :]
    left = _basis(left, matrix @ v - u * values, norm)
    right = _basis(right, matrix.mH @ u - v * values, norm)
    return [_within(left, radius), spectrum, _within(right.mH, radius)]
