"""Kernels that get a tensor's address and no dispatch: Triton's, ctypes' and C++ extensions'.

They show in two ways. Python code asks for the address, or an op reads memory that no op has
written since it was allocated.
"""

import ast
import linecache
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from greenproof.capture import copies
from greenproof.capture.call import Call
from greenproof.limits.schema import is_inexact, tensors_in
from greenproof.records.shadows import POINTERS
from greenproof.shadow.unseen import NoteGap, before_each_call, is_called_from, is_in

# These ask for addresses to find shared weights or to store them, and launch nothing themselves.
_BOOKKEEPERS = (
    *("accelerate", "diffusers", "greenfit", "greenproof", "huggingface_hub", "peft"),
    *("safetensors", "torch", "transformers"),
)
_EXPORTS = ("__cuda_array_interface__", "__call__")  # of a tensor, and of a kernel from NVRTC
_IDENTIFYING = (ast.Compare, ast.FormattedValue, ast.Set, ast.SetComp, ast.Subscript)


def _is_call_of(node: ast.AST, name: str) -> bool:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", getattr(function, "id", None)) == name


@cache
def _identifying_lines(filename: str) -> set[int]:
    """Where every address is only compared, used as a key or printed."""
    lines: dict[bool, set[int]] = {True: set(), False: set()}
    with suppress(SyntaxError, ValueError):
        for parent in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
            identifies = isinstance(parent, _IDENTIFYING) or _is_call_of(parent, "print")
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.Call) and _is_call_of(node, "data_ptr"):
                    is_a_key = node is getattr(parent, "key", None)
                    lines[identifies or is_a_key].update(
                        range(node.lineno, (node.end_lineno or 0) + 1)
                    )
    return lines[True] - lines[False]


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """To ask for that of a tracing runtime's tensor may crash the process."""
    return None if copies.capacity(tensor) is None else tensor.untyped_storage()


class Pointers:
    def __init__(
        self,
        note: NoteGap,
        is_watched: Callable[[torch.device], bool],
        is_in_the_program: Callable[[], bool],
    ) -> None:
        """What an op's own kernel does with an address is judged with that op."""
        self._note, self._is_watched, self._is_in_the_program = note, is_watched, is_in_the_program
        self.unwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._given: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # by custom ops

    def note_custom_call(self, call: Call, result: object) -> None:
        """An op that keeps its output buffer overwrites a result that was judged earlier."""
        outputs = {_storage(y) for y in tensors_in(result) if y.numel()}
        new = {each for each in outputs - {*map(_storage, call.tensors)} if each is not None}
        if not self._given.isdisjoint(new):
            self._note(call.name, "its result lies in the memory of an earlier one")
        self._given |= new

    def note_allocation(self, tensor: Tensor) -> None:
        # Some of torch's own functions fill lengths and indices on the host through a pointer.
        is_index = tensor.is_cpu and not is_inexact(tensor)
        storage = None if is_index or not self._is_watched(tensor.device) else _storage(tensor)
        if storage is not None:
            self.unwritten.add(storage)

    def note_call(self, call: Call, result: object) -> None:
        """After a call that computes, and only if some memory is `unwritten`."""
        if not any(_storage(tensor) in self.unwritten for tensor in call.tensors):
            return
        name, is_collective = call.name, "c10d" in call.op.namespace
        written = call.tensors if is_collective else call.written  # their schemas do not say
        reads = not is_collective and any(_storage(t) in self.unwritten for t in call.values_read)
        self.unwritten -= {storage for t in written if (storage := _storage(t)) is not None}
        if not reads:
            return
        copy = next(iter(tensors_in(result)), None)
        if name in ("_to_copy", "clone", "copy") and copy is not None and self._stays(copy):
            self.note_allocation(copy)  # as when a model is converted before it is initialised
        elif not is_called_from("torch._inductor"):
            reason = f"{name} read memory that no op had written: a kernel did, or nothing"
            self._note(POINTERS, reason)

    def _stays(self, copy: Tensor) -> bool:
        return self._is_watched(copy.device) and is_inexact(copy)

    def _note_export(self, holder: Any, *_: object, **__: object) -> None:
        if not (self._is_in_the_program() and self._is_watched(holder.device)):
            return
        if not is_called_from("torch._inductor"):  # a compiled region's launches belong to its gap
            self._note(
                POINTERS, "a tensor's address was taken, as for a kernel outside torch's ops"
            )

    def _on_address(self, holder: Any) -> None:
        caller = sys._getframe(2)
        is_export = (
            is_in(caller, "torch._tensor", "torch.cuda") and caller.f_code.co_name in _EXPORTS
        )
        if is_in(caller, *_BOOKKEEPERS) and not is_export:
            return
        if caller.f_lineno not in _identifying_lines(caller.f_code.co_filename):
            self._note_export(holder)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            holders = Tensor, torch.UntypedStorage, torch.TypedStorage
            for holder, name in product(holders, ("data_ptr", "const_data_ptr")):
                if hasattr(holder, name):
                    undo.enter_context(before_each_call(holder, name, self._on_address))
            for owner, name in (Tensor, "__dlpack__"), (dlpack, "to_dlpack"), (torch, "to_dlpack"):
                undo.enter_context(before_each_call(owner, name, self._note_export))
            yield
