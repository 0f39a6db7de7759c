"""Puts a run into its folder so that no failure, and no second run, damages what was there."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenproof.records import junit, runs
from greenproof.records.runs import Run
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note

LAST_WHOLE_RUN = "last-whole-run"
REPRODUCERS = "reproducers"
OUR_REPRODUCER = re.compile(r"\w{1,80}-[0-9a-f]{8}\.(py|npz)", re.ASCII)
_STAGING = ".staging-"


@contextmanager
def writable(out: Path) -> Iterator[None]:
    """Makes the folder, or refuses it. A new one is removed again if nothing was put into it."""
    is_new = False
    try:
        try:
            is_new = not out.exists()
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()
        except OSError as error:
            raise files.cannot_write(out, error) from None
        yield
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()


def require_writable(out: Path) -> None:
    """Called before the work starts, so that a bad folder is refused at once."""
    with writable(out):
        pass


def _reproducers(folder: Path) -> dict[str, Path]:
    found = (p for p in folder.glob(f"{REPRODUCERS}/*") if OUR_REPRODUCER.fullmatch(p.name))
    return {f"{REPRODUCERS}/{path.name}": path for path in found}


def _replace(folder: Path, contents: dict[str, bytes | Path], *, tidy: bool) -> None:
    """Writes every file first, and then only renames them, in the order given."""
    for stale in folder.glob(f"{_STAGING}*"):  # of a command that was killed while it held the lock
        shutil.rmtree(stale, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
        for name, content in contents.items():
            content = content.read_bytes() if isinstance(content, Path) else content
            files.write_durably(Path(staging, Path(name).name), content)
        for name in contents:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(staging, Path(name).name).replace(folder / name)
    for name, path in _reproducers(folder).items():
        if tidy and name not in contents:
            path.unlink()


def _keep_whole_run(out: Path) -> None:
    """A run that was narrowed or cut short must not cost the whole one before it."""
    try:
        if not runs.parse_run(out / "run.json").is_whole:
            return
    except CommandError:
        return
    records = {name: out / name for name in ("junit.xml", "run.json") if (out / name).is_file()}
    _replace(out / LAST_WHOLE_RUN, {**_reproducers(out), **records}, tidy=True)
    note(f"Note: the earlier, whole run is kept in {out / LAST_WHOLE_RUN}.")


def publish(run: Run, scratch: Path, out: Path) -> None:
    """`scratch` holds the run's reproducers. Only a whole run removes those of earlier ones."""
    records = {"junit.xml": junit.render(run), "run.json": files.encoded(files.to_json(run))}
    try:
        with files.locked(out):
            if not run.is_whole:
                _keep_whole_run(out)
            _replace(out, {**_reproducers(scratch), **records}, tidy=run.is_whole)
    except OSError as error:
        raise files.cannot_write(out, error) from None


def rescue(run: Run, scratch: Path) -> Path | None:
    """A temporary folder with a run that its own folder could not take, if there is room."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="greenproof-run-"))
        publish(run, scratch, folder)
    except (OSError, CommandError):
        return None
    return folder
