"""True float32 matrix products, whatever the caller or the vendor has switched on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from greenfit.devices import vendor_of
from greenfit.devices.switches import matmul_precision, vendor_full_precision, without_autocast

__all__ = ["exact_matmul", "full_precision", "matmul_precision", "without_autocast"]


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    with (
        matmul_precision(tf32=False),
        vendor_full_precision(vendor_of(device)),
        without_autocast(device),
    ):
        yield


class _ExactMatmul(torch.autograd.Function):
    """A context around the forward pass would not reach the backward pass."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        with full_precision(left.device):
            return left @ right

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        needs_left, needs_right = ctx.needs_input_grad
        return (
            exact_matmul(gradient, right.T) if needs_left else None,
            exact_matmul(left.T, gradient) if needs_right else None,
        )


def exact_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices in true float32, forward and backward."""
    product: Tensor = _ExactMatmul.apply(left, right)  # type: ignore[no-untyped-call]
    return product
