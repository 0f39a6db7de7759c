"""The committed digests of the CPU branch, and the child process that computes today's."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from greenproof.records import provenance
from greenproof.support import files, processes
from greenproof.support.errors import CommandError, Exit

STORE = Path(__file__).with_name("digests.json")
SCHEMA = 1
TIMEOUT = 1800  # seconds; enough for an emulated CPU

# Under these, results do not depend on which x86-64 processor with AVX2 computes them.
# They are read when torch loads, hence the child process.
_PINNED = {"MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_UNPINNED_PREFIXES = ("MKL_", "ATEN_", "ONEDNN_", "DNNL_")
# AdamW asks for the accelerator's stream even for CPU parameters, and a GPU in exclusive mode or a
# vendor's plug-in may refuse a second process.
_NO_ACCELERATORS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}


@dataclass
class BuildDigests:
    key: dict[str, str]
    digests: dict[str, str]
    reason: str = ""
    date: str = ""


@dataclass(kw_only=True)
class Store:
    schema: Literal[1] = 1
    entries: list[BuildDigests]


def pinned_instruction_set() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text(errors="replace").split() if cpuinfo.exists() else []
    return "AVX2" if {"avx2", "fma"} <= set(flags) else "DEFAULT"


def _pinned_environment() -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_UNPINNED_PREFIXES)}
    return kept | _PINNED | {"ATEN_CPU_CAPABILITY": pinned_instruction_set().lower()}


def in_fresh_process(
    subject: str = "greenfit",
    *,
    threads: int | None = None,
    cases: Sequence[str] = (),
    source: str = "subject",
    launcher: Sequence[str] = (),
    timeout: float = TIMEOUT,
) -> BuildDigests:
    """Digests under the pinned profile, or under the caller's own if `threads` is given."""
    environment = dict(os.environ) if threads else _pinned_environment()
    program = processes.python(
        "greenproof.identity.cpu_fits", subject, str(threads or 1), source, *cases
    )
    done = processes.run(
        [*launcher, *program], timeout=timeout, variables=environment | _NO_ACCELERATORS
    )
    answers = [line for line in done.output.splitlines() if line.startswith(b'{"key"')]
    if done.code or not answers:
        reason = done.last_error or "it printed no digests"
        raise CommandError(f"the digest process failed: {reason}", Exit.INCOMPLETE)
    entry: BuildDigests = files.convert(BuildDigests, json.loads(answers[-1]))
    return entry


def _entries(path: Path) -> list[BuildDigests]:
    return files.read_record(Store, path, SCHEMA).entries if path.exists() else []


def own_entries(folder: Path | str | None) -> list[BuildDigests]:
    return _entries(Path(folder, STORE.name)) if folder else []


def committed(key: dict[str, str]) -> BuildDigests | None:
    return next((entry for entry in _entries(STORE) if entry.key == key), None)


def stored(key: dict[str, str], own_folder: Path | str | None) -> BuildDigests | None:
    """A runner's own digests count only for a build that has no committed ones."""
    return committed(key) or next((e for e in own_entries(own_folder) if e.key == key), None)


def differing(fresh: BuildDigests, known: BuildDigests) -> list[str]:
    cases = fresh.digests | known.digests
    return [case for case in cases if fresh.digests.get(case) != known.digests.get(case)]


def describe_key(key: dict[str, str]) -> str:
    return "torch {torch} ({blas}, {instruction_set}) on {system}".format_map(key)


def describe_change(known: BuildDigests, cases: list[str]) -> str:
    return f"the bits changed since {known.date} in {', '.join(cases)}"


def verify(launcher: Sequence[str], own_folder: Path | None, timeout: float) -> tuple[str, Exit]:
    fresh = in_fresh_process(launcher=launcher, timeout=timeout)
    known, build = stored(fresh.key, own_folder), describe_key(fresh.key)
    if known is None:
        remedy = "`greenproof digests --digests DIR --record REASON` keeps your own."
        return f"No digests are committed for {build}. {remedy}", Exit.INCOMPLETE
    if changed := differing(fresh, known):
        return f"The bits changed for {build}: {', '.join(changed)}.", Exit.NOT_CONFORMANT
    return f"All {len(known.digests)} digests hold for {build}.", Exit.CONFORMANT


def held_to_the_baseline(timeout: float = TIMEOUT) -> BuildDigests:
    fresh = in_fresh_process(timeout=timeout)
    if changed := differing(fresh, in_fresh_process(source="baseline", timeout=timeout)):
        raise CommandError(
            f"nothing recorded: the CPU branch differs from the frozen baseline in "
            f"{', '.join(changed)}. Find the cause first.",
            Exit.NOT_CONFORMANT,
        )
    return fresh


def _write(fresh: BuildDigests, reason: str, path: Path) -> str:
    """While its folder is locked."""
    fresh.reason, fresh.date = reason, provenance.now()[:10]
    others = [entry for entry in _entries(path) if entry.key != fresh.key]
    files.write_atomically(path, files.to_json(Store(entries=[*others, fresh])))
    return f"Recorded {len(fresh.digests)} digests for {describe_key(fresh.key)} in {path}."


def record(reason: str, own_folder: Path | None, timeout: float = TIMEOUT) -> str:
    if not reason.strip():
        raise CommandError("--record needs a reason, which is stored beside the digests.")
    fresh = held_to_the_baseline(timeout)
    path = Path(own_folder, STORE.name) if own_folder else STORE
    with files.locked(path.parent):
        return _write(fresh, reason.strip(), path)


def begin(own_folder: Path, *, may_record: bool) -> str:
    """For a run that found none. It is held to any that another run or sitting has since left."""
    fresh = held_to_the_baseline()
    with files.locked(own_folder):
        if known := stored(fresh.key, own_folder):
            if changed := differing(fresh, known):
                raise CommandError(describe_change(known, changed), Exit.NOT_CONFORMANT)
            return f"The digests in {own_folder} hold."
        if may_record:
            return _write(fresh, "The first run on this build.", own_folder / STORE.name)
    return "Note: a shard records no digests. `greenproof digests --record` does."
