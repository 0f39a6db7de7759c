"""Operands on which a long sum has a tight limit, to run a real call's signature again.

The worst-case error of n terms is n times that of one, which on real data can hide a fault. Small
integers leave no room for error, and sparse operands keep n small.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds import attention, convolution, sums
from greenproof.ops import copies
from greenproof.ops.call import Call, base_name, tensors_in
from greenproof.ops.judge import HOST

_TERMS = 4  # in the longest sum, with sparse operands
_LARGEST, _LARGEST_IF_URGENT = 2**24, 2**30  # elements in an operand

# Linear in each float operand, so that any values will do.
_LINEAR_NAMES = f"""
    {sums.ADDITIVE} {sums.PRODUCTS} {convolution.FORWARD} {convolution.BACKWARD}
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward _index_put_impl addbmm addmm addmv avg_pool2d avg_pool2d_backward
    avg_pool3d avg_pool3d_backward baddbmm embedding_dense_backward index_add index_put linear
    linear_backward mean put scatter_reduce
"""
# Linear in the first operand. The others belong together, and keep their real values.
_LINEAR_IN_FIRST = """
    _embedding_bag_backward grid_sampler_2d_backward grid_sampler_3d_backward
    upsample_bicubic2d_backward upsample_bilinear2d_backward upsample_linear1d_backward
    upsample_trilinear3d_backward
    _fused_rms_norm_backward _log_softmax_backward_data _softmax_backward_data batch_norm_backward
    native_batch_norm_backward native_group_norm_backward native_layer_norm_backward
    max_pool2d_backward nll_loss2d_forward nll_loss_forward
"""
_LINEAR = frozenset(_LINEAR_NAMES.split())
_SUMMING = _LINEAR | set(_LINEAR_IN_FIRST.split())
_ATTENTION = frozenset(attention.FORWARD.split())
_ATTENTION_BACKWARD = frozenset(attention.BACKWARD.split())
_LSTM = "mkldnn_rnn_layer_backward"


def may_sum_in_16_bits(op: Any) -> bool:
    """As atomics and split sums do. That limit is so wide that only a replay can show a fault."""
    return base_name(op) in _SUMMING


def is_worthwhile(call: Call, *, is_urgent: bool) -> bool:
    name = base_name(call.op)
    is_known = may_sum_in_16_bits(call.op) or name in {*_ATTENTION, *_ATTENTION_BACKWARD, _LSTM}
    floats = [t for t in call.tensors if t.is_floating_point()]
    most = _LARGEST_IF_URGENT if is_urgent else _LARGEST
    return is_known and bool(floats) and max(t.numel() for t in call.tensors) <= most


def _redrawn(call: Call, values: dict[int, Tensor]) -> Call:
    def draw(t: Tensor) -> Tensor:
        return copies.laid_out(values[id(t)].to(t.dtype), t) if id(t) in values else t

    return call.map(draw, HOST)


def _with_integers(call: Call, longest_sum: int, generator: torch.Generator) -> Call | None:
    if base_name(call.op) not in _LINEAR:
        return None
    draw = partial(torch.randint, -2, 3, generator=generator, dtype=torch.int8)
    return _redrawn(call, {id(t): draw(t.shape) for t in call.tensors if t.is_floating_point()})


def _with_sparse(call: Call, longest_sum: int, generator: torch.Generator) -> Call:
    def dense(t: Tensor) -> Tensor:
        return torch.randn(t.shape, generator=generator, dtype=torch.float32)

    def sparse(t: Tensor, terms: int = longest_sum) -> Tensor:
        chance = torch.rand(t.shape, generator=generator, dtype=torch.float32)
        return dense(t) * (chance < _TERMS / max(terms, 1))

    name, floats = base_name(call.op), [t for t in call.tensors if t.is_floating_point()]
    if name in _ATTENTION:
        query, key, value = floats[:3]
        drawn = sparse(query, query.shape[-1]), dense(key), sparse(value, value.shape[-2])
        return _redrawn(call, dict(zip(map(id, floats), drawn, strict=False)))
    if name == _LSTM and (by_output := call.named["grad_output"]) is not None:
        # Bounds grow with each step back in time, so only the first two steps get a gradient.
        ends = tensors_in([call.named["grad_hy"], call.named["grad_cy"]])
        gradient = dense(by_output)
        gradient[slice(-2) if call.named["reverse"] else slice(2, None)] = 0
        return _redrawn(
            call, {id(t): torch.zeros_like(t) for t in ends} | {id(by_output): gradient}
        )
    if name not in _LINEAR:
        return _redrawn(call, {id(floats[0]): sparse(floats[0])})
    if name == "mean":  # which of a few terms would be subnormal in float16
        return _redrawn(call, {id(floats[0]): sparse(floats[0]) * min(max(longest_sum, 1), 2**10)})
    # Of a product's two factors one stays dense, or hardly any of its terms would be left.
    factors = [call.named.get(each) for each in ("weight", "mat2", "batch2", "vec", "tensor")]
    factors += [call.named.get("other"), *(floats[1:] if "conv" in name else [])]
    factors += [call.args[0]] if name == "linear_backward" else []
    stay_dense = set(map(id, factors))
    return _redrawn(call, {id(t): dense(t) if id(t) in stay_dense else sparse(t) for t in floats})


# In this order, since dense integers show how long the sums are where real operands may be zero.
OPERANDS = {"small integer": _with_integers, "sparse": _with_sparse}
