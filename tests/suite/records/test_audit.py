"""Every command that acts on a verdict holds the run against its manifest."""

import re
from dataclasses import replace

import pytest

from greenproof import report, submission
from greenproof.records import audit, known_faults, waivers
from greenproof.records.runs import Check, Device, SettledNeed
from greenproof.report import store

UNSUPPORTED = {"status": "unsupported", "measured": None, "limit": None}


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("show cut", 4),
        ("report --add cut --require cpu", 4),
        ("report --results . --require cpu", 4),
        ("verify cut.zip", 1),
    ],
)
def test_a_run_cut_to_one_check_is_no_pass(shell, whole_run, save, words, code):
    run = whole_run()
    save(shell.folder / "cut", run=replace(run, checks=run.checks[:1]))
    assert shell("pack", "cut", "--out", "cut.zip").code == 1
    done = shell(*words.split())
    page = "".join(path.read_text() for path in shell.folder.glob("REPORT.md"))
    assert (done.code, "missing checks" in done.out + done.err + page) == (code, True)
    assert "| conformant |" not in page


def test_a_stored_run_with_objections_still_opens(whole_run, save, tmp_path):
    run = whole_run({"ops.accuracy[cos-values]": {"limit": 9, "measured": 5}})
    save(tmp_path / "results/old", run=run)
    report.write(tmp_path / "results", tmp_path / "REPORT.md")
    [opened] = store.load(tmp_path / "results").runs
    assert (run.verdict, opened.verdict) == ("conformant", "not-conformant")
    assert opened.checks == run.checks


def test_the_committed_results_keep_their_verdicts(root):
    runs = store.load(root / "results").runs
    assert runs
    assert [run.objections for run in runs if run.objections] == []


@pytest.mark.parametrize(
    ("target", "outcome", "verdict"),
    [
        ("acme", "absent", "conformant"),
        ("acme", "works", "incomplete"),
        ("acme", "error", "incomplete"),
        ("acme", None, "incomplete"),
        ("cuda", "absent", "incomplete"),
    ],
)
def test_a_skip_needs_recorded_absence_that_the_stack_allows(whole_run, target, outcome, verdict):
    checks = whole_run().checks
    changes = {
        c.id: UNSUPPORTED
        for c in checks
        if re.search(r"\[(cholesky_solve|exp2|linalg_lstsq)[-\]]", c.id) and c.id.startswith("ops.")
    }
    for check in (check for check in checks if check.status == "unsupported"):
        limit = 0 if check.requirement == "3.1" else 1
        changes[check.id] = {"status": "pass", "measured": 0, "limit": limit}
    run = whole_run(
        changes,
        device=Device(target, "A card", False, target, "cuda"),
        capabilities=[SettledNeed("cholesky_solve", outcome, "")] if outcome else [],
    )
    assert (run.verdict, audit.judged(run).verdict) == ("conformant", verdict)


def test_an_older_run_cannot_pass_on_blanket_waivers(stored):
    run = submission.verify(stored / "format-1/submission.zip").run
    waiver = run.waivers[0].waiver
    more = [replace(waiver, check=check.id) for check in run.checks if check.requirement == "1.2"]
    assert audit.judged(run).verdict == "conformant-with-waivers"
    blanket = audit.judged(waivers.apply([waiver, *more[:150]], run))
    assert (blanket.verdict, "its waivers cover" in blanket.objections[0]) == ("incomplete", True)


@pytest.mark.parametrize("outcome", ["wrong", "error"])
def test_no_waiver_hides_a_probes_error_in_another_attempt(whole_run, outcome):
    own = "probes.feature[float16]"
    run = whole_run({own: {"status": "waived"}}, capabilities=[SettledNeed("float16", outcome, "")])
    found = any("raised or crashed" in each for each in audit.objections_to(run))
    assert found == (outcome == "error")


NO_COMPILER = "RuntimeError: Failed to find C compiler. Please specify via CC"


@pytest.mark.parametrize(
    ("target", "name", "torch", "cause", "detail", "hint"),
    [
        ("cuda", "H100", "2.13.0", "bmm", NO_COMPILER, "TORCH_DISABLE_NATIVE_JIT"),
        ("cuda", "H100", "2.13.0", "bmm", "output[0] is 1", None),
        ("mps", "Apple M2 Max", "2.13.0", "mm", "", "193487"),
        ("mps", "Apple M4", "2.13.0", "mm", "", None),
        ("mps", "Apple M4", "2.13.0", "native_layer_norm", "", "190491"),
        ("mps", "Apple M4", "2.14.0", "native_layer_norm", "", None),
    ],
)
def test_a_failure_names_the_known_fault_that_it_resembles(
    make_run, target, name, torch, cause, detail, hint
):
    run = make_run(
        device=Device(target, name, False, target, target),
        environment={"torch": torch},
        checks=[Check("ops.accuracy[x]", "1.2", "error", detail=detail, cause=cause)],
    )
    [check] = known_faults.annotate(run).checks
    assert (check.status, hint in check.hint if hint else check.hint is None) == ("error", True)


@pytest.mark.parametrize(
    ("torch", "disabled", "warns"),
    [("2.13.0", "0", True), ("2.13.0", "1", False), ("2.11.0", "0", False)],
)
def test_doctor_warns_where_triton_would_find_no_compiler(monkeypatch, torch, disabled, warns):
    monkeypatch.setattr(known_faults, "find_spec", lambda name: name == "triton")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TORCH_DISABLE_NATIVE_JIT", disabled)
    assert ("No C compiler" in str(known_faults.cautions("cuda", "H100", torch))) is warns
