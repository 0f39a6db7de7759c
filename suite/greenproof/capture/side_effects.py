"""What a call may do to memory, beside giving its results."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import without_modes
from greenproof.limits.schema import tensors_in
from greenproof.numerics.measure import same_bits
from greenproof.support import signals

_C: Any = torch._C
PADDING = 112  # which every type holds
SHARES_ITS_INPUT = "gives its result in an input's memory"


def _positions(x: Tensor) -> Tensor:
    """Of its elements, in their storage."""
    positions = torch.tensor(x.storage_offset(), device=HOST)
    for size, stride in zip(x.shape, x.stride(), strict=True):
        positions = positions[..., None] + stride * torch.arange(size, device=HOST)
    return positions


def share_elements(a: Tensor, b: Tensor) -> bool:
    """As two columns of one matrix do not. Where the layout cannot tell, any two views do."""
    if a is b or not _C._is_alias_of(a, b):
        return a is b
    if copies.capacity(a) is None or a.element_size() != b.element_size():
        return True
    return copies.overlap(a, b) and bool(torch.isin(_positions(a), _positions(b)).any())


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


def _returns_a_view(call: Call, result: object) -> bool:
    first = [y for y in tensors_in(result)[:1] if y.numel() and copies.capacity(y)]
    return any(_C._has_storage(x) and _C._is_alias_of(y, x) for y in first for x in call.tensors)


def shares_its_input(call: Call, before: Call, result: object) -> bool:
    """A later write to the one would change the other. Some ops do so on the host too."""
    is_new = call.op.namespace == "aten" and not (call.op.is_view or call.written)
    if not (is_new and _returns_a_view(call, result)):
        return False
    may_be_meant = call.is_random or call.op.has_kernel_for_dispatch_key(
        _C.DispatchKey.CompositeImplicitAutograd
    )
    with signals.suppress(Exception), without_modes():  # the host may lack the op
        return not (may_be_meant or _returns_a_view(before, before.run()))
    return False


class Gaps:
    """The memory between and around operands on the host. It is filled, so that a write shows."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._gaps = tensors, [*self._find(tensors)]
        for position, gaps in self._gaps:
            buffer = copies.storage_of(tensors[position])
            buffer.copy_(torch.full_like(buffer, PADDING).where(gaps, buffer))

    @staticmethod
    def _find(tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """For each buffer, a tensor's position, and where none of the tensors lies."""
        buffers: dict[object, tuple[int, Tensor]] = {}
        for position, x in enumerate(tensors):
            everywhere = torch.ones(len(copies.storage_of(x)), dtype=torch.bool, device=HOST)
            _, gaps = buffers.setdefault(copies.storage_key(x), (position, everywhere))
            gaps.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(False)
        return (each for each in buffers.values() if each[1].any())

    def damage(self, uploaded: Sequence[Tensor]) -> str | None:
        """What a call has done to them in these copies of the operands."""
        for position, gaps in self._gaps:
            x, original = uploaded[position].detach(), self._tensors[position]
            before = copies.storage_of(original)
            # Or it is a copy, or was resized.
            if copies.capacity(x) == len(before) and x.shape == original.shape:
                after = (x.conj() if x.is_conj() else x).as_strided(before.shape, (1,), 0).to(HOST)
                if not same_bits(after[gaps], before[gaps]):
                    return f"wrote outside its input {position}, between its elements or beside it"
        return None
