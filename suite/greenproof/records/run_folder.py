"""Puts results into their folder so that no failure, and no later command, costs what was there.

The files at the top of the folder are always the latest. An earlier result that the latest does
not supersede moves to a subfolder, which no command reads unless it is named.
"""

import hashlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from greenproof.records import junit, kept_calls, runs, selftests, shadows
from greenproof.records.runs import Run
from greenproof.records.selftests import Selftest, read_selftest
from greenproof.records.shadows import Shadowed
from greenproof.records.timings import Timings, read_timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import SUITES
from greenproof.support.text import note, slug

Result = Run | Shadowed | Timings | Selftest

RUN, JUNIT = "run.json", "junit.xml"
LAST_WHOLE_RUN = "last-whole-run"
EARLIER_RUNS = "earlier-runs"
EARLIER = LAST_WHOLE_RUN, EARLIER_RUNS
UNFINISHED, ATTEMPT = "unfinished", "attempt-"  # a folder, and how the names in it start
ATTEMPTS_START = "start.json"
REPRODUCERS = "reproducers"
OUR_REPRODUCER = re.compile(r"\w{1,80}-[0-9a-f]{8}\.(py|npz)", re.ASCII)
SHADOWS_PREFIX = "shadow-"  # of its reproducers, so that a run does not take them for its own
_PREFIXES = {RUN: "", shadows.FILE: SHADOWS_PREFIX}
_DATA_CHECKSUM = re.compile(rb"CRC-32 ([0-9a-f]{8})")  # as a reproducer states it
_STAGING = ".greenproof-staging-"
_READERS: dict[str, Callable[[Path], Result]] = {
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


def attempts(folder: Path) -> list[Path]:
    """The folders of runs that have not ended."""
    return [path for path in folder.glob(f"{UNFINISHED}/{ATTEMPT}{'?' * 8}") if path.is_dir()]


def has_a_later_attempt(folder: Path, run: Run) -> bool:
    """Than the run that is stored there. A copy of the folder has lost the files' own times."""
    for attempt in attempts(folder):
        if attempt.stat().st_mtime > (folder / RUN).stat().st_mtime:
            return True
        with suppress(OSError, ValueError, LookupError, TypeError):  # it finished no check
            if json.loads((attempt / ATTEMPTS_START).read_bytes())["run"]["date"] > run.end:
                return True
    return False


def new_attempt(out: Path) -> Path:
    (out / UNFINISHED).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=ATTEMPT, dir=out / UNFINISHED)).absolute()
    folder.chmod(out.stat().st_mode)  # a container's user may not be the next
    return folder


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
    for path in [path for path in paths if path.is_file() and not _is_ours(path)]:
        names = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
        backup = path.rename(next(name for name in names if not name.exists()))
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


def _work(result: Result) -> set[tuple[object, ...]]:
    if isinstance(result, Selftest):
        return {(trial.name,) for trial in result.trials}
    if isinstance(result, Shadowed):  # one that found nothing and did not finish is worth nothing
        faults = {(op.name,) for op in result.having("wrong") + result.having("imprecise")}
        events = {(event.op, event.cause) for event in result.nonfinite}
        found = {*faults, *events, *([] if result.partial else [()])}
        return {(*_scope(result), *each) for each in found}
    device = result.device.target, result.device.name
    if isinstance(result, Timings):
        tried = ((case, [*case.seconds, *case.wrong, *case.failed]) for case in result.cases)
        return {(*device, c.benchmark, c.size, each) for c, variants in tried for each in variants}
    # The ops suite's checks have one id in both profiles, and try more in the full one.
    profiles = {"quick", result.profile if result.covers == "ops" else "quick"}
    return {
        (*device, result.subject, check.id, result.seed if check.seed is None else check.seed, each)
        for check in result.checks
        for each in profiles
    }


def _scope(result: Result) -> tuple[object, ...]:
    """What it is a result of."""
    if isinstance(result, Selftest):
        return ()
    device = result.device.target, result.device.name
    if isinstance(result, Run):
        return *device, result.subject, result.covers
    return *device, result.program if isinstance(result, Shadowed) else None


def is_partial(result: Result) -> bool:
    return bool(result.partial or (isinstance(result, Timings) and result.omitted))


def has_failed(result: Result) -> bool:
    if isinstance(result, Run):
        return any(check.failed for check in result.checks)
    return isinstance(result, Timings) and bool(result.faults)


def _findings(result: Shadowed) -> list[object]:
    wrong = ((op.name, op.worst and op.worst.operands) for op in result.having("wrong"))
    return [*wrong, *((event.call, event.origin) for event in result.nonfinite)]


def _only_failures(timings: Timings) -> Timings:
    return replace(timings, cases=[replace(case, seconds={}) for case in timings.cases])


def _index(run: Run) -> str:
    """Of its card, among those of one model."""
    return next(iter(re.findall(r":(\d+)", run.settings.device)), "0")


def leaves_out_a_failure(new: Result, earlier: Result) -> bool:
    """As a quick run does after a full one, if what failed is not in the quick profile."""
    if isinstance(earlier, Shadowed) and isinstance(new, Shadowed):
        # Nothing shows that a program made the same calls again, unless they failed again.
        return any(call not in _findings(new) for call in _findings(earlier))
    if isinstance(earlier, Run) and isinstance(new, Run):
        # It may have passed a check before the other run saw it fail.
        is_later = new.start >= earlier.end
        is_a_retry = is_later and _index(new) == _index(earlier)
        left_out = {check.id for check in earlier.checks if check.was_left_out}
        retried = [
            check
            for check in new.checks
            if check.has_missed or (is_a_retry and check.status != "unsupported")
            if not check.was_left_out or check.id in left_out
        ]
        earlier = replace(earlier, checks=[check for check in earlier.checks if check.has_missed])
        new = replace(new, checks=retried)
    elif isinstance(earlier, Timings) and isinstance(new, Timings):
        new = new if new.date >= earlier.date else _only_failures(new)
        earlier = _only_failures(earlier)
    else:
        return False
    return not _work(earlier) <= _work(new)


def _lost_children(result: Result) -> set[str]:
    gaps = result.unseen if isinstance(result, Shadowed) else []
    return {gap.reason for gap in gaps if gap.name == shadows.CHILD_PROCESSES}


def supersedes(new: Result, earlier: Result) -> bool:
    """A whole result yields to a whole one of its scope, and a partial one to a repeat of it."""
    if is_partial(earlier):
        # Timings that their budget trimmed have still finished.
        is_comparable = _work(earlier) <= _work(new) and bool(earlier.partial or not new.partial)
    else:
        is_whole = not (is_partial(new) or _lost_children(new) - _lost_children(earlier))
        is_comparable = is_whole and _scope(new) == _scope(earlier)
    return is_comparable and not leaves_out_a_failure(new, earlier)


def repeats(new: Result, earlier: Result) -> bool:
    """Whether it also has all of the earlier one's work, as a quick run lacks a full one's."""
    return supersedes(new, earlier) and _work(earlier) <= _work(new)


def _own_place(out: Path, earlier: Result, content: bytes) -> Path:
    return out / EARLIER_RUNS / f"{slug(earlier.date)}-{zlib.crc32(content):08x}"


def _keep_earlier(out: Path, name: str, new: Result | None) -> None:
    """Without its junit.xml, which a search for such files would take for the latest."""
    earlier = _read(out / name)
    if not earlier or not _work(earlier) or (new and supersedes(new, earlier)):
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
        if not result.partial:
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
            _remove_ours(*([out / JUNIT] if name == RUN else []), out / name)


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
