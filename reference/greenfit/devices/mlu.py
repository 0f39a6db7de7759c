"""Cambricon MLU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from greenfit.devices.switches import matmul_precision
from greenfit.devices.vendor import Vendor, overridden


class Mlu(Vendor):
    name = device_type = "mlu"
    label = "Cambricon MLU"
    package = "torch_mlu"
    install_hint = "For a Cambricon MLU, install the driver, torch and torch_mlu from Cambricon"
    visibility_variables = ("MLU_VISIBLE_DEVICES",)
    numerics_variables = ("ENABLE_FALLBACK_TO_CPU", "TORCH_ALLOW_TF32_CNMATMUL_OVERRIDE")
    guaranteed = ("float16",)

    @property
    def _flags(self) -> Any:
        return getattr(torch.backends, self.name).matmul

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        # TF32 follows torch's global precision, which only the outer block restores exactly.
        with matmul_precision(tf32=False), overridden(self._flags, "allow_tf32", False):
            yield

    def reduced_precision(self) -> bool:
        return bool(self._flags.allow_tf32)
