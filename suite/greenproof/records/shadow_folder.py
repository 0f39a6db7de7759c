"""A shadow's claim on its folder, and the storing of its result there."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from greenproof.records import reproducers, run_folder, shadows
from greenproof.records.run_folder import REPRODUCERS, SHADOWS_PREFIX
from greenproof.records.shadow_results import PART, of_rank, with_its_parts
from greenproof.records.shadows import FILE, Reproducer, Shadowed
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note

_LOCK = ".shadow-lock"
_START_PATIENCE = 90  # seconds; NFS may cache a folder's listing for 60


def gather_a_killed_job(out: Path) -> None:
    """So that its children's findings are kept with it, when the next job takes the folder."""
    with suppress(CommandError):  # there is none, or it is not ours
        own = shadows.read(out / FILE)
        if (whole := with_its_parts(out, own)) is not own:
            files.write_atomically(out / FILE, files.to_json(replace(whole, ending="crashed")))


@contextmanager
def claimed(out: Path, *, wait: bool = False) -> Iterator[None]:
    """For as long as a program runs, since two shadows would write over each other."""
    try:
        with run_folder.writable(out), files.locked(out / _LOCK, wait=wait):
            try:
                yield
            finally:
                with suppress(OSError):
                    (out / _LOCK).rmdir()
    except files.Busy:
        raise CommandError(
            f"another shadow is storing its result in {out}. Give each its own folder with --out."
        ) from None


def is_shared(out: Path, ranks: int) -> bool:
    """By all of them. Each holds its subfolder's lock while its program runs."""
    deadline, awaited = time.monotonic() + _START_PATIENCE, set(range(ranks))
    while awaited := {index for index in awaited if not (of_rank(out, index) / _LOCK).exists()}:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def wait_for_other_ranks(out: Path) -> None:
    for lock in out.glob(f"rank-[0-9]*/{_LOCK}"):
        with suppress(FileNotFoundError), claimed(lock.parent, wait=True):
            pass


def confirm_reproducers(record: Shadowed, scratch: Path) -> bool:
    """Keeps those of the drafts in `scratch` that show their fault in a fresh process.

    Returns whether Ctrl-C cut their trial short.
    """
    drafts = [(op, op.reproducer) for op in record.ops if op.reproducer]
    # A shadow that is entered again has stored some already.
    new = [(op, draft) for op, draft in drafts if (scratch / draft.script).exists()]
    shown, was_interrupted = reproducers.first_that_fail(
        [[scratch / draft.script] for _, draft in new]
    )
    for op, draft in new:
        script, op.reproducer = scratch / draft.script, None
        if script in shown:
            name = f"{REPRODUCERS}/{SHADOWS_PREFIX}{script.name}"
            (scratch / REPRODUCERS).mkdir(exist_ok=True)
            for suffix in ".npz", ".py":
                script.with_suffix(suffix).replace((scratch / name).with_suffix(suffix))
            op.reproducer = Reproducer(name, draft.call, draft.where)
    return was_interrupted


def publish(record: Shadowed, sources: Sequence[Path], out: Path) -> None:
    """`sources` are the folders that hold its reproducers and kept calls."""
    beside = {k: v for each in sources for k, v in run_folder.cited_in(each, record).items()}
    run_folder.store(record, out, FILE, {**beside})
    for path in () if record.part_of else run_folder.kept(out, FILE):
        note(f"Note: an earlier result is kept in {path.parent}.")


def remove_earlier_parts(record: Shadowed, out: Path) -> None:
    """Those of the job that this one has replaced. They may hold its program's tensors."""
    if record.partial:  # which replaces nothing
        return
    spared = {None, record.job}
    for path in run_folder.kept(out, FILE):
        with suppress(CommandError):
            spared.add(shadows.read(path).job)
    for path in [*out.glob(f"*/{FILE}")]:
        with suppress(CommandError):  # a file that is not ours
            part = shadows.read(path) if PART.fullmatch(path.parent.name) else None
            if part and part.part_of not in spared:
                run_folder.withdraw(path.parent, FILE, *run_folder.cited_in(path.parent, part))
