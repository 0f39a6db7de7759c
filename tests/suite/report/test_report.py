"""REPORT.md."""

import json
import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from greenproof import report
from greenproof.benchmarks import harness
from greenproof.limits import workload
from greenproof.records import provenance
from greenproof.records.runs import Suite
from greenproof.records.sensitivity import OpSensitivity, Sensitivity, read_sensitivity
from greenproof.records.timings import Tracked, read_timings
from greenproof.report import page, plot, store
from greenproof.report.annex import Annex
from greenproof.support.errors import CommandError


def rendered(**results):
    """With its pages and plots."""
    text = page.render(store.Results([store.ResultFolder("here", **results)]), annex := Annex("r"))
    return "\n".join([text, *annex.files.values()])


def test_it_files_results_and_repeats_itself(whole_run, make_timings, save, tmp_path):
    folder, out = tmp_path / "results", tmp_path / "REPORT.md"
    run = whole_run(name="../../Evil")
    report.write(folder, out, [save(tmp_path / "out", run=run, timings=make_timings(run))])
    written = out.read_text()
    assert [path.name for path in folder.iterdir()] == ["cpu--evil"]
    assert "(report-details/timings.md)" in written
    row = "| solve, R = 32 | n/a | 1 | 2 | n/a | 2.00 (2.00 to 2.00) |  | device leads |"
    assert row in (tmp_path / "report-details/timings.md").read_text()
    assert "factorisation on the host" in written
    assert re.search(r"\| cuda, rocm, .* \| not run \|", written)
    assert report.is_current(folder, out)

    [chart] = (tmp_path / "report-plots").iterdir()
    assert f"(report-plots/{chart.name})" in written
    assert len(ElementTree.parse(chart).findall(".//{*}polyline")) == 1
    chart.write_text("")
    assert not report.is_current(folder, out)

    (folder / "cpu--evil/run.json").write_text("{")
    with pytest.raises(CommandError, match=r"cpu--evil.run\.json is damaged"):
        report.write(folder, out)
    assert out.read_text() == written


def test_only_its_own_stale_plots_are_removed(make_timings, save, tmp_path):
    folder, out = tmp_path / "results", tmp_path / "REPORT.md"
    report.write(folder, out, [save(tmp_path / "out", timings=make_timings())])
    (tmp_path / "report-plots/mine.svg").write_text("<svg/>")
    next(folder.glob("*/timings.json")).unlink()
    report.write(folder, out)
    assert [path.name for path in (tmp_path / "report-plots").iterdir()] == ["mine.svg"]
    assert not (tmp_path / "report-details/timings.md").exists()


def test_reports_of_like_names_share_no_plots():
    names = "结.md 报.md REPORT.md REPORT REPORT-日本.md REPORT.cuda REPORT.rocm a_b.md a-b.md"
    assert len({Annex(name).folders for name in names.split()}) == len(names.split())


def test_devices_whose_names_differ_never_share_a_place(whole_run, save, tmp_path):
    names = ["昇腾 910", "寒武纪 910", "x" * 80 + "a", "x" * 80 + "b", "X1", "X1+"]
    folders = [save(tmp_path / str(n), run=whole_run(name=name)) for n, name in enumerate(names)]
    assert len(store.prepare(folders)) == len(names)


@pytest.mark.parametrize(
    ("ratios", "advice"),
    [
        ((1, 1.02, 1), "the on-device solver and the hybrid one show no difference larger than 2%"),
        ((1, 1.2, 1.2), "the on-device solver is faster: hybrid time over on-device time is 1.20"),
        ((0.8, 1, 1), "In a fit, hybrid leads at size small; device and hybrid tie from size medi"),
        ((0.8, 0.8, 1.2), "In a medium fit, the hybrid solver is faster"),
    ],
)
def test_advice_follows_the_fits(make_timings, ratios, advice):
    epochs = dict(zip(("small", "medium", "large"), ratios, strict=True))
    text = rendered(timings=make_timings(epoch=epochs, solve={"32": 2, "64": 0.5, "128": 0.5}))
    assert advice in text
    assert "Alone, device leads at R = 32; hybrid leads from R = 64." in text


def test_the_report_opens_with_the_answer_of_a_noisy_run_too(make_timings):
    timings = replace(make_timings(epoch={"small": 2}), others=0.4)
    timings.cases[0].seconds["replayed"] = [0.0005] * 8
    sentence = (
        "In a small fit, the on-device solver, replayed from a graph, is faster: "
        "hybrid time over replayed time is 4.00 (4.00 to 4.00)."
    )
    assert rendered(timings=timings).split("\n\n")[2].endswith(sentence)
    assert sentence in harness.summary(timings)


def test_where_a_solver_gives_up_is_said_and_marked(make_timings):
    tracked = []
    for power, l2 in enumerate(("1e-1", "1e-2", "1e-3"), start=3):
        tracked += [Tracked("condition", l2, "oracle", 10.0**power)]
        tracked += [Tracked("solve_error", l2, "device", 1e-6)]
        name, value = ("step_error", 1e-6) if power < 4 else ("step_refusal", 1)
        tracked += [Tracked(name, l2, "device", value)]
    text = rendered(timings=replace(make_timings(epoch={"small": 2}), tracked=tracked))
    assert (
        "training step up to a condition of 1e+03 (l2 = 1e-1), and in a one-off solve up to 1e+05"
        in text
    )
    assert (text.count(">△<"), text.count(">×<")) == (1, 0)


def test_a_solvers_reach_ends_at_its_first_wrong_answer(make_timings):
    limits = {"step_error": workload.USABLE_WEIGHTS, "solve_error": workload.CONVERGED_WEIGHTS}
    tracked = []
    for l2, condition, share in ("1e-1", 1e3, 1), ("1e-2", 1e4, 1.01), ("1e-3", 1e5, 0.1):
        tracked += [Tracked("condition", l2, "oracle", condition)]
        tracked += [Tracked(name, l2, "device", share * limits[name]) for name in limits]
    text = harness.summary(replace(make_timings(epoch={"small": 2}), tracked=tracked))
    assert text.count("1e+03 (l2 = 1e-1)") == 2
    assert "OVER A LIMIT: device's step_error at l2 = 1e-2, device's solve_error" in text


def test_rounding_hides_no_miss(stored):
    peer = read_timings(stored / "format-2/peer.json")
    peer.case("beside_solve:device", "medium").errors = {"greenfit": 2.004e-7, "igl": 1e-6}
    assert "| 0.2004 | 0.2 or less: MISSED |" in rendered(peer=peer)


def test_a_wrong_solver_is_never_advised(make_timings):
    timings = make_timings(epoch={"small": 2})
    del timings.cases[0].seconds["device"]
    timings.cases[0].wrong = ["device"]
    text = rendered(timings=timings)
    assert ("only the hybrid solver works" in text, "| wrong answer |" in text) == (True, True)


def test_a_claim_is_answered_by_its_own_target_alone(make_timings):
    timings, answer = make_timings(solve={"256": 0.5}), "device / hybrid is 2.00"
    assert answer not in rendered(timings=timings)
    timings.device.target = "mps"
    assert answer in rendered(timings=timings)


def test_emulated_timings_are_never_published(make_run, make_timings):
    run = make_run()
    run.device = replace(run.device, emulated=True)
    text = rendered(run=run, timings=make_timings(run))
    assert ("| emulated |" in text, "solve, R" in text) == (True, False)


def test_old_and_noisy_results_are_marked(make_run, make_timings):
    run = make_run(specification="1.0", suite=Suite("0.1.0"))
    text = rendered(run=run, timings=replace(make_timings(), others=0.4))
    assert [mark for mark in ("SUPERSEDED", "SUITE 0.1.0", "NOISY") if mark not in text] == []


def test_hostile_text_stays_text(make_run, make_timings, stored, hostile):
    run = make_run("fail", name=hostile, subject=hostile, environment={"torch": hostile})
    peer = replace(read_timings(stored / "format-2/peer.json"), device=run.device, peer=hostile)
    text = rendered(run=run, timings=make_timings(run, epoch={hostile: 2}), peer=peer)
    outside_html = "\n".join(line for line in text.split("\n") if not line.startswith("<"))
    assert not [bad for bad in ("[x](", "GPU |", "*b*") if bad in outside_html]
    assert not [bad for bad in ("<script", "\n# h", "\0") if bad in text]


def test_no_edit_of_a_stored_file_gives_a_traceback(stored, damage, tmp_path):
    draw, outcomes = random.Random(0), set()
    samples = ["format-1/run", "format-1/selftest", "format-2/timings", "format-2/peer"]
    for sample in (stored / f"{name}.json" for name in samples * 200):
        damage(data := json.loads(sample.read_bytes()), draw)
        (path := tmp_path / sample.name).write_text(json.dumps(data))
        try:
            outcomes.add(type(page.render(store.load(tmp_path), Annex("r"))))
        except CommandError:
            outcomes.add(CommandError)
        path.unlink()
    assert outcomes == {str, CommandError}


@pytest.mark.parametrize(
    ("added", "required", "code"),
    [
        ("good", "CPU", 0),
        ("good", "cpu cuda", 4),
        ("bad", "cpu", 1),
        ("bad good", "cpu", 1),
        ("interrupted bad", "cpu", 1),
        ("bad interrupted", "cpu", 1),
        ("interrupted good", "cpu", 4),
        ("foreign", "cpu", 4),
    ],
)
def test_required_targets_count_among_the_added_runs_alone(
    shell, whole_run, failed_run, save, added, required, code
):
    save(shell.folder / "results/earlier", run=whole_run())
    save(shell.folder / "good", run=whole_run())
    save(shell.folder / "bad", run=failed_run)
    save(shell.folder / "interrupted", run=whole_run(stopped="it was interrupted"))
    not_offered = {"status": "unsupported", "not_offered": True, "measured": None, "limit": None}
    ours = [c.id for c in failed_run.checks if c.rule.reference_only]
    save(shell.folder / "foreign", run=whole_run(dict.fromkeys(ours, not_offered), subject="igl"))
    assert shell("report", "--add", *added.split(), "--require", *required.split()).code == code
    assert shell("report", "--check").code == 0


def test_two_reports_at_once_leave_a_current_one(whole_run, save, tmp_path, monkeypatch):
    """The first to render waits for the other to finish, for as long as that could take."""
    folder, out, render = tmp_path / "results", tmp_path / "REPORT.md", page.render
    has_rendered, other_is_done = threading.Event(), threading.Event()

    def slow_once(*arguments):
        text = render(*arguments)
        if not has_rendered.is_set():
            has_rendered.set()
            other_is_done.wait(1)
        return text

    monkeypatch.setattr(page, "render", slow_once)
    added = [[save(tmp_path / name, run=whole_run(name=name))] for name in "ab"]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(report.write, folder, out, added[0])
        assert has_rendered.wait(60)
        report.write(folder, out, added[1])
        other_is_done.set()
        first.result()
    assert report.is_current(folder, out)


def test_a_linked_folder_counts_and_a_pipe_is_not_replaced(shell, save, whole_run, failed_run):
    save(shell.folder / "results/good", run=whole_run())
    (shell.folder / "results/linked").symlink_to(save(shell.folder / "bad", run=failed_run))
    (shell.folder / "results/good/loop").symlink_to("..")
    assert shell("report", "--require", "cpu").code == 1
    os.mkfifo(pipe := shell.folder / "pipe")
    assert (shell("report", "--out", pipe).code, pipe.is_fifo()) == (2, True)


def test_an_older_failure_is_filed_beside_a_later_one(shell, save, whole_run):
    for day, op in (29, "cos"), (11, "exp"):
        failure = {f"ops.accuracy[{op}-values]": {"status": "fail", "measured": 3}}
        run = whole_run(failure, date=f"2026-01-{day}T00:00:00Z")
        assert shell("report", "--add", save(shell.folder / op, run=run)).code == 0
    assert len([*shell.folder.glob("results/*/run.json")]) == 2


def test_the_sensitivity_is_summed_up_and_its_misses_are_listed(shell, save, whole_run):
    ops = [OpSensitivity("exp", "bfloat16", "real", 0.02)]
    ops += [OpSensitivity("prod", "bfloat16", "real", None, "Rounding would explain it")]
    measured = Sensitivity(suite=whole_run().suite, torch="2.13.0", date="2026-01-01", ops=ops)
    save(shell.folder / "results", sensitivity=measured)
    assert shell("report").code == 0
    report = (shell.folder / "REPORT.md").read_text()
    assert "| bfloat16 | real | 2 | 2% in 1 (50%) | 10% in 1 (50%) |" in report
    details = (shell.folder / "report-details/sensitivity.md").read_text()
    assert ("| prod | bfloat16 | real | none |" in details, "| exp" in details) == (True, False)


def test_a_stored_sensitivity_opens(stored):
    assert [op.smallest for op in read_sensitivity(stored / "format-1/sensitivity.json").ops] == [
        0.02,
        None,
    ]


def test_it_says_when_a_run_is_of_other_code(make_run):
    own, other = (make_run(suite=Suite("0.4.0", code=c)) for c in (provenance.code_digest(), "0"))
    assert ["another revision" in rendered(run=run) for run in (own, other)] == [False, True]


@pytest.mark.parametrize("least", [0.1, 0.2, 0.3, 0.9])
def test_a_ratio_of_one_has_a_tick(least):
    assert 1 in plot._powers([least, 4], 2**0.5)
