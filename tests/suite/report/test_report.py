"""REPORT.md."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from greenproof import report
from greenproof.records.runs import Suite
from greenproof.records.timings import read_timings
from greenproof.report import page, store
from greenproof.report.plot import Gallery
from greenproof.support.errors import CommandError


def rendered(**results):
    return page.render(store.Results([store.ResultFolder("here", **results)]), Gallery("plots"))


def test_it_files_results_and_repeats_itself(whole_run, make_timings, save, tmp_path):
    folder, out = tmp_path / "results", tmp_path / "REPORT.md"
    run = whole_run(name="../../Evil")
    report.write(folder, out, [save(tmp_path / "out", run=run, timings=make_timings(run))])
    written = out.read_text()
    assert [path.name for path in folder.iterdir()] == ["cpu--evil"]
    assert "| solve, R = 32 | n/a | 1 | 2 | 2.00 (2.00 to 2.00) | device |" in written
    assert "factorisation on the host" in written
    assert "| cuda | NVIDIA CUDA |  | not run |" in written
    assert report.is_current(folder, out)

    [plot] = (tmp_path / "report-plots").iterdir()
    assert f"(report-plots/{plot.name})" in written
    assert len(ElementTree.parse(plot).findall(".//{*}polyline")) == 2
    plot.write_text("")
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


def test_devices_whose_names_differ_never_share_a_place(whole_run, save, tmp_path):
    names = ["昇腾 910", "寒武纪 910", "x" * 80 + "a", "x" * 80 + "b"]
    folders = [save(tmp_path / str(n), run=whole_run(name=name)) for n, name in enumerate(names)]
    assert len(store.prepare(folders)) == len(names)


@pytest.mark.parametrize(
    ("ratios", "advice"),
    [
        ((1, 1.02, 1), "**Use either.** In a fit: they tie at every size."),
        ((1, 1.2, 1.2), "**Use the on-device solver.** In a fit: they tie at size small; the on-"),
        ((0.8, 1, 1), "the hybrid solver is faster at size small; they tie from size medium."),
        ((0.8, 0.8, 1.2), "**Use the hybrid solver, and the on-device solver from size large.**"),
        ((0.8, 1.2, 0.8), "**It depends on the size.**"),
    ],
)
def test_advice_follows_the_fits(make_timings, ratios, advice):
    epochs = dict(zip(("small", "medium", "large"), ratios, strict=True))
    text = rendered(timings=make_timings(epoch=epochs, solve={"32": 2, "64": 0.5, "128": 0.5}))
    assert advice in text
    assert "on-device solver is faster at R = 32; the hybrid solver is faster from R = 64." in text


def test_a_wrong_solver_is_never_advised(make_timings):
    timings = make_timings(epoch={"small": 2})
    del timings.cases[0].seconds["device"]
    timings.cases[0].wrong = ["device"]
    text = rendered(timings=timings)
    assert ("**Use the hybrid solver.**" in text, "| wrong answer |" in text) == (True, True)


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
    outside_html = "\n".join(line for line in text.split("\n") if not line.startswith("<details>"))
    assert not [bad for bad in ("[x](", "GPU |", "*b*") if bad in outside_html]
    assert not [bad for bad in ("<script", "\n# h", "\0") if bad in text]


def test_no_edit_of_a_stored_file_gives_a_traceback(stored, damage, tmp_path):
    draw, outcomes = random.Random(0), set()
    samples = ["format-1/run", "format-1/selftest", "format-2/timings", "format-2/peer"]
    for sample in (stored / f"{name}.json" for name in samples * 200):
        damage(data := json.loads(sample.read_bytes()), draw)
        (path := tmp_path / sample.name).write_text(json.dumps(data))
        try:
            outcomes.add(type(page.render(store.load(tmp_path), Gallery("plots"))))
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
    not_offered = {"status": "unsupported", "not_offered": True}
    ours = [c.id for c in failed_run.checks if c.requirement in ("5.1", "5.3")]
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
