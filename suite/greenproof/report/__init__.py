"""REPORT.md with its plots and pages, as a function of the results folder alone."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from greenproof.records import history, run_folder, waivers
from greenproof.records.runs import EXIT_CODES, REFERENCE_SUBJECT, Run
from greenproof.records.supersession import Result
from greenproof.records.timings import Timings
from greenproof.report import page, plot, store
from greenproof.report.annex import Annex
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import listed, printable, say

# Release 0.2 put it below the title.
_SIGNATURE = re.compile(rb"(<!-- |# greenproof.*\s+)Written by `?greenproof report`? from the")


def _require_folder(results: Path) -> None:
    if not results.is_dir():
        raise CommandError(
            f"there is no folder {results}. Pass --results DIR, or --add a run's folder."
        )


def _rendered(stored: store.Results, out: Path) -> dict[Path, str]:
    """The page comes last, so that it never names a file that is not there yet."""
    text = page.render(stored, annex := Annex(out.name))
    return {out.parent / name: content for name, content in annex.files.items()} | {out: text}


def _is_ours(path: Path) -> bool:
    content = path.read_bytes()
    return content.startswith(plot.OPENING.encode()) or bool(
        _SIGNATURE.match(content.removeprefix(BOM_UTF8))
    )


def _require_replaceable(paths: Iterable[Path]) -> None:
    for path in paths:
        files.refuse_a_link(path)
        if path.exists() and (not path.is_file() or (path.stat().st_size and not _is_ours(path))):
            raise CommandError(
                f"{path} was not written by `greenproof report`, and would be replaced. Move it, "
                "or give --out another name."
            )


def _linked(out: Path) -> list[Path]:
    """The plots and pages of the report that is there now. A user's copy of one is not linked."""
    text = out.read_text("utf-8", "replace") if out.is_file() else ""
    found = (each for name in Annex(out.name).folders for each in out.parent.glob(f"{name}/*"))
    return [p for p in found if f"({p.parent.name}/{p.name})" in text and _is_ours(p)]


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") == files.encoded(text)


def write(results: Path, out: Path, add: Sequence[Path] = ()) -> list[Result]:
    """Returns what was given. All is read before any is written, so damage changes nothing."""
    if out.is_dir():
        raise CommandError(f"{out} is a folder. Give --out a file's name, such as REPORT.md.")
    if not add:
        _require_folder(results)
    given = store.prepare(add)
    with files.locked(results):  # or a report of fewer results could be written last
        incoming = store.without_outdated(results, given)
        outgoing = store.superseded(results, incoming)
        rendered = _rendered(store.load(results, incoming, outgoing), out)
        _require_replaceable(rendered)
        stale = set(_linked(out)) - rendered.keys()
        for name, record in incoming.items():
            run_folder.back_up_foreign(results / name)
            done = "Replaced" if (results / name).exists() else "Added"
            files.write_atomically(results / name, files.to_json(record))
            say(printable(f"{done} {results / name}."))
        for path in (results / name for name in outgoing):
            path.unlink()
            with suppress(OSError):  # it holds something else
                path.parent.rmdir()
            say(printable(f"Removed {path}, a partial result whose work has been repeated."))
        for path, text in rendered.items():
            if not _holds(path, text):
                files.write_atomically(path, text)
        for path in stale:
            path.unlink()
    return list(given.values())


def is_current(results: Path, out: Path) -> bool:
    _require_folder(results)
    return all(_holds(*each) for each in _rendered(store.load(results), out).items())


def require(targets: Sequence[str], results: Sequence[Result]) -> None:
    """Every run of greenfit on these targets must be conformant, and each needs the core's."""
    wanted = dict.fromkeys(targets)
    runs = (each for each in results if isinstance(each, Run))
    judged = [r for r in runs if r.subject == REFERENCE_SUBJECT and r.device.target in wanted]
    codes = [EXIT_CODES[run.verdict] for run in judged]
    faults = [
        f"{r.device.target} is {r.verdict} in the {r.covers} suite"
        for r in judged
        if EXIT_CODES[r.verdict]
    ]
    for timings in (each for each in results if isinstance(each, Timings)):
        if timings.faults and timings.device.target in wanted:
            codes.append(Exit.NOT_CONFORMANT)
            faults.append(listed(f"{timings.device.target} failed when timed", timings.faults))
        elif timings.partial and timings.device.target in wanted:
            faults.append(f"the timings of {timings.device.target} were cut short")
    for run in judged:
        if lapsed := [each.check for each in waivers.lapsed(run, history.now().date())]:
            faults.append(
                listed(f"{run.device.target} has waivers that have expired since", lapsed)
            )
    present = {run.device.target for run in judged if run.covers == "core"}
    faults += [
        f"{target} has no result of the core suite" for target in wanted if target not in present
    ]
    if faults:
        raise CommandError(
            f"of the required targets, {', '.join(faults)}. See the log of that job.",
            Exit.NOT_CONFORMANT if Exit.NOT_CONFORMANT in codes else Exit.INCOMPLETE,
        )
