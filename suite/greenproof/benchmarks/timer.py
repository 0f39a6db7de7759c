"""A handle on one timed process."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from greenproof.support.channel import Worker, WorkerDied
from greenproof.support.errors import CommandError, Exit, failed_to_open
from greenproof.support.settings import Settings, pinned
from greenproof.support.text import anonymous, printable

_TIMEOUT = 900  # seconds per request; a tracing runtime may compile for minutes
_SHORTEST_SAMPLE = 0.01  # seconds; shorter work is repeated within a sample


class WorkFailed(Exception):
    """One request raised an error. The process lives on."""


def with_threads(count: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(count))


def calls_per_sample(seconds_per_call: float) -> int:
    return math.ceil(_SHORTEST_SAMPLE / seconds_per_call)


class Timer:
    """Use it in a `with` block. The process starts at once, so several can load side by side."""

    def __init__(
        self,
        settings: Settings,
        variables: dict[str, str] | None = None,
        greenfit: Path | None = None,
    ) -> None:
        self._settings = settings
        variables = os.environ | settings.environment() | (variables or {})
        self._worker = Worker("greenproof.benchmarks.worker", variables, greenfit)
        self._worker.send(do="describe", arguments=[])
        self._about: dict[str, Any] | None = None

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.end()

    def about(self) -> dict[str, Any]:
        """The device and its environment, once it is open."""
        if self._about is None:
            try:
                self._about = self._answer()
            except (WorkerDied, WorkFailed) as failure:
                raise failed_to_open(self._settings.device, failure) from None
        return self._about

    def require_real_device(self) -> None:
        if self.about()["device"]["emulated"]:
            name = self._settings.device
            raise CommandError(f"{name} is emulated, so its timings would mean nothing.")

    def pinned(self) -> Settings:
        """For further processes, where `auto` would fall on the CPU if the device did not open."""
        found = self.about()["device"]
        device = pinned(self._settings.device, found["target"], found["type"])
        return replace(self._settings, device=device)

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the worker's `Bench`."""
        self.about()
        self._worker.send(do=method, arguments=arguments)
        try:
            return self._answer()
        except WorkerDied as death:
            raise CommandError(
                f"while timing, {death}. `greenproof run` looks for the cause.", Exit.INCOMPLETE
            ) from None

    def _answer(self) -> Any:
        message = self._worker.receive(_TIMEOUT)
        if message["event"] == "refused":
            raise CommandError(message["message"], message["code"])
        if message["event"] == "raised":
            raise WorkFailed(printable(anonymous(message["message"])))
        return message["value"]


def on_one_real_device(settings: Settings) -> Settings:
    with Timer(settings) as timer:
        timer.require_real_device()
        return timer.pinned()
