"""Corners in which torch's own CPU kernels are wrong. docs/suites.md shows each without the suite.

No program can rely on them, so they are swept apart from their ops, under an advisory requirement.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from greenproof.aten.case import Case


class Corner(NamedTuple):
    name: str
    entries: str
    holds: Callable[[Case], object]
    type: str = "float32"  # in which it is swept
    crashes: bool = False  # the host's process, so that it is not tried at all


def _is_strided(tensor: Tensor) -> bool:
    """Some kernels go by the stride of an axis of size 1, which `is_contiguous` passes over."""
    return tensor.stride() != torch.empty(tensor.shape, device="meta").stride()


def _has_a_strided_out(case: Case) -> bool:
    return any(map(_is_strided, case.call.outs))


def _has_an_out_and_strides(case: Case) -> object:
    return case.call.outs and any(map(_is_strided, case.call.tensors))


def _sorts_by_radix_into_strides(case: Case) -> bool:
    x = case.call.args[0]
    return (
        x.ndim == 1 and len(x) >= 2**15 and not x.is_floating_point() and _has_a_strided_out(case)
    )


def _reduces_into_an_out(case: Case) -> object:
    return case.call.outs and case.call.named["reduction"]


def _scales_bfloat16_by_zero(case: Case) -> object:
    return case.call.named["alpha"] == 0 and case.draw.dtype == torch.bfloat16


def _learns_in_float64(case: Case) -> object:
    return case.learners and case.draw.dtype == torch.float64


def _counts_past_float16(case: Case) -> object:
    return case.call.named["steps"] > 2**16 - 32 and case.draw.dtype == torch.float16


def _sums_past_float16(case: Case) -> object:
    x = case.call.args[0]
    return x.dtype == torch.float16 and x.ndim and x.shape[case.call.named["dim"]] > 2**16 - 32


def _transforms_a_sliced_plane(case: Case) -> object:
    return len(case.call.named["dim"]) > 1 and case.call.args[0].stride(-1) == 2


def _repeats_along_dim(case: Case) -> object:
    x = case.call.args[0]
    return x.ndim and not x.stride(case.call.named["dim"])


def _gets_a_channels_last_gradient(case: Case) -> object:
    return case.learners and case.layouts[-1] == "channels-last"


def _has_a_frozen_channels_last_input(case: Case) -> object:
    x = case.call.args[0]
    return case.learners and 0 not in case.learners and x.ndim > 3 and x.stride(1) == 1


_ASSUME_A_DENSE_OUT = """
    _log_softmax _softmax _upsample_bicubic2d_aa _upsample_bilinear2d_aa adaptive_max_pool3d
    avg_pool3d col2im gelu im2col linear log_sigmoid_forward matmul max_pool3d_with_indices
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d tril triu
"""
CORNERS = (
    Corner("strided-out", _ASSUME_A_DENSE_OUT, _has_a_strided_out),
    Corner("strided-out", "max_pool2d_with_indices", _has_a_strided_out, crashes=True),
    Corner("strided-out", "sort sort.stable", _sorts_by_radix_into_strides, "int64"),
    Corner(
        "strided-out",
        "_native_batch_norm_legit.no_stats",
        _has_an_out_and_strides,
    ),
    Corner(
        "strided-out",
        "stack",
        lambda case: _has_a_strided_out(case) and case.call.outs[0].numel() == 1,
    ),
    Corner("reduced-out", "binary_cross_entropy huber_loss", _reduces_into_an_out),
    Corner("alpha-zero", "addmv baddbmm", _scales_bfloat16_by_zero, "bfloat16"),
    Corner("short-constant", "hardsigmoid", _learns_in_float64, "float64"),
    Corner("long", "linspace logspace", _counts_past_float16, "float16"),
    Corner("long", "_log_softmax", _sums_past_float16, "float16"),
    Corner("broadcast", "median.dim nanmedian.dim", _repeats_along_dim),
    Corner("empty", "addmv", lambda case: not case.call.args[1].numel()),
    Corner("gradient-layout", "instance_norm", _gets_a_channels_last_gradient),
    Corner("sliced", "_fft_c2c", _transforms_a_sliced_plane, crashes=True),
    Corner("frozen-input", "group_norm", _has_a_frozen_channels_last_input, crashes=True),
)


def corners_of(entry: str) -> list[Corner]:
    return [corner for corner in CORNERS if entry in corner.entries.split()]
