"""The same work for greenfit and for igl, and the floor that neither can go below."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import torch

import greenfit
from greenproof import problems
from greenproof.benchmarks import fits, workloads
from greenproof.benchmarks.plan import COMPILED, IGL_COMPILED
from greenproof.benchmarks.workloads import Answer, Work
from greenproof.device.under_test import DeviceUnderTest
from greenproof.limits import workload
from greenproof.problems import SolveCase
from greenproof.subjects import Branch, Learner
from greenproof.subjects.loading import load_subject
from greenproof.subjects.reference import GreenfitLearner

_SETTLING_EPOCHS, _STEADY_EPOCHS = 2, 3


def _floor(run: Callable[[], object]) -> Work:
    """Plain torch, which has no answer to judge."""
    return Work(run, lambda: Answer(True))


@lru_cache(1)
def _inner_batch(size: str) -> SolveCase:
    """The solve of a fit's first step."""
    problem = problems.fit_problem(size, 0)
    model = GreenfitLearner(problem, torch.device("cpu"), Branch()).model
    rows = slice(problem.size.inner_batch)
    with torch.no_grad():
        return SolveCase(model.features(problem.x[rows], path="fast"), problem.y[rows], problem.l2)


def beside_solve(solver: str, dut: DeviceUnderTest, size: str, subject: str) -> Work | None:
    case = _inner_batch(size)
    if subject == "floor":
        phi = case.phi.to(dut.device)
        return _floor(lambda: phi.T @ phi)
    return workloads.solving(dut, case, solver, load_subject(subject))


def beside_one_off(solver: str, dut: DeviceUnderTest, size: str, subject: str) -> Work | None:
    """The public `greenfit.solve`, with its checks of the arguments and of convergence."""
    if subject != "greenfit":
        return beside_solve(solver, dut, size, subject)
    phi, y, l2 = case = _inner_batch(size)
    run = partial(greenfit.solve, phi.to(dut.device), y.to(dut.device), l2=l2, method=solver)

    def judge() -> Answer:
        error = workloads.expected_readout(*case, refined=True).weight_error(run())
        return Answer(bool(error.max() <= workload.CONVERGED_WEIGHTS))

    return Work(run, judge)


def _kernel(
    operator: str, dut: DeviceUnderTest, size: str, subject: str, *, backward: bool
) -> Work | None:
    work = partial(workloads.kernel_work, dut, size, backward=backward, operator=operator)
    if subject == COMPILED:
        return work(COMPILED)
    if subject == "greenfit":
        return work("fast")
    from greenproof.subjects.igl import kernel_module

    return work("fast", build=kernel_module)


beside_forward = partial(_kernel, backward=False)
beside_backward = partial(_kernel, backward=True)


class _EpochOver(Exception):
    pass


def one_epoch(learner: Learner) -> None:
    """A fit up to the end of its first validation: igl has no other way to a single epoch."""

    def stop() -> None:
        raise _EpochOver

    with suppress(_EpochOver):
        learner.fit(stop)


def _encoder_alone(dut: DeviceUnderTest, problem: problems.Problem) -> Work:
    """Each pass of an epoch through the encoder, in blocks that suit a CPU's cache."""
    encoder, size = GreenfitLearner(problem, dut.device, Branch()).model.encoder, problem.size
    x, held = problem.x.to(dut.device), problem.held_x.to(dut.device)
    steps = math.ceil(size.rows / size.batch)

    def run() -> None:
        for batch in x.split(size.batch):
            encoder.zero_grad()
            encoder(batch).sum().backward()
        with torch.no_grad():
            for rows in [x[: size.inner_batch]] * (steps + 1) + [held]:
                for block in rows.split(1024):
                    encoder(block)

    return _floor(run)


def _learns(fit: Callable[[], object], learner: Learner, problem: problems.Problem) -> Answer:
    fit()
    with torch.no_grad():
        missed = learner.predict(problem.held_x).cpu() - problem.held_y
    return Answer(bool(missed.square().mean() < problem.held_y.var(0).mean()))


def _learner(
    dut: DeviceUnderTest, problem: problems.Problem, subject: str, branch: Branch
) -> Learner | None:
    if subject not in (COMPILED, IGL_COMPILED):
        return load_subject(subject).learner(problem, dut.device, branch)
    # igl compiles on CUDA alone.
    if not workloads.can_compile(dut) or (subject == IGL_COMPILED and dut.backend != "cuda"):
        return None
    name = "greenfit" if subject == COMPILED else "igl"
    return load_subject(name).learner(problem, dut.device, replace(branch, compile=True))


def beside_epoch(backend: str, dut: DeviceUnderTest, size: str, subject: str) -> Work | None:
    """A fit's first epoch, as launched."""
    problem = problems.fit_problem(size, 0)
    if backend == "cpu" and not dut.is_host:
        return None
    if subject == "floor":
        return _encoder_alone(dut, problem)
    branch = Branch("cpu") if backend == "cpu" else fits.device_branch(dut)
    if not (learner := _learner(dut, problem, subject, branch)):
        return None
    run = partial(one_epoch, learner)
    return Work(run, partial(_learns, run, learner, problem))


def beside_step(dut: DeviceUnderTest, size: str, subject: str) -> Work | None:
    """A step's share of a fit's later epochs, with TF32 and graphs wherever they exist."""
    problem = problems.fit_problem(size, 0, epochs=_SETTLING_EPOCHS + _STEADY_EPOCHS)
    branch = replace(fits.device_branch(dut), replay=workloads.can_replay(dut))
    if not (learner := _learner(dut, problem, subject, branch)):
        return None

    def seconds() -> float:
        ends = []

        def after_epoch() -> None:
            dut.synchronize()
            ends.append(time.perf_counter())

        learner.fit(after_epoch)
        history = learner.history if isinstance(learner, GreenfitLearner) else None
        if history and history.replay_obstacle:
            raise RuntimeError(f"no graph is replayed, as {history.replay_obstacle}")
        return (ends[-1] - ends[-1 - _STEADY_EPOCHS]) / _STEADY_EPOCHS / problem.size.steps

    return Work(seconds, partial(_learns, seconds, learner, problem), seconds)
