"""Wires an `Emulator` into torch's PrivateUse1 slot."""

import ctypes
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils import backend_registration

from greenfit import DeviceUnavailableError
from greenproof.emulator import fused, memory
from greenproof.emulator.device import Emulator
from greenproof.limits.formulas.products import linear_backward

_C: Any = torch._C

# These touch sizes and strides only, so the CPU's kernel is right for any device.
_METADATA_OPS = {"as_strided", "view", "_reshape_alias", "unfold", "is_set_to", "set_"}
# Composite ops that a real device takes whole.
_WHOLE_OPS = {
    *("copy_", "_to_copy", "clone"),
    *("_linalg_check_errors", "native_layer_norm", "cholesky_solve"),
    *("convolution", "convolution_backward", "embedding", "mode", "conj_physical_"),
}
_AUTOCAST_OPS = (
    *("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d"),
)

_libraries: list[torch.library.Library] = []  # registrations end when these are collected


class _Module(backend_registration._DummyBackendModule):
    """`torch.<device type>`: no generator, streams, pinned memory or memory statistics."""

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device: object = None) -> None:
        self.emulator.synchronize()

    def device(self, device: object) -> nullcontext[None]:
        return nullcontext()


class _Guard(backend_registration._DummyDeviceGuard):
    """Torch calls `type_` from C++ destructors, where a pending exception aborts the process."""

    set_aside: BaseException | None = None
    _raise_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what is pending

    def type_(self) -> Any:
        try:
            _Guard._raise_pending()
        except BaseException as error:
            _Guard.set_aside = error
        return _C._autograd.DeviceType.PrivateUse1


def _kernel(emulator: Emulator, op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return emulator.run(op, name, *args, **kwargs)
    except Exception as error:
        if _C._current_graph_task_id() >= 0:  # Python may drop it before the guard can take it
            _Guard.set_aside = error
        raise


def _backward_raising_what_was_set_aside(run: Any, *args: Any, **kwargs: Any) -> Any:
    _Guard.set_aside = None
    try:
        return run(*args, **kwargs)
    except SystemError:
        error, _Guard.set_aside = _Guard.set_aside, None
        if error is None:
            raise
        raise error from None


def _new_storage(emulator: Emulator, kind: Any, *args: Any, **kwargs: Any) -> Any:
    """The device has no allocator, so torch's own constructor would crash in deepcopy."""
    if torch.device(kwargs.get("device") or "cpu").type != emulator.personality.device_type:
        return _C.StorageBase.__new__(kind, *args, **kwargs)
    host = torch.empty(args[0] if args else 0, dtype=torch.uint8, device="cpu")
    return memory.device_alias(host).untyped_storage()


def _autocast(emulator: Emulator, op: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(emulator.personality.device_type)
    cast = [x.to(dtype) if emulator.owns(x) and x.dtype == torch.float32 else x for x in args]
    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)):
        return op(*cast, **kwargs)


def _register_kernels(emulator: Emulator, library: Any) -> None:
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name == "_fused_sdp_choice":
            continue
        wanted = name in _WHOLE_OPS or has_kernel(qualified, "CPU")
        decomposes = has_kernel(qualified, "CompositeImplicitAutograd") and name != "silu_backward"
        if wanted and not decomposes:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if name == "_efficientzerotensor":  # the CPU's has no memory to share
                library.impl(
                    op, partial(emulator.run, torch.ops.aten.zeros.default, name), "PrivateUse1"
                )
            elif name in _METADATA_OPS:
                library.impl(op, partial(op.redispatch, memory.CPU_KEYS), "PrivateUse1")
            else:
                library.impl(op, partial(_kernel, emulator, op, name), "PrivateUse1")


def register(emulator: Emulator) -> None:
    taken_by = _C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise DeviceUnavailableError(
            f"the emulator needs torch's one plug-in slot, which {taken_by} holds",
            "Run it without that plug-in, with TORCH_DEVICE_BACKEND_AUTOLOAD=0 if it loads itself",
        )
    backend_registration._setup_privateuseone_for_python_backend(
        emulator.personality.device_type, backend_module=_Module(emulator), device_guard=_Guard()
    )
    autograd: Any = torch.autograd
    autograd.set_multithreading_enabled(False)
    autograd._engine_run_backward = partial(
        _backward_raising_what_was_set_aside, autograd._engine_run_backward
    )
    torch.UntypedStorage.__new__ = staticmethod(partial(_new_storage, emulator))  # type: ignore[method-assign]

    library: Any = torch.library
    aten, everything = library.Library("aten", "IMPL"), library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    _register_kernels(emulator, aten)
    kernels = dict(fused.RECURRENT)
    if emulator.personality.whole_linear:
        kernels |= {"linear": functional.linear, "linear_backward": linear_backward}
    if emulator.personality.fused_attention:
        kernels |= fused.ATTENTION
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            aten.impl("scaled_dot_product_attention", fused.choose_attention, key)
    for name, kernel in kernels.items():
        aten.impl(name, partial(_kernel, emulator, kernel, name), "PrivateUse1")
    everything.fallback(library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_OPS if emulator.personality.autocast else ():
        op = getattr(torch.ops.aten, name).default
        aten.impl(op, partial(_autocast, emulator, op), "AutocastPrivateUse1")
