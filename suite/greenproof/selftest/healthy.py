"""Kernels that are correct and unlike the CPU's. The suite must accept every one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenfit import devices
from greenproof.emulator.device import Interceptor
from greenproof.numerics import tf32
from greenproof.selftest.device_faults import on_inputs, on_result


def _running_product(a: Tensor, b: Tensor) -> Tensor:
    left, right = a.numpy(), b.numpy()
    with np.errstate(all="ignore"):
        if left.ndim == 2 and left.size and len(left) * right.shape[1] <= 256:
            terms = left[:, None, :] * right.T[None]
            return torch.from_numpy(np.add.accumulate(terms, axis=-1)[..., -1])
    total = torch.zeros(*a.shape[:-1], b.shape[-1])
    columns, rows = a.movedim(-1, 0).unsqueeze(-1), b.movedim(-2, 0).unsqueeze(-2)
    for column, row in zip(columns.contiguous(), rows.contiguous(), strict=True):
        total.addcmul_(column, row)
    return total


def _tiled_product(a: Tensor, b: Tensor) -> Tensor:
    """Split in four along the inner axis, each part summed backwards."""
    parts = zip(a.flip(-1).chunk(4, -1), b.flip(-2).chunk(4, -2), strict=True)
    return torch.stack([left @ right for left, right in parts]).sum(0)


def _products(multiply: Callable[[Tensor, Tensor], Tensor]) -> dict[str, Interceptor]:
    def addmm(op: Any, *args: Tensor, beta: float = 1, alpha: float = 1, **out: Tensor) -> Any:
        def change(y: Tensor, c: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return alpha * multiply(a, b) + (beta * c if beta else 0)

        return on_result(change)(op, *args, beta=beta, alpha=alpha, **out)

    product = on_result(lambda y, a, b: multiply(a, b))
    return {"mm": product, "bmm": product, "addmm": addmm}


def _running_sum(y: Tensor, x: Tensor, axes: list[int] | None = None, *_: object) -> Tensor:
    if x.numel() <= 1:
        return y if not x.numel() else x.float().reshape(y.shape)
    summed = list(axes or range(x.ndim))
    terms = x.float().movedim(summed, list(range(len(summed)))).reshape(-1, y.numel())
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.add.accumulate(terms.numpy())[-1]).view(y.shape)


def _running_mean(y: Tensor, x: Tensor, *axes: Any) -> Tensor:
    return _running_sum(y, x, *axes) / (x.numel() / y.numel()) if x.numel() else y


def running_sums() -> dict[str, Interceptor]:
    return _products(_running_product) | {
        "sum": on_result(_running_sum),
        "mean": on_result(_running_mean),
    }


def tiled_sums() -> dict[str, Interceptor]:
    return _products(_tiled_product)


def products_of_22_bits() -> dict[str, Interceptor]:
    def cut(x: Tensor) -> Tensor:
        return (x.view(torch.int32) & ~3).view(torch.float32)

    return _products(lambda a, b: cut(a) @ cut(b))


def reduced_unless_switched_off(vendor: devices.Vendor) -> dict[str, Interceptor]:
    """As on an NPU or MLU whose reduced mode is on, and has a switch of the vendor's own."""
    is_reduced = [True]

    @contextmanager
    def full_precision() -> Iterator[None]:
        is_reduced.append(False)
        try:
            yield
        finally:
            is_reduced.pop()

    vendor.full_precision = full_precision  # type: ignore[method-assign]
    product = on_inputs(lambda x: tf32.keep_mantissa_bits(x) if is_reduced[-1] else x)
    return dict.fromkeys(("mm", "bmm", "addmm"), product)


def elementary_functions_off() -> dict[str, Interceptor]:
    def off(y: Tensor, *_: Any) -> Tensor:
        bits = y.view(torch.int32)
        moved = (bits + torch.tensor([-2, -1, 1, 2], dtype=torch.int32)[bits.long() % 4]).view(
            y.dtype
        )
        return torch.where((y.abs() > 1e-37) & (y.abs() < 1e38), moved, y)

    names = ("exp", "exp2", "log", "log1p", "cos", "sin", "sigmoid", "silu", "sqrt", "reciprocal")
    return dict.fromkeys(names, on_result(off))
