"""Host kernels for fused ops that accelerators dispatch, and for which the CPU has none."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_LSE_PADDING = 32  # CUDA's kernel rounds the length of its logsumexp up to a multiple of this


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gates(x: Tensor, bias: Tensor | None) -> Tensor:
    return _wide(x) if bias is None else _wide(x) + bias


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    i, f, g, o = (_gates(x, x_bias) + _gates(h, h_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return tuple(each.to(x.dtype) for each in (o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)))


def _lstm_cell_backward(
    by_h: Tensor | None, by_c: Tensor | None, old: Tensor, new: Tensor, gates: Tensor, bias: bool
) -> tuple[Tensor | None, ...]:
    i, f, g, o = _wide(gates).chunk(4, 1)
    squashed = _wide(new).tanh()
    by_h, by_c = (torch.zeros_like(i) if each is None else _wide(each) for each in (by_h, by_c))
    by_c = by_c + by_h * o * (1 - squashed**2)
    parts = [g * i * (1 - i), old * f * (1 - f), i * (1 - g**2)]
    by_gates = torch.cat([*(by_c * each for each in parts), by_h * squashed * o * (1 - o)], 1)
    by_gates = by_gates.to(gates.dtype)
    return by_gates, (by_c * f).to(gates.dtype), by_gates.sum(0) if bias else None


def _gru_cell(
    x: Tensor, h: Tensor, old: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _gates(x, x_bias).chunk(3, 1), _gates(h, h_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return (n + z * (old - n)).to(x.dtype), torch.cat([r, z, n, old, h_n], 1).to(x.dtype)


def _gru_cell_backward(gradient: Tensor, saved: Tensor, bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, old, h_n = _wide(saved).chunk(5, 1)
    by_n = gradient * (1 - z) * (1 - n**2)
    shared = [by_n * h_n * r * (1 - r), gradient * (old - n) * z * (1 - z)]
    by_x, by_h = (torch.cat([*shared, last], 1).to(saved.dtype) for last in (by_n, by_n * r))
    biases = (each.sum(0) if bias else None for each in (by_x, by_h))
    return by_x, by_h, (gradient * z).to(saved.dtype), *biases


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_lse: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, dropout, causal, attn_mask=bias, scale=scale
    )
    lse = functional.pad(lse, (0, -lse.shape[-1] % _LSE_PADDING), value=math.inf)
    seed, offset = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return out, lse if with_lse else lse[..., :0], seed, offset


def _attention_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    gradient, q, k, v, bias, out, lse, _, _, dropout, _, *causal = args
    lse = lse[..., : q.shape[-2]]
    by_inputs = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, q, k, v, out, lse, dropout, any(causal), attn_mask=bias, scale=scale
    )
    return *by_inputs, None


def choose_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The fused op wherever the host's kernel can serve as it, and else the plain formula."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    alike = q.ndim == 4 and k.shape == v.shape and q.shape[:2] == k.shape[:2]
    dense = all(each.numel() and each.stride(-1) == 1 for each in (q, k, v))
    is_on = torch.backends.cuda.mem_efficient_sdp_enabled()
    if not (is_on and alike and dense) or dropout or (mask is not None and mask.requires_grad):
        return aten._scaled_dot_product_attention_math(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    bias = None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v))
    fused = aten._scaled_dot_product_efficient_attention
    return fused(q, k, v, bias, trains, 0.0, causal, scale=scale)[0]


RECURRENT: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
ATTENTION: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
}
