"""No command passes a folder while a failure lies in it."""

import zipfile
from dataclasses import replace

import pytest

from greenproof.cli import main
from greenproof.dashboard import sources
from greenproof.records import receipt, run_folder, supersession
from greenproof.records.runs import parse_run
from greenproof.records.selftests import read_selftest
from greenproof.records.timings import read_timings
from greenproof.report import store
from greenproof.support.errors import CommandError


@pytest.fixture
def wrong_timings(make_timings, whole_run):
    timings = make_timings(whole_run())
    timings.cases[0].wrong = ["device"]
    return timings


@pytest.fixture
def report(tmp_path):
    places = [f"--results={tmp_path / 'results'}", f"--out={tmp_path / 'REPORT.md'}"]
    return lambda *added: main(["report", *places, "--require=cpu", "--add", *map(str, added)])


def test_a_further_suite_counts(tmp_path, save, whole_run, failed_run, report):
    out, before = (save(tmp_path / name, run=whole_run()) for name in ("out", "before"))
    assert main(["show", str(out)]) == report(out) == 0
    save(out / "ops", run=failed_run)
    assert main(["show", str(out)]) == main(["show", str(out), f"--baseline={before}"]) == 1
    assert report(out) == 1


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


@pytest.mark.parametrize("partial", [None, True])
def test_right_timings_hide_no_wrong_ones(
    tmp_path, save, whole_run, make_timings, wrong_timings, report, partial
):
    wrong = save(tmp_path / "a", timings=replace(wrong_timings, partial=partial))
    right = save(tmp_path / "b", run=whole_run(), timings=make_timings(whole_run()))
    assert report(wrong, right) == 1
    [(_, [point], _)] = sources.from_results(tmp_path / "results")
    assert (point.outcome, point.faults) == ("failed", {"solve 32": {"device": "wrong answer"}})


def test_an_older_pass_replaces_no_later_failure(tmp_path, save, whole_run, failed_run, report):
    report(save(tmp_path / "a", run=failed_run))
    for date, verdict in ("2025-01-01", "not-conformant"), ("2026-02-01", "conformant"):
        report(save(tmp_path / "b", run=whole_run(date=f"{date}T00:00:00Z")))
        assert [run.verdict for run in store.load(tmp_path / "results").runs] == [verdict]


@pytest.mark.parametrize("older", ["whole_run", "failed_run"])
def test_an_older_result_replaces_no_later_pass(tmp_path, save, whole_run, report, request, older):
    run = whole_run() if older == "whole_run" else request.getfixturevalue(older)
    report(save(tmp_path / "later", run=whole_run(date="2026-02-01T00:00:00Z")))
    report(save(tmp_path / "older", run=run))
    stored = {(e.run.date[:7], e.run.verdict) for e in store.load(tmp_path / "results").entries}
    assert ("2026-02", "conformant") in stored
    assert (("2026-01", "not-conformant") in stored) == (older == "failed_run")


def test_trimmed_timings_cost_no_whole_ones(tmp_path, make_timings):
    whole = make_timings(solve={"32": 2, "64": 2})
    for timings in whole, replace(make_timings(), omitted=["solve 64"]):
        run_folder.store(timings, tmp_path, "timings.json")
    assert read_timings(tmp_path / "last-whole-run/timings.json") == whole


def test_a_job_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "job.json").write_text('{"owner": "us"}')
    with pytest.raises(CommandError, match="Move it"):
        receipt.write(tmp_path, "a", "1")


def test_trimmed_or_quicker_timings_erase_no_wrong_answer(
    tmp_path, save, whole_run, make_timings, wrong_timings, report
):
    report(save(tmp_path / "a", run=whole_run(), timings=wrong_timings))
    for omitted in [], ["solve 32"]:
        other = replace(make_timings(whole_run(), solve={"64": 2}), omitted=omitted)
        report(save(tmp_path / "b", timings=other))
        assert any(timings.faults for _, timings in store.load(tmp_path / "results").timed)


def test_runs_of_other_devices_cost_no_run(tmp_path, whole_run):
    made = [whole_run(name=name) for name in "abca"]
    for run in made:
        run_folder.store(run, tmp_path, "run.json")
    assert sorted(parse_run(p).device.name for p in tmp_path.rglob("run.json")) == ["a", "b", "c"]
    kept = run_folder.kept(tmp_path, "run.json")[0].parent
    assert main(["run", f"--baseline={kept}", f"--out={tmp_path}"]) == 2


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


def test_adding_costs_no_file_that_cannot_be_read(tmp_path, save, whole_run, report):
    report(out := save(tmp_path / "out", run=whole_run()))
    [stored] = tmp_path.glob("results/*/run.json")
    stored.write_text('{"schema": 2}')
    report(out)
    assert stored.with_name("run.json.~1~").read_text() == '{"schema": 2}'
    notes = "# Notes\n" + (tmp_path / "REPORT.md").read_text()
    (tmp_path / "REPORT.md").write_text(notes)
    assert (report(out), (tmp_path / "REPORT.md").read_text()) == (2, notes)


def test_an_older_selftest_replaces_no_failed_one(tmp_path, root, save, report):
    passed = read_selftest(root / "results/selftest.json")
    trials = [replace(passed.trials[0], as_expected=False)]
    for each in replace(passed, trials=trials, date="2099-01-01T00:00:00Z"), passed:
        report(save(tmp_path / "out", selftest=each))
    assert store.load(tmp_path / "results").selftest.trials == trials


def test_an_older_selftest_leaves_no_folder_behind(tmp_path, root, save, report):
    passed = read_selftest(root / "results/selftest.json")
    trials = [replace(passed.trials[0], as_expected=False)]
    failed = replace(passed, date="2020-01-01T00:00:00Z", trials=trials)
    for name, each in ("a", passed), ("b", failed), ("c", passed):
        report(save(tmp_path / name, selftest=each))
    assert [each.name for each in (tmp_path / "results").iterdir()] == ["selftest.json"]


def test_timings_without_the_failed_variant_do_not_replace_it(tmp_path, whole_run, make_timings):
    right = make_timings(whole_run())
    wrong = replace(right, cases=[replace(case, wrong=["lstsq"]) for case in right.cases])
    for each in wrong, right:
        run_folder.store(each, tmp_path, "timings.json")
    assert len(run_folder.kept(tmp_path, "timings.json")) == 1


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


def test_pack_keeps_a_submission_to_which_a_file_was_added(tmp_path, save, whole_run):
    pack = ["pack", str(save(tmp_path / "run", run=whole_run())), f"--out={tmp_path}/a.zip"]
    assert main(pack) == main(pack) == 0
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as packed:
        packed.writestr("NOTES.txt", "")
    assert main(pack) == 2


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


def test_an_earlier_jobs_result_is_not_merged_packed_or_added(tmp_path, save, whole_run, split):
    [shard] = split(whole_run(), 1)
    for name, run in ("shard", shard), ("whole", whole_run()):
        receipt.write(save(tmp_path / name, run=run), "a", "2")
    assert main(["merge", str(tmp_path / "shard"), f"--out={tmp_path}/merged"]) == 4
    assert main(["pack", str(tmp_path / "whole"), f"--out={tmp_path}/a.zip"]) == 2
    assert store.prepare([tmp_path / "whole"]) == {}


def test_but_its_failure_is(tmp_path, save, failed_run):
    receipt.write(save(tmp_path, run=failed_run), "a", "2")
    assert [*store.prepare([tmp_path]).values()] == [failed_run]


def test_a_stale_run_shows_in_a_folder_with_a_suites_name(tmp_path, save, whole_run):
    results = tmp_path / "results"
    receipt.write(save(results / "models", run=whole_run()), "models", "2")
    assert main(["report", f"--results={results}", f"--out={tmp_path}/R.md", "--require=cpu"]) == 4
    receipt.write(save(tmp_path / "pool/ops", run=whole_run()).parent, "pool", "2")
    assert main(["show", str(tmp_path / "pool/ops")]) == 4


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


def test_a_pool_may_have_a_suites_name(tmp_path, save, whole_run):
    receipt.write(tmp_path / "models", "models", "1", "cpu", ["core", "ops"])
    save(tmp_path / "models", run=whole_run())
    [(_, [point], _)] = sources.from_results(tmp_path)
    assert point.outcome == "incomplete"


@pytest.mark.parametrize(("ids", "code"), [("77", 0), ("67", 2)])
@pytest.mark.parametrize("inner", ["", "ops"])
def test_shards_of_two_ci_runs_are_not_merged(tmp_path, save, whole_run, split, ids, code, inner):
    for number, (shard, run_id) in enumerate(zip(split(whole_run(), 2), ids, strict=True)):
        receipt.write(tmp_path / str(number), "pool", run_id)
        save(tmp_path / str(number) / inner, run=shard)
    shards = (f"{tmp_path}/{number}/{inner}" for number in "01")
    assert main(["merge", *shards, f"--out={tmp_path}/merged"]) == code


def test_the_report_marks_an_earlier_jobs_pass(tmp_path, save, whole_run):
    out, page = save(tmp_path / "job", run=whole_run()), tmp_path / "REPORT.md"
    for is_stale in False, True:
        assert main(["report", f"--results={out}", f"--out={page}"]) == 0
        assert ("conformant (STALE" in page.read_text()) == is_stale
        receipt.write(out, "pool", "2")


def test_a_waived_failure_yields_only_to_a_run_that_retried_it(whole_run):
    waived = whole_run()
    waived.checks[-1].status = "waived"
    later = {"date": "2026-02-01T00:00:00Z"}
    assert supersession.supersedes(whole_run(**later), waived)
    assert not supersession.supersedes(replace(whole_run(**later), seed=1), waived)


def test_an_earlier_jobs_timings_are_not_packed(tmp_path, save, whole_run, make_timings):
    out, archive = save(tmp_path / "out", timings=make_timings(whole_run())), tmp_path / "a.zip"
    receipt.write(out, "pool", "2")
    assert main(["pack", str(save(out, run=whole_run())), f"--out={archive}"]) == 0
    assert "timings.json" not in zipfile.ZipFile(archive).namelist()


def test_a_stale_suite_is_stale_from_inside_its_folder(tmp_path, save, whole_run, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "ops", run=whole_run()))
    receipt.write(tmp_path, "pool", "2")
    assert main(["show", "."]) == 4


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


def test_an_earlier_jobs_timings_are_not_merged(tmp_path, save, whole_run, make_timings, split):
    shard = save(tmp_path / "shard", timings=make_timings(whole_run()))
    receipt.write(shard, "pool", "2")
    save(shard, run=split(whole_run(), 1)[0])
    known = save(tmp_path / "known", run=whole_run())
    assert main(["merge", str(shard), f"--out={tmp_path}/merged", f"--baseline={known}"]) == 0
    assert not (tmp_path / "merged/timings.json").exists()


def test_timings_that_a_job_was_to_leave_are_missed(tmp_path, save, whole_run, split):
    for name, run in ("whole", whole_run()), ("shard", *split(whole_run(), 1)):
        receipt.write(tmp_path / name, "pool", "2", is_timed=True)
        save(tmp_path / name, run=run)
    places = f"--results={tmp_path}/whole", f"--out={tmp_path}/R.md"
    assert main(["show", f"{tmp_path}/whole"]) == main(["report", *places, "--require=cpu"]) == 4
    assert main(["merge", f"{tmp_path}/shard", f"--out={tmp_path}/merged"]) == 4
    added = f"--results={tmp_path}/r", f"--out={tmp_path}/R.md", f"--add={tmp_path}/merged"
    assert main(["show", f"{tmp_path}/merged"]) == main(["report", *added, "--require=cpu"]) == 4
    [(_, [point], _)] = sources.from_results(tmp_path / "whole")
    assert point.outcome == "incomplete"


def test_no_named_folder_is_passed_over(tmp_path, save, whole_run, failed_run, monkeypatch):
    save(tmp_path / "good", run=whole_run())
    monkeypatch.chdir(save(tmp_path / "bad/out", run=failed_run).parent)
    assert main(["report", "--results=..", "--require=cpu"]) == 1
    with pytest.raises(SystemExit, match="2"):
        main(["report", "--results=.", "--results=../good", "--require=cpu"])
