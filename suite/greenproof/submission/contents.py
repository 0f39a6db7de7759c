"""What a submission holds, and how a run's folder becomes one."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import greenproof
from greenproof.records import provenance, run_folder, runs, waivers
from greenproof.records.runs import Run, Suite
from greenproof.records.timings import Timings, parse_timings
from greenproof.submission import archive, flags, page
from greenproof.support import files
from greenproof.support.errors import CommandError

SCHEMA = 1
INDEX, RUN, TIMINGS = "submission.json", "run.json", "timings.json"
PAGE, WAIVERS = "report.html", "waivers.toml"
# For reproducers. The margin is for the five other members, and the archive's own bookkeeping.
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


def reproducers(run: Run) -> list[tuple[str, str]]:
    """Each script with its data. A name of any other form could lead out of the folder."""
    scripts = dict.fromkeys(check.reproducer or "" for check in run.checks)
    return [
        (script, script.removesuffix(".py") + ".npz")
        for script in scripts
        if script.startswith(f"{run_folder.REPRODUCERS}/")
        and script.endswith(".py")
        and run_folder.OUR_REPRODUCER.fullmatch(script.partition("/")[2])
    ]


def same_device(run: Run, timings: Timings) -> bool:
    fields = ("type", "name", "target", "emulated", "on_host")
    return all(getattr(run.device, name) == getattr(timings.device, name) for name in fields)


def _add_reproducers(members: dict[str, bytes], run: Run, folder: Path, room: int) -> None:
    """As many as are there and fit, in the order of the run. Verification names the others."""
    for names in reproducers(run):
        paths = {name: folder / name for name in names}
        # A link could bring a private file into an archive that is then published.
        present = all(p.is_file() and p.resolve() == folder.resolve() / n for n, p in paths.items())
        size = sum(path.stat().st_size for path in paths.values()) if present else 0
        if present and size <= room and len(members) + len(names) + 3 <= archive.MOST_MEMBERS:
            members |= {n: files.read_bytes(p, archive.largest(n)) for n, p in paths.items()}
            room -= size


def members_of(run: Run, folder: Path, room: int = _ROOM) -> dict[str, bytes]:
    """The submission of a run in its folder, with at most `room` bytes of reproducers."""
    members, timings = {RUN: files.encoded(files.to_json(run))}, None
    if (folder / TIMINGS).exists():
        members[TIMINGS] = files.read_bytes(folder / TIMINGS, archive.LARGEST_TEXT)
        timings = parse_timings(members[TIMINGS], str(folder / TIMINGS))
        if not same_device(run, timings):
            raise CommandError(
                f"{folder / TIMINGS} is from {timings.device.target} ({timings.device.name}), and "
                f"the run from {run.device.target} ({run.device.name}). Run `greenproof bench` on "
                "the run's device, or remove the file."
            )
    _add_reproducers(members, run, folder, room)
    members |= derived(run, timings, members)
    if large := [name for name, content in members.items() if len(content) > archive.largest(name)]:
        raise CommandError(f"{large[0]} is too large for a submission. Produce the run again.")
    index = Checksums(
        packed_by=Suite(greenproof.__version__, code=provenance.code_digest()),
        sha256={name: checksum(content) for name, content in members.items()},
    )
    return {INDEX: files.encoded(files.to_json(index))} | members


def _require_replaceable(out: Path, run: Run) -> None:
    """A checkpoint of torch's is a ZIP file too."""
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    try:
        members = archive.read(out)
        files.parse_record(Checksums, members.get(INDEX, b""), INDEX, SCHEMA)
        earlier = files.parse_record(Run, members.get(RUN, b""), RUN, runs.SCHEMA)
    except CommandError:
        raise CommandError(
            f"{out} exists, and is not an archive that `pack` wrote. Give --out a new file's name."
        ) from None
    if run.partial and not run_folder.supersedes(run, earlier):
        raise CommandError(
            f"{out} holds checks that this partial run did not finish. Give --out a new name."
        )


def pack(folder: Path, out: Path) -> None:
    if not (folder / RUN).is_file():
        raise CommandError(f"{folder} holds no {RUN}. Name the --out folder of `greenproof run`.")
    run = runs.parse_run(folder / RUN)
    _require_replaceable(out, run)
    archive.write(out, members_of(run, folder))
