"""`torch.compile`, as the compiled branch uses it: whole graphs, with static shapes."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from greenfit.devices import vendor_of
from greenfit.devices.vendor import describe
from greenfit.errors import ArgumentError

Result = TypeVar("Result")

# Each operator and shape is a graph of its own, and past torch's limit of 8 it refuses another.
_MOST_GRAPHS = 256


@cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def call(function: Callable[..., Result], device: torch.device, *arguments: object) -> Result:
    """The graph's products follow the precision switches as they are now, so hold them."""
    compiled = _compiled(function, vendor_of(device).compiler or "inductor")
    with torch._dynamo.config.patch(cache_size_limit=_MOST_GRAPHS, suppress_errors=False):
        result: Result = compiled(*arguments)
    return result


def _trial(values: Tensor) -> tuple[Tensor, bool]:
    return (values * 2).sum(), torch.compiler.is_compiling()


@cache
def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device. The first answer takes seconds."""
    if not vendor_of(device).compiler:
        return f"no compiler is known for {device.type}"
    try:
        _, was_compiled = call(_trial, device, torch.ones(8, dtype=torch.float32, device=device))
    except Exception as error:
        return f"torch.compile fails on {device.type} ({describe(error)})"
    return None if was_compiled else "torch.compile is switched off, as by TORCHDYNAMO_DISABLE"


def require(device: torch.device, option: str) -> None:
    if why := obstacle(device):
        raise ArgumentError(
            f"{option} needs a compiler, and {why}. Omit it, or install a C++ compiler and "
            "Python's headers, and for a GPU also Triton"
        )
