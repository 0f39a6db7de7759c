"""Evenly spaced numbers."""

from typing import Any

import torch
from torch import Tensor

from greenproof.limits.arithmetic import IN_FORCE
from greenproof.limits.ball import Ball, as_ball
from greenproof.limits.registry import primitive
from greenproof.limits.schema import Named


def _counting(count: int) -> Tensor:
    """Positions, which may be rounded to a 16-bit type, yet not overflow it."""
    positions = torch.arange(count, dtype=torch.float64)
    stored = positions.to(IN_FORCE.get().dtype).double()
    return Ball(positions, (stored - positions).abs().nan_to_num(0, 0))


@primitive("arange")
def _arange(op: Any, named: Named) -> Tensor:
    start, step = named.get("start", 0), named.get("step", 1)
    count = len(torch.arange(start, named["end"], step, dtype=torch.float64))
    return as_ball(start).add(_counting(count) * step)


@primitive("linspace")
def _linspace(op: Any, named: Named) -> Tensor:
    """Kernels count from either end, so the error is relative to both."""
    start, end, steps = as_ball(named["start"]), as_ball(named["end"]), named["steps"]
    step = (end - start) / max(steps - 1, 1)
    up = as_ball(start + _counting(steps) * step)
    down = as_ball(end - _counting(steps).flip(0) * step)
    return Ball(up.mid, up.radius.maximum(down.radius))


@primitive("logspace")
def _logspace(op: Any, named: Named) -> Tensor:
    return torch.pow(named["base"], _linspace(op, named))
