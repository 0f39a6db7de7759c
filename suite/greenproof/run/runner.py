"""`greenproof run`: supervise the checks, reach the verdict, store it."""

import signal
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

from greenproof.identity import digests
from greenproof.records import (
    audit,
    kept_calls,
    known_faults,
    provenance,
    reproducers,
    run_folder,
    runs,
    specification,
    terminal,
    view,
    waivers,
)
from greenproof.records.attempts import Asked
from greenproof.records.baseline import Baseline
from greenproof.records.runs import Check, Run, Shard, Status, Suite, Waiver
from greenproof.run import journal
from greenproof.run.journal import Journal
from greenproof.run.schedule import FinishedCheck
from greenproof.run.supervisor import FAILED_FAST, Supervisor
from greenproof.support import processes, resources, text
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings

_INTERRUPTED = "it was interrupted"
_EXAMPLES = {
    "core": "kernel, solvers or ops.accuracy[mm-sizes]",
    "ops": "gelu, bfloat16 or aten.accuracy[mm-float32]",
    "models": "lora, diffusion or float16",
    "compiled": "fusion, dynamic, triton or swiglu",
}
_SETTINGS = "suite", "subject", "profile", "seed", "vendor"
_OPTIONS = "shard", "timeout", "soak", "fail_fast", "require_digests", "keep_calls"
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
    baseline: Baseline | None = None
    jobs: int = 0  # as many as suit the machine
    shard: Shard | None = None
    resume: bool = False
    keep_calls: float = 0  # megabytes


def _as_typed(settings: Settings, options: Options) -> Asked:
    """Those that a resumed run must share with its first sitting."""
    typed = {
        "--device": settings.device.lower(),
        "--import": " ".join(settings.imports),
        **{f"--{name}": getattr(settings, name) for name in _SETTINGS},
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in _OPTIONS},
        "-k": options.selection,
        "--digests": settings.digests,
        "--waivers": waivers.digest(waivers.for_suite(options.waivers, settings.suite)),
    }
    return {
        name: "given" if value is True else f"{value:g}" if type(value) is float else str(value)
        for name, value in typed.items()
        if value or name == "--seed"
    }


class Progress:
    """One line that updates on a terminal; elsewhere, a line now and then."""

    def __init__(self) -> None:
        self.last_shown = time.monotonic()

    def __call__(self, supervisor: Supervisor) -> None:
        checks, planned = supervisor.checks.values(), supervisor.planned or []
        if not checks and planned and supervisor.device:
            if supervisor.notice:
                text.note(f"Note: {supervisor.notice}.")
            count = text.counted(len(planned), "check")
            text.note(f"{count} on {view.describe_device(supervisor.device)}")
        is_terminal = text.is_terminal(sys.stderr)
        if not checks or not (is_terminal or time.monotonic() - self.last_shown > 5):
            return
        line = f"[{len(checks)}/{len(planned)}] {sum(c.failed for c in checks)} failed"
        if is_terminal:
            latest = next(reversed(supervisor.checks))
            ending = "" if len(checks) == len(planned) else f"{line}  {latest}"[:78]
            print(f"\r{'':78}\r{ending}", end="", file=sys.stderr, flush=True)
        else:
            self.last_shown = time.monotonic()
            text.note(line)


def _keep_if_worse(first: Supervisor, seed: int, result: FinishedCheck) -> None:
    check = result.check
    if check.was_left_out:
        detail = f"it passed once, and was then left out: {check.detail}"
        check = Check(check.id, check.requirement, "error", detail=detail)
    if check.status != "pass" or (check.share or 0) > (first.checks[check.id].share or 0):
        first.checks[check.id] = check = replace(check, seed=seed)
        if first.on_result:
            first.on_result(FinishedCheck(check))


def _soak(first: Supervisor, seconds: float) -> None:
    """Repeat what passed, on new seeds, until the time is up. Each check keeps its worst result."""
    deadline = time.monotonic() + seconds
    for number in count(1) if seconds else ():
        passed = [check.id for check in first.checks.values() if check.status == "pass"]
        if not passed or first.stopped or (number > 1 and time.monotonic() >= deadline):
            return
        seed = first.settings.seed + number * _SOAK_SEED_STRIDE
        text.note(f"Soaking: round {number}, seed {seed}")
        settings = replace(first.settings, seed=seed)
        again = Supervisor(
            settings,
            first.timeout,
            Progress(),
            planned=passed,
            deadline=deadline,
            on_stray_crash=first.on_stray_crash,
            device=first.device,
            capabilities=first.capabilities,
            jobs=first.jobs,
            answers_for_probes=False,
        )
        again.on_result = partial(_keep_if_worse, first, seed)
        try:
            again.run()
        finally:
            first.stopped = again.stopped
            first.observed["soak_checks"] = first.observed.get("soak_checks", 0) + len(again.checks)
            if repeated := again.observed.get("repeated_alone"):
                first.observed.setdefault("repeated_alone", []).extend(repeated)


def _record(supervisor: Supervisor, options: Options, suite: Suite, seconds: float) -> Run:
    assert supervisor.device
    settings = supervisor.settings
    run = Run(
        specification=specification.VERSION,
        verdict="incomplete",
        covers=cast(Any, settings.suite),
        device=supervisor.device,
        suite=replace(suite, limits=supervisor.fingerprint),
        date=provenance.now(),
        seconds=round(seconds, 1),
        subject=settings.subject,
        profile=settings.profile,
        seed=settings.seed,
        requested_device=settings.device,
        imports=list(settings.imports),
        selection=options.selection,
        require_digests=options.require_digests,
        shard=options.shard,
        stopped=supervisor.stopped,
        environment=supervisor.environment,
        capabilities=list(supervisor.capabilities.values()),
        observed=supervisor.observed,
        not_run=[*(supervisor.pending or []), *supervisor.deselected],
        checks=list(supervisor.checks.values()),
    )
    return waivers.apply(options.waivers, replace(run, missing_ops=runs.missing_ops(run)))


def _supervise(settings: Settings, options: Options, suite: Suite, log: Journal) -> Supervisor:
    progress = Progress()

    def on_progress(supervisor: Supervisor) -> None:
        # Waived as they come, so that --fail-fast does not stop at a known fault.
        latest = next(reversed(supervisor.checks.values()), None)
        if options.waivers and latest and latest.waivable:
            so_far = _record(supervisor, options, suite, 0)
            supervisor.checks |= {check.id: check for check in so_far.checks}
        progress(supervisor)

    def without_checks() -> Run:
        return replace(_record(supervisor, options, suite, 0), checks=[], not_run=[], observed={})

    def admit(supervisor: Supervisor) -> None:
        if options.baseline and supervisor.device:
            options.baseline.require_device(supervisor.device)
        log.begin_sitting(without_checks())
        if log.finished:
            text.note(f"Going on from {text.counted(len(log.finished), 'finished check')}")

    supervisor = Supervisor(
        settings,
        options.timeout,
        on_progress,
        options.selection,
        fail_fast=options.fail_fast,
        shard=options.shard,
        finished=log.finished,
        admit=admit,
        on_result=lambda result: log.add(result, None if log.start else without_checks()),
        on_stray_crash=log.add_stray_crash,
        stray_crash=log.stray_crash,
        jobs=options.jobs,
        wants_fingerprint=True,
    )
    if log.start:
        supervisor.capabilities = {each.name: each for each in log.start.run.capabilities}
        supervisor.fingerprint = log.start.run.suite.limits
    try:
        supervisor.run()
        _soak(supervisor, options.soak)
    except KeyboardInterrupt:
        supervisor.stopped = _INTERRUPTED
        if supervisor.cut_off:  # one of them may have hung
            text.note(text.listed("Interrupted during", supervisor.cut_off, resources.MOST_JOBS))
    except (OSError, CommandError) as error:  # as when no new worker can start
        if not supervisor.checks:
            raise
        supervisor.stopped = text.anonymous(f"the system refused to go on ({error})")
    if supervisor.planned is None:
        raise CommandError("interrupted before any check ran.", Exit.INCOMPLETE)
    if not (supervisor.planned or options.shard):  # there may be more shards than work
        raise CommandError(
            f"-k {options.selection!r} selects no check of the {settings.profile} profile. "
            f"Try a part of an id, such as {_EXAMPLES[settings.suite]}."
        )
    return supervisor


def _confirm_reproducers(supervisor: Supervisor, scratch: Path) -> None:
    """Keeps one for each op and requirement. The workers are gone, so the device is free."""
    groups: dict[tuple[str | None, str], list[Check]] = {}
    for check in sorted(supervisor.checks.values(), key=lambda check: -check.severity):
        if check.reproducer:
            groups.setdefault((check.cause, check.requirement), []).append(check)
    scripts = [[scratch / str(check.reproducer) for check in group] for group in groups.values()]
    is_interrupted = supervisor.stopped == _INTERRUPTED
    shown, _ = reproducers.first_that_fail([] if is_interrupted else scripts, supervisor.timeout)
    for check in chain.from_iterable(groups.values()):
        if scratch / str(check.reproducer) not in shown:
            check.reproducer = None


def _store(run: Run, scratch: Path, out: Path) -> None:
    try:
        run_folder.publish(run, [scratch], out)
    except CommandError as error:
        kept = run_folder.rescue(run, scratch)
        text.say(terminal.render(run, kept, whole=not kept))
        ending = f"The run is kept in {kept}." if kept else "Only the summary above is left of it."
        raise CommandError(f"{error} {ending}") from None
    text.say(terminal.render(run, out))


def _keep_digests(supervisor: Supervisor, log: Journal, folder: Path, shard: Shard | None) -> None:
    """The first run on a build without digests records those that later runs must match."""
    identity = [check for check in supervisor.checks.values() if check.rule.is_bit_identity]
    lacking = next(filter(runs.lacks_digests, identity), None)
    if supervisor.stopped or not lacking or any(check.failed for check in identity):
        return
    try:
        # Shards that start after a recording would be of another run.
        text.note(digests.begin(folder, may_record=not shard))
    except KeyboardInterrupt:
        supervisor.stopped = _INTERRUPTED
    except CommandError as error:
        text.note(f"Note: {error}")
        if error.code != Exit.USAGE:  # as a folder that cannot be written gives
            status: Status = "fail" if error.code == Exit.NOT_CONFORMANT else "error"
            missed = replace(lacking, status=status, detail=text.anonymous(str(error)))
            supervisor.checks[missed.id] = missed
            log.add(FinishedCheck(missed))


def can_go_on(run: Run) -> bool:
    return run.stopped not in (None, FAILED_FAST) and not run.has_an_unexplained_fault


def discard_journal(settings: Settings, options: Options, ended: Run) -> None:
    """Once the command has ended. Until then, --resume would not repeat its earlier suites."""
    journal.discard(options.out, _as_typed(settings, options), ended)


def run(settings: Settings, options: Options) -> Run:
    """Judges the device, stores the run and prints its summary."""
    suite = replace(provenance.suite(), code=provenance.code_digest())
    typed = _as_typed(settings, options)
    options = replace(options, waivers=waivers.for_suite(options.waivers, settings.suite))
    with journal.opened(options.out, typed, suite.code, resume=options.resume) as log:
        if settings.digests and not digests.own_entries(settings.digests):
            run_folder.require_writable(Path(settings.digests))
        first_sitting, scratch = log.start.run.date if log.start else None, log.folder
        settings = replace(settings, reproducers=str(scratch / run_folder.REPRODUCERS))
        settings = replace(settings, calls=str(scratch) if options.keep_calls else "")
        supervisor = _supervise(settings, options, suite, log)
        _confirm_reproducers(supervisor, scratch)
        if settings.digests:
            _keep_digests(supervisor, log, Path(settings.digests), options.shard)
        with processes.on_stop_signals(signal.SIG_IGN):
            kept_calls.choose(supervisor.checks.values(), [scratch], options.keep_calls)
            record = _record(supervisor, options, suite, log.seconds)
            record = known_faults.annotate(replace(record, resumed_from=first_sitting))
            record = audit.judged(runs.concluded(record))
            _store(record, scratch, options.out)
        if can_go_on(record) and log.start:
            text.note("To go on from the finished checks, repeat the command with --resume.")
    return record
