"""The order of a history's points."""

import random
import shutil
from dataclasses import replace
from datetime import timedelta

import pytest

from greenproof.dashboard import charts
from greenproof.records import history
from greenproof.records.history import Point
from greenproof.records.runs import DATE
from greenproof.support import files

NOW = history.now()


def point(outcome, age=0, **fields):
    date = f"{NOW - timedelta(days=age):{DATE}}"
    return Point(pool="a", date=date, outcome=outcome, **fields)


def read(folder):
    return dict(history.read(folder))["a"]


def test_no_clock_changes_the_order_of_recording(tmp_path, monkeypatch):
    draw = random.Random(0)
    monkeypatch.setattr(history, "now", lambda: NOW + timedelta(days=draw.choice([-400, 0, 400])))
    added = [point("passed", draw.choice([-400, 0, 400]), reasons=[str(n)]) for n in range(30)]
    for each in added:
        history.add(tmp_path, each)
    assert read(tmp_path) == added
    dates = charts.drift(read(tmp_path), [], [])["dates"]
    assert dates == sorted(dates)


def test_only_a_repeat_of_the_last_point_adds_none(tmp_path):
    for outcome in ("no result", "passed", "passed", "no result"):
        history.add(tmp_path, point(outcome))
    assert [each.outcome for each in read(tmp_path)] == ["no result", "passed", "no result"]
    assert len(list(tmp_path.glob("a/*"))) == 3


def test_an_old_pass_that_is_recorded_again_hides_no_failure(tmp_path):
    old = point("passed", -1)
    for each in (old, point("failed"), old):
        history.add(tmp_path, each)
    assert [each.outcome for each in read(tmp_path)] == ["passed", "failed"]


def test_a_repeated_failure_counts_only_after_an_older_pass(tmp_path):
    failed = point("failed", 2)
    for each in (failed, point("passed", 3), failed):
        history.add(tmp_path, each)
    assert read(tmp_path)[-1] == failed
    for each in (point("passed", 1), failed):
        history.add(tmp_path, each)
    assert read(tmp_path)[-1].outcome == "passed"


def test_the_last_judgement_of_one_result_counts(tmp_path):
    failed = point("failed")
    for each in (failed, replace(failed, outcome="passed"), failed):
        history.add(tmp_path, each)
    assert [each.outcome for each in read(tmp_path)] == ["failed", "passed", "failed"]


def test_points_that_were_recorded_apart_merge_in_order(tmp_path):
    points = [point("passed", -365), point("failed"), point("failed")]
    for number, each in enumerate(points):
        history.add(tmp_path / str(number), each)
        shutil.copytree(tmp_path / str(number), tmp_path / "all", dirs_exist_ok=True)
    assert read(tmp_path / "all") == points[:2]


@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_points_without_a_time_of_recording_stay_and_come_first(tmp_path, outcome):
    stored = [point("passed", -365), point("passed", 2), point("failed", 1)]
    for number, each in enumerate(stored):
        files.write_atomically(tmp_path / f"a/{9 - number}.json", files.to_json(each))
    assert read(tmp_path) == stored
    history.add(tmp_path, new := replace(stored[1], outcome=outcome, commit="b"))
    assert read(tmp_path) == [*stored, new]
