"""Pointwise primitives: arithmetic, functions of one or two numbers, and comparisons."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds import schema
from greenproof.bounds.arithmetic import FAST_MATH, IN_FORCE, SPECIAL
from greenproof.bounds.ball import (
    Ball,
    are_small_integers,
    as_ball,
    bounded,
    exact,
    formula,
    mids,
    primitive,
    rounded,
)
from greenproof.bounds.schema import Named
from greenproof.numerics.limits import ARITHMETIC, ELEMENTARY, SIGMOID

Operand = Tensor | float

ROUND_NOTHING = """
    abs ceil clamp clamp_max clamp_min copysign floor fmax fmin maximum minimum neg relu sgn sign
    trunc
"""
_ELEMENTARY = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf exp exp2 expm1 hypot log log10 log1p log2
    pow reciprocal rsqrt sin sinh sqrt tan tanh
"""
_SPECIAL = """
    digamma erfc erfinv i0 igamma igammac lgamma polygamma special_airy_ai special_bessel_j0
    special_bessel_j1 special_bessel_y0 special_bessel_y1 special_erfcx special_i0e special_i1
    special_i1e special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_spherical_bessel_j0
    special_zeta
"""
_BUDGETS = {
    **dict.fromkeys(_ELEMENTARY.split(), ELEMENTARY),
    **dict.fromkeys(_SPECIAL.split(), SPECIAL),
    "sigmoid": SIGMOID,
}
# Fast libraries take these from a difference of terms near 1, so that their error is absolute.
_CANCELLING = """
    acos acosh asin asinh atanh cos erf expm1 log log10 log1p log2 sigmoid sin sinh tan tanh
"""
# These have zeros inside their domain, beside which no library keeps a relative error.
_WITH_ZEROS = """
    digamma igamma igammac lgamma special_airy_ai special_bessel_j0 special_bessel_j1
    special_bessel_y0 special_bessel_y1 special_ndtri special_spherical_bessel_j0
"""
_FROM_EXP = {"cosh", "i0", "sinh", "special_i1"}  # which may overflow before they do
# For a function with poles: a number that is constant from one pole to the next.
_BRANCHES: dict[str, Callable[[Tensor], Tensor]] = {
    "tan": lambda x: (x / math.pi).round(),
    "reciprocal": torch.sign,
    **dict.fromkeys(("digamma", "lgamma", "polygamma"), lambda x: x.ceil().clamp(max=1)),
}
_NOT_OPERANDS = {"n", "decimals"}


def _sum_of_two(a: Ball, b: Ball, sign: int) -> Ball:
    """Its error is relative to the terms, which admits a factor that is multiplied out."""
    y, arithmetic = torch.add(a.mid, b.mid, alpha=sign), IN_FORCE.get()
    may_be_exact = not arithmetic.multiplies_out and are_small_integers(a, b)
    if may_be_exact and are_small_integers(whole := exact(y)):
        return whole
    budget = ARITHMETIC * arithmetic.unit + (arithmetic.coarse if arithmetic.lenient else 0)
    radius = a.radius + b.radius + budget * (a.mid.abs() + b.mid.abs())
    return rounded(y, radius)


def _scaled(x: Operand, factor: float) -> Ball:
    return as_ball(x) if factor == 1 else _mul(x, factor)


@formula("add")
def _add(a: Operand, b: Operand, alpha: float = 1) -> Ball:
    return _sum_of_two(as_ball(a), _scaled(b, alpha), 1)


@formula("sub")
def _sub(a: Operand, b: Operand, alpha: float = 1) -> Ball:
    return _sum_of_two(as_ball(a), _scaled(b, alpha), -1)


@formula("rsub")
def _rsub(a: Operand, b: Operand, alpha: float = 1) -> Ball:
    return _sub(b, a, alpha)


@formula("mul")
def _mul(a: Operand, b: Operand) -> Ball:
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    y = a.mid * b.mid
    radius = ARITHMETIC * arithmetic.unit * y.abs()
    if arithmetic.lenient:
        radius += arithmetic.overflow(y.abs())
    return rounded(
        y, radius.addcmul_(a.radius, b.mid.abs() + b.radius).addcmul_(a.mid.abs(), b.radius)
    )


@formula("div")
def _div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    y = a.mid / b.mid
    least = (b.mid.abs() - b.radius).clamp_(min=0)
    # A product with the reciprocal rounds twice, and the reciprocal may underflow.
    own = (ELEMENTARY * arithmetic.unit + arithmetic.coarse) * y.abs()
    if arithmetic.lenient:
        own = FAST_MATH * own + arithmetic.underflow * a.mid.abs()
    quotient = rounded(y, (a.radius + y.abs() * b.radius) / least + own)
    if rounding_mode is None:
        return quotient
    whole = as_ball(getattr(torch, rounding_mode)(quotient))
    return rounded(whole.mid, whole.radius + arithmetic.unit * whole.mid.abs())


def _carried(function: Callable[..., Tensor], y: Tensor, operands: dict[str, Ball]) -> Tensor:
    """How far the operands' errors move y, from the function's values at their ends."""
    middle, radius = {name: each.mid for name, each in operands.items()}, torch.zeros_like(y)
    for name, each in operands.items():
        if each.radius.any():
            # In float64 a small radius would vanish in the sum.
            reach = each.radius.add(each.mid.abs(), alpha=2.0**-52).where(each.radius > 0, 0)
            low, high = (function(**middle | {name: each.mid + s * reach}) for s in (-1, 1))
            radius += (low - y).abs_().maximum((high - y).abs_())
    return radius


def _operands(op: Any, named: Named) -> tuple[Callable[..., Tensor], dict[str, Ball]]:
    """The op as a function of its operands, all of them tensors."""
    operands = {
        name: as_ball(value)
        for name, value in named.items()
        if isinstance(value, Tensor | int | float) and name not in _NOT_OPERANDS
    }

    def function(**values: Tensor) -> Tensor:
        given = (named | values).items()
        keywords = {name: value for name, value in given if name == "decimals"}
        y: Tensor = op.overloadpacket(*(v for k, v in given if k not in keywords), **keywords)
        return y

    return function, operands


@primitive(ROUND_NOTHING + " round")
def _rounds_nothing(op: Any, named: Named) -> Any:
    if decimals := named.get("decimals"):
        return (named["self"] * 10.0**decimals).round() / 10.0**decimals
    function, operands = _operands(op, named)
    y = function(**{name: each.mid for name, each in operands.items()})
    return bounded(y, _carried(function, y, operands))


@primitive(" ".join(_BUDGETS))
def _function(op: Any, named: Named) -> Ball:
    name, arithmetic = op.overloadpacket.__name__, IN_FORCE.get()
    if name == "polygamma" and not named["n"]:
        name = "digamma"
    if name == "polygamma" and (order := named["n"]) > 1:  # whose zeta may be rounded first
        zeta = torch.special.zeta(order + 1, named["self"])
        return _mul(zeta, float((-1) ** (order + 1) * math.factorial(order)))
    function, operands = _operands(op, named)
    if arithmetic.lenient or _BUDGETS[name] == SPECIAL:
        # Right for a nearby argument, as exp(x) is when it is taken as 2^(x log₂ e). A scalar
        # stays as it is, since a negative number has no power near its square.
        nudge = ARITHMETIC * arithmetic.unit
        operands = {
            key: bounded(each.mid, each.radius + nudge * each.mid.abs())
            if isinstance(named[key], Tensor) and key != "exponent"
            else each
            for key, each in operands.items()
        }
    y = function(**{key: each.mid for key, each in operands.items()})
    size, x = y.abs(), next(iter(operands.values()))
    if name in ("sin", "cos"):  # beside a zero, the argument's reduction may lose all but 8 bits
        size, radius = size + x.mid.abs().clamp(max=1) / 256, x.radius.clamp(max=2)
    elif name == "sqrt":  # an argument that may be below zero is a variance, and is clamped
        radius = _carried(lambda self: self.clamp(min=0).sqrt(), y, operands)
    else:
        radius = _carried(function, y, operands)
    if branch := _BRANCHES.get(name):  # across a pole, the ends say nothing of what lies between
        has_a_pole = branch(x.mid - x.radius) < branch(x.mid + x.radius)
        radius = radius.masked_fill(has_a_pole & y.isfinite(), math.inf)
    if name == "pow" and arithmetic.lenient:  # taken as exp(b log a)
        size = size * (1 + size.log().abs().nan_to_num(0, 0) / FAST_MATH)
    budget = _BUDGETS[name] * arithmetic.unit
    radius = radius + budget * (size + (name in _WITH_ZEROS.split()))
    if name in ("pow", "rsqrt"):  # x · x · x and 1 / √x have an intermediate
        radius += arithmetic.coarse * size
    if arithmetic.lenient:
        radius += (FAST_MATH - 1) * budget * size + ARITHMETIC * arithmetic.coarse * size
        radius += budget * (name in _CANCELLING.split()) + arithmetic.overflow(y.abs())
        radius += arithmetic.overflow(x.mid.abs().exp()) if name in _FROM_EXP else 0
    return rounded(y, radius)


def _certain_or_not(outcome: Tensor, is_open: Tensor) -> Tensor:
    return Ball(outcome, is_open.double()) if is_open.any() else outcome


@primitive("eq ge gt le lt ne")
def _comparison(op: Any, named: Named) -> Tensor:
    a, b = as_ball(named["self"]), as_ball(named["other"])
    reach = a.radius + b.radius
    is_open = (reach > 0) & ((a.mid - b.mid).abs() <= reach)
    if IN_FORCE.get().lenient:  # a kernel may test for the opposite, which differs only for NaN
        is_open |= a.mid.isnan() | b.mid.isnan()
    return _certain_or_not(op.overloadpacket(a.mid, b.mid), is_open)


@primitive(
    "bitwise_and bitwise_not bitwise_or bitwise_xor logical_and logical_not logical_or logical_xor"
)
def _logic(op: Any, named: Named) -> Tensor:
    operands = [as_ball(value) for value in named.values()]
    outcome = op.overloadpacket(*(each.mid != 0 for each in operands))
    doubts = torch.broadcast_tensors(*(each.radius > 0 for each in operands))
    return _certain_or_not(outcome, torch.stack(doubts).any(0))


@primitive("isfinite isinf isnan isneginf isposinf signbit")
def _classification(op: Any, named: Named) -> Any:
    return schema.invoke(op, mids(named))


@formula("fmod")
def _fmod(a: Operand, b: Operand) -> Tensor:
    return _remainder(a, b, torch.fmod, "trunc")


@formula("remainder")
def _remainder(
    a: Operand, b: Operand, function: Callable[..., Tensor] = torch.remainder, mode: str = "floor"
) -> Tensor:
    """Exact in C's library. The legal limit admits a − b · floor(a / b), with its jumps."""
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    y = function(a.mid, b.mid)
    radius = ARITHMETIC * arithmetic.unit * y.abs()
    if arithmetic.lenient or a.radius.any() or b.radius.any():
        by_quotient = _sub(a, _mul(b, _div(a, b, mode)))
        by_quotient_error = by_quotient.radius + (by_quotient.mid - y).abs()
        radius = radius + torch.where(b.mid.abs() < math.inf, by_quotient_error, 0)
    return rounded(y, radius)
