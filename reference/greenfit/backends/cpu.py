"""The CPU branch, whose bits must not change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from greenfit import arguments
from greenfit.backends.base import BaseBackend, Choices
from greenfit.errors import ArgumentError


@dataclass(frozen=True)
class CpuBackend(BaseBackend):
    """`threads` caps torch's threads during a fit. It is off by default, as it changes the bits."""

    name = "cpu"
    kernel_path = "reference"

    threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threads is not None:
            arguments.require_integer("threads", self.threads)
        if self.mixed is not None:
            raise ArgumentError("mixed is not for the CPU branch; use DeviceBackend(mixed=...)")
        if self.compile:
            raise ArgumentError(
                "compile would change the CPU branch's bits; use DeviceBackend(compile=True)"
            )

    def choices(self, device: torch.device) -> Choices:
        # Unfused AdamW calls torch.sqrt, whose float32 rounding differs between CPUs.
        return Choices(self.solver or "lstsq", "lstsq", True, torch.float64)

    def snapshot(self, model: nn.Module) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}

    @contextmanager
    def precision(self, device: torch.device) -> Iterator[None]:
        before = torch.get_num_threads()
        capped = self.threads is not None and self.threads < before
        try:
            if capped:
                torch.set_num_threads(self.threads or before)
            with super().precision(device):
                yield
        finally:
            if capped:
                torch.set_num_threads(before)
