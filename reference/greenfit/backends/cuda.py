"""The branch for CUDA and ROCm."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from greenfit.backends.base import BaseBackend, Choices
from greenfit.devices import vendor_of
from greenfit.devices.cuda import CUDNN_BENCHMARK
from greenfit.devices.switches import matmul_precision, vendor_full_precision
from greenfit.devices.vendor import overridden


@dataclass(frozen=True)
class CudaBackend(BaseBackend):
    """`tf32` reaches the encoder alone: the kernel and the solvers switch it off for themselves.

    `replay` takes the steps from a CUDA graph.
    """

    name = "cuda"

    tf32: bool = True
    replay: bool = field(default=True, kw_only=True)

    def choices(self, device: torch.device) -> Choices:
        solvers = self.solver or "device", self._final_solver("device")
        return Choices(*solvers, True, torch.float64, compiled=self.compile, replayed=self.replay)

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        # A graph reads the rate from a float32 tensor, and a launched step should get the same.
        return super().optimizer(parameters, float(np.float32(lr)))

    @contextmanager
    def precision(self, device: torch.device) -> Iterator[None]:
        vendor = vendor_of(device)
        quirks = {quirk.name for quirk in vendor.quirks(device)}
        with matmul_precision(tf32=self.tf32), ExitStack() as stack:
            if not self.tf32:
                stack.enter_context(vendor_full_precision(vendor))
            if CUDNN_BENCHMARK in quirks and self.encoder_dtype(device) == torch.float16:
                stack.enter_context(overridden(torch.backends.cudnn, "benchmark", True))
            yield
