"""Huawei Ascend NPU."""

from contextlib import AbstractContextManager

import torch

from greenfit.devices.vendor import Quirk, Vendor, overridden


class Npu(Vendor):
    name = device_type = "npu"
    label = "Huawei NPU"
    package = "torch_npu"
    install_hint = "For an Ascend NPU, install CANN, the CPU build of torch and its torch-npu"
    visibility_variables = ("ASCEND_RT_VISIBLE_DEVICES",)
    guaranteed = ("float16",)
    numerics_variables = ("TORCH_NPU_FALLBACK_CPU_DISABLE", "INF_NAN_MODE_ENABLE")

    def activate(self, device: torch.device) -> None:
        self.module.set_device(device.index or 0)

    def quirks(self, device: torch.device) -> tuple[Quirk, ...]:
        return (Quirk("set-device", "an NPU has no context until set_device is called"),)

    def full_precision(self) -> AbstractContextManager[object]:
        return overridden(self.module.matmul, "allow_hf32", False)

    def reduced_precision(self) -> bool:
        return bool(self.module.matmul.allow_hf32)
