"""Records every op that reaches torch's dispatcher, and which of them make the host wait."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from greenfit.devices import Vendor, vendor_of
from greenproof.capture.call import Call
from greenproof.capture.dispatch import Watcher, proceed
from greenproof.limits.schema import base_name, tensors_in
from greenproof.numerics import tf32

EventKind = Literal["device", "read", "upload", "host"]

MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "linear", "linear_backward"})
_MATMULS = {*MATRIX_PRODUCTS, "baddbmm", "mv", "addmv", "linalg_solve_triangular"}
_INDEXING = {"index", "index_put", "_index_put_impl"}
# These need a value on the host, though no tag says so.
_UNTAGGED_READS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
_TORCH_FOLDER = str(Path(torch.__file__).parent)


@dataclass(frozen=True)
class Event:
    op: Any
    kind: EventKind
    site: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: frozenset[torch.dtype]  # of the tensors on the device
    tf32_allowed: bool  # or the vendor's own reduced mode

    @property
    def is_matmul(self) -> bool:
        return base_name(self.op) in _MATMULS

    def __str__(self) -> str:
        return f"{self.op} at {self.site}"


@cache
def _site(filename: str, line: int) -> str:
    return f"{'/'.join(Path(filename).parts[-2:])}:{line}"


def call_site() -> str:
    """The innermost caller of the running dispatch mode that is not part of torch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    while frame.f_back:
        frame = frame.f_back
        code = frame.f_code
        if not code.co_filename.startswith(_TORCH_FOLDER):
            return _site(code.co_filename, frame.f_lineno)
    return "the backward pass"  # which may have a thread of its own


def reads_on_the_host(op: Any, args: Sequence[Any]) -> bool:
    """Whether the op's result, or its shape, waits for a value from the device."""
    if (name := base_name(op)) in _INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name in _UNTAGGED_READS or bool(tags & set(op.tags))


def _kind(call: Call, outputs: list[Tensor], device_type: str) -> EventKind | None:
    """None for what is free: scalars and index bookkeeping on the host."""

    def here(tensor: Tensor) -> bool:
        return tensor.device.type == device_type

    name, inputs = call.name, call.tensors
    if not any(map(here, inputs + outputs)):
        computes = any(each.is_floating_point() and each.numel() > 1 for each in inputs)
        return "host" if computes and not call.op.is_view else None
    if name in ("copy", "_to_copy"):
        source = call.args[1 if name == "copy" else 0]
        if here(source) != here(outputs[0]):
            # A download is of no use until the host has waited for it, blocking or not.
            queued = call.kwargs.get("non_blocking") or any(call.args[2:])
            return "read" if here(source) else "device" if queued else "upload"
    # torch.tensor(..., device=) copies below the dispatcher; this op is all that shows.
    if name == "lift_fresh" or any(not here(each) and each.ndim for each in inputs):
        return "upload"
    return "read" if reads_on_the_host(call.op, call.args) else "device"


class Census(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type, self.vendor = device.type, vendor_of(device)
        self.events: list[Event] = []
        self._epoch_ends: list[int] = []

    def handle(self, call: Call) -> Any:
        result = proceed(call)
        outputs = tensors_in(result)
        if kind := _kind(call, outputs, self.device_type):
            touched = call.tensors + outputs
            shapes = tuple(tuple(each.shape) for each in touched)
            dtypes = frozenset(t.dtype for t in touched if t.device.type == self.device_type)
            event = Event(call.op, kind, call_site(), shapes, dtypes, tf32.is_reduced(self.vendor))
            self.events.append(event)
        return result

    def end_epoch(self) -> None:
        self._epoch_ends.append(len(self.events))

    def epochs(self) -> list[list[Event]]:
        """The events of each epoch but the first, which cannot be told from the set-up."""
        return [self.events[start:end] for start, end in pairwise(self._epoch_ends)]


@contextmanager
def runtime_waits(vendor: Vendor, device: torch.device) -> Iterator[list[str]]:
    """The call site of each wait that CUDA's sync debug mode reports, below the dispatcher too."""
    sites: list[str] = []

    def note(message: object, category: object, filename: str, lineno: int, *_: object) -> None:
        if "called a synchronizing" in str(message):
            sites.append(_site(filename, lineno))

    before = vendor.module.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        vendor.module.set_sync_debug_mode("warn")
        try:
            torch.ones(1, device=device).item()
            if not sites:  # or no wait at all would be counted, which is within any limit
                raise RuntimeError("the sync debug mode did not report the wait of an item() call")
            sites.clear()
            yield sites
        finally:
            vendor.module.set_sync_debug_mode(before)
