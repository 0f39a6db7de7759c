"""Puts a run into its folder so that no failure, and no second run, damages what was there."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenproof import files, junit
from greenproof.errors import CommandError
from greenproof.results import Run, read_run
from greenproof.text import printable, say

LAST_WHOLE_RUN = "last-whole-run"
REPRODUCERS = "reproducers"
OUR_REPRODUCER = re.compile(r"\w{1,80}-[0-9a-f]{8}\.(py|npz)", re.ASCII)


@contextmanager
def staging_area(out: Path) -> Iterator[Path]:
    """Made before the work starts, so that an unwritable folder is refused at once."""
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=out))
    except OSError as error:
        raise files.cannot_write(out, error) from None
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                out.rmdir()  # only if the run left nothing


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    try:
        import fcntl
    except ImportError:  # Windows: each file is still replaced whole
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _keep_whole_run(out: Path) -> None:
    """A check that is repeated with -k must not cost the run that it came from."""
    try:
        if read_run(out / "run.json").selection:
            return
    except CommandError:
        return
    kept = out / LAST_WHOLE_RUN
    for path in (*out.glob(f"{REPRODUCERS}/*"), out / "junit.xml", out / "run.json"):
        if path.is_file():
            files.write_atomically(kept / path.relative_to(out), path.read_bytes())
    say(printable(f"Note: the earlier, whole run is kept in {kept}."), sys.stderr)


def publish(run: Run, staging: Path, out: Path) -> None:
    """Write everything first, then only rename; `run.json` goes last."""
    files.write_atomically(staging / "junit.xml", junit.render(run))
    files.write_atomically(staging / "run.json", files.to_json(run))
    fresh = {path.name for path in staging.glob(f"{REPRODUCERS}/*")}
    try:
        with _one_at_a_time(out):
            if run.selection:
                _keep_whole_run(out)
            if fresh:
                (out / REPRODUCERS).mkdir(exist_ok=True)
            for name in (*(f"{REPRODUCERS}/{each}" for each in fresh), "junit.xml", "run.json"):
                (staging / name).replace(out / name)
            for path in out.glob(f"{REPRODUCERS}/*"):
                if path.name not in fresh and OUR_REPRODUCER.fullmatch(path.name):
                    path.unlink()
    except OSError as error:
        raise files.cannot_write(out, error) from None
