"""Encoder, Green kernel and linear readout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from greenfit import arguments, draws
from greenfit.arguments import Array
from greenfit.blocks import FEW_LAUNCHES, join_rows, row_blocks
from greenfit.devices import vendor_of
from greenfit.devices.switches import vendor_full_precision
from greenfit.kernel import GreenKernel
from greenfit.precision import exact_matmul

DEPTH = 2
WIDTH = 256


def _linear(random: np.random.RandomState, inputs: int, outputs: int) -> nn.Linear:
    # Built on the meta device, so that torch's global generator is not consumed.
    layer = nn.Linear(inputs, outputs, device="meta")
    bound = 1 / math.sqrt(inputs)
    layer.weight = nn.Parameter(draws.uniform(random, bound, outputs, inputs))
    layer.bias = nn.Parameter(draws.uniform(random, bound, outputs))
    return layer


def _encoder(input_dim: int, latent_dim: int, seed: int) -> nn.Sequential:
    random = draws.random_state(seed, draws.Stream.ENCODER)
    layers: list[nn.Module] = []
    for inputs in [input_dim] + [WIDTH] * (DEPTH - 1):
        layers += [
            _linear(random, inputs, WIDTH),
            nn.LayerNorm(WIDTH, dtype=torch.float32),
            nn.SiLU(),
        ]
    return nn.Sequential(*layers, _linear(random, WIDTH, latent_dim))


class Model(nn.Module):
    """Predicts Φ(encoder(x)) · readout + bias. The readout is solved for, never stepped."""

    readout: Tensor

    def __init__(
        self,
        input_dim: int,
        latent_dim: int,
        output_dim: int,
        *,
        n_anchors: int = 64,
        n_scales: int = 4,
        operator: str = "gaussian",
        seed: int = 0,
    ) -> None:
        super().__init__()
        arguments.require_integer("input_dim", input_dim)
        arguments.require_integer("output_dim", output_dim)
        kernel = GreenKernel(
            latent_dim, n_anchors=n_anchors, n_scales=n_scales, operator=operator, seed=seed
        )
        self.input_dim, self.latent_dim, self.output_dim = input_dim, latent_dim, output_dim
        self.encoder = _encoder(input_dim, latent_dim, seed)
        self.kernel = kernel
        self.bias = nn.Parameter(torch.zeros(output_dim, dtype=torch.float32))
        self.register_buffer("readout", torch.zeros(n_anchors, output_dim, dtype=torch.float32))

    @property
    def device(self) -> torch.device:
        return self.bias.device

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.kernel.check_operator(state_dict, f"{prefix}kernel.")  # before anything is overwritten
        super()._load_from_state_dict(state_dict, prefix, *args)

    def features(
        self,
        x: Array,
        *,
        mask: Array | None = None,
        path: str = "auto",
        encode: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Φ for the rows of `x`. `encode` stands in for the encoder's own forward pass."""
        arguments.require_float32("model", self.bias)
        x = arguments.as_matrix("x", x, columns=self.input_dim).to(self.device)
        encode, kernel = encode or self.encoder, self.kernel.bind(mask, path)
        with vendor_full_precision(vendor_of(self.device)):
            return join_rows([kernel(encode(block)) for block in row_blocks(x, FEW_LAUNCHES.rows)])

    def forward(self, x: Array, *, mask: Array | None = None, path: str = "auto") -> Tensor:
        """Outputs [N, output_dim]: class scores or regression values."""
        return exact_matmul(self.features(x, mask=mask, path=path), self.readout) + self.bias
