"""Puts results into their folder so that no failure, and no later command, costs what was there.

The files at the top of the folder are always the latest. An earlier result that the latest does
not supersede moves to a subfolder, which no command reads unless it is named.
"""

import hashlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from greenproof.records import junit, kept_calls, runs, selftests, shadows
from greenproof.records.runs import Run
from greenproof.records.selftests import read_selftest
from greenproof.records.shadows import Shadowed
from greenproof.records.supersession import Result, is_empty, is_partial, supersedes
from greenproof.records.timings import read_timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import note, slug

RUN, JUNIT = "run.json", "junit.xml"
LAST_WHOLE_RUN = "last-whole-run"
EARLIER_RUNS = "earlier-runs"
EARLIER = LAST_WHOLE_RUN, EARLIER_RUNS
REPRODUCERS = "reproducers"
OUR_REPRODUCER = re.compile(r"\w{1,80}-[0-9a-f]{8}\.(py|npz)", re.ASCII)
SHADOWS_PREFIX = "shadow-"  # of its reproducers, so that a run does not take them for its own
_PREFIXES = {RUN: "", shadows.FILE: SHADOWS_PREFIX}
_DATA_CHECKSUM = re.compile(rb"CRC-32 ([0-9a-f]{8})")  # as a reproducer states it
_STAGING = ".greenproof-staging-"
READERS: dict[str, Callable[[Path], Result]] = {
    RUN: runs.parse_run,
    shadows.FILE: shadows.read,
    "timings.json": read_timings,
    "peer.json": read_timings,
    selftests.FILE: read_selftest,
}


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Turns an OSError into a refusal that names the folder."""
    try:
        yield
    except OSError as error:
        raise files.cannot_write(out, error) from None


@contextmanager
def writable(out: Path) -> Iterator[None]:
    """Makes the folder, or refuses it. A new one is removed again if nothing was put into it."""
    is_new = False
    try:
        with writing_to(out):
            is_new = not out.exists()
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()
        yield
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()


def require_writable(out: Path) -> None:
    """Called before the work starts, so that a bad folder is refused at once."""
    with writable(out):
        pass


def folder_of(folder: Path, suite: str) -> Path:
    """As `run --suite all` lays out its results."""
    return folder if suite == "core" else folder / suite


def further_suites(folder: Path) -> dict[str, Path]:
    """The folders of the runs that lie beside the core's."""
    found = {suite: folder_of(folder, suite) for suite in SUITES if suite != "core"}
    return {suite: each for suite, each in found.items() if (each / RUN).is_file()}


def _read(path: Path) -> Result | None:
    try:
        return READERS[path.name](path)
    except CommandError:
        return None


def _is_ours(path: Path) -> bool:
    """Whether greenproof wrote it, as it stands. A script's name has a digest of its text."""
    if path.is_symlink():
        return False
    if path.name in READERS:
        return _read(path) is not None
    try:
        if path.name == JUNIT:
            return junit.is_ours(files.read_bytes(path))
        if kept_calls.NAME.fullmatch(path.name):
            return kept_calls.is_intact(path.name, files.read_bytes(path, kept_calls.LARGEST))
        script = files.read_bytes(path.with_suffix(".py"))
        stated = path.suffix == ".npz" and _DATA_CHECKSUM.search(script)
        if stated and int(stated[1], 16) != zlib.crc32(path.read_bytes()):
            return False
    except (CommandError, OSError):
        return False
    return path.stem.endswith(hashlib.sha256(script).hexdigest()[:8])


def _attachments(folder: Path, name: str) -> dict[str, Path]:
    """The reproducers and kept calls of the kind of result that is stored under `name`."""
    if name not in _PREFIXES:
        return {}
    return {
        f"{kind}/{path.name}": path
        for kind, pattern in ((REPRODUCERS, OUR_REPRODUCER), (kept_calls.FOLDER, kept_calls.NAME))
        for path in folder.glob(f"{kind}/*")
        if path.name.startswith(SHADOWS_PREFIX) == (name == shadows.FILE)
        and pattern.fullmatch(path.name.removeprefix(_PREFIXES[name]))
    }


def holds_only_attachments(folder: Path, *beside: str) -> bool:
    """As greenproof wrote them, and these files."""
    found = {path for path in folder.rglob("*") if not path.is_dir()}
    found -= {folder / name for name in beside}
    return found <= {*_attachments(folder, RUN).values()} and all(map(_is_ours, found))


def _cited(result: Result) -> set[str]:
    if isinstance(result, Shadowed):
        names = [op.reproducer.script for op in result.ops if op.reproducer]
        names += [op.kept.file for op in result.ops if op.kept]
    else:
        checks = result.checks if isinstance(result, Run) else []
        names = [check.reproducer for check in checks if check.reproducer]
        names += [check.kept.file for check in checks if check.kept]
    return {Path(name).stem for name in names}


def cited_in(folder: Path, result: Run | Shadowed) -> dict[str, Path]:
    found, cited = (
        _attachments(folder, RUN if isinstance(result, Run) else shadows.FILE),
        _cited(result),
    )
    return {name: path for name, path in found.items() if path.stem in cited}


def _remove_ours(*paths: Path) -> None:
    for path in [path for path in paths if _is_ours(path)]:  # a script vouches for its data
        path.unlink()


def back_up_foreign(*paths: Path) -> None:
    present = (path for path in paths if path.is_file() or path.is_symlink())
    for path in [path for path in present if not _is_ours(path)]:
        names = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
        backup = path.rename(next(name for name in names if not os.path.lexists(name)))
        note(f"Note: {path} was not as greenproof writes it, so it is kept as {backup.name}.")


def staging_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    for stale in folder.glob(f"{_STAGING}*"):  # of a command that was killed while it held the lock
        shutil.rmtree(stale, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder)


def _replace(folder: Path, contents: dict[str, bytes | Path]) -> None:
    """Writes every file first, and then only renames them, in the order given."""
    folder.mkdir(parents=True, exist_ok=True)
    with staging_in(folder) as staging:
        for name, content in contents.items():
            content = content.read_bytes() if isinstance(content, Path) else content
            files.write_durably(Path(staging, Path(name).name), content)
        back_up_foreign(*(folder / name for name in contents))
        for name in contents:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(staging, Path(name).name).replace(folder / name)


def _remove_uncited(folder: Path, name: str, result: Result) -> None:
    cited = _cited(result)
    _remove_ours(*(path for path in _attachments(folder, name).values() if path.stem not in cited))


def _own_place(out: Path, earlier: Result, content: bytes) -> Path:
    return out / EARLIER_RUNS / f"{slug(earlier.date)}-{zlib.crc32(content):08x}"


def _keep_earlier(out: Path, name: str, new: Result | None) -> None:
    """Without its junit.xml, which a search for such files would take for the latest."""
    earlier = _read(out / name)
    if not earlier or is_empty(earlier) or (new and supersedes(new, earlier)):
        return
    content, place = (out / name).read_bytes(), out / LAST_WHOLE_RUN
    if is_partial(earlier) or (place / name).exists():
        place = _own_place(out, earlier, content)
    beside = cited_in(out, earlier) if isinstance(earlier, Run | Shadowed) else {}
    _replace(place, {**beside, name: content})
    _remove_uncited(place, name, earlier)
    if name != shadows.FILE:  # which is stored as it starts, when it may yet become whole
        note(f"Note: the earlier {name} is kept in {place}.")


def kept(out: Path, name: str) -> list[Path]:
    return [*out.glob(f"{LAST_WHOLE_RUN}/{name}"), *sorted(out.glob(f"{EARLIER_RUNS}/*/{name}"))]


def _drop_superseded(out: Path, name: str, new: Result) -> None:
    for path in kept(out, name):
        if not ((earlier := _read(path)) and supersedes(new, earlier)):
            continue
        # In any other folder, it is a user's copy.
        if path.parent in (out / LAST_WHOLE_RUN, _own_place(out, earlier, path.read_bytes())):
            _remove_ours(*_attachments(path.parent, name).values(), path)
            inner = path.parent / REPRODUCERS, path.parent / kept_calls.FOLDER
            for folder in *inner, path.parent, out / EARLIER_RUNS:
                with suppress(OSError):  # it holds something else
                    folder.rmdir()


@contextmanager
def _changing(out: Path) -> Iterator[None]:
    with writing_to(out), files.locked(out):
        yield
        _remove_ours(out / LAST_WHOLE_RUN / JUNIT)  # which greenproof 0.3 left there


def store(
    result: Result, out: Path, name: str, beside: dict[str, bytes | Path] | None = None
) -> None:
    """Only a whole result removes the reproducers and kept calls of earlier ones."""
    contents = {**(beside or {}), name: files.encoded(files.to_json(result))}
    with _changing(out):
        _keep_earlier(out, name, result)
        _replace(out, contents)
        if not (result.partial or any(out.glob(f"{name}.~*~"))):  # a backup may cite them too
            _remove_uncited(out, name, result)
            with suppress(OSError):  # unless it holds any
                (out / kept_calls.FOLDER).rmdir()
        _drop_superseded(out, name, result)


def publish(run: Run, sources: Iterable[Path], out: Path) -> None:
    """`sources` are the folders that hold its reproducers and kept calls."""
    beside = {name: path for each in sources for name, path in cited_in(each, run).items()}
    store(run, out, RUN, {**beside, JUNIT: junit.render(run)})


def set_aside(out: Path, *names: str) -> None:
    """Moves earlier results to their subfolders, so that none stands in for one that never came."""
    for name in (name for name in names if (out / name).is_file()):
        with _changing(out):
            _keep_earlier(out, name, None)
            paths = [out / JUNIT, out / RUN] if name == RUN else [out / name]
            _remove_ours(*paths)
            back_up_foreign(*filter(Path.is_symlink, paths))


def withdraw(folder: Path, name: str, *cited: str) -> None:
    """Removes a part of a result, once what it holds is stored elsewhere or replaced."""
    with suppress(OSError):
        _remove_ours(folder / name, *(folder / each for each in cited))
        for emptied in {(folder / each).parent for each in cited} - {folder}:
            emptied.rmdir()
        folder.rmdir()


def rescue(run: Run, scratch: Path) -> Path | None:
    """A temporary folder with a run that its own folder could not take, if there is room."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="greenproof-run-"))
        publish(run, [scratch], folder)
    except (OSError, CommandError):
        return None
    return folder
