"""What models give a compiler to fuse, each as a function and the inputs that it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Normal = Callable[..., Tensor]  # draws a tensor of a shape, in the type under test
Maker = Callable[[Normal, int, int], list[Tensor]]  # also gets the rows and the columns


@dataclass(frozen=True)
class Fusion:
    function: Callable[..., Any]
    inputs: Maker
    learns: bool  # its backward pass is compiled too


FUSIONS: dict[str, Fusion] = {}


def _fusion(inputs: Maker, *, learns: bool = True) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        FUSIONS[function.__name__] = Fusion(function, inputs, learns)
        return function

    return register


def _positions(count: int, size: int) -> Tensor:
    """With repeats, once there are more than `size`."""
    return torch.arange(count) * 7 % size


@_fusion(lambda normal, n, d: [normal(n, d), normal(n, d), normal(d)])
def residual_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    wide = (total := x + residual).float()
    return weight * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype), total


@_fusion(lambda normal, n, d: [normal(n, 24), normal(d, 24) / 4, normal(d), normal(d)])
def linear_layer_norm_gelu(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    y = functional.linear(x, weight, bias)
    return functional.gelu(functional.layer_norm(y, gain.shape, gain))


@_fusion(lambda normal, n, d: [normal(n, 2 * d)])
def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


@_fusion(lambda normal, n, d: [normal(2, n, 3, 16)])
def rotary_embedding(x: Tensor) -> Tensor:
    x, steps = x.transpose(1, 2), torch.arange(x.shape[1], device=x.device)
    angles = (steps[:, None] * 100 ** -(torch.arange(8, device=x.device) / 8)).repeat(1, 2)
    turned = torch.cat([-x[..., 8:], x[..., :8]], -1)
    return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)


@_fusion(lambda normal, n, d: [3 * normal(2, n, d)])
def masked_softmax(scores: Tensor) -> Tensor:
    is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return (4 * (scores / 4).tanh()).masked_fill(is_later, -torch.inf).softmax(-1)


@_fusion(lambda normal, n, d: [2 * normal(n, d), _positions(n, d)])
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, ignore_index=7, label_smoothing=0.1)


@_fusion(lambda normal, n, d: [normal(11, d), _positions(n, 11)])
def embedding_cumsum(table: Tensor, tokens: Tensor) -> Tensor:
    return (functional.embedding(tokens, table) * 1.5).cumsum(-1)


@_fusion(lambda normal, n, d: [normal(2, 8, n, 9) + 2, normal(8), normal(8)])
def group_norm_upsample(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = functional.silu(functional.group_norm(x, 2, weight, bias))
    return functional.interpolate(y, scale_factor=2.0)


@_fusion(lambda normal, n, d: [normal(3, 4, n, 10), normal(4), normal(4)])
def batch_norm_pool(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = functional.batch_norm(x, None, None, weight, bias, training=True)
    return functional.max_pool2d(y.relu(), 3, 2, 1)


@_fusion(lambda normal, n, d: [normal(n, d * 40) + 1], learns=False)
def long_reductions(x: Tensor) -> tuple[Tensor, ...]:
    return x.float().square().sum().sqrt(), x.mean(0), x.var(1), x.amax(1), x.float().argmin(1)


@_fusion(lambda normal, n, d: [normal(n, d) for _ in range(3)] + [normal(n, d).abs()], learns=False)
def adam_in_place(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> None:
    mean.lerp_(gradient, 0.1)
    square.mul_(0.9).addcmul_(gradient, gradient, value=0.1)
    weight.addcdiv_(mean, square.sqrt() + 0.01, value=-0.5)


@_fusion(lambda normal, n, d: [normal(2, n, 16), normal(2, 3, 16), _positions(3, n)], learns=False)
def cache_in_place(cache: Tensor, new: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    before = cache.sum(1)
    cache.index_copy_(1, places, 2 * new)
    return before, cache.sum(1)


@_fusion(lambda normal, n, d: [normal(n, d)], learns=False)
def views_in_place(x: Tensor) -> tuple[Tensor, ...]:
    copy = x.clone()
    x[1::2, 2:-3].mul_(-2)
    x.T[0].add_(copy[:, 1])
    return copy, x[:, 1:] + x[:, :-1], x.flip(0).roll(3, 1)
