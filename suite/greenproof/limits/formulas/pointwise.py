"""Pointwise primitives: arithmetic, functions of one or two numbers, and comparisons."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import noise, schema
from greenproof.limits.arithmetic import IN_FORCE, Shortcut, finfo
from greenproof.limits.ball import Ball, are_small_integers, as_ball, bounded, exact, mids, rounded
from greenproof.limits.budgets import (
    ARITHMETIC,
    ELEMENTARY,
    FAST_MATH,
    INTERMEDIATES,
    SIGMOID,
    SPECIAL,
    WIDEST_ANGLE,
)
from greenproof.limits.registry import Tie, Trait, define, formula, primitive
from greenproof.limits.schema import Named

TensorOrNumber = Tensor | float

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
# These may overflow before their result does. For a large argument, each is exp |x| times this.
_FROM_EXP: dict[str, Callable[[Tensor], Tensor]] = {
    "cosh": lambda x: torch.full_like(x, 0.5),
    "sinh": lambda x: x.sign() / 2,
    "i0": torch.special.i0e,
    "special_i1": torch.special.i1e,
}
# For a function with poles: a number that is constant from one pole to the next.
_BRANCHES: dict[str, Callable[[Tensor], Tensor]] = {
    "tan": lambda x: (x / math.pi).round(),
    "reciprocal": torch.sign,
    **dict.fromkeys(("digamma", "lgamma", "polygamma"), lambda x: x.ceil().clamp(max=1)),
}
_DOMAINS = {
    **dict.fromkeys(("log", "log10", "log2", "pow", "rsqrt", "sqrt"), (0, math.inf)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1, 1)),
    "acosh": (1, math.inf),
    "log1p": (-1, math.inf),
    "special_ndtri": (0, 1),
}
_NOT_OPERANDS = {"n", "decimals"}

define(
    """
    angle atan2 ceil copysign eq floor fmod frexp ge gt heaviside le lt ne remainder round sgn sign
    signbit threshold trunc
    """,
    Trait.JUMPS,
)


def _sum_of_two(a: Ball, b: Ball, sign: int) -> Ball:
    """Its error is relative to the terms, which admits a factor that is multiplied out."""
    y, arithmetic = torch.add(a.mid, b.mid, alpha=sign), IN_FORCE.get()
    may_be_exact = not arithmetic.multiplies_out and are_small_integers(a, b)
    if may_be_exact and are_small_integers(whole := exact(y)):
        return whole
    budget = ARITHMETIC * arithmetic.unit
    budget += arithmetic.coarse * arithmetic.admits(Shortcut.NARROW_SUMS)
    radius = (a.mid.abs() + b.mid.abs()).mul_(budget)
    for error in a.error, b.error:
        radius = radius if error is None else radius.add_(error)
    if arithmetic.noise:
        y = noise.of_a_common_addend(y, min(a, b, key=Tensor.numel).mid, arithmetic)
    return rounded(y, radius)


def _scaled(x: TensorOrNumber, factor: float) -> Ball:
    return as_ball(x) if factor == 1 else _mul(x, factor)


@formula("add", Trait.CARRIES_NAN)
def _add(a: TensorOrNumber, b: TensorOrNumber, alpha: float = 1) -> Ball:
    return _sum_of_two(as_ball(a), _scaled(b, alpha), 1)


@formula("sub", Trait.CARRIES_NAN)
def _sub(a: TensorOrNumber, b: TensorOrNumber, alpha: float = 1) -> Ball:
    return _sum_of_two(as_ball(a), _scaled(b, alpha), -1)


@formula("rsub")
def _rsub(a: TensorOrNumber, b: TensorOrNumber, alpha: float = 1) -> Ball:
    return _sub(b, a, alpha)


@formula("mul", Trait.CARRIES_NAN)
def _mul(a: TensorOrNumber, b: TensorOrNumber) -> Ball:
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    y = a.mid * b.mid
    size = y.abs()
    radius = arithmetic.overflowing(size * (ARITHMETIC * arithmetic.unit), size)
    if a.error is not None:
        radius.addcmul_(a.error, b.reach)
    if b.error is not None:
        radius.addcmul_(a.mid.abs(), b.error)
    return rounded(y, radius)


@formula("div", Trait.CARRIES_NAN)
def _div(a: TensorOrNumber, b: TensorOrNumber, rounding_mode: str | None = None) -> Tensor:
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    y = a.mid / b.mid
    size = y.abs()
    # A product with the reciprocal rounds twice, and the reciprocal may underflow.
    radius = size * (ELEMENTARY * arithmetic.unit + arithmetic.coarse)
    if arithmetic.admits(Shortcut.FAST_FUNCTIONS):
        budget = FAST_MATH * ELEMENTARY * arithmetic.unit + arithmetic.fast_coarse(FAST_MATH)
        radius = size * budget + arithmetic.underflow * a.mid.abs()
    if b.error is not None:
        radius += (a.radius + size * b.error) / (b.mid.abs() - b.error).clamp_(min=0)
    elif a.error is not None:
        radius += a.error / b.mid.abs()
    quotient = rounded(y, radius)
    if rounding_mode is None:
        return quotient
    whole = as_ball(getattr(torch, rounding_mode)(quotient))
    return rounded(whole.mid, whole.radius + arithmetic.unit * whole.mid.abs())


# Formulas spend much of their time on these, so they skip torch's dispatcher.
for _name, _rule in {"add": _add, "sub": _sub, "mul": _mul, "truediv": _div}.items():
    setattr(Ball, f"__{_name}__", _rule)
for _name, _rule in {"add": _add, "sub": _rsub, "mul": _mul}.items():
    setattr(Ball, f"__r{_name}__", _rule)


@formula("addcmul", Trait.REORDERS)
def _addcmul(x: Tensor, a: Tensor, b: Tensor, value: float) -> Ball:
    return _add(x, _mul(_scaled(a, value), b))


@formula("addcdiv", Trait.REORDERS)
def _addcdiv(x: Tensor, a: Tensor, b: Tensor, value: float) -> Ball:
    return _add(x, _div(_scaled(a, value), b))


@formula("lerp", Trait.REORDERS)
def _lerp(start: Tensor, end: Tensor, weight: TensorOrNumber) -> Tensor:
    """From the nearer end, as torch documents."""
    if isinstance(weight, Tensor):
        is_far = weight.abs() >= 0.5
        return (weight - 1).where(is_far, weight) * (end - start) + end.where(is_far, start)
    if abs(weight) >= 0.5:
        return _sub(weight, 1) * (end - start) + end
    return weight * (end - start) + start


@formula("sinc")
def _sinc(x: Tensor) -> Tensor:
    """torch's compares πx with 0, which rounding could decide, and so leaves sinc(0) no limit."""
    return ((angle := math.pi * x).sin() / angle).masked_fill(x == 0, 1)


def _carried(function: Callable[..., Tensor], y: Tensor, operands: dict[str, Ball]) -> Tensor:
    """How far the operands' errors move y, from the function's values at their ends."""
    middle, radius = {name: each.mid for name, each in operands.items()}, torch.zeros_like(y)
    for name, each in operands.items():
        if not each.is_exact:
            # In float64 a small radius would vanish in the sum.
            reach = each.radius.add(each.mid.abs(), alpha=2.0**-52).where(each.radius > 0, 0)
            ends = each.mid - reach, each.mid + reach
            low, high = (function(**middle | {name: end}) for end in ends)
            radius += (low - y).abs_().maximum((high - y).abs_())
    return radius


def _operands(op: Any, named: Named) -> tuple[Callable[..., Tensor], dict[str, Ball]]:
    """The op as a function of its operands, all of them tensors."""
    operands = {
        name: as_ball(value)
        for name, value in named.items()
        if isinstance(value, Tensor | int | float) and name not in _NOT_OPERANDS
    }

    # To find clamp's overload, torch would print each tensor into an error that it discards.
    overloads = op.overloadpacket.Tensor if op._opname.startswith("clamp") else op.overloadpacket

    def function(**values: Tensor) -> Tensor:
        given = (named | values).items()
        keywords = {name: value for name, value in given if name == "decimals"}
        y: Tensor = overloads(*(v for k, v in given if k not in keywords), **keywords)
        return y

    return function, operands


@primitive("round")
@primitive(
    """
    abs ceil clamp clamp_max clamp_min copysign floor fmax fmin maximum minimum neg relu sgn sign
    trunc
    """,
    Trait.SELECTS,
)
def _rounds_nothing(op: Any, named: Named) -> Any:
    if decimals := named.get("decimals"):
        return (named["self"] * 10.0**decimals).round() / 10.0**decimals
    function, operands = _operands(op, named)
    y = function(**{name: each.mid for name, each in operands.items()})
    carried, x = _carried(function, y, operands), next(iter(operands.values()))
    if op.overloadpacket.__name__ not in ("abs", "neg") and carried.any():
        is_at_an_edge = (y != x.mid) | (carried > 2 * x.radius)
        IN_FORCE.get().has_ties |= bool((is_at_an_edge & (carried > 0)).any())
    return bounded(y, carried)


def _inside_the_domain(name: str, x: Tensor, y: Tensor) -> Tensor | None:
    """A sample's errors may carry x past an edge, as of √0. It is mirrored back, or there would be
    no limit. None if there is no need, or if the formula itself passes that edge.
    """
    arithmetic = IN_FORCE.get()
    if math.isfinite(y.sum()) or not (is_outside := y.isnan() & ~x.isnan()).any():
        return None
    if not arithmetic.noise or arithmetic.magnification == 0:
        arithmetic.undefined.add(name)
    if name in arithmetic.undefined:
        return None
    edge = x.clamp(*_DOMAINS[name])
    return torch.where(is_outside, 2 * edge - x, x).clamp(*_DOMAINS[name])


@primitive(" ".join(_BUDGETS))
def _function(op: Any, named: Named) -> Ball:
    name, arithmetic = op.overloadpacket.__name__, IN_FORCE.get()
    if name == "polygamma" and not named["n"]:
        name = "digamma"
    if name == "polygamma" and (order := named["n"]) > 1:  # whose zeta may be rounded first
        zeta = torch.special.zeta(order + 1, named["self"])
        return _mul(zeta, float((-1) ** (order + 1) * math.factorial(order)))
    function, operands = _operands(op, named)
    is_fast = arithmetic.admits(Shortcut.FAST_FUNCTIONS)
    if is_fast or _BUDGETS[name] == SPECIAL:
        # Right for a nearby argument, as exp(x) is when it is taken as 2^(x log₂ e). A scalar
        # stays as it is, since a negative number has no power near its square.
        nudge = ARITHMETIC * arithmetic.unit
        most = WIDEST_ANGLE if name in ("cos", "sin", "tan") else math.inf
        operands = {
            key: bounded(each.mid, each.radius + nudge * each.mid.abs().clamp(max=most))
            if isinstance(named[key], Tensor) and key != "exponent"
            else each
            for key, each in operands.items()
        }
    middle = {key: each.mid for key, each in operands.items()}
    y, (first, x) = function(**middle), next(iter(operands.items()))
    if name in _DOMAINS and (inside := _inside_the_domain(name, x.mid, y)) is not None:
        y = function(**middle | {first: inside})
    if name in _FROM_EXP and (is_early := y.isinf() & x.mid.isfinite()).any():  # as on the host
        root = (x.mid.abs() / 2).exp()
        y = (_FROM_EXP[name](x.mid) * root * root).where(is_early, y)
    size = y.abs()
    if name in ("sin", "cos"):  # beside a zero, the argument's reduction may lose all but 8 bits
        size, radius = size + x.mid.abs().clamp(max=1) / 256, x.radius.clamp(max=2)
    elif name == "sqrt":  # an argument that may be below zero is a variance, and is clamped
        radius = _carried(lambda self: self.clamp(min=0).sqrt(), y, operands)
    else:
        radius = _carried(function, y, operands)
    if branch := _BRANCHES.get(name):  # across a pole, the ends say nothing of what lies between
        has_a_pole = branch(x.mid - x.radius) < branch(x.mid + x.radius)
        radius = radius.masked_fill(has_a_pole & y.isfinite(), math.inf)
    if name == "pow" and not operands["exponent"].is_exact:
        # Rounded to a whole number, it gives a zero or a negative base a power after all.
        other = function(**middle | {"exponent": middle["exponent"].to(arithmetic.dtype).double()})
        is_open = other.isfinite() & ~y.isfinite()
        y, radius = other.where(is_open, y), radius.masked_fill(is_open, math.inf)
        size = y.abs()
        arithmetic.has_ties |= bool(((x.mid == 0) & (other != y)).any())
    if name == "atan2":  # it jumps at the origin, and across the negative axis
        arithmetic.has_ties |= bool((radius > 1).any())
    if name == "pow" and is_fast:  # taken as exp(b log a)
        size = size * (1 + size.log().abs().nan_to_num(0, 0) / FAST_MATH)
    budget = _BUDGETS[name] * arithmetic.unit
    radius = radius.add(size + 1 if name in _WITH_ZEROS.split() else size, alpha=budget)
    if name in ("pow", "rsqrt"):  # x · x · x and 1 / √x have an intermediate
        radius += arithmetic.coarse * size
    if is_fast:
        radius += (FAST_MATH - 1) * budget * size + arithmetic.fast_coarse(ARITHMETIC) * size
        if _BUDGETS[name] == SPECIAL:  # each of its parts may be taken in 16 bits
            radius += ARITHMETIC * arithmetic.coarse * size
        radius += budget * (name in _CANCELLING.split())
    elif name == "exp2":  # as exp(x · ln 2), with a rounded constant and product
        radius += 2 * arithmetic.unit * x.mid.abs() * size
    elif name == "sigmoid" and arithmetic.admits(Shortcut.ROUNDED_INTERMEDIATES):
        radius += INTERMEDIATES * arithmetic.coarse * size
    if arithmetic.admits(Shortcut.OVERFLOW):
        radius = arithmetic.overflowing(radius, y.abs())
        radius = arithmetic.overflowing(radius, x.mid.abs().exp()) if name in _FROM_EXP else radius
    return rounded(y, radius)


def _certain_or_not(outcome: Tensor, is_open: Tensor) -> Tensor:
    if not is_open.any():
        return outcome
    IN_FORCE.get().has_ties = True
    return Ball(outcome, is_open.double())


def _too_close_to_call(op: Any, named: Named, right: list[Tensor], _: object) -> Iterator[Tie]:
    """A scalar may or may not be rounded to x's type first, and a subnormal may count as zero."""
    if (x := named["self"]).is_floating_point():
        other = torch.as_tensor(named["other"], dtype=torch.float64)
        is_rounded_to_x = (other.to(x.dtype) == x) & (not other.ndim)
        are_tiny = x.double().abs().maximum(other.abs()) < finfo(torch.float32).tiny
        yield 0, right[0], (is_rounded_to_x | are_tiny) & (other != x.double())


@primitive("eq ge gt le lt ne", ties=_too_close_to_call)
def _comparison(op: Any, named: Named) -> Tensor:
    a, b = as_ball(named["self"]), as_ball(named["other"])
    reach = a.radius + b.radius
    is_open = (reach > 0) & ((a.mid - b.mid).abs() <= reach)
    if IN_FORCE.get().admits(Shortcut.LOST_NAN):  # a kernel may test for the opposite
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
def _fmod(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return _remainder(a, b, torch.fmod, "trunc")


@formula("remainder")
def _remainder(
    a: TensorOrNumber,
    b: TensorOrNumber,
    function: Callable[..., Tensor] = torch.remainder,
    mode: str = "floor",
) -> Tensor:
    """Exact in C's library. A fast one takes a − b · floor(a / b), with its jumps."""
    a, b, arithmetic = as_ball(a), as_ball(b), IN_FORCE.get()
    y = function(a.mid, b.mid)
    radius = ARITHMETIC * arithmetic.unit * y.abs()
    if arithmetic.admits(Shortcut.FAST_FUNCTIONS) or not (a.is_exact and b.is_exact):
        by_quotient = _sub(a, _mul(b, _div(a, b, mode)))
        by_quotient_error = by_quotient.radius + (by_quotient.mid - y).abs()
        radius = radius + torch.where(b.mid.abs() < math.inf, by_quotient_error, 0)
    return rounded(y, radius)
