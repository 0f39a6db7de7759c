"""AMD ROCm."""

import torch

from greenfit.devices.cuda import CudaRuntime
from greenfit.devices.vendor import release
from greenfit.errors import DeviceUnavailableError

_BFLOAT16_ARCHITECTURES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class Rocm(CudaRuntime):
    name = "rocm"
    label = "AMD ROCm"
    install_hint = "Install the amdgpu driver, and give this user access to /dev/kfd and /dev/dri"
    visibility_variables = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    numerics_variables = (
        *CudaRuntime.numerics_variables,
        "HSA_OVERRIDE_GFX_VERSION",
        "HIPBLASLT_ALLOW_TF32",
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

    def native_bfloat16(self, device: torch.device) -> bool:
        # is_bf16_supported is always true on a ROCm build.
        return self._architecture(device).startswith(_BFLOAT16_ARCHITECTURES)
