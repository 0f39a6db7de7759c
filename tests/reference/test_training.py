import warnings

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import greenfit
from greenfit import CpuBackend, CudaBackend, DeviceBackend, FitConfig, Model, MpsBackend, fit
from greenfit.mixed import through_float8

X = np.random.RandomState(0).normal(size=(100, 3))
Y = X[:, :2] ** 2
BACKENDS = [CpuBackend(), MpsBackend(), CudaBackend(), DeviceBackend()]


def model():
    return Model(3, 2, 2, n_anchors=8)


def state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def same(left, right):
    return all(torch.equal(left[name], right[name]) for name in left)


@pytest.mark.parametrize("backend", [*BACKENDS, DeviceBackend(solver="hybrid")], ids=repr)
def test_digits_reach_96_percent(backend):
    x, y = load_digits(return_X_y=True)
    x, held = x / 16, np.arange(len(x)) % 5 == 0
    classifier = Model(64, 8, 10)
    fit(classifier, x[~held], y[~held], config=FitConfig(epochs=30), backend=backend)
    assert (classifier(x[held]).argmax(1).numpy() == y[held]).mean() >= 0.96


@pytest.mark.slow
@pytest.mark.parametrize("device", ["sim-cuda", "sim-mps"])
def test_digits_reach_96_percent_on_the_emulator(shell, device):
    script = f"""
        import numpy as np, greenfit
        from sklearn.datasets import load_digits
        from greenproof import emulator
        emulator.install({device!r})
        x, y = load_digits(return_X_y=True)
        x, held = x / 16, np.arange(len(x)) % 5 == 0
        model = greenfit.Model(64, 8, 10).to("sim")
        history = greenfit.fit(model, x[~held], y[~held], config=greenfit.FitConfig(epochs=30))
        print(history.backend, (model(x[held]).cpu().argmax(1).numpy() == y[held]).mean())
    """
    backend, accuracy = shell.python(shell.write("digits.py", script)).out.split()
    assert (backend, float(accuracy) >= 0.96) == (device.removeprefix("sim-"), True)


@pytest.mark.parametrize("backend", BACKENDS, ids=repr)
def test_backends_follow_the_protocol(backend):
    assert isinstance(backend, greenfit.Backend)


def test_callback_sees_each_epoch():
    seen = []
    config = FitConfig(epochs=3)
    history = fit(
        model(), X, Y, validation=(X, Y), config=config, callback=lambda h: seen.append(h.epochs)
    )
    assert (seen, len(history.validation_loss), history.stopped_early) == ([1, 2, 3], 3, False)


def test_patience_counts_epochs_since_the_best():
    history = fit(model(), X, Y, validation=(X, -Y), config=FitConfig(epochs=50, patience=3))
    assert (history.stopped_early, history.epochs - history.best_epoch) == (True, 3)


def test_final_readout_sees_every_row():
    fitted = model()
    fit(fitted, X, Y, config=FitConfig(epochs=1, inner_batch_size=20))
    targets = torch.tensor(Y).float() - fitted.bias
    assert torch.equal(fitted.readout, greenfit.solve(fitted.features(X), targets))


@pytest.mark.parametrize("mode", ["half", "bfloat16", "float8"])
def test_final_readout_suits_the_float32_model_after_a_mixed_fit(mode):
    fitted = model()
    fit(fitted, X, Y, config=FitConfig(epochs=1), backend=DeviceBackend(mixed=mode))
    phi, targets = fitted.features(X, path="fast"), torch.tensor(Y).float() - fitted.bias
    assert torch.equal(fitted.readout, greenfit.solve(phi, targets, method="device"))


@pytest.mark.parametrize("backend", [CpuBackend(), DeviceBackend()], ids=repr)
@pytest.mark.parametrize(
    ("stage", "x", "y", "held_y"),
    [("encoder", X * 1e37, Y, Y), ("loss", X, Y * 1e25, Y), ("validation", X, Y, Y * 1e25)],
    ids=["encoder", "loss", "validation"],
)
def test_divergence_names_the_stage_and_undoes_the_epoch(backend, stage, x, y, held_y):
    diverging = model()
    before = state(diverging)
    with pytest.raises(greenfit.DivergenceError, match=f"epoch 1: the {stage} "):
        fit(diverging, x, y, validation=(X, held_y), backend=backend)
    assert same(before, state(diverging))


def test_float16_overflow_names_the_encoder_and_the_remedy():
    with pytest.raises(greenfit.DivergenceError, match=r"the encoder .* wider number type"):
        fit(model(), X * 1e6, Y, backend=DeviceBackend(mixed="float16"))


def test_float16_gradients_survive_tiny_targets():
    fitted = model()
    before = state(fitted)["encoder.0.weight"]
    fit(fitted, X, Y * 1e-3, config=FitConfig(epochs=1), backend=DeviceBackend(mixed="float16"))
    assert (fitted.encoder[0].weight - before).abs().median() > 1e-4  # weight decay gives 1e-5


def test_float8_storage_does_not_hide_overflow():
    assert through_float8(torch.tensor([1.0, torch.inf])).isnan().any()
    assert through_float8(torch.tensor([1e6, -1e6])).tolist() == pytest.approx([1e6, -1e6])


def test_failed_solves_keep_the_last_readout_and_warn(monkeypatch):
    solve = greenfit.solvers.SOLVERS["hybrid"]
    monkeypatch.setitem(
        greenfit.solvers.SOLVERS, "hybrid", lambda phi, y, l2: solve(phi * np.nan, y, l2)
    )
    with pytest.warns(RuntimeWarning, match="4 readout solves failed"):
        history = fit(
            model(), X, Y, config=FitConfig(epochs=2), backend=DeviceBackend(solver="hybrid")
        )
    assert history.train_loss[0] == pytest.approx((Y**2).mean())


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_context_changes_no_bit(context):
    plain, wrapped = model(), model()
    fit(plain, X, Y, config=FitConfig(epochs=1))
    with context():
        fit(wrapped, X, Y, config=FitConfig(epochs=1))
    assert same(state(plain), state(wrapped))


def test_torchs_generator_is_left_alone():
    before = torch.get_rng_state()
    fit(model(), X, Y, config=FitConfig(epochs=1))
    assert torch.equal(before, torch.get_rng_state())


def test_an_inherited_precision_stays_inherited():
    torch.backends.fp32_precision = "tf32"
    try:
        fit(model(), X, Y, config=FitConfig(epochs=1), backend=CudaBackend(tf32=False))
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


def test_the_manuals_example_runs(root, capsys):
    example = (root / "docs/greenfit.md").read_text().split("```python")[1].split("```")[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", greenfit.devices.CpuFallbackWarning)
        exec(example, {})
    assert "tensor(" in capsys.readouterr().out
