"""A device that greenfit has never heard of."""

from functools import cache

import torch

from greenfit.devices.vendor import Vendor


class PlugIn(Vendor):
    def __init__(self, device_type: str) -> None:
        self.name = self.device_type = device_type
        self.label = f"{device_type} plug-in"


@cache
def undescribed(device_type: str) -> PlugIn:
    """One per type, as what is known about a vendor is kept by its identity."""
    return PlugIn(device_type)


def registered_device_type() -> str | None:
    """The name under which a plug-in has claimed torch's PrivateUse1 slot."""
    name = torch._C._get_privateuse1_backend_name()
    return name if hasattr(torch, name) else None
