"""The archive of tools/hardware.py: how each stage ended, and a submission for each run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from greenproof.records import runs
from greenproof.records.runs import Run
from greenproof.records.timings import Timings, parse_timings
from greenproof.submission import archive, contents, verification
from greenproof.support import files, kinds
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import aligned, as_lines, note

SCHEMA = 1
LARGEST = 15 * 10**6  # bytes
RUNS = ("core-quick", "ops", "models", "core-full")  # the stages that leave a submission
INDEX, SUMMARY, DOCTOR = kinds.HARDWARE_INDEX, "summary.txt", "doctor.json"
_LARGEST_SUBMISSION = 3 * 10**6  # four of them leave 3 MB for the timings and the logs
_ROOMS = 4 * 10**6, 2 * 10**6, 0  # for reproducers and kept calls, before they are compressed

StageOutcome = Literal["finished", "failed", "unfinished", "not run", "skipped"]
_ENDINGS = {
    Exit.CONFORMANT: "PASSED: every stage that was asked for finished, and none failed.",
    Exit.NOT_CONFORMANT: "FAILED: a stage found a fault.",
    Exit.USAGE: "NOT JUDGED: the command was refused.",
    Exit.UNAVAILABLE: "NOT JUDGED: the device is unavailable.",
    Exit.INCOMPLETE: "INCOMPLETE: no stage failed, and not every one finished.",
}


@dataclass
class Stage:
    name: str
    outcome: StageOutcome
    detail: str
    seconds: float = 0
    code: int | None = None  # with which its command exited

    @property
    def is_settled(self) -> bool:
        return self.outcome in ("finished", "skipped")


@dataclass(kw_only=True)
class Index(contents.Checksums):
    date: str
    device: str
    time_limit: float
    stages: list[Stage]

    @property
    def code(self) -> Exit:
        if any(stage.outcome == "failed" for stage in self.stages):
            return Exit.NOT_CONFORMANT
        if all(stage.is_settled for stage in self.stages):
            return Exit.CONFORMANT
        codes = {s.code for s in self.stages if s.name in RUNS and s.code is not None}
        refusals = (code for code in (Exit.USAGE, Exit.UNAVAILABLE) if codes == {code})
        return next(refusals, Exit.INCOMPLETE)

    def summary(self) -> str:
        rows = [[s.name, s.outcome, f"{s.seconds:.0f} s", s.detail] for s in self.stages]
        heading = f"{self.device}, at {self.date}, with a limit of {self.time_limit:g} s"
        return as_lines([heading, "", *aligned(rows, right=[2]), "", _ENDINGS[self.code]])


def submission_of(run: Run, folder: Path) -> bytes:
    """With the reproducers and kept calls that fit."""
    for room in _ROOMS:
        packed = archive.packed(contents.members_of(run, folder, room))
        if len(packed) <= _LARGEST_SUBMISSION:
            return packed
    raise CommandError("the run is too large for the archive.")


def write(path: Path, index: Index, members: Mapping[str, bytes]) -> None:
    members = {SUMMARY: files.encoded(f"{index.summary()}\n"), **members}
    index.sha256 = {name: contents.checksum(content) for name, content in members.items()}
    archive.write(path, {INDEX: files.encoded(files.to_json(index))} | members)


def _run(content: bytes, name: str) -> Run:
    """It may be partial, or admit that it departs from its manifest. Neither is then a pass."""
    found = verification.of_members(archive.unpacked(content, name), name)
    unadmitted = [each for each in found.objections if each not in (found.run.objections or ())]
    if unadmitted or found.run.verdict != runs.verdict(found.run):
        raise verification.refusal(name, found.objections)
    return found.run


def _results(members: dict[str, bytes], path: Path) -> Iterator[Run | Timings]:
    names = [name for stage in RUNS if (name := f"{stage}.zip") in members]
    found = [_run(members[name], f"{name} in {path}") for name in names]
    # A run without a check shows only that the device was tried, which needs saying once.
    yield from [run for run in found if run.checks] or found[:1]
    if content := members.get(contents.TIMINGS):
        yield parse_timings(content, f"{contents.TIMINGS} in {path}")


def _index(members: dict[str, bytes], path: Path) -> Index:
    return files.parse_record(Index, members[INDEX], f"{INDEX} in {path}", SCHEMA)


def is_unfinished(path: Path) -> bool:
    """False for an archive of another kind."""
    stages = _index(members, path).stages if INDEX in (members := archive.read(path)) else []
    return not all(stage.is_settled for stage in stages)


def results(path: Path) -> list[Run | Timings]:
    """All of them, verified, or a CommandError. Stages that left a gap are named."""
    if path.stat().st_size > LARGEST:
        raise CommandError(
            f"{path} is larger than {LARGEST // 10**6} MB, which no archive of tools/hardware.py "
            "is. Ask for the file as the tool wrote it."
        )
    members = archive.read(path)
    index = _index(members, path)
    if faults := list(verification.checksum_faults(index, members, INDEX)):
        raise verification.refusal(path, ["it is damaged, or was edited", *faults])
    found = list(_results(members, path))
    for stage in index.stages:
        if stage.outcome != "finished":
            note(f"Note: in {path}, {stage.name}: {stage.outcome}: {stage.detail}")
    if not found:
        raise CommandError(
            f"{path} is intact, and no stage left a result. Its logs may say why.", Exit.INCOMPLETE
        )
    return found
