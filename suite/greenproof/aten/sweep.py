"""Runs the cases of one op in one type, forward and backward, and judges each call."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from greenfit.devices import Vendor
from greenproof.aten.axes import Cases
from greenproof.aten.case import Case
from greenproof.aten.covering import Row
from greenproof.aten.table import SWEPT
from greenproof.numerics.measure import Measurement
from greenproof.ops import copies, missing
from greenproof.ops.assessment import Assessment, assess
from greenproof.ops.call import Call, Slots, base_name, tensors_in
from greenproof.ops.dispatch import Watcher, computes, is_composite, operand_roundoff, proceed
from greenproof.ops.judge import HOST, Evidence
from greenproof.ops.missing import Missing, Raised
from greenproof.sweeps.transport import Transport

# Elements in a tensor, above which a call is judged on a part.
_QUICK_SIZE, _FULL_SIZE = 2**14, 2**20
# Composite ops that a backend may take apart in a way of its own.
_ALSO_AS_A_WHOLE = "gru linear lstm matmul rnn_relu rnn_tanh scaled_dot_product_attention"
# Programs count on these to take a 0-d operand from the host. Any other op may decline one.
_TAKE_HOST_SCALARS = "add copy div eq fill ge gt le lt masked_fill mul ne sub where"
_WRONG_DEVICE = re.compile(r"same device|expected .*(device|cpu)|found cpu", re.IGNORECASE)


@dataclass
class _Seen:
    call: Call  # on the host, as it was before it ran
    slots: Slots
    roundoff: float


class _Recorder(Watcher):
    """Copies the calls inside a composite op or a backward pass."""

    def __init__(self, sweep: "Sweep", *, every_call: bool) -> None:
        super().__init__()
        self.sweep, self.every_call = sweep, every_call
        self.seen: list[_Seen] = []

    def handle(self, call: Call) -> Any:
        sweep, name = self.sweep, base_name(call.op)
        # An op with an entry of its own is judged once here, and swept there.
        is_new = name not in SWEPT or call.op not in sweep.met
        if not computes(call.op):
            return proceed(call)
        sweep.running = call
        if not (self.every_call or is_new):
            return proceed(call)
        before, roundoff = copies.download(call, sweep.device), operand_roundoff(call, sweep.vendor)
        result = proceed(call)
        sweep.vendor.end_step(sweep.device)
        slots = [s if s is None else s.detach().to(HOST, copy=True) for s in call.slots(result)]
        self.seen.append(_Seen(before, slots, roundoff))
        sweep.met.add(call.op)
        return result


def _fault(call: Call, what: str) -> Assessment:
    return Assessment("wrong", Evidence(call, Measurement(math.inf, 1, f"{call} {what}")))


class _Unbounded(BaseException):
    """Ends a sweep, past the handler for the device's errors."""


@dataclass
class Sweep:
    """After `run`, the other fields hold what was found."""

    cases: Cases
    device: torch.device
    vendor: Vendor
    full: bool = False

    worst: Assessment | None = None
    error: Raised | None = None
    count: int = 0  # of cases
    is_judged: bool = False  # the whole forward pass was, in a case that is not degenerate
    judged: set[str] = field(default_factory=set)  # the names of ops
    not_judged: set[tuple[str, str]] = field(default_factory=set)  # with the reason
    met: set[Any] = field(default_factory=set)
    running: Call = field(init=False)
    _moved: Transport = field(init=False)
    _is_in_backward: bool = False
    _refused_by_both: Raised | None = None  # by the host too

    def run(self) -> "Sweep":
        with suppress(_Unbounded):
            self.cases.covering.run(self._attempt)
        self.error = self.error or (None if self.worst else self._refused_by_both)
        return self

    def _attempt(self, row: Row) -> bool:
        if not (case := self.cases.build(row)):
            return False
        self.count += 1
        self.running, self._is_in_backward = case.call, False
        self._moved = Transport(case.placement, self.device)
        try:
            for found in self._assessments(case):  # one by one, lest a later refusal hide a fault
                self._keep(found, case)
        except Exception as error:
            return self._note(error, case)
        finally:
            self.vendor.end_step(self.device)
        return True

    def _note(self, error: Exception, case: Case) -> bool:
        """Returns whether the case is valid: torch itself takes only some layouts for some ops."""
        call = case.call
        may_decline = call.on_host and base_name(call.op) not in _TAKE_HOST_SCALARS.split()
        if may_decline and _WRONG_DEVICE.search(str(error)):
            self.not_judged.add(
                (base_name(self.running.op), "it declines an operand from the host")
            )
            return False
        found = missing.raised(error, self.running, self._moved.culprit(error))
        try:
            on_host = case.call_on(case.placement.upload(HOST), HOST)
            outputs = on_host.run()
            case.backward(on_host, outputs if self._is_in_backward else [], HOST)
        except Exception:
            self._refused_by_both = found if isinstance(found, Missing) else self._refused_by_both
            return False
        self.error = missing.worst([self.error or found, found])
        return True

    def _keep(self, found: Assessment, case: Case) -> None:
        if not found.evidence or (self.worst and found.rank <= self.worst.rank):
            return
        measurement = found.evidence.measurement
        about = filter(None, [found.evidence.call.arguments, f"inputs: {case.draw.regime}"])
        detail = f"{measurement.detail} ({'; '.join(about)})"
        evidence = replace(found.evidence, measurement=replace(measurement, detail=detail))
        is_wrong = found.status == "wrong"
        self.worst = replace(found, evidence=self._moved.blamed(evidence) if is_wrong else evidence)
        if is_wrong and measurement.share == math.inf:  # nothing can be worse
            raise _Unbounded

    def _assess(self, seen: _Seen) -> Assessment:
        size = _FULL_SIZE if self.full else _QUICK_SIZE
        found = assess(seen.call, seen.slots, seen.roundoff, seed=self.count, size=size)
        if found.status == "unjudged":
            self.not_judged.add((base_name(seen.call.op), found.reason or ""))
            return replace(found, evidence=None)
        self.judged.add(base_name(seen.call.op))
        if found.status == "wrong" and not (self.worst and found.rank <= self.worst.rank):
            # A reproducer needs the whole call's expected values.
            whole = assess(seen.call, seen.slots, seen.roundoff, seed=None)
            assert found.evidence
            partial = replace(found, evidence=replace(found.evidence, expected=None))
            return whole if whole.status == "wrong" else partial
        return found

    def _assessments(self, case: Case) -> Iterator[Assessment]:
        placement, before = case.placement, case.call
        buffers = self._moved.buffers = placement.upload(self.device)
        call = case.call_on(buffers, self.device)
        self._moved.written = call.written
        roundoff, inside = operand_roundoff(call, self.vendor), _Recorder(self, every_call=True)
        if has_parts := is_composite(call.op, self.device.type):
            with inside:
                result = call.op(*call.args, **call.kwargs)
        else:
            result = call.op(*call.args, **call.kwargs)
        outputs = self._moved.results = tensors_in(result)
        slots, after = copies.on_host(call.slots(result)), [each.cpu() for each in buffers]
        if written := placement.call_on(after, HOST).written if call.written else []:
            slots[-len(written) :] = written  # in case the op wrote to a temporary copy

        parts = [self._assess(each) for each in inside.seen]
        yield from parts
        whole = None
        if "uninitialised" in self.cases.entry.traits:
            yield (whole := self._form_of(before, outputs[0]))
        elif not has_parts or (
            base_name(call.op) in _ALSO_AS_A_WHOLE.split()
            and all(each.status != "imprecise" for each in parts)
        ):
            yield (whole := self._assess(_Seen(before, slots, roundoff)))
        if case.draw.shape in self.cases.entry.shapes.usual:
            by_parts = parts and all(each.evidence for each in parts)
            self.is_judged |= bool((whole and whole.evidence) or by_parts)
        if outputs and not self._is_here(outputs[0]):
            yield _fault(before, f"left its result on {outputs[0].device}")
        if fault := placement.damage(after):
            yield _fault(before, fault)
        recorder, self._is_in_backward = _Recorder(self, every_call=self.full), True
        case.backward(call, outputs, self.device, recorder)
        yield from map(self._assess, recorder.seen)

    def _is_here(self, tensor: Tensor) -> bool:
        found, index = tensor.device, self.device.index
        return found.type == self.device.type and index in (None, found.index or 0)

    def _form_of(self, call: Call, output: Tensor) -> Assessment:
        right = call.map_once(torch.clone, HOST).run()[0]
        self.judged.add(base_name(call.op))
        if (output.shape, output.dtype) != (right.shape, right.dtype):
            return _fault(call, f"gives {output.dtype}{list(output.shape)}")
        return Assessment("right", Evidence(call, Measurement(0, 1, f"{call} has the right form")))
