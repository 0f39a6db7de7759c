"""Makes the emulator stand in for the runtime of the target that STAND_IN names.

The vendor's own description, and all selection code, run unchanged. torch lets no plug-in take a
built-in device type such as cuda, so the description is pointed at the emulator's.
"""

import os
import sys
import warnings
from types import ModuleType, SimpleNamespace

import torch

from greenfit import CudaBackend, MpsBackend
from greenfit.devices import cuda
from greenfit.devices.registry import BUILT_IN
from greenproof.device.vulkan import Vulkan
from greenproof.emulator import Emulator, Personality, registration
from greenproof.emulator.graphs import EmulatedGraph

NAME = os.environ["STAND_IN"]
PERSONALITIES = {
    "cuda": Personality(backend_class=CudaBackend, tf32=True, graphs=True),
    "rocm": Personality(backend_class=CudaBackend, tf32=True),
    "mps": Personality(backend_class=MpsBackend, float64=False, autocast=False, whole_linear=True),
    "npu": Personality("npu"),
    "mlu": Personality("mlu"),
}
personality = PERSONALITIES.get(NAME, Personality())
registration.register(emulator := Emulator(personality))
device_type = personality.device_type

described = {**BUILT_IN, "vulkan": Vulkan}
real_type = described[NAME].device_type
for vendor in described.values():
    if vendor.device_type == real_type:  # its siblings too, which must not be taken for it
        vendor.device_type, vendor.emulated = device_type, True
        vendor.backend_class = personality.backend_class


def package(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


module = getattr(torch, device_type)
properties = SimpleNamespace(gcnArchName="gfx942", driver_version="1.0")
vars(module).update(
    set_device=lambda device: None,
    get_device_capability=lambda device: (9, 0),
    get_device_properties=lambda device: properties,
    _is_compiled=lambda: True,
    matmul=SimpleNamespace(allow_hf32=True),
)

if real_type == "cuda":
    torch.version.cuda, torch.version.hip = ("13.0", None) if NAME == "cuda" else (None, "7.2")
    modes, wait = [0], emulator.synchronize

    def synchronize():
        if modes[-1]:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        wait()

    emulator.synchronize = synchronize
    cuda.CudaGraph = lambda device: EmulatedGraph(emulator)
    vars(module).update(get_sync_debug_mode=lambda: modes[-1], set_sync_debug_mode=modes.append)
elif real_type == "mps":
    torch.backends.mps.is_built = torch.backends.mps.is_available = lambda: True
elif real_type == "xla":
    package(
        "torch_xla",
        __version__="2.9.0",
        real_devices=lambda: [f"{os.environ['PJRT_DEVICE']}:0"],
        device=lambda index: torch.device(device_type),
        sync=lambda wait=False: emulator.synchronize(),
    )
    package("torch_xla.backends", get_mat_mul_precision=lambda: "highest")
    package("torch_xla.debug.metrics", counter_names=list)
elif real_type == "vulkan":
    package("torchvulkan")
    vars(properties).update(name="Stand-in", driver_version=1, api_version="1.3")
    module.__version__ = "0.2.1"
else:
    package(f"torch_{NAME}")
    torch.backends.mlu = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=True))
