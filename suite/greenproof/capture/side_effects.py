"""What a call may do to memory, beside giving its results."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import proceed, without_modes
from greenproof.limits.schema import is_inexact, tensors_in
from greenproof.numerics.measure import same_bits
from greenproof.support import signals

_C: Any = torch._C
SHARES_MEMORY = "gives a result in memory that an input or another result has"
IS_NO_VIEW = "gives a copy, and should give a view"
_WITH_ADDRESSES = "cpu", "cuda", "xpu"  # elsewhere, a storage's pointer may be a handle
_LEAST_ROOM, _MOST_ROOM = 2**6, 2**16  # elements, after the end of a buffer


def _addresses(x: Tensor) -> range:
    """Of its storage's bytes, or none if they are not known."""
    is_plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not (is_plain and x.device.type in _WITH_ADDRESSES and copies.capacity(x)):
        return range(0)
    start = _C.StorageBase.data_ptr(storage := x.untyped_storage())
    return range(start, start + storage.nbytes())


def is_alias(a: Tensor, b: Tensor) -> bool:
    """Of one storage, or of two that wrap the same memory, as after NumPy or DLPack."""
    if not (_C._has_storage(a) and _C._has_storage(b)):
        return a is b
    if _C._is_alias_of(a, b):
        return True
    ours, theirs = _addresses(a), _addresses(b)
    return a.device == b.device and max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


def _positions(x: Tensor, start: int = 0) -> Tensor:
    """Of its elements in memory, if its storage starts at this byte."""
    positions = torch.tensor(start // x.element_size() + x.storage_offset(), device=HOST)
    for size, stride in zip(x.shape, x.stride(), strict=True):
        positions = positions[..., None] + stride * torch.arange(size, device=HOST)
    return positions


def share_elements(a: Tensor, b: Tensor) -> bool:
    """As two columns of one matrix do not. Where the layout cannot tell, any two views do."""
    if a is b or not is_alias(a, b):
        return a is b
    if copies.capacity(a) is None or a.element_size() != b.element_size():
        return True
    if _C._is_alias_of(a, b):
        return copies.overlap(a, b) and bool(torch.isin(_positions(a), _positions(b)).any())
    return bool(torch.isin(*(_positions(x, _addresses(x).start) for x in (a, b))).any())


def views_among(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    pairs = ((n, y, x) for n, y in enumerate(outputs) for x in inputs if y.numel())
    return {n for n, y, x in pairs if is_alias(y, x)}


def twins_among(outputs: Sequence[Tensor]) -> set[tuple[int, int]]:
    pairs = combinations(enumerate(outputs), 2)
    return {(m, n) for (m, a), (n, b) in pairs if a.numel() and share_elements(a, b)}


def changed_input(call: Call, before: Call, written: list[Tensor]) -> int | None:
    """The position of an operand that the call has changed, beside what may be `written`.

    An op's integers do not count, since some hold its state.
    """
    spared = {id(copies.unread(call)), *map(id, written)}
    for position, (now, copy) in enumerate(zip(call.tensors, before.tensors, strict=True)):
        if id(now) in spared or not (now.is_floating_point() or call.op.namespace == "function"):
            continue
        is_unchanged = same_bits(values := now.detach().to(HOST), copy) or values.equal(copy)
        if not (is_unchanged or any(share_elements(now, each) for each in written)):
            return position
    return None


def _storage(x: Tensor) -> int | None:
    """Equal for two that wrap the same memory."""
    if not x.numel():
        return None
    return _addresses(x).start or (x.untyped_storage()._cdata if copies.capacity(x) else None)


def _sharing(call: Call, result: object) -> set[tuple[int, ...]]:
    """The results that lie in an input's storage, and the pairs of them that share elements.

    Beside the first, integers do not count, since backends keep their own notes in them.
    """
    inputs = {*map(_storage, call.tensors)}
    by_storage: dict[int, list[tuple[int, Tensor]]] = {}
    for number, y in enumerate(tensors_in(result)):
        if (not number or is_inexact(y)) and (storage := _storage(y)):
            by_storage.setdefault(storage, []).append((number, y))
    found: set[tuple[int, ...]] = {
        (n,) for key in inputs if key for n, _ in by_storage.get(key, ())
    }
    pairs = (pair for group in by_storage.values() for pair in combinations(group, 2))
    return found | {(m, n) for (m, a), (n, b) in pairs if share_elements(a, b)}


@cache
def _may_give_either(op: Any) -> bool:
    """A view or a copy, as `reshape` and `dropout` do."""
    return bool(op.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd))


def _misses_a_write(before: Call, device: torch.device) -> bool:
    """Whether a view stays as it was when its base changes, whatever their storages say."""
    call = copies.upload(before, device, must_copy=True)
    view, seen = tensors_in(proceed(call))[0], []
    for value in 0, 1:
        call.tensors[0].fill_(value)
        seen.append(view.to(HOST, copy=True))
    return same_bits(*seen)


def _sharing_on_the_host(before: Call) -> set[tuple[int, ...]]:
    with without_modes():
        return _sharing(before, before.op(*before.args, **before.kwargs))


def _is_no_view(call: Call, before: Call, result: object) -> bool:
    is_a_copy = (0,) not in _sharing(call, result) and any(map(_storage, tensors_in(result)[:1]))
    is_meant = is_a_copy and (0,) in _sharing_on_the_host(before)
    return is_meant and _misses_a_write(before, call.tensors[0].device)


def _shares_memory(call: Call, before: Call, result: object) -> bool:
    found = _sharing(call, result)
    return bool(found and found - _sharing_on_the_host(before))


def wrong_aliasing(call: Call, before: Call, result: object) -> str | None:
    """A later write would change too much or too little. The host's kernel shows what is meant."""
    if call.op.namespace != "aten" or call.written or call.is_random:
        return None
    with signals.suppress(Exception):  # the host may lack the op
        if _may_give_either(call.op):
            return None
        if call.op.is_view:
            return IS_NO_VIEW if _is_no_view(call, before, result) else None
        return SHARES_MEMORY if _shares_memory(call, before, result) else None
    return None


def _padding(count: int, dtype: torch.dtype, seed: int) -> Tensor:
    """Of both signs and many sizes, so that no function or other buffer leaves all as they are."""
    draws = torch.rand(min(count, _MOST_ROOM + 1), 2, generator=torch.Generator().manual_seed(seed))
    values = (112 ** draws[:, 0]).copysign(draws[:, 1] - 0.5)  # which every type holds
    if dtype == torch.bool:
        values = values > 0
    elif not (dtype.is_floating_point or dtype.is_complex):
        values = values.abs()
    return values.to(dtype).repeat(math.ceil(count / len(values)))[:count].clone()


class Padded:
    """A call on the host, with known values between its operands' elements and after them."""

    def __init__(self, call: Call) -> None:
        buffers: dict[object, Tensor] = {}
        self._gaps: dict[object, tuple[int, Tensor]] = {}  # with the position of a tensor in it
        with without_modes():
            for position, x in enumerate(call.tensors):
                if (key := copies.storage_key(x)) not in buffers:
                    room = min(max(x.numel(), _LEAST_ROOM), _MOST_ROOM)
                    size = len(copies.storage_of(x)) + room
                    buffers[key] = _padding(size, x.dtype, position)
                    self._gaps[key] = position, torch.ones(size, dtype=torch.bool)
                copies.filled(copies.view_as_in(buffers[key], x), x)
                copies.view_as_in(self._gaps[key][1], x).fill_(False)
            self.call = call.map_once(
                lambda x: copies.view_as_in(buffers[copies.storage_key(x)], x), HOST
            )

    def damage(self, uploaded: Sequence[Tensor]) -> str | None:
        """What a call has done to the padding in these copies of the operands."""
        for position, gaps in self._gaps.values():
            x, original = uploaded[position].detach(), self.call.tensors[position]
            before = copies.storage_of(original)
            # Or it is a copy, or was resized.
            if copies.capacity(x) == len(before) and x.shape == original.shape:
                after = (x.conj() if x.is_conj() else x).as_strided(before.shape, (1,), 0).to(HOST)
                if not same_bits(after[gaps], before[gaps]):
                    return f"wrote outside its input {position}, between its elements or beside it"
        return None
