"""What a device can do. Each feature is probed on first use, and the answer is kept."""

from functools import cache, cached_property, partial
from typing import Literal

import torch

from greenfit.devices import probes, switches
from greenfit.devices.probes import Probe
from greenfit.devices.registry import vendor_of

Place = Literal["device", "host-fallback", "unknown", "missing"]

FEATURES = (*probes.TRIALS, "autocast")


class Capabilities:
    def __init__(self, device: torch.device) -> None:
        self.device, self.vendor = device, vendor_of(device)
        self.settled: dict[str, Probe] = {}

    def probe(self, feature: str) -> Probe:
        """Try one of `FEATURES` now, whatever was found before."""
        if feature == "cholesky64" and not (self.float64 == "real" and self.cholesky):
            return Probe("absent", "the device lacks real float64, or a Cholesky solve")
        trial = probes.TRIALS.get(feature) or partial(probes.autocast, self.vendor, self.half)
        return probes.probe(feature, trial, self.vendor, self.device)

    def settle(self, feature: str) -> Probe:
        """The first answer for one of `FEATURES`, with its evidence."""
        if feature not in self.settled:
            self.settled[feature] = self.probe(feature)
        return self.settled[feature]

    def _has(self, feature: str) -> bool:
        return self.settle(feature).outcome != "absent"

    @cached_property
    def float64(self) -> Literal["real", "float32", "absent"]:
        """Some runtimes accept the type and compute it as "float32"."""
        if not self._has("float64"):
            return "absent"
        return "float32" if self.settle("float64").outcome == "narrowed" else "real"

    @cached_property
    def float16(self) -> bool:
        return self._has("float16")

    @cached_property
    def bfloat16(self) -> Literal["native", "emulated", "absent"]:
        """Counts as "emulated" unless the vendor's description vouches for the hardware."""
        if not self._has("bfloat16"):
            return "absent"
        return "native" if self.vendor.native_bfloat16(self.device) else "emulated"

    @cached_property
    def float8(self) -> bool:
        return self._has("float8")

    @cached_property
    def half(self) -> torch.dtype | None:
        """The preferred 16-bit type."""
        if self.bfloat16 == "native" or (self.bfloat16 == "emulated" and not self.float16):
            return torch.bfloat16
        return torch.float16 if self.float16 else None

    @cached_property
    def autocast(self) -> bool:
        """False if it is broken, too, since casting by hand does the same work."""
        return self.settle("autocast").outcome in ("works", "host-fallback")

    @cached_property
    def matmul_mantissa_bits(self) -> int:
        """Stored bits that survive a float32 product: 23 if all do, 10 for TF32."""
        rows = torch.ones(128, 128, dtype=torch.float32, device="cpu")
        rows[:23] += 2.0 ** -torch.arange(1, 24, device="cpu")[:, None]
        identity = torch.eye(128, dtype=torch.float32, device="cpu")
        with (
            switches.matmul_precision(tf32=False),
            switches.vendor_full_precision(self.vendor),
            switches.without_autocast(self.device),
        ):
            product = (rows.to(self.device) @ identity.to(self.device)).cpu()
        return int((product == rows)[:23].all(dim=1).cumprod(0).sum())

    @cached_property
    def subnormals(self) -> bool:
        smallest_normal = torch.full((8,), 2.0**-126, dtype=torch.float32, device="cpu")
        return bool((smallest_normal.to(self.device) * 0.25).cpu().ne(0).all())

    @cached_property
    def fused_adamw(self) -> bool:
        return self._has("fused_adamw")

    @cached_property
    def linear_algebra(self) -> dict[str, Place]:
        places: dict[str, Place] = {
            "absent": "missing",
            "host-fallback": "host-fallback",
            "works": "device" if self.vendor.reports_every_fallback() else "unknown",
        }
        return {op: places.get(self.settle(op).outcome, "unknown") for op in probes.LINEAR_ALGEBRA}

    @property
    def cholesky(self) -> bool:
        """Whether the `device` solver can run."""
        return "missing" not in map(self.linear_algebra.get, ("cholesky_ex", "solve_triangular"))

    @property
    def cholesky64(self) -> bool:
        """Whether the `device64` solver can run."""
        return self.settle("cholesky64").outcome not in ("absent", "narrowed")

    def as_dict(self) -> dict[str, object]:
        measured = (
            *("float64", "float16", "bfloat16", "float8", "autocast"),
            *("matmul_mantissa_bits", "subnormals", "fused_adamw", "cholesky64"),
            "linear_algebra",
        )
        return {name: getattr(self, name) for name in measured} | {
            "preferred_half": self.half and str(self.half).removeprefix("torch."),
            "dtensor": torch.distributed.is_available(),
        }


@cache
def _capabilities(device_type: str, index: int) -> Capabilities:
    return Capabilities(torch.device(device_type, index))


def capabilities(device: torch.device) -> Capabilities:
    """What the device can do. Each feature is probed when it is first asked for."""
    # One entry for "xpu" and "xpu:0": a runtime may warn of a fallback only once.
    return _capabilities(device.type, device.index or 0)
