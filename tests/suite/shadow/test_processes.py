"""Programs of several processes: how each is followed, and what becomes of its result."""

import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from greenproof.records import jobs, run_folder, shadow_folder, shadow_results, shadows
from greenproof.shadow import Shadow
from greenproof.shadow.unseen import children
from greenproof.support import files

CHILDREN = """
import multiprocessing, os, subprocess, sys
import planting, torch

def work(op):
    planting.plant(op)
    getattr(torch, op)(torch.linspace(-2, 2, 9))
    assert "GREENPROOF_FOLLOW" not in os.environ

if __name__ == "__main__":
    for method, op in ("fork", "tanh"), ("spawn", "tan"), ("forkserver", "sinh"):
        (child := multiprocessing.get_context(method).Process(target=work, args=[op])).start()
        child.join()
    subprocess.run([sys.executable, "-c", "import children; children.work('cosh')"], check=True)
    subprocess.run([sys.executable, "-E", "-c", "pass"])
    subprocess.run([sys.executable, "-c", "import os; os.system('true'); import torch"])
    subprocess.run(["sh", "-c", f"true; exec {sys.executable} -c 'import torch'"])
"""


def test_children_are_followed_however_they_start_or_are_gaps(shell, write_planting):
    write_planting()
    done = shell("shadow", "--device", "cpu", shell.write("children.py", CHILDREN))
    record = shadows.read(done.folder / "shadow.json")
    assert {op.name: op.wrong_in for op in record.having("wrong")} == {
        op: [f"process {n}"] for n, op in enumerate(["tanh", "tan", "sinh", "cosh"], start=1)
    }, done.out
    assert [gap.reason.partition(" was")[0][:6] for gap in shadows.gaps(record)] == [
        "python",
        "sh",
        "before",
    ]
    shell(
        "shadow", "--device", "cpu", shell.write("children.py", "import torch; torch.ones(1) + 1")
    )
    # Its findings were not repeated, so the earlier job is kept, and its parts with it.
    assert len([*done.folder.glob("process-*")]) >= 4


def test_a_forks_own_children_are_followed(shell, write_planting):
    program = """
        import multiprocessing, planting, torch

        def work(*methods):
            if not methods:
                return planting.plant("tanh"), torch.linspace(-2, 2, 9).tanh()
            context = multiprocessing.get_context(methods[0])
            (child := context.Process(target=work, args=methods[1:])).start()
            child.join()

        if __name__ == "__main__":
            work("fork", "spawn")
    """
    write_planting()
    done = shell("shadow", "--device", "cpu", shell.write("p.py", program))
    record = shadows.read(done.folder / "shadow.json")
    assert ([op.name for op in record.having("wrong")], shadows.gaps(record)) == (["tanh"], [])


THREADS_IN_A_CHILD = """
import multiprocessing, sys, threading
import planting, torch

def work(queue):
    planting.plant("tanh")
    (thread := threading.Thread(target=torch.linspace(-2, 2, 9).tanh)).start()
    thread.join()
    queue.put("arrived")  # through a thread of the queue's own

if __name__ == "__main__":
    torch.ones(3).sum()
    context = multiprocessing.get_context("fork")
    (child := context.Process(target=work, args=[queue := context.Queue()])).start()
    child.join()
    print(queue.get(timeout=10))
"""


def test_the_threads_of_a_fork_run_and_are_judged(shell, write_planting):
    write_planting()
    done = shell("shadow", "--device", "cpu", shell.write("child.py", THREADS_IN_A_CHILD))
    record = shadows.read(done.folder / "shadow.json")
    assert ("arrived" in done.out, [op.name for op in record.having("wrong")]) == (True, ["tanh"])


POOLS = """
import multiprocessing, time, torch

def work(seconds):
    torch.ones(3).cos()
    time.sleep(seconds)

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, [0] * 4)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(work, [0])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(work, [0])
        pool.apply_async(work, [600])
"""


def test_only_a_pool_that_is_terminated_at_work_is_a_gap(shell):
    done = shell("shadow", "--device", "cpu", shell.write("pools.py", POOLS))
    [gap] = shadows.gaps(shadows.read(done.folder / "shadow.json"))
    assert "died" in gap.reason


THREAD_POOLS = """
import torch
from multiprocessing.pool import ThreadPool

with ThreadPool(2) as pool:
    pool.map(torch.cos, torch.ones(3, 2))
left_open = ThreadPool(1)
"""


def test_a_pool_of_threads_ends_as_it_does_unwatched(shell):
    done = shell("shadow", "--device", "cpu", shell.write("threads.py", THREAD_POOLS))
    assert (done.code, "Traceback" in done.out + done.err) == (0, False)


ENDINGS = """
import multiprocessing, subprocess, sys, time, torch

def work(code):
    torch.ones(3).cos()
    time.sleep(0.3)
    raise SystemExit(code)

if __name__ == "__main__":
    kinds = ("fork", 0), ("fork", 0), ("spawn", 1)
    children = [multiprocessing.get_context(m).Process(target=work, args=[c]) for m, c in kinds]
    for action in "start", "join":
        for child in children:
            getattr(child, action)()
    subprocess.run([sys.executable, "-c", "import endings; endings.work(2)"])
"""


def test_a_child_that_fails_is_a_gap_and_its_healthy_siblings_are_none(shell):
    done = shell("shadow", "--device", "cpu", shell.write("endings.py", ENDINGS))
    reasons = " ".join(
        gap.reason for gap in shadows.gaps(shadows.read(done.folder / "shadow.json"))
    )
    assert (done.code, re.findall(r"process (\d)", reasons)) == (4, ["3", "4"]), done.out


def test_rejudge_passes_no_job_that_lacks_a_rank(shell):
    program = shell.write("program.py", "import torch; torch.ones(3).cos()")
    alone = shell("shadow", "--device", "cpu", "--keep-calls", program, RANK="0", WORLD_SIZE="2")
    done = shell("rejudge", alone.folder)
    assert (done.code, "no result of rank 1" in done.err) == (4, True)


@pytest.mark.parametrize("keep_calls", [False, True])
def test_the_programs_values_are_stored_only_when_asked(shell, write_planting, keep_calls):
    write_planting("plant('tanh')")
    program = shell.write("program.py", "import torch; torch.full((300,), 1.2345678).tanh()")
    options = ["--import", "planting", *["--keep-calls"] * keep_calls]
    done = shell("shadow", "--device", "cpu", *options, program)
    [data] = done.folder.glob("reproducers/*.npz")
    assert (np.float32(1.2345678).tobytes() in np.load(data)["x0"].tobytes()) == keep_calls
    assert (done.folder / "calls").exists() == ("own tensors" in done.out) == keep_calls


def test_the_next_job_keeps_a_killed_jobs_findings_and_an_edited_reproducer(shell, write_planting):
    write_planting("plant('tanh')")
    shell.write("child.py", "import torch, planting; torch.rand(300).tanh()")
    job = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    command = "shadow", "--device", "cpu", "--import", "planting"
    out = shell(*command, shell.write("job.py", job)).folder
    [script] = out.glob("process-1/reproducers/*.py")
    script.write_text(script.read_text() + "# my notes")
    # As a kill leaves it: only the child's own record has the finding.
    running = replace(shadows.read(out / "shadow.json"), ending="running", ops=[])
    (out / "shadow.json").write_text(files.to_json(running))
    (out / "process-id-7").mkdir()
    shutil.copy(out / "process-1/shadow.json", out / "process-id-7")
    shell(*command, shell.write("failing.py", "raise SystemExit(3)"))
    [kept] = map(shadows.read, out.glob("earlier-runs/*/shadow.json"))
    assert [op.name for op in kept.having("wrong")] == ["tanh"]
    assert (out / "process-1/shadow.json").exists()
    for each in run_folder.kept(out, shadows.FILE):  # whose parts would stay with it
        each.unlink()
    shell(*command, shell.write("whole.py", "import torch; torch.ones(3).cos()"))
    assert (script.exists(), (out / "process-1/shadow.json").exists()) == (True, False)


def test_a_rank_that_fails_is_no_gap_to_accept(shell):
    program = "import os, torch; torch.ones(3).cos(); raise SystemExit(int(os.environ['RANK']))"
    words = "--device", "cpu", "--allow-unjudged", "child-processes", shell.write("p.py", program)
    for rank in "01":
        out = shell("shadow", *words, RANK=rank, WORLD_SIZE="2").folder
    assert shadows.exit_code(shadow_results.whole(out)) == 4


def test_a_formula_may_name_an_op_that_only_a_child_defines():
    with Shadow("cpu") as child:
        torch.ones(2).exp()
    errors = [f"{name}: {shadows.NO_SUCH_OP}." for name in ("exp", "acme::typo")]
    main = replace(child.result, ops=[shadows.OpResult("mm")], errors=errors)
    assert jobs.combined(main, {"process 1": child.result}).errors == errors[1:]


def test_a_job_whose_worker_died_replaces_no_whole_result(tmp_path):
    with Shadow("cpu", out=tmp_path) as seen:
        torch.ones(2).exp()
    died = [shadows.Gap(shadows.CHILD_PROCESSES, "process 1 died")]
    shadow_folder.publish(replace(seen.result, unseen=died), [], tmp_path)
    assert shadows.read(tmp_path / "last-whole-run" / shadows.FILE).unseen == []


@pytest.mark.slow
def test_a_child_that_nobody_joins_may_still_fail(shell):
    program = """
        import multiprocessing, time, torch

        def work(is_ready):
            torch.ones(2).cos(), is_ready.set(), time.sleep(1)
            raise SystemExit(3)

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            context.Process(target=work, args=[is_ready := context.Event()]).start()
            is_ready.wait()
    """
    done = shell("shadow", "--device", "cpu", shell.write("unjoined.py", program))
    assert (done.code, "process 1 failed" in done.out) == (4, True), done.out


@pytest.mark.slow
def test_the_hosts_collectives_earn_an_accelerator_no_pass(shell):
    program = """
        import torch
        from torch import distributed as d
        d.init_process_group("gloo", store=d.HashStore(), rank=0, world_size=1)
        d.all_reduce(torch.ones(4))
    """
    done = shell(
        "shadow", "--device", "sim-cuda", shell.write("p.py", program), GLOO_SOCKET_IFNAME="lo"
    )
    assert done.code == 4, done.out


@pytest.mark.parametrize("program", ["first.py", "another.py"])
def test_a_jobs_parts_last_as_long_as_its_result(tmp_path, program):
    with Shadow("cpu") as seen:
        torch.ones(2).exp()
    shadow_folder.publish(replace(seen.result, program="first.py", job="1"), [], tmp_path)
    shadow_folder.publish(replace(seen.result, part_of="1"), [], tmp_path / "rank-0")
    shadow_folder.publish(later := replace(seen.result, program=program, job="2"), [], tmp_path)
    shadow_folder.remove_earlier_parts(later, tmp_path)
    assert (tmp_path / "rank-0").exists() == (program == "another.py")


def test_a_fork_does_not_await_the_threads_that_judging_started(shell):
    program = """
    import os, signal, torch
    from greenproof.shadow import Shadow

    def compute_in_a_fork():
        if not (child := os.fork()):
            signal.alarm(60)
            torch.set_num_threads(2)
            os._exit(int(torch.ones(2**20).cos().sum() < 0))
        print(os.waitpid(child, 0)[1])

    with Shadow("cpu"):
        torch.nn.Linear(784, 256)
        compute_in_a_fork()
    with Shadow("cpu"):
        torch.nn.Linear(784, 256)
    torch.set_num_threads(1)
    compute_in_a_fork()
    """
    assert shell.python(shell.write("p.py", program), OMP_NUM_THREADS="2").out.split() == ["0", "0"]


def test_a_shadow_does_not_await_the_threads_that_its_process_lost_in_a_fork(shell):
    program = """
    import os, signal, torch

    torch.ones(2**20).cos()
    if not os.fork():
        from greenproof.shadow import Shadow

        signal.alarm(60)
        with Shadow("cpu"):
            torch.randn(100)
            if not os.fork():
                os._exit(0)
            os.wait()
        os._exit(torch.get_num_threads())
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert shell.python(shell.write("p.py", program), OMP_NUM_THREADS="2").out.split() == ["2"]


def test_a_child_that_imports_torch_in_a_thread_is_a_gap(shell):
    child = "import asyncio; asyncio.run(asyncio.to_thread(__import__, 'torch'))"
    program = f"""
    import subprocess, sys, torch
    torch.ones(1) + 1
    subprocess.run([sys.executable, "-c", {child!r}])
    """
    done = shell("shadow", "--device", "cpu", shell.write("p.py", program))
    assert (done.code, "its work is not seen" in done.out) == (4, True)


@pytest.mark.parametrize("path", ["scripts/test", "./scripts/test", "{}/scripts/test"])
def test_a_projects_script_is_no_utility(shell, gaps_of, monkeypatch, path):
    shell.write("scripts/test", "#!/bin/sh\n").chmod(0o755)
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr(children, "_PROJECT", shell.folder)
    assert gaps_of(lambda: subprocess.run([path.format(shell.folder)]))[0] == {"child-processes"}
    assert not gaps_of(lambda: subprocess.run([shutil.which("test")]))[0]


def test_threads_start_their_processes_one_at_a_time(shadowed, monkeypatch):
    """Or one would read the environment while it is changed for another."""
    starting, most = [], []

    def start(process, *_, **__):
        starting.append(process)
        time.sleep(0.05)
        most.append(len(starting))
        starting.remove(process)

    monkeypatch.setattr(subprocess.Popen, "__init__", start)
    with ThreadPoolExecutor(4) as threads:
        shadowed(lambda: [*threads.map(subprocess.Popen, ["true"] * 4)])
    assert most == [1] * 4


def test_a_fork_servers_child_keeps_its_threads_and_may_exit_from_any(shell):
    program = """
    import multiprocessing, os, threading

    def work():
        import torch

        print(torch.ones(torch.get_num_threads()).sum().item(), flush=True)
        threading.Thread(target=os._exit, args=[0]).start()

    if __name__ == "__main__":
        multiprocessing.get_context("forkserver").Process(target=work).start()
    """
    done = shell("shadow", "--device", "cpu", shell.write("p.py", program), OMP_NUM_THREADS="2")
    assert done.out.startswith("2.0")
