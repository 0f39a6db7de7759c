"""A shadow's claim on its folder, the folders of a job's ranks, and the storing of a result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from greenproof.records import reproducers, run_folder, runs
from greenproof.records.run_folder import REPRODUCERS, SHADOWS_PREFIX
from greenproof.records.shadows import FILE, Reproducer, Shadowed
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note

_LOCK = ".shadow-lock"
_SKEW = 30  # seconds, between the clocks of a job's machines, and their starts


def of_rank(out: Path, index: int) -> Path:
    return out / f"rank-{index}"


def rank_folders(out: Path) -> list[Path]:
    found = (path.parent for path in out.glob(f"rank-[0-9]*/{FILE}"))
    return sorted(found, key=lambda folder: (len(folder.name), folder.name))


def why_not_one_job(ranks: Sequence[Shadowed]) -> str | None:
    """A folder that is used again still holds the result of any rank that did not start."""
    if len({(each.program, each.rank and each.rank.world_size) for each in ranks}) > 1:
        return "its ranks ran different programs, or in jobs of different sizes"
    try:
        starts = [datetime.strptime(each.date, runs.DATE) for each in ranks]
    except ValueError:
        return "a rank's date is no date"
    leads = ((max(starts) - start).total_seconds() for start in starts)
    if any(lead > each.seconds + _SKEW for lead, each in zip(leads, ranks, strict=True)):
        return "its ranks did not run at the same time"
    indices, size = {each.rank.index for each in ranks if each.rank}, ranks[0].rank
    absent = next((i for i in range(size.world_size if size else 0) if i not in indices), None)
    return None if absent is None else f"it has no result of rank {absent}"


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


def wait_for_other_ranks(out: Path) -> None:
    for lock in out.glob(f"rank-[0-9]*/{_LOCK}"):
        with suppress(FileNotFoundError), claimed(lock.parent, wait=True):
            pass


def publish(record: Shadowed, scratch: Path, out: Path) -> bool:
    """Stores the record, with those of the reproducers in `scratch` that show their fault.

    Returns whether Ctrl-C cut their trial short.
    """
    drafts = [(op, op.reproducer) for op in record.ops if op.reproducer]
    # A shadow that is entered again has stored some already.
    new = [(op, draft) for op, draft in drafts if (scratch / draft.script).exists()]
    shown, was_interrupted = reproducers.first_that_fail(
        [[scratch / draft.script] for _, draft in new]
    )
    beside: dict[str, bytes | Path] = {}
    for op, draft in new:
        script, op.reproducer = scratch / draft.script, None
        if script in shown:
            name = f"{REPRODUCERS}/{SHADOWS_PREFIX}{script.stem}"
            beside |= {name + suffix: script.with_suffix(suffix) for suffix in (".npz", ".py")}
            op.reproducer = Reproducer(f"{name}.py", draft.call, draft.where)
    run_folder.store(record, out, FILE, beside)
    for path in run_folder.kept(out, FILE):
        note(f"Note: an earlier result is kept in {path.parent}.")
    return was_interrupted
