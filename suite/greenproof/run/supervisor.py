"""Keeps a run going through crashes and hangs, by running the checks in worker processes."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from greenproof.records import manifest, runs, specification
from greenproof.records.runs import FAILED_PROBE, STRAY_CRASH, Check, Device, SettledNeed, Shard
from greenproof.run.schedule import DIGESTS, VAST, Brief, FinishedCheck, Planned, Schedule
from greenproof.support import files, resources
from greenproof.support.channel import TERMINATED, Worker, WorkerDied
from greenproof.support.errors import CommandError, failed_to_open, is_out_of_memory
from greenproof.support.settings import Settings
from greenproof.support.text import anonymous, counted, note, printable

CRASHES_IN_A_ROW = 10
CRASHES_IN_ALL = 60
FAILED_FAST = "--fail-fast was given"
_DEVICE_LOST = "the device did not come back"
# Loading torch and a driver is not a check, and a short --timeout must not cut it off.
_START_UP_SECONDS = 120.0
_FOREIGN_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTHONWARNINGS", "PYTHONOPTIMIZE")
_NO_FOREIGN_PLUG_INS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_SIGNALS_APART = 1  # seconds
_DEFAULTS = {
    # Threads that spin between small ops starve the other workers, and the runner's other jobs.
    "OMP_WAIT_POLICY": "passive",
    # Only in this mode does MKL promise equal bits from run to run with several threads.
    "MKL_CBWR": "AUTO",
    # Otherwise each worker that compiles starts a further process per core.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Otherwise glibc returns each of the oracles' temporaries to the kernel and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


@dataclass(eq=False)
class _Job:
    """One worker process, and what it is doing."""

    worker: Worker
    is_lead: bool
    is_briefed: bool = False  # until then it only imports, and leaves the device alone
    is_open: bool = False
    is_ready: bool = False
    had_company: bool = False  # other workers lived while it opened the device, or ran its check
    probing: str | None = None
    check: Planned | None = None
    groups: set[str] = field(default_factory=set)  # whose other checks are also left to it
    printed: int | None = None  # where the check starts in the worker's log, once it has begun

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.check


@dataclass
class Supervisor:
    """Runs the selected checks once each. Its fields are valid at any moment.

    Results are taken in the planned order, so nothing that follows from them depends on `jobs`.
    """

    settings: Settings
    timeout: float
    on_progress: Callable[["Supervisor"], None]
    selection: str | None = None
    planned: list[str] | None = None  # all checks of the selection, unless given
    deadline: float = math.inf
    fail_fast: bool = False
    shard: Shard | None = None
    finished: dict[str, FinishedCheck] = field(default_factory=dict)  # in an earlier sitting
    admit: Callable[["Supervisor"], None] | None = None  # may refuse the device, before any check
    on_result: Callable[[FinishedCheck], None] | None = None  # as it comes, in any order
    on_stray_crash: Callable[[str], None] | None = None
    # These two are settled by the first worker, unless given, and hold for every later one.
    device: Device | None = None
    capabilities: dict[str, SettledNeed] = field(default_factory=dict)
    jobs: int = 1  # 0: as many as suit the machine and the checks
    wants_fingerprint: bool = False
    answers_for_probes: bool = True  # a soak repeats only what has passed

    fingerprint: str | None = None  # of the limits
    environment: dict[str, Any] = field(default_factory=dict)
    notice: str | None = None
    observed: dict[str, Any] = field(default_factory=dict)
    deselected: list[str] = field(default_factory=list)
    checks: dict[str, Check] = field(default_factory=dict)
    stopped: str | None = None
    stray_crash: str | None = None  # of a worker that ran neither a check nor a probe
    cut_off: list[str] = field(default_factory=list)  # the checks that were running at the end
    _pool: list[_Job] = field(default_factory=list)
    _arrivals: threading.Event = field(default_factory=threading.Event)
    _schedule: Schedule | None = None
    _is_probed: bool = False
    _crashes: int = 0
    _crashes_in_a_row: int = 0

    @property
    def pending(self) -> list[str] | None:
        return self.planned and [each for each in self.planned if each not in self.checks]

    @property
    def _on_device(self) -> list[_Job]:
        return [job for job in self._pool if job.is_briefed]

    def _is_in_time(self) -> bool:
        """A deadline must not hide that no check has run, a crash, or a lack of memory."""
        if time.monotonic() < self.deadline or not self.checks or self._crashes_in_a_row:
            return True
        return any(each not in self.checks for each in self.observed.get("repeated_alone", ()))

    def _has_work(self) -> bool:
        is_in_time = self._is_in_time() or any(job.check for job in self._pool)
        return is_in_time and not self.stopped and not (self._schedule and not self._schedule.first)

    def run(self) -> None:
        with ExitStack() as ending:
            ending.callback(self._dismiss_all)
            ending.callback(self._record_the_rest)  # first, as a second signal may end the other
            while self._has_work():
                self._hand_out_work()
                self._arrivals.wait(0.2)
                self._arrivals.clear()
                for job in list(self._pool):
                    self._follow(job)
        self.stopped = self.stopped or self._unexplained_fault()

    def _record_the_rest(self) -> None:
        self.cut_off = [job.check.id for job in self._pool if job.check]
        # Any other stop falls at a place in the planned order, whatever the number of jobs.
        if self._schedule and (not self.stopped or self.stopped.startswith(_DEVICE_LOST)):
            while result := self._schedule.release(past_gaps=True):
                self._record(result)

    def _dismiss_all(self) -> None:
        for job in list(self._pool):
            self._dismiss(job)

    def _unexplained_fault(self) -> str | None:
        """One that the run has seen, and that no check answers for."""
        if self.stray_crash:
            return STRAY_CRASH + self.stray_crash
        broken = [need for need in self.capabilities.values() if need.is_broken]
        if not (broken and self.answers_for_probes):
            return None
        missed = {check.id: check for check in self.checks.values() if check.has_missed}
        listed = manifest.load(specification.VERSION, self.settings.suite).checks
        # The core suite has a check of each feature's probe, which may lie in another shard.
        counted_on = missed.keys() if self.selection else {each.id for each in listed}

        def is_borne_out(need: SettledNeed) -> bool:
            """A probe that raised or crashed needs a check that did so too."""
            own = (missed[c.id] for c in listed if c.id in missed and need.name in (c.needs or ()))
            shows = any(need.outcome == "wrong" or not check.waivable for check in own)
            return shows or f"probes.feature[{need.name}]" in counted_on

        if need := next((each for each in broken if not is_borne_out(each)), None):
            return f"{FAILED_PROBE}{need.name} failed, and no check of it did: {need.evidence}"
        return None

    def _hand_out_work(self) -> None:
        free = (job for job in reversed(self._pool) if not job.check)
        for job in sorted(free, key=lambda job: (job.is_briefed, job.is_lead)):
            if self._schedule and len(self._pool) > self.jobs:
                self._dismiss(job)
        while self._wants_another_worker():
            self._recruit()
        for job in self._pool:
            if not job.is_briefed and (job.is_lead or self._is_probed):
                self._brief(job)
            elif job.is_idle and self._schedule and self._is_in_time():
                self._assign(job, self._schedule)

    def _wants_another_worker(self) -> bool:
        if not any(job.is_lead or job.is_briefed for job in self._pool):
            return True
        if not self._schedule:  # a whole suite will want a second, so it may as well load torch now
            is_whole = self.selection is None and self.planned is None
            return is_whole and len(self._pool) < min(self.jobs or resources.cores(), 2)
        if len(self._pool) >= self.jobs:
            return False
        return self._schedule.waiting_groups() > sum(not job.check for job in self._pool)

    def _recruit(self) -> None:
        inherited = {k: v for k, v in os.environ.items() if k not in _FOREIGN_VARIABLES}
        variables = _DEFAULTS | inherited | self.settings.environment() | _NO_FOREIGN_PLUG_INS
        worker = Worker("greenproof.run.worker", variables, None, self._arrivals)
        self._pool.append(_Job(worker, is_lead=not any(job.is_lead for job in self._pool)))

    def _brief(self, job: _Job) -> None:
        job.is_briefed = True
        for each in self._on_device:
            each.had_company = len(self._on_device) > 1
        brief = Brief(
            selection=self.selection,
            shard=self.shard,
            only=self.pending,
            finished=[*self.finished],
            settled=[*self.capabilities.values()],
            wants_fingerprint=self.wants_fingerprint and not self.fingerprint,  # before any check
            is_lead=job.is_lead,
        )
        job.worker.send(**files.plain(brief))

    def _assign(self, job: _Job, schedule: Schedule) -> None:
        others = [each for each in self._on_device if each is not job]
        busy = {each.check.group for each in others if each.check}
        busy |= {group for each in others for group in each.groups}
        busy |= {DIGESTS for each in others if each.is_lead}
        if check := schedule.take(busy):
            job.check, job.printed, job.had_company = check, None, bool(others)
            # Those two have no history to keep, and a claim to the digests would block a new lead.
            job.groups |= {check.group} - {DIGESTS, VAST}
            job.worker.send(check=check.id)

    def _dismiss(self, job: _Job) -> None:
        self._pool.remove(job)
        job.worker.end()

    def _patience(self, job: _Job) -> float:
        if job.is_idle or not job.is_briefed:
            return math.inf
        return self.timeout if job.check or job.probing else max(self.timeout, _START_UP_SECONDS)

    def _follow(self, job: _Job) -> None:
        try:
            while job in self._pool and not self.stopped:
                if not (message := job.worker.poll(self._patience(job))):
                    return
                self._handle(job, message)
        except WorkerDied as death:
            output = None if job.printed is None else job.worker.output(job.printed)
            if str(death).startswith(TERMINATED):
                # A scheduler signals the workers first. If it ends the run, no check has crashed.
                time.sleep(_SIGNALS_APART)
            self._dismiss(job)
            self._after_crash(job, str(death), output)
        except CommandError as refusal:
            self._dismiss(job)
            if self.planned is None:
                raise
            if job.had_company and not job.is_open:
                self._go_on_with_fewer(
                    len(self._on_device), f"the device refused one more ({refusal})"
                )
            else:
                self.stopped = printable(anonymous(f"{_DEVICE_LOST}: {refusal}"))

    def _handle(self, job: _Job, message: dict[str, Any]) -> None:
        match message:
            case {"event": "refused", "message": text, "code": code}:
                raise CommandError(text, code)
            case {"event": "opened"}:
                self._open(message)
                job.is_open = True
            case {"event": "planned"} if not self._schedule:
                self._plan(message)
            case {"event": "probing", "name": name}:
                job.probing = name
            case {"event": "probed", "capability": found}:
                self.capabilities[found["name"]] = files.convert(SettledNeed, found)
                job.probing = None
            case {"event": "settled"}:
                self._is_probed = True
            case {"event": "ready", "limits": limits}:
                self.fingerprint = self.fingerprint or limits
                job.is_ready = True
            case {"event": "started", "printed": printed}:
                job.printed = printed
            case {"event": "finished", "check": check, "printed": end}:
                if check["status"] not in ("pass", "unsupported"):
                    check["output"] = job.worker.output(job.printed or 0, end)
                death = None if message["is_usable"] else "an error left the device unusable"
                self._finish(
                    job, FinishedCheck(files.convert(Check, check), message["observed"], death)
                )
            case {"event": "unusable"}:
                self._dismiss(job)  # the probe that failed answers for it
                self._count_crash("an error left the device unusable")

    def _open(self, opened: dict[str, Any]) -> None:
        found = files.convert(Device, opened["device"])
        self.device = self.device or found
        if (found.target, found.name) != (self.device.target, self.device.name):
            raise CommandError(f"a new worker found {found.name} [{found.target}] in its place")
        if not self.environment:
            self.environment, self.notice = opened["environment"], opened["notice"]
            if self.admit:
                self.admit(self)

    def _plan(self, message: dict[str, Any]) -> None:
        plan = [Planned(**each) for each in message["selected"]]
        self._schedule, left = Schedule(plan), len(plan) - len(self.finished)
        self.jobs = self.jobs or resources.suitable_jobs(left, message["free_memory"])
        if self.planned is None:
            self.planned, self.deselected = [each.id for each in plan], message["deselected"]
            self.on_progress(self)
        for earlier in filter(None, (self.finished.get(each.id) for each in plan)):
            self._schedule.finish(earlier)
        self._release(self._schedule)

    def _go_on_with_fewer(self, workers: int, reason: str) -> None:
        if max(workers, 1) < self.jobs:
            self.jobs = max(workers, 1)
            note(printable(f"Note: going on with {counted(self.jobs, 'worker')}, as {reason}."))

    def _finish(self, job: _Job, result: FinishedCheck) -> None:
        assert self._schedule
        assert job.check
        planned, job.check, check = job.check, None, result.check
        if result.death and job in self._pool:
            self._dismiss(job)
        if job.had_company and check.status == "error" and is_out_of_memory(check.detail or ""):
            self._schedule.put_back(planned)
            self.observed.setdefault("repeated_alone", []).append(check.id)
            self._go_on_with_fewer(1, f"{check.id} ran out of memory; it is repeated alone")
            return
        self._schedule.finish(result)
        if self.on_result:
            self.on_result(result)
        self._release(self._schedule)

    def _release(self, schedule: Schedule) -> None:
        while not self.stopped and (released := schedule.release()):
            self._record(released)
            self._stop_if_failing_fast(schedule.first)

    def _record(self, result: FinishedCheck) -> None:
        runs.add_observed(self.observed, result.observed)
        self.checks[result.check.id] = result.check
        self.on_progress(self)
        if result.check.status != "error":
            self._crashes_in_a_row = 0
        if result.death:
            self._count_crash(result.death)

    def _stop_if_failing_fast(self, following: Planned | None) -> None:
        if not (self.fail_fast and following):
            return
        if first := next((check for check in self.checks.values() if check.failed), None):
            # The checks of one op or requirement are finished, as together they locate the fault.
            same = (
                following.cause == first.cause
                if first.cause
                else following.requirement == first.requirement
            )
            if not same:
                self.stopped = self.stopped or FAILED_FAST

    def _after_crash(self, job: _Job, how: str, output: str | None) -> None:
        if not self._schedule:
            if self.planned is None:
                raise failed_to_open(self.settings.device, how)
        elif job.had_company and not job.is_open:
            self._go_on_with_fewer(
                len(self._on_device), f"one more could not open the device ({how})"
            )
            return
        elif job.check and job.printed is not None:
            check = Check(job.check.id, job.check.requirement, "error", cause=job.check.cause)
            check.detail, check.crashed, check.output = how, True, output
            self._finish(job, FinishedCheck(check, death=how))
            return
        elif job.check:
            self._schedule.put_back(job.check)
        if job.probing:
            self.capabilities[job.probing] = SettledNeed(job.probing, "error", how, crashed=True)
        elif not self.stray_crash:
            self.stray_crash = how
            if self.on_stray_crash:
                self.on_stray_crash(how)
        self._count_crash(how)

    def _count_crash(self, how: str) -> None:
        self._crashes += 1
        self._crashes_in_a_row += 1
        if self._crashes_in_a_row >= CRASHES_IN_A_ROW or self._crashes >= CRASHES_IN_ALL:
            self.stopped = (
                f"the device keeps crashing ({self._crashes} workers lost; the last time, {how})"
            )
