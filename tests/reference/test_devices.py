import itertools
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import greenfit
from greenfit import DeviceUnavailableError, devices, get_device
from greenfit.devices import registry, selection

CUDA = torch.device("cuda")
ACCELERATORS = ["mps", "cuda", "mlu", "xpu", "npu", "tpu", "acme"]
ORDERS = {
    "auto": ACCELERATORS,
    "igl": ["mps", "cuda"],
    "peft": ["cuda", "mps", "mlu", "xpu", "npu"],
    "webui": ["cuda", "mps", "xpu", "npu"],
    "npu,acme,cuda,cpu": ["npu", "acme", "cuda"],
}


class StandIn(devices.Vendor):
    def __init__(self, name, present):
        self.name = self.label = self.device_type = name
        self.present = present

    def count(self):
        return self.present

    def device(self, index):
        return SimpleNamespace(type=self.name)


def refusal(request, **options):
    with pytest.raises(DeviceUnavailableError) as caught:
        get_device(request, **options)
    return str(caught.value)


@pytest.mark.parametrize(("order", "preference"), ORDERS.items())
def test_every_order_over_every_combination(order, preference):
    for flags in itertools.product([0, 1], repeat=len(ACCELERATORS)):
        present = dict(zip(ACCELERATORS, flags, strict=True))
        for name, count in present.items():
            devices.register(StandIn(name, count))
        expected = next((name for name in preference if present[name]), "cpu")
        with warnings.catch_warnings(record=True) as announced:
            warnings.simplefilter("always")
            assert get_device(order).type == expected
        assert len(announced) == (expected == "cpu" and order in devices.ORDERS)


def test_the_plain_check_is_cached():
    devices.register(vendor := StandIn("acme", 1))
    get_device("acme")
    vendor.present = 0
    assert get_device("acme").type == "acme"


def test_index(cuda):
    cuda(count=2)
    assert get_device("CUDA:1") == torch.device("cuda:1")
    assert "index from 0 to 1" in refusal("cuda:2")


def test_forcing_the_cpu(cuda, monkeypatch):
    cuda()
    monkeypatch.setenv("GREENFIT_FORCE_CPU", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert get_device().type == "cpu"
    assert "GREENFIT_FORCE_CPU" in refusal("cuda")


@pytest.mark.parametrize("value", ["", "-1", "GPU-0a1b2c3d"])
def test_hidden_devices(cuda, monkeypatch, value):
    cuda(count=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert f"CUDA_VISIBLE_DEVICES={value!r}" in refusal("cuda")


def test_a_uuid_that_is_counted_as_zero_is_still_found(cuda, monkeypatch):
    cuda(device_count=lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0a1b2c3d")
    assert get_device("cuda:0") == torch.device("cuda:0")


@pytest.fixture
def driver(shell, monkeypatch):
    script = 'case "$1" in *name) echo NVIDIA T4;; *) echo 535.104.05;; esac'
    monkeypatch.setenv("PATH", shell.stand_in("nvidia-smi", script))


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(
    ("build", "diagnosis"),
    [
        (None, "without CUDA, although this machine has an NVIDIA T4"),
        (
            "13.0",
            "driver 535.104.05 is too old for this torch's CUDA 13.0. Update the driver to 580",
        ),
        ("12.6", "No CUDA GPUs are available"),
    ],
)
def test_a_gpu_that_torch_cannot_use(cuda, build, diagnosis):
    cuda(count=0, build=build)
    assert diagnosis in refusal("cuda")


@pytest.mark.parametrize(
    ("error", "diagnosis"),
    [
        ("CUDA error: no kernel image is available", "Tesla V100 (sm_70), only for sm_75, sm_90"),
        ("out of memory", "a first kernel failed (RuntimeError: out of memory)"),
    ],
)
def test_only_the_deep_check_runs_a_kernel(cuda, monkeypatch, error, diagnosis):
    def fail(vendor, device):
        raise RuntimeError(error)

    cuda("Tesla V100", (7, 0))
    monkeypatch.setattr(selection, "_run_a_kernel", fail)
    assert get_device("cuda") == CUDA
    assert diagnosis in refusal("cuda", deep=True)


def test_rocm_is_told_from_cuda(cuda):
    cuda(hip="7.2")
    assert [devices.vendor_of(get_device(name)).name for name in ("auto", "rocm")] == ["rocm"] * 2


def test_cuda_is_not_rocm(cuda):
    cuda()
    assert "without ROCm" in refusal("rocm")


@pytest.mark.parametrize(("architecture", "native"), [("gfx942:xnack-", True), ("gfx906", False)])
def test_rocm_bfloat16_follows_the_architecture(cuda, architecture, native):
    cuda(hip="7.2", get_device_properties=lambda _: SimpleNamespace(gcnArchName=architecture))
    assert devices.vendor_of(CUDA).native_bfloat16(CUDA) is native


@pytest.mark.parametrize(
    ("name", "capability", "quirks", "bfloat16", "xformers"),
    [
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), ["no-autocast", "cudnn-benchmark"], False, True),
        ("NVIDIA GeForce RTX 2060", (7, 5), [], False, True),
        ("NVIDIA GeForce GTX 1660", (6, 1), [], False, True),
        ("Tesla M60", (5, 2), [], False, False),
        ("NVIDIA H100", (9, 0), [], True, True),
        ("NVIDIA B200", (10, 0), [], True, False),
    ],
)
def test_nvidia_cards(cuda, name, capability, quirks, bfloat16, xformers):
    cuda(name, capability)
    vendor = devices.vendor_of(CUDA)
    assert [quirk.name for quirk in vendor.quirks(CUDA)] == quirks
    assert vendor.native_bfloat16(CUDA) is bfloat16
    assert vendor.facts(CUDA)["in_xformers_window"] is xformers


def test_gtx_16xx_gets_cudnn_benchmark_for_float16_only(cuda, monkeypatch):
    cuda("NVIDIA GeForce GTX 1650", (7, 5))
    monkeypatch.setattr(devices.Capabilities, "float16", True)
    assert not devices.Capabilities(CUDA).autocast
    for mixed, expected in (("float16", True), (None, False)):
        monkeypatch.setattr(devices.Capabilities, "half", torch.float16)
        with greenfit.CudaBackend(mixed=mixed).precision(CUDA):
            assert torch.backends.cudnn.benchmark is expected
        assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("fallback", "quirks"), [("0", ["no-autocast"]), ("1", ["no-autocast", "host-fallback"])]
)
def test_mps_quirks(monkeypatch, fallback, quirks):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", fallback)
    assert [quirk.name for quirk in registry.BUILT_IN["mps"].quirks(None)] == quirks


def test_a_torch_too_old_for_the_device(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    assert "too old for Apple MPS. Install torch 2.7" in refusal("mps")


@pytest.fixture
def xpu_without_a_driver(monkeypatch):
    def fail():
        raise RuntimeError("level_zero backend failed")

    monkeypatch.setattr(torch.xpu, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.xpu, "is_available", fail)


@pytest.mark.usefixtures("xpu_without_a_driver")
@pytest.mark.parametrize(
    ("platform", "diagnosis"),
    [("linux", "level_zero backend failed). Install Intel's GPU driver"), ("darwin", "on macOS")],
)
def test_xpu(monkeypatch, platform, diagnosis):
    monkeypatch.setattr(sys, "platform", platform)
    assert diagnosis in refusal("xpu")


def test_xla_on_the_cpu_is_no_tpu(xla):
    xla(lambda: ["CPU:0"])
    assert "CPU runtime, not on a TPU" in refusal("tpu")


def test_xla_runtime_error_is_kept(xla):
    def fail():
        raise RuntimeError("TPU initialization failed")

    xla(fail)
    assert "TPU initialization failed" in refusal("tpu")


@pytest.mark.parametrize(("runtime", "name"), [("TPU:0", "tpu"), ("CPU:0", "xla")])
def test_an_xla_device_is_a_tpu_on_a_tpu(xla, runtime, name):
    xla(lambda: [runtime])
    assert devices.vendor_of(torch.device("xla")).name == name


def test_the_cpu_goes_by_no_other_name():
    devices.register(vendor := StandIn("acme", 1))
    vendor.device_type, vendor.device = "cpu", lambda index: torch.device("cpu")
    assert "gives cpu" in refusal("acme")


def test_a_device_keeps_the_description_that_it_was_opened_by():
    for name in ("first", "second"):
        devices.register(vendor := StandIn(name, 1))
        vendor.device_type, vendor.device = "meta", lambda index: torch.device("meta")
    for name in ("second", "first"):
        assert devices.vendor_of(get_device(name)).name == name


def test_a_tpu_is_counted(xla):
    xla(lambda: ["TPU:0", "TPU:1"])
    assert registry.BUILT_IN["tpu"].count() == 2


@pytest.mark.parametrize("name", ["npu", "mlu"])
def test_a_missing_or_broken_vendor_package(shell, monkeypatch, name):
    assert f"torch_{name} is not installed" in refusal(name)
    selection._count.cache_clear()
    shell.write(f"torch_{name}.py", "raise OSError('libruntime.so not found')")
    monkeypatch.syspath_prepend(shell.folder)
    assert "does not import (OSError: libruntime.so not found)" in refusal(name)


def test_npu_is_set_and_loses_hf32(monkeypatch):
    chosen = []
    npu = SimpleNamespace(set_device=chosen.append, matmul=SimpleNamespace(allow_hf32=True))
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    vendor = registry.BUILT_IN["npu"]
    vendor.activate(SimpleNamespace(index=None))
    with vendor.full_precision():
        assert not npu.matmul.allow_hf32
    assert (chosen, npu.matmul.allow_hf32) == ([0], True)


def test_housekeeping_reaches_the_device_module(cuda):
    calls = []
    cuda(
        synchronize=lambda device: calls.append("synchronize"),
        manual_seed_all=calls.append,
        empty_cache=lambda: calls.append("empty"),
        mem_get_info=lambda device: (1, 2),
        max_memory_allocated=lambda device: 3,
    )
    vendor = devices.vendor_of(CUDA)
    vendor.synchronize(CUDA), vendor.seed(7), vendor.empty_cache()
    assert (calls, vendor.memory(CUDA), vendor.peak_memory(CUDA)) == (
        ["synchronize", 7, "empty"],
        (1, 2),
        3,
    )


def test_a_bare_device_module_is_enough(monkeypatch):
    calls = []

    class Module:
        def synchronize(self):
            calls.append("synchronize")

    monkeypatch.setattr(torch, "acme", Module(), raising=False)
    vendor = devices.plugin.PlugIn("acme")
    vendor.seed(0), vendor.empty_cache(), vendor.synchronize(None)
    assert (vendor.count(), vendor.memory(None), vendor.peak_memory(None)) == (1, None, None)
    assert calls == ["synchronize"]
