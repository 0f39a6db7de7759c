"""`greenproof run`: supervise the checks, reach the verdict, store it."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from greenproof import output, provenance, results, specification, summary, text, waivers
from greenproof.errors import CommandError, Exit
from greenproof.manifest import fingerprints
from greenproof.results import Run, Suite, Waiver
from greenproof.settings import Settings
from greenproof.supervisor import Supervisor

_SOAK_SEED_STRIDE = 1_000_003  # keeps a soak's seeds apart from those that people pick


@dataclass(frozen=True)
class Options:
    out: Path
    timeout: float = 300
    selection: str | None = None
    require_digests: bool = False
    soak: float = 0
    fail_fast: bool = False
    waivers: tuple[Waiver, ...] = ()


class Progress:
    """One line that updates on a terminal; elsewhere, a line now and then."""

    def __init__(self) -> None:
        self.last_shown = time.monotonic()

    def __call__(self, supervisor: Supervisor) -> None:
        checks, planned = list(supervisor.checks.values()), supervisor.planned or []
        if not checks and planned and supervisor.device:
            if supervisor.notice:
                self.say(f"Note: {supervisor.notice}.")
            self.say(f"{len(planned)} checks on {summary.describe_device(supervisor.device)}")
        if not checks:
            return
        line = f"[{len(checks)}/{len(planned)}] {sum(c.failed for c in checks)} failed"
        if text.is_terminal(sys.stderr):
            ending = "" if len(checks) == len(planned) else f"{line}  {checks[-1].id}"[:78]
            print(f"\r{'':78}\r{ending}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self.last_shown > 5:
            self.last_shown = time.monotonic()
            self.say(line)

    @staticmethod
    def say(line: str) -> None:
        text.say(text.printable(line), sys.stderr)


@contextmanager
def _on_stop_signals(handler: Any) -> Iterator[None]:
    numbers = [getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # Under nohup, SIGHUP is meant to be ignored.
    if numbers[2] and signal.getsignal(numbers[2]) is signal.SIG_IGN:
        numbers.pop()
    before = {number: signal.signal(number, handler) for number in numbers if number}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def _soak(first: Supervisor, seconds: float) -> None:
    """Repeat what passed, on new seeds, until the time is up. Each check keeps its worst result."""
    deadline = time.monotonic() + seconds
    for number in count(1):
        passed = [check.id for check in first.checks.values() if check.status == "pass"]
        if not passed or first.stopped or time.monotonic() >= deadline:
            return
        seed = first.settings.seed + number * _SOAK_SEED_STRIDE
        Progress.say(f"Soaking: round {number}, seed {seed}")
        settings = replace(first.settings, seed=seed)
        again = Supervisor(settings, first.timeout, Progress(), planned=passed, deadline=deadline)
        try:
            again.run()
        except CommandError:
            again.stopped = "the device did not come back during the soak"
        finally:
            first.stopped = again.stopped
            first.observed["soak_checks"] = first.observed.get("soak_checks", 0) + len(again.checks)
            for check in again.checks.values():
                if check.status != "pass" or (check.share or 0) > (
                    first.checks[check.id].share or 0
                ):
                    first.checks[check.id] = replace(check, seed=seed)


def _record(supervisor: Supervisor, options: Options, suite: Suite, seconds: float) -> Run:
    assert supervisor.device
    settings = supervisor.settings
    run = Run(
        specification=specification.VERSION,
        verdict="incomplete",
        device=supervisor.device,
        suite=suite,
        date=provenance.now(),
        seconds=round(seconds, 1),
        subject=settings.subject,
        profile=settings.profile,
        seed=settings.seed,
        requested_device=settings.device,
        imports=list(settings.imports),
        selection=options.selection,
        require_digests=options.require_digests,
        stopped=supervisor.stopped,
        environment=supervisor.environment,
        observed=supervisor.observed,
        not_run=[*(supervisor.pending or []), *supervisor.deselected],
        checks=list(supervisor.checks.values()),
    )
    run = waivers.apply(options.waivers, run)
    return replace(run, verdict=results.verdict(run))


def run(settings: Settings, options: Options) -> Run:
    started, progress = time.monotonic(), Progress()
    suite = replace(provenance.suite(), code=fingerprints.code(), limits=fingerprints.limits())

    def on_progress(supervisor: Supervisor) -> None:
        # Waived as they come, so that --fail-fast does not stop at a known fault.
        latest = next(reversed(supervisor.checks.values()), None)
        if options.waivers and latest and latest.status == "fail":
            so_far = _record(supervisor, options, suite, 0)
            supervisor.checks |= {check.id: check for check in so_far.checks}
        progress(supervisor)

    with _on_stop_signals(signal.default_int_handler), output.staging_area(options.out) as staging:
        settings = replace(settings, reproducers=str(staging.resolve() / output.REPRODUCERS))
        supervisor = Supervisor(
            settings, options.timeout, on_progress, options.selection, fail_fast=options.fail_fast
        )
        try:
            supervisor.run()
            _soak(supervisor, options.soak)
        except KeyboardInterrupt:
            supervisor.stopped = "it was interrupted"
        with _on_stop_signals(signal.SIG_IGN):
            if supervisor.planned is None:
                raise CommandError("interrupted before any check ran.", Exit.INCOMPLETE)
            if not supervisor.planned:
                raise CommandError(
                    f"-k {options.selection!r} selects no check of the {settings.profile} profile. "
                    "Try a part of an id, such as kernel, solvers or ops.accuracy[mm-sizes]."
                )
            record = _record(supervisor, options, suite, time.monotonic() - started)
            output.publish(record, staging, options.out)
    return record
