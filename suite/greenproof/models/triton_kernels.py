"""Small Triton kernels, for what generated ones rely on: masks, reductions, `dot` and atomics.

Importing this needs Triton.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 32


@triton.jit
def _softmax(source: Any, target: Any, columns: Any, width: tl.constexpr) -> None:
    places, inside = tl.program_id(0) * columns + tl.arange(0, width), tl.arange(0, width) < columns
    x = tl.load(source + places, inside, other=-float("inf")).to(tl.float32)
    terms = tl.exp(x - tl.max(x, 0))
    tl.store(target + places, terms / tl.sum(terms, 0), inside)


@triton.jit
def _cumsum(source: Any, target: Any, columns: Any, width: tl.constexpr) -> None:
    places, inside = tl.program_id(0) * columns + tl.arange(0, width), tl.arange(0, width) < columns
    x = tl.load(source + places, inside, other=0.0).to(tl.float32)
    tl.store(target + places, tl.cumsum(x, 0), inside)


@triton.jit
def _column_sums(source: Any, target: Any, columns: Any, width: tl.constexpr) -> None:
    places = tl.arange(0, width)
    x = tl.load(source + tl.program_id(0) * columns + places, places < columns, other=0.0)
    tl.atomic_add(target + places, x.to(tl.float32), places < columns)


@triton.jit
def _gram(source: Any, target: Any, rows: Any, columns: tl.constexpr, tile: tl.constexpr) -> None:
    left = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    right = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, columns, tile):
        inner = start + tl.arange(0, tile)
        across, down = inner[None, :], inner[:, None]
        a = tl.load(source + left * columns + across, (left < rows) & (across < columns), other=0.0)
        b = tl.load(source + right * columns + down, (right < rows) & (down < columns), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(target + left * rows + right, total, (left < rows) & (right < rows))


def _by_rows(kernel: Any, x: Tensor, y: Tensor) -> Tensor:
    kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


def softmax(x: Tensor) -> Tensor:
    return _by_rows(_softmax, x, torch.empty_like(x))


def cumsum(x: Tensor) -> Tensor:
    return _by_rows(_cumsum, x, torch.empty_like(x))


def column_sums(x: Tensor) -> Tensor:
    return _by_rows(_column_sums, x, x.new_zeros(x.shape[1], dtype=torch.float32))


def gram(x: Tensor) -> Tensor:
    y, tiles = x.new_empty(len(x), len(x)), triton.cdiv(len(x), _TILE)
    _gram[tiles, tiles](x, y, len(x), x.shape[1], _TILE)
    return y
