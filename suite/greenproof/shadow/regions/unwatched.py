"""Compiled code that is not judged: earlier regions, AOTInductor, TorchScript and CUDA graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from greenfit.devices.vendor import overridden
from greenproof.records.shadows import COMPILED
from greenproof.shadow.regions.compilers import Compilers, Runner, is_in_a_watched_graph, name_of
from greenproof.shadow.unseen import NoteGap, before_each_call

_C: Any = torch._C
_FUSED = "prim::TensorExprGroup", "prim::oneDNNFusionGroup", "prim::FusionGroup"

# What an earlier shadow has compiled. Dynamo's code objects may hold constants with no hash.
_watched = WeakIdKeyDictionary()


def _unwatched() -> list[tuple[CodeType, str]]:
    """torch.compile's other code, with each function's name. It is never imported just to ask."""
    codes = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", None)
    compiled = [each() for each in list(codes.refs.values())] if codes else []
    return [(c, name_of(codes[c])) for c in compiled if codes and c and c not in _watched]


def _unwatched_names() -> set[str]:
    return {name for _, name in _unwatched()}


def _graphs() -> int:
    """A count that survives torch.compiler.reset()."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def _has_code() -> bool:
    """Of Inductor's, which may also be used alone."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return bool(getattr(cache, "modules", ()))


def _then_look_for_fusion(call: Callable[..., Any], note: NoteGap) -> Callable[..., Any]:
    def call_and_look(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        graph = _C._last_executed_optimized_graph()
        if graph and any(map(graph.findAllNodes, _FUSED)):
            note(COMPILED, "TorchScript fused some ops into a kernel of its own")
        return result

    return call_and_look


class CompiledCode:
    def __init__(self, note: NoteGap) -> None:
        self._note, self._was_called, self._has_run_inductor = note, False, False
        self._earlier, self._graphs, self._compilers = set[str](), _graphs(), Compilers()
        self._sees_inductor = False

    def regions(self) -> set[str]:
        """Those that may have run, and whose compiled code is not watched."""
        found = self._compilers.unwatched | (self._earlier if self._was_called else set())
        has_missed_one = _graphs() - self._graphs > self._compilers.graphs
        if has_missed_one or self._has_run_inductor or (_has_code() and not self._sees_inductor):
            return found | (_unwatched_names() or {"of unknown source"})
        return found

    def _on_frame_hook(self, set_hook: Callable[[Any], Any], hook: Any) -> Any:
        self._was_called |= hook is not None  # None switches compiling off, as optimizers do
        return set_hook(hook)

    def _on_inductor(self, *_: object) -> None:
        self._has_run_inductor |= not is_in_a_watched_graph()

    def _watch_inductor(self, undo: ExitStack) -> None:
        for module in "output_code", "codecache":  # torch 2.6 moved it
            loaded = sys.modules.get(f"torch._inductor.{module}")
            if (graph := getattr(loaded, "CompiledFxGraph", None)) and not self._sees_inductor:
                undo.enter_context(before_each_call(graph, "__call__", self._on_inductor))
                self._sees_inductor = True

    def _note_call(self, reason: str, *_: object, **__: object) -> None:
        self._note(COMPILED, reason)

    @contextmanager
    def watching(self, applies: Callable[[], bool], runner: Runner) -> Iterator[None]:
        """`runner` gets each call of a region that is compiled from now on."""
        self._earlier, self._graphs = _unwatched_names(), _graphs() - self._compilers.graphs
        self._was_called = self._sees_inductor = False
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
            self._watch_inductor(undo)
            after_compiling = partial(self._watch_inductor, undo)
            undo.enter_context(self._compilers.watching(applies, runner, after_compiling))
            if self._earlier:
                frames: Any = sys.modules["torch._dynamo.eval_frame"]
                frames.skip_code(self._on_frame_hook.__code__)
                set_hook = partial(self._on_frame_hook, frames._maybe_set_eval_frame)
                undo.enter_context(overridden(frames, "_maybe_set_eval_frame", set_hook))
            yield
            missed = self._earlier | self.regions()
            for code, name in _unwatched():
                if name not in missed:
                    _watched[code] = name
