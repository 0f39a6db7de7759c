"""Runs a kernel, and raises unless the judge finds it right against its reference."""

from collections.abc import Sequence

import torch

from greenproof.capture.call import Call
from greenproof.testing import gradients
from greenproof.testing.comparison import Comparison, Kernel


def _name(kernel: Kernel) -> str:
    name = getattr(kernel, "__name__", type(kernel).__name__)
    return "the kernel" if name in ("<lambda>", "apply", "partial") else name


def assert_correct(
    kernel: Kernel, reference: Kernel, *inputs: object, allow: str | Sequence[str] = ()
) -> None:
    """Raises an AssertionError unless `kernel(*inputs)` is what `reference(*inputs)` states.

    It judges every output, the inputs that either changes, and the gradients of the inputs that
    require one. Both run on copies. `allow` names the shortcuts that the kernel may take.
    """
    __tracebackhide__ = True
    with torch.inference_mode(False):
        test = Comparison(_name(kernel), reference, inputs, allow)
        before = test.forward()
        leaves, tensors = test.learning(test.copies(), before.op.writes)
        learns = bool(leaves or gradients.parameters(kernel, reference)[0])
        with torch.set_grad_enabled(learns):
            with test.free_memory_poisoned(before.op):
                outputs = test.outputs(test.call(kernel, tensors))
            call = Call(before.op, (*tensors,))
            recording = test.recorder.after_function(call, before, [*outputs])
            recording.side_effect = recording.side_effect or test.side_effect(outputs, tensors)
            test.require_right_outputs(recording)
            if learns:
                gradients.require_right(test, kernel, outputs, tensors, leaves, before.op.writes)
    test.conclude()


def assert_result(
    actual: object, reference: Kernel, *inputs: object, allow: str | Sequence[str] = ()
) -> None:
    """Raises an AssertionError unless `actual` is what `reference(*inputs)` states.

    Any tensor may be a NumPy array or support DLPack. Give the inputs as the kernel got them.
    """
    __tracebackhide__ = True
    test = Comparison("the result", reference, inputs, allow)
    call = test.forward()
    call = Call(call.op.without_writes(), call.args)
    test.require_right_outputs(test.recorder.after_function(call, call, [*test.outputs(actual)]))
    test.conclude()
