"""Finds what each of Inductor's fused kernels wrote, and which nodes of its graph that stands for.

The generated module's `call` names each buffer, and launches one kernel on each line. So it is
followed line by line, and runs unchanged.
"""

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from greenfit.devices.vendor import overridden

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

_LAUNCH = re.compile(r"\s*((?:cpp|triton|mps)_\w+)[\w.]*\(")
_EXTERNAL = re.compile(
    r"\s*(buf\d+) = (?:extern_kernels\.|torch\.ops\.|buf\d+\[)|.*\bout=(buf\d+)\)"
)
_BUFFER = re.compile(r"\bbuf\d+\b")


@dataclass
class Lowered:
    graph: "GraphModule"  # after Inductor's own passes
    filename: str
    origins: dict[str, "Node"]  # of the buffers that are written once
    reads: dict[str, set[str]]  # of the buffers that fused kernels compute


@dataclass
class Launch:
    kernel: str
    written: dict["Node", Tensor]
    known: dict["Node", Tensor]  # what it read, and all that other libraries had computed


@contextmanager
def lowering() -> Iterator[list[Lowered]]:
    """Collects the graphs that Inductor compiles. From its cache, they would have no origins."""
    found: list[Lowered] = []
    if "torch._inductor.graph" not in sys.modules:
        yield found
        return
    from torch._inductor import config, ir
    from torch._inductor.graph import GraphLowering

    compile_to_module = GraphLowering.compile_to_module

    def compile_and_note(graph: Any) -> Any:
        computed = (each for each in graph.buffers if isinstance(each, ir.ComputedBuffer))
        reads = {each.get_name(): set(each.get_read_names()) for each in computed}
        module = compile_to_module(graph)
        origins = {each.get_name(): each.get_origin_node() for each in graph.buffers}
        origins = {
            k: node for k, node in origins.items() if node and k not in graph.mutated_buffers
        }
        found.append(Lowered(graph.module, str(module.__file__), origins, reads))
        return module

    with (
        config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        overridden(GraphLowering, "compile_to_module", compile_and_note),
    ):
        yield found


@dataclass
class Follower:
    lowered: Lowered
    download: Callable[[Tensor], Tensor]
    launches: list[Launch] = field(default_factory=list)
    values: dict[str, Tensor] = field(default_factory=dict)
    error: Exception | None = None  # which must not reach the program
    _line: str = ""

    def by_node(self, names: Any) -> dict["Node", Tensor]:
        return {self.lowered.origins[name]: self.values[name] for name in names}

    def _keep(self, name: str, value: object) -> bool:
        """An origin is a hint of Inductor's. One of another form is a step on the way to it."""
        node = self.lowered.origins.get(name)
        like = node.meta.get("val") if node else None
        if name in self.values or not (isinstance(value, Tensor) and isinstance(like, Tensor)):
            return False
        sizes = zip(like.shape, value.shape, strict=False)
        fits = all(ours == theirs for ours, theirs in sizes if isinstance(ours, int))
        if fits and (like.dtype, like.ndim) == (value.dtype, value.ndim):
            self.values[name] = self.download(value)
        return name in self.values

    def _sources(self, names: list[str]) -> set[str]:
        """A kernel may compute again what another has stored, and then never sees its rounding."""
        found, waiting = set(names), list(names)
        while waiting:
            new = self.lowered.reads.get(waiting.pop(), set()) - found
            found |= new
            waiting += new - self.values.keys()
        return (found | (self.values.keys() - self.lowered.reads.keys())) & self.values.keys()

    def _after(self, line: str, variables: dict[str, Any]) -> None:
        if launch := _LAUNCH.match(line):
            computed = (name for name in _BUFFER.findall(line) if name in self.lowered.reads)
            if names := [name for name in computed if self._keep(name, variables.get(name))]:
                known = self.by_node(self._sources(names) - {*names})
                self.launches.append(Launch(launch[1], self.by_node(names), known))
        elif external := _EXTERNAL.match(line):
            self._keep(name := external[1] or external[2], variables.get(name))

    def _on_line(self, frame: FrameType, *_: object) -> Any:
        try:
            self._after(self._line, frame.f_locals)
        except Exception as error:
            self.error = error
        self._line = linecache.getline(self.lowered.filename, frame.f_lineno)
        return self._on_line

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        return self._on_line if frame.f_code.co_filename == self.lowered.filename else None

    @contextmanager
    def following(self) -> Iterator[None]:
        debugger = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)
