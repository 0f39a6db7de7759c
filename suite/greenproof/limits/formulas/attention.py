"""Attention, as the CPU, CUDA, ROCm, XPU and MPS fuse it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits import axes
from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.axes import Splits
from greenproof.limits.ball import Ball, as_ball
from greenproof.limits.formulas import normalisation, softmax
from greenproof.limits.registry import NoLimit, Trait, formula, primitive
from greenproof.limits.schema import Named, Outputs, either

_FUSED = """
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_fused_attention_overrideable
"""
_AOTRITON = ("_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention")
_VAST_EXPONENT, _LN_2 = 8, math.log(2)
_TRAITS = Trait.ATTENTION | Trait.MATMUL


def _heads(op: Any, named: Named, outputs: Outputs) -> Splits:
    rank = named["query"].ndim
    return [[axes.shared(named, outputs, axis, rank - 1) for axis in range(rank - 2)]]


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """In grouped-query attention, several heads share a key and a value."""
    if query.ndim < 3 or shared.shape[-3] == query.shape[-3]:
        return shared
    return shared[..., torch.arange(query.shape[-3]) // (query.shape[-3] // shared.shape[-3]), :, :]


def _scale(named: Named) -> float:
    return float(named["query"].shape[-1] ** -0.5 if named["scale"] is None else named["scale"])


def _scores(op: Any, named: Named) -> Tensor:
    if named["dropout_p"]:
        raise NoLimit("its dropout mask is not returned")
    query, mask = named["query"], either(named, "attn_mask", "attn_bias")
    scores: Tensor = (query * _scale(named)) @ _for_each_head(named["key"], query).mT
    if named["is_causal"]:
        rows, columns = scores.shape[-2:]
        # CUDA's flash kernel aligns the triangle with the last key, and the others with the first.
        is_flash = op._schema.name.removesuffix("_backward").endswith("flash_attention")
        seen = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows if is_flash else 0)
        scores = scores.masked_fill(~seen, -math.inf)
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _saves_in_base_2(op: Any, saved: Tensor, scores: Tensor) -> bool:
    """Where ROCm's AOTriton may do so, the nearer base counts."""
    is_aotriton = op.overloadpacket.__name__.removesuffix("_backward") in _AOTRITON
    if not (is_aotriton and IN_FORCE.get().conventions.log_sum_exp_in_base_2):
        return False
    natural = as_ball(scores).mid.logsumexp(-1)
    saved = saved.reshape(*natural.shape[:2], -1)[..., : natural.shape[2]]
    distances = ((saved - each).abs().nan_to_num(0, 0).sum() for each in (natural / _LN_2, natural))
    return bool(next(distances) < next(distances))


def _saved_log_sum_exp(op: Any, scores: Tensor) -> Tensor | None:
    """In the device's own shape, which may be padded. A masked row's entry is arbitrary."""
    if IN_FORCE.get().is_estimate:  # for the backward op of the same function
        return softmax.log_sum_exp(scores, -1)[..., 0]
    saved = IN_FORCE.get().output(1)
    if saved is None or not saved.numel() or saved.shape[:2] != scores.shape[:2]:
        return None
    own = as_ball(softmax.log_sum_exp(scores, -1)[..., 0])
    if _saves_in_base_2(op, saved, scores):
        own = as_ball(own / _LN_2)
    padding = (0, saved[0, 0].numel() - own.shape[-1])
    radius = functional.pad(
        own.radius.masked_fill(own.mid.isinf(), math.inf), padding, value=math.inf
    )
    return Ball(functional.pad(own.mid, padding).reshape(saved.shape), radius.reshape(saved.shape))


@primitive(
    f"{_FUSED} _scaled_dot_product_attention_math_for_mps scaled_dot_product_attention",
    _TRAITS,
    axes=_heads,
)
def _attention(op: Any, named: Named) -> Tensor | list[Tensor | None]:
    scores = _scores(op, named)
    y = softmax.safe_softmax(scores, -1) @ _for_each_head(named["value"], named["query"])
    if len(op._schema.returns) == 1:  # as when a formula calls the public function
        return y
    saves = op.overloadpacket.__name__ in _FUSED.split() and named.get("compute_log_sumexp", True)
    return [y, _saved_log_sum_exp(op, scores) if saves else None]


@primitive(" ".join(f"{name}_backward" for name in _FUSED.split()), _TRAITS, axes=_heads)
def _attention_backward(op: Any, named: Named) -> list[Tensor]:
    gradient, scores = next(iter(named.values())), _scores(op, named)
    query, key, value = (named[name] for name in ("query", "key", "value"))
    saved = named["logsumexp"].reshape(*scores.shape[:2], -1)[..., : scores.shape[2], None]
    if _saves_in_base_2(op, as_ball(saved).mid, scores):
        saved = saved * _LN_2
    # Far above 0, it is the rounding of vast scores, and its exponential must not pass for exact.
    exponent = as_ball(scores - saved)
    exponent = Ball(exponent.mid.clamp(max=_VAST_EXPONENT), exponent.radius)
    p = exponent.exp().masked_fill(as_ball(scores).mid == -math.inf, 0)
    by_p = gradient @ _for_each_head(value, query).mT
    by_scores = p * (by_p - (gradient * named["out"]).sum(-1, keepdim=True))

    def by_group(by_head: Tensor) -> Tensor:
        same = key.shape[1] == query.shape[1]
        return by_head if same else by_head.unflatten(1, (key.shape[1], -1)).sum(2)

    return [
        by_scores @ _for_each_head(key, query) * _scale(named),
        by_group(by_scores.mT @ query * _scale(named)),
        by_group(p.mT @ gradient),
        by_scores,
    ]


def _multi_head(
    inputs: list[Tensor], heads: int, weights: list[Tensor], mask: Tensor | None, kind: int | None
) -> tuple[Tensor, Tensor]:
    into, into_bias, out, out_bias = weights
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(inputs, into.chunk(3), into_bias.chunk(3), strict=True)
    )
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        hidden = as_ball(mask).mid != 0
        scores = scores.masked_fill(hidden[:, None, None] if kind == 1 else hidden, -math.inf)
    p = scores.softmax(-1)
    return functional.linear((p @ v).transpose(1, 2).flatten(2), out, out_bias), p


@formula("_native_multi_head_attention", Trait.MATMUL)
def _multi_head_attention(q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *rest: Any) -> Any:
    *weights, mask, with_weights, averaged, kind = rest
    y, p = _multi_head([q, k, v], heads, weights, mask, kind)
    return y, (p.mean(1) if averaged else p) if with_weights else None


@formula("_transformer_encoder_layer_fwd", Trait.MATMUL)
def _encoder_layer(x: Tensor, _: int, heads: int, *rest: Any) -> Tensor:
    weights, (is_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    def attend(x: Tensor) -> Tensor:
        return _multi_head([x] * 3, heads, list(weights), *rest[15:])[0]

    for block, (weight, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(normalisation.layer_norm(x, weight, bias, eps))
        else:
            x = normalisation.layer_norm(x + block(x), weight, bias, eps)
    return x
