"""The steps of variable projection, and one epoch of them. Nothing here names a device."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from greenfit import compiled_step, compiler
from greenfit.backends import Backend, BaseBackend
from greenfit.blocks import join_rows, row_blocks
from greenfit.data import Batch, Dataset
from greenfit.errors import ArgumentError
from greenfit.kernel import Features
from greenfit.model import Model
from greenfit.precision import exact_matmul, full_precision
from greenfit.solvers import IN_BLOCKS, TRACEABLE, Readout, require_available

MAX_GRADIENT_NORM = 1.0
_LARGEST_WHOLE_PHI = 2**24  # elements; past this, the final solve computes Φ anew in each pass


class Step(NamedTuple):
    """What a step leaves on the device, all 0-d. A sum is finite only if its terms are."""

    latent_sum: Tensor
    feature_sum: Tensor
    loss: Tensor
    solved: Tensor


class Epoch(NamedTuple):
    train_loss: float
    validation_loss: float | None
    failed_solves: int
    diverged_in: str | None  # the first stage that gave NaN or infinity


_STEP_STAGES = ("encoder", "kernel", "loss", "backward pass")


def _require_compilable(solver: str, device: torch.device) -> None:
    if solver not in TRACEABLE:
        raise ArgumentError(
            f"compile needs a solver that stays on the device, and {solver} does not; "
            'omit compile, or give solver="device"'
        )
    compiler.require(device, "compile")


class Trainer:
    """Call the methods inside `backend.precision(model.device)`."""

    def __init__(self, model: Model, data: Dataset, backend: Backend, *, lr: float, l2: float):
        self.model, self.data, self.backend, self.l2 = model, data, backend, l2
        self.choices = backend.choices(model.device)
        if isinstance(backend, BaseBackend) and backend.compile:  # a subclass may not pass it on
            self.choices = replace(self.choices, compiled=True)
        require_available(self.choices.loop_solver, model.device)
        if self.choices.compiled:
            _require_compilable(self.choices.loop_solver, model.device)
        self.optimizer = backend.optimizer(list(model.parameters()), lr)

    def encode(self, x: Tensor) -> Tensor:
        return self.backend.encode(self.model.encoder, x)

    def _kernel(self, mask: Tensor | None) -> Features:
        return self.model.kernel.bind(mask, self.backend.kernel_path, self.choices.blocking)

    def _features(self, x: Tensor, encode: Features, kernel: Features) -> Tensor:
        blocks = row_blocks(x, self.choices.blocking.rows)
        return join_rows([kernel(encode(block)) for block in blocks])

    @torch.no_grad()
    def solve(self, rows: Tensor | None, kernel: Features) -> Readout:
        """The readout for these rows, or the model's last good one where the solve fails."""
        data = self.data.take(rows)
        phi = self._features(data.x, self.encode, kernel)
        weights, ok = self.backend.solve(phi, data.targets - self.model.bias, self.l2)
        return Readout(torch.where(ok, weights, self.model.readout), ok)

    @torch.no_grad()
    def final_solve(self) -> Readout:
        """On every row, and through the float32 encoder, as the model's own forward pass is."""
        model, x, kernel = self.model, self.data.x, self._kernel(None)
        y, in_blocks = self.data.targets - model.bias, IN_BLOCKS.get(self.choices.final_solver)
        if not in_blocks or len(x) * model.kernel.n_anchors <= _LARGEST_WHOLE_PHI:
            phi = self._features(x, model.encoder, kernel)
            return self.backend.solve(phi, y, self.l2, final=True)

        def rows() -> Iterator[tuple[Tensor, Tensor]]:
            size = self.choices.blocking.rows
            for inputs, targets in zip(row_blocks(x, size), row_blocks(y, size), strict=True):
                yield kernel(model.encoder(inputs)), targets
                self.backend.end_step(model.device)

        return in_blocks(rows, self.l2, model.device)

    def backward(self, batch: Batch) -> Step:
        """Leave the loss's gradients in the parameters, with the readout held fixed."""
        if self.choices.compiled:
            return self._compiled_backward(batch)
        kernel = self._kernel(batch.mask)
        readout = self.solve(batch.inner, kernel)
        outer = self.data.take(batch.outer)
        latents = self.encode(outer.x)
        phi = kernel(latents)
        loss = outer.loss(exact_matmul(phi, readout.weights) + self.model.bias)
        self.optimizer.zero_grad()
        self.backend.backward(loss, latents, self.model.encoder)
        with torch.no_grad():
            return Step(latents.sum(), phi.sum(), loss.detach(), readout.ok)

    def _compiled_backward(self, batch: Batch) -> Step:
        model, choices = self.model, self.choices
        arguments = model, self.data, batch, choices.loop_solver, self.l2, choices.blocking.rows
        self.optimizer.zero_grad()
        with full_precision(model.device):
            step = Step(*compiler.call(compiled_step.forward, model.device, *arguments))
            torch.autograd.backward(step.loss)
        return step._replace(loss=step.loss.detach())

    def update(self) -> Tensor:
        """Clip the gradients and step. Returns their norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        return norm

    def epoch(self, batches: list[Batch], validation: Dataset | None) -> Epoch:
        """Step through the batches, refresh the readout and validate, with one host read."""
        # Or a tracing runtime would find each batch's offsets in its graph, and compile every step.
        self.backend.end_step(self.model.device)
        watched, solved = [], []
        for batch in batches:
            step = self.backward(batch)
            watched += [step.latent_sum, step.feature_sum, step.loss, self.update()]
            solved.append(step.solved)
            self.backend.end_step(self.model.device)
        with torch.no_grad():
            refreshed = self.solve(batches[0].inner, self._kernel(None))
            self.model.readout.copy_(refreshed.weights)
            return self._summarise(
                batches, torch.stack(watched), [*solved, refreshed.ok], validation
            )

    def _validation_loss(self, held: Dataset) -> Tensor:
        phi = self._features(held.x, self.encode, self._kernel(None))
        return held.loss(exact_matmul(phi, self.model.readout) + self.model.bias)

    def _summarise(
        self, batches: list[Batch], watched: Tensor, solved: list[Tensor], held: Dataset | None
    ) -> Epoch:
        accumulator = self.choices.accumulator
        losses = watched.view(len(batches), -1)[:, _STEP_STAGES.index("loss")].to(accumulator)
        whole, last = len(batches[0].outer), len(batches[-1].outer)
        in_one_read = (
            losses.sum() * whole - losses[-1] * (whole - last),
            torch.stack(solved).float().sum(),
            # From here on, one value for each stage.
            watched,
            torch.stack([parameter.sum() for parameter in self.model.parameters()]).sum(),
            losses.new_zeros(()) if held is None else self._validation_loss(held),
        )
        total_loss, solves, *by_stage = self.backend.read(
            torch.cat([part.to(accumulator).flatten() for part in in_one_read])
        )
        stages = zip(
            [*_STEP_STAGES * len(batches), "optimizer", "validation"], by_stage, strict=True
        )
        return Epoch(
            train_loss=total_loss / len(self.data),
            validation_loss=None if held is None else by_stage[-1],
            failed_solves=len(solved) - round(solves),
            diverged_in=next((stage for stage, value in stages if not math.isfinite(value)), None),
        )
