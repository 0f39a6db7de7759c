import json
import random
import re
import shutil
from dataclasses import replace

import pytest

from greenproof import cli
from greenproof.dashboard import asv_pages, asv_results
from greenproof.records import history


@pytest.fixture
def build(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def build(*words):
        code, said = cli.main(["dashboard", *map(str, words)]), capsys.readouterr()
        assert "Traceback" not in said.err, said.err
        return code, said.out + said.err

    return build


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


def test_a_pool_that_stopped_running_does_not_look_green(build, result, tmp_path):
    for name, day in (("old", 1), ("weekly", 13), ("daily", 20)):
        history.add(tmp_path / "h", history.point(name, [result(day)], None, outcome="passed"))
    build("--history", "h")
    page = (tmp_path / "greenproof-site/index.html").read_text()
    assert (page.count('<tr class="stale">'), page.count("badge passed")) == (1, 2)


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


def test_only_a_site_is_replaced_and_only_by_a_whole_one(build, stored, tmp_path):
    shutil.copytree(stored / "format-1/history", tmp_path / "h")
    assert build("--history", "h", "--out", "h")[0] == build("--history", "h", "--out", ".")[0] == 2
    assert build("--history", "h")[0] == build("--history", "h")[0] == 0
    (own := tmp_path / "greenproof-site/CNAME").touch()
    assert "holds something other than a site" in build("--history", "h")[1]
    own.unlink()
    (tmp_path / "h/cpu/bad.json").write_text("{")
    code, said = build("--history", "h")
    assert (code, "bad.json is damaged" in said) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["greenproof-site", "h"]
    assert (tmp_path / "greenproof-site/pool-cpu.html").exists()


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
