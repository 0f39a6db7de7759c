"""`rejudge`."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from greenproof import submission
from greenproof.records import (
    audit,
    kept_calls,
    run_folder,
    runs,
    shadow_results,
    shadows,
    strays,
    unreached,
)
from greenproof.records.runs import Run
from greenproof.records.shadows import Shadowed
from greenproof.run import rejudging
from greenproof.run.rejudging import Rejudged
from greenproof.support import files, kinds
from greenproof.support.commands import AddCommand, Arguments, path
from greenproof.support.errors import CommandError, Exit, worst_of
from greenproof.support.text import as_lines, highlighted, listed, printable, say, shortened

_CODES = {"right": Exit.CONFORMANT, "wrong": Exit.NOT_CONFORMANT}
_EXIT_CODES = """

exit codes:
  the result's own, if its calls bear it out
  1 a call contradicts it   2 unreadable   4 a call could not be judged, or none was kept"""


def _of_one_call(file: Path) -> int:
    content = files.read_bytes(file, kept_calls.LARGEST)
    if found := kinds.of(content[: files.LARGEST_FILE]):
        raise kinds.refusal(file, found, "a folder, a submission or a recording")
    if kept_calls.NAME.fullmatch(file.name) and not kept_calls.is_intact(file.name, content):
        raise CommandError(f"{file} was altered, or is damaged. Ask for it again.")
    with rejudging.Judge() as judge:
        answer = judge(file)
    say(printable(f"The call is {answer.status}, by the limits of the ops suite: {answer.detail}"))
    if answer.status == "imprecise":
        say("The core suite may fail such a call. Name its result's folder for a verdict.")
    return _CODES.get(answer.status, Exit.INCOMPLETE)


def _report(place: Path, result: Run | Shadowed, found: Rejudged, *, whole: bool) -> int:
    objections = [*dict.fromkeys([*found.objections, *audit.objections_to(result)])]
    stated = result.verdict if isinstance(result, Run) else shadows.verdict(result)
    code: int = runs.EXIT_CODES[stated]
    lines = []
    for status in "imprecise", "wrong":
        rows = [
            f"{name}: {answer.detail} ({call.path})"
            for name, (call, answer) in found.findings.items()
            if answer.status == status
        ]
        lines += ["", status.capitalize(), *shortened(rows, "--all", whole=whole)] * bool(rows)
    for heading, rows in ("Flags", [*found.flags()]), ("Contradictions", objections):
        lines += ["", heading, *shortened(rows, "--all", whole=whole)] * bool(rows)
    if objections:
        ending, code = "CONTRADICTED: the result is not borne out", Exit.NOT_CONFORMANT
    elif found.gaps or not found.judged:
        ending = "INCOMPLETE: " + (
            "some calls were not judged" if found.gaps else "repeat it with --keep-calls"
        )
        code = worst_of([code, Exit.INCOMPLETE])
    else:
        ending = f"AGREES with the result, which is {stated}"
    lines += ["", f"Calls in {place}: {found.summary()}"]
    say(f"{as_lines(lines)}\n{highlighted(ending, good=not code)}")
    return code


def _results(folder: Path) -> Iterator[tuple[Path, Run | Shadowed]]:
    for each in folder, *run_folder.further_suites(folder).values():
        if (each / run_folder.RUN).exists():  # not `read_run`, which refuses a false verdict
            yield each, files.read_record(Run, each / run_folder.RUN, runs.SCHEMA)
    yield from shadow_results.results(folder).items()


def _rejudge(arguments: Arguments) -> int:
    given: Path = arguments.result
    if given.is_dir():
        codes = [
            _report(at, one, rejudging.rejudge(one, rejudging.in_folder(at)), whole=arguments.all)
            for at, one in _results(given)
        ]
        if not codes:
            raise CommandError(f"{given} holds no result. Name the --out folder of run or shadow.")
        codes += shadow_results.note_missing_ranks(given)
        return worst_of([*codes, unreached.note(given), strays.note(given)])
    with given.open("rb") as file:
        is_packed = zipfile.is_zipfile(file) and file.seek(0) == 0 and kinds.of(file.read(100))
    if not is_packed:
        return _of_one_call(given)
    found = submission.verify(given)
    found.calls.objections = found.objections
    code = _report(given, found.result, found.calls, whole=arguments.all)
    if faults := found.timings and found.timings.faults:
        say(highlighted(printable(listed("Wrong or failed when timed", faults)), good=False))
    return Exit.NOT_CONFORMANT if faults else code


def register(command: AddCommand) -> None:
    purpose = "judge a result's kept calls again, with no device"
    parser = command("rejudge", _rejudge, purpose, "greenproof-run", "acme.zip")
    parser.epilog = f"{parser.epilog}{_EXIT_CODES}"
    what = "the --out folder of run or shadow, a submission, or one recording"
    parser.add_argument("result", metavar="DIR", type=path, help=what)
    parser.add_argument("--all", action="store_true", help="list every finding")
