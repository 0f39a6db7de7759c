"""A pool that is split over several runners."""

import json
from dataclasses import replace

import pytest

from greenproof.fleet import gate, job, pools
from greenproof.records import receipt
from greenproof.records.runs import Check, Shard
from greenproof.support.errors import CommandError

POOL = (
    '[pools.h100]\nlabels = ["gpu"]\ntarget = "cpu"\nprofile = "quick"\nshards = 3\ntimeout = 900\n'
)


@pytest.fixture
def pool(shell):
    return pools.load(shell.write("greenproof-pools.toml", POOL + "minutes = 600"))[0]


def test_each_shard_is_a_job_and_only_the_first_is_timed(pool, shell, tmp_path):
    jobs = json.loads(shell("fleet", "plan").out.splitlines()[0].removeprefix("jobs="))
    assert [(j["shard"], j["artifact"], j["minutes"]) for j in jobs] == [
        (f"{k}/3", f"h100.{k}", 600) for k in (1, 2, 3)
    ]
    first, second = ([*job._commands(pool, tmp_path, s, timed=True)] for s in pool.parts[:2])
    assert ([words[0] for words in first], len(second)) == (["run", "bench"], 1)
    assert {"--shard=2/3", "--timeout=900.0"} <= set(second[0])
    assert shell("fleet", "run", "h100", "--shard", "1/2").code == 2


@pytest.mark.parametrize(
    ("share", "change", "outcome"),
    [
        (0.1, lambda shards: shards, "passed"),
        (3, lambda shards: shards, "failed"),
        (0.1, lambda shards: shards[:2], "incomplete"),
        (0.1, lambda shards: [*shards[:2], shards[1]], "incomplete"),
        (0.1, lambda shards: [*shards[:2], replace(shards[2], seed=1)], "incomplete"),
        (0.1, lambda s: [*s[:2], replace(s[2], date="2020-01-01T00:00:00Z")], "incomplete"),
        (3, lambda shards: [replace(s, seed=n) for n, s in enumerate(shards)], "failed"),
        (0.1, lambda shards: [], "no result"),
    ],
)
def test_the_gate_needs_them_all(pool, result, split, save, tmp_path, share, change, outcome):
    for number, shard in enumerate(change(split(result(share=share), 3)), start=1):
        save(tmp_path / f"shard-{number}", run=shard)
    assert gate.judge(pool, tmp_path).outcome == outcome


@pytest.mark.parametrize(("stopped", "code"), [(None, 0), ("it was interrupted", 4)])
def test_a_job_answers_for_its_own_shard(pool, result, split, save, tmp_path, stopped, code):
    save(tmp_path / "shard-2", run=replace(split(result(), 3)[1], stopped=stopped))
    assert gate.judge(pool, tmp_path, shards=[Shard(2, 3)]).code == code


def test_a_shard_that_could_judge_nothing_has_not_passed(pool, result, split, save, tmp_path):
    shard = split(result(), 3)[1]
    blank = [Check(check.id, check.requirement, "unsupported") for check in shard.checks]
    save(tmp_path / "shard-2", run=replace(shard, checks=blank))
    assert gate.judge(pool, tmp_path, shards=[Shard(2, 3)]).code == 4


def test_a_sharded_job_outdates_the_pools_unsharded_result(shell, save, whole_run):
    shell.write("greenproof-pools.toml", POOL + 'python = "false"')
    out = save(shell.folder / "greenproof-run/h100", run=whole_run())
    assert shell("fleet", "run", "h100").code == shell("show", out).code == 4


def test_and_an_unsharded_job_its_shards(shell, save, whole_run, split):
    shell.write("greenproof-pools.toml", POOL.replace("shards = 3", 'python = "false"'))
    receipt.write(shard := shell.folder / "greenproof-run/h100/shard-1", "h100", "")
    save(shard, run=split(whole_run(), 1)[0])
    assert shell("fleet", "run", "h100").code == shell("merge", shard, "--out", "m").code == 4


def test_no_shard_is_the_pools_baseline(pool, result, split, save, tmp_path):
    for number, shard in enumerate(split(result(share=3), 3), 1):
        save(tmp_path / f"shard-{number}", run=shard)
    for number in 1, 2, 3:
        pool.baseline = str(tmp_path / f"shard-{number}")
        assert "its own baseline" in gate.judge(pool, tmp_path).reasons[0]
        with pytest.raises(CommandError, match="its own baseline"):
            job.run(pool, tmp_path, pool.parts, timed=False)
