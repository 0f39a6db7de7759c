"""The Green kernel: latents in, features Φ out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from greenfit import arguments, compiler, draws, fused_path, reference_path
from greenfit.arguments import Array
from greenfit.backends import blocking_for, select_backend
from greenfit.blocks import Blocking
from greenfit.errors import ArgumentError
from greenfit.fast_path import FastPath
from greenfit.operators import OPERATORS
from greenfit.precision import without_autocast

NAME_KEY = "operator_name"  # of the buffer by which a state dict names its operator

Features = Callable[[Tensor], Tensor]


class GreenKernel(nn.Module):
    """Φ[n, r] = sigmoid(ρ[r]) · Σ_k softmax(g)[k] · Π_j G(z[n, j] − μ[r, j], σ[k, j]) ^ m[j]."""

    def __init__(
        self,
        latent_dim: int,
        *,
        n_anchors: int = 64,
        n_scales: int = 4,
        operator: str = "gaussian",
        seed: int = 0,
    ) -> None:
        super().__init__()
        arguments.require_integer("latent_dim", latent_dim)
        arguments.require_integer("n_anchors", n_anchors)
        arguments.require_integer("n_scales", n_scales)
        arguments.require_choice("operator", operator, OPERATORS)
        arguments.require_seed(seed)
        self.latent_dim, self.n_anchors, self.n_scales = latent_dim, n_anchors, n_scales
        self.operator = operator
        random = draws.random_state(seed, draws.Stream.KERNEL)
        log_sigma = torch.tensor(np.linspace(-1.5, 1.5, n_scales), dtype=torch.float32)
        self.anchors = nn.Parameter(draws.normal(random, 0.5, n_anchors, latent_dim))
        self.log_sigma = nn.Parameter(log_sigma[:, None].repeat(1, latent_dim))
        self.anchor_logits = nn.Parameter(torch.ones(n_anchors, dtype=torch.float32))
        self.scale_logits = nn.Parameter(torch.zeros(n_scales, dtype=torch.float32))
        self.register_buffer(NAME_KEY, self._operator_name(self.anchors.device))

    def forward(self, z: Array, *, mask: Array | None = None, path: str = "auto") -> Tensor:
        """Features [N, R] for latents [N, d]. Values are not checked, as that would read them."""
        z = arguments.as_matrix("z", z, columns=self.latent_dim).to(self.anchors.device)
        return self.bind(mask, path)(z)

    def bind(self, mask: Array | None, path: str, blocking: Blocking | None = None) -> Features:
        """The kernel as a function of z, good until a parameter changes."""
        arguments.require_choice("path", path, ("auto", "reference", "fast", "compiled"))
        device, operator, mask = self.anchors.device, OPERATORS[self.operator], self._as_mask(mask)
        if path == "auto":
            path = select_backend(device).kernel_path
        with without_autocast(device):
            parameters = self.effective_parameters()
            if path == "fast":
                return FastPath(operator, parameters, mask, blocking or blocking_for(device))
        if path == "compiled":
            compiler.require(device, 'path="compiled"')
            features = fused_path.features
            return partial(compiler.call, features, device, self.operator, parameters, mask)
        return partial(reference_path.features, operator, parameters, mask)

    def effective_parameters(self) -> reference_path.Parameters:
        weights, gates = self.scale_logits.softmax(0), self.anchor_logits.sigmoid()
        return reference_path.Parameters(self.anchors, self.log_sigma, weights, gates)

    def _operator_name(self, device: torch.device) -> Tensor:
        """As a float tensor, it survives what people do to state dicts: casts and averaging."""
        return torch.tensor(list(self.operator.encode()), dtype=torch.float32, device=device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not hasattr(self, NAME_KEY):  # pickled by release 0.2 or earlier
            self.register_buffer(NAME_KEY, self._operator_name(self.anchors.device))

    def check_operator(self, state_dict: dict[str, Any], prefix: str) -> None:
        """State dicts of release 0.2 and earlier name no operator, and load into any."""
        saved = state_dict.get(prefix + NAME_KEY)
        codes = [] if saved is None else [round(code, 0) for code in saved.tolist()]
        named = next((name for name in OPERATORS if list(name.encode()) == codes), None)
        if named is None:
            place = state_dict.get(f"{prefix}anchors", self.anchors).device
            state_dict[prefix + NAME_KEY] = self._operator_name(place)
        elif named != self.operator:
            raise ArgumentError(
                f"state_dict is of the operator {named!r}, and this kernel's is "
                f"{self.operator!r}; build it with operator={named!r}"
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.check_operator(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _as_mask(self, mask: Array | None) -> Tensor:
        if mask is None:
            return self.anchors.new_ones(self.latent_dim)
        tensor = arguments.as_tensor("mask", mask)
        if tensor.shape != (self.latent_dim,):
            raise ArgumentError(
                f"mask must have shape [{self.latent_dim}], not {list(tensor.shape)}"
            )
        return tensor.detach().float().to(self.anchors.device)
