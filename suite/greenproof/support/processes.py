"""Starts every child process, so that each has a time limit and none outlives its command."""

import errno
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from greenproof.support import signals
from greenproof.support.errors import CommandError, Exit

PIPE, NOTHING = subprocess.PIPE, subprocess.DEVNULL

# Reads whom to signal, waits until we close the pipe or die, and then does.
# Being a process of its own, it works when we are killed outright and the child holds the GIL.
_WATCHDOG = 'read target && { read rest; kill -s "$0" -- "$target"; }'
_LAUNCHER = Path(__file__).with_name("child.py")
_running: set["Child"] = set()


def packages() -> dict[str, Path]:
    """The folders from which this process takes its two."""
    folders = {"greenproof": _LAUNCHER.parents[2]}
    if (found := find_spec("greenfit")) and found.origin:  # importing it would load torch
        folders["greenfit"] = Path(found.origin).parents[1]
    return folders


def python(module: str, *arguments: str, greenfit: Path | None = None) -> list[str]:
    """The command that runs `module` with this process's code, or with another `greenfit`."""
    folders = packages() | ({"greenfit": greenfit} if greenfit else {})
    return [sys.executable, str(_LAUNCHER), json.dumps(folders, default=str), module, *arguments]


def interpreter_flags() -> list[str]:
    """Those that this Python was given, such as torchrun's -u."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags + ["-u"] * getattr(sys.__stdout__, "write_through", False)


class Child:
    """A process in a session of its own, so that it can be ended together with its children."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        if_orphaned: Literal["KILL", "TERM"] = "KILL",
        is_apart: bool = True,
        **options: Any,
    ) -> None:
        """`options` are those of `subprocess.Popen`. There is no input unless they ask for it.

        One that is not apart shares our terminal and our group's signals, and is ended alone.
        """
        self._watchdog: subprocess.Popen[bytes] | None = None
        try:
            if os.name == "posix":
                self._watchdog = subprocess.Popen(
                    ["/bin/sh", "-c", _WATCHDOG, if_orphaned],
                    stdin=PIPE,
                    stdout=NOTHING,
                    stderr=NOTHING,
                    bufsize=0,
                    start_new_session=True,
                )
            options.setdefault("stdin", NOTHING)
            self.process = subprocess.Popen(command, start_new_session=is_apart, **options)
        except OSError as error:
            self._dismiss_watchdog()
            is_short_of_room = error.errno in (errno.EAGAIN, errno.ENOMEM)
            code = Exit.INCOMPLETE if is_short_of_room else Exit.USAGE
            raise CommandError(f"cannot start {command[0]}: {error.strerror}.", code) from None
        self._target = -self.process.pid if is_apart else self.process.pid  # as `kill` names it
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.write(b"%d\n" % self._target)
        _running.add(self)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def _dismiss_watchdog(self) -> None:
        if self._watchdog:
            with self._watchdog:
                self._watchdog.kill()

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if os.name == "posix":  # elsewhere the console has told them
                os.kill(self._target, number)

    def release(self) -> None:
        """Once the process has ended, lets those that it started live on."""
        _running.discard(self)
        self._dismiss_watchdog()

    def end(self) -> None:
        if self not in _running:  # its id may be another process's by now
            return
        with suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.kill(self._target, signal.SIGKILL)
            self.process.kill()
        _running.discard(self)
        self._dismiss_watchdog()
        with suppress(subprocess.TimeoutExpired):  # a wedged driver can make a process unkillable
            self.process.wait(10)


def end_all() -> None:
    """For children that other threads are waiting for."""
    for child in list(_running):
        child.end()


class Finished(NamedTuple):
    code: int  # negative for a signal
    output: bytes
    errors: bytes

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").strip()

    @property
    def last_error(self) -> str:
        if self.code < 0:
            return f"killed by signal {-self.code}"
        return self.errors.decode(errors="replace").strip().rpartition("\n")[2]


class TimedOut(CommandError):
    def __init__(self, command: Sequence[str], seconds: float) -> None:
        words = (
            command[command.index(str(_LAUNCHER)) + 2 :] if str(_LAUNCHER) in command else command
        )
        super().__init__(
            f"`{shlex.join(words[:2])}` gave no answer within {seconds:g} s, and was ended.",
            Exit.INCOMPLETE,
        )


def run(
    command: Sequence[str],
    *,
    timeout: float,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
    capture: bool = True,
) -> Finished:
    """Raises a `CommandError` if the command cannot start, or does not end in time."""
    deadline, stream = time.monotonic() + timeout, PIPE if capture else None
    with Child(command, env=variables, cwd=folder, stdout=stream, stderr=stream) as child:
        while time.monotonic() < deadline:
            has_exited = child.process.poll() is not None
            try:
                output, errors = child.process.communicate(timeout=0.5)
            except subprocess.TimeoutExpired as so_far:
                if not has_exited:
                    continue
                # A process that it started holds the pipes open.
                output, errors = so_far.stdout or b"", so_far.stderr or b""
            return Finished(child.process.returncode, output or b"", errors or b"")
    raise TimedOut(command, timeout)


@contextmanager
def on_stop_signals(
    handler: Callable[[int, Any], object] | signal.Handlers, also: Sequence[int] = ()
) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM, *also]
    # Under nohup, SIGHUP is meant to be ignored.
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if not signals.is_in_the_main_thread():
        numbers = []
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
