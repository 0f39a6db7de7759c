"""Judges and times a device within a time limit, and leaves one archive of what it found.

It runs from a checkout, on the torch that is installed, with no installation and no network.
`greenproof report --add ARCHIVE` files the results.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / name) for name in ("suite", "reference")]

from greenproof.records import audit, provenance, run_folder, view
from greenproof.records.runs import EXIT_CODES, Device
from greenproof.records.timings import read_timings
from greenproof.run import journal
from greenproof.submission import contents, hardware
from greenproof.submission.hardware import Stage, StageOutcome
from greenproof.support import commands, files, processes
from greenproof.support.errors import CommandError, Exit, require_model_libraries
from greenproof.support.settings import pinned
from greenproof.support.text import (
    anonymous,
    as_lines,
    counted,
    listed,
    note,
    printable,
    publishable,
    say,
)

_LONGEST_LOG = 50_000  # bytes, from the end
_MEGABYTES_OF_CALLS = 2  # for each run, as the archive has room for
_TIME_TO_STORE = 10  # seconds, for a command that is interrupted, and again for the archive
_SHARE_FOR_THE_BUDGET = 0.7  # of the timings' time, since `bench` finishes what it has begun
_TIME_FOR_ALL_BENCHMARKS = 120  # seconds; with less, only the solvers are timed


class Step(NamedTuple):
    name: str
    command: str
    share: float  # of the time that is left, so that one which hangs leaves some to the others


STEPS = (
    Step("doctor", "doctor --json", 0.15),
    Step("core-quick", "run --suite core --profile quick", 0.6),
    Step("timings", "bench", 0.5),
    Step("ops", "run --suite ops --profile quick", 0.7),
    Step("models", "run --suite models --profile quick", 0.6),
    Step("core-full", "run --suite core --profile full", 1),
)


def _time_to_store(seconds: float) -> float:
    return min(_TIME_TO_STORE, seconds / 5)


def _log(path: Path) -> str:
    """Whole lines only, as part of a path would not be recognised as one."""
    with path.open("rb") as file:
        if file.seek(max(path.stat().st_size - _LONGEST_LOG, 0)):
            file.readline()
        lines = file.read(_LONGEST_LOG).decode(errors="replace").splitlines()
    return as_lines(anonymous(line[:1000]) for line in lines)


@dataclass
class Session:
    options: argparse.Namespace
    scratch: Path
    archive: Path
    deadline: float
    index: hardware.Index
    members: dict[str, bytes] = field(default_factory=dict)
    device: Device | None = None
    is_stopped: bool = False

    def stop(self, *_: object) -> None:
        """A flag, and no exception, so that no signal can cut the archive short."""
        self.is_stopped = True

    def _identify(self, device: Device, torch: object) -> None:
        # Or `auto` would pass on the CPU, once a stage has cost the accelerator.
        self.options.device = pinned(self.options.device, device.target, device.type)
        self.device, self.index.device = device, f"{view.describe_device(device)}, torch {torch}"

    def _obstacle(self, step: Step, seconds: float) -> str | None:
        if self.is_stopped:
            return "the tool was interrupted"
        if step.name == "timings" and self.device and self.device.emulated:
            return "an emulated device is never timed"
        try:
            if step.name == "models":
                require_model_libraries()
        except CommandError as error:
            return str(error)
        return "no time was left" if seconds < 1 else None

    def _command(self, step: Step, seconds: float) -> list[str]:
        words = [*step.command.split(), *(f"--import={name}" for name in self.options.imports)]
        if step.name != "doctor":
            words += [f"--device={self.options.device}", f"--out={self.scratch / step.name}"]
        if step.name == "timings":
            words += [f"--budget={_SHARE_FOR_THE_BUDGET * seconds}"]
            words += ["--quick"] if seconds < _TIME_FOR_ALL_BENCHMARKS else []
        if step.name in hardware.RUNS:
            words += [f"--timeout={self.options.timeout}", f"--keep-calls={_MEGABYTES_OF_CALLS}"]
        return processes.python("greenproof", *words)

    def _execute(self, step: Step, seconds: float, output: Path, log: Path) -> int | None:
        """The exit code, or None if the command was cut off. Its workers end with it."""
        grace = _time_to_store(seconds)
        until, command = time.monotonic() + seconds - grace, self._command(step, seconds - grace)
        variables = os.environ | {"TMPDIR": str(self.scratch)}  # for what a killed command leaves
        with (
            output.open("wb") as stdout,
            log.open("wb") as stderr,
            processes.Child(command, env=variables, stdout=stdout, stderr=stderr) as child,
        ):
            while (code := child.process.poll()) is None:
                if self.is_stopped or time.monotonic() > until:
                    child.send(signal.SIGINT)
                    with suppress(subprocess.TimeoutExpired):
                        child.process.wait(grace)
                    return None
                time.sleep(0.05)
            return code

    def _collect_doctor(self, output: Path) -> tuple[StageOutcome, str]:
        found = publishable(json.loads(files.read_bytes(output, _LONGEST_LOG * 10)))
        self.members[hardware.DOCTOR] = files.encoded(json.dumps(found, indent=1) + "\n")
        if problems := found["problems"]:
            return "unfinished", " ".join(problems)
        best = found["orders"]["auto"]
        if self.options.device.lower() == "auto":  # the doctor was told of no other choice
            self.options.device = best
        usable = [name for name, device in found["devices"].items() if device["usable"]]
        return "finished", f"usable: {', '.join(usable)}; auto chooses {best}"

    def _collect_timings(self, folder: Path) -> tuple[StageOutcome, str]:
        timings = read_timings(folder / contents.TIMINGS)
        self.members[contents.TIMINGS] = files.encoded(files.to_json(timings))
        self._identify(timings.device, timings.environment.get("torch"))
        timed = f"{counted(sum(bool(case.seconds) for case in timings.cases), 'case')} timed."
        if timings.faults:
            return "failed", f"{timed} {listed('Wrong or failed', timings.faults)}."
        noise = f" Noisy: {why}." if (why := timings.noise()) else ""
        if omission := timings.omission():
            return "unfinished", f"{timed}{noise} {omission}"
        return "finished", f"{timed}{noise}"

    def _collect_run(self, folder: Path) -> tuple[StageOutcome, str]:
        run = audit.read_run(folder / contents.RUN)
        self._identify(run.device, run.environment.get("torch"))
        outcomes: dict[Exit, StageOutcome] = {
            Exit.CONFORMANT: "finished",
            Exit.NOT_CONFORMANT: "failed",
        }
        left = f"; {counted(len(run.not_run), 'check')} did not run" if run.not_run else ""
        detail = f"{run.verdict}: {view.of(run).tally}{left}"
        outcome = outcomes.get(EXIT_CODES[run.verdict], "unfinished")
        try:
            self.members[f"{folder.name}.zip"] = hardware.submission_of(run, folder)
        except CommandError as error:  # which must not hide a failure
            return outcome if outcome == "failed" else "unfinished", f"{detail}; but {error}"
        return outcome, detail

    def _attempt(self, step: Step, seconds: float) -> Stage:
        started, folder = time.monotonic(), self.scratch / step.name
        output, log = folder.with_suffix(".out"), folder.with_suffix(".log")
        code = self._execute(step, seconds, output, log)
        said = _log(log)
        printed = [said] if step.name == "doctor" else [said, _log(output)]
        self.members[log.name] = files.encoded("\n".join([*printed, ""]))
        if not (folder / contents.RUN).exists() and (run := journal.salvaged(folder)):
            files.write_atomically(folder / contents.RUN, files.to_json(run))
        if step.name == "doctor" and output.stat().st_size:
            outcome, detail = self._collect_doctor(output)
        elif (folder / contents.TIMINGS).exists():
            outcome, detail = self._collect_timings(folder)
        elif (folder / contents.RUN).exists():
            outcome, detail = self._collect_run(folder)
        else:
            last_line = said.rpartition("\n")[2].removeprefix("greenproof: ")
            outcome = "failed" if (step.name, code) == ("timings", 1) else "unfinished"
            detail = "no result" if code is None else f"no result (exit code {code}): {last_line}"
        if code is None and outcome != "finished":
            detail += " (interrupted)" if self.is_stopped else " (out of time)"
        return Stage(step.name, outcome, detail, round(time.monotonic() - started, 1), code)

    def _stage(self, step: Step) -> Stage:
        later = {each.name for each in STEPS[STEPS.index(step) + 1 :]} - {*self.options.skip}
        seconds = (self.deadline - time.monotonic()) * (step.share if later else 1)
        if obstacle := self._obstacle(step, seconds):
            return Stage(step.name, "not run", obstacle)
        note(f"{step.name}: starting, with up to {seconds:.0f} s")
        try:
            return self._attempt(step, seconds)
        except Exception as error:  # whatever one stage left behind, the others go on
            return Stage(step.name, "unfinished", f"{type(error).__name__}: {error}")

    def run(self) -> None:
        """The archive is written before each stage too, as the machine may go at any moment."""
        for position, step in enumerate(STEPS):
            if step.name not in self.options.skip:
                with suppress(CommandError):  # a full disk may have room again at the end
                    hardware.write(self.archive, self.index, self.members)
                stage = self.index.stages[position] = self._stage(step)
                stage.detail = printable(anonymous(stage.detail))[:1000]
                note(f"{step.name}: {stage.outcome}: {stage.detail}")
        say(f"\n{self.index.summary()}")
        hardware.write(self.archive, self.index, self.members)
        say(printable(f"The archive is {self.archive}; `greenproof report --add` takes it."))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands.add_device(parser)
    for name, default, purpose in (
        ("--time-limit", 540, "for everything, the archive included"),
        ("--timeout", 120, "per check"),
    ):
        purpose += f"; default: {default}"
        parser.add_argument(
            name, metavar="SECONDS", type=commands.seconds, default=default, help=purpose
        )
    names = [step.name for step in STEPS]
    purpose = f"leave these out, and accept the gap: {', '.join(names)}"
    parser.add_argument(
        "--skip",
        metavar="STAGE",
        nargs="+",
        action="extend",
        choices=names,
        default=[],
        help=purpose,
    )
    commands.add_out(parser)
    options = parser.parse_args()
    if {*names[1:]} <= {*options.skip}:
        parser.error("--skip leaves nothing to judge or to time.")
    return options


def main() -> int:
    started, options, date = time.monotonic(), _parse(), provenance.now()
    run_folder.require_writable(options.out)
    stages = [
        Stage(step.name, "skipped", "--skip named it")
        if step.name in options.skip
        else Stage(step.name, "not run", "the tool was killed before this stage ended")
        for step in STEPS
    ]
    index = hardware.Index(
        packed_by=provenance.suite(),
        sha256={},
        date=date,
        device=anonymous(options.device),
        time_limit=options.time_limit,
        stages=stages,
    )
    # A name of its own, so that it replaces no earlier archive.
    path = options.out / f"hardware-{date[:10]}-{uuid.uuid4().hex[:6]}.zip"
    deadline = started + options.time_limit - _time_to_store(options.time_limit)
    with tempfile.TemporaryDirectory(prefix="greenproof-", ignore_cleanup_errors=True) as scratch:
        session = Session(options, Path(scratch), path, deadline, index)
        with processes.on_stop_signals(session.stop):
            session.run()
    return index.code


if __name__ == "__main__":
    sys.exit(commands.exit_code(main))
