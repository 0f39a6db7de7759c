"""Device tensors and host tensors that share their memory."""

from typing import Any

import torch
from torch import Tensor

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_C: Any = torch._C


def _host_memory(storage: Any) -> Any:
    if hasattr(storage, "host_memory"):
        return storage.host_memory
    if not storage.nbytes():
        return torch.UntypedStorage(0)
    # torch has made this one from an address, as it does to pickle a tensor.
    host = torch.device("cpu")
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), host, storage.nbytes())


def host_alias(tensor: Tensor) -> Tensor:
    memory = _host_memory(tensor.untyped_storage())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    _C._set_neg(alias, tensor.is_neg())
    _C._set_conj(alias, tensor.is_conj())
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def rebind(tensor: Tensor, host: Tensor) -> Tensor:
    """Point a device tensor at the memory, shape and strides of `host`."""
    memory = host.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    storage.host_memory = memory  # alive for as long as any view is
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def device_alias(host: Tensor) -> Tensor:
    return rebind(_C._acc.create_empty_tensor((0,), host.dtype), host.resolve_conj().resolve_neg())
