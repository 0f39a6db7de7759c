"""Judging uses OpenMP's threads where the program may not. A fork would await them for ever."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import torch

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the number of threads
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def _is_a_fork() -> bool:
    with suppress(OSError):  # GNU's is the library that hangs, and torch uses it only on Linux
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


@cache
def protect_forks() -> None:
    """For the rest of the process and for its forks, as the threads outlive a shadow."""
    if not hasattr(os, "register_at_fork"):
        return
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _SOFT_PAUSE))
    else:  # before OpenMP 5
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


@contextmanager
def without_hangs() -> Iterator[None]:
    """A fork that was not protected may have lost its parent's threads already, and gets one."""
    if protect_forks.cache_info().currsize or not _is_a_fork():
        protect_forks()
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        if torch.get_num_threads() == 1:  # or the program has chosen a number
            torch.set_num_threads(threads)
