"""A shadow's claim on its folder, the folders of a job's ranks, and the storing of a result."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from greenproof.records import jobs, reproducers, run_folder, runs, shadows
from greenproof.records.run_folder import REPRODUCERS, SHADOWS_PREFIX
from greenproof.records.shadows import FILE, RANKS, Gap, Reproducer, Shadowed
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import note

PART = re.compile(r"(rank|process|process-id)-\d+")  # the name of a subfolder with one's result
_LOCK = ".shadow-lock"
_SKEW = 30  # seconds, between the clocks of a job's machines, and their starts
_START_PATIENCE = 90  # seconds; NFS may cache a folder's listing for 60


def of_rank(out: Path, index: int) -> Path:
    return out / f"rank-{index}"


def _by_number(folder: Path) -> tuple[int, str]:
    return len(folder.name), folder.name


def rank_folders(out: Path) -> list[Path]:
    return sorted((each for each in out.glob("rank-[0-9]*") if not each.is_file()), key=_by_number)


def unstarted(out: Path) -> list[Path]:
    """The folders of ranks that have set an earlier result aside, and stored none."""
    empty = (each for each in rank_folders(out) if not (each / FILE).exists())
    return [each for each in empty if run_folder.kept(each, FILE)]


def _is_a_childs(folder: Path) -> bool:
    """Of a process that a shadow followed, and whose result that shadow's holds too."""
    return (folder / FILE).exists() and bool(shadows.read(folder / FILE).part_of)


def is_a_part(folder: Path) -> bool:
    """Of the job in its parent. A user may have named a folder process-1."""
    is_named_so = bool(PART.fullmatch(folder.name))
    return is_named_so and (_is_a_childs(folder) or folder in ranks(folder.parent))


def _subfolders(out: Path, kind: str) -> dict[Path, Shadowed]:
    found = (path.parent for path in out.glob(f"{kind}-[0-9]*/{FILE}"))
    return {folder: shadows.read(folder / FILE) for folder in sorted(found, key=_by_number)}


def ranks(out: Path) -> dict[Path, Shadowed]:
    """Of a job whose launcher started a shadow for each."""
    own = (each for each in rank_folders(out) if not _is_a_childs(each))
    return {folder: record for folder in own if (record := whole(folder))}


def _with_its_parts(folder: Path, record: Shadowed) -> Shadowed:
    """If the command was killed, nothing has gathered them."""
    running = _subfolders(folder, "process-id").values() if record.ending == "running" else ()
    parts = [each for each in running if each.part_of == record.job and jobs.has_worked(each)]
    return jobs.combined(record, jobs.named(parts)) if parts else record


def gather_a_killed_job(out: Path) -> None:
    """So that its children's findings are kept with it, when the next job takes the folder."""
    with suppress(CommandError):  # there is none, or it is not ours
        own = shadows.read(out / FILE)
        if (whole := _with_its_parts(out, own)) is not own:
            files.write_atomically(out / FILE, files.to_json(replace(whole, ending="crashed")))


def _own(out: Path) -> dict[Path, Shadowed]:
    return {out: _with_its_parts(out, shadows.read(out / FILE))} if (out / FILE).exists() else {}


def results(out: Path) -> dict[Path, Shadowed]:
    return _own(out) | {at: each for rank in ranks(out) for at, each in results(rank).items()}


def whole(out: Path) -> Shadowed | None:
    """The folder's results as one."""
    of_ranks = ranks(out)
    found = _own(out) | of_ranks
    if not of_ranks:
        if out in found and unstarted(out):
            found[out].unseen.append(Gap(RANKS, "no rank of the last job has started"))
        return found.get(out)
    parts = {folder.name.replace("-", " "): each for folder, each in of_ranks.items()}
    first = found.get(out) or replace(next(iter(parts.values())), rank=None)
    record = jobs.combined(first, parts, with_main=out in found)
    endings = (each.ending for each in of_ranks.values() if each.ending != "finished")
    record.ending = next(endings, record.ending)  # each rank is the program, and no mere child
    record.keep_calls = any(each.keep_calls for each in found.values())
    accepted = (set(each.allow_unjudged) for each in found.values())
    record.allow_unjudged = sorted(set.intersection(*accepted) - {RANKS})
    if why := why_not_one_job([*of_ranks.values()]) or (unstarted(out) and "a rank did not start"):
        record.unseen.append(Gap(RANKS, f"the folder does not hold one whole job: {why}"))
    for name, each in ({jobs.MAIN: first} | parts if out in found else parts).items():
        if not each.total("judged"):
            record.unseen.append(Gap(RANKS, f"nothing was judged in {name}"))
    return record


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


def note_missing_ranks(out: Path) -> Iterator[Exit]:
    for each in unstarted(out):
        note(f"greenproof: the last shadow in {each} did not start. Repeat it.")
        yield Exit.INCOMPLETE
    if (found := ranks(out)) and (why := why_not_one_job([*found.values()])):
        note(f"greenproof: {out} does not hold one whole job: {why}. Run it with a new --out.")
        yield Exit.INCOMPLETE
    for each in rank_folders(out):
        yield from note_missing_ranks(each)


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
