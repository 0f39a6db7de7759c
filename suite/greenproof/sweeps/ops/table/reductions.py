"""Reductions, scans, and the ops that rank or count elements."""

import math

import torch
from torch import Tensor

from greenproof.sweeps.ops.entry import ALL, COMPLEX, FLOATS, INTEGERS, NUMBERS, Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.shapes import POSITIONS, Shapes
from greenproof.sweeps.ops.table.arguments import row, scalar, size_along

_WIDER = (None, lambda d: d.dtype if d.dtype.is_complex else torch.float32)
_ORDERS = (2, 1, math.inf, -math.inf, 0, 3, 0.5)
_LONG = 2**12


def _factors(d: Operands) -> Tensor:
    """All but a few are ±1, or a long product would be zero or infinite whatever a kernel does."""
    x = d.values()
    if not x.is_floating_point():
        return x
    is_kept = d.chance(20 / max(x.numel(), 20), d.shape)
    if x.numel() > _LONG:  # which is tried once, and would show nothing if one factor were 0
        x = x.abs().clamp(min=0.75).copysign(x)
    return x.clamp(-1.25, 1.25).where(is_kept, 1 - 2 * (x < 0).to(x.dtype))


reductions = Family("reductions", POSITIONS)
reductions("sum sum.dim_IntList cumsum", f"{ALL} {COMPLEX}", dtype=_WIDER)
reductions("mean mean.dim", f"{FLOATS} {COMPLEX}", dtype=_WIDER)
reductions("nansum", FLOATS, dtype=_WIDER)
reductions("prod prod.dim_int cumprod", ALL, self=_factors)
reductions("amax amin", ALL, dim=([-1], [0], [1], [0, -1], []))
reductions("max min max.dim min.dim cummax cummin", ALL)
reductions("aminmax", ALL, "forward")
reductions("argmax argmin", NUMBERS, "forward")
reductions("any any.dim any.dims all all.dim all.dims", f"bool {NUMBERS}", "forward")
reductions("count_nonzero.dim_IntList", ALL, "forward")
reductions("var.correction std.correction var_mean.correction", FLOATS, correction=(None, 0, 2))
reductions("std_mean.correction var.dim", FLOATS)
reductions("linalg_vector_norm", f"{FLOATS} {COMPLEX}", ord=_ORDERS, dtype=_WIDER)
reductions("logsumexp", f"{FLOATS} int64")
# Its formula takes a step for each element.
reductions("logcumsumexp", FLOATS, "forward", Shapes(((3, 5, 9), (17,), (2, 3, 5, 4)), ((), (0,))))
reductions("trace", f"{FLOATS} int64")
reductions("renorm", FLOATS, "finite forward", p=(2, 1), maxnorm=(1.0, 30.0))


def _sorted(d: Operands) -> Tensor:
    return d.values().sort()[0]


def _counted(d: Operands) -> Tensor:
    return (d.values().flatten() % 50).abs()


sorting = Family("sorting", POSITIONS)
sorting("sort sort.stable", ALL, stable=(True, False))
sorting("topk", NUMBERS, k=(1, lambda d: size_along(d) // 2, size_along, 0, 17))
sorting("kthvalue", NUMBERS, k=(1, size_along, lambda d: 1 + size_along(d) // 2))
sorting("median median.dim nanmedian nanmedian.dim", NUMBERS)
sorting("mode", NUMBERS, "finite")
sorting("nonzero", ALL, "forward")
sorting("_unique2", ALL, "forward finite", sorted=True)
sorting("unique_consecutive", ALL, "forward finite", dim=None)
sorting(
    "searchsorted.Tensor",
    NUMBERS,
    "forward finite",
    sorted_sequence=(_sorted, lambda d: row(d).sort()[0]),
)
sorting(
    "bucketize.Tensor",
    NUMBERS,
    "forward finite",
    self=(Operands.values, scalar),
    boundaries=lambda d: d.values(9).sort()[0],
)
sorting("bincount", INTEGERS, self=_counted, minlength=(0, 70))
