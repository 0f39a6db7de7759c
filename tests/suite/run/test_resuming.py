"""A run that is cut off and resumed, or split and merged, is the run that was never broken."""

import json
import math
import random
import subprocess
import sys
import time
from dataclasses import replace
from datetime import date, timedelta

import jsonschema
import pytest

from greenproof import cli
from greenproof.cli import judging
from greenproof.dashboard import sources
from greenproof.records import attempts, baseline, provenance, run_folder, runs, waivers
from greenproof.records.runs import Check, SettledNeed
from greenproof.run import journal, runner
from greenproof.run.schedule import FinishedCheck
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings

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


def test_a_suite_that_did_not_finish_counts_in_every_reader(shell, whole_run):
    run_folder.publish(run := whole_run(), [], out := shell.folder / "all")
    attempts.new(out / "ops")
    assert shell("show", out).code == 4
    assert shell("report", "--add", out, "--require", run.device.target).code == 4
    assert shell("report", "--results", out, "--require", run.device.target).code == 4
    assert "did not reach" in shell("rejudge", out).err
    assert [points[0].outcome for _, points, _ in sources.from_results(out)] == ["incomplete"]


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


def test_the_failures_of_every_attempt_are_resumed(tmp_path, make_run):
    for statuses in ["pass"] * 4, ["fail"], ["pass", "fail"]:
        with journal.opened(tmp_path, {}, None, resume=False) as log:
            for number, status in enumerate(statuses):
                log.add(FinishedCheck(Check(str(number), "1.2", status)), make_run())
    with journal.opened(tmp_path, {}, None, resume=True) as log:
        assert [each.check.failed for each in log.finished.values()] == [True, True, False, False]


def test_a_users_file_outlasts_the_attempt_that_holds_it(tmp_path, make_run):
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        log.add(FinishedCheck(Check("a", "1.2", "pass")), make_run())
        (log.folder / "notes.txt").write_text("mine")
    journal.discard(tmp_path, {})
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["mine"]
    assert not attempts.found_in(tmp_path)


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
            log.begin_sitting(run)
            log.add(FinishedCheck(check), None if log.start else run)
    with journal.opened(tmp_path, {}, first.suite.code, resume=True) as log:
        checks = runs.with_cards((each.check for each in log.finished.values()), "5", "5")
    assert [check.card for check in checks] == ["3", None]


@pytest.mark.parametrize("is_a_crash", [False, True])
@pytest.mark.parametrize(("card", "seconds", "kept"), [("1", 1, 0), ("0", 1, 1), ("1", 60, 1)])
def test_only_a_retry_discards_a_failure(tmp_path, make_run, is_a_crash, card, seconds, kept):
    """A run that began before the failure is none."""
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        check = Check("a.b", "1.2", "pass" if is_a_crash else "fail")
        log.add(FinishedCheck(check), make_run(environment={"visible_cards": ["1"]}))
        if is_a_crash:
            log.add_stray_crash("killed by signal 11")
    ended = make_run(environment={"visible_cards": [card]}, date=provenance.now(), seconds=seconds)
    journal.discard(tmp_path, {}, ended)
    assert len([*tmp_path.rglob("checks.log")]) == kept


@pytest.mark.parametrize(
    ("status", "card", "kept"), [("fail", "0", 0), ("fail", "1", 1), ("error", "0", 1)]
)
def test_a_waiver_discards_only_what_it_excuses(tmp_path, make_run, status, card, kept):
    def on(card, **fields):
        return make_run(environment={"torch": "2.13.0", "visible_cards": [card]}, **fields)

    failed = Check("ops.accuracy[cos-values]", "1.2", "fail", 3, 1)
    expires = date.today() + timedelta(30)
    waiver = runs.Waiver(
        check=failed.id, device="cpu", torch_version=">=2", reason="known", link="", expires=expires
    )
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        log.add(FinishedCheck(replace(failed, status=status)), on(card))
    ended = waivers.apply([waiver], on("0", checks=[failed], date=provenance.now(), seconds=60))
    journal.discard(tmp_path, {}, ended)
    assert (ended.checks[0].status, len([*tmp_path.rglob("checks.log")])) == ("waived", kept)


FAILURES = {
    "measured": Check("a", "1.2", "fail", 42, 1),
    "unmeasured": Check("a", "1.2", "fail"),
    "missing": Check("a", "1.2", "missing", missing=True),
    "error": Check("a", "1.2", "error"),
    "crash": Check("a", "1.2", "error", crashed=True),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("kinds", "status", "is_waivable"),
    [
        ("measured unmeasured", "fail", True),
        ("measured missing", "fail", True),
        ("measured error", "fail", False),
        ("error missing", "error", False),
        ("crash error", "error", False),
        ("crash measured", "fail", False),
    ],
)
def test_no_attempts_failure_hides_anothers(tmp_path, make_run, kinds, status, is_waivable, order):
    for passed, kind in enumerate(kinds.split()[::order]):
        with journal.opened(tmp_path, {}, None, resume=False) as log:
            for check in FAILURES[kind], *[Check("b", "1.2", "pass")] * passed:
                log.add(FinishedCheck(check), make_run())
    with journal.opened(tmp_path, {}, None, resume=True) as log:
        found = log.finished["a"].check
    assert (found.status, found.waivable, found.times_limit) == (status, is_waivable, math.inf)
    assert bool(found.crashed) == ("crash" in kinds)


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_attempts_the_worse_probe_is_kept(tmp_path, make_run, order):
    probes = [SettledNeed("float16", "wrong", ""), SettledNeed("float16", "error", "", True)]
    for probe in probes[::order]:
        with journal.opened(tmp_path, {}, None, resume=False) as log:
            log.add(FinishedCheck(Check("a", "1.2", "pass")), make_run(capabilities=[probe]))
    with journal.opened(tmp_path, {}, None, resume=True) as log:
        assert log.start.run.capabilities == probes[1:]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_attempt_is_kept_only_for_a_failed_probe_that_the_run_lacks(
    tmp_path, make_run, is_recorded
):
    check, probes = Check("a", "1.2", "fail"), [SettledNeed("float16", "wrong", "")]
    with journal.opened(tmp_path, {}, None, resume=False) as log:
        log.add(FinishedCheck(check), make_run(capabilities=probes))
    journal.discard(tmp_path, {}, make_run(checks=[check], capabilities=probes * is_recorded))
    assert (tmp_path / attempts.FOLDER).exists() != is_recorded


def test_a_run_goes_on_only_with_its_own_digests(tmp_path, make_run):
    first, other = (
        runner._as_typed(Settings("cpu", digests=name), runner.Options(tmp_path)) for name in "ab"
    )
    with journal.opened(tmp_path, first, None, resume=False) as log:
        log.add(FinishedCheck(Check("a", "1.2", "pass")), make_run())
    with (
        pytest.raises(CommandError, match="--digests"),
        journal.opened(tmp_path, other, None, resume=True),
    ):
        pass
