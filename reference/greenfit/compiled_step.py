"""A step's readout solve and loss as one graph, from which torch derives the backward pass."""

import torch
from torch import Tensor

from greenfit import fused_path
from greenfit.blocks import join_rows, row_blocks
from greenfit.data import Batch, Dataset
from greenfit.model import Model
from greenfit.solvers import TRACEABLE


def forward(
    model: Model, data: Dataset, batch: Batch, solver: str, l2: float, block_rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `Step`. It sets no precision switch, as a graph cannot hold one."""
    operator, parameters = model.kernel.operator, model.kernel.effective_parameters()
    with torch.no_grad():
        inner = data.take(batch.inner)
        latents = join_rows([model.encoder(x) for x in row_blocks(inner.x, block_rows)])
        phi = fused_path.features(operator, parameters, batch.mask, latents)
        weights, ok = TRACEABLE[solver](phi, inner.targets - model.bias, l2)
        weights = torch.where(ok, weights, model.readout)
    outer = data.take(batch.outer)
    latents = model.encoder(outer.x)
    phi = fused_path.features(operator, parameters, batch.mask, latents)
    return latents.detach().sum(), phi.detach().sum(), outer.loss(phi @ weights + model.bias), ok
