"""No Cholesky solver is silently wrong. Run as a program, this sweeps the device that it names."""

import gc
import sys

import numpy as np
import pytest
import torch

import greenfit
from greenfit import convergence, solvers, split_products

KINDS = ("gaussian", "cauchy", "sorted", "low-rank", "nearly-constant", "spectrum")
KINDS += ("repeated-rows", "categorical")


def oracle(phi, y, l2):
    """The weights and the condition."""
    wide = phi.astype("f8")
    ridge = l2 * max(np.linalg.norm(wide, axis=0).mean(), 1e-6) ** 2
    left, singular, right = np.linalg.svd(wide, full_matrices=False)
    least = singular[-1] ** 2 * (len(phi) >= phi.shape[1]) + ridge
    weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ y.astype("f8")))
    return weights, (singular[0] ** 2 + ridge) / least


def draw_problem(seed):
    draw = np.random.default_rng(seed)
    kind, condition = KINDS[seed % len(KINDS)], 10 ** draw.uniform(2, 10)
    rows, anchors = draw.choice([7, 60, 300, 4500]), draw.choice([2, 5, 33, 96])
    points, centres = (draw.normal(size=(n, 1 + seed % 5 % 3)) for n in (rows, anchors))
    points = np.sort(points, 0) if kind == "sorted" else points
    points = points[np.arange(rows) % 5] if kind == "repeated-rows" else points
    squares = np.square(points[:, None] - centres).sum(-1)
    phi = np.exp(-squares / draw.choice([0.3, 4.5, 20]))
    phi = {
        "cauchy": 1 / (1 + squares / 4),
        "low-rank": phi[:, np.arange(anchors) % 3 % anchors],
        "categorical": 0.1
        * np.c_[np.ones(rows), np.eye(anchors - 1)[np.arange(rows) % (anchors - 1)]],
        "nearly-constant": 0.7 + 1e-3 * phi,
    }.get(kind, phi)
    l2 = (np.linalg.norm(phi, 2) / np.linalg.norm(phi, axis=0).mean()) ** 2 / condition
    if kind == "spectrum" and rows >= anchors:
        left, right = (np.linalg.qr(draw.normal(size=(n, anchors)))[0] for n in (rows, anchors))
        phi, l2 = left * np.geomspace(1, condition**-0.5, anchors) @ right, 0
    noise = draw.normal(size=(rows, 3))
    y = np.stack([np.sin(points.sum(1)), phi @ draw.normal(size=anchors), 0 * noise[:, 0]], 1)
    y += [draw.choice([0, 0.3]), draw.choice([0, 0.01]) * y[:, 1].std(), 1] * noise
    y[0, 0] += draw.choice([0, 1e4])  # an outlier
    scales = 10.0 ** draw.choice([0, 0, -4, 8]), 10.0 ** draw.choice([0, 0, -25, 20])
    return (phi * scales[0]).astype("f4"), (y * scales[1]).astype("f4"), l2


def errors(weights, expected):
    missed = np.linalg.norm(weights.cpu().numpy() - expected, axis=0)
    return missed / np.linalg.norm(expected, axis=0)


def sweep(device, seeds):
    methods = ["device", "hybrid", *["device64"] * greenfit.devices.capabilities(device).cholesky64]
    for seed in seeds:
        phi, y, l2 = draw_problem(seed)
        expected, condition = oracle(phi, y, l2)
        for method in methods:
            try:
                weights = greenfit.solve(torch.tensor(phi).to(device), y, l2=l2, method=method)
            except greenfit.SolveError:
                # Equal columns leave weights that only the noise in the last bits decides.
                reach = 1e7 if KINDS[seed % len(KINDS)] == "low-rank" else 1e8
                assert (method != "device64", condition > reach) == (True, True), (seed, method)
            else:
                assert errors(weights, expected).max() <= 1e-4, (seed, method)


def test_one_off_solves_are_accurate_or_raise():
    sweep(torch.device("cpu"), range(320))


@pytest.mark.parametrize(
    ("name", "first"), [("sim-cuda", 400), pytest.param("sim-mps", 500, marks=pytest.mark.slow)]
)
def test_so_are_they_on_the_emulated_devices(shell, name, first):
    done = shell.python(__file__, name, first, first + 60)
    assert done.code == 0, done.err


@pytest.fixture(scope="module")
def smooth():
    draw = np.random.default_rng(0)
    points, centres = draw.normal(size=(2000, 3)), draw.normal(size=(128, 3))
    phi = np.exp(-np.square(points[:, None] - centres).sum(-1) / 4.5)
    return phi.astype("f4"), np.sin(points @ draw.normal(size=(3, 2))).astype("f4")


@pytest.mark.parametrize("method", ["device", "hybrid"])
def test_an_easy_problem_takes_no_more_passes_than_a_step(smooth, method):
    passes = []

    def rows():
        passes.append(None)
        return [tuple(map(torch.tensor, smooth))]

    assert convergence.solve(rows, 1e-2, torch.device("cpu"), method).ok
    assert len(passes) == 2


@pytest.mark.parametrize("method", ["device", "hybrid", "device64"])
def test_blocks_of_rows_give_the_same_accuracy(smooth, method):
    blocks = list(zip(*(torch.tensor(each).split(300) for each in smooth), strict=True))
    weights, ok = solvers.IN_BLOCKS[method](lambda: blocks, 2e-6, torch.device("cpu"))
    assert (bool(ok), errors(weights, oracle(*smooth, 2e-6)[0]).max() < 1e-4) == (True, True)


GROUP = np.arange(4000) % 3 == 0
DUMMIES = (0.1 * np.c_[np.ones(4000), GROUP, ~GROUP]).astype("f4")
NORMAL = np.random.default_rng(0).normal(size=(4000, 16)).astype("f4")
AWKWARD = {
    "one-event": (DUMMIES, np.eye(4000, 1), 1e-6),
    "a-group": (DUMMIES, GROUP[:, None], 1e-3),
    "a-large-column": (NORMAL * np.r_[1e7, np.ones(15)], NORMAL[::-1, :1], 0),
    "a-small-column": (NORMAL * np.r_[1e-7, np.ones(15)], NORMAL[::-1, :1], 0),
    "underflow": (NORMAL * 1e-25, NORMAL[:, :1] * 1e-25, 1e-3),
    "reversed-row": (NORMAL[:1][::-1], NORMAL[:1, :1], 1e-3),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("method", ["device", "hybrid", "device64"])
def test_awkward_problems_are_solved(method, name):
    phi, y, l2 = AWKWARD[name]
    phi, y = phi.astype("f4", copy=False), y.astype("f4")
    assert errors(greenfit.solve(phi, y, l2=l2, method=method), oracle(phi, y, l2)[0]) <= 1e-4


def test_a_refusal_names_a_method_that_works(smooth):
    with pytest.raises(greenfit.SolveError, match='method="device64"'):
        greenfit.solve(*smooth, l2=1e-11, method="hybrid")
    weights = greenfit.solve(*smooth, l2=1e-11, method="device64")
    assert errors(weights, oracle(*smooth, 1e-11)[0]).max() < 1e-4


@pytest.mark.parametrize("method", ["device", "hybrid", "device64"])
def test_targets_that_explain_nothing_are_no_failure(method):
    y = np.stack([np.zeros(500), np.resize([1.0, -1.0], 500)], 1)
    assert greenfit.solve(np.full((500, 64), 0.7), y, method=method).abs().max() < 1e-7


@pytest.mark.parametrize("method", ["auto", "device", "hybrid", "device64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e39])
def test_a_bad_feature_is_named_though_it_is_looked_for_last(smooth, method, value):
    phi = smooth[0].astype("f8")
    phi[-1, -1] = value
    with pytest.raises(greenfit.ArgumentError, match="phi holds NaN"):
        greenfit.solve(phi, smooth[1], method=method)


def test_split_products_keep_what_float32_loses(smooth):
    phi, y = (each.astype("f8") for each in smooth)
    weights = oracle(*smooth, 1e-6)[0]
    found = split_products.slope([tuple(map(torch.tensor, smooth))], weights)
    terms = np.abs(phi).T @ (np.abs(phi) @ np.abs(weights))
    assert (np.abs(found - phi.T @ (phi @ weights - y)) < 2.0**-40 * terms).all()


@pytest.mark.parametrize(("solver", "fails"), [("device", 1), ("hybrid", 1), ("device64", 0)])
def test_a_step_that_has_not_converged_is_a_failed_solve(smooth, recwarn, solver, fails):
    x = np.random.default_rng(0).normal(size=(1500, 3))
    model, backend = greenfit.Model(3, 2, 1, n_anchors=64), greenfit.DeviceBackend(solver=solver)
    config = greenfit.FitConfig(epochs=1, batch_size=500, l2=5e-6)
    history = greenfit.fit(model, x, np.sin(x[:, 0]), config=config, backend=backend)
    warned = any("did not converge" in str(each.message) for each in recwarn)
    assert (history.failed_solves[0] > 0, warned) == (fails, fails)


def test_device64_is_refused_without_float64(shell):
    code = """if 1:
        import greenfit, torch, greenproof.emulator
        greenproof.emulator.install("sim-mps")
        phi = torch.eye(3).to(greenfit.get_device("sim-mps"))
        greenfit.solve(phi, phi, method="device64")
    """
    assert 'ArgumentError: method "device64" needs a real float64' in shell.python("-c", code).err


def test_a_solve_in_blocks_keeps_no_tensor_per_block():
    """Even small ones pin the heap's free space, which then grows with the rows."""
    generator, alive = torch.Generator().manual_seed(0), []
    blocks = torch.randn(40, 64, 9, generator=generator)

    def rows():
        for place, block in enumerate(blocks):
            if place in (5, 35):
                gc.collect()
                alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            yield block[:, :8], block[:, 8:]

    assert solvers.device_in_blocks(rows, 1e-3, torch.device("cpu")).ok
    assert len(alive) >= 4
    assert alive[0::2] == alive[1::2]


if __name__ == "__main__":
    from greenproof import emulator

    emulator.install(sys.argv[1])
    sweep(greenfit.get_device(sys.argv[1]), range(*map(int, sys.argv[2:])))
