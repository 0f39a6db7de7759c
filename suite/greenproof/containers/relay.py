"""Runs a command, forwards stop signals to it, and returns its exit code."""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from greenproof.support import processes


def relay(command: Sequence[str], timeout: float = threading.TIMEOUT_MAX) -> tuple[int, str]:
    """The exit code, as a shell gives it, and the last lines that went to standard error.

    greenproof itself, here or in a container, needs no `timeout`: it keeps its own limits.
    """
    last_lines: deque[str] = deque(maxlen=10)
    # An engine passes SIGTERM on to its container, which SIGKILL would leave running.
    with (
        processes.Child(command, if_orphaned="TERM", stdin=None, stderr=processes.PIPE) as child,
        processes.on_stop_signals(lambda number, _: child.process.send_signal(number)),
    ):
        alarm = threading.Timer(timeout, child.end)
        alarm.daemon = True  # or it would keep us waiting after an error
        alarm.start()
        for line in child.process.stderr or ():
            last_lines.append(line.decode(errors="replace"))
            with suppress(OSError):  # a closed pipe must not cost the result
                print(last_lines[-1], end="", file=sys.stderr, flush=True)
        code = child.process.wait()
    return code if code >= 0 else 128 - code, "".join(last_lines)
