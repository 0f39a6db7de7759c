"""Both ends of a conversation with a process that may crash or hang, in lines of JSON."""

import ctypes
import json
import os
import queue
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from greenproof.support import processes
from greenproof.support.text import anonymous, printable

TERMINATED = f"the worker was killed by {signal.strsignal(signal.SIGTERM)}"
_LOG_READ = 20_000  # bytes
_LONGEST_OUTPUT = 600  # characters


def printed_so_far() -> int:
    """In a worker: its position in the log, once Python and C have written out what they hold."""
    with suppress(OSError, ValueError, TypeError):
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
    return os.fstat(2).st_size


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
    """The parent's end. `greenfit` names a folder with another version of that package.

    `arrivals` is set at each message. Workers that share one can be waited for together.
    """

    def __init__(
        self,
        module: str,
        variables: dict[str, str],
        greenfit: Path | None = None,
        arrivals: threading.Event | None = None,
    ) -> None:
        # In append mode, so that reading it does not move the place at which the worker writes.
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (closed by `end`)
        self._child = processes.Child(
            processes.python(module, greenfit=greenfit),
            env=variables,
            stdin=processes.PIPE,
            stdout=processes.PIPE,
            stderr=self._log,
        )
        self._process = self._child.process
        self._lines: queue.Queue[bytes] = queue.Queue()
        self._arrivals, self._last_word = arrivals or threading.Event(), time.monotonic()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout
        with suppress(OSError, ValueError), self._process.stdout as messages:
            for line in messages:
                if line.startswith(b'{"event"') and line.endswith(b"\n"):
                    self._lines.put(line)
                    self._arrivals.set()

    def send(self, **request: object) -> None:
        """Never blocks."""

        def write() -> None:
            assert self._process.stdin
            with suppress(OSError, ValueError):
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()

        self._last_word = time.monotonic()
        threading.Thread(target=write, daemon=True).start()

    def poll(self, timeout: float) -> dict[str, Any] | None:
        """A message, if one has come. `timeout` counts from the last one in either direction."""
        if has_exited := self._lines.empty() and self._process.poll() is not None:
            self._listener.join(0.2)  # for its last messages; a child of its may hold the pipe open
        if not self._lines.empty():
            self._last_word = time.monotonic()
            message: dict[str, Any] = json.loads(self._lines.get())
            return message
        if has_exited:
            raise WorkerDied(self._how_it_died())
        if time.monotonic() - self._last_word > timeout:
            raise WorkerDied(f"no answer within {timeout:g} s; the worker was killed")
        return None

    def receive(self, timeout: float) -> dict[str, Any]:
        self._last_word = time.monotonic()
        while not (message := self.poll(timeout)):
            self._arrivals.wait(0.2)
            self._arrivals.clear()
        return message

    def _logged(self, start: int = 0, end: int | None = None) -> list[str]:
        end = os.fstat(self._log.fileno()).st_size if end is None else end
        start = self._log.seek(max(start, end - _LOG_READ))
        logged = self._log.read(max(end - start, 0)).decode(errors="replace")
        return [line.strip() for line in logged.splitlines()]

    def output(self, start: int, end: int | None = None) -> str | None:
        """The last lines between two positions that differ in more than their numbers.

        Python's report of a crash is left out.
        """
        lines = takewhile(lambda line: "Fatal Python error" not in line, self._logged(start, end))
        distinct = {re.sub(r"\d+", "", line): line for line in lines}.values()
        text = "\n".join(printable(anonymous(line[:1000]))[:300] for line in distinct if line)
        return text[-_LONGEST_OUTPUT:] or None

    def _how_it_died(self) -> str:
        code = self._process.returncode
        how = f"was killed by {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        lines = self._logged()
        if code < 0:  # faulthandler lists the innermost frame first
            current = next((i for i, line in enumerate(lines) if line.startswith("Current")), None)
            lines = [] if current is None else lines[current + 1 : current + 2]
        last_error = next((line for line in reversed(lines) if line), None)
        return printable(anonymous(f"the worker {how}" + (f": {last_error}" if last_error else "")))

    def end(self) -> None:
        self._child.end()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()
