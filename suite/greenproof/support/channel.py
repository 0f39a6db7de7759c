"""Both ends of a conversation with a process that may crash or hang, in lines of JSON."""

import json
import os
import queue
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from greenproof.support import processes
from greenproof.support.text import anonymous, printable


class Channel:
    """Takes over standard input and output, so that a driver can neither read nor forge a message.

    A plug-in that prompts for input finds none, and so fails at once.
    """

    def __init__(self) -> None:
        self._requests, self._stream = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def requests(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._requests)

    def send(self, event: str, **fields: object) -> None:
        self._stream.write(json.dumps({"event": event, **fields}, default=str) + "\n")
        self._stream.flush()


class WorkerDied(Exception):
    pass


class Worker:
    """The parent's end. `greenfit` names a folder with another version of that package."""

    def __init__(
        self, module: str, variables: dict[str, str], greenfit: Path | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        self._child = processes.Child(
            processes.python(module, greenfit=greenfit),
            env=variables,
            stdin=processes.PIPE,
            stdout=processes.PIPE,
            stderr=self._log,
        )
        self._process = self._child.process
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with suppress(OSError, ValueError), self._process.stdout as messages:
            for line in messages:
                if line.startswith(b'{"event"') and line.endswith(b"\n"):
                    self._lines.put(line)

    def send(self, **request: object) -> None:
        """Never blocks."""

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
        last_error = next((line for line in reversed(lines) if line.strip(".sxFE")), None)
        return printable(anonymous(f"the worker {how}" + (f": {last_error}" if last_error else "")))

    def end(self) -> None:
        self._child.end()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()
