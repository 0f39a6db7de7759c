"""`greenproof shadow`, as a user runs it."""

import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from greenproof.cli import main
from greenproof.records import shadows
from greenproof.shadow import Shadow
from greenproof.support.errors import CommandError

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

    # No later program costs a finding, whether it fails or passes.
    own = shell.write("greenproof-run/reproducers/shadow-mine-01234567.py", "")
    for _ in range(2):
        assert shell("shadow", "--device", "cpu", shell.write("typo.py", "imprt torch")).code == 4
    [kept] = done.folder.glob("*/shadow.json")
    assert (main(["show", str(done.folder)]), main(["show", str(kept.parent)])) == (4, 1)
    assert (kept.parent / silu["reproducer"]["script"]).read_bytes() == script.read_bytes()
    again = shell("shadow", "--import", "fault", "--device", "sim-cuda", "code/main.py", FIXED="1")
    assert again.code == 0
    assert [*done.folder.glob("reproducers/*")] == [own]
    assert (kept.parent / silu["reproducer"]["script"]).exists()


def test_the_program_ends_as_it_does_unwatched(shell):
    shell.write("fault.py", FAULT)
    shell.write(
        "p.py",
        """
        import atexit, gc, os, pickle, signal, subprocess, sys, threading, time, torch
        class Net: pass
        def late():
            time.sleep(0.5)
            print(len(pickle.dumps(Net())), sys.argv, sys.modules["__main__"].__file__)
        def later():
            late()
            if "sim" in os.environ.get("DEVICE", ""):
                torch.nn.functional.silu(torch.ones(65).to("sim"))
        print(__file__, __spec__, sorted(globals()), gc.get_threshold(), sys.path[0])
        print(signal.getsignal(signal.SIGTERM))
        subprocess.Popen(f"sleep 3; touch after{os.environ.get('DEVICE', '')}", shell=True)
        atexit.register(late)
        threading.Thread(target=later).start()
        sys.exit()
        """,
    )
    watched = shell("shadow", "--import", "fault", "--device", "sim-cuda", "p.py", DEVICE="sim")
    plain = shell.python("p.py")
    assert (watched.code, plain.code, len(plain.out.splitlines())) == (1, 0, 4)
    assert watched.out.startswith(plain.out)
    assert (shell.folder / "aftersim").exists()


def test_a_gap_is_accepted_by_name_and_recorded(shell):
    shell.write("p.py", "import torch; torch.linalg.matrix_exp(torch.ones(2, 2))")
    done = shell("shadow", "--device", "cpu", "--allow-unjudged", "linalg_matrix_exp", "p.py")
    assert (done.code, record(shell)["allow_unjudged"]) == (0, ["linalg_matrix_exp"])
    (done.folder / "shadow.json").write_text(json.dumps(record(shell) | {"allow_unjudged": []}))
    assert main(["show", str(done.folder)]) == 4


def test_each_rank_keeps_its_result_and_waits_for_the_others(shell, capsys):
    shell.write(
        "p.py",
        """
        import os, time, torch
        x = torch.ones(2, 2)
        if os.environ["RANK"] == "0":
            print(flush=True)
            time.sleep(float(input()))
        else:
            os._exit(0)
        """,
    )
    command = [sys.executable, "-m", "greenproof", "shadow", "--device", "cpu", "p.py"]

    def start(rank):
        variables, pipe = os.environ | {"RANK": rank, "WORLD_SIZE": "2"}, subprocess.PIPE
        return subprocess.Popen(command, cwd=shell.folder, env=variables, stdin=pipe, stdout=pipe)

    out = shell.folder / "greenproof-run"
    with start("0") as first, start("1") as second:
        first.stdout.readline()
        assert any(line.startswith(b"Verdict: INCOMPLETE") for line in second.stdout)
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(0.5)
        with pytest.raises(CommandError, match="another shadow"), Shadow("cpu", out=out / "rank-0"):
            pass
        first.communicate(b"0\n")
        second.communicate()
    assert (first.returncode, second.returncode, main(["show", str(out)])) == (0, 4, 4)
    assert capsys.readouterr().out.count("Verdict") == 2
    passed = json.loads((out / "rank-0/shadow.json").read_text())
    passed["rank"]["index"] = 1
    for change, code in ({}, 0), ({"program": "q.py"}, 4), ({"date": "2026-01-01T00:00:00Z"}, 4):
        (out / "rank-1/shadow.json").write_text(json.dumps(passed | change))
        assert main(["show", str(out)]) == code
    assert shell("shadow", "--device", "none", "p.py", RANK="1", WORLD_SIZE="2").code == 2
    assert (main(["show", str(out)]), "no result of rank 1" in capsys.readouterr().err) == (4, True)


def test_a_module_that_raises_is_incomplete_with_its_own_traceback(shell):
    program = """
    import atexit, sys, torch
    atexit.register(lambda: print("ended by", sys.last_type.__name__))
    torch.ones(2) + 1
    raise KeyError(sys.argv[1])
    """
    shell.write("pack/__main__.py", program)
    done = shell.python("-m", "greenproof", "shadow", "--device", "cpu", "-m", "pack", "--why")
    assert (done.code, record(shell)["ending"]) == (4, "failed")
    assert ("KeyError: '--why'" in done.err, "greenproof" in done.err) == (True, False)
    assert done.out.startswith("ended by KeyError")


def test_a_crash_leaves_the_findings_so_far(shell):
    shell.write(
        "p.py", "import os, torch; (300 * torch.ones(2).half()) ** 2; os.kill(os.getpid(), 9)"
    )
    done = shell("shadow", "--device", "cpu", "p.py")
    assert (done.code, record(shell)["ending"]) == (4, "crashed")
    assert [event["op"] for event in record(shell)["nonfinite"]] == ["pow"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_and_leaves_a_whole_record(shell, number):
    shell.write(
        "p.py",
        """
        import signal, sys, time, torch
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit()))
        torch.ones(2) + 1
        print(flush=True)
        time.sleep(600)
        """,
    )
    command = [sys.executable, "-m", "greenproof", "shadow", "--device", "cpu", "p.py"]
    with subprocess.Popen(command, cwd=shell.folder, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        output = process.communicate(timeout=100)[0]
    assert (b"INCOMPLETE" in output, b"saved" in output) == (True, number == signal.SIGTERM)
    assert (process.returncode, record(shell)["ending"]) == (4, "interrupted")
    assert [op["name"] for op in record(shell)["ops"]] == ["ones", "add"]


def test_signals_for_the_command_reach_the_program_and_spare_its_children(shell):
    shell.write(
        "p.py",
        """
        import signal, subprocess
        for number in signal.SIGXCPU, signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: print(flush=True))
        upload = subprocess.Popen("cat; echo uploaded", shell=True, stdin=subprocess.PIPE)
        print(flush=True)
        print(input())
        subprocess.Popen("sleep 3; echo later", shell=True)
        """,
    )
    command = [sys.executable, "-m", "greenproof", "shadow", "--device", "cpu", "p.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=shell.folder, **pipes) as process:
        for number in signal.SIGXCPU, signal.SIGINT, signal.SIGTERM, signal.SIGINT:
            assert process.stdout.readline() == b"\n"
            process.send_signal(number)
        process.stdout.readline()
        output = process.communicate(b"saved\n", timeout=100)[0]
    assert {b"saved", b"uploaded", b"later"} <= set(output.split())


def test_a_signal_for_the_group_reaches_each_process_once(shell):
    shell.write(
        "p.py",
        """
        import os, signal, subprocess, time
        received = []
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, lambda *_: received.append(1))
        script = "trap 'echo worker; exit' TERM; echo; read line"
        worker = subprocess.Popen(script, shell=True, stdin=subprocess.PIPE)
        worker.wait(), time.sleep(1)
        os.setpgrp()  # which the leader of a session may not
        print("received", len(received))
        """,
    )
    command = [sys.executable, "-m", "greenproof", "shadow", "--device", "cpu", "p.py"]
    options = {"stdout": subprocess.PIPE, "start_new_session": True, "text": True}
    with subprocess.Popen(command, cwd=shell.folder, **options) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        process.send_signal(signal.SIGUSR1)  # which that must not hide
        assert process.communicate(timeout=100)[0].startswith("worker\nreceived 2\n")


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


def test_a_wrong_view_is_found_and_a_right_one_is_not_counted(shell):
    script = """
        import torch
        from greenproof.shadow import Shadow
        shadow = Shadow("sim-cuda")
        library, KEY = torch.library.Library("aten", "IMPL"), "PrivateUse1"
        library.impl("unfold", lambda x, _, n, step: x.as_strided((4 // step + 1, n), (1, 1)), KEY)
        library.impl("transpose_", lambda x, *_: x, KEY)
        library.impl("_unsafe_view", lambda x, _: x.as_strided((2, 3), (1, 2)), KEY)
        with shadow as seen:
            x = torch.arange(6.0).to("sim")
            torch.ops.aten._unsafe_view(x, [2, 3]), x.view(2, 3).transpose_(0, 1)
            x.view(2, 3).unsqueeze_(0).squeeze_(), x.unsafe_split(4), x.unsafe_chunk(2)
            x[1:].sum(), x.unfold(0, 2, 1)[:3], x.unfold(0, 2, 2).sum()
            x.view(torch.bool).view(torch.uint8)
        print(*(f"{op.name} {op.status}" for op in seen.result.ops), sep=", ")
    """
    done = shell.python(shell.write("p.py", script))
    expected = "_to_copy right, _unsafe_view wrong, transpose wrong, sum right, unfold wrong\n"
    assert done.out == expected, done.err


def test_a_view_that_cannot_be_judged_is_a_gap(shell):
    script = """
        import torch
        from greenproof.shadow import Shadow
        from greenproof.support import resources
        with Shadow("sim-cuda") as seen:
            x = torch.arange(6.0).to("sim")
            resources.memory = lambda: 10
            x[1:]
        seen.check()
    """
    done = shell.python(shell.write("p.py", script))
    assert "slice: 1 of 1 call: its tensors could not be read (MemoryError)" in done.err, done.err


def test_work_on_the_device_is_judged_though_its_operands_lie_elsewhere(shell):
    shell.write(
        "elsewhere.py",
        """
        import torch
        from greenproof.emulator.device import interceptors
        from greenproof.shadow import formula

        @torch.library.custom_op("acme::decode", mutates_args=())
        def decode(x: torch.Tensor, device: torch.device) -> torch.Tensor:
            return x.to(device) / 255

        @torch.library.custom_op("acme::offload", mutates_args=())
        def offload(x: torch.Tensor) -> torch.Tensor:
            return x.to("sim").tanh().cpu()

        @torch.library.custom_op("acme::table", mutates_args=())
        def table(device: str) -> torch.Tensor:
            return torch.arange(4.0, device=device).cos().cpu()

        @torch.library.custom_op("acme::densify", mutates_args=())
        def densify(x: torch.Tensor) -> torch.Tensor:
            return x.to_dense().to("sim")

        def flipped(x):
            return x.flip(-1).view(torch.complex64)[..., 0]

        library = torch.library.Library("aten", "IMPL")
        library.impl("view_as_complex", flipped, "PrivateUse1")
        formula("acme::decode")(lambda x, device: x / 255)
        for name in "cos", "div", "tanh", "fill_":
            interceptors[name] = lambda op, *args, **kwargs: op(*args, **kwargs).mul_(2)
        x = torch.arange(8.0)
        decode(x, torch.device("sim")), offload(x), torch.ones_like(x.to("meta"), device="sim")
        table("sim"), densify(x.to_sparse()), torch.view_as_complex(x.view(4, 2).to("sim"))
        """,
    )
    done = shell("shadow", "--device", "sim-cuda", "--out", "out", "elsewhere.py")
    record = shadows.read(shell.folder / "out" / shadows.FILE)
    wrong = {op.name for op in record.having("wrong")}
    assert wrong == {"acme::decode", "cos", "tanh", "ones_like", "view_as_complex"}, done.out
    assert [gap.name for gap in shadows.gaps(record)] == ["acme::densify"]
