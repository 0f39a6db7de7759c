"""Runs asv unattended in this environment, and files each result under its commit.

Left to itself, asv would ask for a machine name, and put the host's name and the interpreter's
path into what it stores.
"""

import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from greenproof.benchmarks import commits
from greenproof.benchmarks.plan import LONGEST_BENCH
from greenproof.benchmarks.timer import on_one_real_device
from greenproof.records import provenance
from greenproof.records.timings import Timings, read_timings
from greenproof.support import files, processes
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import distinct_slug, with_plus_spelled

# A key of our own in a result: what makes its figures incomparable with those of the same machine.
CIRCUMSTANCES = "greenproof"
_SCRATCH_MACHINE = "scratch"


def _run_asv(config: dict[str, Any], scratch: Path, commit: str, variables: dict[str, str]) -> None:
    local = {name: str(provenance.CHECKOUT / config[name]) for name in ("repo", "benchmark_dir")}
    in_scratch = {"results_dir": "results", "env_dir": "env", "matrix": {}}
    (scratch / "asv.conf.json").write_text(json.dumps(config | local | in_scratch))
    machines = {_SCRATCH_MACHINE: {"machine": _SCRATCH_MACHINE}, "version": 1}
    (scratch / ".asv-machine.json").write_text(json.dumps(machines))
    command = processes.python("asv", "run", "--python=same", "--show-stderr")
    command += ["--machine", _SCRATCH_MACHINE, "--set-commit-hash", commit]
    home = {"HOME": str(scratch), "USERPROFILE": str(scratch)}  # asv keeps its machines there
    variables = os.environ | home | variables
    if processes.run(
        command, timeout=LONGEST_BENCH + 600, variables=variables, folder=scratch, capture=False
    ).code:
        raise CommandError("asv failed; its output is above.", Exit.INCOMPLETE)


def _file(scratch: Path, timings: Timings, history: Path) -> None:
    device, environment = timings.device, timings.environment
    machine = distinct_slug(
        with_plus_spelled(environment["cpu"] if device.on_host else device.name)
    )
    python = ".".join(environment["python"].split(".")[:2])
    requirements = {"numpy": "", "pytest": "", "torch": environment["torch"].partition("+")[0]}
    # As asv names the environment of asv.conf.json, so that `asv run A..B` extends one series.
    name = f"virtualenv-py{python}-numpy-pytest-torch{requirements['torch']}"
    name += f"-GREENPROOF_DEVICE{device.target}"
    about = {"machine": machine, "cpu": environment["cpu"], "os": environment["system"]}

    [path] = (scratch / "results" / _SCRATCH_MACHINE).glob("*-*.json")
    result = json.loads(path.read_text()) | {
        "env_name": name,
        "python": python,
        "requirements": requirements,
        "env_vars": {"GREENPROOF_DEVICE": device.target},
        "params": about | {"python": python} | requirements,
        CIRCUMSTANCES: {
            "threads": environment.get("threads"),
            "driver": device.facts.get("driver"),
            "noisy": bool(timings.noise()),
        },
    }
    stored = history / machine / f"{result['commit_hash'][:8]}-{name}.json"
    files.write_atomically(stored, json.dumps(result) + "\n")
    if not (description := stored.with_name("machine.json")).exists():  # people add to it
        files.write_atomically(description, json.dumps(about | {"version": 1}) + "\n")
    files.write_atomically(
        history / "benchmarks.json", (scratch / "results/benchmarks.json").read_text()
    )


def _record(commit: str, variables: dict[str, str], out: Path) -> None:
    config = json.loads((provenance.CHECKOUT / "asv.conf.json").read_bytes())
    with tempfile.TemporaryDirectory() as scratch, commits.unpacked(commit) as code:
        places = {
            "GREENPROOF_BENCH_OUT": str(out.resolve()),
            "GREENPROOF_BENCH_CODE": str(code),
            "GREENPROOF_BENCH_FOLDER": str(Path.cwd()),  # where --import looks
        }
        _run_asv(config, Path(scratch), commit, variables | places)
        timings = read_timings(out / "timings.json")
        _file(Path(scratch), timings, provenance.CHECKOUT / config["results_dir"])


def extend(settings: Settings, out: Path, span: str | None = None) -> None:
    """Time HEAD, and leave `timings.json` in `out`; or time the commits of `span`."""
    commits.require_checkout("asv history")
    if importlib.util.find_spec("asv") is None:
        raise CommandError("asv is not installed. Run `pip install asv`, or omit --asv.")
    if span is None and provenance.suite().modified:
        raise CommandError(
            "asv history needs a git checkout whose reference/ and suite/ are committed. "
            "Commit first, or time this code without --asv."
        )
    chosen = commits.in_range(span or "HEAD")
    settings = on_one_real_device(settings)  # through asv, an absent one would lose its exit code
    for commit in chosen:
        with tempfile.TemporaryDirectory() as unwanted:
            _record(commit, settings.environment(), Path(unwanted) if span else out)
