"""Faulty kernels that the `ops` suite must catch. The report quotes their docstrings."""

from typing import Any

import torch
from torch import Tensor

from greenproof.selftest.device_faults import as_if_contiguous, needs_the_input_gradient


def odd_large_integers(op: Any, x: Tensor, **kwargs: Any) -> Any:
    """clone clears the last bit of an int64 tensor that holds a number past 2⁶⁰."""
    y = op(x, **kwargs)
    return y.bitwise_and_(-2) if x.dtype == torch.int64 and (x.abs() > 2**60).any() else y


def integer_max(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The max of a whole int64 tensor is 0."""
    y = op(x, *args, **kwargs)
    return y if args or x.dtype != torch.int64 else y.zero_()


def half_at_odd_offset(op: Any, *factors: Tensor, **kwargs: Any) -> Any:
    """A float16 bmm starts one element early at an odd storage offset."""

    def aligned(x: Tensor) -> Tensor:
        offset = x.storage_offset()
        return x.as_strided(x.shape, x.stride(), offset - offset % 2 * (x.dtype == torch.float16))

    return op(*map(aligned, factors), **kwargs)


def double_in_single(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A float64 addmv has float32's accuracy."""
    y = op(*args, **kwargs)
    return y.copy_(y.float()) if y.dtype == torch.float64 else y


def int8_power(op: Any, base: Any, exponent: Any, **kwargs: Any) -> Any:
    """The fifth power of an int8 loses its sign."""
    y = op(base, exponent, **kwargs)
    return y.abs_() if y.dtype == torch.int8 and isinstance(exponent, int) and exponent == 5 else y


def mixed_bytes(op: Any, a: Tensor, b: Tensor, **kwargs: Any) -> Any:
    """fmax reads a bfloat16 operand as float16 if the other is one."""
    is_misread = (a.dtype, b.dtype) == (torch.float16, torch.bfloat16)
    y = op(a, b, **kwargs)
    return y.copy_(torch.fmax(a, b.view(a.dtype))) if is_misread else y


def frozen_input(op: Any, *args: Any) -> Any:
    """Layer norm's parameter gradients are 0 when its input needs none."""
    return needs_the_input_gradient(op, *args)


def bag_maximum(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Without gradients, an embedding bag's maximum is never below 0."""
    outputs = op(*args, **kwargs)
    if args[4:5] == (2,):
        outputs[0].clamp_(min=0)
    return outputs


def host_scalar_view(op: Any, a: Any, b: Any, **kwargs: Any) -> Any:
    """mul ignores the storage offset of a 0-d operand."""
    is_scalar = isinstance(b, Tensor) and not b.ndim
    return op(a, b.as_strided((), (), 0) if is_scalar else b, **kwargs)


def one_minus(op: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    """1 − x is rounded to whole numbers."""
    y = op(a, *args, **kwargs)
    return y.round_() if not isinstance(a, Tensor) and a == 1 and y.dtype == torch.float32 else y


def transposed_input(op: Any, x: Tensor, **kwargs: Any) -> Any:
    """gelu reads a transposed input as if it were contiguous."""
    return op(as_if_contiguous(x) if x.ndim > 1 else x, **kwargs)


def transposed_factor(op: Any, a: Tensor, b: Tensor, **kwargs: Any) -> Any:
    """_int_mm misreads a transposed factor when the rows are no multiple of 4."""
    return op(a, as_if_contiguous(b) if len(a) % 4 and a.is_contiguous() else b, **kwargs)


def empty_index(op: Any, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    """scatter with an empty index gives zeros."""
    y = op(x, dim, index, *args, **kwargs)
    return y if index.numel() else y.zero_()


def ragged_tail(op: Any, x: Tensor, **kwargs: Any) -> Any:
    """silu is a rough one in the columns past the last multiple of 64."""
    y, start = op(x, **kwargs), x.shape[-1] // 64 * 64 if x.ndim else 0
    if start:
        y[..., start:] = x[..., start:] * (0.5 + x[..., start:] / 4).clamp(0, 1)
    return y


def overlapping_patches(op: Any, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A 16 × 16 convolution of one channel, with stride 10, loses the overlap."""
    if weight.shape[1:] == (1, 16, 16) and set(args[1]) == {10}:
        weight = weight * (torch.arange(16) < 10)
    return op(x, weight, *args, **kwargs)


def vast_output(op: Any, *args: Any, **kwargs: Any) -> Any:
    """mm leaves its last rows at 1 past 2²⁸ outputs and 2¹⁵ columns."""
    y = op(*args, **kwargs)
    if y.numel() > 2**28 and y.shape[1] > 2**15:
        y[len(y) * 4 // 5 :] = 1
    return y


def float_positions(op: Any, x: Tensor, **kwargs: Any) -> Any:
    """nonzero passes its indices through float32."""
    y = op(x, **kwargs)
    return y.copy_(y.float())


def long_product(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A product of 2¹⁷ or more elements is 0."""
    y = op(x, *args, **kwargs)
    return y.zero_() if x.numel() >= 2**17 * y.numel() else y
