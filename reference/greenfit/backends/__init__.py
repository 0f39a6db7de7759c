"""One execution branch per kind of device."""

from typing import Any

import torch

from greenfit import arguments
from greenfit.backends.base import Backend, BaseBackend, Choices, blocking_for
from greenfit.backends.cpu import CpuBackend
from greenfit.backends.cuda import CudaBackend
from greenfit.backends.device import DeviceBackend
from greenfit.backends.mps import MpsBackend
from greenfit.devices import vendor_of
from greenfit.errors import ArgumentError

__all__ = [
    "Backend",
    "BaseBackend",
    "Choices",
    "CpuBackend",
    "CudaBackend",
    "DeviceBackend",
    "MpsBackend",
    "blocking_for",
    "select_backend",
]

_BY_DEVICE_TYPE: dict[str, type[BaseBackend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "mps": MpsBackend,
}


def select_backend(
    device: torch.device | str,
    *,
    tf32: bool = True,
    cpu_threads: int | None = None,
    solver: str | None = None,
    mixed: str | None = None,
    compile: bool = False,
    replay: bool = True,
) -> Backend:
    """The backend for `device`. `tf32`, `replay` and `cpu_threads` reach their own branch only."""
    if cpu_threads is not None:
        arguments.require_integer("cpu_threads", cpu_threads)
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device is not one that torch knows: {error}") from None
    kind: type[BaseBackend]
    kind = vendor_of(device).backend_class or _BY_DEVICE_TYPE.get(device.type, DeviceBackend)
    # A vendor's backend class may predate `compile` and `replay`.
    options: dict[str, Any] = {"solver": solver, "mixed": mixed} | (
        {"compile": True} if compile else {}
    )
    if issubclass(kind, CpuBackend):
        return kind(cpu_threads, **options)
    if issubclass(kind, CudaBackend):
        if not replay:
            options["replay"] = False
        return kind(tf32, **options)
    return kind(**options)
