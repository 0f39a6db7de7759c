"""A dispatch mode that also works on tracing runtimes."""

import re
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenfit.devices import Vendor
from greenproof.numerics import tf32
from greenproof.ops.call import Call, base_name

_C: Any = torch._C
COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class Watcher(TorchDispatchMode):
    """Sees each op, in the backward pass too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def handle(self, call: Call) -> Any:
        """Return `proceed(call)`, with whatever is to be done around it."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(Call(op, args, kwargs or {}))


def proceed(call: Call) -> Any:
    if "device" not in call.kwargs or any(not tensor.is_cpu for tensor in call.tensors):
        return call.op(*call.args, **call.kwargs)
    # A mode runs with functionalization off, and a lazy or XLA tensor born so can have no views.
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        return call.op(*call.args, **call.kwargs)


@cache
def tensor_positions(op: Any) -> list[int]:
    """Of the arguments for which the op takes a tensor and refuses a number."""
    if not hasattr(op, "_schema") or _C._should_allow_numbers_as_tensors(op._opname):
        return []
    arguments = enumerate(op._schema.arguments)
    return [i for i, a in arguments if isinstance(a.type, torch.TensorType) and not a.kwarg_only]


def numbers_as_tensors(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher unwraps a number that stands for a tensor, and few ops wrap it again."""

    def wrapped(number: float) -> torch.Tensor:
        other = next((each for each in args if isinstance(each, torch.Tensor)), None)
        if other is not None:
            return torch.tensor(number, dtype=torch.result_type(other, number), device="cpu")
        dtype = torch.float64 if isinstance(number, float) else None
        return torch.tensor(number, dtype=dtype, device="cpu")

    positions = tensor_positions(op)
    return tuple(
        wrapped(each) if isinstance(each, int | float) and i in positions else each
        for i, each in enumerate(args)
    )


# These touch sizes, memory, streams or a library's private state, and give no value to judge.
_BOOKKEEPING = """
    _assert_async _assert_scalar _assert_tensor_metadata _cudnn_init_dropout_state
    _cudnn_rnn_flatten_weight _efficientzerotensor _fused_sdp_choice
    _has_compatible_shallow_copy_type _linalg_check_errors _pin_memory _unsafe_view
    _use_cudnn_ctc_loss _use_miopen_ctc_loss empty empty_like empty_permuted empty_strided is_pinned
    is_same_size is_set_to new_empty new_empty_strided record_stream resize resize_as set
    unsafe_split unsafe_split_with_sizes
"""
# By a whole word of its name, or cummax and bilinear interpolation would pass for products.
_PRODUCT = re.compile(
    r"(^|_)((add|badd)?b?mm|(add)?mv|linear|attention|transformer|linalg|cholesky|[cp]?dist)(_|$)|::"
)


@cache
def computes(op: Any) -> bool:
    if op.namespace in ("prim", "profiler") or base_name(op) in _BOOKKEEPING.split():
        return False
    return not (op.is_view or torch.Tag.inplace_view in op.tags)


@cache
def is_composite(op: Any, device_type: str) -> bool:
    """Whether torch takes the op apart into others, and the device has no kernel for it."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    if not (_C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), COMPOSITE)):
        return False
    keys = _C._dispatch_key_for_device(device_type), "CompositeExplicitAutograd"
    return not any(has_kernel(op.name(), key) for key in keys)


@cache
def kind_of_product(op: Any) -> str | None:
    name = base_name(op)
    if "convolution" in name:
        return "conv"
    if "rnn" in name:
        return "rnn"
    return "matmul" if _PRODUCT.search(name) else None


def operand_roundoff(call: Call, vendor: Vendor) -> float:
    """How far TF32 or the like may cut the operands of the products in a call that runs now."""
    if not (kind := kind_of_product(call.op)):
        return 0.0
    if call.main_type != "float16":
        return tf32.operand_roundoff(vendor, kind)
    if "attention" in base_name(call.op):  # whose fused kernels use no BLAS
        return 0.0
    is_backward = "backward" in base_name(call.op) or _C._current_autograd_node() is not None
    return tf32.BFLOAT16_CUT * vendor.float16_through_bfloat16(kind, is_backward=is_backward)
