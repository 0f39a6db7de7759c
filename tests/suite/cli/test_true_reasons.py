"""A refusal names its real cause."""

import pytest

from greenproof import cli
from greenproof.records import audit
from greenproof.records.runs import Suite


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("compare shadow.json run.json", "shadow.json is the result of a shadow"),
        ("compare run.json selftest.json", "selftest.json is a selftest's result"),
        ("compare digests.json run.json", "digests.json is a file of digests"),
        ("compare waivers.toml run.json", "waivers.toml is a waiver file"),
        ("verify run.json", "run.json is a run's result"),
        ("report --add shadow.json", "shadow.json is the result of a shadow"),
        ("report --add timings.json", "timings.json is a file of timings"),
        ("show submission.zip", "submission.zip is a submission"),
        ("run --waivers run.json", "run.json is a run's result"),
        ("run --waivers pools.toml", "pools.toml is a pools file"),
        ("fleet plan --pools waivers.toml", "waivers.toml is a waiver file"),
    ],
)
def test_a_sound_file_of_another_kind_is_named(stored, monkeypatch, capsys, words, reason):
    monkeypatch.chdir(stored / "format-1")
    assert cli.main(words.split()) == 2
    assert reason in capsys.readouterr().err


def test_a_run_that_ended_before_its_first_check_is_not_said_to_have_other_limits(whole_run):
    planned = [check.id for check in whole_run().checks]
    run = audit.judged(whole_run(checks=[], not_run=planned, suite=Suite("0.3.0")))
    assert (run.verdict, run.objections) == ("incomplete", None)


def test_a_missing_pytest_is_not_blamed_on_the_device(shell):
    shell.write("site/sitecustomize.py", "import sys; sys.modules['pytest'] = None")
    done = shell("run", "--device=cpu", "--jobs=1", PYTHONPATH=shell.python_path("site"))
    assert (done.code, "pytest is not installed" in done.err) == (2, True), done.err
