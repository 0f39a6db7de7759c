"""Both ends of a conversation with a process that may crash or hang, in lines of JSON."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

from greenproof.text import anonymous, printable


class Channel:
    """Takes over standard output, so that nothing a driver prints can pass for a message."""

    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def send(self, event: str, **fields: object) -> None:
        self._stream.write(json.dumps({"event": event, **fields}, default=str) + "\n")
        self._stream.flush()


class WorkerDied(Exception):
    pass


class Worker:
    """One worker process, in a group of its own so that it can be ended with its children."""

    def __init__(self, module: str, variables: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        self._process = subprocess.Popen(
            [sys.executable, "-m", module],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with suppress(OSError, ValueError), self._process.stdout as messages:
            for line in messages:
                if line.startswith(b'{"event"') and line.endswith(b"\n"):
                    self._lines.put(line)

    def send(self, **request: object) -> None:
        """Never blocks. The pipe stays open: its end tells the worker that we are gone."""

        def write() -> None:
            assert self._process.stdin
            with suppress(OSError, ValueError):
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()

        threading.Thread(target=write, daemon=True).start()

    def receive(self, timeout: float) -> dict[str, Any]:
        deadline, exited = time.monotonic() + timeout, False
        while True:
            with suppress(queue.Empty):
                message: dict[str, Any] = json.loads(self._lines.get(timeout=0.2))
                return message
            if exited:  # and its last messages have had time to arrive
                raise WorkerDied(self._how_it_died())
            exited = self._process.poll() is not None
            if not exited and time.monotonic() > deadline:
                raise WorkerDied(f"no answer within {timeout:g} s; the worker was killed")

    def _how_it_died(self) -> str:
        code = self._process.returncode
        how = f"was killed by {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 20_000, 0))
        lines = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        if code < 0:  # faulthandler lists the innermost frame first
            current = next((i for i, line in enumerate(lines) if line.startswith("Current")), None)
            lines = [] if current is None else lines[current + 1 : current + 2]
        last_words = next((line for line in reversed(lines) if line.strip(".sxFE")), None)
        return printable(anonymous(f"the worker {how}" + (f": {last_words}" if last_words else "")))

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a wedged driver can make a process unkillable
            self._process.wait(10)
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()
