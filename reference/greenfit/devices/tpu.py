"""Google TPU, and XLA on any other runtime."""

import importlib
import os
import sys
from typing import Any

import torch

from greenfit.devices.tracing import TracingRuntime
from greenfit.errors import DeviceUnavailableError


class Xla(TracingRuntime):
    name = device_type = "xla"
    label = "XLA"
    package = "torch_xla"
    oldest_torch = "2.8"  # for torch_xla.backends
    install_hint = "Install the torch_xla release that matches torch; on a TPU, torch_xla[tpu]"
    visibility_variables = ("TPU_VISIBLE_CHIPS",)
    numerics_variables = ("PJRT_DEVICE", "XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_FLAGS")
    metrics_module = "torch_xla.debug.metrics"

    @property
    def module(self) -> Any:
        return importlib.import_module("torch_xla")

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self.runtime() == "CPU"

    def runtime(self) -> str:
        # runtime.device_type() only echoes PJRT_DEVICE; this asks the runtime.
        return str(self.module.real_devices()[0]).partition(":")[0]

    def count(self) -> int:
        return len(self.module.real_devices())

    def device(self, index: int | None) -> torch.device:
        return torch.device(self.module.device(index))

    def activate(self, device: torch.device) -> None:
        # Products default to bfloat16 operands. Compiled graphs keep the setting that they were
        # traced under, so it is set once and not restored.
        backends = importlib.import_module("torch_xla.backends")
        if backends.get_mat_mul_precision() != "highest":
            backends.set_mat_mul_precision("highest")

    def set_up_code(self) -> list[str]:
        return ["import torch_xla.backends", 'torch_xla.backends.set_mat_mul_precision("highest")']

    def device_name(self, device: torch.device) -> str:
        return f"XLA on its {self.runtime()} runtime"

    def facts(self, device: torch.device) -> dict[str, object]:
        return {"driver": f"torch_xla {self.module.__version__}"}

    def native_bfloat16(self, device: torch.device) -> bool:
        return self.runtime() == "TPU"

    def end_step(self, device: torch.device) -> None:
        self.module.sync()

    def synchronize(self, device: torch.device) -> None:
        self.module.sync(wait=True)

    def seed(self, seed: int) -> None:
        self.module.manual_seed(seed)

    def memory(self, device: torch.device) -> tuple[int, int] | None:
        usage = self._usage(device)
        return (usage["bytes_limit"] - usage["bytes_used"], usage["bytes_limit"]) if usage else None

    def peak_memory(self, device: torch.device) -> int | None:
        return self._usage(device).get("peak_bytes_used")

    def _usage(self, device: torch.device) -> dict[str, int]:
        if self.on_host:
            return {}
        return dict(importlib.import_module("torch_xla.core.xla_model").get_memory_info(device))


class Tpu(Xla):
    name = "tpu"
    label = "Google TPU"

    def describes_this_machine(self) -> bool:
        return "torch_xla" in sys.modules and self.runtime() == "TPU"

    def count(self) -> int:
        if self.runtime() != "TPU":
            raise DeviceUnavailableError(
                f"torch_xla runs on its {self.runtime()} runtime, not on a TPU "
                f"(PJRT_DEVICE={os.environ.get('PJRT_DEVICE', '')!r})",
                "On a TPU host, install torch_xla[tpu] and set PJRT_DEVICE=TPU; "
                "for the runtime that is here, ask for the device xla",
            )
        return super().count()
