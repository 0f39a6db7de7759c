"""Checked training data, and the batches drawn from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from greenfit import arguments
from greenfit.arguments import Array
from greenfit.errors import ArgumentError
from greenfit.model import Model


@dataclass(frozen=True)
class Dataset:
    x: Tensor
    targets: Tensor  # what the readout is solved against: one-hot when classifying
    labels: Tensor | None

    @classmethod
    def for_model(cls, model: Model, x: Array, y: Array, *, prefix: str = "") -> "Dataset":
        """Check `x` and `y` against the model, and put them on its device."""
        x_name, y_name, device = f"{prefix}x", f"{prefix}y", model.device
        x = arguments.as_matrix(x_name, x, columns=model.input_dim).detach()
        x = arguments.require_finite(x_name, x).contiguous().to(device)
        y = arguments.as_tensor(y_name, y)
        if y.is_floating_point():
            targets = arguments.as_targets(y_name, y, rows=len(x), columns=model.output_dim)
            return cls(x, targets.contiguous().to(device), None)
        labels = _as_labels(y_name, y, rows=len(x), classes=model.output_dim)
        one_hot = functional.one_hot(labels, model.output_dim).float()
        return cls(x, one_hot.to(device), labels.to(device))

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor | None) -> "Dataset":
        """The given rows; None stands for all of them."""
        if rows is None:
            return self
        labels = None if self.labels is None else self.labels.index_select(0, rows)
        return Dataset(self.x.index_select(0, rows), self.targets.index_select(0, rows), labels)

    def loss(self, outputs: Tensor) -> Tensor:
        if self.labels is None:
            return functional.mse_loss(outputs, self.targets)
        return functional.cross_entropy(outputs, self.labels)


def _as_labels(name: str, y: Tensor, *, rows: int, classes: int) -> Tensor:
    hint = "integers are read as class labels, so pass floats to regress"
    if y.shape != (rows,):
        raise ArgumentError(f"{name} must have shape [{rows}], not {list(y.shape)}; {hint}")
    if classes < 2:
        raise ArgumentError(f"{name} needs a model whose output_dim is 2 or more; {hint}")
    labels = y.cpu().long()
    low, high = int(labels.min()), int(labels.max())
    if low < 0 and not y.dtype.is_signed:  # uint64 past the range of int64
        low, high = min(values := y.tolist()), max(values)
    if low < 0 or high >= classes:
        raise ArgumentError(
            f"{name} must hold labels from 0 to {classes - 1}, not {low} to {high}; {hint}"
        )
    return labels


class Batch(NamedTuple):
    outer: Tensor  # rows of the loss
    inner: Tensor | None  # rows of the readout solve; None for all
    mask: Tensor


def draw_batches(
    random: np.random.RandomState, model: Model, rows: int, batch_size: int, inner_batch_size: int
) -> list[Batch]:
    """One epoch's batches, at the cost of one upload.

    Each inner batch is a window of a second shuffle, which keeps the cost linear in the rows.
    """
    starts = range(0, rows, batch_size)
    shuffles = np.stack([random.permutation(rows), random.permutation(rows)]).astype(np.int64)
    windows = random.randint(max(rows - inner_batch_size, 0) + 1, size=len(starts))
    last_kept = random.randint(model.latent_dim, size=len(starts))

    uploaded = torch.from_numpy(shuffles).to(model.device)
    outer, inner = uploaded[0], uploaded[1]  # unpacking calls unbind, which lazy tensors get wrong
    masks = model.bias.new_ones(model.latent_dim, model.latent_dim).tril()
    return [
        Batch(
            outer[start : start + batch_size],
            inner[window : window + inner_batch_size] if rows > inner_batch_size else None,
            masks[kept],
        )
        for start, window, kept in zip(starts, windows.tolist(), last_kept.tolist(), strict=True)
    ]
