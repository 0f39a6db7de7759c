"""Ways to lay a tensor out in a larger buffer. Host and device take the same view."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.sweeps.draws import Shape

# Fills the cells around a view, so that reading one shows and writing one is noticed.
GUARD = 77


def guards(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.full(shape, GUARD, dtype=dtype)


class Layout(NamedTuple):
    buffer_shape: Callable[[Shape], Shape]
    view: Callable[[Tensor, Shape], Tensor]
    least_dims: int = 1
    repeats: bool = False  # its elements share their memory

    def buffer(self, values: Tensor) -> Tensor:
        """A contiguous buffer whose view holds `values`, as far as the layout can."""
        shape = tuple(values.shape)
        if self is CONTIGUOUS:
            return values.contiguous()
        if self.repeats:
            return values[tuple(map(slice, self.buffer_shape(shape)))].contiguous()
        buffer = guards(self.buffer_shape(shape), values.dtype)
        self.view(buffer, shape).copy_(values)
        return buffer


CONTIGUOUS = Layout(lambda shape: shape, lambda buffer, shape: buffer, 0)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[: axis % len(shape)], size, *shape[axis % len(shape) + 1 :])


def _transposed(first: int, second: int, least_dims: int) -> Layout:
    return Layout(
        lambda shape: _resized(_resized(shape, first, shape[second]), second, shape[first]),
        lambda buffer, shape: buffer.transpose(first, second),
        least_dims,
    )


def _narrowed(axis: int, before: int, after: int, least_dims: int = 1) -> Layout:
    return Layout(
        lambda shape: _resized(shape, axis, before + shape[axis] + after),
        lambda buffer, shape: buffer.narrow(axis, before, shape[axis]),
        least_dims,
    )


def _broadcast(axis: int, least_dims: int = 1) -> Layout:
    return Layout(
        lambda shape: _resized(shape, axis, 1),
        lambda buffer, shape: buffer.expand(shape),
        least_dims,
        repeats=True,
    )


LAYOUTS = {
    "contiguous": CONTIGUOUS,
    "transposed": _transposed(-2, -1, least_dims=2),
    "batch-second": _transposed(0, 1, least_dims=3),
    "heads-inside": _transposed(1, 2, least_dims=4),  # as attention's projections leave them
    "reversed-axes": Layout(
        lambda shape: shape[::-1],
        lambda buffer, shape: buffer.permute(*reversed(range(len(shape)))),
        least_dims=2,
    ),
    "sliced": Layout(
        lambda shape: (*shape[:-1], 2 * shape[-1]), lambda buffer, shape: buffer[..., 1::2]
    ),
    "every-other-row": Layout(
        lambda shape: (2 * shape[0], *shape[1:]), lambda buffer, shape: buffer[1::2], least_dims=2
    ),
    "padded-rows": _narrowed(-1, 1, 2),
    "last-channels": _narrowed(1, 4, 0, least_dims=2),
    "first-rows": _narrowed(-2, 0, 3, least_dims=4),  # as of a cache that is not yet full
    # Contiguous, but not at the start of its storage and not aligned.
    "offset": Layout(
        lambda shape: (torch.Size(shape).numel() + 2,),
        lambda buffer, shape: buffer[1:-1].view(shape),
        least_dims=0,
    ),
    "broadcast": _broadcast(0),
    "broadcast-columns": _broadcast(-1, least_dims=2),
    # Of a complex tensor, whose memory then holds the conjugates of its values.
    "conjugated": Layout(lambda shape: shape, lambda buffer, shape: buffer.conj(), least_dims=0),
    "channels-last": Layout(
        lambda shape: (shape[0], *shape[2:], shape[1]),
        lambda buffer, shape: buffer.permute(0, -1, *range(1, len(shape) - 1)),
        least_dims=4,
    ),
}
# In these, operands share one buffer: side by side along the last axis, as a fused projection
# leaves query, key and value; or one after the other, as flattened parameters lie.
SHARED = ("chunks", "packed")
# For the workload, which has neither images nor attention.
OF_MATRICES = (
    *("contiguous", "transposed", "reversed-axes", "sliced"),
    *("padded-rows", "offset", "broadcast"),
)
