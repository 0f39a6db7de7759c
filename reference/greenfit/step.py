"""A step's readout solve and loss. Launched, compiled or replayed, this is the code that runs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from greenfit import fused_path
from greenfit.blocks import join_rows, row_blocks
from greenfit.data import Batch, Dataset
from greenfit.kernel import Features
from greenfit.model import Model
from greenfit.solvers import TRACEABLE, Readout


class Parts(NamedTuple):
    """What a branch puts into the step."""

    encode: Features
    kernel: Features
    solve: Callable[[Tensor, Tensor], Readout]
    product: Callable[[Tensor, Tensor], Tensor]
    block_rows: int

    def features(self, x: Tensor) -> Tensor:
        blocks = row_blocks(x, self.block_rows)
        return join_rows([self.kernel(self.encode(block)) for block in blocks])


class Step(NamedTuple):
    """What a step leaves on the device, all 0-d. A sum is finite only if its terms are."""

    latent_sum: Tensor
    feature_sum: Tensor
    loss: Tensor
    solved: Tensor


def readout(model: Model, rows: Dataset, parts: Parts) -> Readout:
    """The readout for these rows, or the model's last good one where the solve fails."""
    with torch.no_grad():
        weights, ok = parts.solve(parts.features(rows.x), rows.targets - model.bias)
        return Readout(torch.where(ok, weights, model.readout), ok)


def forward(model: Model, data: Dataset, batch: Batch, parts: Parts) -> tuple[Step, Tensor]:
    """Also returns the latents, at which mixed precision scales the gradient."""
    weights, solved = readout(model, data.take(batch.inner), parts)
    outer = data.take(batch.outer)
    latents = parts.encode(outer.x)
    phi = parts.kernel(latents)
    loss = outer.loss(parts.product(phi, weights) + model.bias)
    with torch.no_grad():
        return Step(latents.sum(), phi.sum(), loss, solved), latents


def traceable_forward(
    model: Model, data: Dataset, batch: Batch, solver: str, l2: float, block_rows: int
) -> Step:
    """With parts that set no precision switch, as a compiled graph cannot hold one."""
    operator, parameters = model.kernel.operator, model.kernel.effective_parameters()
    parts = Parts(
        encode=lambda x: join_rows([model.encoder(rows) for rows in row_blocks(x, block_rows)]),
        kernel=partial(fused_path.features, operator, parameters, batch.mask),
        solve=partial(TRACEABLE[solver], l2=l2),
        product=torch.matmul,
        block_rows=len(data),  # a fused kernel keeps nothing large, and each block is more code
    )
    return forward(model, data, batch, parts)[0]
