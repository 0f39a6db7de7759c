"""The right value of each output of any call, and the error that a limit allows it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenproof.bounds import NoLimit, ball, pointwise, schema
from greenproof.bounds.arithmetic import Arithmetic
from greenproof.bounds.moves import COPIES, FILLS, VIEWS
from greenproof.ops import judge, rules, ties
from greenproof.ops.call import Call, Slots, base_name, tensors_in
from greenproof.ops.judge import HOST

_MOVES = frozenset(
    f"""{VIEWS} {COPIES} {FILLS} _efficientzerotensor _local_scalar_dense _to_copy
    _pack_padded_sequence _unsafe_masked_index eye full masked_fill ones repeat_interleave
    scalar_tensor where zeros""".split()
)
# These choose among their operands. The host's kernel gives the answer, in the op's own type.
_CHOICES = frozenset(
    f"""{pointwise.ROUND_NOTHING} {ties.SELECTIONS} _unique _unique2 amax amin aminmax frexp
    hardtanh heaviside max_pool2d nan_to_num nextafter threshold unique_consecutive
    unique_dim""".split()
)
_MOVES_UNLESS_SUMMING = ("_index_put_impl", "index_put", "put", "scatter")
_READ_THE_STORAGE = ("as_strided_copy", "as_strided_scatter")
_PER_TENSOR = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


class Expected(NamedTuple):
    value: Tensor
    allowed: Tensor  # infinite where any value will do


def moves(call: Call) -> bool:
    """Whether the op only copies, converts, places or fills in values."""
    name = base_name(call.op)
    sums = call.named.get("accumulate") or "reduce" in call.named
    is_a_view = torch.Tag.view_copy in call.op.tags  # as a tracing runtime takes one
    return is_a_view or name in _MOVES or (name in _MOVES_UNLESS_SUMMING and not sums)


def values_read(call: Call) -> list[Tensor]:
    """The operands that the result depends on. Any other may be uninitialised."""
    name = base_name(call.op)
    if name.endswith("_like") or name.startswith("new_"):
        return []
    # A move or a draw replaces what it writes. With beta = 0, a product ignores its first operand.
    replaces = moves(call) or torch.Tag.nondeterministic_seeded in call.op.tags
    ignored = call.written if replaces else []
    ignored += call.tensors[:1] if call.named.get("beta") == 0 else []
    return [t for t in call.read if t.numel() and not any(t is each for each in ignored)]


def is_exact(call: Call, slots: Slots) -> bool:
    """Whether the op rounds nothing, or only in the one way that IEEE 754 allows."""
    if call.op.namespace != "aten":
        return False
    has_floats = any(t.is_floating_point() or t.is_complex() for t in tensors_in(slots))
    chooses = base_name(call.op) in _CHOICES and not any(t.is_complex() for t in call.tensors)
    return not has_floats or chooses or moves(call)


def working_type(call: Call, slots: Slots) -> torch.dtype:
    """The coarsest float type that the op may compute in. Operands are widened to the result's."""
    is_widened = torch.Tag.pointwise in call.op.tags or any(
        call.named.get(name) for name in ("dtype", "half_to_float")
    )
    is_widened &= "out" not in call.kwargs  # which only receives the result
    tensors = tensors_in(slots) + ([] if is_widened else call.tensors)
    floats = [t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex()]
    usable = [dtype for dtype in floats if dtype.itemsize > 1]
    return max(usable, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def _slack(call: Call, value: Tensor, arithmetic: Arithmetic) -> Tensor:
    """What the legal limit allows an exact op: flushing, a cast that cuts, and a lost NaN."""
    if not (arithmetic.lenient and value.is_floating_point()):
        return torch.zeros((), dtype=torch.float64)
    kind, size = torch.finfo(value.dtype), value.double().abs()
    other_types = {t.dtype for t in call.tensors} - {value.dtype, torch.bool, torch.int64}
    converts = other_types or any(isinstance(each, float) for each in call.named.values())
    slack = torch.where(size < kind.tiny, size, (size * kind.eps * bool(converts)).nan_to_num(0, 0))
    return slack if moves(call) else slack.masked_fill(size.isnan(), math.inf)


def _on_the_host(call: Call, prepare: Callable[[Tensor], Tensor] = lambda t: t) -> Slots:
    dense = call.map(lambda t: prepare(t).clone(memory_format=torch.contiguous_format), HOST)
    dense = dense.with_arguments(**dict.fromkeys(dense.kwargs.keys() & {"pin_memory"}, False))
    return dense.slots(dense.op(*dense.args, **dense.kwargs))


def _by_the_host(call: Call, slots: Slots, arithmetic: Arithmetic) -> list[Expected | None]:
    values = _on_the_host(call)
    expected = [v if v is None else Expected(v, _slack(call, v, arithmetic)) for v in values]
    may_flush = arithmetic.lenient and not moves(call)  # a comparison's operands, for one
    if may_flush and any(judge.flushed(each).ne(each).any() for each in call.tensors):
        for index, other in enumerate(_on_the_host(call, judge.flushed)):
            value = values[index]
            if value is not None and other is not None and other.shape == value.shape:
                gap = (other.to(torch.cdouble) - value.to(torch.cdouble)).abs().nan_to_num(0, 0)
                expected[index] = Expected(value, gap.maximum(_slack(call, value, arithmetic)))
    for index, value, is_open in ties.open_choices(call, values, slots):
        allowed = _slack(call, value, arithmetic).expand(value.shape).masked_fill(is_open, math.inf)
        expected[index] = Expected(value, allowed)
    return expected


def _shape_by_the_host(call: Call, slots: Slots, arithmetic: Arithmetic) -> list[Expected | None]:
    """Of empty outputs. Beside the first, a forward op has notes in which backends differ."""
    return _by_the_host(call, slots, arithmetic)[: None if call.output_mask else 1]


def _by_hand_rule(call: Call, slots: Slots, arithmetic: Arithmetic) -> list[Expected | None]:
    found = judge.expectations(call, tensors_in(slots), may_flush=True)
    # A factorisation is made of products, whose operands TF32 may cut.
    gain = 1 + 2 * arithmetic.operand_roundoff / arithmetic.unit * arithmetic.lenient
    return [None if error is None else Expected(value, gain * error) for value, error in found]


def _derived(call: Call, slots: Slots, arithmetic: Arithmetic) -> list[Expected | None]:
    result, named = ball.derive(call.op, call.named, arithmetic)
    is_short = isinstance(result, Tensor) and len(call.op._schema.returns) > 1
    after = call.with_arguments(**named)
    written = after.written
    own = after.slots([result] if is_short else result)
    if call.op.namespace != "aten" and len(own) != len(slots):
        counts = f"{len(own) - len(written)} of its {len(slots) - len(written)} outputs"
        raise ball.BrokenFormula(f"its formula gives {counts}; give None for one not to be judged")
    returned = own[: len(own) - len(written)]
    values = [*returned, *[None] * (len(slots) - len(own)), *written]

    def expected(value: Tensor | None) -> Expected | None:
        if isinstance(value, ball.Ball):
            return Expected(value.mid, value.radius)
        return None if value is None else Expected(value, torch.zeros((), dtype=torch.float64))

    return list(map(expected, values))


def _one_by_one(call: Call) -> Iterator[Call]:
    """The calls of the plain op for which a `_foreach_` op stands."""
    name = _PER_TENSOR.get(base_name(call.op), base_name(call.op))
    name += "_" if call.op._schema.name.endswith("_") else ""
    count = max(len(each) for each in call.args[:2] if isinstance(each, list | tuple))
    for position in range(count):
        args = [each[position] if isinstance(each, list | tuple) else each for each in call.args]
        kwargs = dict(call.kwargs)
        if name.startswith("addc") and len(args) == 4:
            scalar = args.pop()
            kwargs["value"] = scalar[position].item() if isinstance(scalar, Tensor) else scalar
        if name == "linalg_vector_norm" and len(args) == 3:
            kwargs["dtype"] = args.pop()
        overload = torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs)
        yield Call(getattr(getattr(torch.ops.aten, name), overload), tuple(args), kwargs)


def _without_outs(call: Call) -> Call:
    """The overload that returns the same outputs, in the same order, if there is one."""
    pure = schema.functional(call.op)
    if pure is call.op or len(call.outs) < len(call.written):
        return call
    names = schema.bind(pure, (), {})
    return replace(call, op=pure, kwargs={k: v for k, v in call.kwargs.items() if k in names})


def expectations(call: Call, slots: Slots, arithmetic: Arithmetic) -> Iterator[Expected | None]:
    """One for each slot; None for an output that is not judged. Raises `NoLimit` if none is."""
    if call.op._schema.name.startswith("aten::_foreach_"):
        for each, slot in zip(_one_by_one(call), slots, strict=True):
            arithmetic.dtype, arithmetic.outputs = working_type(each, [slot]), [slot]
            yield from expectations(each, [slot], arithmetic)
        return
    name = base_name(call.op)
    if name in _READ_THE_STORAGE:
        raise NoLimit("it reads memory outside its operand")
    rounds = not is_exact(call, slots)
    if rounds and call.outs:
        call = _without_outs(call)
    if not rounds:
        route: Any = _by_the_host
    elif not any(t.numel() for t in tensors_in(slots)):
        route = _shape_by_the_host
    elif name in rules.FACTORISATIONS and rules.covers(call):
        route = _by_hand_rule
    elif any(t.element_size() == 1 and t.is_floating_point() for t in tensors_in(slots)):
        raise NoLimit("arithmetic in float8 has no limit")
    else:
        route = _derived
    found = chain(route(call, slots, arithmetic), repeat(None))
    yield from (expected for expected, _ in zip(found, slots, strict=False))


def has_formula(op: Any) -> bool:
    return ball.has_rule(schema.functional(op))
