"""Products, factorisations and Fourier transforms."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from greenproof.sweeps.ops import shapes
from greenproof.sweeps.ops.entry import COMPLEX, FLOATS, Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.table.arguments import Make, scalar

_TYPES = f"{FLOATS} int64 int32"
_WITH_COMPLEX = f"{_TYPES} {COMPLEX}"


def _sized(*axes: int | str) -> Make:
    """Each axis is the product's rows (0), inner size (1) or columns (2), or an argument."""
    return lambda d: d.shaped(tuple(d.shape[a] if isinstance(a, int) else d[a] for a in axes))


def _gram(d: Operands) -> Tensor:
    return d.mirror(d["self"]) if d.shape[0] < 1000 else d.values(*d.shape[1:])


_SCALES: dict[str, Any] = {"beta": (1, 0, -2, 0.5), "alpha": (1, 3, 0.5, 0)}
_STARTS = (_sized(2), _sized(0, 2), scalar, lambda d: d.values(d.shape[0], 1))
_BATCHES: dict[str, Any] = {"_batch": (2, 1, 5), "batch1": _sized("_batch", 0, 1)}
_BATCHES |= dict.fromkeys(("batch2", "mat2"), _sized("_batch", 1, 2))

# The quick profile has real sizes for the products that these build on.
_REAL_IN_FULL = replace(
    shapes.PRODUCTS, real=(), real_in_full=(*shapes.PRODUCTS.real, *shapes.PRODUCTS.real_in_full)
)

products = Family("products", shapes.PRODUCTS)
products("mm", _WITH_COMPLEX, self=_sized(0, 1), mat2=(_sized(1, 2), _gram))
products("addmm", _WITH_COMPLEX, self=_STARTS, mat1=_sized(0, 1), mat2=_sized(1, 2), **_SCALES)
products("bmm", _WITH_COMPLEX, self=_sized("_batch", 0, 1), **_BATCHES)
products(
    "baddbmm",
    _TYPES,
    "",
    _REAL_IN_FULL,
    self=(*_STARTS, _sized("_batch", 0, 2)),
    **_BATCHES,
    **_SCALES,
)
products("addbmm", FLOATS, "", _REAL_IN_FULL, self=_STARTS, **_BATCHES, **_SCALES)
products(
    "_int_mm",
    "small-int",
    "aligned optional",
    shapes.Shapes(((17, 8, 8), (18, 16, 24), (32, 32, 16), (67, 64, 40))),  # as CUDA demands them
    self=lambda d: d.dense(_sized(0, 1)(d)),
    mat2=_sized(1, 2),
)
products("mv", _WITH_COMPLEX, self=_sized(0, 1), vec=_sized(1))
products("addmv", _TYPES, self=(_sized(0), scalar), mat=_sized(0, 1), vec=_sized(1), **_SCALES)
products("dot vdot", _WITH_COMPLEX, self=_sized(1), tensor=_sized(1), other=_sized(1))
products("addr", _TYPES, "", _REAL_IN_FULL, self=_STARTS, vec1=_sized(0), vec2=_sized(2), **_SCALES)
products(
    "linear",
    FLOATS,
    input=(_sized(0, 1), _sized("_batch", 0, 1), _sized(1), _sized("_batch", "_batch", 0, 1)),
    weight=_sized(2, 1),
    bias=(_sized(2), None),
    _batch=(2, 1),
)
products(
    "matmul",
    FLOATS,
    "",
    _REAL_IN_FULL,
    self=(_sized("_batch", 0, 1), _sized(1), _sized("_batch", "_one", "_batch", 0, 1)),
    other=(_sized(1, 2), _sized(1), _sized("_batch", "_one", 1, 2)),
    _batch=2,
    _one=1,
)
products(
    "linalg_cross",
    f"{FLOATS} int64",
    self=lambda d: d.values(d.shape[0], 3, 3),
    other=(lambda d: d.values(d.shape[0], 3, 3), lambda d: d.values(1, 3, 3)),
    dim=(-1, 1),
)
_POINTS = shapes.Shapes(((5, 3, 7), (27, 9, 31), (9, 33, 1)), ((1, 1, 1),), ((3, 1025, 2),))
products(
    "_cdist_forward _pdist_forward",
    "float32",
    "finite",
    _POINTS,
    self=lambda d: d.dense(_sized(0, 1)(d)),
    x1=_sized("_batch", 0, 1),
    x2=_sized("_batch", 2, 1),
    _batch=(1, 2),
    p=(2.0, 1.0, math.inf, 3.0),
    compute_mode=(None, 2),
)


def _invertible(d: Operands) -> Tensor:
    """Well conditioned, and with rows out of order, so that elimination must pivot."""
    *batch, n, _ = d.shape
    matrix = torch.eye(n) + d.normal_of((*batch, n, n)) / (4 * math.sqrt(n))
    return matrix[..., d.normal(n).argsort(), :].to(d.dtype)


def _square(d: Operands) -> Tensor:
    return d.values(*d.shape[:-1], d.shape[-2])


def _right_hand_sides(d: Operands) -> Tensor:
    return d.values() if d["left"] else d.values().mT.contiguous()


def _triangle(d: Operands) -> Tensor:
    factor = d.lower_factor()
    return factor.mT.contiguous() if d["upper"] else factor


def _complex(d: Operands) -> Tensor:
    return torch.complex(d.values(), d.values())


def _half_spectrum(d: Operands) -> Tensor:
    spectrum: Tensor = torch.fft.rfftn(d.values(), dim=d["dim"])
    return spectrum.contiguous()


def _axes(*axes: int) -> Make:
    return lambda d: [range(len(d.shape))[axis] for axis in axes]


_STRUCTURED = "forward structured"
linalg = Family("linalg", shapes.SYSTEMS)
_FIELDS = f"float32 {COMPLEX}"
_MATRICES = (Operands.values, lambda d: d.values().mT.contiguous(), _square)
linalg("_linalg_solve_ex linalg_inv_ex", _FIELDS, _STRUCTURED, A=_invertible, left=True)
linalg("_linalg_det _linalg_slogdet", "float32", _STRUCTURED, A=_invertible)
linalg(
    "linalg_lu linalg_lu_factor_ex linalg_qr",
    f"{_FIELDS} float64",
    "finite forward optional",
    A=_MATRICES,
    pivot=True,
    check_errors=False,
    mode=("reduced", "complete", "r"),
)
linalg(
    "linalg_lu_solve lu_unpack",
    _FIELDS,
    f"{_STRUCTURED} optional",
    _factors=lambda d: torch.linalg.lu_factor(_invertible(d)),
    **dict.fromkeys(("LU", "LU_data"), lambda d: d["_factors"][0].contiguous()),
    **dict.fromkeys(("pivots", "LU_pivots"), lambda d: d.dense(d["_factors"][1])),
    B=_right_hand_sides,
)
linalg(
    "linalg_cholesky_ex _linalg_eigh",
    "float32",
    _STRUCTURED,
    **dict.fromkeys(("self", "A"), Operands.positive_definite),
    UPLO=("L", "U"),
)
linalg("_linalg_svd", _FIELDS, _STRUCTURED, A=_MATRICES)
linalg("cholesky_solve", "float32", _STRUCTURED, input2=_triangle)
linalg("cholesky_inverse", "float32", _STRUCTURED, self=_triangle)
linalg(
    "linalg_solve_triangular",
    "float32",
    _STRUCTURED,
    self=_triangle,
    B=_right_hand_sides,
)
_TRANSFORM: dict[str, Any] = {
    "dim": (_axes(-1), _axes(0), _axes(-2, -1)),
    "normalization": (0, 1, 2),
}
linalg("_fft_r2c", "float32", "forward finite", shapes.ARRAYS, **_TRANSFORM)
linalg("_fft_c2c", "float32", "forward finite", shapes.ARRAYS, self=_complex, **_TRANSFORM)
linalg(
    "_fft_c2r",
    "float32",
    "forward finite structured",
    shapes.ARRAYS,
    self=_half_spectrum,
    last_dim_size=lambda d: d.shape[d["dim"][-1]],
    **_TRANSFORM,
)
