"""`greenproof pack`, which replaces no archive that holds more than the new one."""

from itertools import chain
from pathlib import Path

from greenproof.records import receipt, runs, shadow_results, shadows, supersession
from greenproof.records.runs import Run
from greenproof.records.shadows import Shadowed
from greenproof.records.timings import Timings, parse_timings
from greenproof.submission import archive, contents, verification
from greenproof.submission.contents import INDEX, RUN, SCHEMA, TIMINGS, Checksums
from greenproof.submission.verification import Verification
from greenproof.support import files
from greenproof.support.errors import CommandError


def _end(result: Run | Shadowed) -> str:
    return result.end if isinstance(result, Run) else result.date


def _loses_timings(new: Timings | None, members: dict[str, bytes]) -> bool:
    if TIMINGS not in members:
        return False
    earlier = parse_timings(members[TIMINGS], TIMINGS)
    return not new or new.date < earlier.date or not supersession.repeats(new, earlier)


def _require_replaceable(
    out: Path, new: dict[str, bytes], found: Verification, folder: Path
) -> None:
    """A checkpoint of torch's is a ZIP file too."""
    if not out.exists() or (out.is_file() and not out.stat().st_size):
        return
    try:
        members = archive.read(out)
        index = files.parse_record(Checksums, members.get(INDEX, b""), INDEX, SCHEMA)
        earlier = contents.result_in(members, out)
    except CommandError:
        raise CommandError(
            f"{out} exists, and is not an archive that `pack` wrote. Give --out a new file's name."
        ) from None
    if any(verification.checksum_faults(index, members, INDEX)):
        raise CommandError(f"{out} was changed after it was packed. Give --out a new name.")
    if type(result := found.result) is not type(earlier):
        raise CommandError(f"{out} holds another kind of result. Give --out a new name.")
    if _loses_timings(found.timings, members) or not supersession.repeats(result, earlier):
        raise CommandError(
            f"{out} holds a result that this one does not repeat. Give --out a new name."
        )
    if result.date < earlier.date or _end(result) < _end(earlier):
        raise CommandError(f"{out} holds a later result. Give --out a new name.")
    is_the_same = (result.date, _end(result)) == (earlier.date, _end(earlier))
    attached = chain(*contents.reproducers(result), contents.calls(result)) if is_the_same else ()
    if lost := [name for name in attached if members.get(name) not in (None, new.get(name))]:
        raise CommandError(
            f"{out} holds {lost[0]}, which is missing or changed in {folder}. "
            "Give --out a new name."
        )
    if objections := found.objections:
        raise CommandError(
            f"{out} was kept, as the result in {folder} would be rejected: {objections[0]}. "
            "Restore that result, or give --out a new name."
        )


def pack(folder: Path, out: Path) -> Verification:
    """Of a folder that holds a run and a shadow's result, the run."""
    if receipt.is_stale(folder / RUN):
        raise CommandError(f"the last job left no new {folder / RUN}. Repeat that job.")
    if (folder / RUN).is_file():
        members = contents.members_of(runs.parse_run(folder / RUN), folder)
    elif record := shadow_results.whole(folder):
        members = contents.members_of_a_shadow(record, folder)
    else:
        raise CommandError(
            f"{folder} holds no {RUN} and no {shadows.FILE}. Name the --out folder of "
            "`greenproof run` or `greenproof shadow`."
        )
    found = verification.of_members(members, str(folder))
    _require_replaceable(out, members, found, folder)
    archive.write(out, members)
    return found
