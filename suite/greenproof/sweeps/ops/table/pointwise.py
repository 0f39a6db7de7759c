"""Ops that treat each element alone."""

import math

import torch
from torch import Tensor

from greenproof.limits.formulas.polynomials import POLYNOMIALS
from greenproof.sweeps.ops.entry import ALL, BITS, COMPLEX, FLOATS, INTEGERS, NUMBERS, Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.shapes import CHANNELS, Shapes
from greenproof.sweeps.ops.table.arguments import (
    FIRST,
    MASKS,
    OTHER,
    Make,
    Transform,
    changed,
    nonzero,
    row,
    scalar,
)

_VALUES = (Operands.values,)
_DIVISORS = changed(OTHER, nonzero)
_POSITIVE = changed(_VALUES, torch.abs)
_WITHIN_ONE = changed(_VALUES, lambda x: x.where(x.abs() <= 1, 1 / x))
_MODERATE = changed(_VALUES, lambda x: x.abs().clamp(0.01 if x.is_floating_point() else 1, 20))
_MODES = (None, "floor", "trunc")

arithmetic = Family("arithmetic")
arithmetic(
    "add.Tensor", f"{ALL} {COMPLEX} mixed", self=FIRST, other=(*OTHER, 3, 0.3), alpha=(1, -2, 0.3)
)
arithmetic(
    "sub.Tensor rsub.Tensor",
    f"{NUMBERS} {COMPLEX} mixed",
    self=FIRST,
    other=OTHER,
    alpha=(1, -2, 0.3),
)
arithmetic("add.Scalar sub.Scalar rsub.Scalar", NUMBERS, alpha=(1, 3))
arithmetic("mul.Tensor", f"{ALL} {COMPLEX} mixed", self=FIRST, other=(*OTHER, 3, 0.3))
arithmetic("mul.Scalar", ALL)
arithmetic("div.Tensor", f"{ALL} {COMPLEX} mixed", self=FIRST, other=(*OTHER, 3, 0.3))
arithmetic("div.Tensor_mode", f"{NUMBERS} mixed", other=_DIVISORS, rounding_mode=_MODES)
arithmetic("div.Scalar div.Scalar_mode", NUMBERS, other=(3, -2, 0.3), rounding_mode=_MODES)
arithmetic("floor_divide", NUMBERS, "forward", other=_DIVISORS)
arithmetic("fmod.Tensor remainder.Tensor", f"{NUMBERS} mixed", other=_DIVISORS)
arithmetic("fmod.Scalar remainder.Scalar", NUMBERS, other=(3, -2, 0.3))
arithmetic("abs neg", f"{NUMBERS} {COMPLEX}")
arithmetic("angle conj_physical", f"{COMPLEX} float32 int64", "optional")
arithmetic("complex polar", "float32", "finite optional complex64", abs=_POSITIVE)
arithmetic("sign", NUMBERS, "finite")
arithmetic("sgn", f"{NUMBERS} {COMPLEX}", "finite")
arithmetic("ceil floor round trunc", f"{FLOATS} int64")
arithmetic("round.decimals", FLOATS, decimals=(1, 3, -1))
arithmetic("frac", FLOATS)
arithmetic("addcmul", f"{NUMBERS} mixed", tensor1=OTHER[:4], value=(1, -2, 1e-3))
arithmetic("addcdiv", FLOATS, tensor2=OTHER[:4], value=(1, -2, 1e-3))
arithmetic("lerp.Scalar", FLOATS, end=OTHER[:4], weight=(0.1, 0.9, 0, 1, -1.5))
arithmetic("lerp.Tensor", FLOATS, weight=OTHER[:5])
arithmetic("maximum minimum fmax fmin", f"{ALL} mixed", self=FIRST, other=OTHER)
arithmetic("clamp", NUMBERS, min=(-1, None, 0.5, 2), max=(1, None, 0, 1.5))
arithmetic("clamp_min clamp_max", NUMBERS)
arithmetic("clamp.Tensor", f"{NUMBERS} mixed", min=(*OTHER[:4], None), max=(None, *OTHER[:3]))
arithmetic("copysign.Tensor", f"{FLOATS} int64", other=OTHER)
arithmetic("nan_to_num", FLOATS, nan=(None, 2.0), posinf=(None, 9.0), neginf=(None, -7.0))
arithmetic("heaviside", NUMBERS, "finite forward", values=OTHER[:4])
arithmetic("nextafter", "float32", "forward", other=OTHER[:4])
arithmetic(
    "gcd lcm",
    INTEGERS,
    **dict.fromkeys(("self", "other"), changed(OTHER[:3], lambda x: x.fmod(11))),
)

functions = Family("functions")
_REALS = f"{FLOATS} int64 bool"  # each of which gives a float
functions("cos cosh exp expm1 reciprocal sigmoid sin sinh tan tanh", f"{_REALS} {COMPLEX}")
functions("asinh atan erf erfc exp2", _REALS)
functions("sinc", FLOATS)
functions("log log1p rsqrt sqrt", f"{_REALS} {COMPLEX}", self=(*_POSITIVE, *_VALUES))
functions("acosh log10 log2", _REALS, self=(*_POSITIVE, *_VALUES))
functions("acos asin atanh erfinv", _REALS, self=(*_WITHIN_ONE, *_VALUES))
functions("logit", f"{FLOATS} int64", self=changed(_WITHIN_ONE, torch.abs), eps=(None, 1e-2))
functions("atan2 xlogy.Tensor", f"{_REALS} mixed", self=FIRST, other=OTHER)
functions("hypot logaddexp logaddexp2", FLOATS, self=FIRST, other=OTHER)
functions(
    "pow.Tensor_Scalar", f"{NUMBERS} {COMPLEX}", exponent=(2, 3, 0.5, -0.5, -1, -2, 0, 1, 1.7, 5)
)
functions("pow.Scalar", NUMBERS, self=(2, 10, 0.5, 1, 1e4))
functions(
    "pow.Tensor_Tensor",
    f"{NUMBERS} mixed",
    self=(*_POSITIVE, *_VALUES),
    exponent=changed(OTHER[:5], lambda x: x.clamp(-4, 4) if x.is_floating_point() else x % 5),
)
functions("lgamma digamma", f"{FLOATS} int64", "finite", self=_POSITIVE)
functions("i0 special_i0e special_i1 special_i1e", _REALS, "finite")
_WIDE = "float32 int64"
functions("special_erfcx special_log_ndtr", _WIDE, "finite")
_RARE = "finite optional"
functions(
    """special_airy_ai special_bessel_j0 special_bessel_j1 special_modified_bessel_i0
    special_modified_bessel_i1 special_spherical_bessel_j0""",
    _WIDE,
    _RARE,
    **dict.fromkeys(("self", "x"), changed(_VALUES, lambda x: x.clamp(-20, 20))),
)
functions(
    """special_bessel_y0 special_bessel_y1 special_modified_bessel_k0 special_modified_bessel_k1
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1""",
    _WIDE,
    _RARE,
    **dict.fromkeys(("self", "x"), _MODERATE),
)
functions("polygamma", _WIDE, _RARE, n=(1, 0, 2), self=_MODERATE)
functions("igamma igammac", "float32", f"{_RARE} forward", self=_MODERATE, other=_MODERATE)
functions("special_ndtri", _WIDE, _RARE, self=changed(_WITHIN_ONE, torch.abs))
functions(
    " ".join(f"special_{name}" for name in POLYNOMIALS),
    _WIDE,
    f"{_RARE} forward",
    x=changed(_VALUES, lambda x: x.clamp(-3, 3)),
    n=(
        lambda d: d.integers(7, *d.shape).to(d.dtype),
        lambda d: d.integers(7, *d.shape[-1:]),
        lambda d: d.on_host(torch.tensor(3)),
    ),
)
functions("special_entr special_xlog1py", f"{FLOATS} int64", other=changed(OTHER[:3], torch.abs))

activations = Family("activations")
activations("relu", NUMBERS)
activations("silu mish hardswish hardsigmoid log_sigmoid", FLOATS)
activations("gelu", FLOATS, approximate=("none", "tanh"))
activations("elu", FLOATS, alpha=(1, 1.67), scale=(1, 1.05), input_scale=(1, 0.5))
activations("celu", FLOATS, alpha=(1.0, 0.5))
activations("leaky_relu", FLOATS, negative_slope=(0.01, 0.2, -0.5, 2))
activations("hardtanh", NUMBERS, min_val=(-1, 0), max_val=(1, 6))
activations("softplus", FLOATS, beta=(1, 2, 0.5), threshold=(20, 3))
activations("hardshrink softshrink", FLOATS, lambd=(0.5, 0, 2))
activations("threshold", NUMBERS, threshold=(0, 1, -2), value=(0, -3))
activations("prelu", FLOATS, "", CHANNELS, weight=(lambda d: d.values(d.shape[1]), scalar))
activations(
    "glu",
    FLOATS,
    self=lambda d: torch.cat([d.values(), d.values()], d["dim"]),
)

logic = Family("logic")
_COMPARISONS = "eq.{0} ne.{0} lt.{0} le.{0} gt.{0} ge.{0}"
logic(_COMPARISONS.format("Tensor"), f"{ALL} mixed", "forward", self=FIRST, other=OTHER)
logic(_COMPARISONS.format("Scalar"), ALL, "forward", other=(0, 1, -3, 0.5, math.inf))
logic("logical_and logical_or logical_xor", f"bool {NUMBERS} mixed", "forward", other=OTHER)
logic("logical_not", f"bool {NUMBERS}", "forward")
logic("isnan isinf isposinf isneginf signbit", f"{FLOATS} int64", "forward")
logic("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", BITS, other=OTHER)
logic("bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar", BITS, other=(5, 0, -2, True))
logic("bitwise_not", BITS)
logic(
    "bitwise_left_shift.Tensor bitwise_right_shift.Tensor",
    INTEGERS,
    other=changed(OTHER[:5], lambda x: x % torch.iinfo(x.dtype).bits),
)
logic("__lshift__.Scalar __rshift__.Scalar", INTEGERS, other=(1, 0, 7))
logic("where.self", f"{ALL} mixed", condition=MASKS, self=FIRST, other=OTHER)
logic("masked_fill.Scalar", ALL, mask=MASKS, value=(0, -math.inf, 2.5, -1e9))
logic("masked_fill.Tensor", ALL, mask=MASKS, value=OTHER[3:5])
logic("isin.Tensor_Tensor", NUMBERS, "forward", test_elements=(row, scalar), assume_unique=False)
logic("equal", ALL, "forward", other=(lambda d: d["self"].clone(), Operands.values))


_MANY = (2,)


def _tensors(d: Operands) -> list[Tensor]:
    """As an optimizer passes them: of unlike shapes, and perhaps more than one launch takes."""
    count = 120 if d.shape == _MANY else 1
    return [d.shaped(d.shape[-1:]), *(d.values() for _ in range(count))]


def _each(change: Transform) -> Make:
    return lambda d: list(map(change, _tensors(d)))


def _dense(change: Transform = torch.clone) -> Make:
    return lambda d: list(map(d.dense, _each(change)(d)))


def _numbers(d: Operands) -> list[float]:
    return [0.3 - index for index in range(len(d["self"]))]


_LISTS: dict[str, Make] = dict.fromkeys(
    ("self", "other", "tensors1", "tensor1", "tensor2"), _tensors
)
_LISTS |= {"scalars": _numbers}
lists = Family("optimizers", Shapes(((3, 5), (67,), (2, 3, 2, 4)), ((), (0,)), ((65539,), _MANY)))
lists(
    """_foreach_add.List _foreach_add.Scalar _foreach_sub.List _foreach_mul.List _foreach_mul.Scalar
    _foreach_div.List _foreach_div.ScalarList _foreach_neg _foreach_maximum.List _foreach_zero_
    _foreach_reciprocal""",
    f"{FLOATS} int64",
    "forward",
    **_LISTS,
    alpha=(1, -0.01),
    scalar=(0.999, -2),
)
lists(
    "_foreach_lerp.Scalar _foreach_addcmul.Scalar _foreach_addcdiv.ScalarList",
    FLOATS,
    "forward",
    **_LISTS,
    weight=0.1,
)
lists("_foreach_sqrt", f"{FLOATS} int64", "forward", self=_each(torch.abs))
lists("_foreach_norm.Scalar", FLOATS, "forward", self=_tensors, ord=(2, 1, math.inf))
lists("_foreach_copy_", FLOATS, "forward", self=_tensors, src=_tensors)
lists(
    "_fused_adam_ _fused_adamw_",
    FLOATS,
    "forward structured optional",
    **dict.fromkeys(("self", "grads", "exp_avgs"), _dense()),
    exp_avg_sqs=_dense(torch.square),
    max_exp_avg_sqs=lambda d: _dense(torch.square)(d) if d["amsgrad"] else [],
    state_steps=lambda d: [torch.tensor(d["_step"]) for _ in d["self"]],
    _step=(1.0, 7.0, 5000.0),
    lr=0.01,
    beta1=0.9,
    beta2=0.999,
    weight_decay=(0.0, 0.1),
    eps=1e-4,
)
lists(
    "_fused_sgd_",
    "float32 float16 bfloat16",
    "forward structured optional",
    **dict.fromkeys(("self", "grads", "momentum_buffer_list"), _dense()),
    lr=0.01,
    momentum=0.9,
    dampening=(0.0, 0.2),
    weight_decay=(0.0, 0.1),
)
