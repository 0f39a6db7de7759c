"""Runs a command, forwards stop signals to it, and returns its exit code."""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from greenproof.support import processes


def relay(
    command: Sequence[str], timeout: float | None = None, *, passes_signals_up: bool = False
) -> tuple[int, str]:
    """The exit code, as a shell gives it, and the last lines that went to standard error.

    greenproof itself, here or in a container, needs no `timeout`: it keeps its own limits.
    With `passes_signals_up`, a stop signal also interrupts the caller, once the command has ended.
    """
    last_lines: deque[str] = deque(maxlen=10)
    signalled = threading.Event()

    def forward(number: int, _: object) -> None:
        signalled.set()
        child.process.send_signal(number)

    # An engine passes SIGTERM on to its container, which SIGKILL would leave running.
    with (
        processes.Child(command, if_orphaned="TERM", stdin=None, stderr=processes.PIPE) as child,
        processes.on_stop_signals(forward),
    ):
        alarm = threading.Timer(timeout or threading.TIMEOUT_MAX, child.end)
        alarm.daemon = True  # or it would keep us waiting after an error
        alarm.start()
        for line in child.process.stderr or ():
            last_lines.append(line.decode(errors="replace"))
            with suppress(OSError):  # a closed pipe must not cost the result
                print(last_lines[-1], end="", file=sys.stderr, flush=True)
        code = child.process.wait()
        alarm.cancel()
    if passes_signals_up and signalled.is_set():
        raise KeyboardInterrupt
    return code if code >= 0 else 128 - code, "".join(last_lines)
