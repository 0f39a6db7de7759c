"""Ops on complex operands. The bound holds for the real and for the imaginary part."""

import math
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import schema
from greenproof.limits.arithmetic import IN_FORCE, finfo
from greenproof.limits.ball import Ball, as_ball, bounded, evaluate, mids, rounded
from greenproof.limits.budgets import COMPLEX_FUNCTION
from greenproof.limits.registry import NoLimit, Trait, define, formula
from greenproof.limits.schema import Named, tensors_in

_MULTILINEAR = """
    add addbmm addcmul addmm addmv baddbmm bmm cumprod cumsum dot index_add index_put linear
    matmul mean mm mul mv neg prod rsub scatter_add sub sum trace vdot
"""
_FUNCTIONS = """
    abs acos acosh angle asin asinh atan atanh cos cosh div exp exp2 expm1 log log10 log1p log2 pow
    reciprocal rsqrt sgn sigmoid sigmoid_backward sin sinh sqrt tan tanh tanh_backward
"""
# Libraries take these from the logarithm or the exponential, less a term near 1.
_CANCELLING = "acos acosh asin asinh atan atanh expm1 log1p"
_FROM_EXP = "cos cosh exp expm1 sigmoid sin sinh tan tanh"  # which may overflow before they do
_OPERANDS = {"exponent", "other", "output", "self"}
_STEP = 2.0**-30

define("_conj_physical complex conj_physical", Trait.MOVES)


def _in_double(op: Any, named: Named) -> Tensor:
    y: Tensor = schema.invoke(op, mids(named))
    return y


def _of_magnitudes(named: Named) -> Named:
    def magnitude(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return None
        if isinstance(value, Tensor):
            return as_ball(value.abs()) if value.is_complex() else value
        return abs(value) if isinstance(value, complex) else value

    return {name: magnitude(value) for name, value in named.items()}


def _free_unless_finite(y: Tensor, radius: Tensor) -> Ball:
    """Libraries differ in the parts that an overflow or a NaN reaches."""
    is_finite = (y.abs() <= finfo(IN_FORCE.get().dtype).max) & radius.isfinite()
    return bounded(y.where(is_finite, 0), radius.where(is_finite, math.inf))


def _multilinear(op: Any, named: Named) -> Ball:
    """Each part sums twice as many terms as the real op on magnitudes, and no larger ones."""
    real = as_ball(evaluate(op, _of_magnitudes(named)))
    return _free_unless_finite(_in_double(op, named), 2 * real.radius)


def _function(op: Any, named: Named) -> Ball:
    """Right for nearby arguments. A real factor moves none of them across a branch cut."""
    y, arithmetic, named = _in_double(op, named), IN_FORCE.get(), mids(named)
    size = y.abs() + (schema.base_name(op) in _CANCELLING.split())
    for name in _OPERANDS & named.keys():
        x = named[name]
        if isinstance(x, Tensor) and x.is_complex():  # a complex product would lose a −0
            x = torch.view_as_complex(torch.view_as_real(x.resolve_conj()) * (1 + _STEP))
        else:
            x = (x.double() if isinstance(x, Tensor) else x) * (1 + _STEP)
        size += (_in_double(op, named | {name: x}) - y).abs() / _STEP
    radius = size * (COMPLEX_FUNCTION * arithmetic.unit + 2 * arithmetic.coarse)
    for x in tensors_in(list(named.values())):
        radius = radius.where(x.isfinite(), math.inf)
    if schema.base_name(op) in _FROM_EXP.split():
        largest_part = torch.view_as_real(named["self"]).abs().amax(-1)
        radius = arithmetic.overflowing(radius, largest_part.clamp(max=700).exp())
    return _free_unless_finite(y, radius + arithmetic.underflow)


def _norm(op: Any, named: Named) -> Any:
    if not named["self"].isfinite().all():
        raise NoLimit("libraries differ in the magnitude of a complex NaN or infinity")
    size = named["self"].abs()
    size = rounded(size, COMPLEX_FUNCTION * IN_FORCE.get().unit * size)
    return evaluate(op, named | {"self": size, "dtype": None})


define(_MULTILINEAR, complex_rule=_multilinear)
define(_FUNCTIONS, complex_rule=_function)
define("linalg_vector_norm", complex_rule=_norm)


@formula("polar")
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.stack([size * angle.cos(), size * angle.sin()], -1)
