"""The LU factorisation, by its residual, and the solves and determinants that rest on it."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE, finfo
from greenproof.limits.ball import Ball, rounded
from greenproof.limits.budgets import ELEMENTARY
from greenproof.limits.formulas.linalg import backward_error, condition, exact_operands, solution
from greenproof.limits.formulas.residuals import finite_matrix, given, share_of, within
from greenproof.limits.registry import NoLimit, Trait, define, primitive
from greenproof.limits.schema import Named, as_real


class _Factors(NamedTuple):
    expected: Ball  # L and U in one matrix
    swaps: Tensor
    packed: Tensor  # the device's L and U

    @property
    def misfit(self) -> float:
        return float((as_real(self.packed) - self.expected.mid).abs().nan_to_num(math.inf).sum())


def _eliminated(matrix: Tensor, packed: Tensor, *, pivots: bool) -> tuple[Tensor, Tensor]:
    """Each element of L and U by Doolittle's recurrence from the others, and its bound."""
    lower, upper = _triangles(packed)
    residual, radius = matrix - lower @ upper, share_of(matrix) * (lower.abs() @ upper.abs())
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
    matrix, pivots = finite_matrix(named), named["pivot"]
    own, lower, upper = op(matrix)
    packed, count = torch.zeros_like(matrix), upper.shape[-2]
    packed[..., :count] += given(1, lower).tril(-1)
    packed[..., :count, :] += given(2, upper).triu()
    order = (given(0, own) == 1).to(own.dtype)
    order = order if (order @ order.mT).equal(own @ own.mT) else own  # unless it is no permutation
    mid, radius = _eliminated(order.mT @ matrix if pivots else matrix, packed, pivots=pivots)
    factors = map(within, _triangles(mid), _triangles(radius, 0))
    return [within(order, 0) if pivots else None, *factors]


def _factors(matrix: Tensor, first: int, *, pivots: bool = True) -> _Factors:
    """From the device's outputs at `first`."""
    packed, own, _ = torch.linalg.lu_factor_ex(matrix)
    unswapped = torch.arange(1, own.shape[-1] + 1, dtype=own.dtype).expand_as(own)
    packed, swaps = given(first, packed), given(first + 1, own) if pivots else unswapped
    swaps = swaps.where((swaps >= unswapped) & (swaps <= matrix.shape[-2]), own).contiguous()
    order = torch.lu_unpack(packed, swaps)[0]
    return _Factors(within(*_eliminated(order.mT @ matrix, packed, pivots=pivots)), swaps, packed)


@primitive("linalg_lu_factor_ex", Trait.MATMUL | Trait.COMPLEX)
def _lu_factor(op: Any, named: Named) -> list[Tensor]:
    factors, swaps, packed = _factors(finite_matrix(named), 0, pivots=named["pivot"])
    is_zero = packed.diagonal(0, -2, -1) == 0
    return [factors, swaps, (is_zero.any(-1) * (is_zero.int().argmax(-1) + 1)).int()]


def _saved_factors(named: Named, first: int) -> list[Tensor | None]:
    """For the backward pass. torch factorises the transpose where that saves it a copy."""
    with suppress(NoLimit):  # inside a function, there are none to go by
        if IN_FORCE.get().usable_output(first) is not None:
            matrix = finite_matrix(named)
            best = min(_factors(matrix, first), _factors(matrix.mT, first), key=lambda f: f.misfit)
            return [best.expected, best.swaps]
    return [None, None]


@primitive("_linalg_solve_ex", Trait.MATMUL | Trait.COMPLEX)
def _solve(op: Any, named: Named) -> list[Tensor | None]:
    named = exact_operands(named)
    x, _, _, info = schema.invoke(op, named)
    is_vector = x.ndim == named["A"].ndim - 1
    return [solution(x, named["A"], 1 if is_vector else 2), *_saved_factors(named, 1), info]


@primitive("_linalg_det _linalg_slogdet", Trait.MATMUL)
def _determinant(op: Any, named: Named) -> list[Tensor | None]:
    """Each singular value moves by at most ε‖A‖, and so the product by nκε of itself."""
    matrix = exact_operands(named)["A"]
    share = matrix.shape[-1] * condition(matrix) * backward_error(matrix)
    share = share.where(share < 0.5, math.inf)
    first, second, *_ = op(matrix)
    if "slog" not in op._schema.name:
        return [rounded(first, 2 * share * first.abs()), *_saved_factors(named, 1)]
    logarithms = torch.linalg.svdvals(matrix).log().abs().sum(-1)
    of_sum = (matrix.shape[-1] + ELEMENTARY) * IN_FORCE.get().unit * logarithms
    sign = Ball(first, share.where(share.isinf(), 0))
    return [sign, rounded(second, 2 * share + of_sum), *_saved_factors(named, 2)]


@primitive("linalg_lu_solve", Trait.MATMUL | Trait.COMPLEX)
def _lu_solve(op: Any, named: Named) -> Ball:
    named = exact_operands(named)
    _, lower, upper = torch.lu_unpack(named["LU"], named["pivots"])
    return solution(schema.invoke(op, named), lower @ upper, 2)


define("lu_unpack", Trait.MOVES)
