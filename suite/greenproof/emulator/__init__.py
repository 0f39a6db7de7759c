"""An emulated accelerator, so that the device branches run where there is no GPU.

Its tensors have a device type of their own and live in host memory; each op runs torch's CPU
kernel. It shows that code obeys a device's rules, and says nothing about any hardware's speed.
"""

from greenproof.emulator.device import PERSONALITIES, Emulator, Personality, interceptors
from greenproof.emulator.installation import install

__all__ = ["PERSONALITIES", "Emulator", "Personality", "install", "interceptors"]
