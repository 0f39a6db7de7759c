"""Products of float8, int8 and int4 operands with their scales."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits.arithmetic import IN_FORCE, Shortcut, finfo
from greenproof.limits.axes import Axis, Splits
from greenproof.limits.ball import Ball, as_ball
from greenproof.limits.budgets import SHORT_ACCUMULATOR
from greenproof.limits.formulas.products import bilinear
from greenproof.limits.registry import NoLimit, Trait, formula, primitive
from greenproof.limits.schema import Named

_QUANTISED = Trait.LINEAR_IN_FIRST | Trait.MATMUL | Trait.TRUSTS_POSITIONS
_BLOCK, _MX_BLOCK = 128, 32  # elements that share a scale
# Of `torch.nn.functional.ScalingType`:
_BY_ROW, _BY_BLOCK = 1, 5
_COLUMNS_PACKED_TOGETHER = {"AVX512": 64, "AVX2": 32}


def _scale_of(named: Named, side: str) -> tuple[Tensor, int]:
    """The scale of operand "a" or "b", and its axis that follows a's rows or b's columns."""
    scale, recipe = named[f"scale_{side}"], named.get(f"recipe_{side}")
    if recipe is None:
        return scale, int(side == "b")
    if len(scale) > 1:
        raise NoLimit("scales of two levels have no formula")
    return scale[0], int(recipe[0] == _BY_BLOCK or (recipe[0] == _BY_ROW and side == "b"))


def _unswizzled(scale: Tensor, rows: int) -> Tensor:
    """cuBLAS keeps tiles of 128 rows and 4 columns, where rows that are 32 apart lie together."""
    tiles = scale.reshape(math.ceil(rows / _BLOCK), -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)


def _scales(named: Named, side: str, rows: int, inner: int) -> Tensor:
    """For each element of a, or of b's transpose."""
    given, axis = _scale_of(named, side)
    scale, block = as_ball(given).mid, _BLOCK
    if scale.numel() == 1:
        return scale.reshape(1, 1)
    if as_ball(given).stored_as.itemsize == 1:  # microscaling
        is_cuda = IN_FORCE.get().conventions.packing == "cuda"
        is_swizzled = any(named.get(f"swizzle_{side}", [is_cuda]))
        scale = (_unswizzled(scale, rows) if is_swizzled else scale.reshape(rows, -1))[:rows]
        block, axis = _MX_BLOCK, 0
    scale = scale.movedim(axis, 0)
    scale = scale if len(scale) == rows else scale[torch.arange(rows) // _BLOCK]
    return scale if scale.shape[1] == 1 else scale[:, torch.arange(inner) // block]


def _aligned_size(x: Tensor) -> Tensor:
    """A matrix unit aligns a subnormal as it would the least normal number."""
    x = as_ball(x)
    return x.mid.abs().clamp(min=finfo(x.stored_as).tiny) * x.mid.bool()


def _rows_and_columns(op: Any, named: Named, _: object) -> Splits:
    def axis(side: str, operand: str, dim: int) -> list[Axis]:
        (scale, along), length = _scale_of(named, side), named[operand].shape[dim]
        inputs = {operand: dim} | ({"bias": -1} if dim else {})
        if scale.numel() == 1:
            return [Axis(inputs, {0: dim})]
        is_even = scale.element_size() > 1 and length / scale.shape[along] in (1, _BLOCK)
        return [Axis(inputs | {f"scale_{side}": along}, {0: dim})] if is_even else []

    return [] if "out" in named else [axis("a", "self", 0) + axis("b", "mat2", 1)]


@primitive("_scaled_mm _scaled_mm_v2", _QUANTISED | Trait.ROUNDS_ONCE, axes=_rows_and_columns)
def _scaled_product(op: Any, named: Named) -> Ball:
    a, b, arithmetic = named["self"], named["mat2"], IN_FORCE.get()
    if named.get("contraction_dim"):
        raise NoLimit("a product over other axes has no formula")
    if (of_result := named.get("scale_result")) is not None and of_result.mid != 1:
        raise NoLimit("backends differ in what they make of scale_result")
    left, right = _scales(named, "a", *a.shape), _scales(named, "b", *b.shape[::-1]).T
    y = bilinear(torch.matmul, a.mid * left, b.mid * right, named["bias"])
    if not arithmetic.admits(Shortcut.SHORT_ACCUMULATOR):
        return y
    size = (_aligned_size(a) * left.abs()) @ (_aligned_size(b) * right.abs())
    terms = a.mid.bool().double() @ b.mid.bool().double()
    # Each term is cut, and so is the sum after each group of terms that are added at once.
    return Ball(y.mid, y.radius + (2 * terms * SHORT_ACCUMULATOR * size).nan_to_num(0))


def _rows_and_features(op: Any, named: Named, _: object) -> Splits:
    features = [Axis({"mat2": 0, "scales": 0}, {0: 1})] if "scales" in named else []
    return [[Axis({"self": 0}, {0: 0}), *features]]


@formula("_weight_int8pack_mm", _QUANTISED, axes=_rows_and_features)
def _int8_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return bilinear(functional.linear, x, as_ball(weight) * scales[:, None])


def _nibbles(packed: Tensor) -> Tensor:
    """In the order of memory, with the low one of each byte first."""
    values = packed.contiguous().view(torch.uint8)
    return torch.stack([values & 15, values >> 4], -1).flatten()


def _unpacked_on_a_cpu(packed: Tensor, inner: int, packing: str) -> Tensor:
    """Each block of columns lies by rows. In a whole one, a byte has one from either half."""
    whole, blocks = _COLUMNS_PACKED_TOGETHER.get(packing), list[Tensor]()
    for block in _nibbles(packed).split((whole or 32) * inner):
        pairs = block.view(inner, -1, 2)
        blocks.append((pairs.mT if 2 * pairs.shape[1] == whole else pairs).flatten(1).T)
    return torch.cat(blocks)


def _unpacked_on_a_gpu(packed: Tensor, inner: int, packing: str) -> Tensor:
    """As the threads of a warp hold the operand of a matrix unit."""
    nibbles, (_, tiles, _, words) = _nibbles(packed), packed.shape
    if packing == "cuda":
        ordered = nibbles.view(-1, tiles, 8, 4, words, 2, 4).permute(0, 2, 1, 4, 6, 3, 5)
    elif packing == "rocm":
        ordered = nibbles.view(-1, tiles, 4, 16, words, 2, 2, 2).permute(0, 3, 1, 4, 6, 2, 7, 5)
    else:
        raise NoLimit("it is not known how this device packs its weights")
    return ordered.reshape(-1, inner)


@primitive("_weight_int4pack_mm _weight_int4pack_mm_for_cpu", _QUANTISED, axes=_rows_and_features)
def _int4_product(op: Any, named: Named) -> Ball:
    x, packed, group, scales_and_zeros = named.values()
    unpack = _unpacked_on_a_cpu if op._schema.name.endswith("cpu") else _unpacked_on_a_gpu
    levels = unpack(packed, x.shape[1], IN_FORCE.get().conventions.packing).double() - 8
    scales, zeros = scales_and_zeros.permute(2, 1, 0)[..., None].unbind()
    weight = scales * levels.unflatten(1, (-1, group)) + zeros
    return bilinear(functional.linear, x, weight.flatten(1))
