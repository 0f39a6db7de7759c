"""One kernel against its reference on one set of inputs, and what the judge makes of it."""

import gc
import math
import operator
import unittest
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from greenfit.devices import vendor_of
from greenproof.capture import copies, function
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder
from greenproof.capture.recording import Recording
from greenproof.capture.side_effects import Padded, twins_among, views_among
from greenproof.judge import DEFAULT, OVERFLOWS, VACUOUS, Judgement, judge
from greenproof.limits.arithmetic import Shortcut
from greenproof.limits.budgets import TF32_U
from greenproof.limits.schema import tensors_in
from greenproof.testing import messages, values
from greenproof.testing.inputs import is_extreme
from greenproof.testing.messages import SHORTCUTS

Kernel = Callable[..., Any]
_READS_WITH_NO_OP = "tolist", "__float__", "__int__", "__index__"  # the last inside torch.tensor
_POISON = 112  # which every type holds
_POISONED_BLOCKS = 8  # for each output
_POISONINGS = 2  # since freed blocks merge with neighbours that were too small to be taken
_SMALL = 2**16  # elements, of which an allocator keeps many more free blocks


class Uninformative(AssertionError, unittest.SkipTest):
    """Our own extreme values left nothing to judge, so pytest skips the case."""


def _ops_only(name: str, tracer: function.Tracer) -> AbstractContextManager[object]:
    """Refuses the ways in which a reference could change values without an op that is traced."""

    def guarded(method: Callable[..., Any], way: str) -> Callable[..., Any]:
        def guard(*args: Any, **kwargs: Any) -> Any:
            if tracer in _get_current_dispatch_mode_stack():  # and not in a backend's own kernel
                raise AssertionError(f"{name} cannot be judged: its reference {way}.")
            return method(*args, **kwargs)

        return guard

    def noted(method: Callable[..., Any]) -> Callable[..., Any]:
        def note(x: Tensor) -> Any:
            tracer.read += [x] if tracer in _get_current_dispatch_mode_stack() else []
            return method(x)

        return note

    data: Any = Tensor.data
    stand_ins: dict[str, Any] = {
        **{each: noted(getattr(Tensor, each)) for each in _READS_WITH_NO_OP},
        "numpy": guarded(Tensor.numpy, "uses NumPy. State it in torch's ops"),
        "__dlpack__": guarded(Tensor.__dlpack__, "uses DLPack. State it in torch's ops"),
        "data": property(data.__get__, guarded(data.__set__, "assigns to `.data`. Use `copy_`")),
    }
    patched: AbstractContextManager[object] = mock.patch.multiple(Tensor, **stand_ins)
    return patched


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Under a tracer, torch.compile would give up on a function for good, and so on the kernel."""
    with ExitStack() as undo:
        if set_stance := getattr(torch.compiler, "set_stance", None):
            undo.enter_context(set_stance("force_eager"))
        else:  # torch 2.5
            undo.callback(torch.compiler.reset)
        yield


class Comparison:
    def __init__(
        self, name: str, reference: Kernel, inputs: Sequence[object], allow: str | Sequence[str]
    ) -> None:
        if not callable(reference):
            raise TypeError(
                "the reference must be a function or a module, and its inputs follow it. The "
                "limits come from its ops, so its result alone will not do."
            )
        self.name, self.reference, intended = name, reference, Shortcut.NONE
        for each in [allow] if isinstance(allow, str) else allow:
            if each not in SHORTCUTS:
                raise ValueError(f"{each!r} is no shortcut. Allow any of {[*SHORTCUTS]}.")
            intended |= SHORTCUTS[each]
        self.policy = replace(DEFAULT, intended=intended)
        self._leaves, self._structure = pytree.tree_flatten(
            pytree.tree_map(values.as_tensor, inputs)
        )
        if kinds := [type(each).__name__ for each in self._leaves if values.hides_a_tensor(each)]:
            raise TypeError(
                f"an input is a {kinds[0]} that holds a tensor, which could not be "
                "copied or judged there. Pass its tensors one by one, or make it part of the "
                "function."
            )
        self.tensors = [*{id(x): x for x in self._leaves if isinstance(x, Tensor)}.values()]
        device = next((x.device for x in self.tensors if not x.is_cpu), HOST)
        self.recorder = Recorder(device, vendor_of(device))
        given = Call(torch.ops.aten.cat.default, (self.tensors,))
        self._padded = Padded(self.recorder.before(given))
        self.on_host = self._padded.call
        self._returns = values.Structure()  # of the reference's outputs
        self._views: set[int] = set()  # those of them that share an input's memory
        self._twins: set[tuple[int, int]] = set()  # the pairs of them that share elements
        self.doubt: str | None = None
        # Freed, the reference's results could become the kernel's `torch.empty`, and look written.
        self._tracers: list[function.Tracer] = []

    def copies(self) -> list[Tensor]:
        """Of the inputs, in their layouts, so that the caller's stay as they are."""
        return copies.upload(self.on_host, self.recorder.device, must_copy=True).tensors

    def call(self, which: Kernel, tensors: Sequence[Tensor]) -> object:
        own = dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [own.get(id(each), each) for each in self._leaves]
        states = [*map(values.state_of, leaves)]
        result = which(*(inputs := pytree.tree_unflatten(leaves, self._structure)))
        now, structure = pytree.tree_flatten(inputs)
        if structure != self._structure or not all(map(operator.is_, now, leaves)):
            raise AssertionError(
                f"{self.name} cannot be judged: an entry of a list or dict among its inputs was "
                "replaced. Return the new value, or change the tensor in place."
            )
        if states != [*map(values.state_of, leaves)]:
            raise AssertionError(
                f"{self.name} cannot be judged: an input that is no tensor was changed, and both "
                "functions share it. Return the new value, or keep it in a tensor."
            )
        return result

    def run_reference(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # Fused attention rounds its weights to 16 bits, and so must the route without a kernel.
        switch = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
        was_on = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        switch(True)
        try:
            result = self.call(self.reference, tensors)
        finally:
            switch(was_on)
        results, self._returns = values.tensors_of(result, "the reference")
        self._views, self._twins = views_among(results, tensors), twins_among(results)
        return results

    def outputs(self, result: object) -> list[Tensor]:
        __tracebackhide__ = True
        outputs, structure = values.tensors_of(result, self.name)
        if not structure.matches(self._returns):
            raise AssertionError(
                f"{self.name} is wrong: it gives ({structure}), and should give ({self._returns})."
            )
        return outputs

    def side_effect(self, outputs: list[Tensor], tensors: list[Tensor]) -> str | None:
        """Beside a changed input."""
        if views := views_among(outputs, tensors) - self._views:
            return f"gives its output {min(views)} in an input's memory, and the reference does not"
        if twins := twins_among(outputs) - self._twins:
            return f"gives its outputs {min(twins)} in one memory, and the reference does not"
        return self._padded.damage(tensors)

    @contextmanager
    def free_memory_poisoned(self, traced: function.Function) -> Iterator[None]:
        """An earlier test may have left the right answer in a block that the kernel will get."""
        was_collecting = gc.isenabled()
        gc.disable()  # or more such blocks could be freed meanwhile
        try:
            for _ in range(_POISONINGS):
                blocks = [
                    torch.full(shape, _POISON, dtype=dtype, device=self.recorder.device)
                    for dtype, shape in traced.forms
                    for _ in range(_POISONED_BLOCKS * (8 if math.prod(shape) < _SMALL else 1))
                ]
                del blocks
            yield
        finally:
            if was_collecting:
                gc.enable()

    def trace(self, reference: Kernel, tensors: Sequence[Tensor]) -> function.Function:
        self._tracers.append(tracer := function.Tracer(tensors))
        with _uncompiled(), _ops_only(self.name, tracer):
            return tracer.trace(reference, self.name)

    def forward(self) -> Call:
        """The reference, on the host's inputs."""
        with torch.no_grad():
            traced = self.trace(lambda *x: self.run_reference(x), self.copies())
        self._judge_numbers_read(self._tracers[-1])
        return Call(traced, tuple(self.on_host.tensors))

    def _judge_numbers_read(self, tracer: function.Tracer) -> None:
        """The device has computed them, and the float64 evaluation would take them on trust."""
        if not (read := tracer.read):
            return
        call = Call(tracer.function(self.name, read).without_writes(), (*self.on_host.tensors,))
        found = judge(recording := self.recorder.of(call, [*read]), self.policy)
        are_finite = all(y.double().isfinite().all() for y in tensors_in(recording.outputs))
        is_off = found.status in ("wrong", "imprecise") or found.is_unsettled
        if is_off or found.reason == OVERFLOWS or not are_finite:
            self.cannot_judge(
                f"{self.name} cannot be judged: a number that its reference reads, as with item(), "
                "is not right, or has overflowed. Keep it in a tensor."
            )

    def cannot_judge(self, message: str) -> None:
        """It is said last, since a fault that is found later matters more."""
        self.doubt = self.doubt or message

    def conclude(self) -> None:
        __tracebackhide__ = True
        if self.doubt:
            raise (Uninformative if any(map(is_extreme, self.tensors)) else AssertionError)(
                self.doubt
            )

    def learning(self, tensors: Sequence[Tensor], writes: list[bool]) -> list[list[Tensor]]:
        """The leaves that get a gradient, and the inputs. Autograd lets nothing write to a leaf."""
        leaves, inputs = [], []
        for x, like, is_written in zip(tensors, self.tensors, writes, strict=True):
            is_copied = like.requires_grad and is_written
            leaf = x.detach().clone() if is_copied else x.detach()
            leaves += [leaf.requires_grad_()] if like.requires_grad else []
            inputs.append(x.data.copy_(leaf) if is_copied else leaf)  # in the input's own layout
        return [leaves, inputs]

    def _passes_through(self, traced: function.Function, output: int, position: int) -> bool:
        """Whether the reference returns that input whatever its values, as a copy does."""
        probe, generator = self.copies(), torch.Generator().manual_seed(0)
        x = probe[position] = probe[position].clone(memory_format=torch.contiguous_format)
        drawn = x.copy_(8 * torch.randn(x.shape, generator=generator, device=HOST)).clone()
        with torch.no_grad():
            results = self.run_reference(probe)
        is_returned = output < len(results)
        result = [*results, *compress(probe, traced.writes)][output]
        return (is_returned or result is not x) and result.equal(drawn.to(result.dtype))

    def require_right(self, recording: Recording) -> Judgement:
        __tracebackhide__ = True
        if recording.call.main_type == "float32":  # Triton takes TF32 whatever torch's switch says
            roundoff = max(recording.conventions.operand_roundoff, TF32_U)
            recording.conventions = replace(recording.conventions, operand_roundoff=roundoff)
        found = judge(recording, self.policy)
        recording.call.op.release()
        if found.status == "unjudged" and found.reason in (VACUOUS, OVERFLOWS):
            self.cannot_judge(messages.of_a_failure(self.name, found))
        elif found.status != "right":
            raise AssertionError(messages.of_a_failure(self.name, found))
        return found

    def require_right_outputs(self, recording: Recording) -> None:
        __tracebackhide__ = True
        traced = recording.call.op
        if not (recording.call.written or any(all(shape) for _, shape in traced.forms)):
            raise AssertionError(f"{self.name} cannot be judged: its reference gives no values.")
        found = self.require_right(recording)
        for what in map(traced.describe_output, found.left_out):
            self.cannot_judge(f"{self.name} cannot be judged: its {what} has no formula. Omit it.")
        for output, (position, is_equal) in found.lookalikes.items():
            if position is None or not (
                is_equal and self._passes_through(traced, output, position)
            ):
                what = traced.describe_output(output)
                self.cannot_judge(messages.of_tame_inputs(self.name, what, position))
