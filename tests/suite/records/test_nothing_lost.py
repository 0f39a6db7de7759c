"""No command costs a file that it did not write, or work that an earlier one finished."""

import hashlib
import json
import shutil
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from greenfit import devices
from greenproof import cli, report, submission
from greenproof.benchmarks import harness, plan
from greenproof.capture.call import Call
from greenproof.device import environment
from greenproof.diagnose import reproducer
from greenproof.diagnose.suspect import Suspect
from greenproof.identity import digests
from greenproof.judge import DEFAULT, judge
from greenproof.records import merging, run_folder, runs, shadows, supersession
from greenproof.records.selftests import read_selftest
from greenproof.records.timings import TimedCase
from greenproof.report import store
from greenproof.run import runner
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings


def publish(run, out):
    run_folder.publish(run, [], out)


def cut(run, finished):
    """Interrupted, with only this slice of its checks."""
    checks = run.checks[finished]
    not_run = [check.id for check in run.checks if check not in checks]
    run = replace(run, checks=checks, not_run=not_run, stopped="it was interrupted")
    return replace(run, verdict=runs.verdict(run))


def sizes(out):
    return sorted(len(runs.parse_run(path).checks) for path in out.rglob("run.json"))


def test_no_interrupted_run_costs_the_checks_of_an_earlier_one(whole_run, tmp_path):
    whole = whole_run()
    for finished, kept in (
        (slice(49), [49]),
        (slice(0), [0, 49]),
        (slice(10), [10, 49]),
        (slice(60, 65), [5, 10, 49]),
        (slice(50), [5, 50]),
    ):
        publish(latest := cut(whole, finished), tmp_path)
        assert (sizes(tmp_path), runs.parse_run(tmp_path / "run.json")) == (kept, latest)
    publish(whole, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["junit.xml", "run.json"]


def test_an_interrupted_soak_does_not_cost_the_whole_run(whole_run, tmp_path):
    for run in (whole_run(), *[whole_run(stopped="it was interrupted")] * 2):
        publish(run, tmp_path)
    assert runs.parse_run(tmp_path / "last-whole-run/run.json").verdict == "conformant"


COS = "ops.accuracy[cos-values]"


def test_a_failure_yields_only_to_the_same_seed_and_profile(whole_run, failed_run):
    soaked, passed = whole_run({COS: {"status": "fail", "seed": 7}}), whole_run()
    left_out = whole_run({COS: {"status": "unsupported"}})
    quick, full = (replace(failed_run, covers="ops", profile=p) for p in ("quick", "full"))
    pairs = (whole_run(seed=7), soaked), (passed, failed_run), (full, quick)
    assert [supersession.supersedes(*pair) for pair in pairs] == [True] * 3
    refused = whole_run({COS: {"status": "missing"}})
    pairs = (passed, soaked), (left_out, failed_run), (refused, failed_run), (quick, full)
    assert [supersession.supersedes(*pair) for pair in pairs] == [False] * 4


def test_nor_to_a_waived_refusal_or_to_another_card(whole_run, failed_run):
    waived = whole_run({COS: {"status": "waived", "missing": True}})
    first, second = (whole_run(requested_device=f"cpu:{index}") for index in (0, 1))
    found = [supersession.supersedes(each, failed_run) for each in (waived, second, first)]
    assert found == [False, False, True]


def test_another_card_retries_nothing(whole_run, failed_run, split, make_timings):
    def merged(run, cards):
        shards = zip(split(run, 2), cards, strict=True)
        return merging.merged({i: replace(s, requested_device=f"cpu:{i}") for s, i in shards})

    later, failed = whole_run(date="2099-01-01T00:00:00Z"), merged(failed_run, (0, 1))
    assert supersession.supersedes(merged(later, (0, 1)), failed)
    assert not supersession.supersedes(merged(later, (1, 0)), failed)
    crashed = whole_run(stopped="outside any check, it crashed", requested_device="cpu:1")
    assert supersession.supersedes(replace(later, requested_device="cpu:1"), crashed)
    assert not supersession.supersedes(later, crashed)
    waived = whole_run({COS: {"status": "waived", "measured": 3}}, date=later.date)
    assert supersession.supersedes(waived, failed_run)
    assert not supersession.supersedes(replace(waived, requested_device="cpu:1"), failed_run)
    wrong, right = (replace(make_timings(), requested_device="cpu:1") for _ in range(2))
    wrong.cases[0].wrong = ["hybrid"]
    assert supersession.supersedes(right, wrong)
    assert not supersession.supersedes(replace(right, requested_device="cpu:0"), wrong)


def test_a_run_that_could_judge_nothing_replaces_no_verdict(whole_run, split):
    blank = whole_run({check.id: {"status": "unsupported"} for check in whole_run().checks})
    assert not supersession.supersedes(blank, whole_run())
    assert not supersession.supersedes(split(blank, 2)[0], split(whole_run(), 2)[0])


@pytest.mark.parametrize(
    ("visible", "device", "card"),
    [
        ("3", "cuda", "3"),
        ("2,5", "cuda:1", "5"),
        ("GPU-0a1b-2c", "cuda", "GPU-0a1b"),
        ("", "a:1", "1"),
    ],
)
def test_the_card_that_a_variable_chooses(whole_run, monkeypatch, visible, device, card):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = environment.describe(devices.vendors()["cuda"])
    assert whole_run(requested_device=device, environment=found).card == card


def test_and_that_two_variables_choose(whole_run, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert whole_run(environment=environment.describe(devices.vendors()["rocm"])).card == "0,1/1"


def test_a_shadows_wrong_call_yields_only_to_the_same_wrong_call(stored):
    wrong = shadows.read(stored / "format-2/shadow.json")
    wrong.ending, op = "finished", next(op for op in wrong.ops if op.name == "mul")
    op.status = "wrong"
    others = replace(op, status="right"), replace(op, worst=replace(op.worst, operands=[]))
    later = wrong, *(replace(wrong, ops=[each]) for each in others)
    assert [supersession.supersedes(new, wrong) for new in later] == [True, False, False]


@pytest.mark.parametrize("together", [False, True])
def test_the_report_keeps_two_failures_of_different_work(
    whole_run, failed_run, save, tmp_path, together
):
    other_seed = whole_run({COS: {"status": "fail", "measured": 3}}, seed=7)
    each = other_seed, failed_run, whole_run()
    a, b, c = (save(tmp_path / str(n), run=run) for n, run in enumerate(each))
    for added in [[a, b], [c]] if together else [[a], [b], [c]]:
        report.write(tmp_path / "results", tmp_path / "REPORT.md", added)
    found = store.load(tmp_path / "results").runs
    assert (7, "not-conformant") in [(run.seed, run.verdict) for run in found]


def test_a_rank_that_did_not_start_is_no_pass(whole_run, stored, tmp_path):
    publish(whole_run(), tmp_path)
    run_folder.store(
        shadows.read(stored / "format-2/shadow.json"), tmp_path / "rank-0", shadows.FILE
    )
    run_folder.set_aside(tmp_path / "rank-0", shadows.FILE)
    assert cli.main(["show", str(tmp_path)]) == 4


def test_a_kept_pass_never_stands_in_for_the_latest_run(whole_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(whole_run(), out := tmp_path / "out")
    publish(cut(whole_run(), slice(3)), out)
    assert [*out.rglob("junit.xml")] == [out / "junit.xml"]
    assert [run.verdict for run in store.load(out).runs] == ["incomplete"]
    assert cli.main(["show", "out"]) == cli.main(["report", "--add=out", "--require=cpu"]) == 4
    submission.pack(out, tmp_path / "s.zip")
    assert submission.verify(tmp_path / "s.zip").run.verdict == "incomplete"


@pytest.mark.parametrize(
    ("ending", "code", "in_place"),
    [
        (CommandError("interrupted before any check ran.", Exit.INCOMPLETE), 4, 0),
        (KeyboardInterrupt(), 4, 0),
        (CommandError("cuda is unavailable.", Exit.UNAVAILABLE), 3, 3),
    ],
)
def test_a_suite_that_was_not_reached_shows_no_earlier_pass(
    whole_run, tmp_path, monkeypatch, ending, code, in_place
):
    def end(*_):
        raise ending

    folders = [tmp_path, tmp_path / "ops", tmp_path / "models"]
    for folder in folders:
        publish(whole_run(), folder)
    monkeypatch.setattr(runner, "run", end)
    monkeypatch.setattr(cli.judging, "require_model_libraries", lambda: None)
    assert cli.main(["run", "--suite=all", f"--out={tmp_path}"]) == code
    assert sum((folder / "run.json").exists() for folder in folders) == in_place
    assert (len([*tmp_path.rglob("junit.xml")]), len(sizes(tmp_path))) == (in_place, 3)


def test_files_of_others_outlast_a_run(whole_run, shell):
    names = ["junit.xml", "run.json", ".staging-area/notes", "reproducers/bug-20260131.py"]
    for name in [*names, "reproducers/bug-20260131.npz"]:
        shell.write(name, f"my {name}")
    publish(whole_run(), shell.folder)
    publish(whole_run(), shell.folder)
    texts = [path.read_text() for path in shell.folder.rglob("*") if path.is_file()]
    assert (len(texts), sum(text.startswith("my ") for text in texts)) == (7, 5)


def test_a_narrowed_selftest_does_not_cost_the_whole_one(stored, tmp_path):
    whole = replace(read_selftest(stored / "format-1/selftest.json"), partial=False)
    for each in (whole, *(replace(whole, partial=True, trials=[t]) for t in whole.trials[:2])):
        run_folder.store(each, tmp_path, "selftest.json")
    assert read_selftest(tmp_path / "last-whole-run/selftest.json") == whole
    assert len([*tmp_path.rglob("selftest.json")]) == 3


def test_an_interruption_after_the_timing_keeps_it(make_timings, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    earlier = make_timings()
    about = {"device": files.plain(earlier.device), "environment": {}, "factorisation": "works"}
    timer = SimpleNamespace(about=lambda: about, pinned=lambda: Settings("cpu"))
    monkeypatch.setattr(harness, "_time", lambda *_: (timer, earlier.cases, True))
    monkeypatch.setattr(harness._Tracker, "figures", interrupt)
    run_folder.store(earlier, tmp_path, "timings.json")
    assert cli.main(["bench", "--quick", f"--out={tmp_path}"]) == 4
    latest, kept = (
        store.read_timings(tmp_path / f / "timings.json") for f in ("", "last-whole-run")
    )
    assert (latest.cases, latest.partial, kept) == (earlier.cases, True, earlier)
    assert latest.omitted == [benchmark.name for benchmark in plan.QUICK.tracked]


def test_the_report_files_a_partial_run_beside_the_whole_one(whole_run, failed_run, save, tmp_path):
    def verdicts_after(run):
        report.write(results := tmp_path / "results", out, [save(tmp_path / "out", run=run)])
        assert report.is_current(results, out)
        return [run.verdict for run in store.load(results).runs]

    out = tmp_path / "REPORT.md"
    assert verdicts_after(whole_run()) == ["conformant"]
    assert verdicts_after(cut(whole_run(), slice(3))) == ["conformant", "incomplete"]
    assert verdicts_after(cut(failed_run, slice(-1))) == ["conformant", "not-conformant"]
    assert verdicts_after(whole_run()) == ["conformant"]


@pytest.mark.parametrize("name", ["REPORT.md", "report-details/runs.md"])
def test_the_report_replaces_no_page_of_others(whole_run, save, shell, name):
    mine, added = shell.write(name, "Mine."), [save(shell.folder / "out", run=whole_run())]
    with pytest.raises(CommandError, match="was not written by"):
        report.write(shell.folder / "results", shell.folder / "REPORT.md", added)
    assert (mine.read_text(), [*shell.folder.glob("results/*")]) == ("Mine.", [])


def test_a_copy_of_a_plot_outlasts_the_report(make_timings, save, tmp_path):
    results, out = tmp_path / "results", tmp_path / "REPORT.md"
    report.write(results, out, [save(tmp_path / "out", timings=make_timings())])
    [plot] = (tmp_path / "report-plots").iterdir()
    (copy := plot.with_name("for-the-talk.svg")).write_bytes(plot.read_bytes())
    report.write(results, out)
    assert copy.exists()


def test_pack_and_verify_replace_only_what_they_supersede(whole_run, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "whole", run=whole_run())
    save(tmp_path / "part", run=cut(whole_run(), slice(3)))
    with zipfile.ZipFile("model.pt", "w") as checkpoint:
        checkpoint.writestr("data.pkl", "weights")
    (tmp_path / "index.html").write_text(mine := "<title>greenproof: my notes</title>")
    for words, code in (
        ("pack part --out s.zip", 0),
        ("pack whole --out s.zip", 0),
        ("pack whole --out s.zip", 0),
        ("pack part --out s.zip", 2),
        ("pack whole --out model.pt", 2),
        ("verify s.zip --html s.html", 0),
        ("verify s.zip --html s.html", 0),
        ("verify s.zip --html index.html", 2),
    ):
        assert cli.main(words.split()) == code, words
    assert zipfile.ZipFile("model.pt").namelist() == ["data.pkl"]
    assert (tmp_path / "index.html").read_text() == mine


def test_digests_of_another_tool_are_not_taken_for_an_empty_store(tmp_path):
    (tmp_path / "digests.json").write_text(json.dumps({"image": "sha256:00"}))
    with pytest.raises(CommandError, match="entries is missing"):
        digests.own_entries(tmp_path)


@pytest.mark.parametrize(
    "older",
    [{"resumed_from": "2025-12-30T00:00:00Z"}, {"date": "2025-12-30T00:00:00Z"}, {"seconds": 90}],
)
def test_an_older_pass_does_not_replace_a_later_failure(whole_run, failed_run, tmp_path, older):
    publish(failed_run, tmp_path)
    publish(whole_run(**older), tmp_path)
    [kept] = run_folder.kept(tmp_path, run_folder.RUN)
    assert runs.parse_run(kept).verdict == "not-conformant"
    publish(replace(failed_run, **older), tmp_path)  # which holds that failure
    assert not run_folder.kept(tmp_path, run_folder.RUN)


def test_nor_does_a_pass_from_between_its_shards(whole_run, failed_run, tmp_path):
    publish(replace(failed_run, merged_until="2026-01-03T00:00:00Z"), tmp_path)
    publish(whole_run(date="2026-01-02T00:00:00Z"), tmp_path)
    assert run_folder.kept(tmp_path, run_folder.RUN)


def test_a_users_folder_is_no_attempt_at_a_run(shell):
    shell.write("out/unfinished/attempt-20260101/reproducers/train-20260101.py", "mine")
    assert shell("run", "--device", "nosuch", "--out", "out").code == 2
    assert [path.name for path in shell.folder.rglob("*.py")] == ["train-20260101.py"]


def test_a_users_copy_among_the_earlier_runs_stays(whole_run, save, tmp_path):
    copy = save(tmp_path / "earlier-runs/driver-1.0", run=whole_run())
    publish(whole_run(), tmp_path)
    assert (copy / "run.json").exists()


def test_and_so_does_a_copy_of_a_partial_result(whole_run, save, tmp_path):
    results, page = tmp_path / "results", tmp_path / "REPORT.md"
    report.write(results, page, [save(tmp_path / "a", run=cut(whole_run(), slice(9)))])
    [own] = results.iterdir()
    copy = shutil.copytree(own, own.with_name(f"{own.name}-for-the-vendor"))
    report.write(results, page, [save(tmp_path / "b", run=whole_run())])
    assert (own.exists(), copy.exists()) == (False, True)


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_reproducer_whose_data_was_edited_is_the_users(tmp_path, whole_run, recorder, is_edited):
    recording = recorder.of(Call(torch.ops.aten.exp.default, (torch.ones(4),)), [torch.zeros(4)])
    device = mock.Mock(wraps=recorder, device=recorder.device, replay=lambda _: recording)
    script, _ = reproducer.draft(
        Suspect(judge(recording), DEFAULT), device, tmp_path / "reproducers", []
    )
    if is_edited:
        np.savez(script.with_suffix(".npz"), mine=np.ones(2))
    publish(whole_run(), tmp_path)
    assert script.with_suffix(".npz").exists() == is_edited


def test_a_wrong_answer_outlasts_a_crash_of_the_timing(make_timings, tmp_path, monkeypatch):
    def crash(_, plan, *rest):
        rest[-1].append(TimedCase(plan.timed[0].name, plan.timed[0].sizes[0], {}, ["device"]))
        raise CommandError("while timing, the worker was killed.", 4)

    about = {"device": files.plain(make_timings().device), "environment": {}, "factorisation": ""}
    timer = mock.Mock(about=lambda: about, pinned=Settings)
    monkeypatch.setattr(harness, "Timer", lambda *_: nullcontext(timer))
    monkeypatch.setattr(harness, "_settle", crash)
    assert cli.main(["bench", "--quick", f"--out={tmp_path}"]) == 1
    assert store.read_timings(tmp_path / "timings.json").faults


def test_interrupted_timings_replace_none_that_their_budget_trimmed(make_timings):
    trimmed = replace(make_timings(), omitted=["memory"])
    assert supersession.supersedes(trimmed, trimmed)
    assert not supersession.supersedes(replace(trimmed, partial=True), trimmed)


def test_an_interruption_of_the_further_samples_shows(make_timings, monkeypatch):
    monkeypatch.setattr(harness, "Timer", mock.Mock(side_effect=KeyboardInterrupt))
    budget = mock.Mock(further_rounds=lambda _: {"a case": 1})
    harness._refine(Settings(), {}, budget, found := make_timings())
    assert (found.partial, found.omitted) == (True, ["further samples"])


def test_an_unreadable_run_keeps_the_reproducers_that_it_may_cite(tmp_path, whole_run):
    text = "print('a reproducer')"
    script = tmp_path / f"reproducers/cos-{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
    files.write_atomically(script, text)
    (tmp_path / "run.json").write_text('{"schema": 99}')
    publish(whole_run(), tmp_path)
    assert script.exists()
    (tmp_path / "run.json.~1~").unlink()
    publish(whole_run(), tmp_path)
    assert not script.exists()


@pytest.mark.parametrize(("name", "is_kept"), [("Test device", False), ("Another", True)])
def test_a_crash_before_any_check_yields_only_to_its_own_device(tmp_path, make_run, name, is_kept):
    publish(make_run(checks=[], stopped=f"{runs.STRAY_CRASH}it was killed"), tmp_path)
    publish(make_run(name=name, date="2026-01-02T00:00:00Z"), tmp_path)
    assert bool(run_folder.kept(tmp_path, "run.json")) == is_kept


def test_a_failed_probe_is_kept_however_its_run_ended(tmp_path, make_run):
    probe = runs.SettledNeed("fused_adamw", "error", "it was killed")
    publish(make_run(checks=[], stopped="it was interrupted", capabilities=[probe]), tmp_path)
    publish(make_run(name="Another", date="2026-01-02T00:00:00Z"), tmp_path)
    assert run_folder.kept(tmp_path, "run.json")
