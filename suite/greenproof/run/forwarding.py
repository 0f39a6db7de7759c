"""Gives a shadowed program each signal once, and all the time that its handlers take.

It is in the command's process group. So it has already had a signal that a terminal, `timeout` or
a scheduler has sent to all, and lacks only one that was sent to the command alone.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from greenproof.support import processes
from greenproof.support.processes import PIPE

_STOPPING = "SIGINT SIGTERM SIGHUP"
# Schedulers send these to ask for a checkpoint, as they do the real-time ones.
_FURTHER = "SIGUSR1 SIGUSR2 SIGXCPU SIGURG SIGALRM SIGQUIT SIGWINCH SIGPWR"
_WITNESS = """
import os, signal
for number in {}:
    signal.signal(number, lambda number, _: os.write(1, bytes([number])))
os.read(0, 1)
"""
_SECONDS = 0.1  # within which a sender has reached all


def _numbers(names: str) -> list[int]:
    return [int(getattr(signal, name)) for name in names.split() if hasattr(signal, name)]


class _Witness(processes.Child):
    """A process that prints each signal that it gets, since no handler can learn who else got one.

    It has the program's name and arguments, which `pkill` goes by.
    """

    def __init__(self, numbers: list[int], words: Sequence[str], *, is_apart: bool) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS.format(numbers), *words]
        super().__init__(command, stdin=PIPE, stdout=PIPE, is_apart=is_apart)
        assert self.process.stdout
        self._output, self._earlier = self.process.stdout.fileno(), set[int]()
        os.set_blocking(self._output, False)

    def signals(self) -> set[int]:
        """Since the last call but one, as their sender may have reached us later."""
        earlier, self._earlier = self._earlier, set()
        with suppress(BlockingIOError):
            self._earlier = {*os.read(self._output, 4096)}
        return earlier | self._earlier


def _is_in_our_group(child: processes.Child) -> bool:
    with suppress(ProcessLookupError):
        return os.getpgid(child.process.pid) == os.getpgrp()
    return False


def wait(child: processes.Child, on_stop: Callable[[], object]) -> None:
    """`on_stop` is called at a signal that asks the program to end."""
    first, last = _numbers("SIGRTMIN SIGRTMAX") or (1, 0)
    further, received = [*_numbers(_FURTHER), *range(first, last + 1)], list[int]()

    def receive(number: int, _: object) -> None:
        received.append(number)
        if number not in further:
            on_stop()

    with processes.on_stop_signals(receive, also=further):
        if os.name != "posix":  # the console tells them all
            child.process.wait()
            return
        watched = _numbers(_STOPPING) + further, cast(list[str], child.process.args)
        near, apart = (_Witness(*watched, is_apart=each) for each in (False, True))
        with near, apart:
            while child.process.poll() is None:
                numbers, received[:] = dict.fromkeys(received), []
                time.sleep(_SECONDS)
                in_the_group, outside = near.signals(), apart.signals()
                had = in_the_group if _is_in_our_group(child) else outside
                for number in (n for n in numbers if n not in had and child.process.poll() is None):
                    child.send(number)
