"""What a result was measured on, without anything that identifies the machine or its user."""

import os
import platform
from typing import Any

import numpy as np
import torch

from greenfit import devices
from greenfit.devices.selection import FORCE_CPU, cpu_is_forced
from greenproof.records import provenance
from greenproof.support.text import anonymous


def numerics_variables() -> dict[str, str]:
    names = {name for vendor in devices.vendors().values() for name in vendor.numerics_variables}
    if cpu_is_forced():
        names.add(FORCE_CPU)
    return {name: anonymous(os.environ[name]) for name in sorted(names) if name in os.environ}


def describe() -> dict[str, Any]:
    built = provenance.stamp()
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": devices.vendors()["cpu"].device_name(torch.device("cpu")),
        "threads": torch.get_num_threads(),
        "variables": numerics_variables(),
    } | ({"image": built.image, "base_image": built.base_image} if built else {})
