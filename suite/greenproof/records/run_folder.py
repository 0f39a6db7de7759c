"""Puts results into their folder so that no failure, and no later command, costs what was there.

The files at the top of the folder are always the latest. An earlier result that the latest does
not supersede moves to a subfolder, which no command reads unless it is named.
"""

import hashlib
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from greenproof.records import junit, runs
from greenproof.records.runs import Run
from greenproof.records.selftests import Selftest, read_selftest
from greenproof.records.timings import Timings, read_timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note, slug

Result = Run | Timings | Selftest

RUN, JUNIT = "run.json", "junit.xml"
LAST_WHOLE_RUN = "last-whole-run"
PARTIAL_RUNS = "partial-runs"
REPRODUCERS = "reproducers"
OUR_REPRODUCER = re.compile(r"\w{1,80}-[0-9a-f]{8}\.(py|npz)", re.ASCII)
_STAGING = ".greenproof-staging-"
_READERS: dict[str, Callable[[Path], Result]] = {
    RUN: runs.parse_run,
    "timings.json": read_timings,
    "peer.json": read_timings,
    "selftest.json": read_selftest,
}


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


def _read(path: Path) -> Result | None:
    try:
        return _READERS[path.name](path)
    except CommandError:
        return None


def _is_ours(path: Path) -> bool:
    """Whether greenproof wrote it, as it stands. A script's name has a digest of its text."""
    if path.name in _READERS:
        return _read(path) is not None
    try:
        if path.name == JUNIT:
            return junit.is_ours(files.read_bytes(path))
        script = files.read_bytes(path.with_suffix(".py"))
    except CommandError:
        return False
    return path.stem.endswith(hashlib.sha256(script).hexdigest()[:8])


def _reproducers(folder: Path) -> dict[str, Path]:
    found = (p for p in folder.glob(f"{REPRODUCERS}/*") if OUR_REPRODUCER.fullmatch(p.name))
    return {f"{REPRODUCERS}/{path.name}": path for path in found}


def _remove_ours(*paths: Path) -> None:
    for path in [path for path in paths if _is_ours(path)]:  # a script vouches for its data
        path.unlink()


def _back_up(path: Path) -> None:
    names = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
    backup = path.rename(next(name for name in names if not name.exists()))
    note(f"Note: {path} was not as greenproof writes it, so it is kept as {backup.name}.")


def _replace(folder: Path, contents: dict[str, bytes | Path], *, tidy: bool = False) -> None:
    """Writes every file first, and then only renames them, in the order given."""
    for stale in folder.glob(f"{_STAGING}*"):  # of a command that was killed while it held the lock
        shutil.rmtree(stale, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
        for name, content in contents.items():
            content = content.read_bytes() if isinstance(content, Path) else content
            files.write_durably(Path(staging, Path(name).name), content)
        for path in [p for name in contents if (p := folder / name).is_file() and not _is_ours(p)]:
            _back_up(path)
        for name in contents:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(staging, Path(name).name).replace(folder / name)
    if tidy:
        _remove_ours(*(path for name, path in _reproducers(folder).items() if name not in contents))


def _work(result: Result) -> set[tuple[object, ...]]:
    if isinstance(result, Selftest):
        return {(trial.name,) for trial in result.trials}
    device = result.device.target, result.device.name
    if isinstance(result, Timings):
        return {(*device, case.benchmark, case.size) for case in result.cases}
    return {(*device, result.subject, result.seed, check.id) for check in result.checks}


def supersedes(new: Result, earlier: Result) -> bool:
    """A whole result yields to a whole one, and a partial one to any that repeats all its work."""
    return _work(earlier) <= _work(new) if earlier.partial else not new.partial


def _keep_earlier(out: Path, name: str, new: Result | None) -> None:
    """Without its junit.xml, which a search for such files would take for the latest."""
    earlier = _read(out / name)
    if not earlier or not _work(earlier) or (new and supersedes(new, earlier)):
        return
    content, place = (out / name).read_bytes(), out / LAST_WHOLE_RUN
    if earlier.partial:
        place = out / PARTIAL_RUNS / f"{slug(earlier.date)}-{zlib.crc32(content):08x}"
    checks = earlier.checks if isinstance(earlier, Run) else []
    cited = {Path(check.reproducer).stem for check in checks if check.reproducer}
    reproducers = {key: path for key, path in _reproducers(out).items() if path.stem in cited}
    _replace(place, {**reproducers, name: content}, tidy=name == RUN)
    note(f"Note: the earlier {name} is kept in {place}.")


def _drop_superseded(out: Path, name: str, new: Result) -> None:
    for path in list(out.glob(f"{PARTIAL_RUNS}/*/{name}")):
        if (earlier := _read(path)) and supersedes(new, earlier):
            _remove_ours(*_reproducers(path.parent).values(), path)
            for folder in path.parent / REPRODUCERS, path.parent, out / PARTIAL_RUNS:
                with suppress(OSError):  # it holds something else
                    folder.rmdir()


@contextmanager
def _changing(out: Path) -> Iterator[None]:
    try:
        with files.locked(out):
            yield
            _remove_ours(out / LAST_WHOLE_RUN / JUNIT)  # which greenproof 0.3 left there
    except OSError as error:
        raise files.cannot_write(out, error) from None


def store(
    result: Result, out: Path, name: str, beside: dict[str, bytes | Path] | None = None
) -> None:
    """Only a whole run removes the reproducers of earlier ones."""
    contents = {**(beside or {}), name: files.encoded(files.to_json(result))}
    with _changing(out):
        _keep_earlier(out, name, result)
        _replace(out, contents, tidy=name == RUN and not result.partial)
        _drop_superseded(out, name, result)


def publish(run: Run, scratch: Path, out: Path) -> None:
    """`scratch` holds the run's reproducers."""
    store(run, out, RUN, {**_reproducers(scratch), JUNIT: junit.render(run)})


def set_aside(out: Path, *names: str) -> None:
    """Moves earlier results to their subfolders, so that none stands in for one that never came."""
    for name in (name for name in names if (out / name).is_file()):
        with _changing(out):
            _keep_earlier(out, name, None)
            _remove_ours(*([out / JUNIT] if name == RUN else []), out / name)


def rescue(run: Run, scratch: Path) -> Path | None:
    """A temporary folder with a run that its own folder could not take, if there is room."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="greenproof-run-"))
        publish(run, scratch, folder)
    except (OSError, CommandError):
        return None
    return folder
