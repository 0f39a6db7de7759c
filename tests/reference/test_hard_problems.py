"""Every solver, on problems that defeat float32, against 60 decimal digits."""

from contextlib import suppress
from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch

import greenfit
from greenfit import solvers

KINDS = ("duplicate", "nearly-duplicate", "large-duplicate", "one-hot", "scaled-one-hot")
KINDS += ("repeated", "low-rank", "smooth", "scaled", "polynomial", "wide")
SEEDS = [*range(220), 730, 1555]  # in the last two, rounding hides the error from a correction


def exact_weights(phi, y, l2):
    """The normal equations in integers, and Gauss-Jordan elimination. None if they are singular."""
    mantissas, exponents = np.frexp(np.c_[phi, y].astype("f8"))
    shifts = (exponents - exponents.min()).astype(object)
    whole = np.ldexp(mantissas, 53).astype("i8").astype(object) << shifts
    anchors = phi.shape[1]
    with localcontext() as context:
        context.prec = 60
        scale = Decimal(4) ** int(exponents.min() - 53)
        system = whole[:, :anchors].T @ whole * scale
        diagonal = system.diagonal().copy()
        mean_norm = max(sum(each.sqrt() for each in diagonal) / anchors, Decimal("1e-6"))
        system[range(anchors), range(anchors)] += Decimal(float(l2)) * mean_norm**2
        for j in range(anchors):
            if system[j, j] <= diagonal[j] * Decimal("1e-45"):
                return None
            row = system[j] / system[j, j]
            system = system - np.outer(system[:, j], row)
            system[j] = row
    return system[:, anchors:].astype("f8")


def draw_problem(seed):
    """In float64."""
    draw = np.random.default_rng(seed)
    rows, anchors = draw.choice([20, 200, 200, 2000]), draw.choice([2, 3, 5, 9])
    x = draw.normal(size=(rows, anchors)) + draw.choice([0, 1])
    one_hot = np.c_[np.ones(rows), np.eye(anchors)[draw.integers(0, anchors, rows)]]
    rank = draw.integers(1, anchors)
    phi = {
        "duplicate": np.c_[x, x[:, 0]],
        "nearly-duplicate": np.c_[x, x[:, 0] + 10 ** draw.uniform(-9, -1) * draw.normal(size=rows)],
        "large-duplicate": np.c_[1e3 * x[:, 0], x[:, 1:], 1e3 * x[:, 0]],
        "one-hot": one_hot,
        "scaled-one-hot": draw.uniform(0.1, 1) * one_hot[:, :: draw.choice([1, -1])],
        "repeated": np.exp(-(x[:, np.arange(anchors + 2) % 2] ** 2)),
        "low-rank": x[:, :rank] @ draw.normal(size=(rank, anchors)),
        "smooth": np.exp(-np.square(x[:, :1] - draw.normal(size=anchors)) / 4),
        "scaled": x * 10 ** (draw.choice([3, 8]) * draw.uniform(-1, 1, anchors)),
        "polynomial": draw.random((rows, 1)) ** np.arange(anchors),
        "wide": x[: anchors // 2],
    }[KINDS[seed % len(KINDS)]]
    y = phi @ draw.normal(size=(phi.shape[1], 1))
    y = draw.choice([0, 1, 1, 1]) * y / np.sqrt(np.mean(y**2))
    y += draw.choice([1e-6, 0.1, 1, 30]) * draw.normal(size=y.shape)
    l2 = draw.choice([0, 10 ** draw.uniform(-16, 6), *10 ** draw.uniform(-8, -3, 3)])
    scales = 10.0 ** draw.choice([0, 0, 0, -9, 8]), 10.0 ** draw.choice([0, 0, 0, -30, 20])
    return phi * scales[0], y * scales[1], l2


def error(weights, exact):
    if exact is None:
        return np.inf
    return np.linalg.norm(np.asarray(weights) - exact) / np.linalg.norm(exact)


@pytest.fixture(scope="module")
def in_float32():
    drawn = map(draw_problem, SEEDS)
    rounded = [(torch.tensor(phi).float(), torch.tensor(y).float(), l2) for phi, y, l2 in drawn]
    return [(*problem, exact_weights(*problem)) for problem in rounded]


def answers(phi, y, l2):
    found = {}
    for method in solvers.SOLVERS:
        with suppress(greenfit.SolveError):
            found[method] = greenfit.solve(phi, y, l2=l2, method=method)
    return found


def test_every_method_is_accurate_or_raises(in_float32):
    for seed, (phi, y, l2, exact) in enumerate(in_float32):
        found = answers(phi, y, l2)
        assert {m: e for m in found if not (e := error(found[m], exact)) <= 1e-4} == {}, seed
        is_ordinary = 1e-8 <= l2 <= 1e-3 and y.abs().max() > 1e-20
        assert {"lstsq", "device64"} <= set(found) or not is_ordinary, seed


def test_float64_is_solved_as_it_was_given():
    solved = 0
    for seed in SEEDS[::2]:
        exact, found = exact_weights(*draw_problem(seed)), answers(*draw_problem(seed))
        assert {m: e for m in found if not (e := error(found[m], exact)) <= 1e-4} == {}, seed
        solved += len(found)
    assert solved > 2 * len(SEEDS[::2])


def test_an_accurate_qr_keeps_its_bits(in_float32):
    kept = 0
    for seed, (phi, y, l2, exact) in enumerate(in_float32):
        root = l2**0.5 * torch.linalg.vector_norm(phi, dim=0).mean().clamp(min=1e-6)
        matrix = torch.cat([phi, torch.eye(phi.shape[1]) * root])
        right = torch.cat([y, y.new_zeros(phi.shape[1], 1)])
        with suppress(torch.linalg.LinAlgError):
            plain = torch.linalg.lstsq(matrix, right, driver="gels").solution
            if error(plain, exact) < 0.99e-4:
                assert torch.equal(greenfit.solve(phi, y, l2=l2), plain), seed
                kept += 1
    assert kept > len(SEEDS) / 5


@pytest.mark.parametrize("method", solvers.SOLVERS)
def test_a_steps_flag_is_true_only_for_right_weights(in_float32, method):
    passed = 0
    for seed, (phi, y, l2, exact) in enumerate(in_float32):
        weights, ok = solvers.SOLVERS[method](phi, y, l2)
        assert not ok or error(weights, exact) <= 2**-5 or np.abs(exact).max() < 1e-38, seed
        passed += bool(ok)
    assert passed > len(SEEDS) / 5


@pytest.mark.parametrize("method", ["device", "hybrid"])
@pytest.mark.parametrize("rows", [4096, 30000])
def test_nor_do_many_equal_terms_deceive_it(method, rows):
    for seed, l2 in enumerate(np.geomspace(1e-8, 1e-2, 40)):
        draw = np.random.default_rng(seed)
        group = draw.integers(0, 3, rows)
        phi = torch.tensor(draw.uniform(0.1, 1) * np.c_[np.ones(rows), np.eye(3)[group]]).float()
        y = torch.tensor(group + draw.normal(size=rows)).float()[:, None]
        weights, ok = solvers.SOLVERS[method](phi, y, l2)
        assert not ok or error(weights, greenfit.solve(phi, y, l2=l2).numpy()) <= 2**-5, l2
    assert ok


@pytest.mark.parametrize("solver", solvers.SOLVERS)
@pytest.mark.parametrize(("anchors", "l2"), [(1, 0), (4, 1e-4), (64, 1e-4), (256, 1e-3)])
def test_healthy_training_has_no_failed_solve(solver, anchors, l2):
    x = np.random.default_rng(0).normal(size=(1200, 4))
    model, config = greenfit.Model(4, 3, 2, n_anchors=anchors), greenfit.FitConfig(epochs=1, l2=l2)
    backend, labels = greenfit.DeviceBackend(solver=solver), (x[:, 0] * x[:, 1] > 0).astype(int)
    assert greenfit.fit(model, x, labels, config=config, backend=backend).failed_solves == [0]


def test_one_hot_features_and_an_intercept():
    draw = np.random.default_rng(0)
    group = draw.integers(0, 4, 2000)
    phi, y = np.c_[np.eye(4)[group], np.ones(2000)], group + draw.normal(size=2000)
    assert float(greenfit.solve(phi, y, l2=1e-9)[0]) == pytest.approx(-1.2261, abs=1e-4)
    with pytest.raises(greenfit.SolveError, match="Raise l2"):
        greenfit.solve(phi, y, l2=0)


def test_integers_that_float32_cannot_hold():
    phi = np.c_[np.full(50, 10**9), 10**9 + 1000 * np.arange(50)]
    weights = greenfit.solve(phi, 1000 * np.arange(50), l2=0)
    assert weights.tolist() == pytest.approx([-1, 1], rel=1e-6)


@pytest.mark.parametrize("l2", [0, 1e-10])
def test_a_fit_on_the_cpu_ends_with_an_accurate_readout(l2):
    x = np.random.default_rng(0).normal(size=(400, 3))
    model, y = greenfit.Model(3, 1, 1, n_anchors=24), torch.tensor(np.sin(x[:, :1])).float()
    history = greenfit.fit(model, x, y, config=greenfit.FitConfig(epochs=1, l2=l2))
    with torch.no_grad():
        exact = exact_weights(model.features(x), y - model.bias, l2)
    assert (history.failed_solves, error(model.readout, exact) <= 1e-4) == ([0], True)


@pytest.mark.parametrize("method", ["device", "hybrid"])
@pytest.mark.parametrize("l2", [1e-3, 100])
def test_many_categorical_rows_do_not_bias_the_ridge(method, l2):
    draw = np.random.default_rng(0)
    flags = (draw.random((200_000, 4)) < 0.3) * 1.0
    flags[:, 1] = np.where(draw.random(len(flags)) < 3e-4, 1 - flags[:, 0], flags[:, 0])
    phi = ((flags - flags.mean(0)) / flags.std(0)).astype(np.float32)
    y, wide = phi[:, 0] - phi[:, 1], phi.astype(np.float64)
    ridge = l2 * np.linalg.norm(wide, axis=0).mean() ** 2
    exact = np.linalg.solve(wide.T @ wide + ridge * np.eye(4), wide.T @ y)
    found = greenfit.solve(phi, y, l2=l2, method=method).numpy()
    assert np.linalg.norm(found - exact) <= 1e-4 * np.linalg.norm(exact)
