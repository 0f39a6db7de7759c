"""Shards cover a run once, and only all of them together pass."""

import os
import random
import subprocess
from dataclasses import replace
from datetime import date

import pytest
import yaml

from greenproof import cli
from greenproof.cli import judging
from greenproof.records import history, merging, run_folder, waivers
from greenproof.records.runs import Check, SettledNeed, Shard, Waiver
from greenproof.run import journal, runner, sharding
from greenproof.run.schedule import DIGESTS, FinishedCheck, Planned
from greenproof.support.errors import CommandError, Exit


@pytest.mark.parametrize("count", [1, 2, 4, 7, 256])
def test_shards_cover_each_check_once_whatever_the_order(count):
    draw = random.Random(count)
    plan = [Planned(f"check{n}", "1.2", None, f"op{draw.randrange(90)}") for n in range(600)]

    def divided():
        return [sharding.of_shard(plan, Shard(k + 1, count), "ops", "quick") for k in range(count)]

    shards = divided()
    draw.shuffle(plan)
    assert (divided(), sum(map(len, shards)), len(set().union(*shards))) == (shards, 600, 600)
    groups = [{each.group for each in plan if each.id in shard} for shard in shards]
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_the_digests_processes_count_towards_a_shards_time():
    plan = [Planned(f"check{n}", "1.2", None, DIGESTS if n < 2 else f"op{n}") for n in range(50)]
    assert sharding.of_shard(plan, Shard(1, 2), "core", "quick") == {"check0", "check1"}


def test_only_all_shards_pass(whole_run, failed_run, split):
    for run in whole_run(), failed_run:
        shards = dict(enumerate(split(run, 3)))
        merged = merging.merged(shards)
        assert (merged.verdict, merged.objections) == (run.verdict, None)
        assert sorted(merged.checks, key=str) == sorted(run.checks, key=str)
    shards = dict(enumerate(split(whole_run(), 3)))
    assert {shard.verdict for shard in shards.values()} == {"incomplete"}
    lacking = merging.merged({0: shards[0], 2: shards[2]})
    assert (lacking.verdict, lacking.stopped) == ("incomplete", "shards missing, of 3: 2")
    emptied = replace(shards[1], checks=[])
    assert merging.merged(shards | {1: emptied}).verdict == "incomplete"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda run: {"shard": Shard(1, 2)}, "are both shard 1/2"),
        (lambda run: {"shard": Shard(2, 3)}, "the number of shards is 3"),
        (lambda run: {"shard": None}, "is no shard"),
        (lambda run: {"seed": 4}, "--seed is 4"),
        (lambda run: {"suite": replace(run.suite, code="edited")}, "greenproof's code is edited"),
        (lambda run: {"environment": {"torch": "2.5"}}, "torch is 2.5"),
        (lambda run: {"device": replace(run.device, facts={"driver": "9"})}, "driver is 9"),
        (lambda run: {"device": replace(run.device, name="Other")}, "the device is Other"),
        (lambda run: {"capabilities": [SettledNeed("float64", "absent", "")]}, "devices differ"),
        (lambda run: {"checks": [Check(run.not_run[0], "1.2", "pass")]}, "in two shards"),
    ],
)
def test_a_mismatched_shard_is_refused(whole_run, split, change, reason):
    first, second = split(whole_run(capabilities=[SettledNeed("float64", "works", "")]), 2)
    with pytest.raises(CommandError, match=reason):
        merging.merged({"a": first, "b": replace(second, **change(second))})


@pytest.mark.parametrize("crashing", [0, 1])
def test_a_probes_crash_in_any_shard_is_kept(whole_run, split, crashing):
    raised = SettledNeed("float16", "error", "")
    shards = dict(enumerate(split(whole_run(capabilities=[raised]), 2)))
    shards[crashing].capabilities = [replace(raised, crashed=True)]
    assert [need.crashed for need in merging.merged(shards).capabilities] == [True]


@pytest.mark.parametrize(
    ("code", "leaves", "succeeds"),
    [(4, "", True), (1, "", True), (4, "unfinished", False), (3, "", False)],
)
def test_the_schedulers_scripts(shell, root, code, leaves, succeeds):
    path = shell.stand_in("greenproof", f'echo "$@"; mkdir -p run/shard-2/{leaves}; exit {code}')
    job = yaml.safe_load((root / "examples/shards-kubernetes.yaml").read_text())
    [container] = job["spec"]["template"]["spec"]["containers"]
    variables = {"PATH": path, "RESULTS": "run", "JOB_COMPLETION_INDEX": "1"}
    variables |= {"SLURM_ARRAY_TASK_ID": "2", "SLURM_ARRAY_JOB_ID": "17"}
    pod, task = (
        subprocess.run(words, cwd=shell.folder, env=variables, capture_output=True, text=True)
        for words in (
            container["command"] + container["args"],
            ["bash", root / "examples/shards-slurm.sh"],
        )
    )
    assert (pod.returncode == 0, task.returncode) == (succeeds, code)
    for done in pod, task:
        assert cli.parse(done.stdout.split()).shard == Shard(2, job["spec"]["completions"])


@pytest.mark.parametrize(
    ("stop", "code"),
    [(CommandError("the device is lost.", Exit.UNAVAILABLE), 3), (KeyboardInterrupt(), 4)],
)
def test_a_suite_that_could_not_start_is_missed(shell, monkeypatch, whole_run, split, stop, code):
    shards = split(whole_run(), 2)

    def core_alone(settings, options):
        if settings.suite != "core":
            raise stop
        run_folder.publish(run := shards[options.shard.number - 1], [], options.out)
        return run

    monkeypatch.setattr(runner, "run", core_alone)
    monkeypatch.setattr(judging, "require_model_libraries", lambda: None)
    monkeypatch.chdir(shell.folder)
    codes = [cli.main(["run", "--suite", "all", "--shard", f"{k}/2", "--out", k]) for k in "12"]
    assert [*codes, cli.main(["merge", "1", "2"])] == [code, code, 4]


def test_merged_shards_must_have_the_suites_of_their_baseline(shell, whole_run, split):
    for number, shard in enumerate(split(run := whole_run(), 2)):
        run_folder.publish(shard, [], shell.folder / str(number))
    run_folder.publish(run, [], shell.folder / "known")
    assert shell("merge", 0, 1, "--baseline", "known").code == 0
    run_folder.publish(run, [], shell.folder / "known/ops")
    run_folder.publish(run, [], shell.folder / "greenproof-run/ops")  # of an earlier merge
    assert shell("merge", 0, 1, "--baseline", "known").code == 4


def test_a_merge_that_its_baseline_refuses_stores_nothing(shell, whole_run, split):
    for number, shard in enumerate(split(run := whole_run(), 2)):
        run_folder.publish(shard, [], shell.folder / str(number))
    run_folder.publish(replace(run, profile="full"), [], shell.folder / "known")
    assert shell("merge", 0, 1, "--baseline", "known", "--out", "merged").code == 2
    assert not (shell.folder / "merged").exists()


def test_a_merged_run_began_with_its_longest_shard(whole_run, split):
    first, second = split(whole_run(), 2)
    merged = merging.merged({1: replace(first, seconds=121), 2: second})
    assert merged.start == "2025-12-31T23:58:00Z"


def test_a_copy_of_a_shard_still_shows_its_later_attempt(tmp_path, save, whole_run, split):
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        log.add(FinishedCheck(Check("a", "1.2", "fail")), whole_run(date="2026-01-02T00:00:00Z"))
    os.utime(log.folder, (0, 0))
    assert merging.read_shard(save(tmp_path, run=split(whole_run(), 1)[0])).stopped


def test_a_merged_run_is_as_late_as_its_last_shard_for_waivers_and_history(failed_run, split):
    waiver = Waiver(
        check="ops.accuracy[cos-values]",
        device="cpu",
        torch_version=">=2.10, <2.14",
        reason="Why",
        link="https://example.com",
        expires=date(2026, 1, 1),
    )
    first, second = split(waivers.apply([waiver], failed_run), 2)
    assert merging.merged({1: first, 2: second}).verdict == "conformant-with-waivers"
    merged = merging.merged({1: first, 2: replace(second, date="2026-01-02T00:00:00Z")})
    assert merged.verdict == "not-conformant"
    assert history.point("p", [merged], None, outcome="failed").date == "2026-01-02T00:00:00Z"
