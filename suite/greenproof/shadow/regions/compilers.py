"""Gets between AOTAutograd and a backend's compilers, for the forward and the backward graph."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from greenfit.devices.vendor import overridden
from greenproof.capture import graphs
from greenproof.records.shadows import COMPILED
from greenproof.shadow import origins
from greenproof.shadow.regions import inductor
from greenproof.shadow.unseen import before_each_call, stack

if TYPE_CHECKING:
    from torch.fx import GraphModule

Boxed = Callable[[list[Any]], Any]  # compiled code, which empties the list of its arguments


@dataclass(eq=False)
class Region:
    name: str
    source: str | None
    backend: str
    graph: "GraphModule"  # as the compiler was given it
    is_backward: bool
    returned: int  # how many of its first outputs the program gets
    lowered: inductor.Lowered | None = None
    is_a_source: bool = False  # the graph is Dynamo's, and the code is all of the backend's
    has_parts: bool = False  # of a source: AOTAutograd's graphs of it are watched

    @cached_property
    def written(self) -> list[int]:
        """The positions of the inputs that it updates, which AOTAutograd's graph does by a copy."""
        copy = torch.ops.aten.copy_.default
        targets = {n.args[0] for n in self.graph.graph.find_nodes(op="call_function", target=copy)}
        return [n for n, node in enumerate(graphs.placeholders(self.graph)) if node in targets]


# Compiled code outlives the block that compiled it, and so asks at each call who is watching.
Runner = Callable[[Region, Boxed, list[Any]], Any]
_runners: list[tuple[Callable[[], bool], Runner]] = []


def name_of(code: CodeType) -> str:
    if code.co_filename.endswith("external_utils.py"):  # Dynamo's wrapper for a built-in callable
        return "one of torch's own modules or functions"
    return f"{code.co_name} at {origins.short_name(code.co_filename, code.co_firstlineno)}"


def _name_and_source(frame: Any) -> tuple[str, str | None]:
    """Of the frame that Dynamo compiles. For torch's own code, the place is its first caller."""
    code = frame.f_code
    if origins.is_outside_torch(code.co_filename):
        return name_of(code), origins.short_name(code.co_filename, code.co_firstlineno)
    called = frame.f_locals.get("fn", frame.f_locals.get("self", code.co_name))
    name = called if isinstance(called, str) else getattr(called, "__name__", type(called).__name__)
    source = origins.Origins().current().source
    return f"{name} at {source}" if source else name, source


def _run_graph(compiled: Any, args: list[Any]) -> Any:
    return compiled(args) if getattr(compiled, "_boxed_call", False) else compiled(*args)


def is_in_a_watched_graph() -> bool:
    return any(frame.f_code is _run_graph.__code__ for frame in stack(sys._getframe()))


def _watched(region: Region, boxed: Boxed) -> Boxed:
    def run(args: list[Any]) -> Any:
        watched = boxed
        for runner in (each for applies, each in _runners if applies()):  # shadows may be nested
            watched = partial(runner, region, watched)
        return watched(args)

    hidden: Boxed = torch.compiler.disable(run)
    vars(hidden)["_boxed_call"] = True
    return hidden


def _compile(compiler: Any, whole: Region, graph: Any, inputs: Any, *, is_backward: bool) -> Boxed:
    name = f"{whole.name}{', backward' * is_backward}"
    notes = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    returned = 0 if is_backward or not notes else notes.num_forward_returns
    region = Region(name, whole.source, whole.backend, graphs.copy_of(graph), is_backward, returned)
    with inductor.lowering() as lowered:
        compiled = compiler(graph, inputs)
    region.lowered = lowered[0] if len(lowered) == 1 else None
    region.backend = "inductor" if lowered else whole.backend
    return _watched(region, partial(_run_graph, compiled))


class Compilers:
    def __init__(self) -> None:
        self.graphs = 0  # that Dynamo handed to a backend, as far as they were seen
        self.unwatched: set[str] = set()  # regions whose backend does not use AOTAutograd
        self._compiling: Region | None = None  # Dynamo's graph, while a backend has it
        self._undo: ExitStack | None = None
        self._after_compiling: Callable[[], object] = bool

    def _wrap_backend(self, call_backend: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(call_backend)
        def call(output_graph: Any, *args: Any) -> Any:
            frame, backend = output_graph.root_tx, getattr(output_graph.compiler_fn, "__name__", "")
            name, source = _name_and_source(frame)
            region = Region(
                f"{COMPILED} {name}", source, backend, graphs.copy_of(args[0]), False, 0
            )
            with overridden(self, "_compiling", region):
                compiled = call_backend(output_graph, *args)
            self.graphs += 1
            self._after_compiling()
            self.unwatched |= set() if region.has_parts else {name_of(frame.f_code)}
            region.is_a_source = True
            watched = _watched(region, lambda inputs: compiled(*inputs))
            return wraps(compiled)(lambda *inputs: watched([*inputs]))

        return call

    def _wrap_compilers(self, simplified: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A backend may call it for several parts of a graph, as it does for DDP's buckets."""
        if whole := self._compiling:
            whole.has_parts = True
            for kind in "fw_compiler", "bw_compiler", "inference_compiler":
                is_backward = kind == "bw_compiler"
                options[kind] = partial(_compile, options[kind], whole, is_backward=is_backward)
            # It is called at the first backward pass, which may itself be in compiled code.
            options["bw_compiler"] = torch.compiler.disable(options["bw_compiler"])
        with overridden(self, "_compiling", None):  # a compiler's own use of it is no part
            return simplified(*args, **options)

    def _install(self, undo: ExitStack, *_: object, **__: object) -> None:
        if self._undo is not undo:
            from torch._dynamo.backends import common
            from torch._dynamo.output_graph import OutputGraph

            self._undo = undo
            call = self._wrap_backend(OutputGraph.call_user_compiler)
            undo.enter_context(overridden(OutputGraph, "call_user_compiler", call))
            wrap = partial(self._wrap_compilers, common.aot_module_simplified)  # type: ignore[attr-defined]
            undo.enter_context(overridden(common, "aot_module_simplified", wrap))

    @contextmanager
    def watching(
        self, applies: Callable[[], bool], runner: Runner, after_compiling: Callable[[], None]
    ) -> Iterator[None]:
        """Dynamo takes seconds to import, and so is left alone until the program compiles."""
        self._after_compiling = after_compiling
        with ExitStack() as undo:
            _runners.append((applies, runner))
            undo.callback(_runners.remove, (applies, runner))
            if "torch._dynamo" in sys.modules:
                self._install(undo)
            else:
                undo.enter_context(before_each_call(torch, "compile", partial(self._install, undo)))
            yield
