"""Values with an error bound, and the evaluation of ops on them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from greenproof.bounds import schema
from greenproof.bounds.arithmetic import IN_FORCE, Arithmetic
from greenproof.bounds.schema import Named

Rule = Callable[[Any, Named], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_RULES: dict[str, Rule] = {}  # by qualified name, for all of an op's overloads


class NoLimit(Exception):
    """A rule cannot cope with a call. The message says why."""


class BrokenFormula(NoLimit):
    """A user's formula has a mistake."""


class Ball(Tensor):
    """Any correct device holds a value within `radius` of `mid`, element by element.

    Both are float64 and have the same strides, so views and in-place ops act on both alike. The
    outcome of a comparison that rounding could change is a ball too: bool, with a radius of 1.
    """

    mid: Tensor
    radius: Tensor

    def __new__(cls, mid: Tensor, radius: Tensor) -> "Ball":
        if radius.shape != mid.shape or radius.stride() != mid.stride():
            mid = mid.contiguous()
            radius = torch.empty_like(mid, dtype=torch.float64).copy_(radius)
        ball: Ball = cls._make_wrapper_subclass(
            cls, mid.shape, mid.stride(), mid.storage_offset(), dtype=mid.dtype, device=mid.device
        )
        ball.mid, ball.radius = mid, radius
        return ball

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return evaluate(op, schema.bind(op, args, kwargs or {}))


def as_ball(value: Tensor | float) -> Ball:
    """An operand or a constant, which the device may first convert to the op's type."""
    if isinstance(value, Ball):
        return value if value.is_floating_point() else Ball(value.mid.double(), value.radius)
    if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
        raise NoLimit("complex arithmetic has no limit")
    arithmetic = IN_FORCE.get()
    # A tensor that is too large for the type may become infinite. A scalar is kept wider.
    if_too_large = math.inf if isinstance(value, Tensor) else 0
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.float64)
    mid = value.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    if value.dtype == arithmetic.dtype:
        radius = torch.zeros_like(mid)
    else:
        radius = (mid.to(arithmetic.dtype).double() - mid).abs_().nan_to_num_(0, if_too_large)
    return Ball(mid, arithmetic.flushing(mid, radius))


def exact(mid: Tensor) -> Ball:
    return Ball(mid, torch.zeros_like(mid, dtype=torch.float64))


def are_small_integers(*balls: Ball) -> bool:
    """And so exact in every type, bfloat16 included."""

    def are_whole(x: Tensor) -> bool:
        return bool((x == x.clamp(-(2**8), 2**8).round_()).all())

    corners = (x.mid[(slice(1),) * x.ndim] for x in balls)  # which settle most cases at once
    return all(map(are_whole, corners)) and all(
        are_whole(x.mid) and not x.radius.any() for x in balls
    )


def rounded(mid: Tensor, radius: Tensor) -> Ball:
    """The result of a step whose error is `radius`, before it is stored in the op's type."""
    arithmetic = IN_FORCE.get()
    if arithmetic.coarse:
        radius = radius + arithmetic.coarse * (mid.abs() + radius)
    radius = arithmetic.flushing(mid, radius + arithmetic.underflow)
    return bounded(mid, radius)


def bounded(mid: Tensor, radius: Tensor) -> Ball:
    """A bound that is undefined is no bound, and an infinity or NaN has no error."""
    if not (math.isfinite(mid.sum()) and math.isfinite(radius.sum())):
        if IN_FORCE.get().traces_overflow:
            mid = mid.masked_fill(radius.isnan() & mid.isfinite(), math.nan)
        radius = torch.where(mid.isfinite(), radius.nan_to_num(math.inf, math.inf), 0)
    return Ball(mid, radius)


def observed(index: int, own: Tensor) -> Tensor:
    """The device's output `index`, to carry on from in place of the formula's `own` value for it.

    That output is judged itself, so its error need not widen the limits of what follows from it.
    """
    arithmetic = IN_FORCE.get()
    output = arithmetic.outputs[index] if arithmetic.may_use_outputs else None
    if output is None or output.numel() != own.numel():
        return own
    mid = output.double().reshape(own.shape)
    if not mid.isfinite().all():
        return own
    return rounded(mid, arithmetic.unit * mid.abs())


def mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [mapped(convert, item) for item in value]
    return convert(value)


def mids(named: Named) -> Named:
    """The arguments without their bounds. An index or a mask must be certain."""

    def mid(value: Any) -> Any:
        if isinstance(value, Ball) and not value.is_floating_point():
            raise NoLimit("rounding decides a comparison")
        return value.mid if isinstance(value, Ball) else value

    return {name: mapped(mid, value) for name, value in named.items()}


def qualified_names(op: Any) -> list[str]:
    if isinstance(op, str):
        return [name if "::" in name else f"aten::{name}" for name in op.split()]
    return [getattr(op, "_qualname", None) or getattr(op, "overloadpacket", op)._qualified_op_name]


def primitive(names: str) -> Callable[[Function], Function]:
    """Registers rule(op, named arguments) for the ATen ops with these names."""

    def register(rule: Function) -> Function:
        _RULES.update(dict.fromkeys(qualified_names(names), rule))
        return rule

    return register


def formula(op: Any) -> Callable[[Function], Function]:
    """Registers the mathematics of an op: a function of its arguments, written in other ops."""

    def register(function: Function) -> Function:
        def rule(overload: Any, named: Named) -> Any:
            args, kwargs = schema.unbind(overload, named)
            return function(*args, **kwargs)

        _RULES.update(dict.fromkeys(qualified_names(op), rule))
        return function

    return register


def has_rule(op: Any) -> bool:
    return op._schema.name in _RULES


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return as_ball(value)
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _promoted(value: Any) -> Any:
    """Integers that the op's type cannot hold, which a decomposition would combine exactly."""
    is_plain = isinstance(value, Tensor) and not isinstance(value, Ball)
    return ball if is_plain and (ball := as_ball(value)).radius.any() else value


def _write(op: Any, named: Named) -> Any:
    names, pure = schema.written_names(op), schema.functional(op)
    defaults = schema.bind(pure, (), {})
    result = evaluate(pure, {name: named.get(name, value) for name, value in defaults.items()})
    for name, value in zip(names, result if len(names) > 1 else [result], strict=True):
        target, value = named[name], as_ball(value)
        if not isinstance(target, Ball):
            raise NoLimit("its formula writes to a tensor that carries no bound")
        if target.shape != value.shape and name not in defaults:
            named[name] = value  # an `out=` tensor is resized
        else:
            target.mid.copy_(value.mid.clone())  # the value may be a view of the target
            target.radius.copy_(value.radius.clone())
    return tuple(named[name] for name in names) if len(names) > 1 else named[names[0]]


def evaluate(op: Any, named: Named) -> Any:
    if op.namespace == "prims":  # in which some of torch's decompositions end
        args, kwargs = schema.unbind(op, named)
        return op.impl_aten(*args, **kwargs)
    writes_by_its_own_rule = has_rule(op) and op._schema.name.endswith("_")
    if schema.functional(op) is not op and not writes_by_its_own_rule:
        return _write(op, named)
    named = {name: mapped(_widened, value) for name, value in named.items()}
    if rule := _RULES.get(op._schema.name):
        result = rule(op, named)
        if result is not NotImplemented:
            return result
    if torch.Tag.pointwise in op.tags and any(isinstance(each, Ball) for each in named.values()):
        named = {name: _promoted(value) for name, value in named.items()}
    args, kwargs = schema.unbind(op, named)
    for decompose in filter(None, (decomposition_table.get(op), op.decompose)):
        if (result := decompose(*args, **kwargs)) is not NotImplemented:
            return result
    raise NoLimit(f"no formula for {op._schema.name}")


def derive(op: Any, named: Named, arithmetic: Arithmetic) -> tuple[Any, Named]:
    """The op's result on host tensors, with balls for floats, and its arguments after the call."""
    token = IN_FORCE.set(arithmetic)
    try:
        # Without autograd in the way, a composite op reaches its own rule before it is decomposed.
        with torch.inference_mode():
            named = {name: mapped(_widened, value) for name, value in named.items()}
            return evaluate(op, named), named
    finally:
        IN_FORCE.reset(token)
