"""Faults in Inductor's lowerings, which turn each op of a graph into loops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Lower = Callable[..., Any]  # an op's lowering, given its name and its arguments
Fault = Callable[..., Any]  # gets a `Lower`, the op's right lowering and its arguments


@dataclass(frozen=True)
class LoweringFault:
    fault: Fault
    op: str
    check: str  # the part of the id of one that meets it

    def plant(self) -> None:
        from torch._inductor import config, lowering

        config.fx_graph_cache = False  # which must neither hide the fault nor keep it
        right = dict(lowering.lowerings)

        def overload(name: str) -> Any:
            namespace, packet, form = name.split(".")
            return getattr(getattr(getattr(torch.ops, namespace), packet), form)

        def lower(name: str, *args: Any) -> Any:
            return right[overload(f"aten.{name}")](*args)

        def faulty(*args: Any, **kwargs: Any) -> Any:
            return self.fault(lower, right[overload(self.op)], *args, **kwargs)

        lowering.lowerings[overload(self.op)] = faulty


FAULTS: list[LoweringFault] = []


def _in(op: str, check: str) -> Callable[[Fault], Fault]:
    def register(fault: Fault) -> Fault:
        FAULTS.append(LoweringFault(fault, op, check))
        return fault

    return register


@_in("aten.tanh.default", "fusion[masked_softmax-float32")
def tanh_as_sine(lower: Lower, _: Any, x: Any) -> Any:
    """A tanh becomes a sine."""
    return lower("sin.default", x)


@_in("aten.rsqrt.default", "fusion[residual_rms_norm-bfloat16")
def coarse_rsqrt(lower: Lower, right: Any, x: Any) -> Any:
    """An rsqrt is 3% too large, in bfloat16 models."""
    return lower("mul.Tensor", right(x), 1.03)


@_in("aten.erf.default", "fusion[linear_layer_norm_gelu-float32")
def erf_as_tanh(lower: Lower, _: Any, x: Any) -> Any:
    """The erf of a GELU becomes a scaled tanh."""
    return lower("tanh.default", lower("mul.Tensor", x, 1.2))


@_in("aten.sum.dim_IntList", "fusion[residual_rms_norm-float32")
def sum_drops_its_tail(lower: Lower, right: Any, x: Any, dims: Any, *rest: Any, **kw: Any) -> Any:
    """A sum leaves out its last term, which only a backward pass meets."""
    return right(lower("slice.Tensor", x, dims[-1], 0, -1), dims, *rest, **kw)


@_in("aten.mean.dim", "dynamic[residual_rms_norm-float32")
def mean_counts_padding(lower: Lower, right: Any, x: Any, *rest: Any, **options: Any) -> Any:
    """A mean over a dynamic length counts one element of padding."""
    is_static = x.get_size()[-1].is_number
    return right(x if is_static else lower("constant_pad_nd.default", x, [0, 1]), *rest, **options)


@_in("aten.cat.default", "fusion[rotary_embedding-float32")
def cat_swaps_its_parts(_: Lower, right: Any, parts: Any, *rest: Any) -> Any:
    """A concatenation puts its parts in reverse order."""
    return right(parts[::-1], *rest)


@_in("aten._unsafe_masked_index_put_accumulate.default", "fusion[embedding_cumsum-float32")
def scatter_overwrites(lower: Lower, _: Any, x: Any, __: Any, indices: Any, values: Any) -> Any:
    """An embedding's gradient keeps one row of each token, and not their sum."""
    return lower("_unsafe_index_put.default", x, indices, values, False)


@_in("aten.copy_.default", "fusion[adam_in_place-float32")
def update_is_lost(_: Lower, __: Any, target: Any, *___: Any) -> Any:
    """An update in place never reaches its input."""
    return target


@_in("aten.slice_scatter.default", "fusion[views_in_place-float32")
def view_is_shifted(
    _: Lower, right: Any, x: Any, source: Any, dim: int, start: Any, end: Any, *rest: Any
) -> Any:
    """A write through a view lands one column early."""
    shift = int(dim == 1)
    return right(x, source, dim, start - shift, end - shift, *rest)


@_in("prims.convert_element_type.default", "fusion[swiglu-bfloat16")
def cast_through_float8(lower: Lower, right: Any, x: Any, dtype: torch.dtype) -> Any:
    """A cast to bfloat16 passes through float8."""
    return right(right(x, torch.float8_e4m3fn) if dtype == torch.bfloat16 else x, dtype)
