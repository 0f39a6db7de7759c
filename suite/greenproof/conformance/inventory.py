"""`greenproof ops`: the overloads that each suite sends to a device, and in which types."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import Watcher, is_composite, proceed
from greenproof.conformance.models import test_models
from greenproof.limits.schema import base_name, tensors_in
from greenproof.models import attention
from greenproof.models.programs import Precision, Setting
from greenproof.sweeps.core.table import ROWS
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.entry import Entry
from greenproof.sweeps.ops.table import ENTRIES

Use = tuple[Any, Iterable[str], bool]  # an overload, its types, and whether a device must have it

_HOST_KERNELS = re.compile("mkldnn|for_cpu|slow_conv")  # torch takes another route on a device


@dataclass
class NeededOp:
    name: str
    schema: str
    required: bool = False  # otherwise a device may lack it, and the checks on it are left out
    types: list[str] = field(default_factory=list)


class _Dispatched(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.calls: set[tuple[Any, str | None]] = set()

    def handle(self, call: Call) -> Any:
        if call.op.namespace == "aten" and not _HOST_KERNELS.search(str(call.op)):
            self.calls.add((call.op, call.main_type))
        return proceed(call)


def _of_core() -> Iterator[Use]:
    for row in (row for row in ROWS if "host" not in row.traits):
        yield from ((op, ["float32", *row.other_types], row.is_needed) for op in row.ops)


def _dispatched(entry: Entry) -> set[Any]:
    """By its plainest case, forward and backward. Other arguments may reach further ops."""
    cases, seen = Cases(entry, entry.types[0], 0, full=False, lacking=set()), _Dispatched()
    choice = dict.fromkeys(cases.axes, 0) | {"gradients": min(len(cases.axes["gradients"]) - 1, 1)}
    # The host may refuse a quantised op, which has no backward pass and reaches no other.
    if (case := cases.build(choice)) and not case.may_be_refused:
        call = case.call_on(case.placement.upload(HOST), HOST)
        with seen:
            outputs = tensors_in(call.run())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the values, which do not matter here
            case.backward(call, outputs, HOST, seen)
    return {op for op, _ in seen.calls}


def _of_ops() -> Iterator[Use]:
    for entry in ENTRIES.values():
        own = {op for op in entry.forms.values() if not is_composite(op, "meta")}
        floats = [name for name in entry.types if "float" in name]
        is_needed = "optional" not in entry.traits
        yield from ((op, entry.types, is_needed) for op in own)
        yield from ((op, floats, is_needed) for op in _dispatched(entry) - own)


def _of_models() -> Iterator[Use]:
    """With attention by its formula. A fused backend is judged only where it is offered."""
    for program, precision, backend in (case.values for case in test_models.cases()):
        if backend in (None, "math"):
            work = program(Setting(HOST, precision or Precision(torch.bfloat16), 0))
            with attention.only("math"), _Dispatched() as seen:
                work()
            yield from ((op, filter(None, [dtype]), True) for op, dtype in seen.calls)


def of(suite: str) -> list[NeededOp]:
    found: dict[Any, NeededOp] = {}
    for op, types, is_needed in {"core": _of_core, "ops": _of_ops, "models": _of_models}[suite]():
        needed = found.setdefault(op, NeededOp(base_name(op), str(op._schema)))
        needed.required |= is_needed
        needed.types = sorted({*needed.types, *types})
    return sorted(found.values(), key=lambda needed: (needed.name, needed.schema))
