"""Each target's nox session, from its start to a verdict. Absent hardware has a stand-in."""

from pathlib import Path

import pytest

from greenproof.containers import matrix
from greenproof.records import audit

TARGETS = matrix.load().targets
NEED_NO_HARDWARE = ("cpu", "lazy", "sim")
FEW_CHECKS = ["-k", "probes or callers_tf32 or [device-easy]"]


@pytest.fixture
def session(shell, root):
    def session(name, *options):
        variables = {"PYTHONPATH": shell.python_path(Path(__file__).with_name("stand_ins"))}
        if name not in NEED_NO_HARDWARE:
            options, variables["STAND_IN"] = ("--import", "runtime", *options), name
        words = ["-f", root / "noxfile.py", "--no-venv", "-s", f"conformance-{name}", "--"]
        done = shell.python("-m", "nox", *words, "--out", shell.folder, *options, **variables)
        assert (shell.folder / "run.json").exists(), done.err
        run = audit.read_run(shell.folder / "run.json")
        assert run.device.target in TARGETS[name].devices
        assert run.device.emulated is (name not in ("cpu", "lazy"))
        return done, run

    return session


@pytest.mark.parametrize("name", TARGETS)
def test_it_opens_its_own_device_and_files_the_run_under_it(session, name):
    done, run = session(name, *FEW_CHECKS)
    assert ({check.status for check in run.checks}, run.objections) == ({"pass"}, None), done.out


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_a_healthy_device_is_conformant(session, name):
    done, run = session(name, "--profile", "quick")
    assert (done.code, run.verdict) == (0, "conformant"), done.out
