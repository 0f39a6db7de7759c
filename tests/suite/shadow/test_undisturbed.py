"""The shadow takes nothing from the program: no exception, stream, module or life."""

import io
import json
import os
import threading
import time

import pytest
import torch

from greenproof.judge import blocks
from greenproof.records import shadows
from greenproof.shadow import Shadow
from greenproof.shadow.ledger import Ledger


def test_progress_does_not_need_the_programs_stream(monkeypatch):
    monkeypatch.setattr("greenproof.shadow.session._PROGRESS_SECONDS", -1)
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    with Shadow("cpu", progress=True) as seen:
        monkeypatch.setattr("sys.stderr", object())
        [torch.ones(2) for _ in range(40)]
        assert "judged" in stream.getvalue()
        stream.close()
        [torch.ones(2) for _ in range(40)]
    seen.check()


def test_a_view_of_a_freed_tensor_is_a_gap(shell):
    program = """
    import torch
    from greenproof.shadow import watcher
    x = torch.ones(64).to("sim").exp()
    watcher.is_freed = lambda tensor: tensor is x  # mocked: the emulator cannot resize a storage
    x[3]
    """
    done = shell("shadow", "--device", "sim-cuda", shell.write("program.py", program))
    assert (done.code, "memory was freed" in done.out) == (4, True)


def test_quantised_and_freed_tensors_and_the_scripts_own_modules(shell):
    shell.write("secrets.py", "KEY = 'own'")
    shell.write("profile.py", "open('ran', 'w')")
    shell.write("encodings.py", "")
    program = """
    import torch
    from secrets import KEY
    assert __import__("__mp_main__").KEY is KEY  # where a spawned child's classes are looked up
    KEY.encode("cp437")
    x = torch.nn.functional.gelu(torch.ones(64))
    torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    x.untyped_storage().resize_(0)
    print(KEY, torch.zeros_like(x).sum().item(), x.new_ones(2).sum().item())
    """
    done = shell("shadow", "--device", "cpu", shell.write("program.py", program))
    assert (done.code, "own 0.0 2.0" in done.out) == (4, True)
    assert "--allow-unjudged quantize_per_tensor\n" in done.out
    assert not (shell.folder / "ran").exists()


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (0, 1)])
def test_a_few_draws_are_judged_with_more_and_the_program_keeps_its_own(shell, factor, code):
    fault = f"""
    from greenproof.emulator import interceptors
    interceptors["multinomial"] = lambda op, *args, **kwargs: op(*args, **kwargs).mul_({factor})
    """
    program = """
    import torch
    torch.manual_seed(0)
    torch.multinomial(torch.ones(2, 500).to("sim"), 1)
    after = torch.rand(())
    torch.ones(2, 500).to("sim").exp().sum()
    torch.manual_seed(0)
    torch.multinomial(torch.ones(2, 500).to("sim"), 1)  # a repeat, which is not drawn again
    assert after == torch.rand(())
    """
    shell.write("fault.py", fault)
    script = shell.write("program.py", program)
    done = shell("shadow", "--device", "sim-cuda", "--import", "fault", script)
    assert (done.code, "The program failed" in done.out) == (code, False)


def test_a_result_of_nan_alone_does_not_stand_for_later_calls():
    with Shadow("cpu") as seen:
        [torch.full((9,), value).sqrt() for value in (torch.nan, 4.0)]
    assert [op.judged for op in seen.result.ops if op.name == "sqrt"] == [2]


@torch.library.custom_op("undisturbed::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


LIBRARY = torch.library.Library("undisturbed", "FRAGMENT")
LIBRARY.define("cube(Tensor x) -> Tensor")
LIBRARY.impl("cube", lambda x: x @ x @ x, "CompositeImplicitAutograd")
REAL, COMPLEX = (torch.arange(64.0).view(8, 8).cos().to(t) for t in (torch.float32, torch.cfloat))
INSIDE_AN_OP = {
    "autocast": lambda: torch.einsum("ab,bc->ac", REAL, REAL),
    "autocast in a kernel": lambda: torch.bilinear(REAL, REAL, REAL[None]),
    "a composite of another library": lambda: torch.ops.undisturbed.cube(REAL),
    "autocast in a custom op": lambda: square(REAL),
    "a conjugate in a composite": lambda: torch.fft.hfft(COMPLEX * 1j),
    "a conjugate in a kernel": lambda: torch.linalg.pinv(COMPLEX + 1j * torch.eye(8)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", INSIDE_AN_OP)
def test_what_a_dispatch_mode_switches_off_stays_on(name, mode):
    with mode(), torch.autocast("cpu"):
        plain = INSIDE_AN_OP[name]()
        with Shadow("cpu") as seen:
            watched = INSIDE_AN_OP[name]()
    assert (watched.dtype, watched.equal(plain)) == (plain.dtype, True)
    assert not seen.result.having("wrong")


@pytest.mark.parametrize(
    ("name", "fault", "draw"),
    [
        ("bernoulli", "zero_()", "torch.bernoulli(torch.rand(100, 100).to('sim'))"),
        ("randperm", "copy_(torch.arange(10))", "torch.randperm(10, device='sim')"),
        ("normal_", "mul_(2)", "torch.randn(100, device='sim')"),
        ("normal_", "mul_(2)", "torch.empty(1, device='sim').normal_()"),
    ],
)
def test_grossly_wrong_draws(shell, name, fault, draw):
    planted = f"""
    import torch
    from greenproof.emulator import interceptors
    for name in "{name}", "{name}_":
        interceptors[name] = lambda op, *args, **kwargs: op(*args, **kwargs).{fault}
    """
    shell.write("fault.py", planted)
    program = shell.write("program.py", f"import torch; {draw}")
    assert shell("shadow", "--device", "sim-cuda", "--import", "fault", program).code == 1


@pytest.mark.parametrize("ending", ["", "; exit(1)"])
def test_a_finding_outlives_a_run_of_another_script_of_that_name(shell, ending):
    shell.write("vision/train.py", f"import torch; (-torch.ones(9)).log(){ending}")
    shell.write("text/train.py", "import torch; (-torch.ones(2)).log()")
    for folder in "vision", "text":
        done = shell("shadow", "--device", "cpu", f"{folder}/train.py")
    programs = {
        json.loads(each.read_text())["program"] for each in done.folder.rglob("shadow.json")
    }
    assert programs == {"vision/train.py", "text/train.py"}


def test_a_nan_finding_outlives_another_block_with_the_same_folder(tmp_path):
    for x in -torch.ones(3), torch.ones(3):
        with Shadow("cpu", out=tmp_path):
            x.log()
    assert json.loads((tmp_path / "last-whole-run/shadow.json").read_text())["nonfinite"]


def test_no_late_work_escapes(shell):
    """Each op has no formula, and so is a gap by its name."""
    child = """
    import atexit
    atexit.register(lambda: torch.geqrf(torch.eye(3)))
    import torch
    """
    program = """
    import multiprocessing, subprocess, sys, torch, weakref
    subprocess.run([sys.executable, "child.py"], check=True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(subprocess.call, [[sys.executable, "-E", "-c", ""]])
    weakref.finalize(torch, torch.linalg.matrix_exp, torch.ones(2, 2))

    from greenproof.shadow import formula
    torch.library.define("acme::twice", "(Tensor x) -> Tensor")
    torch.library.impl("acme::twice", "cpu", lambda x: 2 * x)
    formula("acme::twice")(lambda x: 2 * x)
    """
    shell.write("child.py", child)
    done = shell("shadow", "--device", "cpu", shell.write("program.py", program))
    gaps = shadows.gaps(record := shadows.read(done.folder / "shadow.json"))
    assert not record.errors
    assert {gap.name for gap in gaps} == {"geqrf", "linalg_matrix_exp", "child-processes"}


def test_the_interpreters_flags_hold_and_an_open_file_is_flushed(shell):
    program = """
        import sys, torch
        log = open("log.txt", "w")

        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x, _):
                context.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(context, gradient):
                return 2 * gradient * context.saved_tensors[0], None

        class Options:
            def __init__(self): ...

        class Worker(torch.multiprocessing.Process):
            def run(self): ...

        (worker := Worker()).start()
        worker.join()
        y = Square.apply(torch.nn.functional.gelu(torch.rand(3, requires_grad=True)), Options())
        y.sum().backward()
        log.write(f"{sys.stdout.write_through} {sys.warnoptions}")
    """
    words = ["-m", "greenproof", "shadow", "--device", "cpu", shell.write("p.py", program)]
    assert shell.python("-u", "-Wonce", *words, PYTHONUNBUFFERED="").code == 0
    assert (shell.folder / "log.txt").read_text() == "True ['once']"


def test_a_child_keeps_its_own_modules_and_runs_no_other(shell):
    shell.write("secrets.py", "KEY = 'own'")
    shell.write("statistics.py", "open('ran', 'w')")
    child = """
        import logging, os, pickle, sys
        sys.path.insert(0, "src")
        import torch, secrets, logging.handlers
        assert os.environ["PYTHONPATH"].endswith(":more")
        print(secrets.KEY, torch.ones(2).exp(), pickle.dumps(os.system))
    """
    shell.write("child.py", child)
    (shell.folder / "src").mkdir()
    shell.write("src/logging.py", "")
    program = "import os, sys; os.system(f'PYTHONPATH=$PYTHONPATH:more {sys.executable} child.py')"
    options = "--device", "cpu", "--allow-unjudged", "child-processes"
    done = shell("shadow", *options, shell.write("program.py", program))
    assert (done.code, "own" in done.out, (shell.folder / "ran").exists()) == (0, True, False)


def test_a_shell_that_adds_to_an_empty_python_path_still_has_the_current_folder_on_it(shell):
    shell.write("here.py", "")
    shell.write("bin/child.py", "import here, torch; torch.ones(2).exp()")
    command = "f'PYTHONPATH=$PYTHONPATH:more {sys.executable} bin/child.py'"
    program = shell.write("program.py", f"import os, sys; assert not os.system({command})")
    options = "--device", "cpu", "--allow-unjudged", "child-processes"
    done = shell("shadow", *options, program, PYTHONPATH="")
    assert done.code == 0, done.err


def test_an_open_shadow_is_not_entered_again():
    with Shadow("cpu") as seen:
        with pytest.raises(RuntimeError, match="open already"), seen:
            pass
        torch.zeros(2).cos()
    with seen:
        torch.zeros(2).sin()
    assert {"cos", "sin"} <= {op.name for op in seen.result.ops}


def test_a_thread_runs_under_nested_shadows():
    with Shadow("cpu") as outer, Shadow("cpu") as inner:
        (thread := threading.Thread(target=torch.ones(3).erf)).start()
        thread.join()
    assert all("erf" in {op.name for op in each.result.ops} for each in (outer, inner))


def test_a_judgement_leaves_the_default_type_to_other_threads(monkeypatch):
    def review(self, *args, original=Ledger.review, **options):
        torch.set_default_dtype(torch.float64)  # as another thread may, just then
        return original(self, *args, **options)

    x, seen, of = torch.ones(3), [], blocks.of
    monkeypatch.setattr(Ledger, "review", review)
    monkeypatch.setattr(blocks, "of", lambda *a: seen.append(torch.get_default_dtype()) or of(*a))
    try:
        with Shadow("cpu"):
            x.cos()
    finally:
        torch.set_default_dtype(torch.float32)
    assert set(seen) == {torch.float64}


def test_a_fork_waits_for_another_threads_judgement(monkeypatch):
    has_begun, has_ended, of = threading.Event(), threading.Event(), blocks.of

    def slowly(*args):
        has_begun.set()
        time.sleep(0.2)
        has_ended.set()
        return of(*args)

    x = torch.ones(3)
    monkeypatch.setattr(blocks, "of", slowly)
    with Shadow("cpu"):
        (thread := threading.Thread(target=x.cos)).start()
        has_begun.wait()
        if not (child := os.fork()):
            os._exit(not has_ended.is_set())
        thread.join()
        assert os.waitpid(child, 0)[1] == 0
