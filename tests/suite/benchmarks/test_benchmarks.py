"""Timings, the gate's decisions, and the comparison. No test here depends on a speed."""

import json
import random
import runpy
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch

from greenfit.trainer import Trainer
from greenproof.benchmarks import (
    advice,
    commits,
    fits,
    gate,
    harness,
    history,
    plan,
    worker,
    workloads,
)
from greenproof.benchmarks.plan import Benchmark, Plan
from greenproof.cli import main
from greenproof.device.under_test import find_dut, open_dut
from greenproof.records.timings import TimedCase, read_timings
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings


def test_the_ratios_interval_covers_the_truth_when_processes_differ():
    draw = random.Random(0)

    def samples(rounds):
        habits = [draw.lognormvariate(0, 0.2) for _ in range(plan.PROCESSES)]
        return [habit * draw.lognormvariate(0, 0.05) for habit in habits for _ in range(rounds)]

    def covers(rounds):
        seconds = {solver: samples(rounds) for solver in plan.CHOLESKY}
        ratio = TimedCase("solve", "32", seconds, processes=plan.PROCESSES).ratio()
        return ratio.low <= 1 <= ratio.high

    assert 0.95 <= sum(covers(rounds) for rounds in [1, 5, 12] * 500) / 1500 < 0.995
    assert TimedCase("solve", "32", {"device": [1] * 5, "hybrid": [2] * 5}).ratio() is None


def test_every_planned_name_is_defined():
    plans = plan.with_compiled(plan.FULL), plan.DEFAULT, plan.QUICK, plan.GATE, plan.PEER
    names = {benchmark.name for each in plans for benchmark in each.timed + each.tracked}
    assert all(callable(worker.definition(name)) for name in names - {"margin", "op_margin"})


def test_the_judges_refuse_a_solver_that_does_not_refine(monkeypatch):
    dut = open_dut(Settings("cpu"))
    works = [
        partial(workloads.solve, dut, "64", "device"),
        partial(fits.step, dut, "small", "hybrid"),
    ]
    assert [work().judge().right for work in works] == [True, True]
    monkeypatch.setattr("greenfit.solvers.slope", lambda blocks, weights: weights)
    assert [work().judge().right for work in works] == [False, False]


def test_a_refusal_that_a_step_may_make_does_not_excuse_wrong_weights(monkeypatch):
    monkeypatch.setattr(workloads.workload, "may_refuse_in_a_step", lambda *_: True)
    monkeypatch.setattr(torch.linalg, "solve_triangular", lambda a, b, **_: 0 * b)
    assert not workloads.solve(open_dut(Settings("cpu")), "64", "device").judge().right


def test_a_wrong_answer_or_an_error_gets_no_timing(shell, monkeypatch):
    shell.write(
        "spoiled.py",
        """
        from greenfit import solvers
        solvers.SOLVERS["device"] = lambda phi, y, l2: solvers.device(phi, y, 2 * l2)
        solvers.SOLVERS["lstsq"] = lambda *_: 1 / 0
        """,
    )
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr(harness, "PROCESSES", 2)
    few = Plan((Benchmark("solve", ("32",), plan.SOLVERS[:3]),), seconds=0.01)
    [case] = harness.run(Settings("cpu", imports=("spoiled",)), few).cases
    assert (case.wrong, [*case.failed], [*case.seconds]) == (["device"], ["lstsq"], ["hybrid"])
    assert case.median("hybrid")


@pytest.mark.parametrize("sign", [1, -1])
def test_the_gradients_of_a_timed_kernels_parameters_are_judged(sign):
    def build(operator, inputs):
        module = workloads._our_kernel(operator, inputs)
        module.anchors.register_hook(lambda gradient: sign * gradient)
        return module

    dut = find_dut(Settings("cpu"))
    work = workloads.kernel_work(dut, "small", "fast", backward=True, build=build)
    assert work.judge()[0] is (sign == 1)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--device sim-cuda", 2, "emulated"),
        ("--device npu", 3, "npu is unavailable"),
        ("--against no-such-commit", 2, "git"),
        ("--against=--output=x", 2, "git"),
        ("--commits A..B", 2, "Add --asv"),
        ("--budget 0", 2, "positive number"),
        ("--asv --budget 60", 2, "Omit --budget"),
        ("--peer igl --full", 2, "not allowed with"),
    ],
)
def test_refusals(shell, arguments, code, message):
    done = shell("bench", *arguments.split())
    assert (done.code, message in done.err, [*shell.folder.iterdir()]) == (code, True, [])


def test_asking_for_compiled_timings_and_getting_none_is_no_success(
    make_timings, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(harness, "run", lambda *_: make_timings())
    codes = [main(["bench", f"--out={tmp_path}", *more]) for more in ([], ["--compile"])]
    assert (codes, "no compiled case" in capsys.readouterr().err) == ([0, 4], True)


def test_pytest_benchmark_runs_the_same_definitions(shell, monkeypatch):
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID"):
        monkeypatch.delenv(name, raising=False)  # under xdist, pytest-benchmark times nothing
    command = ["-m", "pytest", "--pyargs", "greenproof.benchmarks", "-k", "solve-32-hybrid"]
    options = ["--benchmark-json=out.json", "--benchmark-max-time=0.05"]
    assert shell.python(*command, *options, GREENPROOF_DEVICE="cpu").code == 0
    [timed] = json.loads((shell.folder / "out.json").read_text())["benchmarks"]
    assert timed["group"] == "solve 32"
    assert shell.python(*command, GREENPROOF_DEVICE="npu").code == 3


def test_the_read_benchmark_queues_more_work_than_the_host_needs_to_launch_the_rest(monkeypatch):
    """On a stand-in clock: a solve takes 1 ms, and products run at 50 TFLOPS."""

    def timed(work, dut):
        return 2 * len(work.args[0]) ** 3 / 50e12 if work.func is torch.mm else 1e-3

    monkeypatch.setattr(workloads, "timed", timed)
    assert len(workloads._ballast.__wrapped__(open_dut(Settings("cpu")))) == 8192


def test_show_on_timings_alone_prints_them_and_gives_no_verdict(shell, make_timings, save):
    done = shell("show", save(shell.folder / "out", timings=make_timings()))
    assert "solve 32: device 1 ms, hybrid 2 ms" in done.out
    assert (done.code, "holds timings and no run" in done.err) == (2, True)


def decided(ratios):
    trial = gate.GateCase("solve", "64", "device")
    while trial.is_open:
        trial.ratios.append(next(ratios))
    return trial


@pytest.mark.parametrize(("truth", "least", "most"), [(1, 0, 5), (1.1, 970, 1000)])
def test_the_gates_rule_on_noisy_ratios(truth, least, most):
    draw = random.Random(0)
    ratios = iter(lambda: truth * draw.lognormvariate(0, 0.025), None)
    assert least <= sum(decided(ratios).is_slower for _ in range(1000)) <= most


def test_the_gate_names_a_case_that_the_device_lacks(root, monkeypatch, capsys):
    monkeypatch.setattr(gate, "GATE", Plan((Benchmark("tf32", ("small",), ("on",)),)))
    assert not gate.compare(Settings("cpu"), root / "reference", root / "reference")
    assert "the device lacks tf32, small, on" in capsys.readouterr().err


def test_the_gate_runs_each_sides_own_code(root, copy_source, tmp_path, monkeypatch):
    """The new code is told apart by a wrong answer, which needs no clock."""
    new = copy_source("reference", tmp_path / "reference")
    with (new / "greenfit/solvers.py").open("a") as file:
        file.write('SOLVERS["hybrid"] = lambda phi, y, l2: hybrid(phi, y, 2 * l2)')
    monkeypatch.setattr(gate, "GATE", Plan((Benchmark("solve", ("32",), ("hybrid",)),)))
    assert [trial.wrong for trial in gate.compare(Settings("cpu"), root / "reference", new)] == [
        True
    ]


@pytest.mark.slow
def test_asv_and_the_gate_see_a_planted_slow_commit(shell, root):
    """Five times as slow, so that no noise can decide this."""

    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *who, *words], cwd=shell.folder, text=True).strip()

    git("clone", "--quiet", root, ".")
    shutil.rmtree(shell.folder / "results/asv")
    plant = runpy.run_path(str(root / "tools/gate_rates.py"))["plant"]
    plant(shell.folder / "reference", "solvers.py", 'SOLVERS["hybrid"]', factor=5)
    git("commit", "--quiet", "--message=Slow", "reference")
    git("revert", "--no-edit", "HEAD")
    own = {"PYTHONPATH": f"{shell.folder / 'reference'}:{shell.folder / 'suite'}"}
    asv = partial(shell.python, "-m", "asv", GREENPROOF_BENCH="quick", HOME=str(shell.folder))
    assert asv("machine", "--yes", "--machine=test").code == 0
    assert asv("run", "HEAD~2..HEAD", "--bench=track_solve", "--machine=test").code == 0

    def hybrid_over_device(commit):
        [path] = shell.folder.glob(f"results/asv/*/{git('rev-parse', commit)[:8]}-*.json")
        _, device, hybrid, *_ = json.loads(path.read_text())["results"][
            "solvers.Solvers.track_solve"
        ][0]
        return hybrid / device

    assert hybrid_over_device("HEAD~1") > 3 > hybrid_over_device("HEAD")
    done = asv("continuous", "HEAD~2", "HEAD~1", "--bench=track_solve", "--factor=3", "-m", "test")
    assert (done.code != 0, "'hybrid'" in done.out) == (True, True), done.out
    git("checkout", "--quiet", "HEAD~1")
    done = shell("bench", "--against", "HEAD~1", **own)
    assert (done.code, "SLOWER" in done.out) == (1, True)


def test_a_newer_format_is_refused(make_timings, tmp_path):
    (path := tmp_path / "t.json").write_text(files.to_json(replace(make_timings(), schema=4)))
    with pytest.raises(CommandError, match="Upgrade greenproof"):
        read_timings(path)


def test_a_ratio_does_not_depend_on_its_direction():
    case = TimedCase("solve", "32", {"device": [1] * 12, "hybrid": [0.5, 1.7] * 6}, processes=6)
    assert case.ratio().median * case.ratio("device", "hybrid").median == pytest.approx(1)


def test_a_solver_that_loses_every_round_does_not_lead_by_its_median():
    device = [1, 1, 1, 9, 9, 9]
    seconds = {"device": device, "hybrid": [1.2 * each for each in device], "device64": [4.9] * 6}
    assert advice.leaders(TimedCase("solve", "32", seconds)) == ["device", "device64"]


@pytest.mark.slow
def test_the_released_commit_can_still_be_timed(root, monkeypatch):
    monkeypatch.setattr(gate, "GATE", Plan((Benchmark("solve", ("32",), ("device",)),)))
    with commits.unpacked("e123c66") as released:
        [case] = gate.compare(Settings("cpu"), released, root / "reference")
    assert not case.wrong


@pytest.mark.parametrize("fault", [None, "no step", "no gradient"])
def test_an_epoch_that_learns_nothing_is_wrong(monkeypatch, fault):
    if fault == "no step":
        monkeypatch.setattr(Trainer, "update", lambda _: torch.zeros(()))
    elif fault:
        monkeypatch.setattr(torch.nn.SiLU, "forward", lambda _, x: x * x.detach().sigmoid())
    fits._takes_a_right_step.cache_clear()
    work = fits.epoch(open_dut(Settings(device="cpu")), "tiny", "device")
    assert work.judge().right == (not fault)
    fits._takes_a_right_step.cache_clear()


def test_a_process_counts_once_however_many_rounds_it_took():
    case = TimedCase("solve", "32", {"device": [], "hybrid": []})
    for rounds, ratio in [(1, 2)] * 5 + [(30, 1)]:
        case.add_process({"device": [1] * rounds, "hybrid": [ratio] * rounds})
    assert files.convert(TimedCase, files.plain(case)).ratio() == (2, 1, 2)
    with pytest.raises(ValueError, match="do not match"):
        replace(case, rounds=[1] * 6)


def test_a_replayed_epoch_is_judged_and_one_that_falls_back_is_not_timed(shell):
    program = """
        import torch
        from greenproof.advise import findings, trial
        from greenproof.benchmarks import fits, workloads
        from greenproof.device.under_test import open_dut
        from greenproof.support.settings import Settings

        dut = open_dut(Settings("sim-cuda"))
        dut.vendor.emulated, workloads.ballast = False, lambda *_: torch.ones(2, 2)
        trial._MOST_ROUNDS = 6
        print(findings.render(trial.of_sizes(dut, 200, 16, 2, 1e-3)))
        steps = fits.step(dut, "small", "replayed")
        assert steps.judge().right and len(steps.run()) == 5
        work = fits.epoch(dut, "tiny", "replayed")
        assert work.judge().right
        torch.set_anomaly_enabled(True)
        work.run()
    """
    done = shell.python(shell.write("program.py", program))
    assert "hybrid time over replayed time is" in done.out, done.err
    assert "RuntimeError: no graph is replayed" in done.err


def test_each_model_is_a_machine_to_asv_and_keeps_what_people_added(tmp_path, make_timings):
    timings = make_timings()
    timings.environment |= {"python": "3.11.2", "cpu": "Any", "system": "Linux"}
    files.write_atomically(tmp_path / "results/scratch/a-b.json", '{"commit_hash": "0123456789"}')
    files.write_atomically(tmp_path / "results/benchmarks.json", "{}")
    history._file(tmp_path, timings, tmp_path / "history")
    [description] = tmp_path.glob("history/*/machine.json")
    description.write_text('{"ram": "1 TB"}')
    history._file(tmp_path, timings, tmp_path / "history")
    assert description.read_text() == '{"ram": "1 TB"}'
    for name in "Max", "Max+", "昇腾 Max":
        timings.device = replace(timings.device, name=name, on_host=False)
        history._file(tmp_path, timings, tmp_path / "models")
    assert len([*tmp_path.glob("models/*/machine.json")]) == 3
