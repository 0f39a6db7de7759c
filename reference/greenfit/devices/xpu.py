"""Intel XPU, through torch's own `torch.xpu`."""

import sys

import torch

from greenfit.devices.vendor import NO_AUTOCAST, Quirk, Vendor
from greenfit.errors import DeviceUnavailableError


class Xpu(Vendor):
    name = device_type = "xpu"
    label = "Intel XPU"
    compiler = "inductor"
    oldest_torch = "2.6"
    install_hint = "Install Intel's GPU driver (Level Zero), and give this user access to /dev/dri"
    visibility_variables = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")
    numerics_variables = (
        "PYTORCH_ENABLE_XPU_FALLBACK",
        "PYTORCH_DEBUG_XPU_FALLBACK",
        "TORCH_DISABLE_NATIVE_JIT",
    )
    guaranteed = ("float16",)

    def load(self) -> None:
        if sys.platform == "darwin":
            raise DeviceUnavailableError("XPU does not run on macOS", "Use mps there")
        if not self.module._is_compiled():
            raise DeviceUnavailableError(
                f"torch {torch.__version__} was built without XPU",
                "For an Intel GPU, install an XPU build; `nox -s conformance-xpu` picks one",
            )
        super().load()

    def facts(self, device: torch.device) -> dict[str, object]:
        return {"driver": self.module.get_device_properties(device).driver_version}

    def quirks(self, device: torch.device) -> tuple[Quirk, ...]:
        return (Quirk(NO_AUTOCAST, "autocast's coverage on XPU varies between cards"),)

    def native_bfloat16(self, device: torch.device) -> bool:
        properties = self.module.get_device_properties(device)
        return bool(getattr(properties, "has_bfloat16_conversions", False))

    def memory(self, device: torch.device) -> tuple[int, int] | None:
        try:
            return super().memory(device)
        except RuntimeError:  # some cards cannot report free memory
            return None
