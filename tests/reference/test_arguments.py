import pickle

import numpy as np
import pytest
import torch

import greenfit
from greenfit import CpuBackend, FitConfig, GreenKernel, Model, arguments, fit, solve

X = np.random.RandomState(0).normal(size=(12, 3))
Y = X[:, :2] ** 2
LABELS = np.arange(12) % 2


def spoiled(array, value):
    array = array.copy()
    array.flat[5] = value
    return array


def model():
    return Model(3, 2, 2, n_anchors=4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("phi", lambda: solve(X[0], Y)),
        ("phi", lambda: solve(X[:0], Y[:0])),
        ("phi", lambda: solve(spoiled(X, np.nan), Y)),
        ("phi", lambda: solve(spoiled(X, 1e300), Y)),
        ("phi", lambda: solve(X.astype(complex), Y)),
        ("phi", lambda: solve(X.astype(str), Y)),
        ("phi", lambda: solve([[1, 2], [3]], Y)),
        ("phi", lambda: solve(np.ma.masked_less(X, 0), Y)),
        ("y", lambda: solve(X, Y[:5])),
        ("y", lambda: solve(X, spoiled(Y, np.inf))),
        ("l2", lambda: solve(X, Y, l2=-1)),
        ("l2", lambda: solve(X, Y, l2=np.nan)),
        ("method", lambda: solve(X, Y, method="qr")),
        ("operator", lambda: GreenKernel(2, operator="gauss")),
        ("latent_dim", lambda: GreenKernel(0)),
        ("n_anchors", lambda: Model(3, 2, 2, n_anchors=2.5)),
        ("seed", lambda: Model(3, 2, 2, seed=-1)),
        ("z", lambda: GreenKernel(2)(X)),
        ("mask", lambda: GreenKernel(3)(X, mask=np.ones(2))),
        ("path", lambda: GreenKernel(3)(X, path="quick")),
        ("x", lambda: fit(model(), X[:, :2], Y)),
        ("x", lambda: fit(model(), X[:0], Y[:0])),
        ("x", lambda: fit(model(), spoiled(X, np.nan), Y)),
        ("y", lambda: fit(model(), X, X)),
        ("y", lambda: fit(model(), X, spoiled(LABELS, 2))),
        ("y", lambda: fit(model(), X, spoiled(LABELS, -1))),
        ("y", lambda: fit(model(), X, LABELS[:, None])),
        ("y", lambda: fit(Model(3, 2, 1), X, 0 * LABELS)),
        ("validation", lambda: fit(model(), X, Y, validation=X)),
        ("validation x", lambda: fit(model(), X, Y, validation=(spoiled(X, np.inf), Y))),
        ("validation y", lambda: fit(model(), X, Y, validation=(X, LABELS))),
        ("patience", lambda: fit(model(), X, Y, config=FitConfig(patience=2))),
        ("model", lambda: fit(model().double(), X, Y)),
        ("model", lambda: model().double()(X)),
        ("model", lambda: fit(torch.nn.Linear(3, 2), X, Y)),
        ("model", lambda: fit(torch.inference_mode()(model)(), X, Y)),
        ("config", lambda: fit(model(), X, Y, config={"epochs": 1})),
        ("backend", lambda: fit(model(), X, Y, backend="cpu")),
        ("backend", lambda: fit(model(), X, Y, backend=CpuBackend)),
        ("callback", lambda: fit(model(), X, Y, callback="print")),
        ("phi", lambda: solve(spoiled(X.astype(object), None), Y)),
        ("phi", lambda: solve(spoiled(X.astype(object), "1"), Y)),
        ("y", lambda: fit(model(), X, spoiled(LABELS.astype(np.uint64), 2**63))),
        ("l2", lambda: FitConfig(l2=-1e-3)),
        ("batch_size", lambda: FitConfig(batch_size=0)),
        ("threads", lambda: CpuBackend(0)),
        ("cpu_threads", lambda: greenfit.select_backend("cpu", cpu_threads=0)),
        ("device", lambda: greenfit.select_backend("gpu")),
        ("solver", lambda: greenfit.CudaBackend(solver="qr")),
        ("mixed", lambda: greenfit.DeviceBackend(mixed="int8")),
        ("mixed", lambda: CpuBackend(mixed="half")),
        ("order", lambda: greenfit.get_device("cdua")),
        ("order", lambda: greenfit.get_device([])),
    ],
)
def test_bad_argument_is_named(name, call):
    with pytest.raises(greenfit.ArgumentError, match=f"^{name} "):
        call()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        torch.tensor,
        np.asfortranarray,
        read_only,
        np.ndarray.tolist,
        lambda array: array.astype(">f8"),
        lambda array: array[::-1].copy()[::-1],
        lambda array: torch.tensor(array, requires_grad=True),
    ],
)
def test_every_form_of_array_gives_the_same_readout(form):
    assert torch.equal(solve(form(X), form(Y)), solve(X, Y))


def test_columns_of_mixed_types_are_read_as_numbers():
    """As NumPy sees a data frame with bool or nullable columns."""
    mixed = np.array([[x[0], bool(x[1] > 0), int(10 * x[2])] for x in X], dtype=object)
    assert torch.equal(solve(mixed, Y), solve(mixed.astype(float), Y))
    assert not arguments.as_tensor("y", LABELS.astype(object)).is_floating_point()


def test_the_largest_unsigned_integers_stay_positive():
    large = np.array([[2**63], [2**64 - 1]], dtype=np.uint64)
    assert arguments.as_matrix("x", large).tolist() == [[2.0**63], [2.0**64]]


def test_a_state_dict_loads_only_into_its_own_operator(tmp_path):
    saved = Model(3, 2, 2, n_anchors=4, operator="soft_box", seed=1)
    torch.save(dict(saved.state_dict()), tmp_path / "model.pt")
    state, gaussian = torch.load(tmp_path / "model.pt", weights_only=True), model()
    with pytest.raises(greenfit.ArgumentError, match="operator='soft_box'"):
        gaussian.load_state_dict(state)
    assert torch.equal(gaussian.features(X), model().features(X))

    older = {name: value for name, value in state.items() if "operator_name" not in name}
    averaged = {name: torch.stack([value] * 7).mean(0) for name, value in state.items()}
    with pytest.raises(greenfit.ArgumentError):
        gaussian.load_state_dict(averaged)
    for each in (state, older):
        loaded = Model(3, 2, 2, n_anchors=4, operator="soft_box")
        loaded.load_state_dict(each)
        assert torch.equal(loaded.features(X), saved.features(X))


def test_a_model_pickled_without_its_operators_name_takes_a_newer_state_dict():
    older = model()
    del older.kernel.operator_name
    loaded, newer = pickle.loads(pickle.dumps(older)), Model(3, 2, 2, n_anchors=4, seed=1)
    loaded.load_state_dict(newer.state_dict())
    assert torch.equal(loaded.features(X), newer.features(X))


def test_a_vector_of_targets_gives_a_vector():
    assert torch.equal(solve(X, Y[:, 0]), solve(X, Y[:, :1])[:, 0])


@pytest.mark.parametrize("method", ["lstsq", "device", "hybrid", "device64"])
def test_a_singular_problem_raises(method):
    with pytest.raises(greenfit.SolveError, match="Raise l2"):
        solve(X * [1, 0, 1], Y, l2=0, method=method)
