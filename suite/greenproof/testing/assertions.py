"""Runs a kernel, records it against its reference, and raises unless the judge finds it right."""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
from greenproof.judge import DEFAULT, Judgement, judge
from greenproof.limits.budgets import TF32_U
from greenproof.testing import messages
from greenproof.testing.messages import SHORTCUTS

Kernel = Callable[..., Any]


def _as_tensor(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value))  # a copy, which has no negative stride
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, Tensor)
    return dlpack.from_dlpack(value) if is_foreign else value


def _name(kernel: Kernel) -> str:
    name = getattr(kernel, "__name__", type(kernel).__name__)
    return "the kernel" if name in ("<lambda>", "apply", "partial") else name


def _results(result: object) -> list[Tensor]:
    """A number counts as a tensor of the default type."""
    leaves = (_as_tensor(each) for each in pytree.tree_leaves(result) if each is not None)
    return [y if isinstance(y, Tensor) else torch.tensor(y) for y in leaves]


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
        self.name, self.reference, precise = name, reference, DEFAULT.precise
        for each in [allow] if isinstance(allow, str) else allow:
            if each not in SHORTCUTS:
                raise ValueError(f"{each!r} is no shortcut. Allow any of {[*SHORTCUTS]}.")
            precise |= SHORTCUTS[each]
        self.policy = replace(DEFAULT, precise=precise)
        self._leaves, self._structure = pytree.tree_flatten(pytree.tree_map(_as_tensor, inputs))
        self.tensors = [*{id(x): x for x in self._leaves if isinstance(x, Tensor)}.values()]
        device = next((x.device for x in self.tensors if not x.is_cpu), HOST)
        self.recorder = Recorder(device, vendor_of(device))
        self.on_host = self.recorder.before(Call(torch.ops.aten.cat.default, (self.tensors,)))

    def copies(self) -> list[Tensor]:
        """Of the inputs, in their layouts, so that the caller's stay as they are."""
        return copies.upload(self.on_host, self.recorder.device, must_copy=True).tensors

    def run(self, which: Kernel, tensors: Sequence[Tensor]) -> list[Tensor]:
        own = dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [own.get(id(each), each) for each in self._leaves]
        return _results(which(*pytree.tree_unflatten(leaves, self._structure)))

    def forward(self) -> Call:
        """The reference, on the host's inputs."""
        with torch.no_grad():
            traced = function.trace(
                lambda *x: self.run(self.reference, x), self.copies(), self.name
            )
        return Call(traced, tuple(self.on_host.tensors))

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
            result = self.run(self.reference, probe)[output]
        return result.equal(values.to(result.dtype))

    def require_right(self, recording: Recording) -> Judgement:
        __tracebackhide__ = True
        if recording.call.main_type == "float32":  # Triton takes TF32 whatever torch's switch says
            roundoff = max(recording.conventions.operand_roundoff, TF32_U)
            recording.conventions = replace(recording.conventions, operand_roundoff=roundoff)
        found = judge(recording, self.policy)
        recording.call.op.release()
        if found.status != "right":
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
                raise AssertionError(messages.of_tame_inputs(self.name, what, position))


def _require_right_gradients(
    test: _Test, kernel: Kernel, outputs: list[Tensor], leaves: list[Tensor], writes: list[bool]
) -> None:
    __tracebackhide__ = True
    own, theirs = _parameters(kernel, test.reference)
    generator, count = torch.Generator().manual_seed(0), len(test.tensors)
    floats = [n for n, y in enumerate(outputs) if y.is_floating_point() and y.element_size() > 1]
    drawn = (torch.randn(outputs[n].shape, generator=generator, device=HOST) for n in floats)
    incoming = [x.to(outputs[n].dtype) for x, n in zip(drawn, floats, strict=True)]
    on_device = [x.to(outputs[n].device, copy=True) for x, n in zip(incoming, floats, strict=True)]
    used: dict[int, Tensor] = {}  # the incoming gradients of the outputs that take one
    reached: list[int] = []

    def backward(*tensors: Tensor) -> list[Tensor]:
        learners, inputs = test.learning(tensors[:count], writes)
        learners += theirs.values()
        results = test.run(test.reference, inputs)
        pairs = zip(floats, tensors[count:], strict=True)
        used.update((n, x) for n, x in pairs if results[n].requires_grad)
        found = _gradients([results[n] for n in used], learners, [*used.values()]) if used else ()
        reached.extend(n for n, each in enumerate(found) if each is not None)
        return [found[n] for n in reached]

    traced = function.trace(backward, [*test.copies(), *on_device], test.name)
    if not reached:
        return
    if lacking := [n for n in used if not outputs[n].requires_grad]:
        raise AssertionError(
            f"{test.name} is wrong: its output {lacking[0]} has no gradient. To test the forward "
            "pass alone, give it inputs that require none."
        )
    names = [f"input {n}" for n, x in enumerate(test.tensors) if x.requires_grad] + [*theirs]
    leaves = [*leaves, *own.values()]
    found = _gradients([outputs[n] for n in used], leaves, [*used.values()])
    for n, each in enumerate(found):
        if n not in reached and each is not None and each.any():
            raise AssertionError(f"{test.name} is wrong: {names[n]} should get no gradient.")
    traced = traced.without_writes()  # which the forward pass has been judged for
    labels = traced.labels = [f"gradient of {names[n]}" for n in reached]
    given = [torch.zeros_like(leaves[n]) if found[n] is None else found[n] for n in reached]
    recording = test.recorder.of(Call(traced, (*test.on_host.tensors, *incoming)), [*given])
    # A parameter may have no gradient but rounding, as a bias before a batch norm has.
    for output, (position, _) in test.require_right(recording).lookalikes.items():
        if position is None and reached[output] < len(names) - len(theirs):
            raise AssertionError(messages.of_tame_inputs(test.name, labels[output], None))


def assert_correct(
    kernel: Kernel, reference: Kernel, *inputs: object, allow: str | Sequence[str] = ()
) -> None:
    """Raises an AssertionError unless `kernel(*inputs)` is what `reference(*inputs)` states.

    It judges every output, the inputs that either changes, and the gradients of the inputs that
    require one. Both run on copies. `allow` names the shortcuts that the kernel may take.
    """
    __tracebackhide__ = True
    test = _Test(_name(kernel), reference, inputs, allow)
    before = test.forward()
    leaves, tensors = test.learning(test.copies(), before.op.writes)
    with torch.set_grad_enabled(bool(leaves)):
        outputs = test.run(kernel, tensors)
        recording = test.recorder.after_function(Call(before.op, (*tensors,)), before, [*outputs])
        test.require_right_outputs(recording)
        if leaves:
            _require_right_gradients(test, kernel, outputs, leaves, before.op.writes)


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
    test.require_right_outputs(test.recorder.after_function(call, call, [*_results(actual)]))
