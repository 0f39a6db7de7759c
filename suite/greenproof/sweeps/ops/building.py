"""The case that one choice on each axis makes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import without_autograd
from greenproof.diagnose.missing import is_refusal
from greenproof.limits import schema
from greenproof.limits.schema import is_inexact, tensors_in
from greenproof.sweeps.case import Case
from greenproof.sweeps.layouts import guards
from greenproof.sweeps.ops.entry import Entry
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.placement import Placement


def _learners(call: Call, draw: Operands, which: str) -> list[int]:
    floats = [
        position
        for position, tensor in enumerate(call.tensors)
        if is_inexact(tensor) and id(tensor) not in draw.host_ids | draw.constant_ids
    ]
    return {"none": [], "first": floats[:1], "others": floats[1:] or floats}.get(which, floats)


def _contiguous(call: Call) -> Call:
    return call.map_once(partial(copies.contiguous, must_copy=bool(call.written)), HOST)


def _call(entry: Entry, draw: Operands, form: str) -> Call:
    op, plain = entry.forms[form], entry.op
    named = schema.bind(plain, (), {})
    named |= {name: draw[name] for name in named if name in draw.chosen}
    args, keywords = schema.unbind(plain, named)
    keywords = {name: value for name, value in keywords.items() if name in draw.chosen}
    if form != "out":
        return Call(op, tuple(args), keywords)
    call = Call(plain, tuple(args), keywords)
    outputs = tensors_in(_contiguous(call).run())
    stale: Iterable[Tensor] = (guards(each.shape, each.dtype) for each in outputs)
    stale = map(draw.dense, stale) if "claimed" in entry.traits else stale
    keywords = {k: v for k, v in keywords.items() if k in schema.bind(op, (), {})}
    return Call(op, call.args, keywords | dict(zip(schema.written_names(op), stale, strict=False)))


def _case(entry: Entry, picked: dict[str, Any], generator: torch.Generator) -> Case | None:
    arguments = {name: picked[f"argument {name}"] for name in entry.choices}
    (dtype, other), layout = picked["types"], picked["layout"]
    draw = Operands(picked["shape"], picked["values"], generator, dtype)
    draw.other_dtype, draw.chosen = other, arguments
    call = _call(entry, draw, picked["form"])
    operands = call.read if call.outs else call.tensors  # a copy's target is not read
    is_on_host = [id(tensor) in draw.host_ids for tensor in operands]
    if (is_on_host and all(is_on_host)) or draw.host_ids.intersection(map(id, call.written)):
        return None  # it would run on the host
    layouts = {"first": (layout, "contiguous"), "others": ("contiguous", layout)}.get(
        picked["laid out"], (layout,)
    )
    traits = entry.traits
    placement = Placement(
        call,
        draw,
        layouts,
        is_structured="structured" in traits,
        is_aligned="aligned" in traits,
    )
    is_usual = draw.shape in entry.shapes.usual and call.tensors
    if is_usual and layout != "contiguous" and not placement.has_a_layout:
        return None
    if not is_usual and draw.shape and call.tensors and not any(t.ndim for t in call.tensors):
        return None  # the shape was not used
    can_learn = picked["form"] == "plain" and "NaN" not in draw.regime
    return Case(
        placement,
        draw,
        is_usual=draw.shape in entry.shapes.usual,
        may_be_invalid="claimed" not in traits,
        may_be_refused="claimed" in traits,
        learners=_learners(call, draw, picked["gradients"]) if can_learn else [],
        # A gradient has the case's values where those make sums exact.
        gradient=draw.shaped if draw.regime in ("small integers", "sparse") else draw.normal_of,
    )


def _tried_on_the_host(entry: Entry, case: Case, lacking: set[torch.dtype]) -> Case | None:
    call = case.call
    trial = _contiguous(call)
    try:
        outputs = tensors_in(trial.run())
    except Exception as error:
        if not (case.may_be_refused or (is_refusal(error) and "implemented" in str(error))):
            raise
        outputs = []  # the host lacks this kernel, and the device may have it
    if [t.shape for t in trial.tensors] != [t.shape for t in call.tensors]:
        return None  # an output was resized
    dtypes = {t.dtype for t in trial.tensors + outputs}
    if entry.name in ("batch_norm", "instance_norm") and not call.tensors[0].numel():
        dtypes.add(torch.float64)  # in which torch itself allocates an empty batch's statistics
    if dtypes & lacking:
        return None
    is_differentiable = any(map(is_inexact, outputs))
    return replace(case, learners=[]) if case.learners and not is_differentiable else case


def build(
    entry: Entry,
    picked: dict[str, Any],
    generator: torch.Generator,
    lacking: set[torch.dtype],
    is_wanted: Callable[[Case], object],
) -> Case | None:
    """None for a combination that the op does not take, which the host's own op tells.

    A case that is not wanted is never run, as it may crash the host too.
    """
    try:
        with without_autograd():  # in which each small op takes less time
            case = _case(entry, picked, generator)
            if not (case and is_wanted(case)):
                return None
            # The table vouches for these, on which the host's 16-bit kernels may take seconds.
            is_vouched_for = picked["shape"] in entry.shapes.real
            return case if is_vouched_for else _tried_on_the_host(entry, case, lacking)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None
