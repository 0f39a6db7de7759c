"""The branch for Apple GPUs, which have no float64."""

from dataclasses import dataclass

import torch

from greenfit.backends.base import BaseBackend, Choices


@dataclass(frozen=True)
class MpsBackend(BaseBackend):
    """Keeps float64 off the device, and makes the final solve with the hybrid solver."""

    name = "mps"

    def choices(self, device: torch.device) -> Choices:
        # The hybrid's copy drains the queue, which matters in the loop and not for one solve.
        return Choices(
            self.solver or "device", "hybrid", False, torch.float32, compiled=self.compile
        )
