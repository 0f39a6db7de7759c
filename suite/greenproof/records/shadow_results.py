"""The results that shadows have left in a folder and in those of its ranks, read as one job."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from greenproof.records import jobs, run_folder, runs, shadows
from greenproof.records.shadows import FILE, RANKS, Gap, Shadowed
from greenproof.support.errors import Exit
from greenproof.support.text import note

PART = re.compile(r"(rank|process|process-id)-\d+")  # the name of a subfolder with one's result
_SKEW = 30  # seconds, between the clocks of a job's machines, and their starts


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


def is_a_part(folder: Path) -> bool:
    """Of the job in its parent. A user may have named a folder process-1."""
    record = whole(folder) if PART.fullmatch(folder.name) else None
    return bool(record and (record.part_of or folder.name.startswith("rank")))


def ranks(out: Path) -> dict[Path, Shadowed]:
    """Of a job whose launcher started a shadow for each. A followed rank is in `out`'s result."""
    found = ((folder, whole(folder)) for folder in rank_folders(out))
    return {folder: record for folder, record in found if record and not record.part_of}


def with_its_parts(folder: Path, record: Shadowed) -> Shadowed:
    """If the command was killed, nothing has gathered them."""
    found = folder.glob(f"process-id-[0-9]*/{FILE}") if record.ending == "running" else ()
    running = map(shadows.read, sorted(found, key=lambda path: _by_number(path.parent)))
    parts = [each for each in running if each.part_of == record.job and jobs.has_worked(each)]
    return jobs.combined(record, jobs.named(parts)) if parts else record


def _own(out: Path) -> dict[Path, Shadowed]:
    return {out: with_its_parts(out, shadows.read(out / FILE))} if (out / FILE).exists() else {}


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
