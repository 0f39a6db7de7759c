"""Installs an emulated device under a name that greenfit and `--device` know."""

import torch

from greenfit import CudaBackend, devices
from greenproof.emulator.device import PERSONALITIES, Emulator, Personality
from greenproof.emulator.graphs import EmulatedGraph


class _Description(devices.Vendor):
    emulated = True
    oldest_torch = "2.10"  # for the hooks that let Python register a device

    def __init__(self, name: str, personality: Personality) -> None:
        self.emulator = Emulator(personality)
        self.name, self.label = name, f"{name} (emulated)"
        self.device_type = personality.device_type
        self.backend_class, self.guaranteed = personality.backend_class, personality.guaranteed

    def set_up_code(self) -> list[str]:
        if self.name not in PERSONALITIES:
            return []
        return ["from greenproof import emulator", f"emulator.install({self.name!r})"]

    def native_bfloat16(self, device: torch.device) -> bool:
        return self.backend_class is CudaBackend

    def graph_obstacle(self, device: torch.device) -> str | None:
        return None if self.emulator.personality.graphs else super().graph_obstacle(device)

    def graph(self, device: torch.device) -> EmulatedGraph:
        return EmulatedGraph(self.emulator)


def install(name: str, personality: Personality | None = None) -> None:
    """Register the device with torch and greenfit, for the rest of the process.

    Call it before the first backward pass, as autograd counts the devices once.
    """
    if name in devices.vendors():
        return
    personality = personality or PERSONALITIES[name]
    description = _Description(name, personality)
    description.load()
    from greenproof.emulator import registration  # needs the torch release checked above

    registration.register(description.emulator)
    devices.register(description)
