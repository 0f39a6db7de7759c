"""`fit`: epochs, early stopping and recovery from divergence."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from greenfit import arguments, draws
from greenfit.arguments import Array
from greenfit.backends import Backend, Choices, select_backend
from greenfit.data import Dataset, draw_batches
from greenfit.errors import ArgumentError, DivergenceError
from greenfit.model import Model
from greenfit.precision import without_autocast
from greenfit.readout import checked_weights
from greenfit.trainer import Trainer


@dataclass(frozen=True)
class FitConfig:
    """`patience` needs validation data, and restores the best epoch."""

    epochs: int = 30
    batch_size: int = 256
    inner_batch_size: int = 4096
    lr: float = 1e-3
    l2: float = 1e-3
    patience: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        arguments.require_integer("epochs", self.epochs, least=0)
        arguments.require_integer("batch_size", self.batch_size)
        arguments.require_integer("inner_batch_size", self.inner_batch_size)
        arguments.require_non_negative("lr", self.lr)
        arguments.require_non_negative("l2", self.l2)
        if self.patience is not None:
            arguments.require_integer("patience", self.patience)
        arguments.require_seed(self.seed)


@dataclass
class History:
    """One entry per finished epoch. Epochs count from 1."""

    backend: str
    choices: Choices
    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    failed_solves: list[int] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    replayed_steps: int = 0
    replay_obstacle: str | None = None  # why a backend that replays its steps launched them

    @property
    def epochs(self) -> int:
        return len(self.train_loss)


_REMEDIES = {
    "encoder": "Standardise x, lower lr, or give the encoder a wider number type.",
    "kernel": "Lower lr: the latents or the widths have left float32's range.",
    "loss": "Standardise y, or raise l2.",
    "backward pass": "Standardise x and y, or give the encoder a wider number type.",
    "optimizer": "Lower lr.",
    "validation": "Scale the validation data as the training data is scaled, or lower lr.",
}


def fit(
    model: Model,
    x: Array,
    y: Array,
    *,
    validation: tuple[Array, Array] | None = None,
    config: FitConfig = FitConfig(),
    backend: Backend | None = None,
    callback: Callable[[History], object] | None = None,
) -> History:
    """Train `model` in place, on its device. Integer `y` classifies and float `y` regresses.

    `callback` sees the history after each epoch, under the caller's own precision settings.
    """
    _check_arguments(model, config, backend, callback)
    if torch.is_inference_mode_enabled():  # which enable_grad does not undo
        with torch.inference_mode(False), torch.no_grad():
            return fit(
                model,
                x,
                y,
                validation=validation,
                config=config,
                backend=backend,
                callback=callback,
            )
    data = Dataset.for_model(model, x, y)
    held_out = _validation_data(model, data, validation, config)
    device = model.device
    backend = backend or select_backend(device)
    trainer = Trainer(model, data, backend, lr=float(config.lr), l2=float(config.l2))
    history = History(backend.name, trainer.choices)
    random = draws.random_state(config.seed, draws.Stream.BATCHES)
    best = last_good = backend.snapshot(model)

    for number in range(1, config.epochs + 1):
        batches = draw_batches(random, model, len(data), config.batch_size, config.inner_batch_size)
        with backend.precision(device), without_autocast(device), torch.enable_grad():
            epoch = trainer.epoch(batches, held_out)
        model.zero_grad()
        if epoch.diverged_in:
            model.load_state_dict(last_good)
            raise DivergenceError(number, epoch.diverged_in, _REMEDIES[epoch.diverged_in])
        last_good = backend.snapshot(model)
        history.train_loss.append(epoch.train_loss)
        history.failed_solves.append(epoch.failed_solves)
        if replayer := trainer.replayer:
            history.replayed_steps = replayer.replayed_steps
            history.replay_obstacle = replayer.obstacle
        if epoch.validation_loss is not None:
            if epoch.validation_loss < min(history.validation_loss, default=math.inf):
                best, history.best_epoch = last_good, number
            history.validation_loss.append(epoch.validation_loss)
        if callback:
            callback(history)
        if config.patience and number - (history.best_epoch or 0) >= config.patience:
            history.stopped_early = number < config.epochs
            break

    if config.patience:
        model.load_state_dict(best)
    final_solver = trainer.choices.final_solver
    with backend.precision(device), without_autocast(device):
        model.readout.copy_(checked_weights(trainer.final_solve(), config.l2, final_solver))
    if failures := sum(history.failed_solves):
        message = (
            f"{failures} readout solves failed or did not converge, and kept the last good "
            'readout; raise l2, or give the backend solver="device64"'
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return history


def _check_arguments(model: Model, config: object, backend: object, callback: object) -> None:
    arguments.require_instance("model", model, Model, "greenfit.Model(4, 4, 2)")
    arguments.require_instance("config", config, FitConfig, "greenfit.FitConfig(epochs=10)")
    if backend is not None and (isinstance(backend, type) or not hasattr(backend, "choices")):
        raise ArgumentError(
            f"backend must be an object such as greenfit.select_backend('cpu'), not {backend!r}"
        )
    if callback is not None and not callable(callback):
        raise ArgumentError(f"callback must be a function of the history, not {callback!r}")
    arguments.require_float32("model", model.bias)
    if model.bias.is_inference():
        raise ArgumentError("model was built under torch.inference_mode; build it outside")


def _validation_data(
    model: Model, data: Dataset, validation: tuple[Array, Array] | None, config: FitConfig
) -> Dataset | None:
    if validation is None:
        if config.patience:
            raise ArgumentError("patience needs held-out data; pass validation=(x, y)")
        return None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ArgumentError("validation must be a pair (x, y)")
    held_out = Dataset.for_model(model, *validation, prefix="validation ")
    if (held_out.labels is None) != (data.labels is None):
        raise ArgumentError("validation y and y must both be integer labels, or both be floats")
    return held_out
