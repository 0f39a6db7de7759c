"""Seeded inputs for fits, kernels and solvers. Fit data has the same bits on every machine."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenproof.records.specification import SIZES as SIZES
from greenproof.records.specification import Size as Size

ENCODER_WIDTH = 256
OUTPUTS = 3


def single(array: Any) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


@dataclass(frozen=True)
class Problem:
    """A whole fit: data, model and schedule."""

    size: Size
    x: Tensor
    y: Tensor
    held_x: Tensor
    held_y: Tensor
    seed: int
    operator: str = "gaussian"
    epochs: int = 3
    lr: float = 1e-3
    l2: float = 1e-3
    patience: int | None = None


def fit_problem(size: str, seed: int, *, classify: bool = False, **options: Any) -> Problem:
    """Targets that are a noisy polynomial of three features.

    Only single multiplications and additions are used, which round alike everywhere.
    """
    shape = SIZES[size]
    random = np.random.RandomState(seed)
    x = random.normal(size=(shape.rows + shape.rows // 3, shape.features))
    a, b, c = x.T[:OUTPUTS]
    scores = np.stack([a * b + c, b * b - 1 - a, a - c * b], axis=1)
    scores += 0.3 * random.normal(size=scores.shape)
    y = torch.tensor(scores.argmax(1)) if classify else single(scores)
    train, held = slice(shape.rows), slice(shape.rows, None)
    return Problem(shape, single(x[train]), y[train], single(x[held]), y[held], seed, **options)


class KernelShape(NamedTuple):
    rows: int
    anchors: int
    scales: int
    latent_dim: int
    offset: float = 0.0  # of latents and anchors alike
    spread: float = 0.7
    log_sigma: tuple[float, float] = (-1.5, 1.5)
    masked: bool = False
    apart: float = 0.0  # every other latent and anchor is moved this far from the rest


@dataclass(frozen=True)
class KernelCase:
    operator: str
    inputs: dict[str, Tensor]  # z, anchors, log_sigma, anchor_logits, scale_logits
    mask: Tensor
    upstream: Tensor  # the gradient that reaches Φ


def kernel_case(operator: str, shape: KernelShape, seed: int) -> KernelCase:
    random = np.random.RandomState(seed)

    def points(count: int) -> Tensor:
        cloud = shape.offset + shape.spread * random.normal(size=(count, shape.latent_dim))
        cloud[::2] += shape.apart
        return single(cloud)

    z, anchors = points(shape.rows), points(shape.anchors)
    if shape.rows > 1:
        z[-1] = anchors[-1]  # t = 0, where |t| has its kink
    mask = torch.ones(shape.latent_dim)
    if shape.masked:
        mask[1::2] = 0
    inputs = {
        "z": z,
        "anchors": anchors,
        "log_sigma": single(random.uniform(*shape.log_sigma, (shape.scales, shape.latent_dim))),
        "anchor_logits": single(random.normal(size=shape.anchors)),
        "scale_logits": single(random.normal(size=shape.scales)),
    }
    return KernelCase(operator, inputs, mask, single(random.normal(size=shape[:2])))


class SolveShape(NamedTuple):
    rows: int
    anchors: int
    targets: int
    l2: float = 1e-3
    rank: int | None = None
    noise: float = 0.3  # the part of y that Φ cannot explain
    phi_scale: float = 1.0
    y_scale: float = 1.0


class SolveCase(NamedTuple):
    phi: Tensor
    y: Tensor
    l2: float


def solve_case(shape: SolveShape, seed: int) -> SolveCase:
    """Overlapping Gaussian bumps, as the workload makes them: the ridge sets the conditioning."""
    random = np.random.RandomState(seed)
    points = random.normal(size=(shape.rows, 3))
    centres = random.normal(size=(shape.rank or shape.anchors, 3))
    distances = torch.cdist(torch.tensor(points), torch.tensor(centres)).numpy()
    phi = np.exp(-(distances**2) / 4)[:, np.arange(shape.anchors) % len(centres)]
    y = phi @ random.normal(size=(shape.anchors, shape.targets)) / math.sqrt(shape.anchors)
    y += shape.noise * random.normal(size=y.shape)
    return SolveCase(single(phi * shape.phi_scale), single(y * shape.y_scale), shape.l2)
