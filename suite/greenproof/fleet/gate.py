"""What each pool's results amount to. They are judged anew, and no job's exit code is trusted."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path

from greenproof.fleet.pools import Pool, job_folder
from greenproof.records import (
    audit,
    baseline,
    history,
    merging,
    provenance,
    receipt,
    runs,
    specification,
    view,
    waivers,
)
from greenproof.records.history import Point, PoolOutcome
from greenproof.records.run_folder import folder_of
from greenproof.records.runs import Device, Run, Shard
from greenproof.records.timings import Timings, read_timings
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import listed

# How far a result's date may be from the gate's clock. GitHub keeps a job queued for a day, and
# lets one be repeated under its run's id for 30 days.
_FRESH, _FRESH_BY_ID = timedelta(days=1), timedelta(days=31)
_SILENT = "no run was reported. The job's log says why, unless no runner took it."
_EARLIER = "the job left only an earlier job's result. Its log says why."
_SKIPPED = "a fork's pull request gets no self-hosted runner"


@dataclass
class Judged:
    pool: Pool
    run_id: str = ""
    shards: Sequence[Shard | None] = (None,)  # a job answers only for its own
    runs: list[Run] = field(default_factory=list)
    timings: Timings | None = None
    failures: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why nothing can be said of some part
    is_skipped: bool = False

    @property
    def outcome(self) -> PoolOutcome:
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


def _require_new(folder: Path, result: Path, if_absent: str) -> None:
    if not result.is_file():
        raise CommandError(if_absent)
    if receipt.read(folder).is_earlier(result):
        raise CommandError(_EARLIER)


def _require_run(pool: Pool, suite: str, run: Run) -> None:
    _require_device(pool, run.device)
    if run.specification != specification.VERSION:
        raise CommandError(f"the result is of the superseded specification {run.specification}.")
    asked = suite, pool.profile, runs.REFERENCE_SUBJECT, None
    if (run.covers, run.profile, run.subject, run.selection) != asked:
        raise CommandError(f"the result is not a whole run of the {pool.profile} profile.")
    ran = [run.settings.device.lower(), *run.imports]
    wanted = [(pool.device or pool.target).lower(), *pool.imports]
    if ran != wanted:
        raise CommandError(
            f"the result is of --device {' --import '.join(ran)}, and the pool is of --device "
            f"{' --import '.join(wanted)}. Is it another pool's?"
        )


def _judge_date(found: Judged, part: str, date: str) -> None:
    """A result with this CI run's id is this job's, so its failures count whatever its date."""
    try:
        distance = abs(datetime.strptime(date, runs.DATE) - history.now())
    except ValueError:
        raise CommandError(f"{date!r:.40} is not the date of a result.") from None
    if distance > (_FRESH_BY_ID if found.run_id else _FRESH):
        reason = f"the result is dated {date[:10]}, and is not fresh. Check the runner's clock, or "
        if not found.run_id:
            raise CommandError(reason + "give --run-id to a CI run that takes more than a day.")
        found.gaps.append(f"{part}: {reason}give each CI run a --run-id of its own.")


def _under_own_waivers(pool: Pool, run: Run) -> Run:
    """As of today. The job may have had other waivers, or another date."""
    own = waivers.for_suite(waivers.read(Path(pool.waivers)), run.covers) if pool.waivers else ()
    again = waivers.apply(own, run, history.now().date())
    return again if run.objections else replace(again, verdict=runs.verdict(again))


def _no_longer_waived(reported: Run, run: Run) -> list[str]:
    waived = {check.id for check in reported.checks if check.status == "waived"}
    return [check.id for check in run.checks if check.failed and check.id in waived]


def _reported(found: Judged, suite: str, folder: Path, shard: Shard | None) -> Run:
    _require_job(found, folder := job_folder(folder, shard))
    _require_new(folder, path := folder_of(folder, suite) / "run.json", _SILENT)
    run = audit.read_run(path)
    _require_run(found.pool, suite, run)
    if run.shard != shard:
        raise CommandError(f"the result is of shard {run.shard or '1/1'}, not {shard or '1/1'}.")
    _judge_date(found, suite, run.date)
    return run


def _merged(found: Judged, suite: str, folder: Path) -> Run:
    """A shard that cannot be used is missing, and must not hide the others' failures."""
    shards: dict[str, Run] = {}
    for shard in found.shards:
        try:
            shards[f"shard {shard}"] = _reported(found, suite, folder, shard)
        except CommandError as error:
            found.gaps.append(f"{suite}, shard {shard}: {error}")
    if not shards:
        raise CommandError("no shard gave a result.")
    try:
        return merging.merged(shards)
    except CommandError as error:
        found.gaps.append(f"{suite}: {error}")
        name = max(shards, key=lambda name: sum(check.failed for check in shards[name].checks))
        return merging.merged({name: shards[name]})


def _has_done_its_part(run: runs.Run) -> bool:
    """Of one shard, which may have had no work."""
    falls_short = run.stopped or run.objections or runs.unmet(run) or run.is_all_unsupported
    return bool(run.shard) and not falls_short


def _judge_suite(found: Judged, suite: str, folder: Path) -> None:
    pool, (first, *others) = found.pool, found.shards
    reported = _merged(found, suite, folder) if others else _reported(found, suite, folder, first)
    found.runs.append(run := _under_own_waivers(pool, reported))
    code, reason = runs.EXIT_CODES[run.verdict], run.verdict.replace("-", " ")
    if pool.baseline:
        known = folder_of(Path(pool.baseline), suite)
        for shard in None, *found.shards:
            baseline.require_apart(known, folder_of(job_folder(folder, shard), suite))
        gate = baseline.Gate(baseline.read(known), run)
        code, reason = gate.code, f"against its baseline, {gate.outcome}"
        if not (code or run.is_whole):
            code, reason = Exit.INCOMPLETE, "some checks did not run, here or in its baseline"
    elif failing := view.of(run).failing:
        reason = listed(reason, failing)
    if code and (lost := _no_longer_waived(reported, run)):
        reason += listed("; waived by the job, and not by the pool's waivers today", lost)
    if code == Exit.INCOMPLETE and _has_done_its_part(reported):
        return
    if code:
        (found.failures if code == Exit.NOT_CONFORMANT else found.gaps).append(f"{suite}: {reason}")


def _judge_timings(found: Judged, path: Path) -> None:
    _require_new(path.parent, path, "none were reported.")
    timings = read_timings(path)
    _require_device(found.pool, timings.device)
    _judge_date(found, "timings", timings.date)
    found.timings = timings
    against = Path(found.pool.baseline) if found.pool.baseline else None
    if bad := baseline.new_faults(timings, against):
        found.failures.append(listed("timings: wrong or failed", bad))
    if not any(case.seconds for case in timings.cases):
        raise CommandError("nothing was timed.")
    if timings.partial:
        raise CommandError("an interruption or an error cut them short.")


def _is_damaged(timings: Path) -> bool:
    try:
        read_timings(timings)
    except CommandError:
        return timings.exists()
    return False


def _was_to_time(found: Judged, folder: Path) -> bool:
    with suppress(CommandError):  # it is another job's
        _require_job(found, folder)
        return bool(receipt.read(folder).is_timed)
    return False


def _require_job(found: Judged, folder: Path) -> None:
    job = receipt.read(folder)
    if job.pool not in (None, found.pool.name):
        raise CommandError(f"the folder holds the results of the pool {job.pool}.")
    if found.run_id and job.run_id != found.run_id:
        raise CommandError(_SILENT)


def judge(
    pool: Pool,
    folder: Path,
    *,
    timed: bool = False,
    trusted: bool = True,
    run_id: str = "",
    shards: Sequence[Shard | None] = (),
) -> Judged:
    found = Judged(pool, run_id, shards or pool.parts, is_skipped=not (trusted or pool.is_hosted))
    if found.is_skipped:
        return found
    try:
        if pool.shards == 1:
            _require_job(found, folder)
    except CommandError as error:
        found.gaps.append(str(error))
        return found
    for suite in pool.suites:
        try:
            _judge_suite(found, suite, folder)
        except CommandError as error:
            found.gaps.append(f"{suite}: {error}")
    if found.runs and pool.parts[0] in found.shards:
        path = job_folder(folder, pool.parts[0]) / "timings.json"
        try:  # a wrong answer counts even if no timings were asked for, and so does damage
            _require_job(found, path.parent)
            _judge_timings(found, path)
        except CommandError as error:
            is_asked = (timed and pool.timings != "none") or _was_to_time(found, path.parent)
            found.gaps += [f"timings: {error}"] if is_asked or _is_damaged(path) else []
    return found


def exit_code(fleet: Sequence[Judged]) -> Exit:
    codes = {each.code for each in fleet if each.pool.required}
    if Exit.NOT_CONFORMANT in codes:
        return Exit.NOT_CONFORMANT
    has_a_pass = any(each.outcome == "passed" for each in fleet)
    return Exit.CONFORMANT if has_a_pass and not any(codes) else Exit.INCOMPLETE


def points(fleet: Sequence[Judged], commit: str | None) -> list[Point]:
    """A pool with no result is dated as the others are, so that recording twice adds nothing."""
    today = provenance.now()
    date = min(max((run.date for each in fleet for run in each.runs), default=today), today)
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
