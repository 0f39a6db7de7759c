"""What each pool's results amount to. They are judged anew, and no job's exit code is trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from greenproof.fleet.pools import RUN_ID, Pool, folder_of
from greenproof.records import audit, baseline, history, provenance, runs, specification, view
from greenproof.records.history import Outcome, Point
from greenproof.records.runs import Device, Run
from greenproof.records.timings import Timings, read_timings
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import listed

_SILENT = "no run was reported. The job's log says why, unless no runner took it."
_SKIPPED = "a fork's pull request gets no self-hosted runner"


@dataclass
class Judged:
    pool: Pool
    runs: list[Run] = field(default_factory=list)
    timings: Timings | None = None
    failures: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why nothing can be said of some part
    is_skipped: bool = False

    @property
    def outcome(self) -> Outcome:
        if self.is_skipped:
            return "skipped"
        if self.failures:
            return "failed"
        return "no result" if not self.runs else "incomplete" if self.gaps else "passed"

    @property
    def reasons(self) -> list[str]:
        return [_SKIPPED] if self.is_skipped else [*self.failures, *self.gaps]

    @property
    def code(self) -> Exit:
        if self.outcome in ("passed", "skipped"):
            return Exit.CONFORMANT
        return Exit.NOT_CONFORMANT if self.failures else Exit.INCOMPLETE


def _require_device(pool: Pool, device: Device) -> None:
    if device.target != pool.target or not pool.has_model(device.name):
        wanted = f"{pool.model} [{pool.target}]".strip()
        raise CommandError(
            f"the result is from {view.describe_device(device)}, and the pool is of {wanted}. "
            "Check the runner's labels."
        )
    if pool.hardware and device.evidence in ("emulated", "real runtime, no hardware"):
        raise CommandError(
            f"the result is from {view.describe_device(device)}, which is no hardware. Check the "
            "runner's driver, or give the pool `hardware = false`."
        )


def _read_run(pool: Pool, suite: str, path: Path) -> Run:
    if not path.is_file():
        raise CommandError(_SILENT)
    run = audit.read_run(path)
    _require_device(pool, run.device)
    if run.specification != specification.VERSION:
        raise CommandError(f"the result is of the superseded specification {run.specification}.")
    asked = suite, pool.profile, runs.REFERENCE_SUBJECT, None
    if (run.covers, run.profile, run.subject, run.selection) != asked:
        raise CommandError(f"the result is not a whole run of the {pool.profile} profile.")
    return run


def _judge_suite(found: Judged, suite: str, folder: Path) -> None:
    pool = found.pool
    run = _read_run(pool, suite, folder_of(folder, suite) / "run.json")
    found.runs.append(run)
    code, reason = runs.EXIT_CODES[run.verdict], run.verdict.replace("-", " ")
    if pool.baseline:
        gate = baseline.Gate(baseline.read(folder_of(Path(pool.baseline), suite)), run)
        code, reason = gate.code, f"against its baseline, {gate.outcome}"
    elif failures := view.of(run).findings.get("Failures"):
        reason = listed(reason, [finding.title for finding in failures])
    if code:
        (found.failures if code == Exit.NOT_CONFORMANT else found.gaps).append(f"{suite}: {reason}")


def _faults(timings: Timings) -> set[str]:
    return {f"{c.benchmark} {c.size} ({v})" for c in timings.cases for v in (*c.wrong, *c.failed)}


def _judge_timings(found: Judged, path: Path) -> None:
    if not path.is_file():
        raise CommandError("none were reported.")
    timings = read_timings(path)
    _require_device(found.pool, timings.device)
    found.timings = timings
    known = Path(found.pool.baseline, path.name)
    excused = _faults(read_timings(known)) if found.pool.baseline and known.is_file() else set()
    if bad := sorted(_faults(timings) - excused):
        found.failures.append(listed("timings: wrong or failed", bad))
    if not any(case.seconds for case in timings.cases):
        raise CommandError("nothing was timed.")


def _is_of_run(folder: Path, run_id: str) -> bool:
    return (folder / RUN_ID).is_file() and (folder / RUN_ID).read_bytes() == files.encoded(run_id)


def judge(
    pool: Pool, folder: Path, *, timed: bool = False, trusted: bool = True, run_id: str = ""
) -> Judged:
    found = Judged(pool, is_skipped=not (trusted or pool.is_hosted))
    if found.is_skipped:
        return found
    if run_id and not _is_of_run(folder, run_id):
        found.gaps.append(_SILENT)
        return found
    for suite in pool.suites:
        try:
            _judge_suite(found, suite, folder)
        except CommandError as error:
            found.gaps.append(f"{suite}: {error}")
    if timed and pool.timings != "none" and found.runs:
        try:
            _judge_timings(found, folder / "timings.json")
        except CommandError as error:
            found.gaps.append(f"timings: {error}")
    return found


def exit_code(fleet: Sequence[Judged]) -> Exit:
    if all(each.is_skipped for each in fleet):
        return Exit.INCOMPLETE
    codes = {each.code for each in fleet if each.pool.required}
    return Exit.NOT_CONFORMANT if Exit.NOT_CONFORMANT in codes else max(codes, default=Exit(0))


def points(fleet: Sequence[Judged], commit: str | None) -> list[Point]:
    """A pool with no result is dated as the others are, so that recording twice adds nothing."""
    date = max((run.date for each in fleet for run in each.runs), default=provenance.now())
    return [
        history.point(
            each.pool.name,
            each.runs,
            each.timings,
            outcome=each.outcome,
            reasons=each.reasons,
            commit=commit,
            date=date,
        )
        for each in fleet
        if not each.is_skipped
    ]
