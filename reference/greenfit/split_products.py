"""Φᵀ(Φw − y) to about 48 bits, from float32 products alone (Ozaki's scheme).

Each factor is split into digits so short that their products and sums round nothing. The few small
results are put together on the host, and Φ stays where it is.
"""

import math
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from greenfit.blocks import row_blocks

Doubles = npt.NDArray[np.float64]

_EXACT_DIGITS = 6  # a last one holds the rest, and its products do round
_ROWS = 4096


def on_host(tensor: Tensor) -> Doubles:
    return tensor.cpu().numpy().astype(np.float64)


def _digits(x: Tensor, base: float) -> list[Tensor]:
    """Of numbers below 1, whose first digit has the weight 1 / base."""
    digits = []
    for _ in range(_EXACT_DIGITS):
        x = x * base
        digits.append(x.to(torch.int32).to(x.dtype))
        x = x - digits[-1]
    return [*digits, x * base]


def _product(left: Doubles, digits: list[Tensor], base: float) -> Doubles:
    """`left` times the matrix that has these digits."""
    scale = np.ldexp(1.0, np.frexp(np.abs(left).max(axis=1, keepdims=True))[1])
    stacked = torch.cat(_digits(torch.from_numpy(left / scale), base)).float().to(digits[0].device)
    weights = base ** -np.arange(1.0, len(digits) + 1)
    parts = np.stack([on_host(stacked @ digit) for digit in digits])
    parts = parts.reshape(len(digits), len(digits), len(left), -1)
    product: Doubles = scale * np.tensordot(np.outer(weights, weights), parts)
    return product


def slope(blocks: Iterable[tuple[Tensor, Tensor]], weights: Doubles) -> Doubles:
    total = np.zeros_like(weights.T)
    for features, targets in blocks:
        for phi, y in zip(row_blocks(features, _ROWS), row_blocks(targets, _ROWS), strict=True):
            base = 2.0 ** ((24 - math.ceil(math.log2(max(phi.shape)))) // 2)
            scale = math.ldexp(1, math.frexp(float(phi.abs().max().cpu()))[1])
            digits = _digits(phi / scale, base)
            fitted = scale * _product(weights.T, [digit.T for digit in digits], base)
            total += scale * _product(fitted - on_host(y).T, digits, base)
    return total.T
