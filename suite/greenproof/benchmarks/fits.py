"""The training that is timed: steps and epochs of each branch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle

import torch

from greenfit import draws
from greenfit.data import Batch, draw_batches
from greenproof import problems
from greenproof.benchmarks.plan import COMPILED
from greenproof.benchmarks.workloads import (
    Answer,
    Work,
    can_compile,
    can_replay,
    has_solver,
    solving,
)
from greenproof.device.under_test import DeviceUnderTest
from greenproof.identity import cpu_fits
from greenproof.limits import budgets
from greenproof.numerics import measure
from greenproof.oracles import baseline
from greenproof.oracles import step as step_oracle
from greenproof.problems import SolveCase
from greenproof.records.timings import REPLAYED
from greenproof.subjects import Branch, Tensors
from greenproof.subjects.reference import Greenfit, GreenfitLearner

_USABLE = 2.0**-5  # the relative error of a step, as its flag has it
_STEPS_TO_SETTLE = 2  # a graph is captured in the first, and checked in the second


def device_branch(dut: DeviceUnderTest, solver: str | None = None, *, tf32: bool = True) -> Branch:
    return Branch("generic" if dut.is_host else "native", solver=solver, tf32=tf32)


def _gradients(learner: GreenfitLearner, dut: DeviceUnderTest) -> Tensors:
    batch = step_oracle.draw_batch(learner.problem)
    found = learner.gradients(step_oracle.Batch(*(part.to(dut.device) for part in batch)))
    return {name: measure.on_host(each) for name, each in found.items()}


@lru_cache(1)
def _takes_a_right_step(dut: DeviceUnderTest, branch: Branch) -> bool:
    """At the least size, since the oracle would take longer than the timing."""
    problem = problems.fit_problem("tiny", 0)
    found = _gradients(GreenfitLearner(problem, dut.device, branch), dut)
    roundoff = budgets.TF32_U if branch.tf32 else budgets.U
    state, batch = baseline.initial_parameters(problem), step_oracle.draw_batch(problem)
    expected = step_oracle.expectations(problem, state, batch, roundoff).items()
    return all(n in found and (found[n] - value).norm() <= most for n, (value, most) in expected)


def _agrees_with_eager(compiled: GreenfitLearner, dut: DeviceUnderTest, eager: Branch) -> bool:
    """At its own size, so that nothing is compiled again."""
    other = GreenfitLearner(compiled.problem, dut.device, eager)
    other.model.load_state_dict(compiled.model.state_dict())
    found, expected = (
        torch.cat([each.flatten() for each in _gradients(learner, dut).values()])
        for learner in (compiled, other)
    )
    compiled.model.zero_grad()
    allowed = _USABLE * expected.norm()
    return found.shape == expected.shape and bool((found - expected).norm() <= allowed)


class _Fit:
    """One fit that goes on for as long as it is timed, without validation."""

    def __init__(self, dut: DeviceUnderTest, size: str, branch: Branch) -> None:
        self.dut, self.branch, self.problem = dut, branch, problems.fit_problem(size, 0)
        self.learner = GreenfitLearner(self.problem, dut.device, branch)
        self.precision = partial(self.learner.backend.precision, self.learner.device)
        self._random = draws.random_state(0, draws.Stream.BATCHES)

    def batches(self) -> list[Batch]:
        size = self.problem.size
        return draw_batches(
            self._random, self.learner.model, size.rows, size.batch, size.inner_batch
        )

    def epoch(self, steps: int | None = None) -> bool:
        trainer = self.learner.trainer
        with self.precision():
            done = trainer.epoch(self.batches()[:steps], None)
        self.learner.snapshot()
        if self.branch.replay and trainer.replayer and (why := trainer.replayer.obstacle):
            raise RuntimeError(f"no graph is replayed, as {why}")
        return not done.diverged_in and not done.failed_solves

    def step(self, batches: Iterator[Batch]) -> object:
        trainer = self.learner.trainer
        if self.branch.replay and trainer.replayer:
            return trainer.replayer(next(batches))
        return trainer.backward(next(batches)), trainer.update()

    def _moves_every_parameter(self, steps: int | None) -> bool:
        parameters = [*self.learner.model.parameters()]
        before = [each.detach().cpu().clone() for each in parameters]
        return self.epoch(steps) and not any(
            map(torch.equal, before, (p.cpu() for p in parameters))
        )

    def judge(self, steps: int | None = None) -> Answer:
        dut, learner, problem = self.dut, self.learner, self.problem
        eager = replace(self.branch, compile=False, replay=False)
        if not (self._moves_every_parameter(steps) and _takes_a_right_step(dut, eager)):
            return Answer(False)
        if self.branch.compile and not _agrees_with_eager(learner, dut, eager):
            return Answer(False)
        rows, solver = slice(problem.size.inner_batch), learner.trainer.choices.loop_solver
        with torch.no_grad():
            phi = learner.model.features(problem.x[rows], path=learner.backend.kernel_path).cpu()
        solved = solving(dut, SolveCase(phi, problem.y[rows], problem.l2), solver, Greenfit())
        assert solved
        return solved.judge()._replace(bits=cpu_fits.digest(learner.state()))


def _epochs(dut: DeviceUnderTest, size: str, branch: Branch | None) -> Work | None:
    if not (branch and has_solver(dut, branch.solver)):
        return None
    fit = _Fit(dut, size, branch)
    return Work(fit.epoch, fit.judge)


def _with_solver(dut: DeviceUnderTest, solver: str) -> Branch | None:
    if solver == REPLAYED:
        return replace(device_branch(dut, "device"), replay=True) if can_replay(dut) else None
    return device_branch(dut, solver) if has_solver(dut, solver) else None


def epoch(dut: DeviceUnderTest, size: str, solver: str) -> Work | None:
    return _epochs(dut, size, _with_solver(dut, solver))


def step(dut: DeviceUnderTest, size: str, solver: str) -> Work | None:
    """Solvers that take turns by the step meet the same machine, which an epoch is too long for."""
    if not (branch := _with_solver(dut, solver)):
        return None
    fit = _Fit(dut, size, branch)
    if branch.replay:
        fit.epoch(_STEPS_TO_SETTLE)
    run = partial(fit.step, cycle(fit.batches()))
    return Work(run, partial(fit.judge, _STEPS_TO_SETTLE), within=fit.precision)


def compiled_epoch(dut: DeviceUnderTest, size: str, variant: str) -> Work | None:
    """Both in true float32, as the compiled branch always is."""
    if variant == COMPILED and not can_compile(dut):
        return None
    branch = device_branch(dut, "device", tf32=False)
    return _epochs(dut, size, replace(branch, compile=variant == COMPILED))


def tf32(dut: DeviceUnderTest, size: str, setting: str) -> Work | None:
    if dut.backend != "cuda":
        return None
    return _epochs(dut, size, device_branch(dut, tf32=setting == "on"))


def cpu_branch(dut: DeviceUnderTest, size: str, threads: str) -> Work | None:
    """The cap is half of torch's threads."""
    cap = torch.get_num_threads() // 2 if threads == "capped" else None
    if not dut.is_host or cap == 0:
        return None
    return _epochs(dut, size, Branch("cpu", threads=cap))
