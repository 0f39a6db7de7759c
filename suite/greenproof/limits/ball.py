"""Values with an error bound, and the evaluation of ops on them."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from greenproof.limits import noise, registry, schema
from greenproof.limits.arithmetic import IN_FORCE, Arithmetic, Shortcut, finfo, in_force
from greenproof.limits.axes import BLOCK
from greenproof.limits.registry import NoLimit, Trait, UnknownOp
from greenproof.limits.schema import Named, mapped, tensors_in
from greenproof.support import resources

_BYTES_PER_ELEMENT = 128  # that a formula needs at its peak, in float64 values and bounds
_EXACT_IN_EVERY_TYPE = 2**8  # integers up to this


class Ball(Tensor):
    """Any correct device holds a value within `radius` of `mid`, element by element.

    Both are float64 and have the same strides, so views and in-place ops act on both alike. The
    outcome of a comparison that rounding could change is a ball too: bool, with a radius of 1.

    An operand that the op only reads has no `error`, and cannot be written to. A large one keeps
    its `numbers` in their own type, so that a sum can widen them a block at a time. The steps of an
    op's sample have no `error` either, which saves the arithmetic on zeros.
    """

    numbers: Tensor
    error: Tensor | None
    stored_as = torch.float64  # for an operand, its own type
    source: Tensor | None = None  # the operand, if this holds just its numbers

    def __new__(cls, values: Tensor, error: Tensor | None) -> "Ball":
        shape, strides = values.shape, values.stride()
        if error is not None and (error.shape != shape or error.stride() != strides):
            strides = (values := values.contiguous()).stride()
            error = torch.empty_like(values, dtype=torch.float64).copy_(error)
        dtype = torch.float64 if values.is_floating_point() else values.dtype
        ball: Ball = cls._make_wrapper_subclass(
            cls, shape, strides, values.storage_offset(), dtype=dtype, device=values.device
        )
        ball.numbers, ball.error = values, error
        return ball

    @property
    def mid(self) -> Tensor:
        if self.error is not None or self.numbers.dtype == torch.float64:
            return self.numbers
        require_memory(self.numbers.numel())
        return self.numbers.double()

    @property
    def radius(self) -> Tensor:
        return torch.zeros_like(self.mid) if self.error is None else self.error

    @property
    def reach(self) -> Tensor:
        """The largest magnitude in the ball."""
        return self.mid.abs() if self.error is None else self.mid.abs().add_(self.error)

    @property
    def is_exact(self) -> bool:
        return self.error is None or not self.error.any()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arithmetic = IN_FORCE.get()
        outputs, arithmetic.outputs = arithmetic.outputs, ()  # they are not this inner op's
        try:
            return padded(op, evaluate(op, schema.bind(op, args, kwargs or {})))
        finally:
            arithmetic.outputs = outputs


def require_memory(elements: int) -> None:
    if elements > BLOCK and elements * _BYTES_PER_ELEMENT > resources.memory():
        raise NoLimit("it has no independent axis, and is too large for this host's memory")


def padded(op: Any, result: Any) -> Any:
    """With None for the last outputs, which a formula leaves out if they are not to be judged."""
    if (count := schema.count_of_returns(op)) < 2:
        return result
    given = [result] if isinstance(result, Tensor) else result
    return (*given, *[None] * count)[:count]


def _may_be_flushed(values: Tensor, arithmetic: Arithmetic) -> bool:
    if not arithmetic.admits(Shortcut.FLUSHED_OPERANDS):
        return False
    sizes = (each.double().abs() for each in values.flatten().split(BLOCK))
    return any(((each > 0) & (each < finfo(arithmetic.dtype).tiny)).any() for each in sizes)


@lru_cache(2**10)
def _rounding_of(constant: float, dtype: torch.dtype) -> float:
    """One that is too large for the type is kept wider."""
    mid = torch.scalar_tensor(constant, dtype=torch.float64)
    return float((mid.to(dtype) - mid).abs().nan_to_num(0, 0))


def as_ball(value: Tensor | float) -> Ball:
    """An operand or a constant, which the device may first convert to the op's type."""
    if isinstance(value, Ball):
        return value if value.is_floating_point() else Ball(value.mid.double(), value.radius)
    if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
        raise NoLimit("it has no limit for complex operands")
    arithmetic = IN_FORCE.get()
    if isinstance(value, Tensor):
        dtype, is_float = value.dtype, value.is_floating_point()
        is_narrower = (
            is_float or dtype == torch.bool
        ) and dtype.itemsize < arithmetic.dtype.itemsize
        fits = dtype == arithmetic.dtype or is_narrower or (is_float and arithmetic.is_a_function)
        values = (value if is_float and value.numel() > BLOCK else value.double()).contiguous()
    else:
        dtype, values = torch.float64, torch.scalar_tensor(value, dtype=torch.float64)
        fits = abs(value) <= _EXACT_IN_EVERY_TYPE and value == int(value)
    ball = Ball(values, None)
    if not fits or _may_be_flushed(values, arithmetic):
        mid = ball.mid
        if isinstance(value, Tensor):  # which may become infinite, if it is too large for the type
            radius = (mid.to(arithmetic.dtype) - mid).abs_().nan_to_num_(0, math.inf)
        else:
            radius = mid.new_full((), _rounding_of(value, arithmetic.dtype))
        if arithmetic.is_systematic and arithmetic.is_short:
            radius = radius.where(radius.isinf(), radius.minimum(arithmetic.unit * mid.abs()))
        ball = Ball(mid.clone() if mid is value else mid, arithmetic.flushing(mid, radius))
        if arithmetic.noise:
            disturb = noise.of_a_constant if mid.numel() == 1 else noise.of_a_step
            ball = exact(disturb(mid, radius, arithmetic))
    elif isinstance(value, Tensor):
        ball.source = value
    ball.stored_as = dtype
    return ball


def writable(x: Tensor | float) -> Ball:
    """A copy, with a bound of its own."""
    x = as_ball(x)
    copy = Ball(x.mid.clone(), x.radius if x.error is None else x.error.clone())
    copy.stored_as = x.stored_as
    return copy


def exact(mid: Tensor) -> Ball:
    return Ball(mid, torch.zeros_like(mid, dtype=torch.float64))


def are_small_integers(*balls: Ball) -> bool:
    """And so exact in every type, bfloat16 included."""
    arrays = []
    for x in balls:
        arrays.append(each := x.mid.numpy())
        if each.size and not each.item(0) % 1 == 0 == each.item(-1) % 1:  # which settles most cases
            return False
    most = _EXACT_IN_EVERY_TYPE
    return all((each == each.clip(-most, most).round()).all() for each in arrays) and all(
        x.is_exact for x in balls
    )


def rounded(mid: Tensor, radius: Tensor) -> Ball:
    """The result of a step whose error is `radius`, before it is stored in the op's type."""
    arithmetic = IN_FORCE.get()
    if arithmetic.magnification == 0 and not mid.is_complex():
        return exact(mid)
    if (coarse := arithmetic.coarse) and arithmetic.noise:
        mid, radius = noise.if_truncated(mid, arithmetic), radius.hypot(coarse * mid)
    elif coarse:
        radius = radius.add(mid.abs().add_(radius), alpha=coarse)
    underflow = arithmetic.underflow
    radius = radius.add(mid != 0, alpha=underflow) if arithmetic.noise else radius + underflow
    return bounded(mid, arithmetic.flushing(mid, radius))


def bounded(mid: Tensor, radius: Tensor) -> Ball:
    """A bound that is undefined is no bound, and an infinity or NaN has no error.

    A complex result becomes its pairs of parts, so no further step may take it.
    """
    arithmetic = IN_FORCE.get()
    if mid.is_complex():
        mid = torch.view_as_real(mid.resolve_conj())
        radius = radius[..., None].expand_as(mid)
    if not math.isfinite(mid.sum().item() + radius.sum().item()):
        if arithmetic.traces_overflow:
            mid = mid.masked_fill(radius.isnan() & mid.isfinite(), math.nan)
        radius = torch.where(mid.isfinite(), radius.nan_to_num(math.inf, math.inf), 0)
    if not arithmetic.noise:
        return Ball(mid, radius)
    sample = noise.of_a_step(mid, radius, arithmetic)
    return Ball(sample, None) if arithmetic.samples_an_op else exact(sample)


def observed(index: int, own: Tensor) -> Tensor:
    """The device's output `index`, to carry on from in place of the formula's `own` value for it.

    That output is judged itself, so its error need not widen the limits of what follows from it.
    """
    arithmetic = IN_FORCE.get()
    output = arithmetic.usable_output(index)
    if output is None or output.numel() != own.numel():
        return own
    mid = output.double().reshape(own.shape)
    if not mid.isfinite().all():
        return own
    return rounded(mid, arithmetic.unit * mid.abs())


def mids(named: Named) -> Named:
    """The arguments without their bounds. An index or a mask must be certain."""

    def mid(value: Tensor) -> Tensor:
        if isinstance(value, Ball) and not value.is_floating_point():
            raise NoLimit("rounding decides a comparison")
        return value.mid if isinstance(value, Ball) else value

    return {name: mapped(mid, value) for name, value in named.items()}


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_complex():
            return value.to(torch.complex128).resolve_conj()
        return as_ball(value) if value.is_floating_point() else value
    if isinstance(value, (list, tuple)):
        return [_widened(item) for item in value]
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value


def has_complex(named: Named) -> bool:
    numbers = (isinstance(each, complex) for each in named.values())
    return any(numbers) or any(each.is_complex() for each in tensors_in(list(named.values())))


def _on_complex_operands(op: Any, named: Named) -> tuple[Any, Named]:
    pure = schema.functional(op)
    takes_them = registry.has(op, Trait.COMPLEX)
    rule = registry.rule_of(pure) if takes_them else registry.definition(op).complex_rule
    if not rule:
        raise NoLimit("it has no limit for complex operands")
    arguments = schema.bind(pure, (), {}).items()
    result = rule(pure, {name: _widened(named.get(name, value)) for name, value in arguments})
    return padded(op, result), named | dict.fromkeys(schema.written_names(op), result)


def _promoted(value: Any) -> Any:
    """Integers that the op's type cannot hold, which a decomposition would combine exactly."""
    is_plain = isinstance(value, Tensor) and not isinstance(value, Ball)
    return ball if is_plain and not (ball := as_ball(value)).is_exact else value


def _write(op: Any, named: Named) -> Any:
    names, pure = schema.written_names(op), schema.functional(op)
    defaults = schema.bind(pure, (), {})
    result = evaluate(pure, {name: named.get(name, value) for name, value in defaults.items()})
    is_a_sample = IN_FORCE.get().samples_an_op
    for name, value in zip(names, result if len(names) > 1 else [result], strict=True):
        target, value = named[name], writable(value)  # the value may be a view of the target
        if not isinstance(target, Ball) or (target.error is None and not is_a_sample):
            raise NoLimit("its formula writes to a tensor that carries no bound")
        if target.shape != value.shape and name not in defaults:
            named[name] = value  # an `out=` tensor is resized
        else:
            target.mid.copy_(value.mid)
            target.radius.copy_(value.radius)
    return tuple(named[name] for name in names) if len(names) > 1 else named[names[0]]


def evaluate(op: Any, named: Named) -> Any:
    if op.namespace == "prims":  # in which some of torch's decompositions end
        args, kwargs = schema.unbind(op, named)
        return op.impl_aten(*args, **kwargs)
    rule = registry.rule_of(op)
    if schema.functional(op) is not op and not (rule and schema.is_in_place(op)):
        return _write(op, named)
    named = {name: _widened(value) for name, value in named.items()}
    if (arithmetic := IN_FORCE.get()).is_estimate:  # a sample has no bounds
        arithmetic.has_ties |= registry.has(op, Trait.JUMPS)
        if registry.has(op, Trait.SELECTS):
            result = schema.invoke(op, mids(named))
            chosen = mapped(lambda y: exact(y) if y.is_floating_point() else y, result)
            return tuple(chosen) if isinstance(result, tuple) else chosen
    if rule and (result := rule(op, named)) is not NotImplemented:
        return result
    if schema.has_tag(op, "pointwise") and any(isinstance(each, Ball) for each in named.values()):
        named = {name: _promoted(value) for name, value in named.items()}
    args, kwargs = schema.unbind(op, named)
    for decompose in filter(None, (decomposition_table.get(op), op.decompose)):
        if (result := decompose(*args, **kwargs)) is not NotImplemented:
            return result
    raise UnknownOp(f"no formula for {op._schema.name}")


def derive(op: Any, named: Named, arithmetic: Arithmetic) -> tuple[Any, Named]:
    """The op's result, with balls for floats, and its arguments after the call."""
    arithmetic.is_linear = registry.has(op, Trait.LINEAR) or registry.has(op, Trait.LINEAR_IN_FIRST)
    arithmetic.multiplies_out = registry.has(op, Trait.MULTIPLIES_OUT)

    def target(x: Tensor) -> Tensor:
        is_ready = isinstance(x, Ball)  # a formula's own, whose views must see the write
        return x if is_ready else writable(x) if x.is_floating_point() else x.clone()

    with in_force(arithmetic):
        if op.namespace == "aten" and has_complex(named):
            return _on_complex_operands(op, named)
        written = registry.writable_names(op)
        named = {k: mapped(target, v) if k in written else _widened(v) for k, v in named.items()}
        result = evaluate(op, named)
        return padded(op, result) if op.namespace == "aten" else result, named
