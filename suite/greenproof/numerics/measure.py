"""Comparisons. Each is written so that NaN fails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from greenproof.records.runs import share_of_limit


@dataclass(frozen=True)
class Measurement:
    measured: float
    limit: float
    detail: str
    relative: float | None = None  # of a miss: how far off it is, from 0 to 1 for 100% or more

    @property
    def within(self) -> bool:
        return self.measured <= self.limit

    @property
    def share(self) -> float:
        """How much of the limit is used."""
        return share_of_limit(self.measured, self.limit)


def on_host(tensor: Tensor) -> Tensor:
    """Downloaded first and widened second, since the device may have no float64."""
    return tensor.detach().cpu().double()


def shares(actual: Tensor, expected: Tensor, allowed: Tensor | float) -> Tensor:
    """Each element's error as a share of what is allowed; infinite where that is undefined."""
    # In NumPy, which compares several times as fast as torch, and wakes no threads.
    found, right = actual.numpy(force=True), expected.numpy(force=True)
    bound = torch.as_tensor(allowed, dtype=torch.float64).numpy(force=True)
    with np.errstate(all="ignore"):
        share = np.asarray(np.abs(found - right))
        share /= np.where((bound > 0) & (bound < math.inf), bound, 0)
    np.putmask(share, np.isnan(share), math.inf)
    np.putmask(share, found == right, 0)
    return torch.from_numpy(share)


def _relative(share: Tensor, actual: Tensor, expected: Tensor) -> float:
    """An element counts as at least of the median size, or one near zero would dwarf the rest."""
    size, is_wrong = expected.abs(), share > 1
    median = size[(size > 0) & size.isfinite()].median().nan_to_num(0)
    errors = (actual - expected).abs_().div_(size.clamp(min=median))[is_wrong]
    return min(float(errors.nan_to_num_(1).max()), 1)


def worst(
    what: str,
    share: Tensor,
    actual: Tensor,
    expected: Tensor,
    allowed: Tensor | float,
    kept: Mapping[int, Tensor] | None = None,
) -> Measurement:
    """For a part of a tensor, `kept` has the indices that it holds along each shortened axis."""
    if share.numel() == 0:
        return Measurement(0, 1, f"{what}: empty")
    flat = int(share.numpy(force=True).argmax())
    index: list[int] = []
    for size in reversed(share.shape):
        flat, position = divmod(flat, size)
        index.insert(0, position)
    at = tuple(index)
    bound = torch.as_tensor(allowed, dtype=torch.float64).broadcast_to(share.shape)[at]
    for axis, indices in (kept or {}).items():
        index[axis] = int(indices[index[axis]])
    return Measurement(
        float(share[at]),
        1,
        f"{what}{index or ''} is {float(actual[at]):.9g}, "
        f"expected {float(expected[at]):.9g} ± {float(bound):.2g}",
        _relative(share, actual, expected) if share[at] > 1 else None,
    )


def compare(what: str, actual: Tensor, expected: Tensor, allowed: Tensor | float) -> Measurement:
    """The worst element of `actual`, as a share of its allowed error."""
    if actual.shape != expected.shape:
        shapes = f"{list(actual.shape)}, expected {list(expected.shape)}"
        return Measurement(math.inf, 1, f"{what} has shape {shapes}")
    actual, expected = on_host(actual), on_host(expected)
    return worst(what, shares(actual, expected, allowed), actual, expected, allowed)


def compare_exactly(what: str, actual: Tensor, expected: Tensor) -> Measurement:
    """For integers and bools on the host. As float64, those past 2⁵³ would lose their low bits."""
    if not len(wrong := (actual != expected).nonzero()):
        return Measurement(0, 1, f"{what} is exact")
    at = tuple(wrong[0].tolist())
    values = f"is {actual[at].item()}, expected {expected[at].item()}"
    return Measurement(math.inf, 1, f"{what}{list(at) or ''} {values}")


def same_bits(left: Tensor, right: Tensor) -> bool:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    return np.array_equal(as_bytes(left).numpy(), as_bytes(right).numpy())


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().reshape(-1)
    # reshape and contiguous both leave a one-element tensor's stride as it was.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
