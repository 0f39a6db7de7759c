"""Evaluates ordinary PyTorch code on balls: a user's formula, or a recorded function.

Such code states its own types. So each op in it gets the arithmetic of its own type and traits,
and a cast rounds.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.limits import ball, noise, registry, schema
from greenproof.limits.arithmetic import IN_FORCE, Arithmetic, Shortcut, coarsest, finfo, in_force
from greenproof.limits.ball import Ball, as_ball
from greenproof.limits.budgets import unit_roundoff
from greenproof.limits.registry import NoLimit, Rule, Trait
from greenproof.limits.schema import Named, mapped, tensors_in

_PLACES = Trait.MOVES | Trait.MAY_ACCUMULATE


class _Typed(Tensor):
    """A ball that shows the type of the tensor for which it stands."""

    ball: Ball

    def __new__(cls, x: Ball, dtype: torch.dtype) -> "_Typed":
        typed: _Typed = cls._make_wrapper_subclass(
            cls, x.shape, x.stride(), x.storage_offset(), dtype=dtype, device=x.device
        )
        typed.ball, x.stored_as = x, dtype
        return typed

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NoLimit("its formula keeps a tensor from another call")


def _typed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _Typed(x, dtype if x.is_floating_point() else x.dtype) if isinstance(x, Ball) else x


def _untyped(x: Tensor) -> Tensor:
    return x.ball if isinstance(x, _Typed) else x


def cast(x: Ball, dtype: torch.dtype, arithmetic: Arithmetic) -> Ball:
    """Rounding keeps order, so the ends of the bound give those of the result.

    The bound still holds the unrounded value, since a compiler may leave a cast out.
    """
    if arithmetic.is_estimate and arithmetic.admits(Shortcut.OVERFLOW):
        arithmetic.has_overflowed |= bool(
            (x.mid.nan_to_num(0, 0, 0).abs() > finfo(dtype).max).any()
        )
    if dtype.itemsize == 2 and (arithmetic.is_systematic or arithmetic.noise):
        with in_force(replace(arithmetic, dtype=dtype)):
            return ball.rounded(x.mid.clone(), x.radius)
    if arithmetic.is_estimate:
        half_a_step = x.reach.clamp(min=finfo(dtype).tiny) * unit_roundoff(dtype)
        with in_force(arithmetic):
            return ball.bounded(x.mid.clone(), half_a_step * (x.mid != 0))
    ends = ((x.mid + sign * x.radius).to(dtype).double() for sign in (-1, 1))
    radius = torch.stack([x.radius, *((end - x.mid).abs() for end in ends)]).amax(0)
    kind, size = finfo(dtype), x.reach
    if arithmetic.admits(Shortcut.TRUNCATION):
        radius = radius.maximum(x.radius + kind.eps * size.clamp(min=kind.tiny))
    if arithmetic.admits(Shortcut.FLUSHED_OPERANDS):
        radius = radius.maximum(x.mid.abs() * (x.mid.abs() - x.radius < kind.tiny))
    if dtype.itemsize == 1:  # past its end, a float8 saturates or is NaN
        radius = radius.masked_fill(size > kind.max, math.inf)
    return Ball(x.mid.clone(), radius.nan_to_num(math.inf, math.inf).where(x.mid.isfinite(), 0))


def _result_type(op: Any, named: Named) -> torch.dtype:
    """Of its float outputs, by torch's promotion: a 0-d operand yields to the others."""
    if written := tensors_in([named[name] for name in schema.written_names(op)]):
        return written[0].dtype
    given = named.get("dtype") or named.get("out_dtype")
    if given := given or (named.get("half_to_float") and torch.float32):
        return given
    floats = [each for each in tensors_in(list(named.values())) if each.is_floating_point()]
    if floats and schema.count_of_returns(op) > 1:  # a norm, say, whose statistics may be wider
        return floats[0].dtype
    dtypes = {each.dtype for each in floats if each.ndim} or {each.dtype for each in floats}
    if dtypes == {torch.float16, torch.bfloat16}:
        return torch.float32
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())


def _changed_names(op: Any, named: Named) -> list[str]:
    """A batch norm that trains updates its statistics, though its schema may not say so."""
    return registry.writable_names(op) if named.get("training", True) else schema.written_names(op)


def _step(op: Any, named: Named) -> Any:
    outer, dtype = IN_FORCE.get(), _result_type(op, named)
    if op._overloadname == "dtype" and op.is_view:
        raise NoLimit("its formula reads the bits of a float")
    if ball.has_complex(named) or schema.base_name(op) in ("_fft_r2c", "polar"):
        raise NoLimit("complex numbers in a formula have no limit")
    states_its_types = registry.has(op, Trait.USERS_OWN)
    if dtype.is_floating_point and dtype.itemsize == 1 and not registry.moves(op, named):
        if not states_its_types:
            raise NoLimit("arithmetic in float8 has no limit")
        dtype = torch.float32
    written = tensors_in([named[name] for name in _changed_names(op, named)])

    chooses = registry.definition(op).ties and not registry.has(op, _PLACES)
    may_tie = chooses and outer.magnification

    def operand(x: Tensor) -> Tensor:
        """One of a wider type is first rounded to the result's."""
        is_other = x.is_floating_point() and dtype.is_floating_point and x.dtype != dtype
        if may_tie and isinstance(x, _Typed) and x.is_floating_point():
            return ball.exact(noise.on_a_grid(x.ball.mid, x.dtype, outer))
        is_kept = states_its_types or any(x is w for w in written)
        if is_kept or not is_other or x.element_size() < dtype.itemsize:
            return _untyped(x)
        return cast(as_ball(_untyped(x)), dtype, outer)

    operands = {name: mapped(operand, value) for name, value in named.items()}
    own = replace(outer, outputs=(), is_in_a_formula=True)
    own.dtype = coarsest(frozenset({dtype} if outer.is_a_function else {outer.dtype, dtype}))
    result, _ = ball.derive(op, operands, own)
    outer.longest_sum, outer.has_overflowed = own.longest_sum, own.has_overflowed
    gives_integers = any(not y.is_floating_point() for y in tensors_in(result))
    outer.has_ties = own.has_ties or (outer.is_estimate and gives_integers)
    if not op._schema.returns:  # whatever its formula does
        return None
    if len(written) == 1 and isinstance(result, Tensor) and op._schema.returns[0].alias_info:
        return written[0]

    def output(y: Tensor) -> Tensor:
        """A formula may leave out a last cast, so only a narrower type is taken from it."""
        if states_its_types and isinstance(y, Ball) and y.stored_as.itemsize < dtype.itemsize:
            return _typed(y, y.stored_as)
        return _typed(y, dtype)

    typed = mapped(output, result)
    return tuple(typed) if isinstance(result, tuple) else typed


class _Stepwise(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The single numbers that began as constants and were then written to, as a total is.
        self._variables: list[tuple[Tensor, _Typed]] = []

    def current(self, x: Tensor) -> Tensor:
        variables = self._variables if type(x) is Tensor else []
        return next((typed for plain, typed in variables if plain.is_set_to(x)), x)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._variables:
            args = mapped(self.current, args)
            kwargs = {name: mapped(self.current, value) for name, value in kwargs.items()}
        if schema.has_tag(op, "nondeterministic_seeded") and registry.definition(op).distribution:
            raise NoLimit("its formula draws random numbers")
        if not registry.has_formula(op):  # so that each op inside has its own traits and type
            with self:
                if schema.is_foreach(op):
                    results = [o(*a, **k) for o, a, k in schema.one_by_one(op, args, kwargs)]
                    return results if op._schema.returns else None
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        named = schema.bind(op, args, kwargs)
        if any(isinstance(each, _Typed) for each in tensors_in(list(named.values()))):
            for name in _changed_names(op, named):
                if type(x := named[name]) is Tensor and x.is_floating_point():
                    named[name] = _Typed(ball.writable(x), x.dtype)
                    self._variables.append((x, named[name]))
            return _step(op, named)
        # On constants alone. Integers and single numbers stay plain, for the formula to read.
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point() or not result.ndim:
            return result
        if registry.moves(op, named) or registry.has(op, Trait.ALLOCATES) or op.is_view:
            return _Typed(ball.writable(result), result.dtype)
        return _step(op, named)


def rule(function: Callable[..., Any]) -> Rule:
    """For an op whose formula is `function`."""

    def evaluate(op: Any, named: Named) -> Any:
        def own(x: Tensor) -> Tensor:
            """Whatever the function does to it, the op's caller sees no change."""
            return _typed(ball.writable(x), x.stored_as) if isinstance(x, Ball) else x.clone()

        def shared(x: Tensor) -> Tensor:
            return _typed(x, x.stored_as) if isinstance(x, Ball) else x

        written = schema.written_names(op)
        named = {k: mapped(shared if k in written else own, v) for k, v in named.items()}
        args, kwargs = schema.unbind(op, named)
        with _Stepwise() as steps:
            result = function(*args, **kwargs)
        return mapped(lambda y: _untyped(steps.current(y)), result)

    return evaluate
