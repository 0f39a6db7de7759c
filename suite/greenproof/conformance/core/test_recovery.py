"""Snapshots, early stopping and divergence."""

import math
from dataclasses import replace

import pytest
import torch

from greenproof import problems
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import limit, requirement
from greenproof.subjects import Branch, Subject, Tensors

pytestmark = limit(None)
each_backend = pytest.mark.parametrize("backend", ["native", "generic"])


def host_copy(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


@requirement("3.6")
@each_backend
def test_snapshot_survives_training(
    expect: Expect, subject: Subject, device: torch.device, seed: int, backend: str
) -> None:
    learner = subject.learner(problems.fit_problem("tiny", seed, epochs=1), device, Branch(backend))
    original, snapshot = host_copy(learner.state()), learner.snapshot()
    moved = not torch.equal(learner.fit()["kernel.anchors"].cpu(), original["kernel.anchors"])
    expect.that(moved, "training changed nothing")
    expect.same_bits("the snapshot, after training", snapshot, original)


@requirement("3.6")
def test_early_stopping_restores_the_best_epoch(
    expect: Expect, subject: Subject, device: torch.device, seed: int
) -> None:
    problem = problems.fit_problem("tiny", seed, epochs=30, patience=1)
    # Learning the training targets can only make this validation loss worse.
    learner = subject.learner(replace(problem, held_y=-problem.held_y), device, Branch())
    states: list[Tensors] = []
    fitted = learner.fit(lambda: states.append(host_copy(learner.state())))
    best = int(fitted["validation_loss"].argmin())
    expect.that(len(states) == best + 2, f"epoch {best + 1} was best, yet {len(states)} were run")
    del states[best]["readout"]  # solved again, on every row
    expect.same_bits(f"the model, against epoch {best + 1}", fitted, states[best])


@requirement("3.8")
@pytest.mark.parametrize("poison", [math.nan, math.inf], ids=["nan", "infinity"])
def test_divergence(
    expect: Expect, subject: Subject, device: torch.device, seed: int, poison: float
) -> None:
    learner = subject.learner(problems.fit_problem("tiny", seed, epochs=3), device, Branch())
    states: list[Tensors] = []

    def poison_the_encoder() -> None:
        states.append(host_copy(learner.state()))
        learner.state()["encoder.6.bias"].fill_(poison)

    message = "nothing"
    try:
        learner.fit(poison_the_encoder)
    except RuntimeError as error:
        if not states:  # before anything was poisoned
            raise
        message = str(error)
    expect.that("epoch 2" in message, f"epoch 2 diverged, and the fit raised {message}")
    expect.same_bits("the model, against the last good epoch", learner.state(), states[0])
