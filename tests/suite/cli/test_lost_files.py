"""No command replaces a file with one that says less."""

import zipfile
from dataclasses import replace

import pytest

from greenproof.cli import main
from greenproof.records import receipt, run_folder, runs, supersession
from greenproof.records.runs import Shard, parse_run
from greenproof.records.selftests import read_selftest
from greenproof.records.timings import read_timings
from greenproof.report import store
from greenproof.support import files
from greenproof.support.errors import CommandError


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


@pytest.mark.parametrize(
    ("change", "yields"),
    [({}, True), ({"stopped": "it was interrupted"}, False), ({"shard": Shard(1, 2)}, False)],
)
def test_a_finished_shard_yields_only_to_one_that_can_be_merged_in_its_place(
    whole_run, change, yields
):
    shard = replace(whole_run(), shard=Shard(1, 4), verdict="incomplete")
    assert supersession.supersedes(replace(shard, **change), shard) == yields
    assert supersession.supersedes(whole_run(), shard)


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


def test_pack_keeps_a_submission_to_which_a_file_was_added(tmp_path, save, whole_run):
    pack = ["pack", str(save(tmp_path / "run", run=whole_run())), f"--out={tmp_path}/a.zip"]
    assert main(pack) == main(pack) == 0
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as packed:
        packed.writestr("NOTES.txt", "")
    assert main(pack) == 2


@pytest.mark.parametrize("loss", ["removed", "cut short", "an older run"])
def test_pack_keeps_a_submission_that_holds_more(tmp_path, save, failed_run, loss):
    run, script = failed_run, tmp_path / "run/reproducers/mm-0123abcd.py"
    cited = {"reproducer": f"reproducers/{script.name}"}
    run = replace(run, checks=[replace(c, **cited) if c.failed else c for c in run.checks])
    pack = ["pack", str(save(tmp_path / "run", run=run)), f"--out={tmp_path}/a.zip"]
    for each in script, script.with_suffix(".npz"):
        files.write_atomically(each, "whole")
    assert main(pack) == main(pack) == 0
    whole = (tmp_path / "a.zip").read_bytes()
    if loss == "an older run":
        pack[1] = str(save(tmp_path / "old", run=replace(run, date="2020-01-01T00:00:00Z")))
    else:
        script.unlink() if loss == "removed" else script.write_text("wh")
    assert (main(pack), (tmp_path / "a.zip").read_bytes()) == (2, whole)


@pytest.mark.parametrize("part", ["timings", "run"])
def test_pack_keeps_later_timings_and_a_later_merge(tmp_path, save, whole_run, make_timings, part):
    run, later = whole_run(), "2099-01-01T00:00:00Z"
    old = {"run": run, "timings": make_timings(run)}
    new = {"run": replace(run, merged_until=later), "timings": replace(old["timings"], date=later)}
    folders = save(tmp_path / "old", **old), save(tmp_path / "new", **old | {part: new[part]})
    codes = [main(["pack", str(each), f"--out={tmp_path}/a.zip"]) for each in folders * 2]
    assert codes == [0, 0, 2, 0]


@pytest.mark.parametrize("command", ["pack", "report --add"])
def test_a_link_is_not_replaced_by_a_file(tmp_path, monkeypatch, save, whole_run, command):
    monkeypatch.chdir(tmp_path)
    (link := tmp_path / "latest.md").symlink_to("target")
    code = main([*command.split(), str(save(tmp_path / "run", run=whole_run())), f"--out={link}"])
    assert (code, link.is_symlink(), [*tmp_path.glob("re*/*")]) == (2, True, [])


def test_a_waived_failure_yields_only_to_a_run_that_retried_it(whole_run):
    waived = whole_run()
    waived.checks[-1].status = "waived"
    later = {"date": "2026-02-01T00:00:00Z"}
    assert supersession.supersedes(whole_run(**later), waived)
    assert not supersession.supersedes(replace(whole_run(**later), seed=1), waived)


@pytest.mark.parametrize("is_set_aside", [False, True])
def test_a_link_in_a_result_folder_is_kept(tmp_path, whole_run, failed_run, is_set_aside):
    run_folder.publish(whole_run(), [], target := tmp_path / "target")
    (out := tmp_path / "out").mkdir()
    for name in "run.json", "junit.xml":
        (out / name).symlink_to(target / name)
    if is_set_aside:
        run_folder.set_aside(out, "run.json")
    else:
        run_folder.publish(failed_run, [], out)
    links = {path.name for path in out.iterdir() if path.is_symlink()}
    assert links == {"run.json.~1~", "junit.xml.~1~"}
    assert parse_run(target / "run.json").verdict == "conformant"


def test_of_two_passes_the_later_is_filed_in_any_order(tmp_path, save, whole_run):
    dates = "2026-02-01T00:00:00Z", "2026-01-01T00:00:00Z"
    folders = [save(tmp_path / date[:7], run=whole_run(date=date)) for date in dates]
    for given in folders, folders[::-1]:
        assert [run.date for run in store.prepare(given).values()] == [dates[0]]


def test_a_shard_that_judged_nothing_is_kept_for_the_merge(tmp_path, whole_run):
    run = whole_run()
    checks = [check for check in run.checks if check.status == "unsupported"]
    shard = replace(run, checks=checks, shard=Shard(2, 2))
    run_folder.publish(replace(shard, verdict=runs.verdict(shard)), [], tmp_path)
    run_folder.set_aside(tmp_path, "run.json")
    assert len(run_folder.kept(tmp_path, "run.json")) == 1
