"""Puts a shadow's result into its folder, so that no other shadow's result is lost."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenproof.records import reproducers, run_folder, shadows
from greenproof.records.run_folder import REPRODUCERS
from greenproof.records.shadows import FILE, Reproducer, Shadowed
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import note, slug

EARLIER = "earlier-shadows"
_LOCK = ".shadow-lock"
_PREFIX = "shadow-"  # so that a run in the same folder does not take a reproducer for its own
_OUR_REPRODUCER = re.compile(rf"{REPRODUCERS}/{_PREFIX}\w+-[0-9a-f]{{8}}\.py")


def of_rank(out: Path, index: int) -> Path:
    return out / f"rank-{index}"


def rank_folders(out: Path) -> list[Path]:
    found = (path.parent for path in out.glob(f"rank-[0-9]*/{FILE}"))
    return sorted(found, key=lambda folder: (len(folder.name), folder.name))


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


def _scripts(record: Shadowed) -> set[str]:
    named = (op.reproducer.script for op in record.ops if op.reproducer)
    return set(filter(_OUR_REPRODUCER.fullmatch, named))


def _copy_reproducer(script: Path, copy: Path) -> None:
    for suffix in (".npz", ".py"):
        files.write_atomically(copy.with_suffix(suffix), script.with_suffix(suffix).read_bytes())


def keep_earlier(out: Path) -> None:
    """Copies the result that is about to be replaced, if it was whole or had found something."""
    if not (out / FILE).is_file():
        return
    content, date, scripts = (out / FILE).read_bytes(), "unreadable", set[str]()
    with suppress(CommandError):  # then it may be a later release's, or not ours at all
        record = shadows.read(out / FILE)
        has_findings = record.nonfinite or record.having("wrong") or record.having("imprecise")
        if not (record.is_whole or has_findings):
            return
        date, scripts = slug(record.date), _scripts(record)
    kept = out / EARLIER / f"{date}-{hashlib.sha256(content).hexdigest()[:8]}"
    for script in scripts:
        with suppress(FileNotFoundError):
            _copy_reproducer(out / script, kept / script)
    files.write_atomically(kept / FILE, content)


def _remove_earlier(out: Path, in_use: set[str]) -> None:
    """Only the files that their records name."""
    for path in out.glob(f"{EARLIER}/*/{FILE}"):
        with suppress(CommandError, OSError):
            for script in _scripts(shadows.read(path)):
                reproducers.remove(path.parent / script)
                if script not in in_use:
                    reproducers.remove(out / script)
            path.unlink()
        for folder in path.parent / REPRODUCERS, path.parent, out / EARLIER:
            with suppress(OSError):
                folder.rmdir()


def publish(record: Shadowed, scratch: Path, out: Path) -> None:
    """Stores the record, with those of the reproducers in `scratch` that show their fault."""
    drafts = [(op, op.reproducer) for op in record.ops if op.reproducer]
    drafts = [(op, draft) for op, draft in drafts if (scratch / draft.script).exists()]
    shown = reproducers.first_that_fail([[scratch / draft.script] for _, draft in drafts])
    for op, draft in drafts:
        script, op.reproducer = scratch / draft.script, None
        if script in shown:
            name = f"{REPRODUCERS}/{_PREFIX}{script.name}"
            _copy_reproducer(script, out / name)
            op.reproducer = Reproducer(name, draft.call, draft.where)
    shadows.write(record, out)
    if record.is_whole:
        _remove_earlier(out, _scripts(record))
    elif (out / EARLIER).exists():
        note(f"Note: until a program finishes here, earlier results are kept in {out / EARLIER}.")
