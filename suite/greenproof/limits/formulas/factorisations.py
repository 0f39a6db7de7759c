"""Cholesky's factorisation, triangular solves and least squares, by their backward errors.

These bounds are by element, and so tighter than a norm's. Each counts unit roundoffs.
"""

import math
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE, finfo
from greenproof.limits.ball import Ball, rounded
from greenproof.limits.budgets import ELIMINATION
from greenproof.limits.formulas.linalg import exact_operands, triangular_solve
from greenproof.limits.registry import NoLimit, Trait, primitive
from greenproof.limits.schema import Named


def _within(y: Tensor, roundoffs: Tensor) -> Ball:
    """A factorisation is made of products, whose operands TF32 may cut."""
    arithmetic = IN_FORCE.get()
    roundoff = arithmetic.unit + arithmetic.coarse + 2 * arithmetic.operand_roundoff
    return rounded(y, (roundoff * roundoffs).expand_as(y))


def _inverse(triangle: Tensor, *, upper: bool) -> Tensor:
    identity = torch.eye(triangle.shape[-1], dtype=triangle.dtype)
    inverse: Tensor = torch.linalg.solve_triangular(triangle, identity, upper=upper)
    return inverse.abs()


def _substitution(triangle: Tensor, inverse: Tensor, right: Tensor) -> Tensor:
    """Admits multiplication by inverted blocks too, as GPU libraries do it."""
    budget = (inverse != 0).sum(-1, keepdim=True) + ELIMINATION
    return inverse @ (budget * (triangle.abs() @ (inverse @ right.abs())))


@primitive("linalg_solve_triangular", Trait.MATMUL)
def _solve_triangular(op: Any, named: Named) -> Any:
    if not named["left"] or named["unitriangular"]:
        return triangular_solve(op, named)
    named = exact_operands(named)
    triangle, upper = named["self"], named["upper"]
    roundoffs = _substitution(triangle, _inverse(triangle, upper=upper), named["B"])
    return _within(schema.invoke(op, named), roundoffs)


@primitive("cholesky_solve", Trait.MATMUL)
def _cholesky_solve(op: Any, named: Named) -> Ball:
    right, factor, upper = exact_operands(named).values()
    lower = factor.mT if upper else factor
    inverse = _inverse(lower, upper=False)
    forward = inverse.mT @ _substitution(lower, inverse, right)
    backward = _substitution(lower.mT, inverse.mT, inverse @ right.abs())
    return _within(op(right, factor, upper), forward + backward)


@primitive("linalg_cholesky_ex", Trait.MATMUL)
def _cholesky(op: Any, named: Named) -> list[Tensor]:
    """The backward error, carried to the factor: ΔL = L·tril(L⁻¹·ΔA·L⁻ᵀ)."""
    matrix, upper, _ = exact_operands(named).values()
    roundoff = (matrix.shape[-1] + ELIMINATION) * finfo(IN_FORCE.get().dtype).eps / 2
    margin = roundoff * matrix.diagonal(0, -2, -1).diag_embed()
    above, below = (op(matrix + sign * margin, upper=upper)[1] for sign in (1, -1))
    if ((above == 0) & (below != 0)).any():
        raise NoLimit("its matrix is within rounding of singular, where it may rightly fail")
    factor, info = op(matrix, upper=upper)
    lower = factor.mT if upper else factor
    size, inverse, pattern = lower.abs(), _inverse(lower, upper=False), (lower != 0).double()
    backward = (pattern @ pattern.mT + ELIMINATION) * (size @ size.mT)
    roundoffs = size @ (inverse @ backward @ inverse.mT).tril()
    return [_within(factor, roundoffs.mT if upper else roundoffs), info]


@primitive("linalg_lstsq", Trait.MATMUL)
def _least_squares(op: Any, named: Named) -> list[Tensor | None]:
    """Wedin's bound for a backward-stable solver. The driver decides which other outputs it has."""
    named = exact_operands(named)
    a, right = named["self"], named["b"]
    if not a.ndim == 2 == right.ndim or len(a) < a.shape[1]:
        raise NoLimit("only a single, overdetermined system with a matrix of targets has a limit")
    singular, solution = torch.linalg.svdvals(a), schema.invoke(op, named, driver="gels")[0]
    if singular[-1] <= singular[0] * max(
        named["rcond"] or 0, len(a) * finfo(IN_FORCE.get().dtype).eps
    ):
        raise NoLimit("its matrix is of deficient rank, within rounding")
    residual = (right - a @ solution).norm(dim=0)
    scale = singular[0] * solution.norm(dim=0) + right.norm(dim=0)
    budget = (len(a) + ELIMINATION) * math.sqrt(a.shape[1])
    moved = budget * scale  # the residual's norm, in roundoffs
    further = (
        _within(residual**2, moved * (2 * residual + moved * IN_FORCE.get().unit)),
        torch.tensor(a.shape[1]),
        _within(singular, budget * singular[0]),
    )
    outputs = zip(further, map(IN_FORCE.get().output, (1, 2, 3)), strict=True)
    roundoffs = budget * (scale + singular[0] / singular[-1] * residual) / singular[-1]
    given = (own if y is not None and y.numel() else None for own, y in outputs)
    return [_within(solution, roundoffs), *given]
