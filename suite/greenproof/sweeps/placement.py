"""Puts a call's operands into buffers, so that host and device take the same views of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from greenproof.capture.call import HOST, Call
from greenproof.numerics.measure import same_bits
from greenproof.sweeps.draws import Draw, Shape
from greenproof.sweeps.layouts import CONTIGUOUS, LAYOUTS, SHARED, Layout, guards

View = Callable[[Tensor], Tensor]


_ALIGNMENT = 16  # elements
_SMALL, _SLACK = 2**12, 8  # an output of up to this size is followed by so many times it in guards


def _laid_out(layout: Layout, shape: Shape, head: torch.Size | None, buffer: Tensor) -> Tensor:
    return layout.view(buffer if head is None else buffer[: head.numel()].view(head), shape)


def _piece(start: int, stop: int, shape: Shape | None, buffer: Tensor) -> Tensor:
    piece = buffer[..., start:stop]
    return piece if shape is None else piece.view(shape)


class Placement:
    """`layouts` names one for each operand, and the last serves the rest.

    What the op writes to counts first, so that it is the operand that a sweep singles out. A
    structured operand, such as a triangular factor, cannot have its rows repeated. With
    `is_aligned`, operands that share a buffer start where fused kernels need them to.
    """

    def __init__(
        self,
        call: Call,
        draw: Draw,
        layouts: Sequence[str],
        *,
        is_structured: bool = False,
        is_aligned: bool = False,
    ) -> None:
        self._call, self._mirrors, self._host_ids = call, draw.mirrors, draw.host_ids
        self.layouts, self.is_aligned = layouts, is_aligned
        self._views: dict[int, tuple[int, View]] = {}  # by an operand's id
        self._staying: set[int] = set()  # the buffers that are not uploaded
        self.buffers: list[Tensor] = []  # on the host, and never written
        self.has_a_layout = False  # some operand could take the one that it was given

        written = self._written = {id(tensor) for tensor in call.written}
        operands = {id(t): t for t in call.tensors if id(t) not in draw.mirrors}.values()
        shared: dict[tuple[str, object], list[Tensor]] = defaultdict(list)
        for position, tensor in enumerate(sorted(operands, key=lambda t: id(t) not in written)):
            name = layouts[min(position, len(layouts) - 1)]
            if id(tensor) in draw.host_ids:
                self._staying.add(len(self.buffers))
                self._place(tensor, "offset")
            elif id(tensor) in draw.fixed_layouts:
                self._place(tensor, draw.fixed_layouts[id(tensor)])
            elif name.startswith("broadcast") and (is_structured or id(tensor) in written):
                self._place(tensor, "contiguous")
            elif name in SHARED and tensor.ndim:
                rows = tensor.shape[:-1] if name == "chunks" else None
                shared[name, (tensor.dtype, rows)].append(tensor)
            else:
                self.has_a_layout |= self._place(tensor, "offset" if name in SHARED else name)
        for (name, _), tensors in shared.items():
            self._share(tensors, is_flat=name == "packed", gap=_ALIGNMENT if is_aligned else 1)

    @cached_property
    def on_host(self) -> Call:
        call = self.call_on(self.buffers, HOST)
        stay = (i for i, t in enumerate(self._call.tensors) if id(t) in self._host_ids)
        call.on_host = frozenset(stay)
        return call

    def _place(self, tensor: Tensor, name: str) -> bool:
        layout = LAYOUTS[name] if tensor.ndim >= LAYOUTS[name].least_dims else CONTIGUOUS
        shape, buffer = tuple(tensor.shape), layout.buffer(tensor)
        view: View = partial(_laid_out, layout, shape, None)
        if id(tensor) in self._written and layout is not CONTIGUOUS and buffer.numel() <= _SMALL:
            # A kernel that mistakes the strides must not reach the rest of the process's memory.
            guard = guards([_SLACK * buffer.numel()], buffer.dtype)
            view = partial(_laid_out, layout, shape, buffer.shape)
            buffer = torch.cat([buffer.flatten(), guard])
        self._views[id(tensor)] = len(self.buffers), view
        self.buffers.append(buffer)
        return layout is not CONTIGUOUS and tensor.ndim > 0

    def _share(self, tensors: list[Tensor], *, is_flat: bool, gap: int) -> None:
        leading = () if is_flat else tensors[0].shape[:-1]
        guard = guards((*leading, 1), tensors[0].dtype)
        pieces, start = [guard] * gap, gap
        for tensor in tensors:
            pieces.append(tensor.flatten() if is_flat else tensor)
            stop, shape = start + pieces[-1].shape[-1], tuple(tensor.shape) if is_flat else None
            self._views[id(tensor)] = len(self.buffers), partial(_piece, start, stop, shape)
            # Unless they must be aligned, none of the flat ones is.
            start = stop | is_flat if gap == 1 else stop + -stop % gap
            pieces += [guard] * (start - stop)
        self.buffers.append(torch.cat([*pieces, *[guard] * gap], -1).contiguous())
        self.has_a_layout = True

    def upload(self, device: torch.device) -> list[Tensor]:
        places = (HOST if i in self._staying else device for i in range(len(self.buffers)))
        return [each.to(to, copy=True) for each, to in zip(self.buffers, places, strict=True)]

    def call_on(self, buffers: Sequence[Tensor], device: torch.device) -> Call:
        views = {key: view(buffers[index]) for key, (index, view) in self._views.items()}
        views |= {key: views[id(source)].mT for key, source in self._mirrors.items()}
        return self._call.map(lambda tensor: views[id(tensor)], device)

    def damage(self, after: Sequence[Tensor]) -> str | None:
        """What a call did to its buffers beside its outputs. `after` has them on the host."""
        if any(now.shape != old.shape for now, old in zip(after, self.buffers, strict=True)):
            return "changed the shape of an operand"
        restored, written = list(after), [self._views[id(t)] for t in self._call.written]
        for index, view in written:
            restored[index] = restored[index].clone()
            view(restored[index]).copy_(view(self.buffers[index]))
        for index, buffer in enumerate(self.buffers):
            if not same_bits(restored[index], buffer):
                return "wrote outside its output" if index in dict(written) else "changed an input"
        return None
