"""Steps from a shared state, and free runs by their final quality."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest
import torch

from greenproof import problems
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import full, needs, needs_device_solver, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.limits import budgets, workload
from greenproof.numerics.measure import on_host
from greenproof.oracles import adamw, baseline, step
from greenproof.problems import Problem
from greenproof.subjects import Branch, Learner, Subject, Tensors

MIXED = ("float16", "bfloat16", "float8")
BRANCHES = {
    "native": Branch(),
    "tf32": Branch(tf32=True),
    "generic": Branch("generic"),
    "hybrid": Branch("generic", solver="hybrid"),
    "device64": Branch("generic", solver="device64"),
    "compiled": Branch(tf32=True, compile=True),
    **{name: Branch(mixed=name) for name in MIXED},
}


def encoder_roundoff(dut: DeviceUnderTest, branch: str) -> float:
    """Of the mode that was asked for; the subject has no say."""
    if branch not in MIXED:
        return budgets.TF32_U if branch == "tf32" else budgets.U
    return budgets.unit_roundoff(dut.can.half if branch == "float8" else getattr(torch, branch))


def case(required: str, branch: str, size: str, operator: str, classify: bool) -> Any:
    marks = (
        [requirement("4.4"), needs(branch, "half")] if branch in MIXED else [requirement(required)]
    )
    if branch == "device64":
        marks.append(needs("cholesky64"))
    if branch == "compiled":
        marks += [needs("compiler"), needs_device_solver]
    if size != "tiny" or branch == "compiled":
        marks.append(full)
    options = {"size": size, "operator": operator, "classify": classify}
    return pytest.param(branch, options, id=f"{branch}-{size}-{operator}", marks=marks)


# Operators without a kink: at one, the last bit of a latent decides the sign of a gradient.
@pytest.mark.parametrize(
    ("branch", "options"),
    [
        case("4.1", "native", "tiny", "gaussian", False),
        case("4.1", "generic", "tiny", "cauchy", True),
        case("4.1", "hybrid", "tiny", "gabor", False),
        case("2.5", "device64", "tiny", "gabor", False),
        case("4.1", "tf32", "tiny", "gaussian", True),
        *(case("4.1", name, "tiny", "gaussian", False) for name in MIXED),
        case("4.1", "native", "small", "multiquadric", True),
        case("4.1", "tf32", "small", "gaussian", False),
        case("4.1", "native", "medium", "gaussian", False),
        case("4.5", "compiled", "tiny", "gaussian", False),
        case("4.5", "compiled", "tiny", "gabor", True),
    ],
)
def test_gradients(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int, branch: str, options: Any
) -> None:
    problem = problems.fit_problem(seed=seed, **options)
    learner = subject.learner(problem, dut.device, BRANCHES[branch])
    state, batch = baseline.initial_parameters(problem), step.draw_batch(problem)
    expect.same_bits("the initial parameters", learner.state(), state)

    actual = learner.gradients(step.Batch(*(part.to(dut.device) for part in batch)))
    dut.end_step()

    stored = step.stored_as_float8(state) if branch == "float8" else state
    expected = step.expectations(problem, stored, batch, encoder_roundoff(dut, branch))
    for name, (value, allowed) in expected.items():
        what = name if name == "loss" else f"the gradient of {name}"
        expect.that(
            name in actual and actual[name].dtype == torch.float32, f"{what} is not float32"
        )
        expect.error_below(what, float((on_host(actual[name]) - value).norm()), allowed)


@requirement("4.2")
@pytest.mark.parametrize("branch", ["native", "generic"])
def test_update(
    expect: Expect, subject: Subject, device: torch.device, seed: int, branch: str
) -> None:
    problem = problems.fit_problem("tiny", seed)
    learner = subject.learner(problem, device, BRANCHES[branch])
    shapes = {name: p.shape for name, p in baseline.initial_parameters(problem).items()}
    oracle, random = adamw.Follower(problem.lr), torch.Generator().manual_seed(seed)
    # Below the clipping norm, above it, and where ε matters.
    for size in (1e-3, 10, 1e-8, 1e-3):
        gradients = {
            name: size * torch.randn(shape, generator=random) for name, shape in shapes.items()
        }
        before = {name: on_host(learner.state()[name]) for name in shapes}
        learner.update({name: each.to(device, copy=True) for name, each in gradients.items()})
        for name, expected in oracle.step(before, gradients).items():
            expect.close(f"after step {oracle.steps}, {name}", learner.state()[name], *expected)


def learnable_problem(seed: int, options: Any) -> tuple[Problem, float, float]:
    """A problem on which the oracle clearly gains, with its loss before and after training."""
    for attempt in range(50):
        # At the usual rate the loss bounces from step to step, and healthy fits part at once.
        problem = problems.fit_problem(seed=seed ^ attempt, epochs=2, lr=1e-4, **options)
        problem = replace(problem, held_x=problem.x, held_y=problem.y)
        start, goal = (
            baseline.held_out_loss(problem, baseline.fit(each, torch.float64))
            for each in (replace(problem, epochs=0), problem)
        )
        if goal < (1 - workload.CLEAR_GAIN) * start:
            return problem, start, goal
    raise RuntimeError("the oracle learns none of these problems")


def expect_progress(
    expect: Expect, seed: int, options: Any, fit: Callable[[Problem], Tensors]
) -> None:
    problem, start, goal = learnable_problem(seed, options)
    reached = baseline.held_out_loss(problem, fit(problem))
    expect.error_below(
        "the final loss", max(reached - goal, 0), workload.LOST_PROGRESS * (start - goal)
    )


@pytest.mark.parametrize(
    ("branch", "options"),
    [
        case("4.3", "tf32", "tiny", "gaussian", False),
        case("4.3", "generic", "tiny", "cauchy", True),
        case("4.3", "hybrid", "tiny", "gaussian", False),
        *(case("4.3", name, "tiny", "gaussian", False) for name in MIXED),
        case("4.3", "tf32", "small", "laplacian", True),
        case("4.3", "native", "small", "gaussian", False),
        case("4.3", "tf32", "medium", "gaussian", False),
        case("4.5", "compiled", "tiny", "gaussian", False),
    ],
)
def test_free_run(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int, branch: str, options: Any
) -> None:
    def fit(problem: Problem) -> Tensors:
        return subject.learner(problem, dut.device, BRANCHES[branch]).fit()

    expect_progress(expect, seed, options, fit)


@requirement("4.3")
@pytest.mark.parametrize("classify", [False, True], ids=["regress", "classify"])
def test_losses_and_predictions(
    expect: Expect, subject: Subject, device: torch.device, seed: int, classify: bool
) -> None:
    """With a rate of zero nothing drifts, so batches, masks and readouts are judged closely."""
    problem = problems.fit_problem("tiny", seed, classify=classify, epochs=2, lr=0)
    learner = subject.learner(problem, device, Branch())
    expect_the_oracles_losses(expect, problem, learner, learner.fit())


def expect_the_oracles_losses(
    expect: Expect, problem: Problem, learner: Learner, fitted: Tensors
) -> None:
    expected = baseline.fit(problem, torch.float64)
    relative = workload.loss(problem.size.anchors, problem.l2)
    for name in ("train_loss", "validation_loss"):
        expect.close(
            f"the {name} of epoch", fitted[name], expected[name], relative * expected[name]
        )
    outputs = baseline.held_out_outputs(problem, expected)
    error = (on_host(learner.predict(problem.held_x)) - outputs).norm()
    expect.error_below("the fitted model's output", float(error), relative * float(outputs.norm()))
