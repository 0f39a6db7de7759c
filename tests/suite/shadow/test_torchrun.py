"""Jobs under torchrun, and their collectives, with gloo on the loopback interface."""

import json

import pytest

from greenproof import cli
from greenproof.records import shadow_folder, shadows

JOB = """
import os, sys, torch
from torch import distributed as d, nn
from torch.distributed import _functional_collectives as functional, fsdp

def every_collective(rank, dtype):
    def x(*shape):
        return (10 * torch.randn(*shape)).to(dtype)
    for op in d.ReduceOp.SUM, d.ReduceOp.MAX:
        d.all_reduce(x(100), op)
    d.all_reduce(x(2**19))
    d.broadcast(x(5, 3), 1)
    d.reduce(x(9), 1)
    d.all_gather([x(4), x(4)], x(4))
    d.reduce_scatter(x(4), [x(4), x(4)])
    d.all_to_all_single(x(2 * rank + 2), x(3), [rank + 1] * 2, [1, 2])
    d.gather(x(3), None if rank else [x(3), x(3)])
    d.scatter(x(3), None if rank else [x(3), x(3)])
    functional.all_reduce(x(11), "sum", d.group.WORLD) + 1
    # Rank 1 enters this only after rank 0 has gone on, so waiting for it would never end.
    late, result = d.group.WORLD.get_group_store(), x(7)
    late.wait([f"late {dtype}"]) if rank else None
    work = d.all_reduce(result, async_op=True)
    torch.zeros_like(result)
    late.set(f"late {dtype}", "1")
    work.wait()
    result.mul_(2)

def averaged(group, bucket):
    future = d.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0].div_(2))

def model():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))

d.init_process_group("gloo")
rank = d.get_rank()
torch.manual_seed(rank)
if sys.argv[1:]:
    exec(sys.argv[1])
hooked = nn.parallel.DistributedDataParallel(model())
hooked.register_comm_hook(None, averaged)
sharded = fsdp.fully_shard(model(), mesh=d.init_device_mesh("cpu", (2,)))
flat = fsdp.FullyShardedDataParallel(model(), device_id=torch.device("cpu"))
for each in nn.parallel.DistributedDataParallel(model()), hooked, sharded, flat:
    optimizer = torch.optim.SGD(each.parameters(), 0.1)
    for step in range(2):
        each(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
for dtype in torch.bfloat16, torch.int64:
    every_collective(rank, dtype)
d.destroy_process_group()
"""
FAULTS = """
library = torch.library.Library("c10d", "IMPL")
def all_reduce(tensors, group, op, *_):
    backend = d.ProcessGroup.unbox(group)._get_backend(torch.device("cpu"))
    options = d.AllreduceOptions()
    options.reduceOp = d.ReduceOp.RedOpType(op.op())
    work = backend.allreduce(tensors, options)
    if tensors[0].numel() == 100 and work.wait():
        tensors[0][-1] += 1 - rank
    return tensors, work.boxed()
library.impl("allreduce_", all_reduce, "CPU")
def broadcast(tensors, group, root, *_):
    options = d.BroadcastOptions()
    options.rootRank = root
    work = d.ProcessGroup.unbox(group)._get_backend(torch.device("cpu")).broadcast(tensors, options)
    if tensors[0].shape == (5, 3) and work.wait() and rank == root:
        tensors[0].zero_()
    return tensors, work.boxed()
library.impl("broadcast_", broadcast, "CPU")
if rank:
    import planting
    planting.plant("tanh")
"""


@pytest.fixture
def torchrun(shell, write_planting):
    def torchrun(*code, options=(), job=JOB):
        launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        words = [*options, *launcher, shell.write("job.py", job), *code]
        write_planting()
        shell.seconds = 200
        return shell.installed("shadow", "--device", "cpu", *words, GLOO_SOCKET_IFNAME="lo")

    return torchrun


def test_a_healthy_job_passes_with_every_collective_judged(torchrun):
    done = torchrun(options=["--allow-unjudged", "threads"])
    assert done.code == 0, done.out + done.err
    record = shadows.read(done.folder / "shadow.json")
    # The hook divides in gloo's thread, unless its collective has ended first. Nothing else may.
    assert all("a future's callback" in gap.reason for gap in shadows.gaps(record))
    names = "all_gather all_reduce all_to_all broadcast gather reduce reduce_scatter scatter"
    assert sorted(op.name for op in record.ops if op.worst.is_collective) == names.split()
    assert sorted(path.name for path in done.folder.iterdir()) == [
        "rank-0",
        "rank-1",
        "shadow.json",
    ]


def test_a_wrong_op_and_a_wrong_collective_are_named_with_their_ranks(torchrun, shell, capsys):
    done = torchrun(FAULTS, options=["--keep-calls"])
    wrong = {
        op.name: op.wrong_in for op in shadows.read(done.folder / "shadow.json").having("wrong")
    }
    expected = {"tanh": ["rank 1"], "all_reduce": ["rank 0"], "broadcast": ["rank 1"]}
    assert (done.code, wrong) == (1, expected), done.out
    assert "tanh is wrong in: rank 1." in done.out
    assert "holds the program's own tensors" in done.out

    def command(*words):
        return cli.main([*map(str, words)]), capsys.readouterr().out

    packed, site = shell.folder / "job.zip", shell.folder / "site"
    assert (
        "NOT ACCEPTED: the submission is intact" in command("pack", done.folder, "--out", packed)[1]
    )
    assert "(100%)" in command("rejudge", packed)[1]
    changes = json.loads(command("compare", "--json", done.folder / "rank-0", packed)[1])["changes"]
    assert [each["id"] for each in changes if each["kind"] == "worse"] == ["tanh", "broadcast"]
    assert "with 1 device" in command("dashboard", "--results", done.folder, "--out", site)[1]
    assert "tanh (rank 1)" in next(site.glob("shadow-*.html")).read_text()


def test_a_rank_that_dies_hangs_nothing_and_is_named(torchrun):
    done = torchrun("os.kill(os.getpid(), 9) if rank else d.all_reduce(torch.ones(3))")
    assert (done.code, "rank 1 died" in done.out) == (4, True), done.out


TWO_GROUPS = """
import datetime, threading, time, torch
from torch import distributed as d

patience = datetime.timedelta(seconds=20)
d.init_process_group("gloo", timeout=patience)
groups = [d.group.WORLD, d.new_group(timeout=patience)]

def reduce(number):
    time.sleep(number == d.get_rank())  # so that each rank first waits in another group
    d.all_reduce(torch.ones(2), group=groups[number])

(thread := threading.Thread(target=reduce, args=[1])).start()
reduce(0)
thread.join()
d.destroy_process_group()
"""


def test_a_thread_that_waits_for_a_collective_holds_up_no_other(torchrun):
    done = torchrun(job=TWO_GROUPS)
    assert done.code == 0, done.out + done.err


@pytest.mark.parametrize(("restarts", "why"), [("3", "program again"), ("0", "not every rank")])
def test_no_program_starts_that_a_finding_would_restart_or_end(
    shell, monkeypatch, capsys, restarts, why
):
    monkeypatch.setattr(shadow_folder, "_START_PATIENCE", 0)
    (shell.folder / "out/rank-1").mkdir(parents=True)  # an earlier job's
    launched = {"TORCHELASTIC_MAX_RESTARTS": restarts, "RANK": "0", "WORLD_SIZE": "2"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    words = ["shadow", "--device=cpu", f"--out={shell.folder}/out", str(shell.write("p.py", ""))]
    assert (cli.main(words), why in capsys.readouterr().err) == (2, True)


def test_torchrun_may_start_a_shadow_for_each_rank(shell):
    launcher = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    program = shell.write("p.py", "import torch; torch.ones(3).exp()")
    done = shell.python(
        "-m", *launcher.split(), "-m", "greenproof", "shadow", "--device=cpu", program
    )
    assert (done.code, cli.main(["show", str(done.folder)])) == (0, 0), done.err
