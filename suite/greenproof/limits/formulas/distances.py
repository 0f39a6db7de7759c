"""Distances between sets of points."""

import math

import torch
from torch import Tensor

from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.formulas.products import bilinear
from greenproof.limits.registry import Trait, define, formula


@formula("_cdist_forward", Trait.MATMUL)
def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    if p == 2 and (mode == 1 or (not mode and max(a.shape[-2], b.shape[-2]) > 25)):
        return _euclidean_distances(a, b)  # as torch documents
    distances: Tensor = torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)
    return distances


@formula("_euclidean_dist", Trait.MATMUL)
def _euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :]
    return bilinear(torch.matmul, -2 * a, b.mT, squares).clamp(min=0).sqrt()


@formula("_pdist_forward", Trait.MATMUL)
def _pdist(x: Tensor, p: float) -> Tensor:
    rows, columns = torch.triu_indices(len(x), len(x), 1)
    return _cdist(x, x, p, mode=2)[rows, columns]


@formula("_cdist_backward", Trait.MATMUL)
def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if not gradient.numel():
        return torch.zeros_like(a)
    gaps, distances = a[..., None, :] - b[..., None, :, :], distances[..., None]
    if p == 0:
        slopes = torch.zeros_like(gaps)
    elif p == math.inf:
        arithmetic = IN_FORCE.get()  # the distance is one of the gaps, rounded
        least = distances * (1 - 2 * (arithmetic.unit + arithmetic.coarse))
        slopes = gaps.sign().where(gaps.abs() >= least, 0)
    else:
        slopes = gaps.sign() * ((gaps.abs() / distances) ** (p - 1) if p != 1 else 1)
    return (gradient[..., None] * slopes).masked_fill(distances == 0, 0).sum(-2)


@formula("_pdist_backward", Trait.MATMUL)
def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(len(x), len(x), 1)

    def square(pairs: Tensor) -> Tensor:
        upper = pairs.new_zeros(len(x), len(x)).index_put((rows, columns), pairs)
        return upper.index_put((columns, rows), pairs)

    return _cdist_backward(square(gradient), x, x, p, square(distances))


define("_cdist_forward _euclidean_dist _pdist_forward", Trait.ZEROS_ADD_NOTHING)
