"""Keeps a run going through crashes and hangs, by running the checks in worker processes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from greenproof.records.runs import Check, Device, SettledNeed
from greenproof.support import files
from greenproof.support.channel import Worker, WorkerDied
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import anonymous, printable

CRASHES_IN_A_ROW = 10
CRASHES_IN_ALL = 60
# Loading torch and a driver is not a check, and a short --timeout must not cut it off.
_START_UP_SECONDS = 120.0
_FOREIGN_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTHONWARNINGS", "PYTHONOPTIMIZE")
_NO_FOREIGN_PLUG_INS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_DEFAULTS = {
    # Threads that spin between small ops starve the digest processes, and the runner's other jobs.
    "OMP_WAIT_POLICY": "passive",
    # Only in this mode does MKL promise equal bits from run to run with several threads.
    "MKL_CBWR": "AUTO",
    # Otherwise glibc returns each of the oracles' temporaries to the kernel and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


@dataclass
class Supervisor:
    """Runs the selected checks once each. Its fields are valid at any moment."""

    settings: Settings
    timeout: float
    on_progress: Callable[["Supervisor"], None]
    selection: str | None = None
    planned: list[str] | None = None  # all checks of the selection, unless given
    deadline: float = float("inf")
    fail_fast: bool = False
    admit: Callable[[Device], None] | None = None  # may refuse the device, before any check
    # These two are settled by the first worker, unless given, and hold for every later one.
    device: Device | None = None
    capabilities: dict[str, SettledNeed] = field(default_factory=dict)

    fingerprint: str | None = None  # of the limits
    environment: dict[str, Any] = field(default_factory=dict)
    notice: str | None = None
    observed: dict[str, Any] = field(default_factory=dict)
    deselected: list[str] = field(default_factory=list)
    checks: dict[str, Check] = field(default_factory=dict)
    stopped: str | None = None
    _running: Check | None = None
    _printed: int = 0  # where the running check starts in its worker's log
    _probing: str | None = None
    _crashes: int = 0
    _crashes_in_a_row: int = 0

    @property
    def pending(self) -> list[str] | None:
        return self.planned and [each for each in self.planned if each not in self.checks]

    def _has_work(self) -> bool:
        return self.pending != [] and not self.stopped and time.monotonic() < self.deadline

    def run(self) -> None:
        while self._has_work():
            inherited = {k: v for k, v in os.environ.items() if k not in _FOREIGN_VARIABLES}
            variables = _DEFAULTS | inherited | self.settings.environment() | _NO_FOREIGN_PLUG_INS
            worker = Worker("greenproof.run.worker", variables)
            worker.send(
                selection=self.selection,
                only=self.pending,
                settled=[files.plain(each) for each in self.capabilities.values()],
                fingerprint=self.planned is None,
            )
            try:
                self._follow(worker)
            except WorkerDied as death:
                if self._running:
                    self._running.output = worker.output(self._printed)
                self._after_crash(str(death))
            except CommandError as refusal:
                if self.planned is None:
                    raise
                self.stopped = printable(anonymous(f"the device did not come back: {refusal}"))
            finally:
                worker.end()

    def _follow(self, worker: Worker) -> None:
        while self._has_work():
            is_busy = self._running or self._probing
            match worker.receive(self.timeout if is_busy else max(self.timeout, _START_UP_SECONDS)):
                case {"event": "refused", "message": message, "code": code}:
                    raise CommandError(message, code)
                case {"event": "opened"} as opened:
                    self._open(opened)
                case {"event": "probing", "name": name}:
                    self._probing = name
                case {"event": "probed", "capability": found}:
                    self._settle(files.convert(SettledNeed, found))
                case {"event": "planned"} as plan if self.planned is None:
                    self.planned, self.deselected = plan["selected"], plan["deselected"]
                    self.on_progress(self)
                case {"event": "started", "id": name, "requirement": number} as started:
                    self._start(Check(name, number, "error", cause=started["cause"]))
                    self._printed = started["printed"]
                case {"event": "finished", "check": check, "observed": observed, "printed": end}:
                    self._observe(observed)
                    if check["status"] not in ("pass", "unsupported"):
                        check["output"] = worker.output(self._printed, end)
                    self._finish(files.convert(Check, check))
                    if check["status"] != "error":
                        self._crashes_in_a_row = 0
                case {"event": "unusable"}:
                    raise WorkerDied("an error left the device unusable")

    def _open(self, opened: dict[str, Any]) -> None:
        found = files.convert(Device, opened["device"])
        if self.admit and not self.device:
            self.admit(found)
        self.device = self.device or found
        if (found.target, found.name) != (self.device.target, self.device.name):
            raise CommandError(f"a new worker found {found.name} [{found.target}] in its place")
        if not self.environment:
            self.environment, self.notice = opened["environment"], opened["notice"]
            self.fingerprint = opened["limits"]

    def _settle(self, capability: SettledNeed) -> None:
        self.capabilities[capability.name], self._probing = capability, None

    def _observe(self, observed: dict[str, Any]) -> None:
        for name, value in observed.items():
            earlier = self.observed.get(name)
            self.observed[name] = sorted({*earlier, *value}) if isinstance(earlier, list) else value

    def _start(self, check: Check) -> None:
        self._running = check
        if self.fail_fast and (first := next((c for c in self.checks.values() if c.failed), None)):
            # The checks of one op or requirement are finished, as together they locate the fault.
            same = (
                check.cause == first.cause
                if first.cause
                else check.requirement == first.requirement
            )
            if not same:
                self.stopped = "--fail-fast was given"

    def _finish(self, check: Check) -> None:
        self.checks[check.id], self._running = check, None
        self.on_progress(self)

    def _after_crash(self, how: str) -> None:
        if self.planned is None:
            raise CommandError(
                f"{self.settings.device} is unavailable: while opening it, {how}. "
                "`greenproof doctor` may say more.",
                Exit.UNAVAILABLE,
            )
        if self._probing:
            self._settle(SettledNeed(self._probing, "error", how))
        if self._running:
            self._running.detail, self._running.crashed = how, True
            self._finish(self._running)
        self._crashes += 1
        self._crashes_in_a_row += 1
        if self._crashes_in_a_row >= CRASHES_IN_A_ROW or self._crashes >= CRASHES_IN_ALL:
            self.stopped = (
                f"the device keeps crashing ({self._crashes} workers lost; the last time, {how})"
            )
