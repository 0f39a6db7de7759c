"""The branch for any other device."""

from dataclasses import dataclass

import torch

from greenfit.backends.base import BaseBackend, Choices, blocking_for
from greenfit.devices import capabilities


@dataclass(frozen=True)
class DeviceBackend(BaseBackend):
    """Chooses from the device's measured capabilities."""

    name = "device"

    def choices(self, device: torch.device) -> Choices:
        can = capabilities(device)
        solver = "device" if can.cholesky else "hybrid"
        # If the factor may be computed on the host anyway, it might as well be in float64.
        on_device = can.cholesky and can.linear_algebra["cholesky_ex"] == "device"
        return Choices(
            loop_solver=self.solver or solver,
            final_solver=self._final_solver("device" if on_device else "hybrid"),
            fused_optimizer=can.fused_adamw,
            accumulator=torch.float64 if can.float64 == "real" else torch.float32,
            blocking=blocking_for(device),
            compiled=self.compile,
        )
