"""Gives a shadowed program each signal once, and all the time that its handlers take.

It is in the command's process group. So it has already had a signal that a terminal, `timeout` or
a scheduler has sent to all, and lacks only one that was sent to the command alone.
"""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from greenproof.support import processes

_STOPPING = "SIGINT SIGTERM SIGHUP"
# Schedulers send these to ask for a checkpoint, as they do the real-time ones.
_FURTHER = "SIGUSR1 SIGUSR2 SIGXCPU SIGURG SIGALRM SIGQUIT SIGWINCH SIGPWR"
_SECONDS = 0.1  # within which a sender has reached all


def _numbers(names: str) -> list[int]:
    return [int(getattr(signal, name)) for name in names.split() if hasattr(signal, name)]


def _witness(numbers: list[int]) -> subprocess.Popen[bytes]:
    """A process of our group that ends at any of them, or with us. No handler learns the sender."""
    script = f"trap exit {' '.join(map(str, numbers))}; read line"
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=processes.PIPE)


def wait(child: processes.Child, on_stop: Callable[[], object]) -> None:
    """`on_stop` is called at a signal that asks the program to end."""
    first, last = _numbers("SIGRTMIN SIGRTMAX") or (1, 0)
    further, received = [*_numbers(_FURTHER), *range(first, last + 1)], list[int]()

    def receive(number: int, _: object) -> None:
        received.append(number)
        if number not in further:
            on_stop()

    with processes.on_stop_signals(receive, also=further):
        while os.name == "posix" and child.process.poll() is None:
            with _witness(_numbers(_STOPPING) + further) as witness:
                while not received and witness.poll() is None is child.process.poll():
                    with suppress(subprocess.TimeoutExpired):
                        child.process.wait(_SECONDS)
                time.sleep(_SECONDS * (child.process.poll() is None))
                numbers, received[:] = dict.fromkeys(received), []
                for number in numbers if witness.poll() is None is child.process.poll() else ():
                    child.send(number)
        child.process.wait()  # on Windows, the console tells them all
