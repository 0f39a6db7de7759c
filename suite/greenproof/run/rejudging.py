"""Judges a result's kept calls again, with no device, and compares them with what it states."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from greenproof.records import kept_calls, provenance
from greenproof.records.kept_calls import KeptCall
from greenproof.records.runs import Run
from greenproof.records.shadows import Shadowed
from greenproof.support import files
from greenproof.support.channel import Worker, WorkerDied
from greenproof.support.errors import CommandError
from greenproof.support.statuses import SEVERITY, CallStatus, PolicyName
from greenproof.support.text import counted, listed

Read = Callable[[str], bytes | None]  # a file's content, by its path in the result's folder

_SECONDS = 300  # for one call
_MOST_CRASHES = 3


@dataclass
class Answer:
    status: CallStatus
    share: float
    detail: str
    has_a_stable_share: bool = False


class Judge(ExitStack):
    """Starts its process when it is first needed."""

    _worker: Worker | None = None
    _crashes = 0

    def __call__(
        self, path: Path, policy: PolicyName = "default", sample: int | None = None, seed: int = 0
    ) -> Answer:
        if not (find_spec("torch") and find_spec("numpy")):
            return Answer("unjudged", 0, "torch or NumPy is not installed")
        if self._crashes >= _MOST_CRASHES:
            return Answer("unjudged", 0, "earlier recordings kept ending the judge's process")
        if not self._worker:
            self._worker = Worker("greenproof.run.rejudge_worker", dict(os.environ))
            self.callback(self._worker.end)
        self._worker.send(path=str(path), policy=policy, sample=sample, seed=seed)
        try:
            message = self._worker.receive(_SECONDS)
        except WorkerDied as death:
            self._worker.end()
            self._worker, self._crashes = None, self._crashes + 1
            return Answer("unjudged", 0, str(death))
        if message.pop("event") == "refused":
            raise CommandError(message["message"])
        answer: Answer = files.convert(Answer, message)
        return answer


@dataclass(frozen=True)
class _Claim:
    name: str
    call: KeptCall | None
    share: float | None  # that the result states for the whole check or op


def _claims(result: Run | Shadowed) -> list[_Claim]:
    """One for each check that has a number or a call, or for each op that was judged."""
    if isinstance(result, Run):
        checks = (c for c in result.checks if c.kept or c.measured is not None)
        return [_Claim(check.id, check.kept, check.share) for check in checks]
    return [_Claim(op.name, op.kept, op.worst.share) for op in result.ops if op.worst]


@dataclass
class Rejudged:
    noun: str
    total: int
    judged: int = 0
    confirmed: int = 0  # of those: the call is the one that gave the stated number
    objections: list[str] = field(default_factory=list)
    moved: list[str] = field(
        default_factory=list
    )  # by another revision's limits, to no worse status
    gaps: dict[str, str] = field(default_factory=dict)  # with the reason
    findings: dict[str, tuple[KeptCall, Answer]] = field(default_factory=dict)

    @property
    def was_asked(self) -> bool:
        return bool(self.judged or self.gaps or self.objections)

    def summary(self) -> str:
        if not self.was_asked:
            return "none was judged again, so every number is taken on trust"
        share = f"{100 * self.judged // max(self.total, 1)}%"
        return (
            f"judged again for {self.judged:,} of {counted(self.total, self.noun)} ({share}); "
            f"{self.confirmed:,} of them gave the very number that is stated"
        )

    def flags(self) -> Iterator[str]:
        for reason in dict.fromkeys(self.gaps.values()):
            names = [name for name, why in self.gaps.items() if why == reason]
            yield listed(f"CALLS NOT JUDGED: {counted(len(names), 'call')}, as {reason}", names)
        if self.moved:
            yield listed("OTHER LIMITS: this revision measures these calls otherwise", self.moved)

    def add(self, claim: _Claim, call: KeptCall, answer: Answer, *, is_same_code: bool) -> None:
        if answer.status == "unjudged":
            self.gaps[claim.name] = answer.detail[:200]
            return
        self.judged += 1
        has_moved = answer.has_a_stable_share and not kept_calls.agree(answer.share, call.share)
        if answer.status != "right":
            self.findings[claim.name] = call, answer
        if answer.status == call.status and not has_moved:
            self.confirmed += claim.share is not None and kept_calls.agree(claim.share, call.share)
        elif is_same_code or SEVERITY.index(answer.status) > SEVERITY.index(call.status):
            self.objections.append(
                f"{claim.name} is stated as {call.status} at {call.share:.3g} of its limit, and "
                f"its recording is {answer.status} at {answer.share:.3g}"
            )
        else:
            self.moved.append(claim.name)


def rejudge(result: Run | Shadowed, read: Read) -> Rejudged:
    """If a recording is not the one that was kept, none is opened."""
    claims = _claims(result)
    found = Rejudged("measured check" if isinstance(result, Run) else "judged op", len(claims))
    present: list[tuple[_Claim, KeptCall, Path]] = []
    with tempfile.TemporaryDirectory(prefix="greenproof-") as scratch, Judge() as judge:
        for claim, call in ((claim, claim.call) for claim in claims if claim.call):
            if (content := read(call.path)) is None:
                found.gaps[claim.name] = "the recording is absent"
            elif kept_calls.is_intact(call.file, content):
                Path(scratch, call.file).write_bytes(content)
                present.append((claim, call, Path(scratch, call.file)))
            else:
                found.objections.append(f"{call.path} was altered, or is damaged")
        is_same_code = result.suite.code == provenance.code_digest()
        for claim, call, path in [] if found.objections else present:
            try:
                answer = judge(path, call.policy, call.sample, call.seed)
            except CommandError as error:
                found.objections.append(str(error).replace(str(path), call.path))
                break
            found.add(claim, call, answer, is_same_code=is_same_code)
    return found


def in_folder(folder: Path) -> Read:
    def read(name: str) -> bytes | None:
        path = folder / name
        return files.read_bytes(path, kept_calls.LARGEST) if path.is_file() else None

    return read
