"""What an earlier job has left earns no pass."""

import zipfile

import pytest

from greenproof.cli import main
from greenproof.dashboard import shadowed, sources
from greenproof.records import receipt, unreached
from greenproof.report import store
from greenproof.shadow import Shadow
from greenproof.support import files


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


def test_an_earlier_jobs_timings_are_not_packed(tmp_path, save, whole_run, make_timings):
    out, archive = save(tmp_path / "out", timings=make_timings(whole_run())), tmp_path / "a.zip"
    receipt.write(out, "pool", "2")
    assert main(["pack", str(save(out, run=whole_run())), f"--out={archive}"]) == 0
    assert "timings.json" not in zipfile.ZipFile(archive).namelist()


def test_a_stale_suite_is_stale_from_inside_its_folder(tmp_path, save, whole_run, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "ops", run=whole_run()))
    receipt.write(tmp_path, "pool", "2")
    assert main(["show", "."]) == 4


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


def test_a_link_hides_no_dead_job_stale_run_or_shadow(tmp_path, save, whole_run):
    save(tmp_path / "stale/ops", run=whole_run())
    for name in "stale", "dead":
        receipt.write(tmp_path / name, name, "")
    with Shadow("cpu", out=tmp_path / "shadowed"):
        pass
    (results := tmp_path / "results").mkdir()
    for name in "dead", "shadowed", "stale/ops":
        (results / name.replace("/", "-")).symlink_to(tmp_path / name)
    assert main(["show", str(results / "stale-ops")]) == 4
    assert [*unreached.folders(results)] == [results / "dead"]
    assert [folder for _, folder in shadowed.points(results)] == [results / "shadowed"]


def test_a_further_suite_alone_has_its_baseline(tmp_path, save, whole_run):
    now, before = (save(tmp_path / n / "models", run=whole_run(covers="models")) for n in "ab")
    files.write_atomically(now / "rank-0.pt", "a checkpoint")
    codes = [main(["show", str(now.parent), f"--baseline={b}"]) for b in (before.parent, tmp_path)]
    assert codes == [0, 2]


def test_a_link_counts_wherever_the_command_runs(tmp_path, save, failed_run, monkeypatch):
    monkeypatch.chdir(failed := save(tmp_path / "failed", run=failed_run))
    (tmp_path / "results").mkdir()
    (tmp_path / "results/linked").symlink_to(failed)
    assert main(["report", "--results=../results", "--out=../R.md", "--require=cpu"]) == 1


@pytest.mark.parametrize(
    "name", ["ops", "ops/run.json", "timings.json", "rank-0", "rank-0/shadow.json"]
)
def test_a_link_that_leads_nowhere_is_refused(tmp_path, save, whole_run, capsys, name):
    link = save(out := tmp_path / "results/cpu", run=whole_run()) / name
    link.parent.mkdir(exist_ok=True), link.symlink_to("gone")
    places = f"--results={tmp_path}/results", f"--out={tmp_path}/R.md"
    assert main(["show", str(out)]) == main(["report", *places, "--require=cpu"]) == 2
    assert capsys.readouterr().err.count("which cannot be reached") == 2
