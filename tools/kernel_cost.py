"""The time that `assert_result` takes for a million elements: nox -s kernel-cost.

A fused kernel rounds once, which needs no samples. Eager code rounds at every op, which does.
"""

import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.testing import assert_result

TARGET_SECONDS = 2


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


SHAPES: dict[Callable[..., Tensor], list[tuple[int, ...]]] = {
    rms_norm: [(256, 4096), (4096,)],
    swiglu: [(256, 4096), (256, 4096)],
    torch.mm: [(1024, 1024), (1024, 1024)],
}


def main() -> int:
    torch.manual_seed(0)
    times = []
    for function, shapes in SHAPES.items():
        for dtype in torch.bfloat16, torch.float32:
            inputs = [torch.randn(shape).to(dtype) for shape in shapes]
            fused = function(*(x.float() for x in inputs)).to(dtype)
            for kind, result in ("fused", fused), ("eager", function(*inputs)):
                judge = partial(assert_result, result, function, *inputs)
                times.append(statistics.median(timeit.repeat(judge, number=1, repeat=3)))
                print(f"{function.__name__:9} {dtype!s:15} {kind}  {times[-1]:.2f} s")
    print(f"The slowest took {max(times):.2f} s, and the target is {TARGET_SECONDS} s.")
    return max(times) > TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
