"""What a job notes in its folder as it starts, so that the gate can tell which results are its."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from greenproof.records.run_folder import folder_of
from greenproof.records.supersession import Result, has_failed
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES

FILE = "job.json"
_ID_ALONE = "run-id.txt"  # all that a folder of release 0.3.0 has


@dataclass(kw_only=True)
class Receipt:
    schema: Literal[1] = 1
    pool: str | None = None
    run_id: str = ""
    target: str | None = None
    suites: list[str] | None = None  # that it is to run
    is_timed: bool | None = None  # it is to leave timings too
    started: str | None = None  # by the clock that dates its results
    # Digests of the results that the job found. They stay until it has new ones, and do not count.
    earlier: list[str] = field(default_factory=list)

    def is_earlier(self, result: Path) -> bool:
        """It lay in the job's folder, or in one that the job's was copied over."""
        if not result.is_file():
            return False
        was_there = bool(self.earlier) and _digest(result) in self.earlier
        return was_there or (self.started is not None and _has_ended_before(result, self.started))


def _has_ended_before(result: Path, date: str) -> bool:
    """False for a damaged one, whose reader says what is wrong with it."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(files.read_bytes(result))
        return bool((record.get("merged_until") or record["date"]) < date)
    return False


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_ours(folder: Path) -> bool:
    found, keys = read(folder), json.loads(files.read_bytes(folder / FILE))
    return found.pool is not None and keys.keys() <= vars(found).keys()


def write(
    folder: Path,
    pool: str,
    run_id: str,
    target: str | None = None,
    suites: Sequence[str] = (),
    *,
    is_timed: bool = False,
    started: str | None = None,
) -> None:
    if (folder / FILE).exists() and not _is_ours(folder):
        raise CommandError(f"{folder / FILE} is not greenproof's. Move it, or change --out.")
    results = folder / "timings.json", *(folder_of(folder, suite) / "run.json" for suite in SUITES)
    earlier = [_digest(path) for path in results if path.is_file()]
    made = Receipt(pool=pool, run_id=run_id, target=target, started=started, earlier=earlier)
    made.suites, made.is_timed = [*suites] or None, is_timed or None
    files.write_atomically(folder / FILE, files.to_json(made))


def top_of(folder: Path, within: Path | None = None) -> Path:
    """The --out folder of the command that left results here. A pool may have a suite's name."""
    is_laid_out = folder.name in SUITES and folder_of(folder.parent, folder.name) == folder
    is_a_suites = is_laid_out and folder != within and not (folder / FILE).exists()
    return folder.parent if is_a_suites else folder


def is_stale(result: Path) -> bool:
    """Whether a job found this file in its folder, or in a suite's, and has left no new one."""
    folders = {result.absolute().parent, result.resolve().parent}
    return any(read(each).is_earlier(result) for each in {*folders, *map(top_of, folders)})


def counts(path: Path, result: Result) -> bool:
    """Of the result in this file. A stale one earns no pass, but its failures stand."""
    return has_failed(result) or not is_stale(path)


def read(folder: Path) -> Receipt:
    """It is blank for a folder that `greenproof run` filled, with no job."""
    if (folder / FILE).is_file():
        return files.read_record(Receipt, folder / FILE, 1)
    if (folder / _ID_ALONE).is_file():
        return Receipt(run_id=files.read_bytes(folder / _ID_ALONE).decode(errors="replace"))
    return Receipt()
