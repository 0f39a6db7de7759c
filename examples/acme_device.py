"""A vendor's plug-in in miniature: importing it gives torch the device type `acme`.

    greenproof run --import acme_device --device acme

A real plug-in registers its own kernels. This one borrows the emulator's, so that it runs anywhere,
and says so in its description. ACME_FLOAT64=0 takes float64 and Cholesky away, and
ACME_DRIVER=1.0 selects an older "driver", whose cosine is wrong for large arguments.
"""

import math
import os
from typing import Any

import torch

from greenfit import devices
from greenproof.emulator import Emulator, Personality, interceptors, registration

DRIVER = os.environ.get("ACME_DRIVER", "1.1")


def careless_cosine(cos: Any, x: torch.Tensor, **options: Any) -> Any:
    """Reduces its argument by a rounded 2π, so the error grows with the number of turns."""
    return cos(torch.where(x.abs() > 1000, x % math.tau, x), **options)


if DRIVER == "1.0":
    interceptors["cos"] = careless_cosine

if os.environ.get("ACME_FLOAT64") == "0":
    _missing = frozenset({"linalg_cholesky_ex", "linalg_lstsq", "_fused_adamw_"})
    registration.register(Emulator(Personality("acme", float64=False, missing_ops=_missing)))
else:
    registration.register(Emulator(Personality("acme")))


# Optional from here on: an undescribed device is judged all the same.
class Acme(devices.Vendor):
    name = device_type = "acme"
    label = "Acme accelerator"
    install_hint = "Install the Acme driver"
    emulated = True

    def facts(self, device: torch.device) -> dict[str, object]:
        return {"driver": DRIVER}


devices.register(Acme())
