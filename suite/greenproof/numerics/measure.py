"""Comparisons. Each is written so that NaN fails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing
import torch
from torch import Tensor

from greenproof.support.statuses import share_of_limit

Array = np.typing.NDArray[Any]

ENOUGH_FOR_A_GAIN = 32  # elements, among fewer of which any errors can look like a common factor
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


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


def _index(flat: int, shape: tuple[int, ...], kept: Mapping[int, Tensor] | None) -> str:
    """For a block of a tensor, `kept` has the indices that it holds along each shortened axis."""
    index: list[int] = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.insert(0, position)
    for axis, indices in (kept or {}).items():
        index[axis] = int(indices[index[axis]])
    return str(index or "")


def at_element(
    what: str,
    flat: int,
    share: float,
    values: tuple[Array, Array, Array],
    kept: Mapping[int, Tensor] | None = None,
) -> Measurement:
    """`values` are the actual, the expected and the allowed error."""
    shape = values[0].shape
    actual, expected, allowed = (
        (each if each.shape == shape else np.broadcast_to(each, shape)).item(flat)
        for each in values
    )
    words = f"is {actual:.9g}, expected {expected:.9g} ± {allowed:.2g}"
    return Measurement(share, 1, f"{what}{_index(flat, shape, kept)} {words}")


def worst(
    what: str,
    share: Tensor,
    actual: Tensor,
    expected: Tensor,
    allowed: Tensor | float,
    kept: Mapping[int, Tensor] | None = None,
) -> Measurement:
    if share.numel() == 0:
        return Measurement(0, 1, f"{what}: empty")
    bound = torch.as_tensor(allowed, dtype=torch.float64)
    shares, found, right, limit = (t.numpy(force=True) for t in (share, actual, expected, bound))
    flat = int(shares.argmax())
    worst = at_element(what, flat, shares.item(flat), (found, right, limit), kept)
    return worst if worst.within else replace(worst, relative=_relative(share, actual, expected))


def compare(what: str, actual: Tensor, expected: Tensor, allowed: Tensor | float) -> Measurement:
    """The worst element of `actual`, as a share of its allowed error."""
    if actual.shape != expected.shape:
        shapes = f"{list(actual.shape)}, expected {list(expected.shape)}"
        return Measurement(math.inf, 1, f"{what} has shape {shapes}")
    actual, expected = on_host(actual), on_host(expected)
    return worst(what, shares(actual, expected, allowed), actual, expected, allowed)


def compare_exactly(
    what: str, actual: Tensor, expected: Tensor, kept: Mapping[int, Tensor] | None = None
) -> Measurement:
    """For integers and bools on the host. As float64, those past 2⁵³ would lose their low bits."""
    if not (wrong := (actual != expected).numpy()).any():
        return Measurement(0, 1, f"{what} is exact")
    flat = int(wrong.argmax())
    values = f"is {actual.flatten()[flat].item()}, expected {expected.flatten()[flat].item()}"
    return Measurement(math.inf, 1, f"{what}{_index(flat, wrong.shape, kept)} {values}")


def same_bits(left: Tensor, right: Tensor) -> bool:
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    if left.is_complex():
        return torch.equal(as_bytes(left), as_bytes(right))
    integers = _INTEGERS[left.element_size()]
    return torch.equal(
        left.cpu().resolve_neg().view(integers), right.cpu().resolve_neg().view(integers)
    )


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().resolve_conj().reshape(-1)
    # reshape and contiguous both leave a one-element tensor's stride as it was.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def common_gain(value: Tensor, error: Tensor) -> float:
    """The common factor less 1, if that makes up most of the error, and else 0. Both are 1-d."""
    gain = error @ value / (value @ value)
    return float(gain) if (error - gain * value).norm() < error.norm() / 2 else 0
