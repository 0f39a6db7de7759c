"""Float8, int8 and int4, and the grouped product of a mixture of experts.

Their kernels take few layouts and sizes, so these are the ones that CUDA's demand.
"""

import math
from typing import Any

import torch
from torch import Tensor

from greenproof.sweeps.ops.entry import Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.shapes import Shapes
from greenproof.sweeps.ops.table.arguments import Make

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz  # AMD's, up to MI300
_BLOCK, _MX_BLOCK = 128, 32
_CLAIMED = "claimed optional"

# (rows, inner, columns)
_TILES = Shapes(
    usual=((5, 32, 16), (17, 96, 48), (1, 256, 80), (48, 64, 128)),
    large=((3, 4096, 16), (129, 128, 272)),
    full=((512, 2048, 512), (2, 2**15, 32)),
)
_BLOCKS = Shapes(usual=((128, 512, 128), (256, 512, 384)), full=((512, 4096, 512),))


def _left(d: Operands) -> Tensor:
    return d.dense(d.values(*d.shape[:2]).float().to(d["_types"][0]))


def _right(d: Operands) -> Tensor:
    return d.column_major(d.values(*d.shape[1:]).float().to(d["_types"][1]))


def _scale(d: Operands, *shape: int) -> Tensor:
    return 2 ** d.uniform(-6, 0, *shape)


def _of_blocks(side: int) -> Make:
    """Along the inner axis, 128 elements share a scale; and so may 128 rows, or 128 columns."""

    def scale(d: Operands) -> Tensor:
        outer, inner = d.shape[2 * side] // d["_blocks"][side], d.shape[1] // _BLOCK
        values = _scale(d, inner, outer) if side else _scale(d, outer, inner)
        is_by_outer = (d["_blocks"][side] == 1) != bool(side)
        return d.column_major(values) if is_by_outer else d.dense(values)

    return scale


def _powers_of_two(side: int) -> Make:
    def scale(d: Operands) -> Tensor:
        exponents = 121 + d.integers(7, d.shape[2 * side], d.shape[1] // _MX_BLOCK)
        return d.dense(exponents.byte().view(torch.float8_e8m0fnu))

    return scale


_PRODUCT: dict[str, Any] = {"self": _left, "mat2": _right, "out_dtype": torch.bfloat16}
_PRODUCT |= {"_types": ((E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2))}
_BIAS = (None, lambda d: d.dense(d.normal(d.columns).to(d["out_dtype"])))
_BY_TENSOR = _PRODUCT | dict.fromkeys(("scale_a", "scale_b"), lambda d: d.dense(_scale(d)))
_BY_TENSOR |= {
    "out_dtype": (torch.bfloat16, torch.float16, torch.float32, lambda d: d["_types"][0]),
    "bias": (None, lambda d: _BIAS[1](d) if d["out_dtype"].itemsize == 2 else None),
}
_SCALED = f"{_CLAIMED} forward"

quantised = Family("quantised", _TILES)
quantised("_scaled_mm", "float8", _SCALED, **_BY_TENSOR)
quantised("_scaled_mm+fnuz", "float8", _SCALED, **_BY_TENSOR | {"_types": (_FNUZ[:1] * 2, _FNUZ)})
_PRODUCT |= {"_types": ((E4M3, E4M3),)}
quantised(
    "_scaled_mm+rows",
    "float8",
    _SCALED,
    scale_a=lambda d: d.dense(_scale(d, d.shape[0], 1)),
    scale_b=lambda d: d.dense(_scale(d, 1, d.columns)),
    bias=_BIAS,
    **_PRODUCT,
)
quantised(
    "_scaled_mm+blocks",
    "float8",
    _SCALED,
    _BLOCKS,
    _blocks=((1, _BLOCK), (1, 1), (_BLOCK, 1)),
    scale_a=_of_blocks(0),
    scale_b=_of_blocks(1),
    use_fast_accum=False,
    **_PRODUCT,
)
quantised(
    "_scaled_mm+microscaling",
    "float8",
    f"{_SCALED} microscaling",
    _BLOCKS,
    scale_a=_powers_of_two(0),
    scale_b=_powers_of_two(1),
    use_fast_accum=False,
    **_PRODUCT,
)


def _activations(d: Operands) -> Tensor:
    return d.dense(d.values(*d.shape[:2]))


def _bytes(d: Operands, *shape: int) -> Tensor:
    """Any bytes are a packed weight."""
    return d.integers(256, *shape).byte()


def _groups(d: Operands) -> Tensor:
    groups, rest = divmod(d.shape[1], d["qGroupSize"])
    if rest:
        raise ValueError("a group is cut short")
    return d.dense((d.normal(groups, d.columns, 2) / 8).to(d.dtype))


def _warps(d: Operands) -> Tensor:
    shape = d.columns // 8, d.shape[1] // (16 * d["_tiles"]), 32, 2 * d["_tiles"]
    return d.dense(_bytes(d, *shape).view(torch.int32))


_TYPES = "bfloat16 float16 float32"
quantised(
    "_weight_int8pack_mm",
    _TYPES,
    _SCALED,
    self=_activations,
    mat2=lambda d: d.dense(_bytes(d, d.columns, d.shape[1]).view(torch.int8)),
    scales=lambda d: d.dense(_scale(d, d.columns).to(d.dtype)),
)
_INT4: dict[str, Any] = {"self": _activations, "qScaleAndZeros": _groups}
_INT4 |= {"qGroupSize": (32, 64, 128, 256)}
_GROUPS = Shapes(
    ((5, 256, 16), (1, 512, 80), (17, 256, 128)), large=((3, 4096, 48),), real=((8, 1024, 1024),)
)
quantised(
    "_weight_int4pack_mm_for_cpu",
    _TYPES,
    f"{_SCALED} host",
    _GROUPS,
    mat2=lambda d: d.dense(_bytes(d, d.columns, d.shape[1] // 2)),
    **_INT4,
)
quantised(
    "_weight_int4pack_mm",
    "bfloat16",
    f"{_SCALED} known-packing",
    _GROUPS,
    mat2=_warps,
    _tiles=(8, 4, 2),
    **_INT4,
)

_EXPERTS = 4


def _ends(d: Operands) -> Tensor | None:
    """Of four groups along the split axis, which are unequal, and of which one is empty."""
    if d["_split"] is None:
        return None
    eighths = d.shape[d["_split"]] // 8
    ends = [math.ceil(eighths * share) * 8 for share in (0.2, 0.2, 0.7, 1)]
    return d.dense(torch.tensor(ends, dtype=torch.int32))


def _of_experts(side: int) -> Make:
    def operand(d: Operands) -> Tensor:
        is_split = d["_split"] in (side, side + 1)
        values = d.values(*[_EXPERTS] * (not is_split), *d.shape[side : side + 2])
        return d.column_major(values) if d["_by_columns"][side] else d.dense(values)

    return operand


quantised(
    "_grouped_mm",
    _TYPES,
    _CLAIMED,
    Shapes(
        ((40, 16, 8), (64, 72, 48), (32, 136, 24)),
        large=((32, 4096, 32), (1032, 32, 136)),
        real=((512, 512, 512),),
    ),
    _split=(0, 1, 2, None),  # the rows, the inner axis or the columns
    _by_columns=((False, True), (False, False), (True, False)),
    self=_of_experts(0),
    mat2=_of_experts(1),
    offs=_ends,
)
