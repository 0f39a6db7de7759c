"""What a case relies on beside its op: copies, and views that share their base's memory.

When a case fails, these are tried alone on that case's own tensors. A bad copy is so blamed for the
cases that need it, and for no others.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from greenfit.devices.vendor import describe
from greenproof.capture import copies
from greenproof.capture.call import HOST
from greenproof.numerics.measure import same_bits
from greenproof.sweeps.placement import Placement

_BAD_COPY = "copy", "its tensors do not survive a copy to the device and back"
_BAD_VIEW = "as_strided", "a write through a view does not reach its base"  # which ATen's build on


def round_trip(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True).cpu()


def is_alive(device: torch.device) -> bool:
    """After some errors every call raises, and the first one would be blamed."""
    try:
        round_trip(torch.ones(8), device)
    except Exception:
        return False
    return True


def _downloads(like: Tensor, device: torch.device) -> bool:
    """Whether known values arrive from a tensor of this type and layout."""
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(0))
    values = (values > 0 if like.dtype == torch.bool else 25 * values.abs()).to(like.dtype)
    if like.is_contiguous() and not like.storage_offset():
        return same_bits(round_trip(values, device), values)
    values = copies.laid_out(values, like)
    buffer = copies.storage_of(values).to(device, copy=True)
    return same_bits(
        buffer.as_strided(like.shape, values.stride(), values.storage_offset()), values
    )


def _views_are_written_through(dtype: torch.dtype, device: torch.device) -> bool:
    base = torch.zeros(4, dtype=dtype).to(device)
    base.as_strided((2,), (1,), 1).copy_(torch.ones(2, dtype=dtype).to(device))
    return bool(base.cpu().any())


@dataclass
class Transport:
    """The fields after `device` hold its tensors, and are filled in as the case runs."""

    placement: Placement
    device: torch.device
    buffers: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)

    def _copies_arrive(self) -> bool:
        downloaded = [each for each in self.results if not any(each is w for w in self.written)]
        return all(
            same_bits(round_trip(each, self.device), each) for each in self.placement.buffers
        ) and all(_downloads(each, self.device) for each in downloaded)

    def _writes_are_lost(self) -> bool:
        bases = self.placement.call_on([each.cpu() for each in self.buffers], HOST).written
        return any(
            not same_bits(view, base)
            and _downloads(view, self.device)
            and not _views_are_written_through(view.dtype, self.device)
            for view, base in zip(self.written, bases, strict=True)
        )

    def blame(self) -> tuple[str, str] | None:
        """For a wrong result: the op to blame in place of the case's own, and why."""
        if self.device == HOST:
            return None
        with suppress(Exception):  # a control that cannot run shows nothing
            if not self._copies_arrive():
                return _BAD_COPY
        with suppress(Exception):
            return _BAD_VIEW if self._writes_are_lost() else None
        return None

    def culprit(self, error: BaseException) -> str | None:
        """A copy, if copies alone give the same error."""
        if self.device == HOST or not is_alive(self.device):
            return None
        try:
            self._copies_arrive()
        except Exception as again:
            return "copy" if describe(again) == describe(error) else None
        return None
