"""No child outlives its command, however the command ends."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from greenproof.containers.relay import relay
from greenproof.records import runs
from greenproof.support import commands, processes

HANG = """
import ctypes, os, subprocess, sys
from pathlib import Path

def hang(*args, **kwargs):
    child = subprocess.Popen(["sleep", "600"])
    Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
    Path("pids.new").rename("pids")
    ctypes.PyDLL(None).sleep(600)  # with the GIL, so that no thread of this process can help
"""
IN_A_KERNEL = "from greenproof import emulator; emulator.interceptors['cos'] = hang"
RUN = "run --device sim-cuda --import in_a_kernel -k 'accuracy[neg-values] or accuracy[cos-values]'"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (RUN, signal.SIGINT),
        (RUN, signal.SIGTERM),
        (RUN, signal.SIGKILL),
        ("doctor --import on_import", signal.SIGTERM),
        ("bench --import on_import", signal.SIGTERM),
        ("bench --import on_import", signal.SIGKILL),
        (f"digests --launcher '{sys.executable} on_import.py'", signal.SIGKILL),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else each.name,
)
def test_a_signal_leaves_no_child_and_no_staging(shell, command, number):
    shell.write("in_a_kernel.py", HANG + IN_A_KERNEL)
    shell.write("on_import.py", HANG + "hang()")
    pids, line = shell.folder / "pids", f"exec {sys.executable} -m greenproof {command}"
    with subprocess.Popen(line, shell=True, cwd=shell.folder) as process:
        wait_until(pids.exists)
        process.send_signal(number)
    wait_until(lambda: all(map(is_gone, pids.read_text().split())))
    assert [*shell.folder.rglob(".staging-*")] == []
    assert process.returncode == (-number if number == signal.SIGKILL else 4)
    if command == RUN and number != signal.SIGKILL:
        run = runs.parse_run(shell.folder / "greenproof-run/run.json")
        assert (run.verdict, len(run.checks)) == ("incomplete", 1)


def test_a_hung_launcher_is_ended_after_the_timeout(shell):
    launcher = "sh -c 'echo $$ > pid; exec sleep 600'"
    done = shell("digests", "--timeout", "1", "--launcher", launcher)
    assert (done.code, "no answer within 1 s" in done.err) == (4, True)
    assert is_gone((shell.folder / "pid").read_text().strip())


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_a_grandchild_that_holds_the_pipes_delays_nothing_and_is_ended():
    done = processes.run(["sh", "-c", "sleep 600 & echo $!"], timeout=60)
    wait_until(lambda: is_gone(int(done.text)))


def test_a_build_that_hangs_is_ended():
    assert relay(["sleep", "600"], timeout=0.2)[0] == 128 + signal.SIGKILL


def test_one_helper_starts_every_child(root):
    starts = re.compile(r"^\s*(import|from) (subprocess|multiprocessing)|os\.(system|popen)", re.M)
    users = {p.name for p in (root / "suite").rglob("*.py") if starts.search(p.read_text())}
    users -= {"children.py", "sitecustomize.py", "threads.py"}  # which watch what a program starts
    assert users == {"processes.py", "install.py", "toolchain.py"}  # those two run before it exists


def test_the_echo_of_a_stop_signal_interrupts_nothing():
    def command():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)
        return 1

    assert commands.exit_code(command) == 1
