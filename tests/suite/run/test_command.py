"""`greenproof run`, as a user meets it."""

import json
import os
import re
import shlex
import socket
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import jsonschema
import pytest

from greenproof.records import runs
from greenproof.records.runs import Check, SettledNeed
from greenproof.run import journal, runner
from greenproof.run.schedule import FinishedCheck
from greenproof.run.supervisor import Supervisor
from greenproof.support import files
from greenproof.support.settings import Settings, pinned

ONE_CHECK = "solvers.accuracy[device-easy]"


@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(d, marks=pytest.mark.slow) for d in ("sim-cuda", "sim-mps"))]
)
def test_healthy_devices_are_conformant(shell, root, device):
    # A foreign configuration that would deselect everything, were it obeyed.
    shell.write("pytest.ini", "[pytest]\naddopts = -k nothing")
    shell.write("conftest.py", "raise SystemExit")
    threads = {"OMP_NUM_THREADS": "2"} if device == "cpu" else {}  # whose bits must repeat too
    done = shell("run", "--device", device, PYTEST_ADDOPTS="-k nothing", **threads)
    assert (done.code, done.run["verdict"]) == (0, "conformant"), done.out
    assert done.run["device"]["emulated"] is ("EMULATED" in done.out) is (device != "cpu")
    assert not done.checks("warn")
    assert "soak_checks" not in done.run["observed"]
    jsonschema.validate(done.run, json.loads((root / "docs/run.schema.json").read_text()))
    text = (done.folder / "run.json").read_text()
    assert not [private for private in (str(root), str(shell.folder)) if private in text]
    assert f'"{socket.gethostname()}"' not in text
    suite = ElementTree.parse(done.folder / "junit.xml").find("testsuite")
    assert (int(suite.get("tests")), suite.get("failures")) == (len(done.run["checks"]), "0")
    assert shell("show", done.folder.name).out == done.out
    assert "2 checks: needs sync-debug-mode: " in done.out


@pytest.mark.slow
@pytest.mark.parametrize(("float64", "solver"), [("1", "device"), ("0", "hybrid")])
def test_the_example_device_is_conformant(shell, root, float64, solver):
    paths = os.pathsep.join([str(root / "examples"), os.environ.get("PYTHONPATH", "")])
    options = ["--import", "acme_device", "--device", "acme"]
    done = shell("run", *options, PYTHONPATH=paths, ACME_FLOAT64=float64)
    assert (done.code, done.run["device"]["type"]) == (0, "acme"), done.out
    assert done.run["observed"]["choices"]["loop_solver"] == solver


def test_lazy_runs_a_fit_and_names_its_fallbacks(shell):
    done = shell("run", "--device", "lazy", "-k", "no_host_fallback or fits.gradients[hybrid")
    assert [check["status"] for check in done.run["checks"]] == ["warn", "pass"]
    assert "linalg_cholesky_ex" in done.run["observed"]["host_fallbacks"]


def test_a_narrowed_run_is_incomplete_and_auto_announces_the_cpu(shell, make_run):
    shell.write("greenproof-run/run.json", files.to_json(make_run()))
    done = shell("run", "-k", ONE_CHECK, CUDA_VISIBLE_DEVICES="")
    assert runs.parse_run(done.folder / "last-whole-run/run.json") == make_run()
    assert (done.code, [check["id"] for check in done.run["checks"]]) == (4, [ONE_CHECK])
    assert ("the CPU is used" in done.err) == (done.run["device"]["type"] == "cpu")
    assert ElementTree.parse(done.folder / "junit.xml").find("testsuite").get("errors") == "1"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--device cuda", 3, "cuda is unavailable"),
        ("--device cpu:1", 3, "index from 0 to 0"),
        ("--device cpu --vendor cuda", 3, "cuda is unavailable"),
        ("--device cdua", 2, "cuda, rocm"),
        ("--import nmupy", 2, "closest is numpy"),
        ("--import broken", 3, "OSError: no driver"),
        ("--import crashes", 3, "Aborted"),
        ("--subject nobody", 2, "Choose greenfit"),
        ("--subject os:getcwd", 2, "is no subject"),
        ("--vendor nvidai", 2, "unknown vendor"),
        ("-k no_such_check", 2, "selects no check"),
        ("-k 'kernel and'", 2, "not an expression"),
        ("--device ''", 2, "it is empty"),
        ("--prof full", 2, "unrecognized arguments"),
        ("--timeout nan", 2, "positive number"),
        ("--seed -1", 2, "whole number"),
        ("--out broken.py/results", 2, "cannot write"),
    ],
)
def test_refusals(shell, arguments, code, message):
    shell.write("broken.py", "raise OSError('no driver')")
    shell.write("crashes.py", "import os; os.abort()")
    done = shell("run", *shlex.split(arguments), CUDA_VISIBLE_DEVICES="")
    assert (done.code, message in done.err, done.folder.exists()) == (code, True, False), done.err


def test_plain_pytest_runs_the_checks(shell):
    command = ["-m", "pytest", "--pyargs", "greenproof.conformance", "-k", ONE_CHECK]
    assert "1 passed" in shell.python(*command, GREENPROOF_DEVICE="sim-mps").out
    assert shell.python(*command, GREENPROOF_DEVICE="npu").code == 3


def test_a_faulty_op_is_one_finding_with_a_working_reproducer(shell):
    shell.write(
        "faulty.py",
        """
        import os
        from greenproof import emulator
        if not os.environ.get("FIXED"):
            emulator.interceptors["exp"] = lambda op, *a, **k: op(*a, **k).mul_(1.001)
        if os.environ.get("RAISES"):
            emulator.interceptors["exp"] = lambda *_: 1 / 0
        """,
    )
    selection = "accuracy[exp- or shadowed_fit or kernel.values[masked"
    done = shell("run", "--device", "sim-cuda", "--import", "faulty", "-k", selection)
    assert (done.code, {check["cause"] for check in done.checks("fail")}) == (1, {"exp"})
    assert re.findall(r"^  \d+\. (.*?),", done.out, re.MULTILINE) == ["op exp: off by 0.1%"]
    [shadowed] = [check for check in done.checks("fail") if check["requirement"] == "1.10"]
    assert "called at greenfit/fast_path.py:" in shadowed["detail"]

    listed = shell("show", done.folder, "--all").out
    assert [check["id"] for check in done.checks("fail") if check["id"] not in listed] == []

    script = done.folder / shadowed["reproducer"]
    assert "1 of 1 elements are wrong" in shell.python(script).err
    assert "; wrong: " in shadowed["detail"]
    assert shell.python(script, FIXED="1").code == 0
    assert shell.python(script, RAISES="1").code == 2
    (shell.folder / "faulty.py").rename(shell.folder / "away")
    assert shell.python(script).code == 2
    (shell.folder / "away").rename(shell.folder / "faulty.py")
    rerun = shlex.split(re.search(r"rerun: greenproof (.*)", done.out)[1])
    assert len(shell(*rerun).checks("fail")) == 1
    assert script.exists()


def test_a_fault_of_one_gradient_mask_is_found_and_reproduced(acme, shell):
    code = """
        from greenproof.selftest.device_faults import needs_the_input_gradient
        if not os.environ.get("FIXED"):
            interceptors["native_layer_norm_backward"] = needs_the_input_gradient
    """
    done = acme(code, "-k", "native_layer_norm_backward-masks")
    [failed] = done.checks("fail")
    script = done.folder / failed["reproducer"]
    assert "output_mask=[False, " in failed["detail"]
    assert (shell.python(script).code, shell.python(script, FIXED="1").code) == (1, 0)


def test_soak_finds_a_fault_that_the_first_pass_missed(shell):
    shell.write(
        "later.py",
        """
        from pathlib import Path
        from greenproof import emulator
        if Path("ran").exists():
            emulator.interceptors["neg"] = lambda op, x: x.clone()
        Path("ran").touch()
        """,
    )
    options = ["--import", "later", "--soak", "0.001", "-k", "accuracy[neg-values]"]
    done = shell("run", "--device", "sim-cuda", *options)
    assert f"--seed {done.checks('fail')[0]['seed']} " in done.out


@pytest.mark.slow
def test_soak_keeps_a_check_whose_worker_was_terminated(shell):
    shell.write(
        "watchdog.py",
        """
        import os, signal
        from pathlib import Path
        from greenproof import emulator
        if Path("ran").exists():
            emulator.interceptors["neg"] = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        Path("ran").touch()
        """,
    )
    options = ["--import", "watchdog", "--soak", "0.001", "-k", "accuracy[neg-values]"]
    done = shell("run", "--device", "sim-cuda", *options)
    assert (done.code, done.checks("error")[0]["crashed"]) == (1, True)


@pytest.mark.parametrize(
    ("asked", "answered", "expected"),
    [
        ("auto", "cuda cuda", "cuda"),
        ("cuda:1", "rocm cuda", "cuda:1"),
        ("cuda:1,cpu", "rocm cuda", "cuda:1"),
        ("cuda:1,cpu", "cpu cpu", "cpu"),
        ("cuda:2,cuda:1,xpu", "cuda cuda", "cuda:2,cuda:1"),
    ],
)
def test_later_processes_keep_to_the_kind_and_the_boards_that_were_named(asked, answered, expected):
    assert pinned(asked, *answered.split()) == expected


def test_a_crash_outside_any_check_is_no_pass(shell):
    crashes_once = """
        import os
        from pathlib import Path
        with open("starts", "a") as starts:
            starts.write(".")
        if Path("starts").read_text() == "..":
            os.abort()
    """
    options = ["--import", "second", "--jobs", "1", "--soak", "0.001", "-k", "accuracy[neg-values]"]
    shell.write("second.py", crashes_once)
    assert "outside any check" in shell("run", "--device", "cpu", *options).run["stopped"]


def test_resuming_retries_no_such_crash_away(tmp_path, whole_run):
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        log.add(FinishedCheck(Check("a", "6.2", "pass")), whole_run())
        log.add_stray_crash("it was killed")
    with journal.opened(tmp_path, {}, log.start.run.suite.code, resume=True) as log:
        stopped = Supervisor(Settings(), 1, print, stray_crash=log.stray_crash)._unexplained_fault()
    assert stopped == "outside any check, it was killed"
    assert not runner.can_go_on(replace(whole_run(), stopped=stopped))


@pytest.mark.parametrize(
    ("outcome", "check", "status", "is_explained"),
    [
        ("error", "float16", "pass", False),
        ("error", "float16", "waived", False),
        ("error", "float16", "error", True),
        ("wrong", "float16", "waived", True),
        ("wrong", "float32", "fail", False),
    ],
)
def test_a_failed_probe_needs_a_check_that_bears_it_out(outcome, check, status, is_explained):
    supervisor = Supervisor(Settings(suite="ops"), 1, print)
    supervisor.capabilities = {"float16": SettledNeed("float16", outcome, "")}
    supervisor.checks = {"a": Check(f"aten.accuracy[cos-{check}]", "6.2", status)}
    assert (supervisor._unexplained_fault() is None) == is_explained


def test_no_other_fault_explains_a_stray_crash_or_a_probe_without_a_check():
    supervisor = Supervisor(Settings(), 1, print)
    supervisor.checks = {"a": Check("a", "1.2", "error", crashed=True)}
    for name, is_explained in ("float16", True), ("graphs", False):
        supervisor.capabilities = {name: SettledNeed(name, "error", "it crashed")}
        assert (supervisor._unexplained_fault() is None) == is_explained
    supervisor.capabilities = {"float16": SettledNeed("float16", "error", "it crashed")}
    supervisor.selection = "accuracy"  # which leaves out the probe's own check
    assert supervisor._unexplained_fault()
    supervisor.stray_crash = "it was killed"
    assert supervisor._unexplained_fault() == "outside any check, it was killed"


def test_a_deadline_waits_for_a_check_that_is_to_be_repeated_alone():
    supervisor = Supervisor(
        Settings(), 1, print, deadline=0, checks={"a": Check("a", "6.2", "pass")}
    )
    assert not supervisor._has_work()
    supervisor.observed["repeated_alone"] = ["b"]
    assert supervisor._has_work()


def test_soak_excuses_no_op_that_has_begun_to_refuse():
    first = SimpleNamespace(checks={"a": Check("a", "6.2", "pass")}, on_result=None)
    runner._keep_if_worse(first, 1, FinishedCheck(Check("a", "6.2", "missing")))
    assert first.checks["a"].failed


def test_the_replayed_branch_passes_as_its_manifest_expects(shell):
    """The CPU leaves these checks out, and CUDA's whole run is a slow test."""
    done = shell("run", "--device", "sim-cuda", "--jobs", "1", "-k", "replay. and not waits")
    assert (set(done.statuses.values()), done.run.get("objections")) == ({"pass"}, None), done.out
