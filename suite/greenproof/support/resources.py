"""How much of the machine this process may use. A container sees more than it is granted."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

MOST_JOBS = 8  # more would mostly wait for the one device
_BYTES_PER_JOB = 3 * 2**30  # on the host and on the device, with room for the largest check
_CHECKS_PER_JOB = 10  # fewer do not repay a worker's start-up
_CGROUP = Path("/sys/fs/cgroup")


def _granted(name: str) -> list[int]:
    """Nothing where there is no such limit."""
    with suppress(OSError, ValueError):
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    return []


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    match _granted("cpu.max"):
        case [quota, period]:
            return min(visible or 1, math.ceil(quota / period))
    return visible or 1


@cache
def memory() -> float:
    """In bytes, whether it is free or not."""
    with suppress(AttributeError, ValueError):
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min([installed, *_granted("memory.max")])
    return math.inf


def suitable_jobs(checks: int, free_memory: list[int]) -> int:
    """`free_memory` is in bytes, for the host and the device as far as they tell."""
    by_memory = (free // _BYTES_PER_JOB for free in [*free_memory, *_granted("memory.max")])
    return max(min(cores(), MOST_JOBS, checks // _CHECKS_PER_JOB, *by_memory), 1)
