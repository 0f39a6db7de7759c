"""Runs a command in our stead: it gets our stop signals, and we get its exit code."""

import signal
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from greenproof.errors import CommandError


def relay(command: Sequence[str]) -> tuple[int, str]:
    """The exit code, as a shell gives it, and the last lines that went to standard error."""
    try:
        # In a session of its own, so that a terminal's Ctrl-C reaches it once and not twice.
        process = subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        raise CommandError(f"cannot start {command[0]}: {error.strerror}.") from None
    numbers = [getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP")]
    before = {
        number: signal.signal(number, lambda number, _: process.send_signal(number))
        for number in numbers
        if number and signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    last_lines: deque[str] = deque(maxlen=10)
    with process:
        for line in process.stderr or ():
            last_lines.append(line.decode(errors="replace"))
            with suppress(OSError):  # a closed pipe must not cost the result
                print(last_lines[-1], end="", file=sys.stderr, flush=True)
    for number, handler in before.items():
        signal.signal(number, handler)
    code = process.returncode
    return code if code >= 0 else 128 - code, "".join(last_lines)
