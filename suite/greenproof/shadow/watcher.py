"""The dispatch mode that sees each op of a program, and hands the sampled ones to the judge."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.capture.copies import is_dense, is_freed
from greenproof.capture.dispatch import (
    Watcher,
    can_be_unwrapped,
    decompose,
    has_own_kernel,
    is_composite,
    is_tracing,
    numbers_as_tensors,
    proceed,
    tensor_positions,
    unwrap,
    with_autocast,
    with_conjugate_views,
)
from greenproof.device.under_test import DeviceUnderTest
from greenproof.limits import schema
from greenproof.limits.registry import Trait
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import COMPILED, HOST
from greenproof.shadow import nonfinite
from greenproof.shadow.backward_passes import BackwardPasses
from greenproof.shadow.collectives.watcher import Collectives
from greenproof.shadow.ledger import Ledger
from greenproof.shadow.origins import Origins
from greenproof.shadow.reach import CAPTURED, NO_DISPATCH, NOT_DENSE, Reach, devices_of
from greenproof.shadow.regions.unwatched import CompiledCode
from greenproof.shadow.regions.watcher import RegionWatcher
from greenproof.shadow.sampling import Histories, History, signature
from greenproof.shadow.treatments import WITHOUT_VALUES, Treatment, treatment_of
from greenproof.shadow.unseen import handlers, threads
from greenproof.shadow.unseen.children import Children
from greenproof.shadow.unseen.cpp_ops import CppOps
from greenproof.shadow.unseen.host import HostWork, arithmetic_size
from greenproof.shadow.unseen.pointers import Pointers
from greenproof.support import signals

_C: Any = torch._C
_NUMBERS = {bool, int, float}
_CALLS_BETWEEN_REPORTS = 32
_POSITIONS = ("start", "end", "index")


def _is_recoverable(call: Call, earlier: dict[int, Tensor]) -> bool:
    """Whether, after the call, all that it read is still there or has an `earlier` copy."""
    others = (tensor for tensor in call.read if id(tensor) not in earlier)
    return not any(_C._is_alias_of(t, target) for t in others for target in call.written)


class ProgramWatcher(Watcher):
    supports_higher_order_operators = True

    def __init__(self, dut: DeviceUnderTest, ledger: Ledger, report: Callable[[], None]) -> None:
        super().__init__()
        self.dut, self.ledger, self.report = dut, ledger, report
        self._recorder, self._reach = ledger.recorder, Reach(dut.device)
        self.is_active, self._device_type, self._calls = True, dut.device.type, 0
        self._every_call = ledger.record.every_call
        self._treatments: dict[int, tuple[Treatment, list[int]]] = {}
        self._histories, self._origins, self._lock = Histories(), Origins(), threading.RLock()
        self.children = Children(self._note_gap, self._lock)
        self._compiled = CompiledCode(self._note_gap)
        self._backward_passes = BackwardPasses(
            ledger, self._lock, self._can_read, self._origins.current
        )
        self._regions = RegionWatcher(
            ledger, self._lock, self._reach.obstacle, report, self._backward_passes
        )
        self._collectives = Collectives(
            ledger, self._lock, self._reach.unreadable, self._origins.current
        )
        self._host = HostWork(self._note_gap)
        self._pointers = Pointers(self._note_gap, self._reach.is_watched, self._is_in_the_program)
        self._cpp_ops = CppOps(self._note_gap, self._reach.is_watched, self._is_in_the_program)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.is_active = True
        with (
            # First, since a gap that the others note at once asks it what has run.
            self._compiled.watching(self._takes_compiled_code, self._regions.run),
            threads.watching(self, self._note_gap) as note_unfinished,
            handlers.watching(self, self._lock),
            self.children.watching(),
            self._backward_passes.watching(),
            self._collectives.watching(),
            self._pointers.watching(),
            self._cpp_ops.watching(),
            self,
        ):
            yield
            note_unfinished()
            self.is_active = False  # for the threads that outlive the block
        self._host.conclude()

    def collect(self) -> None:
        """Adds to the record what nothing announces."""
        self.children.collect()
        self._collectives.note_rank()
        record, regions = self.ledger.record, self._compiled.regions()
        record.compiled = sorted({*record.compiled, *regions})

    def _note_gap(self, name: str, reason: str) -> None:
        if self.children.is_in_a_fork:
            self.children.note_work_in_a_fork(is_on_host=self.dut.is_host)
        else:
            self.ledger.gap(name, reason, self._origins.current)
            self.report()  # no op may follow, as in a worker that is then terminated

    def _is_in_the_program(self) -> bool:
        return self.is_active and threads.is_watched_by(self)

    def _is_running_the_program(self) -> bool:
        return self._is_in_the_program() and not (self.children.is_in_a_fork or is_tracing())

    def _takes_compiled_code(self) -> bool:
        if self.children.is_in_a_fork and self._is_in_the_program():
            self.children.note_work_in_a_fork(is_on_host=self.dut.is_host)
        return self._is_running_the_program()

    def _can_read(self, tensors: list[Tensor]) -> bool:
        is_transformed = _C._are_functorch_transforms_active() or _C._is_tracing()
        is_open = not is_transformed and self._is_running_the_program()
        return is_open and not self._reach.obstacle(tensors)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would give up, and the program's results would change."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with with_conjugate_views():
            if _C._get_tracing_state():
                return self._dispatch_in_a_jit_trace(op, types, args, kwargs or {})
            return self._dispatch(op, types, args, kwargs or {})

    def _dispatch_in_a_jit_trace(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`torch.jit.trace` records the parts of this op in its place, and none of the shadow's."""
        with _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse("Tracer"), False):
            if is_composite(op, self._device_type):
                return decompose(Call(op, args, kwargs), self)
            is_a_convolution = op is torch.ops.aten.convolution.default
            if is_a_convolution and not has_own_kernel(op, self._device_type):
                return unwrap(Call(op, args, kwargs), self)
            state = _C._get_tracing_state()
            _C._set_tracing_state(None)
            try:
                return self._dispatch(op, types, args, kwargs)
            finally:
                _C._set_tracing_state(state)

    def _dispatch(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_active:
            return op(*args, **kwargs)
        if _C._len_torch_dispatch_stack() and is_tracing():
            if self._reach.is_traced_for_real(Call(op, args, kwargs)):
                self._note_gap(COMPILED, "make_fx ran ops on real tensors as it traced them")
            return op(*args, **kwargs)
        if types and any(each.__torch_dispatch__ is not NO_DISPATCH for each in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        known = self._treatments.get(id(op))  # an op's own hash is slow
        if known is None:
            known = treatment_of(op, self._device_type), tensor_positions(op)
            self._treatments[id(op)] = known
        treatment, positions = known
        for position in positions:  # torch.jit.trace passes on the numbers that it has wrapped
            if position < len(args) and type(args[position]) in _NUMBERS:
                args = numbers_as_tensors(op, args)
        self._origins.note_forward()
        if treatment == "pass" and not kwargs:
            return op(*args)
        call = Call(op, args, kwargs)
        if treatment == "pass":
            return proceed(call)
        if treatment == "view":
            with _C.DisableTorchFunction():
                return self._watch_view(call)
        if treatment == "allocate":
            result = proceed(call)
            with _C.DisableTorchFunction():
                self._pointers.note_allocation(result)
            return result
        if self.children.is_in_a_fork:  # which inherits the mode, and must not store results
            self.children.note_work_in_a_fork(
                is_on_host=all(d.type == HOST for d in devices_of(call))
            )
            return proceed(call)
        if treatment == "opaque":
            self.ledger.skip(op.name(), "it runs a graph of its own, whose ops are not seen")
            return op(*args, **kwargs)
        if self._collectives.pending and not call.reads_only_the_form:
            self._collectives.settle([*filter(is_dense, call.tensors)])
        if treatment == "collective":
            return self._watch_collective(call)
        if treatment == "unwrap":
            return unwrap(call, self)
        if treatment == "decompose" and all(map(is_dense, call.tensors)):
            return decompose(call, self)
        if op.namespace == "aten" and not call.has(Trait.HOLDS_PRODUCTS):
            return self._watch_op(call, treatment)
        with with_autocast(op) as is_on:
            if not is_on or op.namespace != "aten":
                return self._watch_op(call, treatment)
            self.ledger.skip(call.name, "autocast chooses the types inside it")
            return proceed(call)

    def _watch_op(self, call: Call, treatment: Treatment) -> Any:
        op, args, kwargs = call.op, call.args, call.kwargs
        roundoff = treatment == "product" and self._recorder.conventions(call).operand_roundoff
        key = id(op), roundoff, signature((*args, *kwargs.items()) if kwargs else args)
        history = self._histories.get(key) or self._histories.add(key, self._new_history(call))
        with _C.DisableTorchFunction():  # such as the program's default device
            result = self._watch(call, history)
            if history.is_foreach:  # whose kernels do this themselves, but not under a mode
                for tensor in call.written:
                    torch.autograd.graph.increment_version(tensor)
            if self._pointers.unwritten:
                self._pointers.note_call(call, result)
            if op.namespace != "aten" and not history.elsewhere:
                self._pointers.note_custom_call(call, result)
                self._cpp_ops.note_seen(call)
        self._calls += 1
        if self.ledger.has_news or not self._calls % _CALLS_BETWEEN_REPORTS:
            self.report()
        return result

    def _watch_collective(self, call: Call) -> Any:
        if call.op._opname in WITHOUT_VALUES:
            return proceed(call)
        with _C.DisableTorchFunction():
            if not self.dut.is_host and all(tensor.is_cpu for tensor in call.tensors):
                self.ledger.elsewhere(HOST)
                return proceed(call)
            result = self._collectives.run(call)
            if self._pointers.unwritten:
                self._pointers.note_call(call, result)
        self.report()
        return result

    def _watch_view(self, call: Call) -> Any:
        x = call.args[0]
        is_here = self._reach.is_watched(x.device) and not self.children.is_in_a_fork
        # A download makes each byte of a bool that is not 0 a 1.
        has_bool_bytes = call.op._overloadname == "dtype" and torch.bool in (x.dtype, call.args[1])
        if not (is_here and is_dense(x)) or has_bool_bytes or self._reach.is_capturing():
            return proceed(call)
        if is_freed(x):
            self.ledger.skip(call.name, "its operand's memory was freed")
            return proceed(call)
        was = Call(call.op, (x.detach(), *call.args[1:]), call.kwargs) if call.written else call
        views = tensors_in(result := proceed(call))
        # By no index, or a loop over a data set would download it at every step.
        settings = signature(v for name, v in was.named.items() if name not in _POSITIONS)
        key = id(call.op), settings, any(view.storage_offset() for view in views)
        history = self._histories.get(key) or self._histories.add(key, History(call.name))
        if views and (history.calls.take() or self._every_call):
            try:
                recording = self._recorder.after(call, self._recorder.before(was), result)
                with self._lock:
                    self.ledger.review_view(was, recording, self._origins.current)
            except Exception as error:
                self._give_up(history, error)
        return result

    def _new_history(self, call: Call) -> History:
        history = History(call.name)
        history.arithmetic_size = arithmetic_size(call)
        history.elsewhere = self._reach.elsewhere(call)
        if not (history.elsewhere or all(map(is_dense, call.tensors))):
            history.is_hopeless, history.reason = True, NOT_DENSE
        history.reads_what_it_writes = bool(set(map(id, call.read)) & set(map(id, call.written)))
        history.updates_its_first = (
            history.reads_what_it_writes
            and call.written[0] is call.args[0]
            and len(call.written) == 1
        )
        history.must_wait = self._recorder.must_wait(call)
        history.may_make_nonfinite = history.name != "_local_scalar_dense"
        history.is_foreach = schema.is_foreach(call.op)
        return history

    def _watch_elsewhere(self, call: Call, history: History) -> Any:
        """A custom op may use the device though its operands are on the host."""
        self.ledger.elsewhere(history.elsewhere)
        if history.elsewhere != HOST:
            return proceed(call)
        self._host.note_call(call, history.arithmetic_size)
        if can_be_unwrapped(call):
            return unwrap(call, self)
        result = proceed(call)
        if call.op.namespace != "aten" and any(
            self._reach.is_watched(y.device) for y in tensors_in(result)
        ):
            self.ledger.skip(call.name, "it has a result on the device, and no operand there")
        return result

    def _watch(self, call: Call, history: History) -> Any:
        """Most calls are repeats, and for them this is all that the shadow costs."""
        if history.elsewhere:
            return self._watch_elsewhere(call, history)
        self._host.on_device.add(history.arithmetic_size)
        if history.is_hopeless or self._reach.is_capturing():
            reason = history.reason if history.is_hopeless else CAPTURED
            self.ledger.skip(history.name, reason)
            return proceed(call)
        if history.calls.take() or self._every_call or history.is_worth_another_try():
            return self._sample(call, history)
        earlier: dict[int, Tensor] = {}
        try:
            # Which call makes a NaN is known only afterwards, when it has changed its operand.
            if history.updates_its_first:
                tensors = (each for each in call.args if isinstance(each, Tensor))
                earlier = {id(t): t.clone() for t in tensors if _C._is_alias_of(t, call.args[0])}
            elif history.reads_what_it_writes:
                earlier = {id(tensor): tensor.clone() for tensor in call.written}
        except RuntimeError as error:  # there is no memory for it
            signals.pass_on(error)
        result = proceed(call) if call.kwargs else call.op._op(*call.args)
        try:
            if history.must_wait:
                self._recorder.wait()
            if history.may_make_nonfinite and (
                made := nonfinite.kinds_in(result)
                if type(result) is Tensor
                else nonfinite.kinds_among(tensors_in(call.outputs(result)))
            ):
                values = call.map(lambda t: earlier.get(id(t), t), self.dut.device)
                is_due = history.nonfinite[nonfinite.kinds_given_to(values), made].take()
                if is_due and _is_recoverable(call, earlier):
                    before = self._recorder.before(call, earlier)
                    self._review(call, before, result, history)
                    return result
                if is_due and "nan" in made and not self.ledger.record.nonfinite:
                    self.ledger.skip(history.name, "it made NaN, and overwrote its operand")
                    return result
            self.ledger.leave_out(history)
        except Exception as error:
            self._give_up(history, error)
        return result

    def _sample(self, call: Call, history: History) -> Any:
        try:
            before = self._recorder.before(call)
        except Exception as error:
            self._give_up(history, error)
            return proceed(call)
        result = proceed(call)
        if not all(map(is_dense, tensors_in(result))):
            history.is_hopeless, history.reason = True, NOT_DENSE
            self.ledger.skip(history.name, NOT_DENSE)
            return result
        try:
            self._review(call, before, result, history)
        except Exception as error:
            self._give_up(history, error)
        return result

    def _give_up(self, history: History, error: Exception) -> None:
        signals.pass_on(error)
        self.ledger.give_up(history, f"its tensors could not be read ({type(error).__name__})")

    def _review(self, call: Call, before: Call, result: object, history: History) -> None:
        recording = self._recorder.after(call, before, result)
        if call.reads_only_the_form and self._collectives.may_be_writing_to(call.tensors):
            recording.side_effect = None
        is_blank = call.tensors and all(map(nonfinite.shows_nothing, tensors_in(recording.outputs)))
        with self._lock:
            origin, is_first = self._origins.current(), not history.was_judged
            reason = self.ledger.review(call, recording, origin, is_first=is_first)
            self.ledger.conclude(history, reason, is_blank=bool(is_blank))
