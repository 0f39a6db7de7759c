"""The emulated device's rules: what may be mixed, what is missing, and when copies land."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from greenfit import CudaBackend, MpsBackend
from greenfit.backends import BaseBackend
from greenfit.devices.cuda import Cuda
from greenfit.devices.mps import Mps
from greenproof.capture.census import reads_on_the_host
from greenproof.capture.dispatch import numbers_as_tensors
from greenproof.emulator import memory
from greenproof.emulator.graphs import EmulatedGraph
from greenproof.numerics import tf32

# Runs in place of an op, as interceptor(op, *host_arguments, **host_keywords).
Interceptor = Callable[..., Any]

# By op name without overload, such as "mm" or "addcdiv_". This is how faults are planted.
interceptors: dict[str, Interceptor] = {}

_MATMUL_OPERANDS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass(frozen=True)
class Personality:
    """What an emulated device has and lacks."""

    device_type: str = "sim"
    backend_class: type[BaseBackend] | None = None
    float64: bool = True
    tf32: bool = False  # whether products follow torch's TF32 switches
    autocast: bool = True
    whole_linear: bool = False  # a kernel for a linear layer and one for its gradients
    missing_ops: frozenset[str] = frozenset()
    guaranteed: tuple[str, ...] = ()
    fused_attention: bool = False  # CUDA's memory-efficient attention op
    graphs: bool = False


PERSONALITIES = {
    "sim-cuda": Personality(
        backend_class=CudaBackend,
        tf32=True,
        guaranteed=Cuda.guaranteed,
        fused_attention=True,
        graphs=True,
    ),
    "sim-mps": Personality(
        backend_class=MpsBackend,
        float64=False,
        autocast=False,
        whole_linear=True,
        missing_ops=frozenset({"linalg_lstsq"}),
        guaranteed=Mps.guaranteed,
    ),
}


def _launch(kernel: Any, name: str, args: list[Any], kwargs: Any, *, is_tf32: bool) -> Any:
    if is_tf32:
        operands = _MATMUL_OPERANDS[name]
        args = [tf32.keep_mantissa_bits(x) if i in operands else x for i, x in enumerate(args)]
    with torch._C._DisableAutocast():
        if interceptor := interceptors.get(name):
            return interceptor(kernel, *args, **kwargs)
        return kernel(*args, **kwargs)


class Emulator:
    """Runs the ops of one device. Non-blocking downloads wait in `queue` until the host waits."""

    def __init__(self, personality: Personality) -> None:
        self.personality = personality
        self.queue: list[Callable[[], object]] = []
        self.capture: EmulatedGraph | None = None

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == self.personality.device_type

    def synchronize(self) -> None:
        if self.capture:
            self.capture.refuse("synchronize")
        while self.queue:
            self.queue.pop(0)()

    def transfer(self, destination: Tensor, source: Tensor, *, upload: bool, wait: bool) -> None:
        """Copy between the host and the device's memory, both given as host tensors."""
        if self.capture:
            self.capture.refuse("a copy between the device and the host")
        if wait:
            self.synchronize()
        if wait or upload:
            destination.copy_(source)
        else:
            staged = source.clone()
            self.queue.append(lambda: destination.copy_(staged))

    def run(self, op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in self.personality.missing_ops:
            raise NotImplementedError(f"aten::{name} is not implemented for this emulated device")
        aliases: dict[int, tuple[Tensor, Tensor, int]] = {}

        def to_host(value: Any, *, host_allowed: bool) -> Any:
            if self.owns(value):
                alias = memory.host_alias(value)
                aliases[id(alias)] = value, alias, alias.data_ptr()
                return alias
            if isinstance(value, Tensor) and value.ndim and not host_allowed:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
            if isinstance(value, Tensor) and self.capture:
                if value.ndim:
                    self.capture.refuse("a copy between the device and the host")
                return value.clone()
            if isinstance(value, list | tuple):
                return [to_host(item, host_allowed=host_allowed) for item in value]
            return torch.device("cpu") if isinstance(value, torch.device) else value

        def to_device(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(to_device, value))
            if not isinstance(value, Tensor):
                return value
            return aliases[id(value)][0] if id(value) in aliases else self._adopt(value)

        host_args = [
            to_host(value, host_allowed=name in _COPIES or (name in _INDEXING and position == 1))
            for position, value in enumerate(numbers_as_tensors(op, args))
        ]
        host_kwargs = {key: to_host(value, host_allowed=False) for key, value in kwargs.items()}
        from_device, onto_device = self._ends(name, args, kwargs)
        kernel = op if from_device == onto_device else self._crossing(name, onto_device)
        is_tf32 = self.personality.tf32 and name in _MATMUL_OPERANDS and tf32.is_allowed()
        launch = partial(_launch, kernel, name, host_args, host_kwargs, is_tf32=is_tf32)
        if not self.capture:
            if name == "_local_scalar_dense":
                self.synchronize()
            result = launch()
        elif isinstance(op, torch._ops.OpOverload) and reads_on_the_host(op, args):
            self.capture.refuse(f"{name}, which reads on the host")
        else:
            result = self.capture.record(launch, [alias for _, alias, _ in aliases.values()])
        for tensor, alias, address in aliases.values():  # resize_ and out= may move a tensor
            if (alias.shape, alias.stride(), alias.data_ptr()) != (
                tensor.shape, tensor.stride(), address
            ):  # fmt: skip
                memory.rebind(tensor, alias)
        return to_device(result) if onto_device else result

    def _ends(self, name: str, args: Any, kwargs: Any) -> tuple[bool, bool]:
        """Whether an op's source and its result are on the device."""
        if name == "copy_":
            return self.owns(args[1]), self.owns(args[0])
        if name == "_to_copy":
            target = kwargs.get("device") or args[0].device
            return self.owns(args[0]), target.type == self.personality.device_type
        return True, True

    def _crossing(self, name: str, upload: bool) -> Callable[..., Tensor]:
        def copy_(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
            self.transfer(destination, source, upload=upload, wait=not non_blocking)
            return destination

        def to_copy(source: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
            options.pop("pin_memory", None)
            return copy_(torch.zeros_like(source, **options), source, non_blocking)

        return copy_ if name == "copy_" else to_copy

    def _adopt(self, host: Tensor) -> Tensor:
        if host.dtype == torch.float64 and not self.personality.float64:
            raise TypeError("this emulated device does not support float64; use float32")
        return memory.device_alias(host)
