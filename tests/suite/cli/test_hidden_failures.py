"""No command passes a folder while a failure lies in it."""

import zipfile
from dataclasses import replace

import pytest

from greenproof.cli import main
from greenproof.dashboard import sources
from greenproof.records import attempts, receipt, run_folder
from greenproof.records.selftests import read_selftest
from greenproof.support import files


def test_a_further_suite_counts(tmp_path, save, whole_run, failed_run, report):
    out, before = (save(tmp_path / name, run=whole_run()) for name in ("out", "before"))
    assert main(["show", str(out)]) == report(out) == 0
    save(out / "ops", run=failed_run)
    assert main(["show", str(out)]) == main(["show", str(out), f"--baseline={before}"]) == 1
    assert report(out) == 1


STRAYS = "core/run.json core/unfinished core/ops/unfinished ops/ops/run.json ops/timings.json"
OF_SHADOWS = "models/shadow.json models/rank-0/last-whole-run/shadow.json"


@pytest.mark.parametrize("stray", [*STRAYS.split(), "ops/job.json", *OF_SHADOWS.split()])
def test_work_under_a_suites_name_is_read_or_keeps_its_folder_from_passing(
    tmp_path, save, whole_run, split, report, capsys, stray
):
    out, clean = (save(tmp_path / name, run=whole_run()) for name in ("out", "clean"))
    shards = [save(tmp_path / str(n), run=run) for n, run in enumerate(split(whole_run(), 2))]
    for folder in out, shards[1]:
        files.write_atomically(folder / stray, "{}")
    assert (main(["show", str(out)]), "not everything in" in capsys.readouterr().err) == (4, True)
    assert report(out) == 4
    assert main(["show", str(clean), f"--baseline={out}"]) == 2
    assert main(["merge", *map(str, shards), f"--out={tmp_path}/all"]) == 2


def test_the_report_reads_a_results_folder_at_any_depth(tmp_path, save, whole_run):
    save(tmp_path / "results/core", run=whole_run())
    save(tmp_path / "results/models", run=whole_run(covers="models"))
    places = f"--results={tmp_path}/results", f"--out={tmp_path}/R.md"
    assert main(["report", *places, "--require=cpu"]) == 0


def test_the_dashboard_misses_no_unfinished_suite_of_a_folder_named_core(tmp_path, save, whole_run):
    attempts.new(save(tmp_path / "core", run=whole_run()) / "ops")
    assert [points[-1].outcome for _, points, _ in sources.from_results(tmp_path)] == ["incomplete"]


def test_a_merge_without_the_core_is_behind_its_baseline(tmp_path, save, whole_run, split, capsys):
    run = whole_run(covers="models")
    save(save(tmp_path / "base", run=whole_run()) / "models", run=run)
    shards = [save(tmp_path / f"{n}/models", run=s).parent for n, s in enumerate(split(run, 2))]
    words = ["merge", *map(str, shards), f"--baseline={tmp_path}/base", f"--out={tmp_path}/all"]
    assert (main(words), "has the core suite" in capsys.readouterr().err) == (4, True)


def test_a_merge_that_is_cut_short_leaves_no_pass(tmp_path, save, whole_run, split, monkeypatch):
    failed = whole_run(covers="models")
    failed.checks[0].status = "fail"
    for number, (core, models) in enumerate(
        zip(split(whole_run(), 2), split(failed, 2), strict=True)
    ):
        save(save(tmp_path / str(number), run=core) / "models", run=models)
    publish = run_folder.publish

    def fill_the_disk(*arguments):
        publish(*arguments)
        raise OSError("no space left")

    monkeypatch.setattr(run_folder, "publish", fill_the_disk)
    assert main(["merge", f"{tmp_path}/0", f"{tmp_path}/1", f"--out={tmp_path}/all"]) == 2
    assert main(["show", f"{tmp_path}/all"]) == 1


def test_a_run_in_another_subfolder_is_mentioned(tmp_path, save, whole_run, failed_run, capsys):
    save(tmp_path / "nightly", run=failed_run)
    assert main(["show", str(save(tmp_path, run=whole_run()))]) == 0
    assert "nightly does not count here" in capsys.readouterr().err


def test_a_run_is_not_its_own_baseline(tmp_path, save, failed_run):
    assert main(["show", str(save(tmp_path, run=failed_run)), f"--baseline={tmp_path}"]) == 2


def test_a_shard_is_not_its_own_baseline(tmp_path, save, failed_run, split):
    shards = [str(save(tmp_path / str(n), run=each)) for n, each in enumerate(split(failed_run, 2))]
    words = ["merge", *shards, f"--out={tmp_path}/merged"]
    assert [main([*words, f"--baseline={each}"]) for each in shards] == [2, 2]


def test_a_wrong_answer_in_the_timings_counts(tmp_path, save, whole_run, wrong_timings, report):
    out, archive = (
        save(tmp_path / "out", run=whole_run(), timings=wrong_timings),
        tmp_path / "a.zip",
    )
    assert main(["pack", str(out), f"--out={archive}"]) == 0
    assert [main(["show", str(out)]), main(["verify", str(archive)]), report(out)] == [1, 1, 1]
    with zipfile.ZipFile(archive) as packed:
        assert b'<p class="verdict">timed work failed</p>' in packed.read("report.html")


@pytest.mark.parametrize("partial", [None, True])
def test_right_timings_hide_no_wrong_ones(
    tmp_path, save, whole_run, make_timings, wrong_timings, report, partial
):
    wrong = save(tmp_path / "a", timings=replace(wrong_timings, partial=partial))
    right = save(tmp_path / "b", run=whole_run(), timings=make_timings(whole_run()))
    assert report(wrong, right) == 1
    [(_, [point], _)] = sources.from_results(tmp_path / "results")
    assert (point.outcome, point.faults) == ("failed", {"solve 32": {"device": "wrong answer"}})


def test_a_run_that_was_not_reached_is_no_pass(tmp_path, save, whole_run, failed_run):
    save(tmp_path, run=failed_run)
    save(tmp_path / "ops", run=whole_run())
    run_folder.set_aside(tmp_path, "run.json")
    assert main(["show", str(tmp_path)]) == 4
    assert main(["show", str(tmp_path), "--baseline=absent"]) == 2


def test_another_devices_timings_are_not_shown(tmp_path, save, whole_run, make_timings):
    save(tmp_path, run=whole_run(), timings=make_timings(whole_run(name="another")))
    [(_, [point], _)] = sources.from_results(tmp_path)
    assert point.seconds == {}


def test_a_wrong_answer_beside_a_peer_counts(tmp_path, save, whole_run, wrong_timings, report):
    out = save(tmp_path / "out", run=whole_run(), peer=replace(wrong_timings, peer="igl 2"))
    assert [main(["show", str(out)]), report(out)] == [1, 1]
    places = [f"--results={tmp_path / 'results'}", f"--out={tmp_path / 'REPORT.md'}"]
    assert main(["report", *places, "--require=cpu"]) == 1
    [(_, [point], _)] = sources.from_results(out)
    assert point.outcome == "failed"


def test_wrong_timings_show_beside_any_suite(tmp_path, save, whole_run, wrong_timings):
    save(tmp_path / "cpu", timings=wrong_timings)
    run = replace(whole_run(), covers="ops", checks=[], verdict="incomplete")
    save(tmp_path / "cpu--ops", run=run)
    [(_, [point], _)] = sources.from_results(tmp_path)
    assert point.outcome == "failed"


def test_a_suite_that_only_the_baseline_has_is_a_gap(tmp_path, save, whole_run):
    now, before = (save(tmp_path / name, run=whole_run()) for name in ("now", "before"))
    save(before / "ops", run=whole_run())
    assert main(["show", str(now), f"--baseline={before}"]) == 4


def test_the_dashboard_misses_no_peer_and_no_job(tmp_path, save, whole_run, wrong_timings):
    save(tmp_path / "cpu", run=whole_run())
    save(tmp_path / "igl", run=whole_run(subject="igl"), peer=replace(wrong_timings, peer="igl 2"))
    receipt.write(tmp_path / "h100/shard-1", "h100", "")
    found = {name: points[-1].outcome for name, points, _ in sources.from_results(tmp_path)}
    assert found == {"cpu": "failed", "h100/shard-1": "no result"}


def test_rejudge_passes_no_archive_with_wrong_timings(tmp_path, save, whole_run, wrong_timings):
    out = save(tmp_path / "out", run=whole_run(), timings=wrong_timings)
    assert main(["pack", str(out), f"--out={tmp_path / 'a.zip'}"]) == 0
    assert main(["rejudge", str(tmp_path / "a.zip")]) == 1


@pytest.mark.parametrize("how", ["interrupted", "a job without a result"])
def test_no_reader_passes_over_a_run_that_never_came(tmp_path, save, whole_run, how):
    results, places = (
        tmp_path / "results",
        [f"--results={tmp_path}/results", f"--out={tmp_path}/R.md"],
    )
    _, two = (save(results / name, run=whole_run()) for name in ("one", "two"))
    assert main(["report", *places, "--require=cpu"]) == 0
    run_folder.set_aside(two, "run.json") if how == "interrupted" else receipt.write(two, "two", "")
    assert main(["report", *places, "--require=cpu"]) == 4
    assert main(["show", str(two)]) == (2 if how == "interrupted" else 4)
    assert [points[-1].outcome for _, points, _ in sources.from_results(results)][1] == "no result"


def test_an_error_in_the_baseline_excuses_no_wrong_answer(tmp_path, save, whole_run, wrong_timings):
    raised = replace(wrong_timings.cases[0], wrong=[], failed={"device": "out of memory"})
    known = save(tmp_path / "a", run=whole_run(), timings=replace(wrong_timings, cases=[raised]))
    new = save(tmp_path / "b", run=whole_run(), timings=wrong_timings)
    assert main(["show", str(new), f"--baseline={known}"]) == 1


def test_nor_does_a_wrong_answer_of_another_device(tmp_path, save, whole_run, wrong_timings):
    other = replace(wrong_timings, device=replace(wrong_timings.device, target="cuda"))
    new = save(tmp_path / "new", run=whole_run(), timings=wrong_timings)
    for timings, code in (wrong_timings, 0), (other, 1):
        known = save(tmp_path / str(code), run=whole_run(), timings=timings)
        assert main(["show", str(new), f"--baseline={known}"]) == code


@pytest.mark.parametrize("lost", ["core", "models"])
def test_nor_over_one_suite_of_several(tmp_path, save, whole_run, lost):
    results = tmp_path / "results"
    required = ["report", f"--results={results}", f"--out={tmp_path}/R.md", "--require=cpu"]
    save(results / "one", run=whole_run())
    receipt.write(results / "optional", "optional", "", "cuda", ["core"])
    assert main(required) == 0
    receipt.write(results / "two", "two", "", "cpu", ["core", "models"])
    save(results / ("two/models" if lost == "core" else "two"), run=whole_run())
    assert main(required) == main(["show", str(results / "two")]) == 4
    outcomes = {name: points[-1].outcome for name, points, _ in sources.from_results(results)}
    assert [each for name, each in outcomes.items() if name.startswith("two")] != ["passed"]


def test_merge_keeps_a_shards_wrong_timings(tmp_path, save, whole_run, split, wrong_timings):
    shard = save(tmp_path / "shard", run=split(whole_run(), 1)[0], timings=wrong_timings)
    out = str(tmp_path / "merged")
    assert main(["merge", str(shard), f"--out={out}"]) == main(["show", out]) == 1


def test_and_a_later_failure_of_its_own_folder(
    tmp_path, save, whole_run, split, make_timings, wrong_timings
):
    shard = save(
        tmp_path / "shard", run=split(whole_run(), 1)[0], timings=make_timings(whole_run())
    )
    out = save(tmp_path / "merged", timings=replace(wrong_timings, date="2026-01-02T00:00:00Z"))
    assert main(["merge", str(shard), f"--out={out}"]) == main(["show", str(out)]) == 1


def test_and_a_new_fault_beside_a_known_one(tmp_path, save, whole_run, split, wrong_timings):
    other = replace(wrong_timings, cases=[replace(wrong_timings.cases[0], wrong=["hybrid"])])
    known = save(tmp_path / "known", run=whole_run(), timings=other)
    pairs = zip(split(whole_run(), 2), (wrong_timings, other), strict=True)
    shards = [str(save(tmp_path / str(n), run=r, timings=t)) for n, (r, t) in enumerate(pairs)]
    assert main(["merge", *shards, f"--out={tmp_path}/merged", f"--baseline={known}"]) == 1


@pytest.mark.parametrize("is_caught", [True, False])
def test_a_selftest_can_only_count_against_a_folder(tmp_path, root, save, whole_run, is_caught):
    stored = read_selftest(root / "results/selftest.json")
    selftest = replace(stored, trials=[replace(stored.trials[0], as_expected=is_caught)])
    folders = save(tmp_path / "a", selftest=selftest), save(tmp_path / "b", selftest=selftest)
    save(folders[0], run=whole_run())
    assert [main(["show", str(each)]) for each in folders] == ([0, 2] if is_caught else [1, 1])


def test_timings_that_were_cut_short_are_no_pass(tmp_path, save, whole_run, make_timings, report):
    timings = replace(make_timings(whole_run()), partial=True)
    out = save(tmp_path / "out", run=whole_run(), timings=timings)
    [(_, [point], _)] = sources.from_results(out)
    assert (main(["show", str(out)]), report(out), point.outcome) == (4, 4, "incomplete")


def test_whole_timings_hide_none_that_were_cut_short(
    tmp_path, save, whole_run, make_timings, split, report
):
    whole = make_timings(whole_run())
    both = replace(whole, partial=True, date="2025-01-01T00:00:00Z"), whole
    for number, shard in enumerate(split(whole_run(), 2)):
        save(tmp_path / str(number), run=shard, timings=both[number])
    assert main(["merge", f"{tmp_path}/0", f"{tmp_path}/1", f"--out={tmp_path}/merged"]) == 4
    report(save(tmp_path / "a", run=whole_run(), timings=whole))
    report(save(tmp_path / "b", timings=replace(both[0], date="2026-02-01T00:00:00Z")))
    [(_, [point], _)] = sources.from_results(tmp_path / "results")
    assert point.outcome == "incomplete"


def test_no_named_folder_is_passed_over(tmp_path, save, whole_run, failed_run, monkeypatch):
    save(tmp_path / "good", run=whole_run())
    monkeypatch.chdir(save(tmp_path / "bad/out", run=failed_run).parent)
    assert main(["report", "--results=..", "--require=cpu"]) == 1
    with pytest.raises(SystemExit, match="2"):
        main(["report", "--results=.", "--results=../good", "--require=cpu"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --suite core --suite ops", "given twice"),
        ("fleet gate --pools a.toml --pools b.toml", "given twice"),
        ("fleet gate --out failing --out passing", "given twice"),
        ("selftest --only nonsense --only always-tf32", "nonsense"),
    ],
)
def test_a_repeated_option_drops_nothing_that_was_to_be_judged(shell, words, message):
    done = shell(*words.split())
    assert (done.code, message in done.err) == (2, True), done.err


def test_a_plug_in_that_exits_as_it_is_imported_gets_no_advice(shell):
    shell.write("quits.py", "raise SystemExit(0)")
    done = shell("advise", "--import=quits", "--device=cpu", "--rows=100", "--anchors=8")
    assert (done.code, "fails to import" in done.err) == (3, True)


def test_a_kernel_that_exits_gets_no_advice(shell):
    plug_in = """
    import sys
    from greenproof.emulator import interceptors
    interceptors["linalg_cholesky_ex"] = lambda *_, **__: sys.exit(0)
    """
    shell.write("quits.py", plug_in)
    done = shell("advise", "--import=quits", "--device=sim-cuda", "--rows=100", "--anchors=8")
    assert (done.code, "called sys.exit" in done.err) == (4, True)


def test_a_plug_in_that_exits_as_torch_loads_it_gives_no_pass(shell):
    shell.write("quits.py", "from sys import exit")
    shell.write("quits-1.dist-info/METADATA", "Name: quits")
    shell.write("quits-1.dist-info/entry_points.txt", "[torch.backends]\nquits = quits:exit")
    path = shell.python_path(shell.folder)
    assert shell("ops", PYTHONPATH=path, TORCH_DEVICE_BACKEND_AUTOLOAD="1").code == 3
