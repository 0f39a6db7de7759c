"""Records one call of a region, and judges it whole and kernel by kernel."""

import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from greenproof.capture import copies, graphs
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import computes, without_modes
from greenproof.capture.recorder import Recorder
from greenproof.capture.recording import Recording
from greenproof.judge import NO_SAMPLES, UNSETTLED, VACUOUS, Judgement, judge
from greenproof.limits.registry import NoLimit
from greenproof.shadow import origins
from greenproof.shadow.regions.compilers import Boxed, Region
from greenproof.shadow.regions.inductor import Follower, Launch

_C: Any = torch._C
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LINES_SHOWN = 6
_MOST_ELEMENTS = 2**27  # that a region's steps may compute, if it is to be judged whole


def _source_lines(nodes: Iterable[Node]) -> str:
    """Of the innermost frame that is not torch's."""
    places = set()
    for node in nodes:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        places |= set([(f, int(line)) for f, line in frames if origins.is_outside_torch(f)][-1:])
    names = [origins.short_name(*place) for place in sorted(places)]
    more = f" and {len(names) - _LINES_SHOWN} more" if len(names) > _LINES_SHOWN else ""
    return f", from {', '.join(names[:_LINES_SHOWN])}{more}" if names else ""


def _new_alias(inputs: list[tuple[Node, Any]], outputs: list[tuple[Node, Any]]) -> str | None:
    """The program would see a later write to the one in the other."""
    tensors = [pair for pair in inputs + outputs if isinstance(pair[1], Tensor)]
    for (node, y), (other, x) in product(outputs, tensors):
        are_apart = not _C._is_alias_of(node.meta["val"], other.meta["val"])
        if are_apart and isinstance(y, Tensor) and copies.overlap(y, x):
            return f"gives {node.name} in the memory of {other.name}, though they are apart"
    return None


def _is_a_statistic(node: Node, y: object) -> bool:
    """As a norm saves for its backward pass, in a type that differs between devices."""
    is_a_float = isinstance(y, Tensor) and y.is_floating_point()
    return is_a_float and node.target is getitem and bool(node.args[1])


def _computes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and computes(node.target)


def _judged(recording: Recording) -> Judgement:
    if (found := judge(recording)).status != "wrong":  # or its reproducer needs the steps
        recording.call.op.release()
    return found


class Sample:
    """Make it, `run` the compiled code once, and ask for the `judgement`."""

    def __init__(
        self,
        region: Region,
        args: list[Any],
        recorder: Recorder,
        earlier: dict[int, Tensor] | None = None,
    ) -> None:
        """If the code has run, `earlier` has the inputs that it overwrote, by id."""
        self.region, self.recorder, self._args = region, recorder, list(args)
        self._inputs = dict(zip(graphs.placeholders(region.graph), args, strict=True))
        given = ((earlier or {}).get(id(x), x) for x in args)
        self._copies = [self._download(x) if isinstance(x, Tensor) else x for x in given]
        self._follower = region.lowered and Follower(region.lowered, self._download)
        self._result: Any = None

    def _download(self, x: Tensor) -> Tensor:
        with without_modes(), torch.no_grad():
            return self.recorder.before(Call(torch.ops.aten.clone.default, (x,))).tensors[0]

    def run(self, compiled: Boxed, args: list[Any]) -> Any:
        with self._follower.following() if self._follower else nullcontext():
            self._result = compiled(args)
        return self._result

    def adopt(self, result: object) -> None:
        """In place of `run`, for code that has run already."""
        self._follower, self._result = None, result

    def _whole(self) -> Judgement:
        region, results = self.region, graphs.results(self.region.graph, self._result)
        wanted = [node for node, _ in results]
        call = graphs.as_call(region.graph, self._inputs, wanted, region.name)
        returned = graphs.results(region.graph, self._result, region.returned)
        call.op.saved = [] if region.is_backward else [*range(len(returned), len(results))]
        for number, (node, y) in enumerate(results):
            if number in call.op.saved and _is_a_statistic(node, y):
                call.op.forms[number] = y.dtype, call.op.forms[number][1]
        on_host = dict(zip(map(id, self._args), self._copies, strict=True))
        before = call.map(lambda x: on_host[id(x)] if id(x) in on_host else self._download(x), HOST)
        recording = self.recorder.after_function(call, before, [y for _, y in results])
        if region.is_backward:  # which may reuse the memory of what was saved for it
            recording.side_effect = None
        recording.side_effect = (
            _new_alias([*self._inputs.items()], returned) or recording.side_effect
        )
        if call.op.elements > _MOST_ELEMENTS and not recording.side_effect:
            return Judgement(recording, "unjudged", reason="it is too large to be judged whole")
        found = _judged(recording)
        if found.status != "wrong":
            return found
        ends = wanted[found.output : found.output + 1] if not found.is_of_form else ()
        lines = _source_lines(graphs.upstream(ends, ()) or region.graph.graph.nodes)
        return found.described(found.measurement.detail + lines)

    def _of_kernel(self, launch: Launch) -> Judgement:
        assert self.region.lowered
        graph = self.region.lowered.graph
        inputs = dict(zip(graphs.placeholders(graph), self._copies, strict=True))
        known = {n: x for n, x in launch.known.items() if n not in launch.written} | inputs
        nodes = graphs.upstream(launch.written, known)
        call = graphs.as_call(graph, known, [*launch.written], self.region.name, nodes)
        on_host = Call(call.op.without_writes(), call.args).map(lambda x: x.to(HOST), HOST)
        found = _judged(self.recorder.of(on_host, [*launch.written.values()]))
        place = f", in {launch.kernel}{_source_lines(nodes - known.keys())}"
        return found.described(found.measurement.detail + place)

    def _launches(self) -> Iterator[Launch]:
        """The last ones stand for the kernels that are not known, such as those that scatter."""
        if not (follower := self._follower):
            return
        if follower.error:
            raise follower.error
        yield from follower.launches
        known = follower.by_node(follower.values)
        fused = {node for launch in follower.launches for node in launch.written}
        for node in (each for each in known if each not in fused):  # a library has computed it
            others = known.keys() - {node}
            if sum(map(_computes, graphs.upstream([node], others) - others)) > 1:
                yield Launch(f"the code up to {node.name}", {node: known[node]}, known)
        results = graphs.results(follower.lowered.graph, self._result)
        if rest := {n: self._download(y) for n, y in results if n not in known}:
            yield Launch("the code after its kernels", rest, known)

    def judgement(self) -> Judgement:
        whole = self._whole()
        if whole.is_of_form:
            return whole
        kernels = []
        for launch in self._launches():
            try:
                kernels.append(self._of_kernel(launch))
            except NoLimit as why:
                kernels.append(Judgement(whole.recording, "unjudged", reason=str(why)))
            if kernels[-1].status == "wrong":
                return kernels[-1]
        # Right kernels settle no doubt about the whole, since a pass may have changed their graph.
        if whole.reason in (VACUOUS, UNSETTLED, NO_SAMPLES):
            return whole
        if whole.status != "unjudged":
            return max([whole, *kernels], key=lambda each: each.rank)
        gaps = [each for each in kernels if each.status == "unjudged" and each.reason != VACUOUS]
        if gaps or not kernels or whole.recording.call.written:
            return whole
        return replace(max(kernels, key=lambda each: each.rank), is_sampled=True)
