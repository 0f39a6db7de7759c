"""`greenproof verify`: from an archive of unknown origin to an exit code and its reasons."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from greenproof.records import audit, provenance, runs, shadow_summary, shadows, terminal, view
from greenproof.records.runs import Run
from greenproof.records.shadows import Shadowed
from greenproof.records.timings import Timings, parse_timings
from greenproof.run import rejudging
from greenproof.run.rejudging import Rejudged
from greenproof.submission import archive, contents, flags
from greenproof.submission.contents import INDEX, PAGE, RUN, TIMINGS, WAIVERS, Checksums
from greenproof.support import files, kinds
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import as_lines, counted, highlighted, listed


@dataclass
class Verification:
    result: Run | Shadowed
    timings: Timings | None
    objections: list[str]  # signs of damage or editing
    flags: list[str]  # beyond the caveats of the run itself
    members: list[str]
    calls: Rejudged

    @property
    def run(self) -> Run:
        if isinstance(self.result, Shadowed):
            raise CommandError(
                "the archive holds the result of a shadow, and this needs a run. `greenproof "
                "verify`, `rejudge` and `compare` take it as it is."
            )
        return self.result

    @property
    def verdict(self) -> runs.Verdict:
        return self.result.verdict if isinstance(self.result, Run) else shadows.verdict(self.result)

    @property
    def reasons(self) -> list[str]:
        """Why it is not accepted."""
        if self.objections:
            return self.objections
        faults = self.timings.faults if self.timings else []
        timed = [listed("wrong or failed when timed", faults)] if faults else []
        if runs.EXIT_CODES[self.verdict] == Exit.CONFORMANT:
            return timed
        if isinstance(self.result, Shadowed):
            return [f"the verdict is {self.verdict}"]
        causes = view.of(self.run).failing
        missing = sorted({str(c.cause) for c in self.run.checks if c.missing and c.failed})
        return [
            f"the verdict is {self.run.verdict}",
            *([listed("failures", causes)] if causes else []),
            *([listed("missing ops", missing)] if missing else []),
            *timed,
        ]

    @property
    def code(self) -> Exit:
        return Exit.NOT_CONFORMANT if self.reasons else Exit.CONFORMANT

    def page(self) -> str:
        return contents.page_of(self.run, self.timings, self.members, self.flags)

    def _of_the_run(self) -> Iterator[str]:
        run, shown = self.run, view.of(self.run)
        yield f"Device: {shown.device}"
        yield (
            f"Run: {run.date[:10]}, specification {run.specification}, {run.profile} profile, "
            f"greenproof {run.suite.version}, torch {run.environment.get('torch')}"
        )
        yield f"Checks: {shown.tally}, of {shown.covers}"
        yield f"Calls: {self.calls.summary()}"
        yield f"Timings: {'included, and taken on trust' if self.timings else 'none'}"
        yield from () if self.objections else terminal.waiver_lines(run)

    def _of_the_shadow(self, record: Shadowed) -> Iterator[str]:
        yield f"Device: {view.describe_device(record.device)}"
        yield (
            f"Shadow: {record.date[:10]}, of {record.program or 'a block of code'}, "
            f"greenproof {record.suite.version}, torch {record.torch}"
        )
        yield f"Ops: {shadow_summary.tally(record)}"
        yield f"Calls: {self.calls.summary()}"
        yield from shadow_summary.finding_lines(record, None)

    def render(self) -> str:
        if isinstance(result := self.result, Run):
            lines, caveats = [*self._of_the_run()], view.of(result).caveats
            scope = f", for the {result.covers} suite"
        else:
            lines, caveats = [*self._of_the_shadow(result)], [*shadow_summary.caveats(result)]
            scope = ", for one shadowed program"
        caveats += self.flags
        for heading, items in (("Flags", caveats), ("Reasons", self.reasons)):
            lines += ["", heading, *(f"  {item}" for item in items)] if items else []
        if self.objections:
            ending = "REJECTED: the submission is damaged, or was edited"
        elif self.reasons:
            ending = f"NOT ACCEPTED: the submission is intact, and its run is {self.verdict}{scope}"
            ending += ". Timed work failed" if self.timings and self.timings.faults else ""
        else:
            labels = dict.fromkeys(flag.partition(":")[0].lower() for flag in caveats)
            ending = f"VERIFIED: {self.verdict}" + (f" ({', '.join(labels)})" if labels else "")
            ending += scope
        return f"{as_lines(lines)}\n\n{highlighted(ending, good=not self.reasons)}"


def checksum_faults(index: Checksums, members: dict[str, bytes], own_name: str) -> Iterator[str]:
    found = {name: contents.checksum(each) for name, each in members.items() if name != own_name}
    for what, names in (
        ("a bad checksum", [n for n in found if index.sha256.get(n, found[n]) != found[n]]),
        ("listed, and missing", [name for name in index.sha256 if name not in found]),
        ("not listed in the checksums", [name for name in found if name not in index.sha256]),
    ):
        if names:
            yield listed(what, names)


def _compare_members(found: Verification, index: Checksums, members: dict[str, bytes]) -> None:
    run = found.result
    reproducers = {name for names in contents.reproducers(run) for name in names}
    own = {RUN, TIMINGS, PAGE, WAIVERS} if isinstance(run, Run) else {shadows.FILE}
    if strays := sorted(members.keys() - {INDEX, *own, *reproducers, *contents.calls(run)}):
        found.objections.append(listed("no part of a submission", strays))
    if absent := sorted(reproducers - members.keys()):
        found.flags.append(listed("REPRODUCERS LEFT OUT", absent))
    if isinstance(run, Shadowed):
        return
    if found.timings and not contents.same_device(run, found.timings):
        found.objections.append("the timings are from another device than the run")
    if found.objections:
        return
    restated = contents.derived(run, found.timings, members)
    for name in (name for name in (PAGE, WAIVERS) if members.get(name) != restated.get(name)):
        if index.packed_by.code == provenance.code_digest():
            found.objections.append(f"{name} does not say what {RUN} says")
        else:  # another revision may word it differently
            remedy = " `greenproof verify --html FILE` writes a true one." if name == PAGE else ""
            found.flags.append(
                f"UNCHECKED COPY: {name} is not what this greenproof makes of {RUN}, so do not "
                f"rely on it.{remedy}"
            )


def verify(path: Path, *, rejudge: bool = True) -> Verification:
    return of_members(archive.read(path), str(path), rejudge=rejudge)


def of_members(members: dict[str, bytes], path: str, *, rejudge: bool = True) -> Verification:
    if kinds.HARDWARE_INDEX in members:
        raise kinds.refusal(path, kinds.HARDWARE, "a submission")
    if INDEX not in members:
        raise CommandError(f"{path} has no {INDEX}. Make a submission with `greenproof pack`.")
    index = files.parse_record(Checksums, members[INDEX], f"{INDEX} in {path}", contents.SCHEMA)
    objections = list(checksum_faults(index, members, INDEX))
    try:
        result, timings = contents.result_in(members, path), None
        of_the_result = audit.objections_to(result)
        if TIMINGS in members:
            timings = parse_timings(members[TIMINGS], f"{TIMINGS} in {path}")
    except CommandError:
        if objections:  # which is then the cause
            raise refusal(path, objections) from None
        raise
    noted: list[str] = []
    if isinstance(result, Run):
        noted += *flags.of_the_timings(result, timings), *flags.verifier_dependent(result)
    calls = Rejudged("check", 0)
    found = Verification(result, timings, objections + of_the_result, noted, [*members], calls)
    _compare_members(found, index, members)
    if rejudge and not found.objections:
        found.calls = rejudging.rejudge(result, members.get)
        found.objections += found.calls.objections
        found.flags += found.calls.flags()
    return found


def refusal(path: object, reasons: list[str]) -> CommandError:
    return CommandError(f"{path} is not accepted: {'; '.join(reasons)}.", Exit.NOT_CONFORMANT)


def accepted(path: Path) -> Verification:
    """A submission's `run` and `timings`, or a CommandError with verify's reasons and exit code."""
    found = verify(path)
    if found.reasons:
        raise refusal(path, found.reasons)
    return found


def publishable(path: Path) -> Verification:
    """As `accepted`, but the verdict need not be a pass."""
    found = verify(path)
    if found.objections or found.run.verdict == "incomplete":
        raise refusal(path, found.reasons)
    if found.run.partial:
        raise refusal(path, [f"{counted(len(found.run.not_run), 'check')} did not run"])
    return found
