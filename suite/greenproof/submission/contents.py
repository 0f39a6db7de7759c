"""What a submission holds, and how a run's folder becomes one."""

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import greenproof
from greenproof import files, output, results, waivers
from greenproof.benchmarks import record
from greenproof.benchmarks.record import Timings
from greenproof.errors import CommandError
from greenproof.manifest import fingerprints
from greenproof.results import Run, Suite
from greenproof.submission import archive, page

SCHEMA = 1
INDEX, RUN, TIMINGS = "submission.json", "run.json", "timings.json"
PAGE, WAIVERS = "report.html", "waivers.toml"


@dataclass(kw_only=True)
class Index:
    schema: Literal[1] = 1
    packed_by: Suite
    sha256: dict[str, str]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def derived(run: Run, timed: bool) -> dict[str, bytes]:
    """The members that only restate the run."""
    texts = {PAGE: page.render(run, timed)}
    if run.waivers:
        texts[WAIVERS] = waivers.to_toml([use.waiver for use in run.waivers])
    return {name: files.encoded(text) for name, text in texts.items()}


def reproducers(run: Run) -> list[tuple[str, str]]:
    """Each script with its data. A name of any other form could lead out of the folder."""
    scripts = dict.fromkeys(check.reproducer or "" for check in run.checks)
    return [
        (script, script.removesuffix(".py") + ".npz")
        for script in scripts
        if script.startswith(f"{output.REPRODUCERS}/")
        and script.endswith(".py")
        and output.OUR_REPRODUCER.fullmatch(script.partition("/")[2])
    ]


def same_device(run: Run, timings: Timings) -> bool:
    fields = ("type", "name", "target", "emulated", "on_host")
    return all(getattr(run.device, name) == getattr(timings.device, name) for name in fields)


def _add_reproducers(members: dict[str, bytes], run: Run, folder: Path) -> None:
    """As many as are there and fit, in the order of the run. Verification names the others."""
    # The margin is for the index and the archive's own bookkeeping.
    room = archive.LARGEST_ARCHIVE - archive.LARGEST_TEXT - sum(map(len, members.values()))
    for names in reproducers(run):
        paths = {name: folder / name for name in names}
        # A link could bring a private file into an archive that is then published.
        present = all(p.is_file() and p.resolve() == folder.resolve() / n for n, p in paths.items())
        size = sum(path.stat().st_size for path in paths.values()) if present else 0
        if present and size <= room and len(members) + len(names) < archive.MOST_MEMBERS:
            members |= {n: files.read_bytes(p, archive.largest(n)) for n, p in paths.items()}
            room -= size


def pack(folder: Path, out: Path) -> None:
    if not (folder / RUN).is_file():
        raise CommandError(f"{folder} holds no {RUN}. Name the --out folder of `greenproof run`.")
    if out.exists() and not (out.is_file() and (zipfile.is_zipfile(out) or not out.stat().st_size)):
        raise CommandError(f"{out} exists, and is not an archive. Give --out a new file's name.")
    run = results.read_run(folder / RUN)
    members = {RUN: files.encoded(files.to_json(run))}
    if timed := (folder / TIMINGS).exists():
        members[TIMINGS] = files.read_bytes(folder / TIMINGS, archive.LARGEST_TEXT)
        timings = files.parse_record(
            Timings, members[TIMINGS], f"{folder / TIMINGS}", record.SCHEMA
        )
        if not same_device(run, timings):
            raise CommandError(
                f"{folder / TIMINGS} is from {timings.device.target} ({timings.device.name}), and "
                f"the run from {run.device.target} ({run.device.name}). Run `greenproof bench` on "
                "the run's device, or remove the file."
            )
    members |= derived(run, timed)
    if large := [name for name, content in members.items() if len(content) > archive.LARGEST_TEXT]:
        raise CommandError(f"{large[0]} is too large for a submission. Produce the run again.")
    _add_reproducers(members, run, folder)
    index = Index(
        packed_by=Suite(greenproof.__version__, code=fingerprints.code()),
        sha256={name: checksum(content) for name, content in members.items()},
    )
    archive.write(out, {INDEX: files.encoded(files.to_json(index))} | members)
