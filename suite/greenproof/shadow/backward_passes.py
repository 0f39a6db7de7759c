"""Judges the backward pass of an `autograd.Function` against the derivative of its forward pass.

Each op in it may be right, and the whole still wrong. Many such functions exist to give another
gradient than the true one, so only those that could have none are judged.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from greenproof.capture import function
from greenproof.capture.call import HOST, Call
from greenproof.capture.copies import is_dense, is_freed
from greenproof.capture.dispatch import computes, hide_from_dynamo, proceed, without_modes
from greenproof.capture.function import Function, Tracer
from greenproof.judge import OVERFLOWS, VACUOUS, Judgement, judge
from greenproof.limits.registry import NoLimit
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import Origin
from greenproof.shadow.ledger import Ledger, why_not
from greenproof.shadow.sampling import Histories, History, signature
from greenproof.support import signals

_MOST_ELEMENTS = 2**22  # of the inputs
_MOST_COMPUTED = 2**25
# Another formula for the same derivative rounds in other places, which the limit does not know.
_ANOTHER_FORMULA = 8
_OF_TORCH = "aten", "prim", "prims", "profiler"
_STEP_FUNCTIONS = (
    "argmax argmin ceil clamp clamp_max clamp_min eq floor ge gt le lt round sign trunc"
)
# It gives None outside torch.compile.
_frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)

aten = torch.ops.aten


def _has_values(x: Tensor) -> bool:
    return is_dense(x) and not (x.is_meta or is_freed(x))


def _is_smooth(call: Call) -> bool:
    """And seen whole. A straight-through estimator rounds, clips or compares."""
    if call.op.namespace not in _OF_TORCH or not all(map(_has_values, call.tensors)):
        return False
    if call.name == "lift_fresh":  # an array may have been computed from the inputs, by NumPy
        return bool(call.args[0].numel() == 1)
    if call.name == "_local_scalar_dense" or not call.is_determined:
        return False
    dtype = (call.moves and call.kwargs.get("dtype")) or torch.float32
    quantises = not dtype.is_floating_point or dtype.itemsize == 1
    has_floats = any(x.is_floating_point() for x in call.values_read)
    return not (has_floats and (quantises or call.name in _STEP_FUNCTIONS.split()))


class _Bystander(Tracer):
    """It stops at the first op after which another gradient than the true one may be meant."""

    supports_higher_order_operators = True
    is_smooth = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would give up on a function that the forward pass calls, for good."""
        return True

    def handle(self, call: Call) -> Any:
        self.is_smooth = self.is_smooth and _is_smooth(call)
        return super().handle(call) if self.is_smooth else proceed(call)


def _only_copies(forward: Function) -> bool:
    """As a gradient reversal does."""
    return all(each.moves for each in forward.steps if computes(each.op))


def _distinct_tensors(args: Sequence[object]) -> list[Tensor]:
    return [*{id(x): x for x in args if isinstance(x, Tensor)}.values()]


def _edge(x: Tensor) -> object:
    """A view that was taken under `no_grad` has none."""
    return (
        None
        if x.grad_fn is None and x._base is not None and x._base.requires_grad
        else get_gradient_edge(x)[:2]
    )


def _derivative(call: Call, given: dict[int, Tensor], learners: list[int]) -> Call:
    """On the host, where the forward pass's constants are. `given` is by the output's number."""
    forward, inputs = call.op, call.tensors

    def backward(*tensors: Tensor) -> Any:
        leaves = [x.detach().requires_grad_(n in learners) for n, x in enumerate(tensors)]
        outputs = tensors_in(forward(*leaves[: len(inputs)]))
        ends, wanted = [outputs[n] for n in given], [leaves[n] for n in learners]
        return torch.autograd.grad(ends, wanted, leaves[len(inputs) :], materialize_grads=True)

    # These hooks shield it from the program's own, as a checkpoint's, which count what is saved.
    # They copy, since a forward pass may overwrite what autograd would save.
    with torch.enable_grad(), saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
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
        if not (learns and self._applies(tensors) and all(map(_has_values, tensors))):
            return None
        # A hook in autograd's graph holds this table, where the collector would see no cycle.
        key = weakref.ref(kind), signature(args)
        history = self._histories.get(key) or self._histories.add(key, History(name))
        is_small = sum(x.numel() for x in tensors) <= _MOST_ELEMENTS
        is_due = history.calls.take() or self._ledger.record.every_call
        if is_due and not history.was_shown:  # since no backward pass may follow
            history.calls.hasten()
        return history if is_due and is_small and not history.is_hopeless else None

    @contextmanager
    def _guarded(self, history: History, *, is_a_gap: bool = True) -> Iterator[None]:
        """No error of the comparison may reach the program."""
        try:
            yield
        except Exception as error:
            history.is_hopeless, reason = True, why_not(error)
            if is_a_gap:
                self._ledger.give_up(history, reason)

    def _judge(self, call: Call, gradients: list[Tensor]) -> Judgement | None:
        found = judge(self._ledger.recorder.of(call, [*gradients]))
        if found.status == "wrong" and found.measurement.share > _ANOTHER_FORMULA:
            return found  # with the steps that a kept call needs
        call.op.release()
        if found.status == "unjudged" and found.reason not in (VACUOUS, OVERFLOWS):
            raise NoLimit(found.reason)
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
        if len(nodes) > 1:  # a region takes views of its results or inputs outside its own node
            nodes = {each for each in nodes if isinstance(each, BackwardCFunction)}
        if len(nodes) != 1 or forward.op.elements > _MOST_COMPUTED or not (node := nodes.pop()):
            return
        with without_modes():
            edges = {_edge(x): n for n, x in enumerate(inputs) if x.requires_grad}
        following = enumerate(node.next_functions)
        sources = {i: (source, n) for i, (source, n) in following if source}
        if not all(edge in edges for edge in sources.values()):
            return
        learners = {i: edges[edge] for i, edge in sources.items()}
        ends = {y.output_nr: n for n, y in enumerate(outputs) if y.grad_fn is node}
        incoming: list[Any] = []

        def before(gradients: Any) -> None:
            if torch.compiler.is_compiling():  # compiled autograd traces a node's hooks
                return
            incoming.clear()
            with signals.suppress(Exception):  # as for the batched ones of a vectorised Jacobian
                incoming.extend(self._download(gradients))

        def after(gradients: Any, _: object) -> None:
            if torch.compiler.is_compiling() or not incoming:
                return
            with self._lock, without_modes(), self._guarded(history, is_a_gap=counts_passes):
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
        if self.compiled_calls > compiled_calls or not tracer.is_smooth:  # as a later call may be
            return result
        with self._guarded(history):
            forward, outputs = tracer.function(history.name, result), tensors_in(result)
            if any(forward.writes) or _only_copies(forward):
                return result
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
