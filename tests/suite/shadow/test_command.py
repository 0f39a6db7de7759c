"""`greenproof shadow`, as a user runs it."""

import json
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from greenproof.cli import main

FAULT = """
import os
from greenproof import emulator

def silu_tail(op, x):
    y = op(x)
    if x.shape[-1] > 64 and x.shape[-1] % 64 and not os.environ.get("FIXED"):
        y[..., -(x.shape[-1] % 64):] *= 1.001
    return y

emulator.interceptors["silu"] = silu_tail
emulator.install("sim-cuda")
"""


def record(shell):
    return json.loads((shell.folder / "greenproof-run/shadow.json").read_text())


def test_a_fault_is_named_and_its_reproducer_is_small(shell):
    shell.write("fault.py", FAULT)
    shell.write("code/helper.py", "WIDTH = 129")
    shell.write(
        "code/main.py",
        """
        import os, sys, torch, helper
        print(__name__, sys.argv)
        os.chdir("code")
        torch.nn.SiLU()(torch.randn(65, helper.WIDTH).to("sim"))
        sys.exit(0)
        """,
    )
    done = shell(
        "shadow", "--import", "fault", "--device", "sim-cuda", "code/main.py", "--all", "-hx"
    )
    assert (done.code, "__main__ ['code/main.py', '--all', '-hx']" in done.out) == (1, True), (
        done.err
    )
    [silu] = [op for op in record(shell)["ops"] if op["status"] == "wrong"]
    assert (silu["name"], silu["judged"], silu["skipped"]) == ("silu", 1, 0)
    assert "in SiLU at main.py:4" in done.out
    assert "1 call on cpu, which was not watched" in done.out
    script = done.folder / silu["reproducer"]["script"]
    assert silu["reproducer"]["where"].startswith("the last column")
    assert np.load(script.with_suffix(".npz"))["expected"].size == 65
    assert shell.python(script, FIXED="1").code == 0
    assert main(["show", str(done.folder)]) == 1


def test_a_module_that_raises_is_incomplete_with_its_own_traceback(shell):
    shell.write(
        "pack/__main__.py", "import sys, torch; torch.ones(2) + 1; raise KeyError(sys.argv[1])"
    )
    done = shell.python("-m", "greenproof", "shadow", "--device", "cpu", "-m", "pack", "--why")
    assert (done.code, record(shell)["ending"]) == (4, "failed")
    assert ("KeyError: '--why'" in done.err, "greenproof" in done.err) == (True, False)


def test_a_crash_leaves_the_findings_so_far(shell):
    shell.write(
        "p.py", "import os, torch; (300 * torch.ones(2).half()) ** 2; os.kill(os.getpid(), 9)"
    )
    done = shell("shadow", "--device", "cpu", "p.py")
    assert (done.code, record(shell)["ending"]) == (4, "crashed")
    assert [event["op"] for event in record(shell)["nonfinite"]] == ["pow"]


def test_ctrl_c_leaves_a_whole_record(shell):
    shell.write("p.py", "import time, torch; torch.ones(2) + 1; print(flush=True); time.sleep(600)")
    command = [sys.executable, "-m", "greenproof", "shadow", "--device", "cpu", "p.py"]
    with subprocess.Popen(command, cwd=shell.folder, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"INCOMPLETE" in process.communicate(timeout=100)[0]
    assert (process.returncode, record(shell)["ending"]) == (4, "interrupted")
    assert [op["name"] for op in record(shell)["ops"]] == ["ones", "add"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the program"),
        (["-m"], "name the program"),
        (["absent.py"], "there is no script absent.py"),
        (["python", "p.py"], "Leave the interpreter out"),
    ],
)
def test_bad_usage_is_refused(capsys, words, message):
    assert main(["shadow", *words]) == 2
    assert message in capsys.readouterr().err


def test_no_edit_of_a_record_gives_a_traceback(stored, damage, tmp_path, capsys):
    sample = (stored / "format-1/shadow.json").read_bytes()
    draw, codes = random.Random(0), set()
    for _ in range(200):
        damage(data := json.loads(sample), draw)
        (tmp_path / "shadow.json").write_text(json.dumps(data))
        codes.add(main(["show", str(tmp_path)]))
    assert (codes, "Traceback" in capsys.readouterr().err) == ({1, 2}, False)
