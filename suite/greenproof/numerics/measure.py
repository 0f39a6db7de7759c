"""Comparisons. Each is written so that NaN fails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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
    error = (actual - expected).abs_()
    allowed = torch.as_tensor(allowed, dtype=torch.float64).nan_to_num(0, 0, 0)
    allowed = allowed.clamp_(min=0).abs_()  # or an error divided by −0 would be within any limit
    share = error.div_(allowed).nan_to_num_(math.inf, math.inf)
    return share.masked_fill_(actual == expected, 0)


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
    flat = int(share.reshape(-1).argmax())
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
    return torch.equal(as_bytes(left), as_bytes(right))


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().reshape(-1)
    # reshape and contiguous both leave a one-element tensor's stride as it was.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
