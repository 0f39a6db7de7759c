"""What a submission holds, and how the folder of a run or a shadow becomes one."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Literal

import greenproof
from greenproof.records import (
    provenance,
    receipt,
    run_folder,
    runs,
    shadow_results,
    shadows,
    waivers,
)
from greenproof.records.runs import Run, Suite
from greenproof.records.shadows import Shadowed
from greenproof.records.timings import Timings, parse_timings, read_timings
from greenproof.submission import archive, flags, page
from greenproof.support import files
from greenproof.support.errors import CommandError

SCHEMA = 1
INDEX, RUN, TIMINGS = "submission.json", "run.json", "timings.json"
PAGE, WAIVERS = "report.html", "waivers.toml"
# For reproducers and kept calls. The margin is for the other members, and the ZIP's own lists.
_ROOM = archive.LARGEST_ARCHIVE - 6 * archive.LARGEST_TEXT


@dataclass(kw_only=True)
class Checksums:
    schema: Literal[1] = 1
    packed_by: Suite
    sha256: dict[str, str]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def page_of(
    run: Run, timings: Timings | None, members: Collection[str], noted: Sequence[str]
) -> str:
    """It cites only the reproducers that are among `members`."""
    packed = {script for script, data in reproducers(run) if script in members and data in members}
    checks = [c if c.reproducer in packed else replace(c, reproducer=None) for c in run.checks]
    return page.render(replace(run, checks=checks), timings, noted)


def derived(run: Run, timings: Timings | None, members: Collection[str]) -> dict[str, bytes]:
    """The members that only restate the others."""
    noted = list(flags.of_the_timings(run, timings))
    texts = {PAGE: page_of(run, timings, members, noted)}
    if run.waivers:
        texts[WAIVERS] = waivers.to_toml([use.waiver for use in run.waivers])
    return {name: files.encoded(text) for name, text in texts.items()}


def reproducers(result: Run | Shadowed) -> list[tuple[str, str]]:
    """Each script with its data. A name of any other form could lead out of the folder."""
    if isinstance(result, Run):
        scripts = [check.reproducer for check in result.checks if check.reproducer]
    else:
        scripts = [op.reproducer.script for op in result.ops if op.reproducer]
    start = f"{run_folder.REPRODUCERS}/"
    names = {s: s.removeprefix(start).removeprefix(run_folder.SHADOWS_PREFIX) for s in scripts}
    return [
        (script, script.removesuffix(".py") + ".npz")
        for script, name in names.items()
        if script.startswith(start)
        and script.endswith(".py")
        and run_folder.OUR_REPRODUCER.fullmatch(name)
    ]


def calls(result: Run | Shadowed) -> list[str]:
    """The worst first."""
    holders = result.checks if isinstance(result, Run) else result.ops
    kept = sorted((each.kept for each in holders if each.kept), key=lambda call: -call.share)
    return [call.path for call in kept]


def same_device(run: Run, timings: Timings) -> bool:
    fields = ("type", "name", "target", "emulated", "on_host")
    return all(getattr(run.device, name) == getattr(timings.device, name) for name in fields)


def _add_attachments(
    members: dict[str, bytes], result: Run | Shadowed, folders: Sequence[Path], room: int
) -> None:
    """As many as are there and fit, reproducers first. Verification names the others."""
    for names, folder in product([*reproducers(result), *zip(calls(result))], folders):
        paths = {name: folder / name for name in names if name not in members}
        # A link could bring a private file into an archive that is then published.
        present = all(p.is_file() and p.resolve() == folder.resolve() / n for n, p in paths.items())
        size = sum(path.stat().st_size for path in paths.values()) if present else 0
        if present and size <= room and len(members) + len(names) + 3 <= archive.MOST_MEMBERS:
            members |= {n: files.read_bytes(p, archive.largest(n)) for n, p in paths.items()}
            room -= size


def _with_index(members: dict[str, bytes]) -> dict[str, bytes]:
    if large := [name for name, content in members.items() if len(content) > archive.largest(name)]:
        raise CommandError(f"{large[0]} is too large for a submission. Produce the run again.")
    index = Checksums(
        packed_by=Suite(greenproof.__version__, code=provenance.code_digest()),
        sha256={name: checksum(content) for name, content in members.items()},
    )
    return {INDEX: files.encoded(files.to_json(index))} | members


def has_timings(folder: Path) -> bool:
    """That count: not those of an earlier job, unless they hold a failure."""
    return (path := folder / TIMINGS).exists() and receipt.counts(path, read_timings(path))


def members_of(run: Run, folder: Path, room: int = _ROOM) -> dict[str, bytes]:
    """The submission of a run in its folder, with at most `room` bytes of attachments."""
    members, timings = {RUN: files.encoded(files.to_json(run))}, None
    if has_timings(folder):
        members[TIMINGS] = files.read_bytes(folder / TIMINGS, archive.LARGEST_TEXT)
        timings = parse_timings(members[TIMINGS], str(folder / TIMINGS))
        if not same_device(run, timings):
            raise CommandError(
                f"{folder / TIMINGS} is from {timings.device.target} ({timings.device.name}), and "
                f"the run from {run.device.target} ({run.device.name}). Run `greenproof bench` on "
                "the run's device, or remove the file."
            )
    _add_attachments(members, run, [folder], room)
    return _with_index(members | derived(run, timings, members))


def members_of_a_shadow(record: Shadowed, folder: Path) -> dict[str, bytes]:
    members = {shadows.FILE: files.encoded(files.to_json(record))}
    _add_attachments(members, record, [*shadow_results.results(folder)], _ROOM)
    return _with_index(members)


def result_in(members: dict[str, bytes], path: object) -> Run | Shadowed:
    if RUN in members:
        return files.parse_record(Run, members[RUN], f"{RUN} in {path}", runs.SCHEMA)
    if content := members.get(shadows.FILE):
        return files.parse_record(Shadowed, content, f"{shadows.FILE} in {path}", shadows.SCHEMA)
    raise CommandError(f"{path} has no {RUN}. Make a submission with `greenproof pack`.")
