"""test_replay.py runs these in their own process, since the emulator stays once installed."""

import logging
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import greenfit
from greenfit.replay import CapturedStep
from greenfit.trainer import Trainer
from greenproof import emulator

emulator.install("sim-cuda")
DEVICE = greenfit.get_device("sim-cuda")
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(100, 4, generator=RANDOM)
VALUES, LABELS = X[:, :2].sin(), (X[:, 0] > 0).long()


@dataclass(frozen=True)
class Showing(greenfit.CudaBackend):
    optimizers: list = field(default_factory=list)

    def optimizer(self, parameters, lr):
        self.optimizers.append(super().optimizer(parameters, lr))
        return self.optimizers[-1]


def fit(*, y=VALUES, prepare=None, between=None, config=None, operator="gaussian", **options):
    """Four epochs of three full batches and a short one."""
    model, backend = greenfit.Model(4, 3, 2, n_anchors=8, operator=operator), Showing(**options)
    if prepare:
        prepare(model)
    model.to(DEVICE)
    torch.manual_seed(0)
    sizes = {"epochs": 4, "batch_size": 30, "inner_batch_size": 64}
    history = greenfit.fit(
        *(model, X, y),
        validation=(X[:20], y[:20]),
        config=greenfit.FitConfig(**sizes | (config or {})),
        backend=backend,
        callback=between and (lambda history: between(model, backend.optimizers[0], history)),
    )
    return history, {name: each.cpu() for name, each in model.state_dict().items()}


def equal_to_the_launched_fit(**options):
    (history, state), (launched, expected) = fit(**options), fit(**options, replay=False)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    for name in ("train_loss", "validation_loss", "failed_solves"):
        assert getattr(history, name) == getattr(launched, name)
    assert (launched.replayed_steps, launched.replay_obstacle) == (0, None)
    return history


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"y": LABELS, "operator": "gabor", "tf32": False},
        {"solver": "device64", "config": {"inner_batch_size": 4096}},
        {"mixed": "float16"},
        {"prepare": lambda model: model.encoder.insert(1, torch.nn.BatchNorm1d(256))},
    ],
    ids=["default", "classify", "device64", "float16", "buffers"],
)
def test_a_replayed_fit_has_the_launched_fits_bits(options, caplog):
    history = equal_to_the_launched_fit(**options)
    assert (history.replayed_steps, history.replay_obstacle) == (12, None)
    assert not caplog.records


def test_a_schedule_needs_no_new_capture():
    schedulers = {}

    def between(model, optimizer, history):
        if history.epochs == 1:
            schedulers[optimizer] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer._opt_called = True
        schedulers[optimizer].step()
        assert type(optimizer.param_groups[0]["lr"]) is float

    # The scheduler's own entry in the groups costs one.
    assert equal_to_the_launched_fit(between=between).replayed_steps == 9


@pytest.mark.parametrize(
    "change",
    [
        lambda model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9)),
        lambda model, optimizer: model.kernel.anchors.requires_grad_(False),
        lambda model, optimizer: setattr(model.bias, "data", model.bias.data + 1),
        lambda model, optimizer: setattr(model.encoder[1], "eps", 0.1),
        lambda model, optimizer: model.encoder.__setitem__(2, torch.nn.Tanh()),
        lambda model, optimizer: setattr(model, "readout", model.readout * 2),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: model.bias.register_hook(lambda gradient: 0 * gradient),
    ],
    ids=["betas", "frozen", "data", "eps", "layer", "buffer", "state", "hook"],
)
def test_what_a_callback_changes_takes_effect(change):
    def between(model, optimizer, history):
        if history.epochs == 2:
            change(model, optimizer)

    assert equal_to_the_launched_fit(between=between).replayed_steps


def test_failed_solves_are_counted():
    def collapse(model):
        model.kernel.anchors.data.zero_()

    def stop(model, optimizer, history):
        if history.epochs == 3:
            raise StopIteration(history)

    with pytest.raises(StopIteration) as stopped:
        fit(prepare=collapse, between=stop, config={"l2": 0, "lr": 0})
    assert stopped.value.value.failed_solves == [5, 5, 5]
    assert stopped.value.value.replayed_steps == 8


def test_a_replayed_step_that_diverges_is_reported():
    def between(model, optimizer, history):
        if history.epochs == 2:
            model.encoder[0].weight.data.fill_(torch.inf)

    with pytest.raises(greenfit.DivergenceError, match=r"epoch 3.*encoder"):
        fit(between=between)


class Own(torch.nn.Module):
    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"solver": "hybrid"}, "the hybrid solver visits the host"),
        ({"prepare": lambda model: model.encoder.append(Own())}, "Python code of Own"),
        ({"prepare": lambda model: model.encoder.insert(1, torch.nn.Dropout())}, "random numbers"),
        ({"prepare": lambda m: m.encoder.register_forward_hook(lambda *_: None)}, "hooks"),
    ],
)
def test_it_falls_back_with_one_line(options, reason, caplog):
    history = equal_to_the_launched_fit(**options)
    assert not history.replayed_steps
    assert reason in history.replay_obstacle
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert reason in record.getMessage()
    assert "\n" not in record.getMessage()


@pytest.mark.parametrize(
    ("method", "own", "reason"),
    [
        ("backward", lambda self, loss, *_: loss.backward(), "Python code of Showing.backward"),
        ("optimizer", lambda _, each, lr: torch.optim.AdamW(each[1:], fused=True), "lacks a param"),
    ],
)
def test_so_does_a_backend_with_ways_of_its_own(monkeypatch, method, own, reason):
    monkeypatch.setattr(Showing, method, own)
    assert reason in equal_to_the_launched_fit().replay_obstacle


@pytest.mark.parametrize("kind", [list, np.array], ids=["list", "array"])
def test_a_setting_of_any_type_may_change(kind):
    def between(model, optimizer, history):
        optimizer.param_groups[0]["betas"] = kind([0.9 / history.epochs, 0.99])

    assert equal_to_the_launched_fit(between=between).replayed_steps


def test_a_dispatch_mode_sees_every_step():
    class Counting(TorchDispatchMode):
        steps = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.steps += "fused_adamw" in str(op)
            return op(*args, **kwargs or {})

    with Counting() as mode:
        fit()
    assert mode.steps == 16


def test_a_host_read_spoils_the_capture_and_not_the_fit(monkeypatch):
    update = Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self: (norm := update(self), norm.item())[0])
    history = equal_to_the_launched_fit()
    assert "not permitted when stream is capturing" in history.replay_obstacle


def test_a_wrong_first_replay_is_noticed_and_undone(monkeypatch):
    monkeypatch.setattr(CapturedStep, "load", lambda self, batch: None)
    history = equal_to_the_launched_fit()
    assert history.replay_obstacle == "the first replay differed from the launched step"


def graph():
    return greenfit.devices.vendor_of(DEVICE).graph(DEVICE)


def stepping(x):
    x.grad = torch.ones_like(x)
    torch.optim.AdamW([x], fused=True).step()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: x.copy_(torch.ones(2, 2)),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: torch.linalg.cholesky(x),
        lambda x: torch.sim.synchronize(),
        stepping,
    ],
)
def test_a_capture_refuses_what_cuda_refuses(work):
    x, captured = torch.eye(2, device=DEVICE), graph()
    work(x.clone())
    with pytest.raises(RuntimeError, match="captur"), captured.capturing():
        work(x)
    with pytest.raises(RuntimeError, match="successful capture"):
        captured.replay()
    assert x.cpu().equal(torch.eye(2))


def test_a_caught_refusal_still_spoils_the_capture():
    x = torch.ones((), device=DEVICE)
    with (
        pytest.raises(RuntimeError, match="previous error"),
        graph().capturing(),
        pytest.raises(RuntimeError, match="not permitted"),
    ):
        x.item()


def test_a_capture_runs_nothing_and_freezes_the_hosts_numbers():
    x, factor, captured = torch.ones(3, device=DEVICE), torch.tensor(2.0), graph()
    with captured.capturing():
        y = x.mul_(factor) + 1
    assert x.cpu().tolist() == [1] * 3
    assert y.cpu().isnan().all()
    factor.fill_(10)
    captured.replay()
    captured.replay()
    assert (x.cpu().tolist(), y.cpu().tolist()) == ([4] * 3, [5] * 3)
