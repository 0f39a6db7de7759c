"""The folders of runs that have not ended, and what each notes as it starts."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from greenproof.records.run_folder import RUN
from greenproof.records.runs import Run
from greenproof.support import files
from greenproof.support.errors import CommandError

SCHEMA = 1
FOLDER, _PREFIX, START = "unfinished", "attempt-", "start.json"

Asked = dict[str, str]  # the options, as they are typed


@dataclass(kw_only=True)
class Start:
    schema: Literal[1] = 1
    options: Asked
    run: Run  # with no checks
    stray_crash: str | None = None  # of a worker that ran no check


def found_in(out: Path) -> list[Path]:
    return [path for path in out.glob(f"{FOLDER}/{_PREFIX}{'?' * 8}") if path.is_dir()]


def new(out: Path) -> Path:
    (out / FOLDER).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=out / FOLDER)).absolute()
    folder.chmod(out.stat().st_mode)  # a container's user may not be the next
    return folder


def start_of(attempt: Path) -> Start | None:
    """None if it has finished no check."""
    path = attempt / START
    return files.read_record(Start, path, SCHEMA) if path.exists() else None


def any_is_later(out: Path, run: Run) -> bool:
    """Than the run that is stored there. A copy of the folder has lost the files' own times."""
    for attempt in found_in(out):
        if attempt.stat().st_mtime > (out / RUN).stat().st_mtime:
            return True
        with suppress(CommandError):  # it is damaged
            if (start := start_of(attempt)) and start.run.date > run.end:
                return True
    return False
