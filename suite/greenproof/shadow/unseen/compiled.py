"""Compiled code: torch.compile, AOTInductor, TorchScript's fuser and CUDA graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch

from greenfit.devices.vendor import overridden
from greenproof.records.shadows import COMPILED
from greenproof.shadow import origins
from greenproof.shadow.unseen import NoteGap, before_each_call

_C: Any = torch._C


def _name(code: CodeType) -> str:
    if code.co_filename.endswith("external_utils.py"):  # dynamo's wrapper for a built-in callable
        return "around one of torch's own modules or functions"
    return f"{code.co_name} at {origins.short_name(code.co_filename, code.co_firstlineno)}"


def _regions() -> set[str]:
    """Every function that torch.compile holds code for. It is never imported just to ask."""
    codes = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", None)
    return set(map(_name, list(codes.values.values()))) if codes else set()


def _compilations() -> tuple[int, int]:
    """Counts that survive torch.compiler.reset(), and that see Inductor when it is used alone."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return counters.get("stats", {}).get("unique_graphs", 0), len(getattr(cache, "modules", ()))


def _then_look_for_fusion(call: Callable[..., Any], note: NoteGap) -> Callable[..., Any]:
    def call_and_look(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        graph = _C._last_executed_optimized_graph()
        if graph and graph.findAllNodes("prim::TensorExprGroup"):
            note(COMPILED, "TorchScript fused some ops into a kernel of its own")
        return result

    return call_and_look


class CompiledCode:
    def __init__(self, note: NoteGap) -> None:
        self._note, self._was_called, self._has_run_inductor = note, False, False
        self._earlier, self._counts = _regions(), _compilations()

    def regions(self) -> set[str]:
        """Those compiled under the shadow. Failing that, the earlier ones, if any was called."""
        if new := _regions() - self._earlier:
            return new
        if _compilations() != self._counts or self._has_run_inductor:
            return self._earlier or {"of unknown source"}
        return self._earlier if self._was_called else set()

    def _on_frame_hook(self, set_hook: Callable[[Any], Any], hook: Any) -> Any:
        self._was_called |= hook is not None  # None switches compiling off, as optimizers do
        return set_hook(hook)

    def _on_inductor(self, *_: object) -> None:
        self._has_run_inductor = True

    def _note_call(self, reason: str, *_: object, **__: object) -> None:
        self._note(COMPILED, reason)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._earlier, self._counts, self._was_called = _regions(), _compilations(), False
        launches = [(torch.cuda.CUDAGraph, "replay", "a CUDA graph was replayed")]
        launches += [
            (runner, method, "a model ran that AOTInductor had compiled")
            for name, runner in vars(_C._aoti).items()
            for method in ("run", "boxed_run")
            if name.startswith("AOTI") and hasattr(runner, method)
        ]
        with ExitStack() as undo:
            for owner, method, reason in launches:
                observe = partial(self._note_call, reason)
                undo.enter_context(before_each_call(owner, method, observe))
            for script in _C.ScriptFunction, _C.ScriptMethod:
                call = _then_look_for_fusion(script.__call__, self._note)
                undo.enter_context(overridden(script, "__call__", call))
            for module in "output_code", "codecache":  # torch 2.6 moved it
                loaded = sys.modules.get(f"torch._inductor.{module}")
                if graph := getattr(loaded, "CompiledFxGraph", None):  # compiled ahead of time
                    undo.enter_context(before_each_call(graph, "__call__", self._on_inductor))
            if self._earlier:
                frames: Any = sys.modules["torch._dynamo.eval_frame"]
                frames.skip_code(self._on_frame_hook.__code__)
                set_hook = partial(self._on_frame_hook, frames._maybe_set_eval_frame)
                undo.enter_context(overridden(frames, "_maybe_set_eval_frame", set_hook))
            yield
