import errno
import json
import os
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from greenproof import cli
from greenproof.dashboard import asv_pages, asv_results, failures, moves, site_folder
from greenproof.records import history, receipt
from greenproof.support import files


@pytest.fixture
def build(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def build(*words):
        code, said = cli.main(["dashboard", *map(str, words)]), capsys.readouterr()
        assert "Traceback" not in said.err, said.err
        return code, said.out + said.err

    return build


def page(name):
    return Path("greenproof-site", f"{name}.html").read_text()


def compared():
    return json.loads(re.search('<script id="data".*?>(.*?)</script>', page("compare"))[1])


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_a_runs_own_folder_makes_a_site(build, failed_run, whole_run, save, tmp_path):
    save(tmp_path / "run", run=failed_run)
    save(tmp_path / "run/last-whole-run", run=whole_run())
    assert build("--results", "run") == (0, "Wrote greenproof-site/index.html, with 1 device.\n")
    assert "badge not-conformant" in (tmp_path / "greenproof-site/index.html").read_text()


def test_no_verdict_is_credited_to_another_device(build, result, save, tmp_path):
    save(tmp_path / "r/gpu", run=result(share=3))
    save(tmp_path / "r/gpu--core", run=result(name="Another"))
    assert "with 2 devices" in build("--results", "r")[1]


def test_another_subjects_verdict_is_not_the_devices(build, whole_run, save, tmp_path):
    code, said = build("--results", save(tmp_path / "run", run=whole_run(subject="igl")))
    assert (code, "no run was found" in said) == (2, True)


@pytest.mark.parametrize(("age", "outcome"), [(7, "passed"), (30, "stale"), (-365, "stale")])
def test_a_pool_that_stopped_running_is_stale_on_every_page(build, result, tmp_path, age, outcome):
    history.add(tmp_path / "h", history.point("gpu", [result(age)], None, outcome="passed"))
    build("--history", "h")
    mark = 'class="stale"' if outcome == "stale" else "data-fresh-until"
    assert (f"<tr {mark}" in page("index"), f"<main {mark}" in page("pool-gpu")) == (True, True)
    for name in ("index", "pool-gpu"):
        assert re.search(r'class="badge (\w+)', page(name))[1] == outcome
    [device] = compared()
    assert device["facts"]["Latest outcome"].startswith(outcome)
    assert device["isStale"] == (outcome == "stale")


@pytest.mark.parametrize("is_emulated", [False, True])
def test_a_wrong_solver_is_shown_on_every_page(
    build, result, make_timings, save, tmp_path, is_emulated
):
    run = result()
    timings = make_timings(run := replace(run, device=replace(run.device, emulated=is_emulated)))
    timings.cases[0].wrong = ["hybrid"]
    build("--results", save(tmp_path / "r/gpu", run=run, timings=timings).parent)
    for name in ("index", "result-gpu", "compare"):
        assert "solve 32 (hybrid): wrong answer" in page(name)
    [device] = compared()
    assert device["facts"]["Latest outcome"].startswith("failed")
    assert device["seconds"] == ({} if is_emulated else {"solve, R = 32": {"device": 0.001}})


def test_a_needed_op_that_is_missing_is_among_the_failures(build, whole_run, save, tmp_path):
    run = whole_run({"ops.accuracy[cos-values]": {"status": "missing", "cause": "cos"}})
    build("--results", save(tmp_path / "r/gpu", run=run).parent)
    assert all("op cos: is missing" in page(name) for name in ("index", "result-gpu"))


def test_a_result_that_a_later_job_did_not_replace_is_stale(build, result, save, tmp_path):
    receipt.write(save(tmp_path / "r/gpu", run=result()), "gpu", "17")
    build("--results", "r")
    assert '<tr class="stale">' in page("index")
    assert compared()[0]["facts"]["Latest outcome"].startswith("no result")


def test_a_run_that_departs_from_its_manifest_passes_no_requirement(build, result, save, tmp_path):
    run = result()
    build("--results", save(tmp_path / "r", run=replace(run, checks=run.checks[:5])))
    assert set(compared()[0]["requirements"].values()) <= {"incomplete", "unsupported"}


def test_the_first_page_says_what_qualifies_a_verdict(build, result, tmp_path):
    def cautions(run, version):
        point = history.point("gpu", [run], None, outcome="passed")
        point.suites["core"].specification = version
        history.add(tmp_path / version, point)
        build("--history", version)
        page = (tmp_path / "greenproof-site/index.html").read_text()
        return re.findall('<small class="caution">(.*?)<', page)

    run = result()
    assert cautions(run, run.specification) == []
    modified = replace(run, suite=replace(run.suite, modified=True))
    assert cautions(modified, "1.1") == ["modified suite", "specification 1.1"]


@pytest.fixture
def site(build, stored, tmp_path):
    """Of the pools cpu and gone, the second of which has since left the history."""
    shutil.copytree(stored / "format-1/history", tmp_path / "h")
    shutil.copytree(tmp_path / "h/cpu", tmp_path / "h/gone")
    assert build("--history", "h")[0] == 0
    shutil.rmtree(tmp_path / "h/gone")
    return tmp_path / "greenproof-site"


@pytest.mark.parametrize("has_listing", [True, False], ids=["this release's", "0.3.0's"])
def test_a_build_removes_its_own_old_pages_and_nothing_else(build, site, has_listing):
    theirs = [".git/HEAD", "CNAME", "asv.js", "asv/notes.txt", "blog/a.html", "pool-party.html"]
    for name in theirs:
        files.write_atomically(site / name, name)
    if not has_listing:
        (site / site_folder.LISTING).unlink()
    before = contents(site)
    assert build("--history", "h")[0] == build("--history", "h")[0] == 0
    after = contents(site)
    assert before.keys() - after.keys() == {"pool-gone.html"}
    assert [after[name].decode() for name in theirs] == theirs
    assert "pool-gone" not in page("index")


def test_a_file_that_was_edited_is_neither_replaced_nor_removed(build, site):
    for name in ("index.html", "pool-gone.html"):
        (site / name).write_text("mine")
    before = contents(site)
    code, said = build("--history", "h")
    assert (code, "did not write" in said, contents(site)) == (2, True, before)
    (site / "index.html").unlink()
    assert (build("--history", "h")[0], page("pool-gone")) == (0, "mine")


def test_a_users_file_is_no_listing(build, site):
    (site / "greenproof-files.txt").write_text("mine")
    assert (build("--history", "h")[0], (site / "greenproof-files.txt").read_text()) == (2, "mine")


def test_a_listing_reaches_no_file_outside_the_site(build, site, tmp_path):
    outside = Path(shutil.copy(site / "pool-gone.html", tmp_path))
    (site / "up").symlink_to(tmp_path)
    listing = (site / site_folder.LISTING).read_text()
    for name in ("../pool-gone.html", "up/pool-gone.html", str(outside)):
        (site / site_folder.LISTING).write_text(listing.replace("pool-gone.html", name))
        assert (build("--history", "h")[0], outside.exists()) == (0, True)


def test_a_site_is_replaced_only_by_a_whole_one(build, site, tmp_path, monkeypatch):
    def write_until_full(path, content):
        if path.name.startswith(".compare"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        path.write_bytes(content)

    before = contents(site)
    assert build("--history", "h", "--out", "h")[0] == 2
    monkeypatch.setattr(files, "write_durably", write_until_full)
    code, said = build("--history", "h")
    assert (code, "No space left on device" in said) == (2, True)
    (tmp_path / "h/cpu/bad.json").write_text("{")
    code, said = build("--history", "h")
    assert (code, "bad.json is damaged" in said, contents(site)) == (2, True, before)


def test_a_damaged_point_is_shown_or_named(build, stored, damage, tmp_path):
    shutil.copytree(stored / "format-1/history", tmp_path / "h")
    [path], draw, codes = tmp_path.glob("h/cpu/*"), random.Random(0), set()
    for _ in range(60):
        damage(point := json.loads(path.read_text()), draw)
        path.with_name("other.json").write_text(json.dumps(point))
        codes.add(build("--history", "h")[0])
    assert codes == {0, 2}


def test_asv_gets_a_series_for_each_plan_and_no_benchmark_without_data(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    usual = {"a": [[1.0], [["32"]]], "c": [[1.0], [["32"]]], "b": [[float("nan")], [["32"]]]}
    for date, (results, threads) in enumerate(
        [(usual | {"c": [[None], [["32"]]]}, 2), (usual, 2), (usual, 8), (usual, 2)]
    ):
        result = {"date": date, "params": {"cpu": "<b>"}, "greenproof": {"threads": threads}}
        write(f"in/m/{date}.json", result | {"results": results})
    write("in/m/machine.json", {"machine": "m"})
    write("in/benchmarks.json", {"a": {}, "b": {}, "version": 2})
    assert asv_results.copy(tmp_path / "in", tmp_path / "out")
    params = [asv_results.read_json(tmp_path / f"out/m/{date}.json")["params"] for date in range(4)]
    assert [each["setup"] for each in params] == ["earlier 2", "current", "earlier 1", "current"]
    assert params[0]["cpu"] == "_b_"
    assert list(asv_results.read_json(tmp_path / "out/benchmarks.json")) == ["a", "version"]


def test_a_series_that_never_measured_a_benchmark_has_an_empty_graph_of_it(tmp_path):
    measured = ["summary/a.json", "summary/b.json", "branch/old/a.json", "branch/new/b.json"]
    for name in measured:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("[[0, 1.0]]")
    asv_pages.fill_gaps(tmp_path)
    found = {p.relative_to(tmp_path).as_posix(): p.read_text() for p in tmp_path.rglob("*.json")}
    empty = dict.fromkeys(["branch/old/b.json", "branch/new/a.json"], "[]")
    assert found == dict.fromkeys(measured, "[[0, 1.0]]") | empty


def test_no_failure_is_lost_to_a_folders_name(
    build, whole_run, failed_run, make_timings, save, tmp_path
):
    timings = make_timings(whole_run())
    timings.cases[0].wrong = ["hybrid"]
    save(tmp_path / "runs", run=failed_run)
    save(tmp_path / "runs/cpu", run=whole_run())
    save(tmp_path / "runs/timed-apart", timings=timings)
    build("--results", "runs")
    pages = [path.read_text() for path in sorted(Path("greenproof-site").glob("result-*.html"))]
    assert ["wrong answer" in text for text in pages] == [True, True]


def test_asv_without_results_says_so(tmp_path, capsys):
    (configuration := tmp_path / "asv.conf.json").write_text("{}")
    assert not asv_pages.publish(configuration, tmp_path / "site")
    assert "holds no results" in capsys.readouterr().err


def test_a_tile_keeps_machines_apart(tmp_path):
    series = {"summary": [[1, 5], [2, 50]], "a": [[1, [1, 4]], [3, [2, None]]], "b": [[2, 100]]}
    for name, values in series.items():
        files.write_atomically(tmp_path / name / "x.json", json.dumps(values))
    asv_pages.separate_tiles(tmp_path)
    tile = json.loads((tmp_path / "summary/x.json").read_text())
    assert [each and (each[0], round(each[1])) for each in tile] == [
        (1, 2),
        (3, 2),
        None,
        (2, 100),
        None,
    ]


@pytest.mark.parametrize(
    ("values", "kind", "place"),
    [
        ([0.1] * 9 + [900] + [0.1] * 9 + [0.4] * 5, "lasting", 19),
        ([0.1, 900, 0.1, 0.7, 0.7, 0.7, 0.7], "lasting", 3),
        ([0.1] * 9 + [900] + [0.1] * 9, "a spike", 9),
        ([0.1] * 9 + [900] * 3 + [0.1] * 9, "a spike", 9),
        ([0.1] * 9 + [None, 0.5], "in the latest run", 10),
        ([0.5] * 9 + [0.1] * 3, "lasting, for the better", 9),
        ([0.01 * 1.1**day for day in range(30)], "gradual", 6),
    ],
)
def test_moves(values, kind, place):
    assert moves.of(values, "share")[:2] == (kind, place)


def test_noise_in_times_is_no_lasting_move_and_a_fifth_more_is():
    draw = random.Random(0)

    def is_named(factor):
        times = [draw.lognormvariate(0, 0.025) * (factor if day >= 30 else 1) for day in range(40)]
        return bool(move := moves.of(times, "seconds")) and move.kind in ("lasting", "gradual")

    assert (
        sum(is_named(1) for _ in range(200)),
        sum(is_named(1.2) for _ in range(200)) >= 190,
    ) == (0, True)


def test_only_a_run_that_tried_it_again_ends_a_failure(result):
    def point(run):
        return history.point(
            "gpu", [run] if run else [], None, outcome="failed", date=result().date
        )

    failing, whole = result(share=3), result()
    cut_short = replace(whole, checks=whole.checks[:5], verdict="incomplete")
    points = [*map(point, (failing, None, cut_short, failing, whole, failing))]
    standing, past = failures.of(points)
    assert (past.places, past.ended is points[4], standing.places) == ([0, 3], True, [5])


@pytest.mark.parametrize("status", ["missing", "unsupported"])
@pytest.mark.parametrize("is_its_own", [False, True])
def test_a_failure_does_not_end_if_its_check_is_no_longer_tried(result, status, is_its_own):
    failing, later = result(share=3), result()
    [failed] = [check.id for check in failing.checks if check.failed]
    next(check for check in later.checks if (check.id == failed) == is_its_own).status = status
    points = [history.point("gpu", [run], None, outcome="failed") for run in (failing, later)]
    points[1].suites["core"].requirements = {}
    [failure] = [each for each in failures.of(points) if each.first is points[0]]
    assert bool(failure.ended) != is_its_own


def test_nor_if_the_rest_of_it_is_fixed_later_or_its_shard_is_absent(result):
    def point(ids, untried):
        made = history.point("gpu", [result(share=3 if ids else 0.5)], None, outcome="failed")
        made.suites["core"].untried = untried
        for miss in made.suites["core"].misses:
            miss.ids = ids
        return made

    points = [point(["a", "b"], []), point(["a"], ["b"]), point([], ["b"]), point([], [])]
    assert failures.of(points)[0].ended is points[3]
    partial = history.point("gpu", [replace(result(), not_run=["b"])], None, outcome="failed")
    assert "b" in partial.suites["core"].untried


def test_a_runners_link_brings_no_other_file_into_the_history(tmp_path):
    (secret := tmp_path / "secret").write_text("")
    (script := tmp_path / "job/reproducers/mm-e3b0c442.py").parent.mkdir(parents=True)
    script.symlink_to(secret)
    assert [
        history.reproducer(name, tmp_path / "job") for name in (script.name, "../../secret", "*")
    ] == [[]] * 3


def test_nothing_is_broken_only_if_nothing_is(build, result, make_timings, save, tmp_path):
    def says_nothing(*points):
        shutil.rmtree(tmp_path / "h", ignore_errors=True)
        for each in points:
            history.add(tmp_path / "h", each)
        build("--history", "h")
        return "Nothing, as of" in page("index")

    def point(age, share, profile="quick", kind=None, run_id=None):
        outcome = "passed" if share < 1 or kind else "failed"
        made = history.point("gpu", [result(age, share=share)], None, outcome=outcome)
        suite = made.suites["core"]
        suite.profile, suite.misses = (
            profile,
            [replace(m, kind=kind or m.kind) for m in suite.misses],
        )
        return replace(made, run_id=run_id)

    assert says_nothing(point(2, 9, run_id="17"), point(1, 0.1, run_id="18"))
    assert not says_nothing(point(1, 9, run_id="18"), point(2, 0.1, run_id="17"))
    assert not says_nothing(point(2, 9), point(1, 9, kind="Waived failures"))
    assert not says_nothing(point(3, 9, "full"), point(2, 9), point(1, 0.1))
    timings = make_timings(result(name="Another"))
    timings.cases[0].wrong = ["hybrid"]
    save(tmp_path / "r/one", run=result())
    build("--results", save(tmp_path / "r/two", timings=timings).parent)
    assert "solve 32 (hybrid): wrong answer" in page("index")
