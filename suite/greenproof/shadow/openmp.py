"""Judging starts OpenMP's threads where the program may not. A fork would await them for ever."""

import ctypes
import os
from functools import cache

import torch

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the number of threads


@cache
def protect_forks() -> None:
    """For the rest of the process, as the threads outlive a shadow."""
    if not hasattr(os, "register_at_fork"):
        return
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        # A process with one thread may be a fork itself, and have lost those that it would join.
        os.register_at_fork(before=lambda: torch.get_num_threads() > 1 and pause(_SOFT_PAUSE))
    else:  # before OpenMP 5
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
