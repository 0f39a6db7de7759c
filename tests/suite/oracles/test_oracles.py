"""The oracles agree with independent answers, and no limit is vacuous."""

import math

import numpy as np
import pytest
import torch

from greenproof import problems
from greenproof.conformance.core import test_solvers
from greenproof.limits import budgets
from greenproof.oracles import baseline, readout, step
from greenproof.subjects.reference import Greenfit


@pytest.mark.parametrize("name", test_solvers.QUICK)
def test_readout_oracle_agrees_with_lapack_and_its_limit_refuses_zero(name):
    case = problems.solve_case(test_solvers.QUICK[name], 0)
    expected = readout.solve(*case)
    anchors, targets = expected.weights.shape
    matrix = np.vstack([expected.phi, math.sqrt(expected.ridge) * np.eye(anchors)])
    other = np.linalg.lstsq(matrix, np.vstack([case.y.double(), np.zeros((anchors, targets))]))[0]
    assert (expected.error(torch.tensor(other)) < 1e-5 * expected.allowed).all()
    assert (expected.error(0 * expected.weights) > expected.allowed).all()


@pytest.mark.parametrize("method", ["lstsq", "device", "hybrid"])
def test_random_solves_stay_within_the_limit(method):
    random = np.random.RandomState(0)
    for seed in range(60):
        shape = problems.SolveShape(
            *random.randint(1, [400, 48, 6]),
            l2=10 ** random.uniform(-4, 1),
            noise=random.choice([0, 0.1, 10]),
            phi_scale=10 ** random.uniform(-8, 8),
            y_scale=10 ** random.uniform(-8, 8),
        )
        expected = readout.solve(*(case := problems.solve_case(shape, seed)))
        weights, ok = Greenfit().solve(*case, method)
        assert ok, shape
        assert (expected.error(weights) <= expected.allowed).all(), shape


@pytest.mark.parametrize(
    ("roundoff", "widest"), [(budgets.U, 0.01), (budgets.TF32_U, 0.5), (2**-8, 1)]
)
def test_step_limits_are_well_below_the_gradients(roundoff, widest):
    problem = problems.fit_problem("tiny", 0)
    state, batch = baseline.initial_parameters(problem), step.draw_batch(problem)
    expected = step.expectations(problem, state, batch, roundoff)
    assert max(allowed / value.norm() for value, allowed in expected.values()) < widest
