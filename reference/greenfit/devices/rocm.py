"""AMD ROCm."""

import os

import torch

from greenfit.devices.cuda import CudaRuntime
from greenfit.devices.vendor import release
from greenfit.errors import DeviceUnavailableError

_BFLOAT16_ARCHITECTURES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_ROCBLAS_ALTERNATE = "ROCBLAS_INTERNAL_FP16_ALT_IMPL"
_MIOPEN_ALTERNATE = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"


class Rocm(CudaRuntime):
    name = "rocm"
    label = "AMD ROCm"
    install_hint = "Install the amdgpu driver, and give this user access to /dev/kfd and /dev/dri"
    visibility_variables = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    numerics_variables = (
        *CudaRuntime.numerics_variables,
        "HSA_OVERRIDE_GFX_VERSION",
        "HIPBLASLT_ALLOW_TF32",
        _MIOPEN_ALTERNATE,
        _ROCBLAS_ALTERNATE,
        f"{_ROCBLAS_ALTERNATE}_RNZ",
    )

    def describes_this_machine(self) -> bool:
        return bool(torch.version.hip)

    def uses_magma(self) -> bool:
        # hipSOLVER's Cholesky came with pytorch/pytorch 163977, after torch 2.9.
        return release(torch.__version__) < (2, 10) or super().uses_magma()

    def count(self) -> int:
        if not torch.version.hip:
            raise DeviceUnavailableError(
                f"torch {torch.__version__} was built without ROCm",
                "For an AMD GPU, install a ROCm build; `nox -s conformance-rocm` picks one",
            )
        return super().count()

    def _architecture(self, device: torch.device) -> str:
        return str(self.module.get_device_properties(device).gcnArchName)

    def facts(self, device: torch.device) -> dict[str, object]:
        return {"architecture": self._architecture(device), "hip": torch.version.hip}

    def float16_through_bfloat16(self, kind: str, *, is_backward: bool) -> bool:
        """MI200 flushes float16 subnormals, so by default its gradients go through bfloat16."""
        # A convolution may run in either library.
        variables = [_ROCBLAS_ALTERNATE, *([] if kind == "matmul" else [_MIOPEN_ALTERNATE])]
        settings = (os.environ.get(name, "1" if is_backward else "0") for name in variables)
        is_on = any(setting != "0" for setting in settings)
        return is_on and self._architecture(torch.device("cuda")).startswith("gfx90a")

    def native_bfloat16(self, device: torch.device) -> bool:
        # is_bf16_supported is always true on a ROCm build.
        return self._architecture(device).startswith(_BFLOAT16_ARCHITECTURES)
