"""The results folder: the current results of each target and machine, and the selftest."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenproof import submission
from greenproof.records import (
    audit,
    receipt,
    run_folder,
    selftests,
    sensitivity,
    supersession,
    tree,
)
from greenproof.records.runs import EXIT_CODES, REFERENCE_SUBJECT, Run, parse_run
from greenproof.records.selftests import Selftest, read_selftest
from greenproof.records.sensitivity import Sensitivity
from greenproof.records.supersession import Result
from greenproof.records.timings import Timings, read_timings
from greenproof.submission import archive, hardware
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import distinct_slug, note, with_plus_spelled

_SUBMITTED = "submitted--"
_PARTIAL = "--partial-"
_LONGEST_PART = 45  # five of them must fit in a file name
_WORST_FIRST = ("not-conformant", "incomplete", "conformant-with-waivers", "conformant")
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
    is_stale: bool = False  # a later job in its folder has left no new run

    @property
    def submitted(self) -> bool:
        return self.folder.startswith(_SUBMITTED)

    @property
    def machine(self) -> str:
        """The folder that it would have if it were whole."""
        return self.folder.partition(_PARTIAL)[0]


@dataclass
class Results:
    entries: list[ResultFolder]
    selftest: Selftest | None = None
    sensitivity: Sensitivity | None = None

    @property
    def runs(self) -> list[Run]:
        return [entry.run for entry in self.entries if entry.run]

    @property
    def timed(self) -> list[tuple[ResultFolder, Timings]]:
        """An emulator's timings are never shown."""
        return [(e, e.timings) for e in self.entries if e.timings and not e.timings.device.emulated]


def load(
    folder: Path, incoming: Mapping[Path, Result] | None = None, outgoing: Collection[Path] = ()
) -> Results:
    """What the folder holds, or will hold with `incoming` and without `outgoing`."""
    found: dict[Path, Any]
    found = {at: audit.judged(r) if isinstance(r, Run) else r for at, r in (incoming or {}).items()}
    for parent, names in tree.walk(folder):
        places = {(parent / name).relative_to(folder) for name in names}
        for place in places.difference(found, outgoing):
            if read := read_selftest if place == Path(selftests.FILE) else _READERS.get(place.name):
                found[place] = read(folder / place)
    selftest, entries = found.pop(Path(selftests.FILE), None), dict[str, ResultFolder]()
    for place, record in found.items():
        name = place.parent.as_posix()
        setattr(entries.setdefault(name, ResultFolder(name)), place.stem, record)
        if place.name == run_folder.RUN and place not in (incoming or ()):
            entries[name].is_stale = receipt.is_stale(folder / place)
    measured = folder / sensitivity.FILE
    seen = sensitivity.read_sensitivity(measured) if measured.exists() else None
    return Results([entries[place] for place in sorted(entries)], selftest, seen)


def _joined(parts: Sequence[object]) -> str:
    return "--".join(distinct_slug(part, _LONGEST_PART) for part in parts if part is not None)


def _suite_of(result: Run | Timings) -> str | None:
    """The core's results share a folder with the timings."""
    return result.covers if isinstance(result, Run) and result.covers != "core" else None


def _folder_name(result: Run | Timings) -> str:
    device, environment = result.device, result.environment
    hardware = environment.get("cpu") if device.emulated or device.on_host else device.name
    parts = [
        device.target,
        with_plus_spelled(hardware),
        environment.get("image"),
        _suite_of(result),
    ]
    if device.is_software_renderer:  # its driver is all there is to it
        parts[1] = device.facts.get("driver") or device.name
    subject = result.subject if isinstance(result, Run) else (result.peer or "").partition(" ")[0]
    if subject not in ("", REFERENCE_SUBJECT):
        parts.append(f"{subject} {environment.get('torch')}")
    return _joined(parts)


def _submitted_name(result: Run | Timings) -> str:
    """Filed apart, so that it replaces nothing that was measured here or on other software."""
    device, environment = result.device, result.environment
    software = environment.get("torch"), device.facts.get("driver")
    parts = [device.target, with_plus_spelled(device.name), *software]
    if isinstance(result, Run) and result.subject != REFERENCE_SUBJECT:
        parts.append(result.subject)
    return _SUBMITTED + _joined([*parts, _suite_of(result)])


def _from_archive(path: Path) -> Iterator[tuple[Path, Result]]:
    if hardware.INDEX in archive.read(path):
        for result in hardware.results(path):
            name = "run.json" if isinstance(result, Run) else "timings.json"
            yield Path(_submitted_name(result), name), result
        return
    found = submission.publishable(path)
    yield Path(_submitted_name(found.run), "run.json"), found.run
    if found.timings:
        yield Path(_submitted_name(found.run), "timings.json"), found.timings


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


def _from_folder(folder: Path) -> Iterator[tuple[Path, Result]]:
    further = run_folder.further_suites(folder).values()
    if not further and not any((folder / name).exists() for name in (*_READERS, selftests.FILE)):
        raise CommandError(
            f"{folder} holds no results. Name the --out folder of a command, or a submission."
        )
    for name, read in _READERS.items():
        if (path := folder / name).exists():
            result = _run_to_add(path) if name == "run.json" else read(path)
            if not receipt.counts(path, result):
                note(f"Note: {path} is left out, as the last job there left no new one.")
                continue
            yield Path(_folder_name(result), name), result
    if (path := folder / selftests.FILE).exists():
        if (selftest := read_selftest(path)).partial:
            raise CommandError(f"{path} was narrowed by --only. Add a whole one, or remove it.")
        yield Path(selftests.FILE), selftest
    for each in further:
        yield from _from_folder(each)


def _rank(result: object) -> int:
    """The lower, the worse."""
    if isinstance(result, Timings):
        return -bool(result.faults)
    if isinstance(result, Selftest):
        return result.has_passed
    return _WORST_FIRST.index(result.verdict) if isinstance(result, Run) else 0


def _each_has_a_failure(new: Result, earlier: Result) -> bool:
    """And the new one is older, or has not tried again what failed in the one that came first."""
    is_older = new.date < earlier.date and supersession.has_failed(earlier)
    is_narrower = supersession.leaves_out_a_failure(new, earlier)
    return _rank(new) <= _rank(earlier) and (is_older or is_narrower)


def without_outdated(folder: Path, incoming: Mapping[Path, Result]) -> dict[Path, Result]:
    """A stored result yields only to a later one, and a failure to one that tried the same work."""
    kept = dict(incoming)
    for place, new in incoming.items():
        if (folder / place).is_file():
            with suppress(CommandError):  # one that cannot be read is backed up
                stored = _READERS.get(place.name, read_selftest)(folder / place)
                is_later = stored.date > new.date
                is_wider = supersession.leaves_out_a_failure(new, stored)
                is_worse = _rank(new) < _rank(stored) and not isinstance(new, Selftest)
                if _each_has_a_failure(new, stored) or (is_later and is_worse):
                    kept[_apart(place, new)] = kept.pop(place)
                elif is_later or (is_wider and _rank(stored) < _rank(new)):
                    why = "is later" if is_later else "failed in work that was not repeated"
                    note(f"Note: {folder / place} {why}, so it stays. Remove it to replace it.")
                    del kept[place]
    return kept


def _apart(place: Path, result: Result) -> Path:
    """There it neither replaces a whole result, nor hides its own failures behind one."""
    digest = zlib.crc32(files.encoded(files.to_json(result)))
    return Path(f"{place.parent}{_PARTIAL}{digest:08x}", place.name)


def superseded(folder: Path, incoming: Mapping[Path, Result]) -> list[Path]:
    """The places of earlier partial results whose work has all been repeated."""
    found = []
    for place, new in incoming.items():
        digest = "[0-9a-f]" * 8  # and no more, as a user's copy has
        pattern = f"{str(place.parent).partition(_PARTIAL)[0]}{_PARTIAL}{digest}/{place.name}"
        for other in {path.relative_to(folder) for path in folder.glob(pattern)} - incoming.keys():
            earlier = _READERS[place.name](folder / other)
            if earlier.date <= new.date and supersession.supersedes(new, earlier):
                found.append(other)
    return list(dict.fromkeys(found))


def prepare(paths: Sequence[Path]) -> dict[Path, Result]:
    """What these folders and submissions add, by its place in the results folder."""
    incoming: dict[Path, Result] = {}
    for path in paths:
        for place, result in _from_archive(path) if path.is_file() else _from_folder(path):
            place = _apart(place, result) if supersession.is_partial(result) else place
            earlier = incoming.get(place)
            if earlier and _each_has_a_failure(result, earlier):
                place, earlier = _apart(place, result), None
            # Two runners with one kind of card share a place, and nothing may hide a failure.
            pair = (result, earlier or result)
            incoming[place] = min(sorted(pair, key=lambda r: r.date, reverse=True), key=_rank)
            if earlier and earlier != result:
                kept = f"that of {path}" if incoming[place] is result else "the first"
                note(f"Note: two results share {place}, and {kept} is kept, as the worse or later.")
    return incoming
