"""Each way of dying, and what must be left afterwards."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from greenproof.records import run_folder, runs
from greenproof.run import runner, supervisor
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings

THREE = "accuracy[neg-values] or accuracy[cos-values] or accuracy[sin-values]"
PLUG_IN = """
import ctypes, os, subprocess, sys, time, torch
from pathlib import Path
from greenproof import emulator

def poison():
    def fail(*args, **kwargs):
        raise RuntimeError("an illegal memory access was encountered")
    emulator.Emulator.transfer = fail
    fail()

def out_of_memory():
    raise torch.OutOfMemoryError("tried to allocate 80 GiB")

def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
    Path("pids.new").rename("pids")
    time.sleep(600)

emulator.interceptors["cos"] = lambda *args, **kwargs: eval(os.environ["DEATH"])
"""
SCRIPT = "cos-e3b0c442.py"  # with the digest of an empty text
COMMAND = ["run", "--device", "sim-cuda", "--import", "dying", "-k", THREE]


@pytest.fixture
def dying(shell):
    shell.write("dying.py", PLUG_IN)
    return shell


@pytest.mark.parametrize(
    ("death", "detail"),
    [
        ("ctypes.string_at(0)", "Segmentation fault"),
        pytest.param("os.abort()", "Aborted", marks=pytest.mark.slow),
        pytest.param("os._exit(0)", "exited with code 0", marks=pytest.mark.slow),
        ("hang()", "no answer within 8 s"),
        ("out_of_memory()", "OutOfMemoryError"),
        ("poison()", "illegal memory access"),
    ],
)
def test_a_death_costs_one_check(dying, death, detail):
    done = dying(*COMMAND, "--timeout", "8", DEATH=death)
    assert [check["status"] for check in done.run["checks"]] == ["pass", "error", "pass"]
    [error] = done.checks("error")
    assert (done.code, error["cause"], detail in error["detail"]) == (1, "cos", True), error


def test_a_device_that_keeps_dying_ends_the_run(dying, monkeypatch):
    monkeypatch.chdir(dying.folder)
    monkeypatch.setenv("DEATH", "os.abort()")
    monkeypatch.setattr(supervisor, "CRASHES_IN_A_ROW", 2)
    watching = supervisor.Supervisor(Settings("sim-cuda", ("dying",)), 60, print, "accuracy[cos-")
    watching.run()
    assert (len(watching.checks), len(watching.pending)) == (2, 2)
    assert "keeps crashing" in watching.stopped


def test_a_worker_that_cannot_start_costs_no_finished_check(dying, monkeypatch):
    monkeypatch.chdir(dying.folder)
    monkeypatch.setenv("DEATH", "os.abort()")
    workers = [supervisor.Worker, Mock(side_effect=CommandError("cannot start python: no memory"))]
    monkeypatch.setattr(supervisor, "Worker", lambda *arguments: workers.pop(0)(*arguments))
    run = runner.run(
        Settings("sim-cuda", ("dying",)), runner.Options(dying.folder, selection=THREE)
    )
    assert (len(run.checks), "no memory" in run.stopped) == (2, True)


def publish(run, out):
    run_folder.publish(run, [], out)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("writes_that_succeed", [0, 1])
def test_a_full_disk_leaves_the_earlier_result(
    make_run, tmp_path, monkeypatch, writes_that_succeed
):
    publish(make_run(), tmp_path)
    before, space = contents(tmp_path), [None] * writes_that_succeed

    def fsync(descriptor):
        if not space:
            raise OSError(28, "No space left on device")
        space.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CommandError, match="No space left"):
        publish(make_run("fail"), tmp_path)
    assert contents(tmp_path) == before


def test_runs_at_once_leave_one_whole_result(make_run, tmp_path):
    for _ in range(10):
        with ThreadPoolExecutor() as pool:
            list(pool.map(publish, [make_run(), make_run("fail")] * 3, [tmp_path] * 6))
        verdict = runs.parse_run(tmp_path / "run.json").verdict
        assert f'value="{verdict}"' in (tmp_path / "junit.xml").read_text()
        assert sorted(contents(tmp_path)) == ["junit.xml", "run.json"]


def test_no_series_of_partial_runs_costs_the_whole_one(make_run, shell):
    out, whole = shell.folder / "out", make_run("fail")
    whole.checks[1].reproducer = f"reproducers/{SCRIPT}"
    shell.write(f"scratch/reproducers/{SCRIPT}", "")
    run_folder.publish(whole, [shell.folder / "scratch"], out)
    interrupted = make_run(not_run=["e.f"], stopped="it was interrupted")
    narrowed = make_run(not_run=["e.f"], selection="a.b")
    for run in (interrupted, narrowed, interrupted, narrowed):
        publish(run, out)
        assert runs.parse_run(out / "last-whole-run/run.json") == whole
        assert len([*out.rglob(SCRIPT)]) == 2
    shell.write("out/.greenproof-staging-of-a-killed-run/run.json", "")
    publish(make_run(), out)
    assert [*out.glob("reproducers/*"), *out.glob(".*")] == []


FULL_DISK = """
import os, sys
from greenproof import cli

def fsync(descriptor):
    if sys.argv[1] in os.readlink(f"/proc/self/fd/{descriptor}"):
        raise OSError(28, "No space left on device")

os.fsync = fsync
sys.exit(cli.main(["run", "--device", "cpu", "--out", "full-disk", "-k", "round_trip[bool]"]))
"""


@pytest.mark.parametrize(("full", "copies"), [("/full-disk/", 1), ("/", 0)])
def test_a_run_that_cannot_be_stored_still_gives_its_verdict(shell, full, copies):
    done = shell.python(shell.write("full.py", FULL_DISK), full, TMPDIR=str(shell.folder))
    assert (done.code, "Verdict: INCOMPLETE" in done.out, "No space" in done.err) == (2, True, True)
    kept = [path.parent for path in shell.folder.rglob("run.json")]
    assert (len(kept), all(str(folder) in done.err for folder in kept)) == (copies, True)


# Root may enter any folder, so it becomes nobody, once all that it needs is imported.
AS_NOBODY = """
import encodings.cp437, fcntl, os, sys
from greenproof import cli
from greenproof.records import manifest
from greenproof.containers import matrix
arguments = cli.parse(sys.argv[1:])
os.chmod(".", 0o777)
if os.geteuid() == 0:
    os.setuid(65534)
sys.exit(cli.main())
"""


@pytest.mark.parametrize(
    "words",
    [
        "run --out closed/x",
        "bench --out closed/x",
        "show closed/x",
        "pack closed/x --out x.zip",
        "verify closed/x.zip",
        "compare closed/x closed/x",
        "report --add closed/x",
        "report --results .",
    ],
)
def test_a_folder_that_cannot_be_entered_is_bad_input(shell, words):
    (shell.folder / "closed").mkdir(0)
    done = shell.python(shell.write("nobody.py", AS_NOBODY), *words.split())
    assert (done.code, "Traceback" in done.err) == (2, False), done.err
    assert re.search("closed.*Permission denied", done.err), done.err
