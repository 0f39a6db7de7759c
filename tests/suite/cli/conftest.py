import pytest

from greenproof.cli import main


@pytest.fixture
def wrong_timings(make_timings, whole_run):
    timings = make_timings(whole_run())
    timings.cases[0].wrong = ["device"]
    return timings


@pytest.fixture
def report(tmp_path):
    places = [f"--results={tmp_path / 'results'}", f"--out={tmp_path / 'REPORT.md'}"]
    return lambda *added: main(["report", *places, "--require=cpu", "--add", *map(str, added)])
