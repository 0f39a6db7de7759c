"""The kernel's formula as written. The CPU branch's bits depend on every line, and the block."""

from typing import NamedTuple

from torch import Tensor

from greenfit.blocks import join_rows, row_blocks
from greenfit.operators import LogValue, Operator, masked_product
from greenfit.precision import without_autocast

_BLOCK = 2**20  # elements of the largest tensor, [d, K, N, R]


class Parameters(NamedTuple):
    anchors: Tensor  # [R, d]
    log_sigma: Tensor  # [K, d]
    weights: Tensor  # [K], of the scales
    gates: Tensor  # [R], of the anchors


def _block(operator: Operator, t: Tensor, sigma: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    t, sigma = t[:, None], sigma.T.contiguous()[:, :, None, None]
    log_g, negative = operator.shape(t, sigma) if operator.shape else (None, None)
    if operator.decay:
        log_decay = operator.decay.distance(t) * operator.decay.rate(sigma)
        log_g = log_decay if log_g is None else log_decay + log_g
    assert log_g is not None
    log_terms, signs = masked_product(LogValue(log_g, negative), mask[:, None, None, None])
    terms = log_terms.exp() if signs is None else log_terms.exp() * signs
    return (weights[:, None, None] * terms).sum(0)


def features(operator: Operator, parameters: Parameters, mask: Tensor, z: Tensor) -> Tensor:
    with without_autocast(z.device):
        anchors, sigma = parameters.anchors.T.contiguous()[:, None], parameters.log_sigma.exp()
        rows = max(_BLOCK // (anchors.numel() * len(sigma)), 1)
        differences = (part.T.contiguous()[:, :, None] - anchors for part in row_blocks(z, rows))
        blocks = [_block(operator, t, sigma, mask, parameters.weights) for t in differences]
    return join_rows(blocks) * parameters.gates
