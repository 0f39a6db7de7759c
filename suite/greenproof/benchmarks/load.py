"""How busy the machine is with other work."""

import os
import time
from pathlib import Path

from greenproof.records.timings import CROWDED

_LOOK_SECONDS = 0.5
_BUSY_CORES = 0.75  # less, in so short a look, may be the system's own housekeeping


def average() -> float | None:
    """The one-minute load average, per core."""
    if not hasattr(os, "getloadavg"):
        return None
    return round(os.getloadavg()[0] / (os.cpu_count() or 1), 2)


def _seconds_of_others() -> float | None:
    """Since boot. Ours include those of the children that have ended."""
    try:
        ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    except (OSError, ValueError):
        return None
    busy = sum(ticks) - ticks[3] - ticks[4]  # less idle time and waits for disks
    return busy / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4]) if busy else None


class Meter:
    """Unlike the load average, it does not count what ran just before, such as an installation."""

    def __init__(self) -> None:
        self._started, self._before = time.monotonic(), _seconds_of_others()

    def share_of_others(self) -> float | None:
        """Of all cores' time so far. None where the system does not tell."""
        if self._before is None or (after := _seconds_of_others()) is None:
            return None
        available = (time.monotonic() - self._started) * (os.cpu_count() or 1)
        return round(max(after - self._before, 0) / available, 2)


def contention() -> float | None:
    """The share of the machine that others use right now, if it is enough to disturb timings."""
    meter = Meter()
    time.sleep(_LOOK_SECONDS)
    share = min(meter.share_of_others() or 0, 1)
    return share if share > CROWDED and share * (os.cpu_count() or 1) > _BUSY_CORES else None
