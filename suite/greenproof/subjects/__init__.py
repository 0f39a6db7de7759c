"""The interface through which checks reach an implementation of the workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from greenproof.oracles.step import Batch
from greenproof.problems import Problem

Tensors = dict[str, Tensor]


class NotOffered(Exception):
    """Raised by a subject for what it does not do. The check is `unsupported`, with the message."""


@dataclass(frozen=True)
class Branch:
    """Which execution branch a check asks for."""

    backend: str = "native"  # the device's own; or "cpu", "mps", "generic"
    solver: str | None = None
    tf32: bool = False
    mixed: str | None = None
    threads: int | None = None
    compile: bool = False
    replay: bool = False  # from a graph, which shows no ops to a check


class Learner(Protocol):
    """A model on a device with its optimizer. Tensors carry the names of the specification."""

    def choices(self) -> dict[str, object]:
        """What the branch settled on, with its name under "backend"."""

    def state(self) -> Tensors:
        """The live parameters and the readout."""

    def snapshot(self) -> Tensors: ...

    def predict(self, x: Tensor) -> Tensor: ...

    def gradients(self, batch: Batch) -> Tensors:
        """One step's "loss" and unclipped gradients, without an update."""

    def update(self, gradients: Tensors) -> None:
        """Clip these gradients and take one optimizer step."""

    def fit(self, after_epoch: Callable[[], object] | None = None) -> Tensors:
        """Train. Returns the state, with "train_loss" and "validation_loss" per epoch."""


@runtime_checkable
class Subject(Protocol):
    """An implementation of the workload.

    It may also have `declines(check_id, device)`, which gives a reason to leave a check out.
    """

    name: str

    def kernel(self, operator: str, inputs: Tensors, mask: Tensor, path: str) -> Tensor:
        """Φ, differentiable in each of `inputs`."""

    def solve(self, phi: Tensor, y: Tensor, l2: float, method: str) -> tuple[Tensor, Tensor]:
        """The readout, and a 0-d flag that is true if it can be used."""

    def learner(self, problem: Problem, device: torch.device, branch: Branch) -> Learner: ...
