"""How the processes of a shadowed program find the shadow, and how their results are gathered.

Each followed process has a folder in the command's scratch folder, named after its id. It also
keeps a running record in OUT/process-ID, which outlasts a kill of them all.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from greenproof.records import jobs, run_folder, shadows
from greenproof.records.shadows import Shadowed
from greenproof.support import processes

_STARTUP = Path(__file__).with_name("startup")
_FOLDERS = "processes"
STARTED = "started"  # the shadow.json in --out is this process's, and not an earlier one's
_AWAITED = "awaited"  # by its parent, so that it counts even if it has stored nothing
_FAILED = "failed"  # by its exit code, which only its parent learns


def scratch_of(scratch: Path, process: int) -> Path:
    return scratch / _FOLDERS / str(process)


def running_record(out: Path, process: int | str) -> Path:
    return out / f"process-id-{process}"


@dataclass
class Following:
    request: dict[str, object]
    scratch: Path

    def variables(self, python_path: str | None) -> dict[str, str]:
        """For a child that would get this PYTHONPATH. startup/sitecustomize.py reads them."""
        order = {
            "request": self.request,
            "scratch": str(self.scratch),
            "packages": processes.packages(),
            "prefix": sys.prefix,
            "had_python_path": bool(python_path),
        }
        paths = os.pathsep.join(filter(None, [str(_STARTUP), python_path]))
        return {"GREENPROOF_FOLLOW": json.dumps(order, default=str), "PYTHONPATH": paths}

    def is_followed(self, process: int) -> bool:
        if found := (scratch_of(self.scratch, process) / STARTED).exists():
            (scratch_of(self.scratch, process) / _AWAITED).touch()
        return found

    def note_failure(self, process: int) -> None:
        with suppress(OSError):  # it was not followed
            (scratch_of(self.scratch, process) / _FAILED).touch()


def _is_alive(process: int) -> bool:
    with suppress(OSError):
        if os.name == "posix":  # elsewhere, this call would end it
            os.kill(process, 0)
            return True
    return False


def gathered(scratch: Path, out: Path) -> Iterator[tuple[Shadowed, Path]]:
    """In the order of their start, each with the folder of its drafts."""
    marks = sorted(scratch.glob(f"{_FOLDERS}/*/{STARTED}"), key=lambda path: path.stat().st_mtime)
    for own in (mark.parent for mark in marks):
        if (own / shadows.FILE).exists():
            record = shadows.read(own / shadows.FILE)
        else:
            record = shadows.read(running_record(out, own.name) / shadows.FILE)
            record.ending = "running" if _is_alive(int(own.name)) else "crashed"
        if record.ending == "finished" and (own / _FAILED).exists():
            record.ending = "failed"
        is_unaccounted = record.ending != "finished" and (own / _AWAITED).exists()
        if jobs.has_worked(record) or is_unaccounted:
            yield record, own


def remove_running_records(scratch: Path, out: Path) -> None:
    for own in scratch.glob(f"{_FOLDERS}/*"):
        run_folder.withdraw(running_record(out, own.name), shadows.FILE)
