"""CUDA's rules of capture, for the emulated device.

- Captured work does not run, and a replay runs the same kernels on the same memory.
- Numbers, and 0-d tensors on the host, are a kernel's arguments: they keep their captured values.
- Whatever makes the host wait is refused, and spoils the capture even if the error is caught.
  So is a copy to or from memory that is not pinned, and the emulator has no other.
- An optimizer must be `capturable`, which torch itself checks only for CUDA and XPU.

They are those of CUDAGraph.cpp and Copy.cu in ATen, and of torch/optim/optimizer.py.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from greenproof.limits.schema import tensors_in


class _Stream(Protocol):
    capture: "EmulatedGraph | None"


class _Node(NamedTuple):
    kernel: Callable[[], Any]
    outputs: dict[int, Tensor]  # those in new memory, by their place in the result


def _require_capturable(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        raise RuntimeError("an optimizer's step is being captured, but capturable is False")


class EmulatedGraph:
    """Each op runs once to give its result a shape. The end of the capture undoes all that."""

    def __init__(self, stream: _Stream) -> None:
        self.stream = stream
        self.nodes: list[_Node] = []
        self.refusal: str | None = None
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._is_whole = False

    def warming_up(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        if self.stream.capture or self.nodes:
            raise RuntimeError("a graph is captured once, and not within another capture")
        self.stream.capture = self
        try:
            with register_optimizer_step_pre_hook(_require_capturable):
                yield
        finally:
            self.stream.capture = None
            self._undo()
            if self.refusal:
                raise RuntimeError("operation failed due to a previous error during capture")
        self._is_whole = True

    def refuse(self, what: str) -> NoReturn:
        self.refusal = what
        raise RuntimeError(f"operation not permitted when stream is capturing: {what}")

    def record(self, kernel: Callable[[], Any], operands: list[Tensor]) -> Any:
        """`operands` are the host's aliases of the device's memory that the kernel is given."""
        for memory in (operand.untyped_storage() for operand in operands):
            if memory.data_ptr() not in self._saved:
                self._saved[memory.data_ptr()] = memory, memory.clone()
        result = kernel()
        given = {operand.untyped_storage().data_ptr() for operand in operands}
        outputs = {
            place: output
            for place, output in enumerate(tensors_in(result))
            if output.untyped_storage().data_ptr() not in given
        }
        self.nodes.append(_Node(kernel, outputs))
        return result

    def _undo(self) -> None:
        with torch._C._DisableTorchDispatch():
            for memory, content in self._saved.values():
                if memory.nbytes() == content.nbytes():  # or an op has resized it to fill it
                    memory.copy_(content)
            self._saved.clear()
            for output in (each for node in self.nodes for each in node.outputs.values()):
                output.fill_(math.nan if output.is_floating_point() else 0)

    def replay(self) -> None:
        if not self._is_whole:
            raise RuntimeError("replay was called without a preceding successful capture")
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            for kernel, outputs in self.nodes:
                results = tensors_in(kernel())
                for place, output in outputs.items():
                    output.copy_(results[place])
