"""An extension's C++ kernels that torch runs before a dispatch mode can see their op."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from greenproof.capture.call import Call
from greenproof.capture.dispatch import hide_from_dynamo, is_tracing
from greenproof.limits.schema import tensors_in
from greenproof.records.shadows import POINTERS
from greenproof.shadow.unseen import NoteGap, before_each_call
from greenproof.support import signals

_C: Any = torch._C
# In the dispatcher's words. Python's kernels are all boxed, and so are some that C++ registers.
_IN_CPP = re.compile(r" unboxed \]|\.(c|cc|cpp|cu|cxx|h|hip|hpp|mm):\d")
_TORCHS_OWN = re.compile(r"[ /\\](aten[/\\]src|torch[/\\]csrc)")


@cache
def _has_a_cpp_kernel(op: str, key: str) -> bool:
    """Under a dispatch key whose start matches, in any of its overloads."""
    names = (f"{op}.{each.overload_name}" for each in _C._jit_get_schemas_for_operator(op))
    dump = "\n".join(_C._dispatch_dump(name.removesuffix(".")) for name in names)
    kernels = re.findall(f"^{key}.*", dump, re.MULTILINE)
    return any(_IN_CPP.search(each) and not _TORCHS_OWN.search(each) for each in kernels)


def _ops_in_block(block: Any) -> Iterator[str]:
    for node in block.nodes():
        yield node.kind()
        for inner in node.blocks():
            yield from _ops_in_block(inner)
        if node.hasAttribute("Subgraph"):  # of a fork
            yield from _ops_in_graph(node.g("Subgraph"))


def _ops_in_graph(graph: Any) -> set[str]:
    _C._jit_pass_inline(inlined := graph.copy())
    return {op for op in _ops_in_block(inlined) if not op.startswith(("aten::", "prim::"))}


class CppOps:
    def __init__(
        self,
        note: NoteGap,
        is_watched: Callable[[torch.device], bool],
        is_in_the_program: Callable[[], bool],
    ) -> None:
        self._note, self._is_watched, self._is_in_the_program = note, is_watched, is_in_the_program
        # By thread, the calls that a kernel for autograd or autocast has yet to pass on.
        self._awaited = set[tuple[int, str]]()
        self._scripts = WeakIdKeyDictionary()

    def note_seen(self, call: Call) -> None:
        self._awaited.discard((threading.get_ident(), call.op._schema.name))

    def _note_computed(self, op: str) -> None:
        self._note(POINTERS, f"{op} was computed by its C++ kernel for autograd or autocast")

    def _await(self, op: str) -> None:
        """Another dispatch mode calls the op again from below both, which is no new call."""
        call = threading.get_ident(), op
        is_below = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
        is_on = {"Autograd": not is_below, "Autocast": _C._is_any_autocast_enabled()}
        meets_one = any(is_on[key] and _has_a_cpp_kernel(op, key) for key in is_on)
        if call in self._awaited and (meets_one or torch.is_inference_mode_enabled()):
            self._note_computed(op)
        if meets_one:
            self._awaited.add(call)

    def _note_called(self, op: str) -> None:
        if _has_a_cpp_kernel(op, "CompositeImplicitAutograd"):
            self._note(POINTERS, f"{op} has a C++ kernel that is registered for no device")
        elif not is_tracing():
            self._await(op)

    def _on_op(self, op: Any, /, *args: Any, **kwargs: Any) -> None:
        """One without arguments is a query, as for a version."""
        if op.__module__ == "torch._ops.aten" or not self._is_in_the_program():
            return
        name = getattr(op, "overloadpacket", op)._qualified_op_name
        if not _has_a_cpp_kernel(name, "(?:CompositeImplicitAutograd|Autograd|Autocast)"):
            return
        given = tree_leaves((args, kwargs))
        devices = [x.device for x in tensors_in(given)]
        devices += [x for x in given if isinstance(x, torch.device)]
        if given and (not devices or any(map(self._is_watched, devices))):
            self._note_called(name)

    def _on_script(self, script: Any, /, *_: object, **__: object) -> None:
        """TorchScript calls its ops from C++."""
        if not self._is_in_the_program():
            return
        if script not in self._scripts:
            self._scripts[script] = set()
            with signals.suppress(RuntimeError):  # a method of a C++ class has no graph
                self._scripts[script] = _ops_in_graph(script.graph)
        for op in self._scripts[script]:
            self._note_called(op)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for kind in torch._ops.OpOverload, torch._ops.OpOverloadPacket:
                undo.enter_context(before_each_call(kind, "__call__", self._on_op))
                hide_from_dynamo(kind.__call__, with_callees=False)
            hide_from_dynamo(CppOps._on_op)
            for script in _C.ScriptFunction, _C.ScriptMethod:
                undo.enter_context(before_each_call(script, "__call__", self._on_script))
            yield
        while self._awaited:
            self._note_computed(self._awaited.pop()[1])
