"""Apple Metal Performance Shaders."""

import os
import platform

import torch

from greenfit.devices.cpu import Cpu
from greenfit.devices.vendor import NO_AUTOCAST, Quirk, Vendor
from greenfit.errors import DeviceUnavailableError

_FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"


class Mps(Vendor):
    name = device_type = "mps"
    label = "Apple MPS"
    compiler = "inductor"
    oldest_torch = "2.7"  # MpsBackend needs a native cholesky_ex
    install_hint = "Run natively on an Apple-silicon Mac; containers cannot reach Metal"
    guaranteed = ("float16", "cholesky_ex", "solve_triangular")
    numerics_variables = (_FALLBACK, "PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL")

    def load(self) -> None:
        if not torch.backends.mps.is_built():
            raise DeviceUnavailableError(
                f"torch {torch.__version__} was built without MPS", self.install_hint
            )
        super().load()

    def count(self) -> int:
        return int(torch.backends.mps.is_available())

    def device_name(self, device: torch.device) -> str:
        return Cpu().device_name(device)

    def facts(self, device: torch.device) -> dict[str, object]:
        return {"driver": f"macOS {platform.mac_ver()[0]}"}

    def quirks(self, device: torch.device) -> tuple[Quirk, ...]:
        manual = Quirk(NO_AUTOCAST, "autocast's coverage on MPS varies between torch releases")
        hidden = Quirk("host-fallback", f"{_FALLBACK} lets missing ops run on the host, unseen")
        return (manual,) if self.reports_every_fallback() else (manual, hidden)

    def seed(self, seed: int) -> None:
        self.module.manual_seed(seed)

    def memory(self, device: torch.device) -> tuple[int, int] | None:
        total = self.module.recommended_max_memory()
        return total - self.module.driver_allocated_memory(), total

    def reports_every_fallback(self) -> bool:
        return os.environ.get(_FALLBACK, "0") == "0"
