"""`--baseline`: an exit code that says whether anything got worse, whatever the verdict."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import realpath
from pathlib import Path

from greenproof.records import changes, findings, run_folder, runs, view
from greenproof.records.changes import REGRESSIONS, Change
from greenproof.records.run_folder import RUN
from greenproof.records.runs import Device, Run, SettledNeed
from greenproof.records.timings import Timings, read_timings, timings_in
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import as_lines, counted, highlighted, shortened

_HEADINGS = {
    "new failure": "New failures",
    "newly missing": "Newly missing",
    "error grew": "Errors that grew",
    "fixed": "Fixed",
}


def _model(device: Device) -> tuple[str, str, bool]:
    """Drivers add their own name or version in parentheses, and a new driver is what is tested."""
    return device.target, " ".join(re.sub(r"\(.*?\)", " ", device.name).split()), device.emulated


@dataclass(frozen=True)
class Baseline:
    run: Run
    path: Path

    def refusal(self, difference: str) -> CommandError:
        return CommandError(
            f"the baseline {self.path} is {difference}. Name a baseline that was run alike, or "
            "run once without --baseline to make one."
        )

    def require_settings(self, settings: Settings) -> None:
        """Errors can be compared only on the same inputs."""
        for name in "suite", "subject", "profile", "seed":
            found = getattr(self.run.settings, name)
            if found != (wanted := getattr(settings, name)):
                raise self.refusal(f"of the {name} {found}, and this run is of {wanted}")

    def require_device(self, device: Device) -> None:
        if _model(self.run.device) != _model(device):
            theirs, ours = map(view.describe_device, (self.run.device, device))
            raise self.refusal(f"from another device, {theirs}, and this is {ours}")


def new_faults(timings: Timings, folder: Path | None) -> list[str]:
    """Those that the baseline in this folder does not have, on the same device."""
    earlier = map(read_timings, timings_in(folder) if folder else ())
    alike = (each for each in earlier if _model(each.device) == _model(timings.device))
    return sorted({*timings.faults}.difference(*(each.faults for each in alike)))


def require_apart(path: Path, out: Path) -> None:
    replaced = (out / RUN, *run_folder.kept(out, RUN))
    names = {realpath(path), realpath(path / RUN)}
    if any(realpath(each) in names for each in replaced):
        raise CommandError(
            "this run would be or replace its own baseline, and so would always pass. Name "
            "another --baseline or --out."
        )


def read(path: Path) -> Baseline:
    """It is not audited: checks may have been added since, and one that it lacks counts as new."""
    file = path if path.name == "run.json" else path / "run.json"
    if not file.is_file():
        raise CommandError(
            f"there is no {file}. Give --baseline the --out folder of an earlier run."
        )
    found = Baseline(runs.parse_run(file), path)
    if found.run.device.described is None:
        raise found.refusal(
            "from greenproof 0.2, which kept a check's first miss and not its worst"
        )
    return found


def _line(group: list[Change], cause: str) -> str:
    worst = max(group, key=lambda change: change.after.severity if change.after else 0)
    more = f" and {len(group) - 1} more" if len(group) > 1 else ""
    further = worst.after and worst.after.further_failure
    states = f"{view.state(worst.before)} -> {view.state(worst.after)}"
    if worst.after and worst.after.also_wrong:
        states += f", and also wrong in {', '.join(worst.after.also_wrong)}"
    return f"{cause}: {states}: {worst.id}{more}" + (f"; and then: {further}" if further else "")


def _by_cause(found: list[Change]) -> list[str]:
    by_id = {change.id: change for change in found}
    blamed = [c.before if c.kind == "fixed" else c.after for c in found]
    return [
        _line([by_id[check.id] for check in finding.checks], finding.title)
        for finding in findings.by_cause([check for check in blamed if check])
    ]


class Gate:
    def __init__(self, baseline: Baseline, run: Run) -> None:
        baseline.require_settings(run.settings)
        baseline.require_device(run.device)
        self.baseline, self.run = baseline, run
        self.changes = changes.between(baseline.run, run)
        self.worse = sum(change.kind in REGRESSIONS for change in self.changes)

    def _newly_broken_probe(self) -> str | None:
        """Unless its own check is waived."""
        known = {need.name: need for need in self.baseline.run.capabilities}
        waived = {check.id for check in self.run.checks if check.status == "waived"}

        def is_known(need: SettledNeed) -> bool:
            """By its evidence too, since releases stored a crash without marking it."""
            if not (old := known.get(need.name)) or old.outcome != need.outcome:
                return False
            return old.severity == need.severity or old.evidence == need.evidence

        new = (need for need in self.run.capabilities if need.is_broken and not is_known(need))
        return next((n.name for n in new if f"probes.feature[{n.name}]" not in waived), None)

    def _gap(self) -> str | None:
        """Why it cannot be said that nothing got worse."""
        before = self.baseline.run
        if self.run.stopped:
            return "the run ended early"
        if not any(check.status != "unsupported" for check in self.run.checks):
            return "no check was judged"
        if self.run.objections:
            return "the run departs from its manifest"
        if probe := self._newly_broken_probe():
            return f"the probe of {probe} fails in a way that the baseline's did not"
        if skipped := {check.id for check in before.checks} & set(self.run.not_run):
            return f"{counted(len(skipped), 'check')} of the baseline did not run"
        if self.run.require_digests and any(map(runs.lacks_digests, self.run.checks)):
            return "digests were required, and there are none"
        return None

    @property
    def code(self) -> Exit:
        if self.worse:
            return Exit.NOT_CONFORMANT
        return Exit.INCOMPLETE if self._gap() else Exit.CONFORMANT

    def _sections(self, whole: bool) -> Iterator[str]:
        for kind, heading in reversed(_HEADINGS.items()):  # the worst last, beside the outcome
            if lines := _by_cause([change for change in self.changes if change.kind == kind]):
                yield from ("", f"{heading}, against the baseline")
                yield from shortened(lines, "`greenproof compare --all`", whole=whole)

    @property
    def outcome(self) -> str:
        if self.worse:
            return f"WORSE in {counted(self.worse, 'check')}"
        return f"UNDECIDED, as {gap}" if (gap := self._gap()) else "NO REGRESSION"

    def render(self, *, whole: bool = False) -> str:
        fixed = sum(change.kind == "fixed" for change in self.changes)
        about = (
            f"{fixed} fixed since {self.baseline.path} of {self.baseline.run.date[:10]}. "
            f"The verdict stays {self.run.verdict}, and the exit code is {self.code:d}."
        )
        headline = f"Baseline: {highlighted(self.outcome, good=not self.code)}"
        return "\n".join([as_lines([*self._sections(whole), ""]), headline, as_lines([about])])
