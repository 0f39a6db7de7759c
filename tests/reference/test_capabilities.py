"""What a device is found to lack, and the code path that follows from it."""

import pytest
import torch

import greenfit
from greenfit import devices
from greenfit.devices import probes, refusals, registry

CUDA = torch.device("cuda")


class Acme(devices.Vendor):
    name = label = device_type = "acme"


@pytest.mark.parametrize(
    ("device", "name", "path"),
    [
        ("cpu", "cpu", "reference"),
        ("cuda:1", "cuda", "fast"),
        ("mps", "mps", "fast"),
        ("xpu", "device", "fast"),
    ],
)
def test_select_backend(device, name, path):
    backend = greenfit.select_backend(device)
    assert (backend.name, backend.kernel_path) == (name, path)


@pytest.mark.parametrize(
    ("place", "float64", "expected"),
    [
        ("device", "real", ("device", "device", torch.float64)),
        ("host-fallback", "float32", ("device", "hybrid", torch.float32)),
        ("missing", "absent", ("hybrid", "hybrid", torch.float32)),
    ],
)
def test_device_backend_chooses_by_capability(monkeypatch, place, float64, expected):
    can = devices.capabilities(torch.device("cpu"))
    monkeypatch.setitem(vars(can), "linear_algebra", {"cholesky_ex": place})
    monkeypatch.setitem(vars(can), "float64", float64)
    chosen = greenfit.DeviceBackend().choices(can.device)
    assert (chosen.loop_solver, chosen.final_solver, chosen.accumulator) == expected


@pytest.mark.parametrize(
    ("bfloat16", "float16", "half"),
    [
        ("native", True, torch.bfloat16),
        ("emulated", True, torch.float16),
        ("emulated", False, torch.bfloat16),
        ("absent", False, None),
    ],
)
def test_preferred_half_type(bfloat16, float16, half):
    can = devices.Capabilities(torch.device("cpu"))
    vars(can).update(bfloat16=bfloat16, float16=float16)
    assert can.half == half


CUSOLVER = "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR.\nTry other supported backends."
MPS_FLOAT8 = (
    "Trying to convert Float8_e4m3fn to the MPS backend but it does not have support for it"
)


@pytest.mark.parametrize(
    ("feature", "error", "outcome"),
    [
        ("float64", TypeError("the MPS framework doesn't support float64"), "absent"),
        ("float64", RuntimeError("Required aspect fp64 is not supported on the device"), "absent"),
        ("float16", RuntimeError("\"addmm\" not implemented for 'Half'"), "absent"),
        ("float8", RuntimeError("Undefined type Float8_e4m3fn"), "absent"),
        ("cholesky_ex", NotImplementedError("Could not run 'aten::linalg_cholesky_ex'"), "absent"),
        ("float16", RuntimeError("BFloat16 is not supported"), "error"),
        ("float64", RuntimeError("Tensor self not implemented for DT_DOUBLE"), "absent"),
        ("bfloat16", TypeError("BFloat16 is not supported on MPS"), "absent"),
        ("cholesky_ex", RuntimeError("linalg_cholesky_ex is not implemented for acme"), "absent"),
        ("float64", TypeError("this device doesn't support torch.float64"), "absent"),
        ("cholesky64", TypeError("acme does not support dtype=torch.double"), "absent"),
        ("float64", TypeError("torch.DoubleTensor is unsupported on acme"), "absent"),
        ("float64", RuntimeError("Unsupported input type: at::kDouble"), "absent"),
        ("float16", RuntimeError("Unsupported dtype for matmul: c10::Half"), "absent"),
        ("float8", TypeError(MPS_FLOAT8), "absent"),
        ("cholesky_ex", RuntimeError("'aten::linalg_cholesky_ex.L' is not supported"), "absent"),
        ("float16", TypeError("acme doesn't support torch.bfloat16"), "error"),
        ("float16", RuntimeError("this kernel only supports float16"), "error"),
        ("float16", RuntimeError("Half tensor has unsupported strides"), "error"),
        ("float64", RuntimeError("INTERNAL ASSERT FAILED: unsupported type Double"), "error"),
        ("float16", RuntimeError("gemm_half_kernel failed: unsupported alignment"), "error"),
        ("float64", RuntimeError("double free detected in unsupported state"), "error"),
        ("float16", RuntimeError("kernel launch failed"), "error"),
        ("float64", TypeError("'NoneType' object is not subscriptable"), "error"),
        ("cholesky_ex", RuntimeError(CUSOLVER), "error"),
        ("cholesky_ex", RuntimeError("this workspace size is not supported"), "error"),
    ],
)
def test_a_broken_feature_is_not_taken_for_an_absent_one(feature, error, outcome):
    def fail(device):
        raise error

    found = probes.probe(feature, fail, Acme(), torch.device("cpu"))
    assert (found.outcome, str(error)[:30] in found.evidence) == (outcome, True)


@pytest.mark.parametrize(
    ("error", "refuses"),
    [
        (NotImplementedError(), True),
        (TypeError("this device doesn't support torch.float64"), True),
        (RuntimeError("Undefined type Float8_e4m3fn"), True),
        (RuntimeError("avg_pool only supports 4-d input"), True),
        (RuntimeError(CUSOLVER), False),
        (RuntimeError("an illegal memory access; device-side asserts are not supported"), False),
        (RuntimeError("out of memory: expandable segments are not supported"), False),
        (RuntimeError("double free detected in unsupported state"), False),
        (TypeError("unsupported operand type(s) for +: 'NoneType' and 'int'"), False),
        (TypeError("'tuple' object does not support item assignment"), False),
        (TypeError("'<' not supported between instances of 'str' and 'int'"), False),
        (OSError("Operation not supported"), False),
    ],
)
def test_a_crash_is_no_refusal_of_an_op(error, refuses):
    assert refusals.is_refusal(error) is refuses


@pytest.mark.parametrize("feature", ["cholesky_ex", "float64", "float16", "fused_adamw"])
def test_cuda_cannot_lack_what_its_stack_is_known_to_have(feature):
    def refuse(device):
        raise NotImplementedError

    assert probes.probe(feature, refuse, registry.BUILT_IN["cuda"], CUDA).outcome == "error"


@pytest.mark.parametrize(("version", "is_hidden"), [("2.9.1+rocm7.2", True), ("2.13.0", False)])
def test_older_rocm_waits_unseen_in_cholesky(monkeypatch, version, is_hidden):
    monkeypatch.setattr(torch, "__version__", version)
    assert bool(registry.BUILT_IN["rocm"].hidden_waits()) is is_hidden
