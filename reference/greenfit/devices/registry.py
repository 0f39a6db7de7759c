"""The known vendors: built in, shipped through an entry point, or registered by a call."""

from functools import cache
from importlib.metadata import entry_points

import torch

from greenfit.devices import plugin
from greenfit.devices.cpu import Cpu
from greenfit.devices.cuda import Cuda
from greenfit.devices.mlu import Mlu
from greenfit.devices.mps import Mps
from greenfit.devices.npu import Npu
from greenfit.devices.rocm import Rocm
from greenfit.devices.tpu import Tpu, Xla
from greenfit.devices.tracing import Lazy
from greenfit.devices.vendor import Vendor, describe
from greenfit.devices.xpu import Xpu
from greenfit.errors import ArgumentError, DeviceUnavailableError

ENTRY_POINT_GROUP = "greenfit.vendors"

BUILT_IN = {kind.name: kind() for kind in (Mps, Cuda, Rocm, Mlu, Xpu, Npu, Tpu, Xla, Lazy, Cpu)}
_registered: dict[str, Vendor] = {}
_opened: dict[str, Vendor] = {}  # by device type


class _BrokenEntryPoint(plugin.PlugIn):
    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(name)
        self.error = error

    def load(self) -> None:
        raise DeviceUnavailableError(
            f"the entry point {self.name!r} does not load ({describe(self.error)})",
            "Repair or uninstall the package that ships it",
        )


def _checked(vendor: Vendor) -> Vendor:
    if isinstance(vendor, type):
        raise ArgumentError(f"vendor must be an instance; pass {vendor.__name__}()")
    if missing := [name for name in ("name", "device_type", "label") if not hasattr(vendor, name)]:
        raise ArgumentError(f"vendor {type(vendor).__name__} must set {' and '.join(missing)}")
    return vendor


@cache
def _shipped() -> dict[str, Vendor]:
    found: dict[str, Vendor] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            vendor = _checked(entry.load()())
            found[vendor.name] = vendor
        except Exception as error:
            found[entry.name] = _BrokenEntryPoint(entry.name, error)
    return found


def register(vendor: Vendor) -> None:
    """Describe a device, or replace the description of a known one."""
    _registered[_checked(vendor).name] = vendor


def vendors() -> dict[str, Vendor]:
    """Every description that is known, by its name."""
    known = BUILT_IN | _shipped() | _registered
    device_type = plugin.registered_device_type()
    if device_type and all(vendor.device_type != device_type for vendor in known.values()):
        known[device_type] = plugin.undescribed(device_type)
    return known


def note_opened(vendor: Vendor) -> None:
    _opened[vendor.device_type] = vendor


def vendor_of(device: torch.device) -> Vendor:
    """The description of a device that torch already knows.

    Where several share its type, as tpu and xla do, it is the one that the device was opened by.
    """
    same_type = [vendor for vendor in vendors().values() if vendor.device_type == device.type]
    same_type.sort(key=lambda vendor: vendor is not _opened.get(device.type))
    fitting = (vendor for vendor in same_type if vendor.describes_this_machine())
    return next(fitting, None) or plugin.undescribed(device.type)
