"""Runs a kernel, records it against its reference, and raises unless the judge finds it right."""

import dataclasses
import gc
import operator
import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils import dlpack

from greenfit.devices import vendor_of
from greenproof.capture import copies, function
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder
from greenproof.capture.recording import Recording
from greenproof.judge import DEFAULT, OVERFLOWS, VACUOUS, Judgement, judge
from greenproof.limits.budgets import TF32_U
from greenproof.numerics.measure import same_bits
from greenproof.testing import messages
from greenproof.testing.inputs import is_extreme
from greenproof.testing.messages import SHORTCUTS

Kernel = Callable[..., Any]
_PADDING = 112  # which every type holds
_POISONED_BLOCKS = 8  # for each output


class Uninformative(AssertionError, unittest.SkipTest):
    """Our own extreme values left nothing to judge, so pytest skips the case."""


def _as_tensor(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value))  # a copy, which has no negative stride
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, Tensor)
    return dlpack.from_dlpack(value) if is_foreign else value


def _name(kernel: Kernel) -> str:
    name = getattr(kernel, "__name__", type(kernel).__name__)
    return "the kernel" if name in ("<lambda>", "apply", "partial") else name


def _leaves(result: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each with the keys that lead to it."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    if isinstance(result, Mapping):
        for key in sorted(result, key=str):
            yield from _leaves(result[key], f"{path}[{key!r}]")
    elif isinstance(result, list | tuple):
        yield from (leaf for each in result for leaf in _leaves(each, path))
    elif result is not None:
        yield path, _as_tensor(result)


def _results(result: object, whose: str) -> tuple[list[Tensor], list[str]]:
    """With their keys. A number counts as a tensor of the default type."""
    leaves = [*_leaves(result)]
    if others := [y for _, y in leaves if not isinstance(y, Tensor | int | float)]:
        raise TypeError(f"{whose} gives a {type(others[0]).__name__}. Return tensors or numbers.")
    return [torch.as_tensor(y) for _, y in leaves], sorted({key for key, _ in leaves} - {""})


def _hides_a_tensor(value: object) -> bool:
    """In its attributes, at any depth. What a function or a class holds is its own."""
    pending, seen = [value], set[int]()
    while pending and not isinstance(value, Tensor):
        if isinstance(each := pending.pop(), Tensor):
            return True
        if id(each) not in seen and not isinstance(each, FunctionType | ModuleType | type):
            seen.add(id(each))
            pending += gc.get_referents(each)
    return False


def _views(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    pairs = ((n, y, x) for n, y in enumerate(outputs) for x in inputs if y.numel())
    return {n for n, y, x in pairs if torch._C._is_alias_of(y, x)}  # type: ignore[attr-defined]


def _gaps(tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """For each buffer on the host, a tensor's position, and where none of the tensors lies."""
    buffers: dict[object, tuple[int, Tensor]] = {}
    for position, x in enumerate(tensors):
        everywhere = torch.ones(len(copies.storage_of(x)), dtype=torch.bool, device=HOST)
        _, gaps = buffers.setdefault(copies.storage_key(x), (position, everywhere))
        gaps.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(False)
    return (each for each in buffers.values() if each[1].any())


def _parameters(kernel: Kernel, reference: Kernel) -> list[dict[str, Tensor]]:
    """Of each, if both are modules."""
    if not (isinstance(kernel, nn.Module) and isinstance(reference, nn.Module)):
        return [{}, {}]
    named = (each.named_parameters() for each in (kernel, reference))
    both: list[dict[str, Tensor]] = [{n: p for n, p in each if p.requires_grad} for each in named]
    if [p.shape for p in both[0].values()] != [p.shape for p in both[1].values()]:
        raise AssertionError(
            "the two modules' parameters differ in order or shape, so their gradients cannot be "
            "judged. Freeze them with requires_grad_(False)."
        )
    return both


def _gradients(outputs: list[Tensor], leaves: list[Tensor], incoming: Sequence[Tensor]) -> Any:
    return torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)


class _Test:
    def __init__(
        self, name: str, reference: Kernel, inputs: Sequence[object], allow: str | Sequence[str]
    ) -> None:
        if not callable(reference):
            raise TypeError(
                "the reference must be a function or a module, and its inputs follow it. The "
                "limits come from its ops, so its result alone will not do."
            )
        self.name, self.reference, precise = name, reference, DEFAULT.precise
        for each in [allow] if isinstance(allow, str) else allow:
            if each not in SHORTCUTS:
                raise ValueError(f"{each!r} is no shortcut. Allow any of {[*SHORTCUTS]}.")
            precise |= SHORTCUTS[each]
        self.policy = replace(DEFAULT, precise=precise)
        self._leaves, self._structure = pytree.tree_flatten(pytree.tree_map(_as_tensor, inputs))
        if kinds := [type(each).__name__ for each in self._leaves if _hides_a_tensor(each)]:
            raise TypeError(
                f"an input is a {kinds[0]} that holds a tensor, which could not be "
                "copied or judged there. Pass its tensors one by one, or make it part of the "
                "function."
            )
        self.tensors = [*{id(x): x for x in self._leaves if isinstance(x, Tensor)}.values()]
        device = next((x.device for x in self.tensors if not x.is_cpu), HOST)
        self.recorder = Recorder(device, vendor_of(device))
        self.on_host = self.recorder.before(Call(torch.ops.aten.cat.default, (self.tensors,)))
        self._gaps = [*_gaps(self.on_host.tensors)]
        for position, gaps in self._gaps:  # so that reading or changing them shows
            buffer = copies.storage_of(self.on_host.tensors[position])
            buffer.copy_(torch.full_like(buffer, _PADDING).where(gaps, buffer))
        self._keys: list[str] = []  # of the reference's outputs
        self._views: set[int] = set()  # those of them that share an input's memory
        self.doubt: str | None = None
        # Freed, the reference's results could become the kernel's `torch.empty`, and look written.
        self.in_use: list[object] = []

    def copies(self) -> list[Tensor]:
        """Of the inputs, in their layouts, so that the caller's stay as they are."""
        return copies.upload(self.on_host, self.recorder.device, must_copy=True).tensors

    def call(self, which: Kernel, tensors: Sequence[Tensor]) -> object:
        own = dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [own.get(id(each), each) for each in self._leaves]
        result = which(*(inputs := pytree.tree_unflatten(leaves, self._structure)))
        now, structure = pytree.tree_flatten(inputs)
        if structure != self._structure or not all(map(operator.is_, now, leaves)):
            raise AssertionError(
                f"{self.name} cannot be judged: an entry of a list or dict among its inputs was "
                "replaced. Return the new value, or change the tensor in place."
            )
        return result

    def run_reference(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # Fused attention rounds its weights to 16 bits, and so must the route without a kernel.
        switch = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
        was_on = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        switch(True)
        try:
            results, self._keys = _results(self.call(self.reference, tensors), "the reference")
        finally:
            switch(was_on)
        self._views = _views(results, tensors)
        return results

    def outputs(self, result: object) -> list[Tensor]:
        __tracebackhide__ = True
        outputs, keys = _results(result, self.name)
        if keys != self._keys:
            raise AssertionError(
                f"{self.name} is wrong: its outputs have the keys {' '.join(keys) or 'none'}, "
                f"and the reference's {' '.join(self._keys) or 'none'}."
            )
        return outputs

    def side_effect(self, outputs: list[Tensor], tensors: list[Tensor]) -> str | None:
        """Beside a changed input."""
        if views := _views(outputs, tensors) - self._views:
            return f"gives its output {min(views)} in an input's memory, and the reference does not"
        for position, gaps in self._gaps:
            before = copies.storage_of(self.on_host.tensors[position])
            x = tensors[position].detach()
            if x.untyped_storage().nbytes() == before.untyped_storage().nbytes():  # or it is a copy
                after = x.as_strided(before.shape, (1,), 0).to(HOST)
                if not same_bits(after[gaps], before[gaps]):
                    return f"wrote outside its input {position}, between its elements or before it"
        return None

    def poison_free_memory(self, traced: function.Function) -> None:
        """An earlier test may have left the right answer in a block that the kernel will get."""
        blocks = [
            torch.full(shape, _PADDING, dtype=dtype, device=self.recorder.device)
            for dtype, shape in traced.forms * _POISONED_BLOCKS
        ]
        del blocks

    def forward(self) -> Call:
        """The reference, on the host's inputs."""
        with torch.no_grad():
            traced = function.trace(
                lambda *x: self.run_reference(x), self.copies(), self.name, self.in_use
            )
        return Call(traced, tuple(self.on_host.tensors))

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
        pairs = zip(tensors, self.tensors, strict=True)
        leaves = [x.detach().requires_grad_() if like.requires_grad else x for x, like in pairs]
        inputs = zip(leaves, writes, strict=True)
        return [
            [x for x in leaves if x.requires_grad],
            [x.clone() if x.requires_grad and is_written else x for x, is_written in inputs],
        ]

    def _passes_through(self, output: int, position: int) -> bool:
        """Whether the reference returns that input whatever its values, as a copy does."""
        probe, generator = self.copies(), torch.Generator().manual_seed(0)
        x = probe[position] = probe[position].clone(memory_format=torch.contiguous_format)
        values = x.copy_(8 * torch.randn(x.shape, generator=generator, device=HOST)).clone()
        with torch.no_grad():
            result = self.run_reference(probe)[output]
        return result.equal(values.to(result.dtype))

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
        for output, (position, is_equal) in self.require_right(recording).lookalikes.items():
            may_be_a_copy = is_equal and output < len(traced.results)
            if position is None or not (may_be_a_copy and self._passes_through(output, position)):
                what = traced.describe_output(output)
                self.cannot_judge(messages.of_tame_inputs(self.name, what, position))


def _require_right_gradients(
    test: _Test,
    kernel: Kernel,
    outputs: list[Tensor],
    given_inputs: list[Tensor],
    leaves: list[Tensor],
    writes: list[bool],
) -> None:
    __tracebackhide__ = True
    # An input that is changed in place takes a gradient as an output does.
    changed = [n for n, x in enumerate(given_inputs) if writes[n] and x.requires_grad]
    changed = [n for n in changed if not _views([given_inputs[n]], outputs)]
    outputs = outputs + [given_inputs[n] for n in changed]
    if any(y.requires_grad and y.element_size() == 1 for y in outputs):
        test.cannot_judge(
            f"{test.name} cannot be judged: a float8 output has a gradient. Detach it."
        )
    own, theirs = _parameters(kernel, test.reference)
    generator, count = torch.Generator().manual_seed(0), len(test.tensors)
    floats = [n for n, y in enumerate(outputs) if y.is_floating_point() and y.element_size() > 1]
    drawn = (torch.randn(outputs[n].shape, generator=generator, device=HOST) for n in floats)
    incoming = [x.to(outputs[n].dtype) for x, n in zip(drawn, floats, strict=True)]
    if not all(x.is_contiguous() for x in test.tensors):  # as a gradient often is not either
        incoming = [x.mT.contiguous().mT if x.ndim > 1 else x for x in incoming]
    on_device = [x.to(outputs[n].device, copy=True) for x, n in zip(incoming, floats, strict=True)]
    used: dict[int, Tensor] = {}  # the incoming gradients of the outputs that take one
    reached: list[int] = []

    def backward(*tensors: Tensor) -> list[Tensor]:
        learners, inputs = test.learning(tensors[:count], writes)
        learners += theirs.values()
        results = test.run_reference(inputs) + [inputs[n] for n in changed]
        pairs = zip(floats, tensors[count:], strict=True)
        used.update((n, x) for n, x in pairs if results[n].requires_grad)
        found = _gradients([results[n] for n in used], learners, [*used.values()]) if used else ()
        reached.extend(n for n, each in enumerate(found) if each is not None)
        return [found[n] for n in reached]

    traced = function.trace(backward, [*test.copies(), *on_device], test.name, test.in_use)
    if not reached:  # then the kernel must have no gradient either
        used = {n: x for n, x in zip(floats, on_device, strict=True) if outputs[n].requires_grad}
    if not used:
        return
    if lacking := [n for n in used if not outputs[n].requires_grad]:
        raise AssertionError(
            f"{test.name} is wrong: its output {lacking[0]} has no gradient. To test the forward "
            "pass alone, give it inputs and parameters that require none."
        )
    names = [f"input {n}" for n, x in enumerate(test.tensors) if x.requires_grad] + [*theirs]
    leaves = [*leaves, *own.values()]
    test.poison_free_memory(traced)
    found = _gradients([outputs[n] for n in used], leaves, [*used.values()])
    for n, each in enumerate(found):
        if n not in reached and each is not None and each.any():
            raise AssertionError(
                f"{test.name} is wrong: {names[n]} should get no gradient, as the reference "
                "gives it none."
            )
    if not reached:
        return
    traced = traced.without_writes()  # which the forward pass has been judged for
    labels = traced.labels = [f"gradient of {names[n]}" for n in reached]
    given = [torch.zeros_like(leaves[n]) if found[n] is None else found[n] for n in reached]
    recording = test.recorder.of(Call(traced, (*test.on_host.tensors, *incoming)), [*given])
    # A parameter may have no gradient but rounding, as a bias before a batch norm has.
    for output, (position, _) in test.require_right(recording).lookalikes.items():
        if position is None and reached[output] < len(names) - len(theirs):
            test.cannot_judge(messages.of_tame_inputs(test.name, labels[output], None))


def assert_correct(
    kernel: Kernel, reference: Kernel, *inputs: object, allow: str | Sequence[str] = ()
) -> None:
    """Raises an AssertionError unless `kernel(*inputs)` is what `reference(*inputs)` states.

    It judges every output, the inputs that either changes, and the gradients of the inputs that
    require one. Both run on copies. `allow` names the shortcuts that the kernel may take.
    """
    __tracebackhide__ = True
    with torch.inference_mode(False):
        test = _Test(_name(kernel), reference, inputs, allow)
        before = test.forward()
        leaves, tensors = test.learning(test.copies(), before.op.writes)
        learns = bool(leaves or _parameters(kernel, reference)[0])
        test.poison_free_memory(before.op)
        with torch.set_grad_enabled(learns):
            outputs = test.outputs(test.call(kernel, tensors))
            call = Call(before.op, (*tensors,))
            recording = test.recorder.after_function(call, before, [*outputs])
            recording.side_effect = recording.side_effect or test.side_effect(outputs, tensors)
            test.require_right_outputs(recording)
            if learns:
                _require_right_gradients(test, kernel, outputs, tensors, leaves, before.op.writes)
    test.conclude()


def assert_result(
    actual: object, reference: Kernel, *inputs: object, allow: str | Sequence[str] = ()
) -> None:
    """Raises an AssertionError unless `actual` is what `reference(*inputs)` states.

    Any tensor may be a NumPy array or support DLPack. Give the inputs as the kernel got them.
    """
    __tracebackhide__ = True
    test = _Test("the result", reference, inputs, allow)
    call = test.forward()
    call = Call(call.op.without_writes(), call.args)
    test.require_right_outputs(test.recorder.after_function(call, call, [*test.outputs(actual)]))
    test.conclude()
