"""A program's results in float64, and how far rounding may move them."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import Watcher, computes, proceed
from greenproof.judge import expectation
from greenproof.limits import budgets, workload
from greenproof.limits.schema import tensors_in
from greenproof.models import attention
from greenproof.models.programs import Precision, Program, ProgramOutputs, Setting

_SAMPLES = 3


def noise(dtype: torch.dtype) -> float:
    """The deviation, relative to each result, that stands for an op's roundings in this type."""
    return max(workload.STEP_NOISE, budgets.unit_roundoff(dtype))


class _Rounding(Watcher):
    """Disturbs the result of each op that rounds. A library keeps some of them in float32."""

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self.noises = {torch.float64: noise(dtype), torch.float32: noise(torch.float32)}
        self.generator = torch.Generator().manual_seed(seed)

    def handle(self, call: Call) -> Any:
        result = proceed(call)
        if computes(call.op) and not expectation.is_exact(call, call.outputs(result)):
            for output in tensors_in(call.outputs(result)):
                if output.ndim and output.dtype in self.noises:  # a 0-d one may count steps
                    draws = torch.randn(output.shape, generator=self.generator).to(output.dtype)
                    output.mul_(draws.mul_(self.noises[output.dtype]).add_(1))
        return result


def distance(a: Tensor, b: Tensor) -> float:
    return float(torch.linalg.vector_norm(a - b)) if a.shape == b.shape else math.inf


@lru_cache(maxsize=1)
def expectations(
    program: Program, precision: Precision, seed: int
) -> dict[str, tuple[Tensor, float]]:
    """Each result, and the 2-norm of the error that it is allowed."""
    setting, disturbed = Setting(HOST, precision, seed, is_oracle=True), list[ProgramOutputs]()
    with attention.only("math"):
        exact = program(setting)()
        for sample in range(_SAMPLES):
            work = program(setting)
            with _Rounding(precision.compute, seed + sample):
                disturbed.append(work())

    def spread(name: str) -> float:
        squares = (distance(each[name], exact[name]) ** 2 for each in disturbed)
        return math.sqrt(sum(squares) / _SAMPLES)

    return {name: (value, workload.STEP * spread(name)) for name, value in exact.items()}
