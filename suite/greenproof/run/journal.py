"""Keeps each check as it finishes, so that a run can go on after a signal, a kill or a power cut.

Each attempt has a folder in OUT/unfinished, which it locks while it runs. That also holds its
reproducers and kept calls, until the run is stored.
"""

import json
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from greenproof.records import (
    attempts,
    conditions,
    manifest,
    run_folder,
    runs,
    supersession,
    waivers,
)
from greenproof.records.attempts import SCHEMA, START, Asked, Start, start_of
from greenproof.records.runs import STRAY_CRASH, Check, Run, SettledNeed
from greenproof.run.schedule import FinishedCheck
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note

_CHECKS = "checks.log"
_KILLED = "it was killed"
_LARGEST = 256 * 2**20


@dataclass
class _Entry:
    check: Check
    observed: dict[str, Any]
    seconds: float  # since the run's start, over all its sittings


def _entries(content: bytes) -> Iterator[_Entry]:
    """A line is a checksum and its JSON. One that a power cut has torn is run again."""
    for line in content.splitlines():
        checksum, _, text = line.partition(b" ")
        if checksum == b"%08x" % zlib.crc32(text):
            yield files.parse_record(_Entry, text, _CHECKS, SCHEMA)


@dataclass
class Journal:
    folder: Path
    options: Asked
    start: Start | None = None
    finished: dict[str, FinishedCheck] = field(default_factory=dict)  # in earlier sittings
    stray_crash: str | None = None
    _card: str | None = None  # of this sitting
    _began: float = field(default_factory=time.monotonic)
    _is_failing: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def load(self) -> None:
        """A soak's worse result replaces a check's first."""
        path = self.folder / _CHECKS
        entries = [*_entries(files.read_bytes(path, _LARGEST))] if path.exists() else []
        for entry in entries:
            first = self.finished.setdefault(entry.check.id, FinishedCheck(entry.check))
            first.check, first.observed = entry.check, first.observed | entry.observed
        self._began -= max((entry.seconds for entry in entries), default=0)

    def begin_sitting(self, now: Run) -> None:
        """Under the first one's conditions, though a requeued job may get another like card."""
        self._card = now.card
        if self.start and (changes := conditions.differences(self.start.run, now)):
            raise _refusal(self.folder, changes)

    def _append(self, result: FinishedCheck) -> None:
        check = replace(result.check, card=result.check.card or self._card)
        entry = _Entry(check, result.observed, round(self.seconds, 1))
        text = json.dumps(files.plain(entry)).encode()
        with (self.folder / _CHECKS).open("ab") as file:
            file.write(b"\n%08x %s\n" % (zlib.crc32(text), text))  # apart from a torn line
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A full disk must not end the run."""
        try:
            yield
        except (OSError, CommandError) as error:
            if not self._is_failing:
                note(f"Note: --resume would have to repeat the checks from here on ({error}).")
            self._is_failing = True

    def _begin(self, run: Run) -> None:
        start = Start(options=self.options, run=run, stray_crash=self.stray_crash)
        files.write_atomically(self.folder / START, files.to_json(start))
        self.start = start

    def add(self, result: FinishedCheck, start: Run | None = None) -> None:
        """`start` is needed with the first."""
        with self._writing():
            if start:
                self._begin(start)
            self._append(result)

    def adopt_probes(self, broken: list[SettledNeed]) -> None:
        """Where they are worse than its own."""
        assert self.start
        run = self.start.run
        worst = {need.name: need for need in run.capabilities}
        for need in broken:
            worst[need.name] = runs.worse_probe(worst.get(need.name, need), need)
        run.capabilities = [*worst.values()]
        with self._writing():
            self._begin(run)

    def add_stray_crash(self, how: str) -> None:
        self.stray_crash = how
        if self.start:
            with self._writing():
                self._begin(self.start.run)


def _refusal(folder: Path, changes: list[str]) -> CommandError:
    return CommandError(
        f"the run in {folder} cannot be resumed: {'; '.join(changes[:4])}. Restore that, or leave "
        "out --resume to start anew."
    )


def _attempts(out: Path) -> list[Path]:
    return sorted(each for each in attempts.found_in(out) if not each.is_symlink())


def _progress(folder: Path) -> int:
    return (folder / _CHECKS).stat().st_size if (folder / _CHECKS).exists() else 0


def _to_resume(out: Path, options: Asked, code: str | None) -> Journal | None:
    """The attempt that got furthest, of those with the fewest differences."""
    now, found = options | {"greenproof's code": code}, list[tuple[list[str], Path, Start]]()
    for folder in _attempts(out):
        if start := start_of(folder):
            before = start.options | {"greenproof's code": start.run.suite.code}
            found.append(([*conditions.between(before, now)], folder, start))
    if not found:
        return None
    changes, folder, start = min(found, key=lambda each: (len(each[0]), -_progress(each[1])))
    if changes:
        raise _refusal(folder, changes)
    return Journal(folder, options, start, stray_crash=start.stray_crash)


def _badness(check: Check) -> tuple[bool, bool, bool, float]:
    kind = check.status == "fail", bool(check.crashed), not check.waivable
    return *kind, check.times_limit


def _together(own: Check, other: Check) -> Check:
    """Of two failures. The worse names the other, lest a waiver or a baseline excuse both."""
    worse, lesser = sorted((own, other), key=_badness, reverse=True)
    if (worse.status, worse.cause) == (lesser.status, lesser.cause):
        return worse
    return replace(
        worse,
        further_failure=f"in another attempt: {lesser.detail or lesser.status}",
        further_error=worse.further_error or lesser.status == "error" or None,
        crashed=worse.crashed or lesser.crashed,
    )


def _adopt_failures(journal: Journal, out: Path, own: Start) -> None:
    """Of the other attempts at the same run, which would otherwise be retried away."""
    for folder in _attempts(out):
        start = start_of(folder)
        if not start or start.options != own.options or conditions.differences(own.run, start.run):
            continue
        if broken := [need for need in start.run.capabilities if need.is_broken]:
            journal.adopt_probes(broken)
        if start.stray_crash and not journal.stray_crash:
            journal.add_stray_crash(start.stray_crash)
        (other := Journal(folder, start.options)).load()
        for name, each in other.finished.items():
            known = journal.finished.get(name)
            failure = replace(each.check, reproducer=None, kept=None)  # which stay there
            if failure.failed and known and known.check.failed:
                failure = _together(known.check, failure)
            if failure.failed and not (known and known.check == failure):
                journal.finished[name] = adopted = replace(each, check=failure)
                journal.add(adopted)


def _as_far_as_it_got(folder: Path, start: Start) -> Run:
    """An attempt's record, without its reproducers and kept calls."""
    (log := Journal(folder, start.options)).load()
    checks = [replace(each.check, reproducer=None, kept=None) for each in log.finished.values()]
    is_faulty = start.stray_crash or any(need.is_broken for need in start.run.capabilities)
    stopped = f"{STRAY_CRASH}{start.stray_crash or 'a probe failed'}" if is_faulty else _KILLED
    last = max(each.stat().st_mtime for each in (folder / START, folder / _CHECKS) if each.exists())
    date, seconds = time.strftime(runs.DATE, time.gmtime(last)), round(log.seconds, 1)
    return replace(start.run, checks=checks, stopped=stopped, date=date, seconds=seconds)


def salvaged(out: Path) -> Run | None:
    """Of a whole suite's run that was killed before it could be stored."""
    for folder in _attempts(out):
        if start := start_of(folder):
            run = _as_far_as_it_got(folder, start)
            planned = manifest.load(run.specification, run.covers).of_profile(run.profile)
            finished = {check.id for check in run.checks}
            run.not_run = [each for each in planned if each not in finished]
            return runs.concluded(run)
    return None


def _holds_a_failure_left_out(folder: Path, start: Start, ended: Run) -> bool:
    attempt = waivers.apply([use.waiver for use in ended.waivers], _as_far_as_it_got(folder, start))
    has_its_probes = all(each in ended.capabilities for each in start.run.capabilities)
    is_recorded = ended.has_an_unexplained_fault or (has_its_probes and not start.stray_crash)
    if is_recorded and ended.card == attempt.card:
        attempt.stopped = None
    return supersession.leaves_out_a_failure(ended, attempt)


def _keep(folder: Path, reason: str) -> None:
    kept = folder.rename(folder.with_name(f"{folder.name}.~1~"))
    note(f"Note: {kept} is kept, as it holds {reason}.")


def _discard(
    folders: Iterable[Path], out: Path, options: Asked | None, ended: Run | None = None
) -> None:
    with suppress(OSError), files.locked(out):
        for folder in folders:
            with suppress(files.Busy, CommandError), files.locked(folder, wait=False):
                start = start_of(folder)  # a user's folder of such a name has none
                if start and start.options != options:
                    continue
                if start and ended and _holds_a_failure_left_out(folder, start, ended):
                    _keep(folder, "a failure that this run has not retried")
                elif run_folder.holds_only_attachments(folder, *[START, _CHECKS] * bool(start)):
                    shutil.rmtree(folder, ignore_errors=True)
                elif start:
                    _keep(folder, "a file that greenproof did not write")
        (out / attempts.FOLDER).rmdir()  # unless it holds another


def discard(out: Path, options: Asked, ended: Run | None = None) -> None:
    """The attempts that finished no check, and those with the options of a run that has ended."""
    if out.is_dir():
        _discard(_attempts(out), out, options, ended)


@contextmanager
def opened(out: Path, options: Asked, code: str | None, *, resume: bool) -> Iterator[Journal]:
    with run_folder.writable(out), ExitStack() as undo:
        with run_folder.writing_to(out), files.locked(out):
            journal = _to_resume(out, options, code) if resume else None
            if resume and not journal:
                note(f"Note: {out} holds no unfinished run, so this one starts at the beginning.")
            journal = journal or Journal(attempts.new(out), options)
            # If it finishes no check. Another such attempt marks a suite that was not reached.
            undo.callback(_discard, [journal.folder], out, None)
            try:
                undo.enter_context(files.locked(journal.folder, wait=False))
            except files.Busy:
                raise CommandError(
                    f"the run in {journal.folder} is still going. Wait for it, or end it."
                ) from None
        journal.load()
        if journal.start:
            _adopt_failures(journal, out, journal.start)
        yield journal
