"""NVIDIA CUDA."""

import re
import warnings

import torch

from greenfit.devices.graphs import CudaGraph, Graph
from greenfit.devices.vendor import NO_AUTOCAST, Quirk, Vendor, describe, release, tool_output
from greenfit.errors import DeviceUnavailableError

CUDNN_BENCHMARK = "cudnn-benchmark"

_GTX_16XX = (
    Quirk(NO_AUTOCAST, "GTX 16xx cards give NaN under float16 autocast"),
    Quirk(CUDNN_BENCHMARK, "GTX 16xx cards need cuDNN's benchmark mode for float16"),
)
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}


class CudaRuntime(Vendor):
    """What NVIDIA and AMD share: torch calls both `cuda`."""

    device_type = "cuda"
    compiler = "inductor"
    guaranteed = (
        *("float64", "float16", "fused_adamw"),
        *("cholesky_ex", "solve_triangular", "cholesky_solve"),
    )
    numerics_variables: tuple[str, ...] = ("PYTORCH_TUNABLEOP_ENABLED", "TORCH_DISABLE_NATIVE_JIT")

    def count(self) -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # explain_absence says it better
            return super().count()

    def activate(self, device: torch.device) -> None:
        if device.index is not None:
            self.module.set_device(device)

    def uses_magma(self) -> bool:
        return "magma" in str(torch.backends.cuda.preferred_linalg_library()).lower()

    def hidden_waits(self) -> str | None:
        if self.uses_magma():
            return "Cholesky is MAGMA's, which waits for the host below torch's dispatcher"
        return None


class Cuda(CudaRuntime):
    name = "cuda"
    label = "NVIDIA CUDA"
    install_hint = "Install the NVIDIA driver; in a container, pass the GPU in with --gpus all"
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    numerics_variables = (
        *CudaRuntime.numerics_variables,
        "NVIDIA_TF32_OVERRIDE",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
        "CUBLAS_WORKSPACE_CONFIG",
        "TORCH_LINALG_PREFER_CUSOLVER",
        "TORCH_BLAS_PREFER_CUBLASLT",
    )

    def describes_this_machine(self) -> bool:
        return not torch.version.hip

    def count(self) -> int:
        return super().count() if torch.version.cuda else 0

    def explain_absence(self) -> DeviceUnavailableError:
        gpu, driver, build = _smi("name"), _smi("driver_version"), torch.version.cuda
        if not build:
            hardware = f"although this machine has an {gpu}" if gpu else "and no GPU was found"
            return DeviceUnavailableError(
                f"torch {torch.__version__} was built without CUDA, {hardware}",
                "Install a CUDA build of torch; `nox -s conformance-cuda` picks one"
                if gpu
                else self.install_hint,
            )
        needed = _OLDEST_DRIVER.get(release(build)[0], 0)
        if driver and release(driver) < (needed,):
            return DeviceUnavailableError(
                f"NVIDIA driver {driver} is too old for this torch's CUDA {build}",
                f"Update the driver to {needed} or newer, or install a torch for an older CUDA",
            )
        absence = super().explain_absence()
        try:
            self.module.init()
        except RuntimeError as error:
            return DeviceUnavailableError(f"{absence.reason} ({describe(error)})", absence.remedy)
        return absence

    def explain_failure(self, device: torch.device, error: Exception) -> DeviceUnavailableError:
        if "no kernel image" not in str(error):
            return super().explain_failure(device, error)
        major, minor = self.module.get_device_capability(device)
        return DeviceUnavailableError(
            f"this torch has no kernels for the architecture of {self.device_name(device)} "
            f"(sm_{major}{minor}), only for {', '.join(self.module.get_arch_list())}",
            "Install a torch build that includes it; `nox -s conformance-cuda` picks one",
        )

    def facts(self, device: torch.device) -> dict[str, object]:
        capability = self.module.get_device_capability(device)
        return {
            "compute_capability": "{}.{}".format(*capability),
            "driver": _smi("driver_version"),
            "cuda": torch.version.cuda,
            "in_xformers_window": (6, 0) <= capability <= (9, 0),
        }

    def quirks(self, device: torch.device) -> tuple[Quirk, ...]:
        turing = self.module.get_device_capability(device) == (7, 5)
        return _GTX_16XX if turing and re.search(r"GTX 16\d\d", self.device_name(device)) else ()

    def native_bfloat16(self, device: torch.device) -> bool:
        # is_bf16_supported counts emulation.
        return bool(self.module.get_device_capability(device) >= (8, 0))

    def graph_obstacle(self, device: torch.device) -> str | None:
        return self.hidden_waits()

    def graph(self, device: torch.device) -> Graph:
        return CudaGraph(device)

    def reports_every_fallback(self) -> bool:
        # CUDA has no fallback, but MAGMA's routines work partly on the host.
        return not self.uses_magma()


def _smi(field: str) -> str | None:
    output = tool_output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return output.splitlines()[0] if output else None
