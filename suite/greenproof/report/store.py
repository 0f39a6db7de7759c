"""The results folder: the current results of each target and machine, and the selftest."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from greenproof import submission
from greenproof.records import audit
from greenproof.records.runs import EXIT_CODES, REFERENCE_SUBJECT, Run, parse_run
from greenproof.records.selftests import SELFTEST_SCHEMA, Selftest
from greenproof.records.timings import Timings, read_timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note, slug

_SUBMITTED = "submitted--"
_LONGEST_PART = 45  # five of them must fit in a file name
_WORST_FIRST = ("not-conformant", "incomplete", "conformant-with-waivers", "conformant")
_SELFTEST = "selftest.json"
_read_selftest = partial(files.read_record, Selftest, schema=SELFTEST_SCHEMA)
_READERS: dict[str, Callable[[Path], Any]] = {
    "run.json": audit.read_run,
    "timings.json": read_timings,
    "peer.json": read_timings,
}


@dataclass
class ResultFolder:
    folder: str
    run: Run | None = None
    timings: Timings | None = None
    peer: Timings | None = None

    @property
    def submitted(self) -> bool:
        return self.folder.startswith(_SUBMITTED)


@dataclass
class Results:
    entries: list[ResultFolder]
    selftest: Selftest | None = None

    @property
    def runs(self) -> list[Run]:
        return [entry.run for entry in self.entries if entry.run]

    @property
    def timed(self) -> list[tuple[ResultFolder, Timings]]:
        """An emulator's timings are never shown."""
        return [(e, e.timings) for e in self.entries if e.timings and not e.timings.device.emulated]


def _refuse(error: OSError) -> None:
    raise error


def load(folder: Path, incoming: Mapping[Path, Any] | None = None) -> Results:
    """What the folder holds, or will hold once `incoming` is written into it."""
    found: dict[Path, Any]
    found = {at: audit.judged(r) if isinstance(r, Run) else r for at, r in (incoming or {}).items()}
    # Unlike glob, this does not pass over a folder that it cannot read, which may hold a failure.
    for parent, children, names in os.walk(folder, onerror=_refuse):
        children[:] = [name for name in children if not name.startswith(".")]
        for place in {Path(parent, name).relative_to(folder) for name in names} - found.keys():
            if read := _read_selftest if place == Path(_SELFTEST) else _READERS.get(place.name):
                found[place] = read(folder / place)
    selftest, entries = found.pop(Path(_SELFTEST), None), dict[str, ResultFolder]()
    for place, record in found.items():
        name = place.parent.as_posix()
        setattr(entries.setdefault(name, ResultFolder(name)), place.stem, record)
    return Results([entries[place] for place in sorted(entries)], selftest)


def _distinct(text: object) -> str:
    """A slug loses what is not ASCII and what is past its length, so those get a checksum."""
    name = str(text)
    if name.isascii() and len(slug(name)) <= _LONGEST_PART:
        return slug(name)
    return f"{slug(name)[:30]}-{zlib.crc32(files.encoded(name)):08x}"


def _joined(parts: Sequence[object]) -> str:
    return "--".join(_distinct(part) for part in parts if part is not None)


def _suite_of(result: Run | Timings) -> str | None:
    """The core's results share a folder with the timings."""
    return result.covers if isinstance(result, Run) and result.covers != "core" else None


def _folder_name(result: Run | Timings) -> str:
    device, environment = result.device, result.environment
    hardware = environment.get("cpu") if device.emulated or device.on_host else device.name
    parts = [device.target, hardware, environment.get("image"), _suite_of(result)]
    if device.is_software_renderer:  # its driver is all there is to it
        parts[1] = device.facts.get("driver") or device.name
    subject = result.subject if isinstance(result, Run) else (result.peer or "").partition(" ")[0]
    if subject not in ("", REFERENCE_SUBJECT):
        parts.append(f"{subject} {environment.get('torch')}")
    return _joined(parts)


def _from_submission(path: Path) -> Iterator[tuple[Path, object]]:
    """Filed apart, so that it replaces nothing that was measured here or on other software."""
    found = submission.publishable(path)
    device, environment = found.run.device, found.run.environment
    parts = [device.target, device.name, environment.get("torch"), device.facts.get("driver")]
    parts.append(None if found.run.subject == REFERENCE_SUBJECT else found.run.subject)
    parts.append(_suite_of(found.run))
    for name, result in (("run.json", found.run), ("timings.json", found.timings)):
        if result:
            yield Path(_SUBMITTED + _joined(parts), name), result


def _run_to_add(path: Path) -> Run:
    """A pass that its manifest does not bear out must not replace what is stored."""
    run = parse_run(path)
    if run.selection:
        raise CommandError(f"{path} was narrowed by -k. Add a whole run, or remove it.")
    if (judged := audit.judged(run)).verdict != run.verdict:
        raise CommandError(
            f"{path} is not accepted: {'; '.join(judged.objections or ())}. Produce it again.",
            EXIT_CODES[judged.verdict],
        )
    return run


def _from_folder(folder: Path) -> Iterator[tuple[Path, object]]:
    if not any((folder / name).exists() for name in (*_READERS, _SELFTEST)):
        raise CommandError(
            f"{folder} holds no results. Name the --out folder of a command, or a submission."
        )
    for name, read in _READERS.items():
        if (path := folder / name).exists():
            result = _run_to_add(path) if name == "run.json" else read(path)
            yield Path(_folder_name(result), name), result
    if (path := folder / _SELFTEST).exists():
        if (selftest := _read_selftest(path)).partial:
            raise CommandError(f"{path} was narrowed by --only. Add a whole one, or remove it.")
        yield Path(_SELFTEST), selftest


def _rank(result: object) -> int:
    return _WORST_FIRST.index(result.verdict) if isinstance(result, Run) else 0


def prepare(paths: Sequence[Path]) -> dict[Path, object]:
    """What these folders and submissions add, by its place in the results folder."""
    incoming: dict[Path, object] = {}
    for path in paths:
        for place, result in _from_submission(path) if path.is_file() else _from_folder(path):
            earlier = incoming.get(place)
            # Two runners with one kind of card share a place, and nothing may hide a failure.
            keeps = earlier and _rank(earlier) < _rank(result)
            incoming[place] = earlier if keeps else result
            if earlier:
                kept = "the earlier one, whose verdict is worse," if keeps else f"that of {path}"
                note(f"Note: two results share {place}, and {kept} is kept.")
    return incoming
