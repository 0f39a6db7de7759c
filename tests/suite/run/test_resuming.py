"""A run that is cut off and resumed, or split and merged, is the run that was never broken."""

import importlib
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from greenfit import devices
from greenfit.devices.registry import ENTRY_POINT_GROUP
from greenproof import cli
from greenproof.cli import judging
from greenproof.dashboard import sources
from greenproof.device import environment
from greenproof.records import attempts, baseline, history, merging, run_folder, runs, waivers
from greenproof.records.runs import Check, SettledNeed, Shard, Waiver
from greenproof.run import journal, runner, sharding
from greenproof.run.schedule import DIGESTS, FinishedCheck, Planned
from greenproof.support.errors import CommandError, Exit

SOME = " or ".join(f"accuracy[{op}-values]" for op in ("abs", "cos", "exp", "neg", "sin"))
COMMAND = ["run", "--device", "sim-cuda", "--import", "flaky", "--jobs", "1", "-k", SOME]
PLUG_IN = """
import os, subprocess
from pathlib import Path
from greenproof.emulator import interceptors
import flaky_kernels

def note(op, x):
    with open("calls", "a") as file:
        file.write("cos ")
    return op(x) * 1.01

def cut_off(op, x):
    if (signal := Path("signal")).exists():
        number = int(signal.read_text())
        signal.unlink()
        if number == 15:  # as a scheduler may: first the worker, and then the command
            subprocess.Popen(f"sleep 0.5; kill {os.getppid()}", shell=True, start_new_session=True)
        os.kill(os.getpid() if number == 15 else os.getppid(), number)
    return op(x)

interceptors |= {"cos": note, "sin": cut_off}
"""


def outcomes(done):
    return {c["id"]: (c["status"], c.get("measured"), c.get("cause")) for c in done.run["checks"]}


def test_a_killed_run_goes_on_and_a_split_one_merges(shell, root):
    shell.write("flaky.py", PLUG_IN)
    shell.write("flaky_kernels.py", "")
    shell.write("signal", "9")
    assert shell(*COMMAND).code == -9
    calls = (shell.folder / "calls").read_text()

    assert "--seed is 1, and was 0" in shell(*COMMAND, "--resume", "--seed", "1").err
    shell.write("flaky_kernels.py", "# rebuilt")
    assert "plug_ins.flaky is" in (refused := shell(*COMMAND, "--resume")).err
    shell.write("flaky_kernels.py", "")

    resumed = shell(*COMMAND, "--resume")
    assert (refused.code, resumed.code, "RESUMED" in resumed.out) == (2, 1, True)
    assert (shell.folder / "calls").read_text() == calls + "cos "  # the reproducer makes one
    assert sorted(path.name for path in resumed.folder.iterdir()) == [
        "junit.xml",
        "reproducers",
        "run.json",
    ]
    expected, schema = outcomes(resumed), json.loads((root / "docs/run.schema.json").read_text())
    jsonschema.validate(resumed.run, schema)

    for number in 1, 2:
        shell(*COMMAND, "--shard", f"{number}/2", "--out", number, "--keep-calls")
    merged = shell("merge", 2, 1)
    assert (merged.code, outcomes(merged), len(expected)) == (1, expected, 5)
    assert len([*merged.folder.glob("calls/*")]) == 5
    jsonschema.validate(merged.run, schema)
    assert [shell("merge", *each).code for each in ((1, 1), (1, "nowhere"))] == [2, 2]
    stored = (merged.folder / "run.json").read_bytes()
    for known in merged.folder, "nowhere":
        assert shell("merge", 1, "--baseline", known).code == 2
        assert (merged.folder / "run.json").read_bytes() == stored


def test_a_check_whose_worker_was_terminated_is_repeated(shell):
    shell.write("flaky.py", PLUG_IN.replace('"cos": note, "sin": cut_off', '"cos": cut_off'))
    shell.write("flaky_kernels.py", "")
    shell.write("signal", "15")
    assert shell(*COMMAND).code
    assert set(shell(*COMMAND, "--resume").statuses.values()) == {"pass"}


@pytest.mark.slow
def test_a_termination_that_the_run_outlived_is_not_retried_away(shell):
    watchdog = "interceptors['abs'] = lambda *_: os.kill(os.getpid(), 15)\n"
    shell.write("flaky.py", f"{PLUG_IN}\nif Path('signal').exists(): {watchdog}")
    shell.write("flaky_kernels.py", "")
    shell.write("signal", "9")
    assert shell(*COMMAND).code == -9
    assert shell(*COMMAND, "--resume").statuses["ops.accuracy[abs-values]"] == "error"


def test_a_torn_line_costs_one_check_and_other_options_cost_none(tmp_path, make_run):
    def opened(options, **choices):
        return journal.opened(tmp_path, options, None, **{"resume": True} | choices)

    with opened({"--seed": "0"}) as log:
        for name in "abc":
            log.add(FinishedCheck(Check(name, "1.2", "pass"), {name: [1]}), make_run())
        with pytest.raises(CommandError, match="still going"), opened({"--seed": "0"}):
            pass
    content = (path := log.folder / "checks.log").read_bytes()
    with opened({"-k": "mm"}, resume=False) as other:
        other.add(FinishedCheck(Check("z", "1.2", "pass")), make_run())
    journal.discard(tmp_path, {"-k": "mm"})
    for end in range(len(content) - 60, len(content) - 1, 7):
        path.write_bytes(content[:end] + bytes(9))
        with opened({"--seed": "0"}) as log:
            assert [*log.finished] == ["a", "b"]
            log.add(FinishedCheck(Check("a", "1.2", "fail", seed=7)))
        with opened({"--seed": "0"}) as log:
            assert (log.finished["a"].check.status, log.finished["a"].observed) == (
                "fail",
                {"a": [1]},
            )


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    [["cpu"], ["sim-cuda", "--import", "greenproof.selftest.planted"]],
    ids=["cpu", "faulty"],
)
def test_a_whole_run_killed_five_times_and_in_four_shards(shell, device, monkeypatch):
    monkeypatch.setenv("GREENPROOF_VARIANT", "dropped-tail")
    command = ["run", "--jobs", "1", "--device", *device]
    unbroken = shell(*command)
    expected, code, seconds = outcomes(unbroken), unbroken.code, unbroken.run["seconds"]
    draw, launch = random.Random(0), [sys.executable, "-m", "greenproof", *command, "--resume"]
    for lines in sorted(draw.sample(range(2 * len(expected) - 20), 5)):
        with subprocess.Popen(launch, cwd=shell.folder) as process:
            logs = unbroken.folder.glob
            while sum(p.read_bytes().count(b"\n") for p in logs("unfinished/*/*.log")) < lines:
                time.sleep(0.05)
            time.sleep(draw.random() / 10)
            process.kill()
    resumed = shell(*command, "--resume")
    assert (resumed.code, outcomes(resumed)) == (code, expected)
    for number in range(1, 5):
        shell(*command, "--shard", f"{number}/4", "--out", number)
    merged = shell("merge", 1, 2, 3, 4)
    assert (merged.code, outcomes(merged)) == (code, expected)
    parts = [runs.parse_run(shell.folder / f"{n}/run.json").seconds for n in range(1, 5)]
    print(f"unbroken: {seconds} s; shards: {parts}")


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


def test_a_suite_that_did_not_finish_counts_in_every_reader(shell, whole_run):
    run_folder.publish(run := whole_run(), [], out := shell.folder / "all")
    attempts.new(out / "ops")
    assert shell("show", out).code == 4
    assert shell("report", "--add", out, "--require", run.device.target).code == 4
    assert shell("report", "--results", out, "--require", run.device.target).code == 4
    assert "did not reach" in shell("rejudge", out).err
    assert [points[0].outcome for _, points, _ in sources.from_results(out)] == ["incomplete"]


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


@pytest.mark.parametrize(
    ("known", "code"), [(["ops", "models"], 0), (["ops", "models", "compiled"], 4)]
)
def test_a_lost_compiler_is_behind_a_baseline_that_had_one(
    shell, monkeypatch, whole_run, known, code
):
    run = whole_run(capabilities=[SettledNeed("compiler-backend", "absent", "it names none")])
    monkeypatch.setattr(runner, "run", lambda *_: run)
    monkeypatch.setattr(judging, "require_model_libraries", lambda: None)
    monkeypatch.setattr(baseline.Baseline, "require_settings", lambda *_: None)
    monkeypatch.chdir(shell.folder)
    for suite in "core", *known:
        run_folder.publish(run, [], run_folder.folder_of(shell.folder / "known", suite))
    assert cli.main(["run", "--suite", "all", "--baseline", "known"]) == code


@pytest.mark.parametrize("group", ["torch.backends", ENTRY_POINT_GROUP])
def test_a_plug_in_that_loads_by_entry_point_has_a_checksum(shell, monkeypatch, group):
    shell.write("acme_kernels-1.dist-info/METADATA", "Name: acme_kernels")
    shell.write("acme_kernels-1.dist-info/entry_points.txt", f"[{group}]\nacme = acme_kernels:load")
    monkeypatch.syspath_prepend(shell.folder)
    module = SimpleNamespace(__file__=str(shell.folder / "acme_kernels.py"))
    monkeypatch.setitem(sys.modules, "acme_kernels", module)
    checksums = set()
    for build in "# first", "# second":
        shell.write("acme_kernels.py", build)
        checksums.add(environment.of_plug_ins([], devices.Vendor())["plug_ins"]["acme_kernels"])
    assert len(checksums) == 2


def test_a_vendors_package_counts_with_its_kernel_files(shell, monkeypatch):
    (shell.folder / "torch_rebuilt").mkdir()
    shell.write("torch_rebuilt/__init__.py", "")
    monkeypatch.syspath_prepend(shell.folder)
    monkeypatch.setitem(sys.modules, "torch_rebuilt", importlib.import_module("torch_rebuilt"))
    vendor, checksums = devices.Vendor(), set()
    vendor.package = "torch_rebuilt"
    for build in "first", "second":
        shell.write("torch_rebuilt/cos.spv", build)
        checksums.add(environment.of_plug_ins([], vendor)["plug_ins"]["torch_rebuilt"])
    assert len(checksums) == 2


def test_the_failures_of_every_attempt_are_resumed(tmp_path, make_run):
    for statuses in ["pass"] * 4, ["fail"], ["pass", "fail"]:
        with journal.opened(tmp_path, {}, None, resume=False) as log:
            for number, status in enumerate(statuses):
                log.add(FinishedCheck(Check(str(number), "1.2", status)), make_run())
    with journal.opened(tmp_path, {}, None, resume=True) as log:
        assert [each.check.failed for each in log.finished.values()] == [True, True, False, False]


def test_a_merged_run_began_with_its_longest_shard(whole_run, split):
    first, second = split(whole_run(), 2)
    merged = merging.merged({1: replace(first, seconds=121), 2: second})
    assert merged.start == "2025-12-31T23:58:00Z"


def test_an_error_in_one_attempt_outweighs_a_miss_in_another(tmp_path, make_run):
    for statuses in ["error"], ["fail", "pass"]:
        with journal.opened(tmp_path, {}, None, resume=False) as log:
            for number, status in enumerate(statuses):
                log.add(FinishedCheck(Check(str(number), "1.2", status)), make_run())
    with journal.opened(tmp_path, {}, None, resume=True) as log:
        assert [each.check.status for each in log.finished.values()] == ["error", "pass"]


def test_a_users_file_outlasts_the_attempt_that_holds_it(tmp_path, make_run):
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        log.add(FinishedCheck(Check("a", "1.2", "pass")), make_run())
        (log.folder / "notes.txt").write_text("mine")
    journal.discard(tmp_path, {})
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["mine"]
    assert not attempts.found_in(tmp_path)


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


def test_another_attempts_failed_probe_is_resumed(tmp_path, make_run):
    for outcome, count in ("wrong", 1), ("works", 3):
        run = make_run(capabilities=[runs.SettledNeed("float16", outcome, "")])
        with journal.opened(tmp_path, {}, None, resume=False) as log:
            for number in range(count):
                log.add(FinishedCheck(Check(str(number), "1.2", "pass")), run)
    with journal.opened(tmp_path, {}, None, resume=True) as log:
        assert [need.outcome for need in log.start.run.capabilities] == ["wrong"]


def test_a_refused_run_leaves_the_mark_of_a_suite_that_was_not_reached(tmp_path):
    mark = attempts.new(tmp_path)
    with journal.opened(tmp_path, {}, None, resume=False):
        pass
    assert attempts.found_in(tmp_path) == [mark]


def test_a_check_keeps_the_card_of_its_sitting(tmp_path, whole_run):
    first, second = (whole_run(environment={"visible_cards": [card]}) for card in "35")
    for run, check in zip((first, second), first.checks, strict=False):
        with journal.opened(tmp_path, {}, first.suite.code, resume=True) as log:
            log.require_same(run)
            log.add(FinishedCheck(check), None if log.start else run)
    with journal.opened(tmp_path, {}, first.suite.code, resume=True) as log:
        checks = runs.with_cards((each.check for each in log.finished.values()), "5", "5")
    assert [check.card for check in checks] == ["3", None]
