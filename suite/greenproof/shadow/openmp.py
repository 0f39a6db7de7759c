"""Judging starts OpenMP's threads where the program may not. A fork would await them for ever."""

import ctypes
import os
from functools import cache

import torch

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the number of threads


@cache
def protect_forks(threads: int) -> None:
    """For the rest of the process, as they outlive a shadow. It starts with so many `threads`."""
    if not hasattr(os, "register_at_fork"):
        return
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):

        def release() -> None:
            # A process that stays at one may be a fork itself, and lack those that it would join.
            if max(threads, torch.get_num_threads()) > 1:
                pause(_SOFT_PAUSE)

        os.register_at_fork(before=release)
    else:  # before OpenMP 5
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
