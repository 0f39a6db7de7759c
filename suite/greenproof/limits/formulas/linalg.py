"""Inverses, triangular solves and Fourier transforms, by their normwise backward errors."""

import math
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.ball import Ball, mids, rounded
from greenproof.limits.budgets import ELEMENTARY, ELIMINATION
from greenproof.limits.registry import NoLimit, Trait, primitive
from greenproof.limits.schema import Named, either


def backward_error(matrix: Tensor) -> float:
    """‖ΔA‖₂ / ‖A‖₂ of elimination with pivoting, or of Householder's reflections."""
    arithmetic, order = IN_FORCE.get(), max(matrix.shape[-2:])
    products = 2 * arithmetic.operand_roundoff
    return math.sqrt(order) * ((order + ELIMINATION) * arithmetic.unit + products)


def condition(matrix: Tensor) -> Tensor:
    if not matrix.numel():
        raise NoLimit("its matrix is empty")
    singular = torch.linalg.svdvals(matrix)
    ratio: Tensor = singular[..., 0] / singular[..., -1]
    return ratio


def exact_operands(named: Named) -> Named:
    if any(isinstance(each, Ball) and (each.radius > 1e-30).any() for each in named.values()):
        raise NoLimit("a factorisation of rounded values has no formula")
    return mids(named)


def solution(x: Tensor, matrix: Tensor, trailing: int) -> Ball:
    """‖Δx‖ ≤ 2κε‖x‖, for as long as κε is below a half."""
    share = condition(matrix) * backward_error(matrix)
    share = share.where(share < 0.5, math.inf).reshape(*share.shape, *[1] * trailing)
    norms = torch.linalg.vector_norm(x, dim=list(range(-trailing, 0)), keepdim=True)
    return rounded(x, (2 * share * norms).expand(x.shape))


@primitive("linalg_inv_ex", Trait.MATMUL | Trait.COMPLEX)
def _inverse(op: Any, named: Named) -> list[Tensor]:
    named = exact_operands(named)
    inverse, info = schema.invoke(op, named)
    return [solution(inverse, named["A"], 2), info]


@primitive("cholesky_inverse", Trait.MATMUL)
def _cholesky_inverse(op: Any, named: Named) -> Ball:
    inverse = schema.invoke(op, exact_operands(named))
    return solution(inverse, inverse, 2)


@primitive("triangular_solve", Trait.MATMUL | Trait.COMPLEX)
def triangular_solve(op: Any, named: Named) -> Any:
    named = exact_operands(named)
    matrix, x = either(named, "A", "self"), schema.invoke(op, named)
    matrix = matrix.triu() if named["upper"] else matrix.tril()
    if named["unitriangular"]:
        matrix.diagonal(0, -2, -1).fill_(1)
    return solution(x, matrix, 2) if isinstance(x, Tensor) else [solution(x[0], matrix, 2)]


@primitive("_fft_c2c _fft_c2r _fft_r2c", Trait.COMPLEX)
def _fourier(op: Any, named: Named) -> Ball:
    """Each of the log₂ n passes errs by a product and a sum, relative to the result's 2-norm."""
    x, dims, arithmetic = exact_operands(named)["self"], named["dim"], IN_FORCE.get()
    y = schema.invoke(op, named, self=x)
    passes = math.log2(max(math.prod(max(x.shape[d], y.shape[d]) for d in dims), 2))
    # Bluestein's algorithm, for any length, makes three transforms of up to four times the size.
    each = 3 * (passes + 2) * (ELEMENTARY * arithmetic.unit + arithmetic.coarse)
    radius = (each * torch.linalg.vector_norm(y, dim=dims, keepdim=True)).expand(y.shape)
    return rounded(y, radius)
