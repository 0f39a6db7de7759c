"""Copies of a call's operands, between the device and the host, that keep their layout.

Kernels choose their path by strides and alignment, so a call that is run again must have the same.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import proceed
from greenproof.limits.schema import Outputs
from greenproof.numerics.measure import same_bits
from greenproof.support import resources

_C: Any = torch._C
_ALIGNMENT = 64  # elements
_COPIES = 3  # on the host at once: as downloaded, as laid out, and a result of that size
_MOST_SHARING = 8  # operands, above which none is searched for shared memory


def capacity(tensor: Tensor) -> int | None:
    """Of its storage, in elements. A tracing runtime's tensor never has memory of its own."""
    if not _C._has_storage(tensor) or torch._is_functional_tensor(tensor):
        return None
    return int(tensor.untyped_storage().nbytes()) // tensor.element_size()


def is_freed(tensor: Tensor) -> bool:
    """As FSDP leaves a parameter."""
    return bool(tensor.numel()) and capacity(tensor) == 0


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _shortened(gap: int) -> int:
    """Keeps a gap's alignment, and whether there is one."""
    return min(gap, _ALIGNMENT + gap % _ALIGNMENT)


def _conjugated_as(like: Tensor, view: Tensor) -> Tensor:
    """A product is told to conjugate an operand as it reads it."""
    return view.conj() if like.is_conj() else view


def zeros_like(like: Tensor, shape: torch.Size) -> Tensor:
    """On the host, in the layout of a tensor that may be larger."""
    strides, extent, old_extent = list(like.stride()), 1, 1
    for axis in sorted(range(like.ndim), key=like.stride):
        if strides[axis] and like.shape[axis] > 1:
            strides[axis] = extent + _shortened(max(like.stride(axis) - old_extent, 0))
            extent = strides[axis] * shape[axis]
            old_extent = like.stride(axis) * like.shape[axis]
        elif shape != like.shape and strides[axis]:
            strides[axis] = extent
    offset = _shortened(int(like.storage_offset()))
    buffer = torch.zeros(offset + max(extent, 1), dtype=like.dtype, device=HOST)
    return _conjugated_as(like, buffer.as_strided(shape, strides, offset))


def filled(target: Tensor, values: Tensor) -> Tensor:
    if all(strides := target.stride()):
        return target.copy_(values)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    target[once].copy_(values[once])
    return target


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    """A host copy of `values`, which may be smaller than `like`, in that tensor's layout."""
    return filled(zeros_like(like, values.shape), values)


def contiguous(x: Tensor, *, must_copy: bool) -> Tensor:
    """And aligned, since torch's own kernels are not safe in every layout."""
    is_ready = x.is_contiguous() and not x.storage_offset() and 1 not in x.shape
    return x if is_ready and not must_copy else x.clone(memory_format=torch.contiguous_format)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset())


def end(tensor: Tensor) -> int:
    spans = zip(tensor.shape, tensor.stride(), strict=True)
    return _start(tensor) + 1 + sum((size - 1) * stride for size, stride in spans)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether their stretches of one storage, from the first element to the last, meet."""
    if not (a.numel() and b.numel() and _C._is_alias_of(a, b)):
        return False
    starts, ends = ([each(x) * x.element_size() for x in (a, b)] for each in (_start, end))
    return max(starts) < min(ends)


def _in_one_buffer(originals: list[Tensor], copies: dict[int, Tensor]) -> dict[int, Tensor]:
    """Operands that share their memory, as a fused projection's do, unless they lie far apart."""
    start = min(int(t.storage_offset()) for t in originals) // _ALIGNMENT * _ALIGNMENT
    extent = max(map(end, originals)) - start
    if extent > 2 * sum(t.numel() for t in originals) + _ALIGNMENT:
        return {}
    buffer, views = torch.zeros(extent, dtype=originals[0].dtype, device=HOST), {}
    for t in originals:
        view = buffer.as_strided(t.shape, t.stride(), t.storage_offset() - start)
        views[id(t)] = filled(_conjugated_as(t, view), copies[id(t)])
    # A tracing runtime reports strides that are not those of its memory.
    return views if all(same_bits(views[key], copies[key]) for key in views) else {}


def unread(call: Call) -> Tensor | None:
    """An operand that has no values, and needs none."""
    if not (call.reads_only_the_form and call.tensors):
        return None
    return x if (x := call.tensors[0]).is_meta or is_freed(x) else None


def fit_on_the_host(call: Call, times: int) -> bool:
    sizes = {id(t): t.numel() * t.element_size() for t in call.tensors}
    return times * sum(sizes.values()) <= resources.memory()


def download(call: Call, device: torch.device, earlier: Mapping[int, Tensor] | None = None) -> Call:
    """`earlier` has the values, by id, of the operands that have since been written to."""
    tensors = {id(t): t for t in call.tensors}
    if not fit_on_the_host(call, _COPIES):
        raise MemoryError
    formal = unread(call)
    copies = {
        key: zeros_like(t, t.shape)
        if t is formal
        else laid_out((earlier or {}).get(key, t).detach().to(HOST), t)
        for key, t in tensors.items()
    }
    rest = [t for t in tensors.values() if t.numel()] if len(tensors) <= _MOST_SHARING else []
    while len(rest) > 1:
        first = rest.pop()
        if others := [t for t in rest if t.dtype == first.dtype and _C._is_alias_of(t, first)]:
            copies |= _in_one_buffer([first, *others], copies)
            rest = [t for t in rest if not any(t is other for other in others)]
    copy = call.map(lambda t: copies[id(t)], HOST)
    copy.on_host = frozenset(i for i, t in enumerate(call.tensors) if t.device.type != device.type)
    copy.label = str(call)
    return copy


def on_host(outputs: Outputs) -> Outputs:
    """The judge reads float64 through NumPy, after which the program could not resize it."""

    def readable(y: Tensor) -> Tensor:
        return y.detach().to(HOST, copy=y.dtype in (torch.float64, torch.complex128))

    with _C.DisableTorchFunction():  # which would keep a subclass
        return [output if output is None else readable(output) for output in outputs]


def storage_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=HOST).set_(tensor.untyped_storage())


def storage_key(tensor: Tensor) -> tuple[int, torch.dtype]:
    """Equal for operands that are pieces of one buffer."""
    return tensor.untyped_storage()._cdata, tensor.dtype


def view_as_in(buffer: Tensor, like: Tensor) -> Tensor:
    """Of a copy of that tensor's storage."""
    view = buffer.as_strided(like.shape, like.stride(), like.storage_offset())
    return _conjugated_as(like, view)


def upload(call: Call, device: torch.device, *, must_copy: bool = False) -> Call:
    """A call on the host's operands, which running it leaves as they are."""
    if device == HOST and not (call.written or must_copy):
        return call
    stay = {id(call.tensors[position]) for position in call.on_host}
    buffers: dict[object, Tensor] = {}

    def placed(tensor: Tensor) -> Tensor:
        if (key := storage_key(tensor)) not in buffers:
            options = {"device": HOST if id(tensor) in stay else device}
            copy = Call(torch.ops.aten._to_copy.default, (storage_of(tensor),), options)
            buffers[key] = proceed(copy)
        return view_as_in(buffers[key], tensor)

    return call.map_once(placed, device)
