"""Compares a region's results with Dynamo's graph of it, before any pass or decomposition.

It is a second opinion. The region's own graphs are judged more sharply, and decide what is a gap.
"""

import re
from itertools import combinations
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from greenproof.capture import function
from greenproof.capture.call import Call
from greenproof.capture.function import Function
from greenproof.capture.recorder import Recorder
from greenproof.capture.side_effects import share_elements, views_among
from greenproof.judge import Judgement, judge
from greenproof.judge.functions import OTHER_PLACES
from greenproof.limits.registry import NoLimit
from greenproof.limits.schema import tensors_in
from greenproof.shadow.regions.compilers import Region
from greenproof.support import signals

WORDS = ", against the graph that the compiler was given"
_MOST_ELEMENTS = 2**24  # that its steps may compute
_WITHOUT_EFFECTS = "_operator", "builtins", "einops", "math", "torch"


class _ToTheEnd(torch.fx.Interpreter):
    """After an error too, since a later node may undo a switch, as `sdpa_kernel`'s does."""

    error: Exception | None = None

    def run_node(self, node: torch.fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Exception as error:
            signals.pass_on(error)
            self.error = self.error or error
            return None


class _OnFakes(function.Tracer):
    def handle(self, call: Call) -> Any:
        from torch._subclasses import FakeTensor

        # For a single number, torch would really do it.
        if not all(isinstance(x, FakeTensor) for x in call.written):
            raise NoLimit("it would change a tensor of the program's")
        return super().handle(call)


def _attributes(graph: torch.fx.GraphModule) -> dict[torch.fx.Node, Tensor]:
    """Dynamo keeps an optimizer's parameters and state in the graph. They count as inputs."""
    found = {n: attrgetter(str(n.target))(graph) for n in graph.graph.find_nodes(op="get_attr")}
    return {node: x for node, x in found.items() if isinstance(x, Tensor)}


def _has_a_switch_in_a_subgraph(graph: torch.fx.GraphModule) -> bool:
    """A call that has no result. torch runs a subgraph, and would not undo that after an error.

    The gradient mode does not count, since the trace restores it.
    """
    parts = (m for m in graph.modules() if m is not graph and isinstance(m, torch.fx.GraphModule))
    calls = (node for part in parts for node in part.graph.nodes if node.op == "call_function")
    calls = (node for node in calls if node.target is not torch._C._set_grad_enabled)
    return any(not node.users and node.meta.get("example_value") is None for node in calls)


def _runs_the_programs_code(graph: torch.fx.GraphModule) -> bool:
    """As `allow_in_graph` leaves it there. It may have effects, such as Python's own draws."""
    parts = (m for m in graph.modules() if isinstance(m, torch.fx.GraphModule))
    targets = (n.target for part in parts for n in part.graph.nodes if n.op == "call_function")
    modules = (getattr(each, "__module__", None) or "torch" for each in targets)
    return any(each.partition(".")[0] not in _WITHOUT_EFFECTS for each in modules)


def _traced(region: Region, args: list[Any], tensors: list[Tensor]) -> tuple[Function, set[int]]:
    """With the results that lie in an input's memory.

    It runs on tensors with no values, which still take each op's route for their device.
    """
    from torch._subclasses import FakeTensor, FakeTensorMode

    if _has_a_switch_in_a_subgraph(region.graph) or _runs_the_programs_code(region.graph):
        raise NoLimit("to trace it could change the program")
    views: set[int] = set()

    def run(*inputs: Tensor) -> Any:
        remaining, graph = iter(inputs), _ToTheEnd(region.graph)
        given = [next(remaining) if isinstance(x, Tensor) else x for x in args]
        known = dict(zip(_attributes(region.graph), remaining, strict=True))
        result = graph.run(*given, initial_env=known)
        if graph.error:
            raise graph.error
        views.update(views_among(tensors_in(result), inputs))
        return result

    # The graph may take a derivative, and switches gradients on only if they were off.
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        forms = ((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        inputs = [torch.empty_strided(*form, dtype=t, device=d) for *form, t, d in forms]
        traced = _OnFakes(inputs).trace(run, region.name)
    constants = tensors_in([step.args for step in traced.steps])
    if any(isinstance(x, FakeTensor) for x in constants) or traced.elements > _MOST_ELEMENTS:
        raise NoLimit("it is too large, or has constants without values")
    if not all(step.is_determined for step in traced.steps):
        raise NoLimit("its inputs do not settle its results")
    return traced, views


class Source:
    """Make it before the compiled code runs."""

    def __init__(self, region: Region, args: list[Any], recorder: Recorder) -> None:
        if any(isinstance(x, list | tuple) for x in args):
            raise NoLimit("it takes a list")
        self.tensors = [*tensors_in(args), *_attributes(region.graph).values()]
        self._region, self._recorder = region, recorder
        self.forward, self._views = _traced(region, args, self.tensors)
        pairs = combinations(zip(self.tensors, self.forward.writes, strict=True), 2)
        if any((v or w) and share_elements(x, y) for (x, v), (y, w) in pairs):
            raise NoLimit("it writes to inputs that share their memory")
        self.before = recorder.before(Call(self.forward, (*self.tensors,)))

    @property
    def has_plain_gradients(self) -> bool:
        """A subgraph may bring a backward pass of its own, and a switch may cut one off."""
        targets = (node.target for node in self._region.graph.graph.nodes)
        is_special = (
            isinstance(each, torch._ops.HigherOrderOperator) or re.search("grad(?!ient)", str(each))
            for each in targets
            if callable(each) or each in ("requires_grad_", "register_hook")
        )
        writes = zip(self.tensors, self.forward.writes, strict=True)
        return not any(is_special) and not any(x.requires_grad and w for x, w in writes)

    def fault(self, result: object) -> Judgement | None:
        call = Call(self.forward, (*self.tensors,))
        recording = self._recorder.after_function(call, self.before, [*tensors_in(result)])
        if views := views_among(tensors_in(result), self.tensors) - self._views:
            recording.side_effect = f"gives its output {min(views)} in the memory of an input"
        found = judge(recording)
        if found.status == "unjudged":
            raise NoLimit(found.reason)
        is_wrong = found.status == "wrong" and found.measurement.share > OTHER_PLACES
        return found.described(found.measurement.detail + WORDS) if is_wrong else None
