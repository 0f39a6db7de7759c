"""Judges a kernel's backward pass against that of its reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from greenproof.capture.call import HOST, Call
from greenproof.capture.side_effects import share_elements
from greenproof.limits.formulas.draws import UNUSUAL_SEED
from greenproof.testing import messages
from greenproof.testing.comparison import Comparison, Kernel


def parameters(kernel: Kernel, reference: Kernel) -> list[dict[str, Tensor]]:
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


def _is_returned_whole(x: Tensor, outputs: list[Tensor]) -> bool:
    return any(y.numel() == x.numel() and share_elements(x, y) for y in outputs)


def require_right(
    test: Comparison,
    kernel: Kernel,
    outputs: list[Tensor],
    given_inputs: list[Tensor],
    leaves: list[Tensor],
    writes: list[bool],
) -> None:
    __tracebackhide__ = True
    # An input that is changed in place takes a gradient as an output does.
    changed = [n for n, x in enumerate(given_inputs) if writes[n] and x.is_floating_point()]
    changed = [n for n in changed if not _is_returned_whole(given_inputs[n], outputs)]
    outputs = outputs + [given_inputs[n] for n in changed]
    if any(y.requires_grad and y.element_size() == 1 for y in outputs):
        test.cannot_judge(
            f"{test.name} cannot be judged: a float8 output has a gradient. Detach it."
        )
    own, theirs = parameters(kernel, test.reference)
    generator, count = torch.Generator().manual_seed(UNUSUAL_SEED), len(test.tensors)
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

    traced = test.trace(backward, [*test.copies(), *on_device])
    # Nothing may flow back through an output that the reference detaches.
    own_ends = {n: x for n, x in zip(floats, on_device, strict=True) if outputs[n].requires_grad}
    used = (used if reached else {}) | own_ends
    if not used:
        return
    if lacking := [n for n in used if not outputs[n].requires_grad]:
        places = [f"output {n}" for n in range(len(outputs) - len(changed))]
        places += [f"input {n} after the call" for n in changed]
        raise AssertionError(
            f"{test.name} is wrong: its {places[lacking[0]]} has no gradient. To test the forward "
            "pass alone, give it inputs and parameters that require none."
        )
    names = [f"input {n}" for n, x in enumerate(test.tensors) if x.requires_grad] + [*theirs]
    leaves = [*leaves, *own.values()]
    with test.free_memory_poisoned(traced):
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
        is_an_input = reached[output] < len(names) - len(theirs)
        if position is None and (is_an_input or not given[output].any()):
            test.cannot_judge(messages.of_tame_inputs(test.name, labels[output], None))
