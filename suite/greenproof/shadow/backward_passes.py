"""Judges the backward pass of an `autograd.Function` against the derivative of its forward pass.

Each op in it may be right, and the whole still wrong. Many such functions exist to give another
gradient than the true one, so only those that could have none are judged.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from greenproof.capture import function
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import computes, hide_from_dynamo, without_modes
from greenproof.capture.function import Function, Tracer
from greenproof.judge import Judgement, judge
from greenproof.limits.registry import Trait
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import Origin
from greenproof.shadow.ledger import Ledger
from greenproof.shadow.sampling import Histories, History, signature
from greenproof.support import signals

_MOST_ELEMENTS = 2**22  # of the inputs
_MOST_COMPUTED = 2**25
# Another formula for the same derivative rounds in other places, which the limit does not know.
_ANOTHER_FORMULA = 8
_STEP_FUNCTIONS = (
    "argmax argmin ceil clamp clamp_max clamp_min eq floor ge gt le lt round sign trunc"
)
# It gives None outside torch.compile.
_frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)

aten = torch.ops.aten


class _Bystander(Tracer):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would give up on a function that the forward pass calls, for good."""
        return True


def _has_one_gradient(forward: Function) -> bool:
    """A straight-through estimator rounds, clips or compares; a reversal only copies."""
    steps = [each for each in forward.steps if computes(each.op) or each.has(Trait.ALLOCATES)]
    types = (each.kwargs.get("dtype") or torch.float32 for each in steps if each.moves)
    is_opaque = any(
        each.op.namespace != "aten"
        or each.is_random
        or each.has(Trait.ALLOCATES)
        or each.name in _STEP_FUNCTIONS.split()
        for each in steps
    )
    quantises = any(not dtype.is_floating_point or dtype.itemsize == 1 for dtype in types)
    is_opaque |= any(each.name == "_local_scalar_dense" for each in forward.steps)  # `item()`
    return not (is_opaque or quantises or any(forward.writes) or all(each.moves for each in steps))


def _distinct_tensors(args: Sequence[object]) -> list[Tensor]:
    return [*{id(x): x for x in args if isinstance(x, Tensor)}.values()]


def _derivative(call: Call, given: dict[int, Tensor], learners: list[int]) -> Call:
    """On the host, where the forward pass's constants are. `given` is by the output's number."""
    forward, inputs = call.op, call.tensors

    def backward(*tensors: Tensor) -> Any:
        leaves = [x.detach().requires_grad_(n in learners) for n, x in enumerate(tensors)]
        outputs = tensors_in(forward(*leaves[: len(inputs)]))
        ends, wanted = [outputs[n] for n in given], [leaves[n] for n in learners]
        return torch.autograd.grad(ends, wanted, leaves[len(inputs) :], materialize_grads=True)

    # These hooks shield it from the program's own, as a checkpoint's, which count what is saved.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):
        tensors = [*inputs, *given.values()]
        traced = function.trace(backward, [x.clone() for x in tensors], forward.name)
    traced = traced.without_writes()
    traced.labels = [f"the gradient of input {number}" for number in learners]
    return Call(traced, tuple(tensors))


class BackwardPasses:
    def __init__(
        self,
        ledger: Ledger,
        lock: threading.RLock,
        applies: Callable[[list[Tensor]], bool],
        origin: Callable[[], Origin],
    ) -> None:
        self._ledger, self._lock, self._applies, self._origin = ledger, lock, applies, origin
        self._histories = Histories()
        self.compiled_calls = 0  # of regions, whose ops no tracer sees

    def _download(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        with without_modes():
            return [x if x is None else x.detach().to(HOST, copy=True) for x in tensors]

    def _history_if_due(self, kind: type, args: Sequence[object]) -> History | None:
        name, tensors = f"{kind.__name__}.backward", _distinct_tensors(args)
        if kind.__module__.startswith("torch.") or name in self._ledger.record.allow_unjudged:
            return None
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not (learns and self._applies(tensors)):
            return None
        key = kind, signature(args)
        history = self._histories.get(key) or self._histories.add(key, History(name))
        is_small = sum(x.numel() for x in tensors) <= _MOST_ELEMENTS
        is_due = history.calls.take() or self._ledger.record.every_call
        if is_due and not history.was_shown:  # no backward pass may follow, or one of zeros
            history.calls.hasten()
        return history if is_due and is_small and not history.is_hopeless else None

    def _judge(self, call: Call, gradients: list[Tensor]) -> Judgement | None:
        found = judge(self._ledger.recorder.of(call, [*gradients]))
        if found.status == "wrong" and found.measurement.share > _ANOTHER_FORMULA:
            return found  # with the steps that a kept call needs
        call.op.release()
        return found if found.status in ("right", "imprecise") else None

    def watch(
        self,
        history: History,
        forward: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        origin: Origin,
        remark: str,
        *,
        counts_passes: bool = False,
    ) -> None:
        """If one node of autograd's graph leads from the outputs to the inputs, it is judged.

        `forward` holds the inputs as they were, on the host. A fault gets the `remark`.
        """
        nodes = {y.grad_fn for y in outputs if y.requires_grad}
        if len(nodes) != 1 or forward.op.elements > _MOST_COMPUTED or not (node := nodes.pop()):
            return
        with without_modes():
            edges = {get_gradient_edge(x)[:2]: n for n, x in enumerate(inputs) if x.requires_grad}
        following = enumerate(node.next_functions)
        sources = {i: (source, n) for i, (source, n) in following if source}
        if not all(edge in edges for edge in sources.values()):
            return
        learners = {i: edges[edge] for i, edge in sources.items()}
        ends = {y.output_nr: n for n, y in enumerate(outputs) if y.requires_grad}
        incoming: list[Any] = []

        def before(gradients: Any) -> None:
            incoming.clear()
            with signals.suppress(Exception):  # as for the batched ones of a vectorised Jacobian
                incoming.extend(self._download(gradients))

        def after(gradients: Any, _: object) -> None:
            # What torch cannot differentiate has no derivative to compare with.
            with self._lock, without_modes(), signals.suppress(Exception):
                given = {ends[i]: each for i, each in enumerate(incoming) if each is not None}
                on_host = self._download(gradients)
                found = {n: torch.zeros_like(forward.tensors[n]) for n in learners.values()}
                for i, n in learners.items():  # an input may be passed twice
                    found[n] = found[n] if on_host[i] is None else found[n] + on_host[i]
                call, results = _derivative(forward, given, [*found]), [*found.values()]
                judged = None if self._ledger.is_wrong(history.name) else self._judge(call, results)
                if judged and judged.status == "wrong":
                    judged = judged.described(judged.measurement.detail + remark)
                if judged and (counts_passes or judged.status == "wrong"):
                    self._ledger.enter_function(history, judged, origin)

        node.register_prehook(before)
        node.register_hook(after)

    def _apply(self, apply: Callable[[], Any], history: History, tensors: list[Tensor]) -> Any:
        inputs, origin = self._download(tensors), replace(self._origin(), backward=True)
        compiled_calls = self.compiled_calls
        with _Bystander(tensors) as tracer:
            result = apply()
        forward, outputs = tracer.function(history.name, result), tensors_in(result)
        history.is_hopeless = self.compiled_calls > compiled_calls or not _has_one_gradient(forward)
        if not history.is_hopeless:
            # Inside a Function, `detach` stops no gradient.
            forward.steps = [
                Call(aten.alias.default, each.args) if each.op is aten.detach.default else each
                for each in forward.steps
            ]
            call = Call(forward, (*inputs,))
            remedy = f"; if that is meant, pass --allow-unjudged {history.name}"
            self.watch(history, call, tensors, outputs, origin, remedy, counts_passes=True)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        # `Function.apply` calls this base's, so an alias such as `f = F.apply` is seen too.
        base: Any = torch.autograd.function._SingleLevelFunction
        original = inspect.getattr_static(base, "apply")

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            bound, given = original.__get__(None, kind), (*args, *kwargs.values())
            if _frame_hook() or not (history := self._history_if_due(kind, given)):
                return bound(*args, **kwargs)
            return self._apply(lambda: bound(*args, **kwargs), history, _distinct_tensors(given))

        hide_from_dynamo(apply, with_callees=False)
        with mock.patch.object(base, "apply", classmethod(apply)):
            yield
