"""Waivers: what is admitted, and what each one does to a run."""

import random
import re
from dataclasses import replace
from datetime import date

import pytest

from greenproof import report
from greenproof.records import runs, terminal, waivers
from greenproof.records.runs import Check, Waiver
from greenproof.support.errors import CommandError

CHECK = "ops.accuracy[cos-values]"
WAIVER = Waiver(
    check=CHECK,
    device="cpu",
    torch_version=">=2.10, <2.14",
    reason="Why",
    link="https://example.com/1",
    expires=date(2026, 1, 1),  # the day of the run, which still counts
)


@pytest.fixture
def judged(make_run):
    def judged(status="fail", requirement="1.2", **changes):
        run = make_run(checks=[Check(CHECK, requirement, status, 3.0 * (status != "pass"), 1)])
        run = waivers.apply([replace(WAIVER, **changes)], run)
        return replace(run, verdict=runs.verdict(run))

    return judged


@pytest.mark.parametrize(
    ("changes", "state", "verdict"),
    [
        ({}, "used", "conformant-with-waivers"),
        (
            {"device": "TEST  dev*", "check": "OPS.accuracy[cos-*]"},
            "used",
            "conformant-with-waivers",
        ),
        ({"expires": date(2025, 12, 31)}, "expired", "not-conformant"),
        ({"expires": date(2027, 1, 2)}, "used", "conformant-with-waivers"),
        ({"expires": date(2027, 1, 3)}, "too-long", "not-conformant"),
        ({"expires": date.max}, "too-long", "not-conformant"),
        ({"expires": date.min}, "expired", "not-conformant"),
        ({"device": "cuda"}, "out-of-scope", "not-conformant"),
        ({"torch_version": "<2.13"}, "out-of-scope", "not-conformant"),
        ({"driver_version": ">=1"}, "out-of-scope", "not-conformant"),
        ({"check": "ops.accuracy[coz-values]"}, "unmatched", "not-conformant"),
        ({"status": "pass"}, "unneeded", "conformant"),
        ({"status": "error"}, "idle", "not-conformant"),
        ({"requirement": "5.1"}, "idle", "not-conformant"),
    ],
)
def test_effect(judged, tmp_path, changes, state, verdict):
    run = judged(**changes)
    assert (run.waivers[0].state, run.verdict) == (state, verdict)
    assert waivers.outcome(run.waivers[0], run) in terminal.render(run, tmp_path)


@pytest.mark.parametrize(("count", "state"), [(100, "used"), (101, "too-wide")])
def test_waivers_that_together_cover_too_much_open_and_waive_nothing(
    failed_run, tmp_path, count, state
):
    others = [c.id for c in failed_run.checks if c.requirement == "1.2" and c.id != CHECK]
    listed = [replace(WAIVER, check=name) for name in [CHECK, *others][:count]]
    (path := tmp_path / "w.toml").write_text(waivers.to_toml(listed))
    run = waivers.apply(waivers.read(path), failed_run)
    assert run.waivers[0].state == state
    assert (runs.verdict(run) == "not-conformant") is (state == "too-wide")


def test_a_waived_check_shows_its_measurement(judged, tmp_path):
    assert f"waived: {CHECK}: measured 3, limit 1" in terminal.render(judged(), tmp_path)


def test_a_waived_status_counts_only_with_its_waiver(judged):
    assert runs.verdict(replace(judged(), waivers=[])) == "not-conformant"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"check": p}, "catch-all") for p in ("*", "*.*", "ops.*", "*[*", "copies.*", "o*s*")),
        ({"check": "identity.repeated_fits"}, "bit identity"),
        ({"check": " "}, "must be a check's id"),
        ({"device": "*"}, "must name a device"),
        ({"torch_version": None}, "needs a torch_version"),
        ({"torch_version": "latest"}, "not a version range"),
        ({"reason": " "}, "reason is empty"),
        ({"link": "javascript:alert(1)"}, "link must be"),
    ],
)
def test_refusals(tmp_path, changes, message):
    (path := tmp_path / "w.toml").write_text(waivers.to_toml([replace(WAIVER, **changes)]))
    with pytest.raises(CommandError, match=message):
        waivers.read(path)


@pytest.mark.parametrize(
    ("versions", "version", "inside"),
    [
        ("2.13", "2.13.1+cu130", True),
        ("<=2.13", "2.13.1", True),
        ("<2.13", "2.13.0a0+git1", False),
        (">=2.9", "2.10.0", True),
        ("2.1", "2.13.0", False),
        (">=535, !=550.54", "550.54.15", False),
        (">=1", None, False),
    ],
)
def test_version_ranges(versions, version, inside):
    assert waivers.in_range(versions, version) is inside


def test_only_the_star_is_special():
    draw = random.Random(0)
    for _ in range(5000):
        pattern, name = ("".join(draw.choices(s, k=draw.randrange(6))) for s in ("a[]?!*", "a[]?!"))
        assert waivers.matches(pattern, name) == bool(
            re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name)
        ), (pattern, name)


def test_no_damaged_file_gives_a_traceback_or_waives_another_check(make_run, tmp_path):
    draw, outcomes, path = random.Random(0), set(), tmp_path / "w.toml"
    others = [Check("identity.repeated_fits", "5.2", "fail"), Check("fits.x", "4.1", "error")]
    for _ in range(300):
        text = waivers.to_toml([WAIVER])
        at = draw.randrange(len(text))
        path.write_text(text[:at] + draw.choice('*"=[]\n.,9 ') + text[at + draw.randrange(12) :])
        try:
            run = waivers.apply(waivers.read(path), make_run(checks=others))
            outcomes.add(tuple(check.status for check in run.checks))
        except CommandError:
            outcomes.add("refused")
    assert outcomes == {("fail", "error"), "refused"}


@pytest.mark.parametrize(
    ("fields", "is_waived"),
    [
        ({"measured": 4}, True),
        ({"measured": 4.1}, False),
        ({"measured": runs.UNBOUNDED}, False),
        ({"measured": None, "limit": None}, False),
        ({"measured": 0.5}, False),  # it failed on something that was not measured
        ({"further_failure": "it changed its input"}, False),
        ({"status": "missing", "missing": True, "measured": None, "limit": None}, False),
    ],
)
def test_a_ceiling_excuses_only_an_error_that_is_known_to_lie_under_it(make_run, fields, is_waived):
    run = make_run(checks=[replace(Check(CHECK, "1.2", "fail", 3, 1), **fields)])
    run = waivers.apply([replace(WAIVER, max_times_limit=4.0)], run)
    assert (run.checks[0].status == "waived") is is_waived
    assert ("PAST ITS CEILING of 4" in waivers.outcome(run.waivers[0], run)) is not is_waived


def test_a_ceiling_is_read_as_typed_and_must_be_over_the_limit(tmp_path):
    text, path = waivers.to_toml([WAIVER]), tmp_path / "waivers.toml"
    path.write_text(text + "max_times_limit = 4\n")
    path.write_text(waivers.to_toml(waivers.read(path)))
    assert [waiver.max_times_limit for waiver in waivers.read(path)] == [4]
    for typed in ("1", "0", "-3", "nan", "inf", "true", '"4"'):
        path.write_text(f"{text}max_times_limit = {typed}\n")
        with pytest.raises(CommandError, match="max_times_limit"):
            waivers.read(path)


def test_a_required_target_cannot_rest_on_a_waiver_that_has_expired_since(judged):
    with pytest.raises(CommandError, match="waivers that have expired since") as caught:
        report.require(["cpu"], [judged()])
    assert caught.value.code == 4
