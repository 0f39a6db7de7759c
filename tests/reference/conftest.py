"""Stand-ins for the vendors' runtimes. No test here has met the real hardware."""

import sys
from types import SimpleNamespace

import pytest
import torch

from greenfit.devices import registry, selection


@pytest.fixture(autouse=True)
def _fresh_detection(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_opened", {})
    for vendor in registry.BUILT_IN.values():
        for variable in (*vendor.visibility_variables, selection.FORCE_CPU):
            monkeypatch.delenv(variable, raising=False)
    selection._count.cache_clear()
    yield
    selection._count.cache_clear()


@pytest.fixture
def cuda(monkeypatch):
    def install(name="NVIDIA H100", capability=(9, 0), count=1, build="13.0", hip=None, **more):
        def init():
            raise RuntimeError("No CUDA GPUs are available")

        functions = {
            "is_available": lambda: count > 0,
            "device_count": lambda: count,
            "init": init,
            "set_device": lambda device: None,
            "get_device_name": lambda device: name,
            "get_device_capability": lambda device: capability,
            "get_arch_list": lambda: ["sm_75", "sm_90"],
        }
        for function, stand_in in (functions | more).items():
            monkeypatch.setattr(torch.cuda, function, stand_in)
        monkeypatch.setattr(torch.version, "cuda", None if hip else build)
        monkeypatch.setattr(torch.version, "hip", hip)

    return install


@pytest.fixture
def xla(monkeypatch):
    def install(real_devices):
        monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(real_devices=real_devices))

    return install
