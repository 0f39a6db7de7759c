"""Corners in which torch's own CPU kernels are wrong. tools/torch_cpu_faults.py shows each kind.

No program can rely on them, so they are swept apart from their ops, under an advisory requirement.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenproof.capture.side_effects import is_alias
from greenproof.sweeps.case import Case

_FLOAT16_COUNTS = 65504


class Corner(NamedTuple):
    name: str
    entries: str
    holds: Callable[[Case], object]
    # The values to which its own sweep keeps some axes. None: it can crash, and is never tried.
    pins: Mapping[str, Sequence[Any]] | None
    type: str = "float32"


def _is_strided(tensor: Tensor) -> bool:
    """Some kernels go by the stride of an axis of size 1, which `is_contiguous` passes over."""
    return tensor.stride() != torch.empty(tensor.shape, device="meta").stride()


def _has_a_strided_out(case: Case) -> bool:
    return any(map(_is_strided, case.call.outs))


def _has_one_strided_element(case: Case) -> bool:
    return _has_a_strided_out(case) and case.call.outs[0].numel() == 1


def _has_an_out_and_strides(case: Case) -> object:
    return case.call.outs and any(map(_is_strided, case.call.tensors))


def _sorts_by_radix_into_strides(case: Case) -> bool:
    x = case.call.args[0]
    is_long = x.ndim == 1 and len(x) >= 2**15
    return is_long and not x.is_floating_point() and _has_a_strided_out(case)


def _has_both_factors_in_one_buffer(case: Case) -> object:
    outs = case.call.outs
    return outs and is_alias(*outs) and outs[0].mT.is_contiguous()


def _reduces_into_an_out(case: Case) -> object:
    return case.call.outs and case.call.named["reduction"]


def _solves_from_the_right_into_an_out(case: Case) -> object:
    return case.call.outs and case.draw.dtype.is_complex and not case.call.named["left"]


def _scales_16_bits_by_zero(case: Case) -> object:
    return case.call.named["alpha"] == 0 and case.draw.dtype in (torch.bfloat16, torch.float16)


def _has_nan_in_bfloat16(case: Case) -> bool:
    return case.draw.dtype == torch.bfloat16 and "NaN" in case.draw.regime


def _has_nan_beside_a_ragged_tile(case: Case) -> bool:
    """AMX multiplies tiles of 16 rows and 32 terms, and fills a short one from the next row."""
    if not _has_nan_in_bfloat16(case):
        return False
    inner = case.draw.shape[1]
    return inner % 32 > 0 and any(each.numel() > 16 * inner for each in case.call.read)


def _has_16_by_16_filters(case: Case) -> bool:
    weight = case.call.named["weight"]
    return weight.dtype == torch.bfloat16 and weight.shape[-1] == 16 and not weight.shape[1] % 4


def _pads_patches_of_16(case: Case) -> object:
    named = case.call.named
    return case.draw.dtype == torch.float16 and named["stride"][-1] == 16 and named["padding"][-1]


def _fills_a_vector_of_16_bits(case: Case) -> bool:
    return any(each.element_size() == 2 and each.numel() >= 16 for each in case.call.tensors)


def _pools_infinities_with_channels_last(case: Case) -> bool:
    return "NaN" in case.draw.regime and case.call.args[0].stride(1) == 1


def _expands_a_narrow_index(case: Case) -> bool:
    index = case.call.named["index"]
    is_expanded = index.ndim > 1 and not index.stride(-1)
    return is_expanded and any(each.shape[1:] != index.shape[1:] for each in case.call.tensors)


def _learns_in_float64(case: Case) -> object:
    return case.learners and case.draw.dtype == torch.float64


def _counts_past_float16(case: Case) -> object:
    return case.draw.dtype == torch.float16 and case.call.named["steps"] > _FLOAT16_COUNTS


def _sums_past_float16(case: Case) -> object:
    x, dim = case.call.args[:2]
    return x.dtype == torch.float16 and x.ndim and x.shape[dim] > _FLOAT16_COUNTS


def _holds_more_than_float16_counts(case: Case) -> object:
    x, dims = case.call.args[:2]
    return x.dtype == torch.float16 and x.ndim and prod(map(x.size, dims)) > _FLOAT16_COUNTS


def _pools_past_float16(case: Case) -> object:
    if (x := case.call.args[0]).dtype != torch.float16:
        return False
    return (x.double().nan_to_num(0, 0, 0).sum((-3, -2, -1)).abs() > _FLOAT16_COUNTS / 2).any()


def _is_complex_of_rank_one(case: Case) -> bool:
    x = case.call.args[0]
    return x.dtype == torch.complex64 and 0 in x.stride()[-2:]


def _repeats_along_dim(case: Case) -> object:
    x = case.call.args[0]
    return x.ndim and not x.stride(case.call.named["dim"])


def _repeats_a_row(case: Case) -> bool:
    return any(0 in each.stride() for each in case.call.args[:2])


def _has_an_empty_matrix(case: Case) -> bool:
    return not case.call.named["mat"].numel()


def _gets_a_channels_last_gradient(case: Case) -> object:
    return case.learners and case.placement.layouts[-1] == "channels-last"


def _learns_with_strided_statistics(case: Case) -> object:
    x, named = case.call.args[0], case.call.named
    vectors = (named[name] for name in ("weight", "running_mean", "running_var"))
    is_strided = any(each is not None and _is_strided(each) for each in vectors)
    return case.learners and is_strided and (x.stride(1) == 1 or x.shape[2:].numel() == 1)


def _sums_one_gradient_over_a_shifted_row(case: Case) -> object:
    is_long = prod(case.call.named["normalized_shape"]) >= 2**15
    is_constant = case.placement.layouts[-1].startswith("broadcast")
    return case.learners and is_long and is_constant and case.draw.regime == "shifted"


def _has_a_frozen_channels_last_input(case: Case) -> object:
    x = case.call.args[0]
    return case.learners and 0 not in case.learners and x.ndim > 3 and x.stride(1) == 1


def _is_narrower_than_two_strides(case: Case) -> object:
    """The gradient of a transposed convolution is a plain one, whose output is this one's input."""
    x, named = case.call.args[0], case.call.named
    stride, padding, dilation = (named[name][-1] for name in ("stride", "padding", "dilation"))
    room = x.shape[-1] + 2 * padding - dilation * (named["weight"].shape[-1] - 1)
    has_one_column = x.shape[-1] == 1 if named["transposed"] else room <= stride
    is_narrow = has_one_column or (case.learners and padding and x.shape[-1] < stride)
    return x.dtype == torch.bfloat16 and stride > 1 and is_narrow


def _transforms_a_sliced_plane(case: Case) -> object:
    return len(case.call.named["dim"]) > 1 and case.call.args[0].stride(-1) == 2


_ASSUME_A_DENSE_OUT = """
    _log_softmax _softmax _upsample_bicubic2d_aa _upsample_bilinear2d_aa adaptive_max_pool3d
    avg_pool3d col2im gelu im2col linalg_lu linear log_sigmoid lu_unpack matmul
    max_pool3d_with_indices reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
    tril triu
"""
_OUT: dict[str, Sequence[Any]] = {"form": ["out"]}
_STRIDED = _OUT | {"layout": ["sliced", "transposed", "channels-last"]}
_LONG: dict[str, Sequence[Any]] = {"shape": [(2**17 + 3,)], "layout": ["sliced"]}
_LEARNING: dict[str, Sequence[Any]] = {"form": ["plain"], "gradients": ["all"], "laid out": ["all"]}

# fmt: off
CORNERS = (
    Corner("strided-out", _ASSUME_A_DENSE_OUT, _has_a_strided_out, _STRIDED),
    Corner("strided-out", "cat stack", _has_one_strided_element,
           _STRIDED | {"shape": [(1,), (1, 1)]}),
    Corner("strided-out", "_native_batch_norm_legit.no_stats", _has_an_out_and_strides, _STRIDED),
    Corner("strided-out", "sort sort.stable", _sorts_by_radix_into_strides, _STRIDED | _LONG,
           "int64"),
    Corner("strided-out", "max_pool2d_with_indices", _has_a_strided_out, None),
    Corner("shared-out", "linalg_qr", _has_both_factors_in_one_buffer,
           _OUT | {"shape": [(2, 1, 1)], "layout": ["packed"], "laid out": ["all"]}),
    Corner("reduced-out", "binary_cross_entropy huber_loss", _reduces_into_an_out, _OUT),
    Corner("conjugated-out", "linalg_lu_solve", _solves_from_the_right_into_an_out,
           _OUT | {"argument left": [False]}, "complex64"),
    Corner("alpha-zero", "addmv baddbmm", _scales_16_bits_by_zero, {"argument alpha": [0]},
           "bfloat16"),
    Corner("spilled-nan", "addbmm addmm baddbmm bmm linear matmul mm",
           _has_nan_beside_a_ragged_tile,
           {"shape": [(17, 33, 31)], "values": ["NaN and infinities"]}, "bfloat16"),
    Corner("spilled-nan", "_grouped_mm", _has_nan_in_bfloat16,
           {"shape": [(32, 136, 24)], "values": ["NaN and infinities"]}, "bfloat16"),
    Corner("wide-filter", "conv2d", _has_16_by_16_filters,
           {"shape": [(1, 4, 28, 43)], "argument _window": [(16, 10)]}, "bfloat16"),
    Corner("lost-step", "_fused_sgd_", _fills_a_vector_of_16_bits, {"shape": [(67,)]}, "bfloat16"),
    Corner("lost-depth", "max_pool3d_with_indices", _pools_infinities_with_channels_last,
           {"layout": ["channels-last"], "values": ["NaN and infinities"], "form": ["plain"]}),
    Corner("short-constant", "hardsigmoid", _learns_in_float64, _LEARNING, "float64"),
    Corner("long", "linspace", _counts_past_float16, _LONG, "float16"),
    Corner("long", "_log_softmax", _sums_past_float16,
           _LONG | {"values": ["sparse"], "form": ["plain"]}, "float16"),
    Corner("long", "logsumexp", _holds_more_than_float16_counts,
           _LONG | {"values": ["sparse"], "form": ["plain"]}, "float16"),
    Corner("long", "_adaptive_avg_pool3d", _pools_past_float16,
           {"shape": [(1, 2, 17, 18, 33)], "values": ["shifted"], "form": ["plain"]}, "float16"),
    Corner("rank-one", "linalg_qr", _is_complex_of_rank_one,
           {"shape": [(17, 1)], "layout": ["broadcast"], "laid out": ["all"]}, "complex64"),
    Corner("broadcast", "median.dim nanmedian.dim", _repeats_along_dim,
           {"layout": ["broadcast"], "laid out": ["all"], "argument dim": [0]}),
    Corner("broadcast", "_int_mm", _repeats_a_row, {"layout": ["broadcast"]}, "small-int"),
    Corner("empty", "addmv", _has_an_empty_matrix, {"shape": [(0, 3, 2)], "form": ["plain"]}),
    Corner("gradient-layout", "instance_norm", _gets_a_channels_last_gradient,
           _LEARNING | {"layout": ["channels-last"], "laid out": ["others"]}),
    Corner("strided-statistics", "batch_norm", _learns_with_strided_statistics,
           _LEARNING | {"shape": [(19, 4)], "layout": ["sliced"], "laid out": ["first", "others"]}),
    Corner("one-pass", "native_layer_norm", _sums_one_gradient_over_a_shifted_row,
           _LEARNING | _LONG | {"layout": ["broadcast"], "laid out": ["others"],
                                "values": ["shifted"]}),
    Corner("narrow-index", "gather scatter_add scatter_reduce.two", _expands_a_narrow_index, None),
    Corner("padded-patches", "conv2d", _pads_patches_of_16, None),
    Corner("frozen-input", "group_norm", _has_a_frozen_channels_last_input, None),
    Corner("narrow", "convolution", _is_narrower_than_two_strides, None),
    Corner("sliced", "_fft_c2c", _transforms_a_sliced_plane, None),
)
# fmt: on


def corners_of(entry: str) -> list[Corner]:
    return [corner for corner in CORNERS if entry in corner.entries.split()]
