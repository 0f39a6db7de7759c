"""The kernel from tensors no larger than [d, N·R] and [K, N·R], with its gradients by hand.

It starts from the differences t = z − μ. Expanding the square instead would cancel for latents far
from the anchors' centre, so accuracy here does not depend on where the origin lies.
"""

import math
from collections.abc import Iterable
from functools import reduce
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenfit import reference_path
from greenfit.blocks import Blocking, join_rows, row_blocks
from greenfit.operators import FLOOR, Decay, Operator, Shape, masked_product
from greenfit.precision import full_precision
from greenfit.reference_path import Parameters


def _total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(Tensor.add_, parts)


class _Kept(NamedTuple):
    """What the backward pass needs of one block."""

    t: Tensor  # [d, N·R]
    terms: Tensor  # [K, N·R]


class FastPath:
    """Φ as a function of z. What depends on the parameters alone is computed once."""

    def __init__(
        self, operator: Operator, parameters: Parameters, mask: Tensor, blocking: Blocking
    ):
        self.operator, self.parameters, self.mask = operator, parameters, mask
        self.base_two, self.ln_base = blocking.base_two, math.log(2) if blocking.base_two else 1
        with torch.no_grad():
            self.anchors = parameters.anchors.T.contiguous().unsqueeze(1)
            self.weights, self.sigma = parameters.weights.unsqueeze(0), parameters.log_sigma.exp()
            if decay := operator.decay:
                # log G = rates · |t|^p, with rates = −1 / (ln base · p · σ^p)
                self.floor = FLOOR / decay.power
                self.width = decay.distance(self.sigma) if decay.power > 1 else self.sigma
                scaled_mask = mask * (-1 / self.ln_base / decay.power)
                self.rates = scaled_mask / self.width.clamp(min=self.floor)
        self.rows = max(blocking.elements // (len(parameters.anchors) * max(self.sigma.shape)), 1)

    def __call__(self, z: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            phi: Tensor = _Differentiable.apply(self, z, *self.parameters)  # type: ignore[no-untyped-call]
            return phi
        return self.mixture(z).mul_(self.parameters.gates)

    def _terms(self, t: Tensor, *, keep_t: bool) -> Tensor:
        """Π_j G(t[j], σ[k, j]) ^ mask[j] for each scale k."""
        decay, shape = self.operator.decay, self.operator.shape
        logs, signs = [], None
        if shape:
            mask, sigma = self.mask[:, None], self.sigma[:, :, None]
            products = (masked_product(shape(t, sigma[k]), mask) for k in range(len(sigma)))
            natural_logs, each_sign = zip(*products, strict=True)
            stacked = torch.stack(natural_logs)
            logs.append(stacked.mul_(1 / self.ln_base) if self.base_two else stacked)
            signs = None if each_sign[0] is None else torch.stack(each_sign)
        if decay:
            logs.append(self.rates @ (decay.distance if keep_t else decay.distance_in_place)(t))
        terms = _total(logs).exp2_() if self.base_two else _total(logs).exp_()
        return terms if signs is None else terms.mul_(signs)

    def mixture(self, z: Tensor, kept: list[_Kept] | None = None) -> Tensor:
        """Φ before the gates."""
        blocks = []
        with full_precision(z.device):
            for part in row_blocks(z, self.rows):
                t = (part.T.contiguous().unsqueeze(2) - self.anchors).flatten(1)
                terms = self._terms(t, keep_t=kept is not None)
                blocks.append((self.weights @ terms).view(len(part), self.anchors.shape[2]))
                if kept is not None:
                    kept.append(_Kept(t, terms))
        return join_rows(blocks)

    # Both give ∂L/∂(μ − z) and ∂L/∂log σ. `grad_log` is ∂L/∂log(term), before weighting.
    def _through_decay(self, decay: Decay, t: Tensor, grad_log: Tensor) -> tuple[Tensor, Tensor]:
        slopes = self.rates.T * (self.weights * (-self.ln_base * decay.power))
        by_log_sigma = (
            (grad_log @ decay.distance(t).T).mul_(slopes.T).mul_(self.width >= self.floor)
        )
        return (slopes @ grad_log).mul_(decay.direction(t)), by_log_sigma

    def _through_shape(self, shape: Shape, t: Tensor, grad_log: Tensor) -> tuple[Tensor, Tensor]:
        """One scale at a time, recomputed: autograd would keep all K of them alive."""
        by_offset, by_sigma = torch.zeros_like(t), []
        shares = self.parameters.weights[:, None, None] * self.mask[:, None]
        for k in range(len(grad_log)):
            inputs = t.detach().requires_grad_(), self.sigma[k, :, None].detach().requires_grad_()
            with torch.enable_grad():
                log_g = shape(*inputs).log_magnitude
            of_t, of_sigma = torch.autograd.grad(log_g, inputs, grad_log[k] * shares[k])
            by_offset -= of_t
            by_sigma.append(of_sigma[:, 0])
        return by_offset, torch.stack(by_sigma).mul_(self.sigma)

    def _block_gradients(self, kept: _Kept, upstream: Tensor) -> tuple[Tensor, ...]:
        grad_log, parts = kept.terms * upstream.reshape(-1), []
        if self.operator.shape:
            parts.append(self._through_shape(self.operator.shape, kept.t, grad_log))
        if self.operator.decay:
            parts.append(self._through_decay(self.operator.decay, kept.t, grad_log))
        by_offset, by_log_sigma = map(_total, zip(*parts, strict=True))
        by_offset = by_offset.view(len(kept.t), *upstream.shape)
        return by_offset.sum(2).neg_().T, by_offset.sum(1), by_log_sigma, grad_log.sum(1)

    def gradients(self, kept: list[_Kept], upstream: Tensor) -> tuple[Tensor, ...]:
        """Of the mixture, by z, the anchors, log σ and the weights."""
        per_block = map(self._block_gradients, kept, row_blocks(upstream, self.rows))
        by_z, *summed = zip(*per_block, strict=True)
        by_anchors, by_log_sigma, by_weights = map(_total, summed)
        return join_rows(list(by_z)), by_anchors.T.contiguous(), by_log_sigma, by_weights


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, path: FastPath, z: Tensor, *parameters: Tensor) -> Tensor:
        kept: list[_Kept] = []
        mixture = path.mixture(z, kept)
        ctx.path = path
        ctx.save_for_backward(z, *parameters, mixture, *chain(*kept))
        return mixture * path.parameters.gates

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        path: FastPath = ctx.path
        z, anchors, log_sigma, weights, gates, mixture, *flat = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted, which the formula has
            parameters, needed = (
                Parameters(anchors, log_sigma, weights, gates),
                ctx.needs_input_grad,
            )
            phi = reference_path.features(path.operator, parameters, path.mask, z)
            inputs = list(compress([z, *parameters], needed[1:]))
            found = iter(torch.autograd.grad(phi, inputs, upstream, create_graph=True))
            return tuple(next(found) if each else None for each in needed)
        kept = list(map(_Kept, flat[::2], flat[1::2]))
        with full_precision(z.device):
            return None, *path.gradients(kept, upstream * gates), (upstream * mixture).sum(0)
