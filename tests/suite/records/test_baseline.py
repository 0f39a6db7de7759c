"""`--baseline`: which changes are regressions, and which baselines are refused."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from greenproof.records import changes, runs
from greenproof.records.baseline import Baseline, Gate
from greenproof.records.runs import UNBOUNDED, Check, Device
from greenproof.support.errors import CommandError


def check(status, measured=None, cause="exp", **fields):
    limit = None if measured is None else 1
    cause = None if status in ("pass", "unsupported") else cause
    return Check("ops.a", "1.2", status, measured, limit, cause=cause, **fields)


PASS, WRONG, ERROR = check("pass", 0.1), check("fail", 3), check("error")
MISSING, LEFT_OUT = check("missing", missing=True), check("unsupported")
STATES = [PASS, WRONG, ERROR, MISSING, LEFT_OUT, check("fail"), check("fail", UNBOUNDED)]


@pytest.fixture
def run_of(make_run):
    def run_of(*checks, **fields):
        run = make_run(checks=list(filter(None, checks)), **fields)
        return replace(run, missing_ops=runs.missing_ops(run))

    return run_of


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (PASS, check("pass", 0.99), None),
        (PASS, WRONG, "new failure"),
        (PASS, ERROR, "new failure"),
        (None, WRONG, "new failure"),
        (LEFT_OUT, WRONG, "new failure"),
        (MISSING, WRONG, "new failure"),
        (ERROR, WRONG, "new failure"),
        (WRONG, ERROR, "new failure"),
        (WRONG, check("fail", 3, cause="log"), "new failure"),
        (PASS, MISSING, "newly missing"),
        (WRONG, MISSING, "newly missing"),
        (PASS, LEFT_OUT, "newly missing"),
        (WRONG, LEFT_OUT, "newly missing"),
        *(
            (check("fail", 500, also_wrong={"log": 3}), after, kind)
            for after, kind in [
                (check("fail", 500, also_wrong={"log": 5.9}), None),
                (check("fail", 500, also_wrong={"log": 6.1}), "new failure"),
                (check("fail", 500, also_wrong={"cos": 1.1}), "new failure"),
                (check("fail", 600, cause="log", also_wrong={"exp": 500}), "new failure"),
            ]
        ),
        (WRONG, check("fail", 5.9), None),
        (check("fail", UNBOUNDED), check("fail", UNBOUNDED, further_failure="x"), "error grew"),
        (check("fail", UNBOUNDED), check("fail", 3, further_failure="x"), None),
        (WRONG, check("fail", 6.1), "error grew"),
        (WRONG, check("fail", UNBOUNDED), "error grew"),
        (WRONG, check("fail"), "error grew"),
        (WRONG, check("fail", 3, further_failure="it changed its input"), "error grew"),
        (
            check("fail", 3, further_failure="it refused a view"),
            check("fail", 3, further_failure="it raised", further_error=True),
            "error grew",
        ),
        (check("fail", 1e6), check("fail", 1e9), None),
        (check("fail", 1e6), check("fail", 2e9), "error grew"),
        *(
            (check("fail", 1.3e6, relative_error=0.6), check("fail", share, relative_error=1), kind)
            for share, kind in [(2.2e6, None), (3e6, "error grew"), (2e12, "error grew")]
        ),
        *(
            (check("fail", old, relative_error=1), check("fail", new, relative_error=1), kind)
            for old, new, kind in [
                (2e6, 5e8, None),
                (2e6, 2e12, "error grew"),
                (2e6, UNBOUNDED, "error grew"),
                (1e30, 1e44, None),
            ]
        ),
        (check("waived", missing=True), MISSING, "newly missing"),
        (
            check("fail", 1e8, relative_error=1e-7),
            check("fail", 1e14, relative_error=0.1),
            "error grew",
        ),
        (check("waived", 3), check("waived", 30), "error grew"),
        (check("waived", 21), check("fail", 38), "new failure"),
        (PASS, check("waived", 3), "changed"),
        (check("fail", 6e3), check("fail", 1e7), "error grew"),
        (check("fail", 1e6, relative_error=0.6), check("fail", UNBOUNDED), "error grew"),
        (check("fail", 1e30, relative_error=1), check("fail", UNBOUNDED), None),
        (ERROR, check("error", crashed=True), "new failure"),
        (check("fail", UNBOUNDED), ERROR, "changed"),
        (check("fail", UNBOUNDED), check("fail", 3, further_failure="it raised"), None),
        *((each, PASS, "fixed") for each in (WRONG, ERROR, MISSING)),
        *(
            (replace(known, seed=1000), after, kind)
            for known, regression in [
                (WRONG, "new failure"),
                (ERROR, "new failure"),
                (MISSING, "newly missing"),
            ]
            for after, kind in [
                (known, regression),
                (replace(known, seed=2000), None),
                (PASS, "changed"),
                (replace(PASS, seed=1000), "fixed"),
            ]
        ),
    ],
)
def test_the_kind_of_a_change(run_of, before, after, kind):
    gate = Gate(Baseline(run_of(before), Path("old")), run_of(after))
    assert [change.kind for change in gate.changes] == [kind] * bool(kind)
    assert gate.code == (kind in changes.REGRESSIONS)


def test_a_check_that_gets_as_far_as_a_known_fault_is_no_regression(run_of):
    known = [replace(WRONG, id="ops.b", cause="log"), replace(MISSING, id="ops.c", cause="sum")]
    for further in known:
        found = changes.between(
            run_of(MISSING, *known), run_of(replace(further, id="ops.a"), *known)
        )
        assert [change.kind for change in found] == ["changed"]


@pytest.mark.parametrize(
    ("beside", "kind"),
    [
        ({"also_wrong": {"log": 3}}, "changed"),
        ({"also_wrong": {"sin": 3}}, "new failure"),
        ({"further_failure": "it raised", "further_error": True}, "new failure"),
    ],
)
def test_a_known_fault_hides_no_other_in_a_check_that_was_blocked(run_of, beside, kind):
    known = replace(WRONG, id="ops.b", cause="mul", also_wrong={"log": 3})
    unblocked = replace(WRONG, cause="mul", **beside)
    [change] = changes.between(run_of(MISSING, known), run_of(unblocked, known))
    assert change.kind == kind


@pytest.mark.parametrize(("crashed", "kind"), [(True, "changed"), (None, "new failure")])
def test_a_known_error_excuses_no_crash_in_a_check_that_was_blocked(run_of, crashed, kind):
    known = replace(ERROR, id="ops.b", cause="sin", crashed=crashed)
    unblocked = replace(ERROR, cause="sin", crashed=True)
    [change] = changes.between(run_of(MISSING, known), run_of(unblocked, known))
    assert change.kind == kind


def test_no_run_is_worse_than_itself_and_no_lost_pass_goes_unseen(run_of):
    draw = random.Random(0)
    for _ in range(200):
        checks = [replace(draw.choice(STATES), id=f"ops.{n}") for n in range(6)]
        before = run_of(PASS, *checks)
        assert changes.between(before, before) == []
        after = run_of(draw.choice(STATES[1:]), *checks)
        assert Gate(Baseline(before, Path("old")), after).code == 1


@pytest.mark.parametrize(
    "gap", [{"stopped": "interrupted"}, {"not_run": ["ops.a"]}, {"objections": ["a limit"]}]
)
def test_a_run_with_a_gap_decides_nothing(run_of, gap):
    gate = Gate(Baseline(run_of(PASS), Path("old")), run_of(replace(PASS, id="ops.b"), **gap))
    assert (gate.code, "UNDECIDED" in gate.render()) == (4, True)


def test_a_run_that_judged_nothing_decides_nothing(run_of):
    assert Gate(Baseline(run_of(LEFT_OUT), Path("old")), run_of(LEFT_OUT)).code == 4


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"covers": "ops"}, "of the suite ops"),
        ({"seed": 1}, "of the seed 1"),
        ({"profile": "full"}, "of the profile full"),
        ({"name": "Another card"}, "from another device"),
        ({"device": Device("cuda", "Test device", False, "cuda", "cuda")}, "from another device"),
    ],
)
def test_an_unlike_baseline_is_refused(run_of, other, reason):
    with pytest.raises(CommandError, match=reason):
        Gate(Baseline(run_of(PASS, **other), Path("old")), run_of(PASS))


def test_a_new_driver_is_the_same_device(run_of):
    before, after = (run_of(PASS, name=f"llvmpipe (LLVM {n}, 256 bits)") for n in (15, 21))
    assert Gate(Baseline(before, Path("old")), after).code == 0


def test_show_gates_a_stored_run_and_keeps_its_verdict(failed_run, whole_run, save, shell):
    save(shell.folder / "bad", run=failed_run)
    save(shell.folder / "as-bad", run=failed_run)
    save(shell.folder / "good", run=whole_run())
    same, worse, better = (
        shell("show", now, "--baseline", then)
        for now, then in (("bad", "as-bad"), ("bad", "good"), ("good", "bad"))
    )
    assert [done.code for done in (same, worse, better)] == [0, 1, 0]
    assert "Verdict: NOT CONFORMANT" in same.out.replace("-", " ")
    assert ("New failures" in worse.out, "Fixed, against" in better.out) == (True, True)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--baseline", "nowhere"], "there is no"),
        (["--baseline", "old/notes.json"], "the --out folder of an earlier run"),
        (["--baseline", "older"], "from greenproof 0.2"),
        (["--baseline", "old", "--out", "old"], "replace its own baseline"),
        (["--baseline", "old", "--fail-fast"], "Omit it"),
        (["--baseline", "old", "--seed", "3"], "of the seed 0"),
        (["--baseline", "old", "--device", "sim-mps"], "from another device"),
    ],
)
def test_run_refuses_before_any_check(whole_run, save, shell, words, reason):
    save(shell.folder / "old", run=whole_run())
    save(shell.folder / "older", run=whole_run(device=Device("cpu", "", False, "cpu", "cpu")))
    shell.write("old/notes.json", "{}")
    done = shell("run", *words)
    assert (done.code, reason in done.err, done.folder.exists()) == (2, True, False), done.err


def test_a_waived_nan_that_becomes_an_error_is_a_regression(make_run):
    old = runs.Check("ops.accuracy[cos-values]", "1.2", "waived", runs.UNBOUNDED, 1, cause="cos")
    new = runs.Check(old.id, "1.2", "error", cause="cos")
    [change] = changes.between(make_run(checks=[old]), make_run(checks=[new]))
    assert change.kind == "new failure"


def test_a_known_miss_excuses_no_newly_failed_probe(run_of):
    broken = run_of(WRONG, capabilities=[runs.SettledNeed("float16", "wrong", "")])
    codes = [Gate(Baseline(each, Path()), broken).code for each in (run_of(WRONG), broken)]
    assert codes == [4, 0]


@pytest.mark.parametrize(("status", "outcome"), [("fail", "wrong"), ("error", "error")])
def test_a_probe_that_failed_may_not_begin_to_crash(run_of, status, outcome):
    def probed(status, outcome, crashed=None):
        own = replace(check(status), id="probes.feature[float16]")
        evidence = "the worker was killed" if crashed else outcome
        return run_of(own, capabilities=[runs.SettledNeed("float16", outcome, evidence, crashed)])

    baseline = Baseline(probed(status, outcome), Path())
    later = probed(status, outcome), probed("error", "error", crashed=True)
    assert [Gate(baseline, each).code for each in later] == [0, 4]


def test_a_crash_that_a_release_stored_without_its_mark_is_known(run_of):
    old = runs.SettledNeed("float16", "error", "the worker was killed")
    before, after = (run_of(WRONG, capabilities=[n]) for n in (old, replace(old, crashed=True)))
    assert Gate(Baseline(before, Path()), after).code == 0


def test_a_probe_that_worked_excuses_no_wrong_one_with_the_same_evidence(run_of):
    before, after = (
        run_of(WRONG, capabilities=[runs.SettledNeed("complex64", outcome, "a copy")])
        for outcome in ("works", "wrong")
    )
    assert Gate(Baseline(before, Path()), after).code == 4
