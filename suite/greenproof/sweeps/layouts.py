"""Ways to lay a tensor out in a larger buffer. Host and device take the same view."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.sweeps.draws import Shape

# Fills the cells around a view, so that reading one shows and writing one is noticed.
GUARD = 77


class Layout(NamedTuple):
    buffer_shape: Callable[[Shape], Shape]
    view: Callable[[Tensor, Shape], Tensor]
    least_dims: int = 1

    def buffer(self, values: Tensor) -> Tensor:
        """A contiguous buffer whose view holds `values`, as far as the layout can."""
        shape = tuple(values.shape)
        if self is CONTIGUOUS:
            return values.contiguous()
        if self is LAYOUTS["broadcast"]:
            return values[:1].contiguous()
        buffer = torch.full(self.buffer_shape(shape), GUARD).to(values.dtype)
        self.view(buffer, shape).copy_(values)
        return buffer


CONTIGUOUS = Layout(lambda shape: shape, lambda buffer, shape: buffer, 0)

LAYOUTS = {
    "contiguous": CONTIGUOUS,
    "transposed": Layout(
        lambda shape: (*shape[:-2], shape[-1], shape[-2]),
        lambda buffer, shape: buffer.transpose(-1, -2),
        least_dims=2,
    ),
    "reversed-axes": Layout(
        lambda shape: shape[::-1],
        lambda buffer, shape: buffer.permute(*reversed(range(len(shape)))),
        least_dims=2,
    ),
    "sliced": Layout(
        lambda shape: (*shape[:-1], 2 * shape[-1]), lambda buffer, shape: buffer[..., 1::2]
    ),
    "padded-rows": Layout(
        lambda shape: (*shape[:-1], shape[-1] + 3), lambda buffer, shape: buffer[..., 1:-2]
    ),
    # Contiguous, but not at the start of its storage and not aligned.
    "offset": Layout(
        lambda shape: (torch.Size(shape).numel() + 2,),
        lambda buffer, shape: buffer[1:-1].view(shape),
        least_dims=0,
    ),
    "broadcast": Layout(lambda shape: (1, *shape[1:]), lambda buffer, shape: buffer.expand(shape)),
    "channels-last": Layout(
        lambda shape: (shape[0], *shape[2:], shape[1]),
        lambda buffer, shape: buffer.permute(0, -1, *range(1, len(shape) - 1)),
        least_dims=4,
    ),
}
# In these, operands share one buffer: side by side along the last axis, as a fused projection
# leaves query, key and value; or one after the other, as flattened parameters lie.
SHARED = ("chunks", "packed")
