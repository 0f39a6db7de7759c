"""The time budget and contention, on a stand-in clock and stand-in processes."""

import random

import pytest

from greenproof.benchmarks import advice, harness, load, plan
from greenproof.benchmarks.plan import Benchmark, Plan
from greenproof.benchmarks.timer import WorkFailed
from greenproof.records import answer
from greenproof.records.timings import Tracked, read_timings
from greenproof.support import files, resources
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings

# A size is the seconds of one call.
PLAN = Plan(
    timed=(
        Benchmark("epoch", ("1", "2", "8"), plan.CHOLESKY),
        Benchmark("solve", ("0.1", "0.5"), plan.CHOLESKY),
    ),
    tracked=(Benchmark("condition", ("1e-1",), ("oracle",)),),
)
WHOLE = 200  # seconds that it takes, rounded up


class Machine:
    """Stands in for the clock and for every `Timer`."""

    def __init__(self, about):
        self.about, self.now, self.variables = lambda: about, 0, []
        self.slow_from, self.wrong, self.lacks = None, None, None
        self.factor, self.devices = lambda variant: 1, []

    def start(self, settings, variables):
        self.now += 2
        self.variables.append(variables)
        self.devices.append(settings.device)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def pinned(self):
        return Settings("cpu")

    def require_real_device(self):
        pass

    def ask(self, method, *arguments):
        if method == "prepare":
            self.size = arguments[1]
            return arguments[0] != self.lacks
        if method == "judge":
            return {"right": (self.size, *arguments) != self.wrong, "error": None, "bits": None}
        if method == "time":
            is_slow = self.slow_from and len(self.variables) >= self.slow_from
            seconds = float(self.size) * (3 if is_slow else 1) * self.factor(arguments[0])
            self.now += seconds * arguments[1]
            return seconds
        return {"condition": 10} if method == "track" else True


@pytest.fixture
def machine(monkeypatch, make_timings):
    device = files.plain(make_timings().device) | {"type": "cpu"}
    about = {"device": device, "environment": {}, "factorisation": "device", "notice": None}
    stand_in = Machine(about)
    monkeypatch.setattr(harness, "Timer", stand_in.start)
    monkeypatch.setattr("time.monotonic", lambda: stand_in.now)
    monkeypatch.setattr(load, "contention", lambda: None)
    monkeypatch.setattr(load.Meter, "share_of_others", lambda _: 0.0)
    return stand_in


def bench(budget):
    return harness.run(Settings("cpu"), PLAN._replace(budget=budget))


def names(timings):
    return [f"{case.benchmark} {case.size}" for case in timings.cases]


def test_an_ample_budget_leaves_nothing_out_and_keeps_the_plans_order(machine):
    timings = bench(2 * WHOLE)
    assert names(timings) == ["epoch 1", "epoch 2", "epoch 8", "solve 0.1", "solve 0.5"]
    assert (timings.omitted, len(timings.tracked), machine.now < WHOLE) == ([], 1, True)


def test_only_the_first_process_chooses_the_device(machine):
    harness.run(Settings("auto"), PLAN._replace(budget=2 * WHOLE))
    assert (machine.devices[0], {*machine.devices[1:]}) == ("auto", {"cpu"})


@pytest.mark.parametrize("failure", [harness.WorkFailed, CommandError])
def test_a_figure_that_raises_or_crashes_is_a_gap(machine, failure):
    def ask(method, *arguments, answer=machine.ask):
        if method == "track":
            raise failure("it broke down")
        return answer(method, *arguments)

    machine.ask = ask
    timings = bench(2 * WHOLE)
    assert (timings.partial, timings.omitted, len(timings.cases)) == (True, ["condition"], 5)


def test_margins_that_cannot_be_tracked_cost_no_timings(machine, monkeypatch, capsys):
    def refuse(_):
        raise CommandError("pytest is not installed.")

    monkeypatch.setattr(harness.Supervisor, "run", refuse)
    timings = harness.run(
        Settings("cpu"), PLAN._replace(tracked=plan.FULL.tracked[-1:], budget=9e3)
    )
    assert (timings.partial, timings.omitted, len(timings.cases)) == (True, ["op_margin"], 5)
    assert "pytest is not installed" in capsys.readouterr().err


@pytest.mark.parametrize("slow_from", [None, 2, 4])
@pytest.mark.parametrize("budget", [60, 100, 150])
def test_a_short_budget_is_kept_with_whole_cases(machine, budget, slow_from):
    machine.slow_from = slow_from
    timings = bench(budget)
    assert machine.now <= budget
    assert "epoch 8" in timings.omitted
    assert len({*names(timings), *timings.omitted} - {"condition"}) == 5
    assert all(case.ratio() for case in timings.cases)


def test_what_was_left_out_is_stored_and_said(machine, tmp_path):
    (path := tmp_path / "timings.json").write_text(files.to_json(bench(100)))
    timings = read_timings(path)
    assert "The time budget left out: epoch 8, epoch 2. Raise --budget" in harness.summary(timings)
    assert "left out some sizes" in advice.of(timings).certainty


def test_no_budget_is_too_short_for_one_case(machine):
    timings = bench(1)
    assert (names(timings), timings.omitted[-1]) == (["epoch 1"], "condition")


def test_the_smallest_fit_outlasts_cheaper_cases(machine):
    machine.slow_from = 2
    assert names(bench(60)) == ["epoch 1"]


def test_a_wrong_answer_outlives_its_case(machine):
    machine.wrong = "8", "hybrid"
    timings = bench(100)
    assert "epoch 8" in timings.omitted
    assert timings.case("epoch", "8").wrong == ["hybrid"]
    assert "none works" not in advice.of(timings).which


def test_a_case_that_does_not_apply_is_not_the_one_that_is_kept(machine):
    machine.lacks = "epoch"
    assert names(bench(1)) == ["solve 0.1"]


def test_the_estimate_is_what_the_timing_then_takes(machine, monkeypatch):
    notes = []
    monkeypatch.setattr(harness, "note", lambda line: notes.append((machine.now, line)))
    bench(2 * WHOLE)
    (then, line), (end, _) = notes[1], notes[-1]
    assert line == f"Timing in process 2 of 6; about {end - then:.0f} s of timing left"


@pytest.mark.parametrize(
    ("cores", "share", "asked", "threads"),
    [(2, 1.0, "", "1"), (16, 0.25, "", "6"), (16, 0.25, "2", "2")],
)
def test_under_contention_fewer_threads_wait_passively(
    machine, monkeypatch, capsys, cores, share, asked, threads
):
    monkeypatch.setattr(load, "contention", lambda: share)
    monkeypatch.setattr(resources, "cores", lambda: cores)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert bench(2 * WHOLE).noise()
    settings = {(each["OMP_NUM_THREADS"], each["OMP_WAIT_POLICY"]) for each in machine.variables}
    assert settings == {(threads, "passive")}
    assert f"use {share:.0%} of this machine. Timing on {threads} host" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cores", "share", "found"), [(2, 0.5, 0.5), (2, 0.2, None), (64, 0.05, None), (2, None, None)]
)
def test_contention_is_a_busy_core_and_a_tenth_of_the_machine(monkeypatch, cores, share, found):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    monkeypatch.setattr(load.Meter, "share_of_others", lambda _: share)
    assert load.contention() == found


def test_work_that_fails_midway_is_stored_as_failed(machine):
    usual = machine.ask

    def ask(method, *arguments):
        if method == "time" and machine.size == "2" and len(machine.variables) == 3:
            raise WorkFailed("the board fell over")
        return usual(method, *arguments)

    machine.ask = ask
    timings = harness.run(Settings(), PLAN)
    assert timings.faults == [f"epoch 2 ({variant} raised)" for variant in plan.CHOLESKY]
    assert [bool(case.seconds) for case in timings.cases] == [True, False, True, True, True]
    timings.tracked = [Tracked("op_margin", "quick", "exp", 2)]
    assert "OVER A LIMIT: exp" in harness.summary(timings)


def noisy_bench(machine, seed, slowdown, sigma=0.1):
    """Each round is 10% off, and each process has habits of 1.5%."""
    draw, machine.now = random.Random(seed), 0

    def factor(variant):
        habit = random.Random(f"{seed} {len(machine.variables)} {variant}").lognormvariate(0, 0.015)
        return habit * draw.lognormvariate(0, sigma) * (slowdown if variant == "hybrid" else 1)

    machine.factor = factor
    sizes = (
        Benchmark("epoch", ("0.1",), plan.CHOLESKY),
        Benchmark("solve", ("0.01",), plan.CHOLESKY),
    )
    timings = harness.run(Settings("cpu"), Plan(sizes, budget=115))
    assert machine.now <= 116
    return timings


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1, 0, 2), (1.1, 38, 40)])
def test_a_difference_is_named_through_noise_and_none_is_made_up(machine, slowdown, least, most):
    answers = [answer.of(noisy_bench(machine, seed, slowdown)) for seed in range(40)]
    assert least <= sum("on-device solver is faster" in each for each in answers) <= most
    assert sum("hybrid solver is faster" in each for each in answers) <= (slowdown == 1)


def test_further_samples_go_to_wide_intervals_and_end_when_they_are_narrow(machine):
    cases = noisy_bench(machine, 0, 1, sigma=0.05).cases
    assert all(case.processes > plan.PROCESSES and case.ratio().is_narrow for case in cases)
    assert machine.now < 110
    machine.factor = lambda variant: 1
    assert {case.processes for case in bench(2 * WHOLE).cases} == {plan.PROCESSES}


@pytest.mark.parametrize("error", [WorkFailed, CommandError])
def test_a_late_failure_costs_no_other_variants_samples(machine, error):
    usual = machine.ask

    def ask(method, *arguments):
        if len(machine.variables) == 8 and arguments[:1] == ("hybrid",):
            raise error("the board fell over")
        return usual(method, *arguments)

    machine.ask = ask
    timings = noisy_bench(machine, 0, 1)
    assert all(case.median("device") for case in timings.cases)
    if error is WorkFailed:
        assert "only the on-device solver works" in answer.of(timings)
    else:
        assert (timings.partial, timings.cases[0].processes) == (True, 7)
