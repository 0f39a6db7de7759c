"""The process-wide switches for reduced-precision matrix products: torch's, and a vendor's own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from greenfit.devices.vendor import Vendor

_BACKENDS: Any = torch.backends
_HAS_PER_BACKEND_FLAGS = hasattr(_BACKENDS, "fp32_precision")  # from torch 2.9


class _SharedSwitch:
    """Lets threads hold one switch at once.

    Saving and restoring it in each thread would leave it changed whenever their blocks overlap.
    Each thread's innermost request counts, and full precision prevails between threads.
    """

    def __init__(self, switched: Callable[[bool], AbstractContextManager[object]]) -> None:
        self._switched, self._lock, self._undo = switched, threading.Lock(), ExitStack()
        self._requests: dict[object, tuple[int, bool]] = {}
        self._in_force: bool | None = None

    def _update(self) -> None:
        by_thread = dict(self._requests.values())
        wanted = all(by_thread.values()) if by_thread else None
        if wanted != self._in_force:
            self._in_force = None
            self._undo.close()
            if wanted is not None:
                self._undo.enter_context(self._switched(wanted))
                self._in_force = wanted

    @contextmanager
    def hold(self, *, reduced: bool) -> Iterator[None]:
        request = object()
        try:
            with self._lock:
                self._requests[request] = threading.get_ident(), reduced
                self._update()
            yield
        finally:
            with self._lock:
                self._requests.pop(request, None)
                self._update()


def _restore(flags: Any, before: str) -> None:
    # A read shows the inherited value, so go back to inheriting if that explains it.
    flags.fp32_precision = "none"
    if flags.fp32_precision != before:
        flags.fp32_precision = before


@contextmanager
def _torch_flags(tf32: bool) -> Iterator[None]:
    """Sets both of torch's interfaces: TunableOp and MLU read the older, which raises otherwise."""
    per_backend = [_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul] if _HAS_PER_BACKEND_FLAGS else []
    with ExitStack() as undo:
        for flags in per_backend:
            undo.callback(_restore, flags, flags.fp32_precision)
            flags.fp32_precision = "ieee"  # now the older setting can be read without raising
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        if per_backend:
            _BACKENDS.mkldnn.matmul.fp32_precision = "ieee"
        yield


_TORCH = _SharedSwitch(_torch_flags)
_VENDORS: dict[int, _SharedSwitch] = {}  # by identity, since a description need not be hashable


def matmul_precision(*, tf32: bool) -> AbstractContextManager[None]:
    """Allow or forbid TF32 on CUDA, and forbid oneDNN's reduced products on the CPU and XPU."""
    return _TORCH.hold(reduced=tf32)


def vendor_full_precision(vendor: Vendor) -> AbstractContextManager[None]:
    """`Vendor.full_precision`, entered once however many blocks and threads need it."""
    switch = _VENDORS.get(id(vendor)) or _VENDORS.setdefault(
        id(vendor), _SharedSwitch(lambda _: vendor.full_precision())
    )
    return switch.hold(reduced=False)


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
