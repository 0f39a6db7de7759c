"""The description of torchvulkan, a backend with kernels of its own that runs without a GPU.

It is no built-in vendor: `auto` would then import it, and prefer a software renderer to the CPU.
"""

import re
import sys

import torch

from greenfit import devices
from greenfit.devices.plugin import PlugIn
from greenfit.devices.vendor import tool_output


class Vulkan(devices.Vendor):
    name = device_type = "vulkan"
    label = "Vulkan"
    package = "torchvulkan"
    oldest_torch = "2.10"
    install_hint = (
        "Install torchvulkan and a Vulkan driver; on Debian, mesa-vulkan-drivers has one that "
        "needs no GPU"
    )
    visibility_variables = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")

    def facts(self, device: torch.device) -> dict[str, object]:
        found = self.module.get_device_properties(device)
        # Mesa 22 gives its version as 0.0.1. The real one is in a text that this tool reads.
        summary = tool_output("vulkaninfo", "--summary") or ""
        info = re.search(rf"= {re.escape(found.name)}\n(?:.*\n)*?\s*driverInfo\s*= (.+)", summary)
        number = found.driver_version
        return {
            "driver": info[1] if info else f"{number >> 22}.{number >> 12 & 1023}.{number & 4095}",
            "vulkan": found.api_version,
            "torchvulkan": self.module.__version__,
        }


def describe(request: str = "") -> None:
    """If it is asked for by name or is imported already, and nobody else has described it."""
    known = devices.vendors().get(Vulkan.name)
    is_ours = type(known) is PlugIn and Vulkan.package in sys.modules
    if is_ours or (not known and request == Vulkan.name):
        devices.register(Vulkan())
