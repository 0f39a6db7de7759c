"""The right value of each output of a call, and the error that a limit allows it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.judge.judgement import WrongCount
from greenproof.limits import ball, registry, schema, stepwise
from greenproof.limits.arithmetic import Arithmetic, Shortcut, coarsest, finfo
from greenproof.limits.budgets import ELEMENTARY, unit_roundoff
from greenproof.limits.registry import BrokenFormula, NoLimit, Trait
from greenproof.limits.schema import Outputs, is_inexact, tensors_in
from greenproof.numerics.measure import same_bits

_NO_ERROR = torch.zeros((), dtype=torch.float64, device=HOST)


class Expected(NamedTuple):
    value: Tensor
    allowed: Tensor = _NO_ERROR  # infinite where any value will do


def is_exact(call: Call, outputs: Outputs) -> bool:
    """Whether the op rounds nothing, or only in the one way that IEEE 754 allows."""
    if call.op.namespace != "aten":
        return False
    if call.moves or not any(map(is_inexact, tensors_in(outputs))):
        return True
    return call.has(Trait.SELECTS) and not any(x.is_complex() for x in call.tensors)


def working_type(call: Call, outputs: Outputs) -> torch.dtype:
    """The coarsest float type that the op may compute in. Operands are widened to the result's."""
    if call.has(Trait.ROUNDS_ONCE):
        return torch.float32
    named = call.named
    is_pointwise = schema.has_tag(schema.functional(call.op), "pointwise")  # `ne_` has no tag
    is_widened = is_pointwise or named.get("dtype") or named.get("half_to_float")
    operands = call.tensors
    if is_widened:  # but not to the type of an `out`, which only receives
        operands = [x for x in call.read if x.ndim] or call.read if call.outs else []
    return coarsest(frozenset([each.dtype for each in tensors_in(outputs) + operands]))


def _slack(call: Call, value: Tensor, arithmetic: Arithmetic) -> Tensor:
    """What shortcuts allow an exact op: flushing, a cast that cuts, and a lost NaN."""
    shortcuts = Shortcut.FLUSHED_OPERANDS, Shortcut.TRUNCATION, Shortcut.LOST_NAN
    flushes, cuts, loses_nan = map(arithmetic.admits, shortcuts)
    if not (value.is_floating_point() and (flushes or cuts or loses_nan)):
        return _NO_ERROR
    ball.require_memory(value.numel())
    kind, size = finfo(value.dtype), value.double().abs()
    other_types = {t.dtype for t in call.tensors} - {value.dtype, torch.bool, torch.int64}
    converts = other_types or any(isinstance(each, float) for each in call.named.values())
    cut = (size * kind.eps * bool(cuts and converts)).nan_to_num(0, 0)
    slack = torch.where(size < kind.tiny * flushes, size, cut)
    return slack.masked_fill(size.isnan(), math.inf) if loses_nan and not call.moves else slack


def flushed(x: Tensor) -> Tensor:
    if not x.is_floating_point() or x.element_size() == 1:
        return x
    return x.masked_fill((x != 0) & (x.abs() < finfo(x.dtype).tiny), 0)


def has_subnormals(call: Call) -> bool:
    return not all(same_bits(flushed(x), x) for x in call.tensors)


def on_the_host(call: Call, prepare: Callable[[Tensor], Tensor] | None = None) -> Outputs:
    contiguous = partial(copies.contiguous, must_copy=bool(call.written))
    copy = (call.map(prepare, HOST) if prepare else call).map(contiguous, HOST)
    return (copy.with_arguments(pin_memory=False) if "pin_memory" in copy.kwargs else copy).run()


def _by_the_host(call: Call, outputs: Outputs, arithmetic: Arithmetic) -> list[Expected | None]:
    if len(values := on_the_host(call)) != len(outputs):
        raise WrongCount
    right, actual = tensors_in(values), tensors_in(outputs)
    if len(right) == len(actual) and all(map(same_bits, right, actual)):
        return [y if y is None else Expected(y) for y in outputs]
    expected = [v if v is None else Expected(v, _slack(call, v, arithmetic)) for v in values]
    may_flush = arithmetic.admits(Shortcut.FLUSHED_OPERANDS) and not call.moves
    if may_flush and has_subnormals(call):  # as in a comparison
        for index, other in enumerate(on_the_host(call, flushed)):
            value = values[index]
            if value is not None and other is not None and other.shape == value.shape:
                gap = (other.to(torch.cdouble) - value.to(torch.cdouble)).abs().nan_to_num(0, 0)
                expected[index] = Expected(value, gap.maximum(_slack(call, value, arithmetic)))
    forms = ([(t.shape, t.dtype) for t in each] for each in (right, actual))
    if (ties := registry.definition(call.op).ties) and next(forms) == next(forms):
        for index, value, is_open in ties(call.op, call.named, right, actual):
            slack = _slack(call, value, arithmetic).expand(value.shape)
            expected[index] = Expected(value, slack.masked_fill(is_open, math.inf))
    return expected


def _without_outs(call: Call) -> Call:
    """The overload that returns the same outputs, in the same order, if there is one."""
    pure = schema.functional(call.op)
    if pure is call.op or not call.outs or len(call.outs) < len(call.written):
        return call
    names = schema.bind(pure, (), {})
    return Call(pure, call.args, {k: v for k, v in call.kwargs.items() if k in names})


def derived(call: Call, outputs: Outputs, arithmetic: Arithmetic) -> list[Expected | None]:
    named = call.named
    # A decomposition would compute on integers with no bound.
    promotes = schema.has_tag(call.op, "pointwise") or not registry.has_formula(call.op)
    if promotes and not any(map(is_inexact, call.tensors)):
        named = {name: schema.mapped(Tensor.double, value) for name, value in named.items()}
    result, named = ball.derive(call.op, named, arithmetic)
    is_own = call.op.namespace != "aten"
    after = call.with_arguments(**named) if call.written else call
    is_short = isinstance(result, Tensor) and schema.count_of_returns(call.op) > 1
    values, written = after.outputs([result] if is_short else result), len(call.written)
    if is_own and len(values) != len(outputs):
        counts = f"{len(values) - written} of its {len(outputs) - written} outputs"
        raise BrokenFormula(f"its formula gives {counts}; give None for one not to be judged")
    values[len(values) - written : len(values) - written] = [None] * (len(outputs) - len(values))

    def expected(value: Tensor | None, output: Tensor | None) -> Expected | None:
        if value is None:
            return None
        if not isinstance(value, ball.Ball):  # an integer, or a number that took a few roundings
            if not (is_own and value.is_floating_point()):
                return Expected(value)
            return Expected(value, ELEMENTARY * unit_roundoff(value.dtype) * value.double().abs())
        is_cast = is_own or call.has(Trait.ROUNDS_ONCE)
        dtype = output.dtype if output is not None and is_cast else torch.float64
        if dtype.is_floating_point and dtype.itemsize < value.stored_as.itemsize:
            value = stepwise.cast(value, dtype, arithmetic)  # which its formula leaves out
        return Expected(value.mid, value.radius)

    return list(map(expected, values, outputs))


def of(
    call: Call, outputs: Outputs, arithmetic: Arithmetic, *, exact: bool
) -> list[Expected | None]:
    """In the order of the outputs. None, or no entry, is for one that is not judged."""
    if call.has(Trait.READS_STORAGE):
        raise NoLimit("it reads memory outside its operand")
    if exact:
        return _by_the_host(call, outputs, arithmetic)
    call, tensors = _without_outs(call), tensors_in(outputs)
    is_aten, largest = call.op.namespace == "aten", max(each.numel() for each in tensors)
    if is_aten and not largest:
        # Beside the first, a forward op has notes in which backends differ.
        return _by_the_host(call, outputs, arithmetic)[: None if call.output_mask else 1]
    ball.require_memory(largest)
    is_float8 = any(y.is_floating_point() and y.element_size() == 1 for y in tensors)
    if is_aten and is_float8 and not call.has(Trait.ROUNDS_ONCE):
        raise NoLimit("arithmetic in float8 has no limit")
    return derived(call, outputs, arithmetic)
