"""tools/hardware.py as its user runs it. A stand-in for `greenproof` keeps most tests quick."""

import io
import json
import os
import random
import signal
import subprocess
import sys
import time
import zipfile
from dataclasses import replace

import pytest

from greenproof import cli
from greenproof.report import store
from greenproof.run import journal
from greenproof.run.schedule import FinishedCheck
from greenproof.submission import archive, hardware
from greenproof.support import files

# The real tool, with another program in place of each command that it starts.
WITH_STAND_IN = """
import runpy, sys
from greenproof.support import errors, processes
processes.python = lambda _, *words: [sys.executable, "stand_in.py", *words]
errors.MODEL_LIBRARIES = ("absent_library",)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
STAND_IN = """
import getpass, json, os, shutil, signal, sys, time
from pathlib import Path

out = next((Path(word[6:]) for word in sys.argv if word.startswith("--out=")), Path("doctor"))
print(f"{getpass.getuser()} reads {Path.cwd()}/weights.bin", file=sys.stderr)
print(*sys.argv[1:], file=sys.stderr)
fate = os.environ.get(out.name.replace("-", "_").upper())
if fate == "hang":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Path("pid.new").write_text(str(os.getpid()))
    Path("pid.new").rename("pid")
    time.sleep(60)
if fate == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
if fate == "absent":
    sys.exit(3)
if out.name == "doctor":
    devices = {"cpu": {"usable": True, "name": str(Path.cwd() / "x")}}
    print(json.dumps({"problems": [], "devices": devices, "orders": {"auto": "cpu"}}))
else:
    shutil.copytree(fate or ("timed" if out.name == "timings" else "passed"), out)
"""
HANGING = """
import time
import acme_device
from greenproof import emulator

emulator.interceptors["cos"] = lambda *args, **kwargs: time.sleep(600)
"""
FEW = ("--skip", "ops", "models")


@pytest.fixture
def tool(shell, root, save, whole_run, failed_run, make_timings):
    """The words that run it on the stand-in, whose results lie ready in folders."""
    save(shell.folder / "passed", run=whole_run())
    save(shell.folder / "failed", run=failed_run)
    save(shell.folder / "timed", timings=make_timings())
    save(shell.folder / "trimmed", timings=replace(make_timings(), omitted=["epoch large"]))
    *checks, last = whole_run().checks
    cut = whole_run(checks=checks, not_run=[last.id], stopped="it was interrupted")
    save(shell.folder / "cut", run=cut)
    shell.write("garbled/run.json", "{")
    shell.write("stand_in.py", STAND_IN)
    return [shell.write("tool.py", WITH_STAND_IN), root / "tools/hardware.py"]


def the_archive(shell):
    [path] = (shell.folder / "greenproof-run").iterdir()
    return path


def outcomes(shell):
    stages = json.loads(archive.read(the_archive(shell))[hardware.INDEX])["stages"]
    return {stage["name"]: stage["outcome"] for stage in stages}


def add(path, *options):
    """The exit code of `report --add`, and what the results folder then holds."""
    results = path.parents[1] / "results"
    words = [f"--add={path}", f"--results={results}", f"--out={results}.md"]
    return cli.main(["report", *words, *options]), store.load(results) if results.exists() else None


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as packed:
        for name in packed.namelist():
            yield from unzipped(packed.read(name)) if name.endswith(".zip") else [packed.read(name)]


def assert_anonymous(shell, root):
    everything = b"".join(unzipped(the_archive(shell).read_bytes()))
    private = [str(shell.folder.parent), str(root), sys.prefix, "/greenproof-", "marguerite"]
    assert [each for each in private if each.encode() in everything] == []


def test_the_report_takes_what_it_leaves(shell, tool, root):
    done = shell.python(*tool, *FEW, LOGNAME="marguerite")
    assert (done.code, "PASSED" in done.out) == (0, True), done.err
    assert_anonymous(shell, root)
    assert b"--device=cpu" in archive.read(the_archive(shell))["core-full.log"]
    code, found = add(the_archive(shell), "--require=cpu")
    [entry] = found.entries
    assert (code, entry.submitted, entry.run.verdict) == (0, True, "conformant")
    assert entry.timings.cases
    shell.python(*tool, *FEW)
    assert len([*shell.folder.glob("greenproof-run/*.zip")]) == 2


def test_the_doctors_choice_does_not_replace_the_device_that_was_named(shell, tool):
    fates = dict.fromkeys(["CORE_QUICK", "TIMINGS", "CORE_FULL"], "absent")
    assert shell.python(*tool, *FEW, "--device=cuda", **fates).code == 3
    logs = archive.read(the_archive(shell))
    assert all(b"--device=cuda" in logs[f"{name}.log"] for name in ("core-quick", "timings"))


@pytest.mark.parametrize(
    ("fates", "code", "others"),
    [
        ({"DOCTOR": "crash"}, 4, {"doctor": "unfinished"}),
        ({"CORE_QUICK": "garbled"}, 4, {"core-quick": "unfinished"}),
        ({"CORE_QUICK": "hang"}, 4, {"core-quick": "unfinished"}),
        ({"TIMINGS": "trimmed"}, 4, {"timings": "unfinished"}),
        ({"CORE_FULL": "cut"}, 4, {"core-full": "unfinished"}),
        ({"CORE_QUICK": "failed"}, 1, {"core-quick": "failed"}),
    ],
)
def test_one_stage_costs_no_other_and_is_never_a_pass(shell, tool, fates, code, others):
    done = shell.python(*tool, *FEW, "--time-limit=15", **fates)
    usual = dict.fromkeys(["doctor", "core-quick", "timings", "core-full"], "finished")
    assert (done.code, outcomes(shell)) == (
        code,
        usual | dict.fromkeys(FEW[1:], "skipped") | others,
    )
    added, found = add(the_archive(shell))
    assert (added, len(found.timed)) == (0, 1)
    assert ("not-conformant" in [run.verdict for run in found.runs]) == (code == 1)


def test_a_missing_library_is_named_and_is_no_pass(shell, tool):
    done = shell.python(*tool, "--skip", "ops")
    assert (done.code, outcomes(shell)["models"]) == (4, "not run")
    assert b"needs absent_library" in archive.read(the_archive(shell))[hardware.SUMMARY]


def test_an_absent_device_leaves_an_archive_without_results(shell, tool, capsys):
    fates = dict.fromkeys(["CORE_QUICK", "TIMINGS", "CORE_FULL"], "absent")
    assert shell.python(*tool, *FEW, **fates).code == 3
    assert add(the_archive(shell)) == (4, None)
    assert "no stage left a result" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_what_was_finished(shell, tool, number):
    words, variables = [sys.executable, *tool, "--time-limit=20"], os.environ | {"TIMINGS": "hang"}
    variables["TMPDIR"] = str(shell.folder)
    with subprocess.Popen(words, cwd=shell.folder, env=variables) as process:
        while not (shell.folder / "pid").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
    assert process.returncode == (-number if number == signal.SIGKILL else 4)
    assert (outcomes(shell)["core-quick"], outcomes(shell)["core-full"]) == ("finished", "not run")
    assert [run.verdict for run in add(the_archive(shell))[1].runs] == ["conformant"]


def test_a_damaged_or_oversized_archive_is_refused(shell, tool, capsys):
    shell.python(*tool, *FEW, CORE_QUICK="failed")
    path = the_archive(shell)
    content, members = path.read_bytes(), archive.read(path)
    without_failure = {name: each for name, each in members.items() if name != "core-quick.zip"}
    large = members | {"large.npz": random.Random(0).randbytes(hardware.LARGEST)}
    for changed, reason in (
        (content[:-100], "cut short"),
        (archive.packed(members | {"timings.json": b"{}"}), "a bad checksum: timings.json"),
        (archive.packed(without_failure), "listed, and missing: core-quick.zip"),
        (archive.packed(large), "larger than 15 MB"),
    ):
        path.write_bytes(changed)
        code, found = add(path)
        assert (code in (1, 2), found, reason in capsys.readouterr().err) == (True, None, True)
    path.write_bytes(content)
    assert cli.main(["verify", str(path)]) == 2
    assert "is an archive of tools/hardware.py" in capsys.readouterr().err


def test_reproducers_yield_to_the_size_limit(failed_run, tmp_path):
    for number, check in enumerate(failed_run.checks[:6]):
        check.reproducer = f"reproducers/op-{number:08}.py"
        files.write_atomically(script := tmp_path / check.reproducer, "")
        script.with_suffix(".npz").write_bytes(random.Random(number).randbytes(900_000))
    packed = hardware.submission_of(failed_run, tmp_path)
    assert sum(name.endswith(".npz") for name in archive.unpacked(packed, "")) == 2
    assert len(packed) * len(hardware.RUNS) < hardware.LARGEST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "codes"),
    [
        ("--device cpu", (4,)),
        ("--device sim-cuda", (4,)),
        ("--device acme --import hanging --timeout 10", (1, 4)),
    ],
)
def test_real_commands_end_in_time_from_a_bare_checkout(shell, root, words, codes):
    shell.write("acme_device.py", (root / "examples/acme_device.py").read_text())
    shell.write("hanging.py", HANGING)
    started = time.monotonic()
    done = shell.python(
        root / "tools/hardware.py", *words.split(), "--time-limit=90", PYTHONPATH=""
    )
    assert (done.code in codes, time.monotonic() - started < 90) == (True, True), done.out
    assert_anonymous(shell, root)
    code, found = add(the_archive(shell))
    assert code == 0
    assert any(check.status == "pass" for run in found.runs for check in run.checks)


def test_an_unfinished_stage_fails_a_required_target(shell, tool):
    shell.python(*tool, *FEW, TIMINGS="trimmed")
    assert add(the_archive(shell), "--require=cpu")[0] == 4


def test_a_stage_that_is_killed_keeps_its_finished_checks(shell, tool, failed_run):
    with journal.opened(shell.folder / "killed", {}, None, resume=False) as log:
        [failed] = (check for check in failed_run.checks if check.failed)
        log.add(FinishedCheck(failed), replace(failed_run, checks=[]))
    assert shell.python(*tool, *FEW, CORE_QUICK="killed").code == 1
    code, found = add(the_archive(shell))
    assert (code, [failed] in [run.checks for run in found.runs]) == (0, True)
