"""The steps of variable projection, and one epoch of them. Nothing here names a device."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from greenfit import compiler, step
from greenfit.backends import Backend, BaseBackend
from greenfit.blocks import row_blocks
from greenfit.data import Batch, Dataset
from greenfit.errors import ArgumentError
from greenfit.model import Model
from greenfit.precision import exact_matmul, full_precision
from greenfit.replay import Replayer
from greenfit.solvers import IN_BLOCKS, TRACEABLE, Readout, require_available
from greenfit.step import Parts, Step

MAX_GRADIENT_NORM = 1.0
_LARGEST_WHOLE_PHI = 2**24  # elements; past this, the final solve computes Φ anew in each pass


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
        self.replayer = (
            Replayer(self.launch, model, self.optimizer) if self.choices.replayed else None
        )

    def _parts(self, mask: Tensor | None) -> Parts:
        model, backend, blocking = self.model, self.backend, self.choices.blocking
        return Parts(
            encode=partial(backend.encode, model.encoder),
            kernel=model.kernel.bind(mask, backend.kernel_path, blocking),
            solve=lambda phi, y: backend.solve(phi, y, self.l2),
            product=exact_matmul,
            block_rows=blocking.rows,
        )

    @torch.no_grad()
    def final_solve(self) -> Readout:
        """On every row, and through the float32 encoder, as the model's own forward pass is."""
        model, x = self.model, self.data.x
        parts = self._parts(None)._replace(encode=model.encoder)
        y, in_blocks = self.data.targets - model.bias, IN_BLOCKS.get(self.choices.final_solver)
        if not in_blocks or len(x) * model.kernel.n_anchors <= _LARGEST_WHOLE_PHI:
            return self.backend.solve(parts.features(x), y, self.l2, final=True)

        def rows() -> Iterator[tuple[Tensor, Tensor]]:
            size = parts.block_rows
            for inputs, targets in zip(row_blocks(x, size), row_blocks(y, size), strict=True):
                yield parts.features(inputs), targets
                self.backend.end_step(model.device)

        return in_blocks(rows, self.l2, model.device)

    def backward(self, batch: Batch) -> Step:
        """Leave the loss's gradients in the parameters, with the readout held fixed."""
        model, choices = self.model, self.choices
        self.optimizer.zero_grad()
        if choices.compiled:
            settings = choices.loop_solver, self.l2, choices.blocking.rows
            with full_precision(model.device):
                done = compiler.call(
                    step.traceable_forward, model.device, model, self.data, batch, *settings
                )
                torch.autograd.backward(done.loss)
        else:
            done, latents = step.forward(model, self.data, batch, self._parts(batch.mask))
            self.backend.backward(done.loss, latents, model.encoder)
        return done._replace(loss=done.loss.detach())

    def update(self) -> Tensor:
        """Clip the gradients and step. Returns their norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        return norm

    def launch(self, batch: Batch) -> list[Tensor]:
        """One whole step. Returns a value for each of its stages, and the solve's flag."""
        done = self.backward(batch)
        return [done.latent_sum, done.feature_sum, done.loss, self.update(), done.solved]

    def epoch(self, batches: list[Batch], validation: Dataset | None) -> Epoch:
        """Step through the batches, refresh the readout and validate, with one host read."""
        # Or a tracing runtime would find each batch's offsets in its graph, and compile every step.
        self.backend.end_step(self.model.device)
        if self.replayer:
            self.replayer.begin_epoch(self.backend)
        watched, solved = [], []
        for batch in batches:
            *stages, flag = (self.replayer or self.launch)(batch)
            watched += stages
            solved.append(flag)
            self.backend.end_step(self.model.device)
        with torch.no_grad():
            parts = self._parts(None)
            refreshed = step.readout(self.model, self.data.take(batches[0].inner), parts)
            self.model.readout.copy_(refreshed.weights)
            held_loss = self._loss(validation, parts) if validation else None
            return self._summarise(
                batches, torch.stack(watched), [*solved, refreshed.ok], held_loss
            )

    def _loss(self, held: Dataset, parts: Parts) -> Tensor:
        outputs = parts.product(parts.features(held.x), self.model.readout) + self.model.bias
        return held.loss(outputs)

    def _summarise(
        self, batches: list[Batch], watched: Tensor, solved: list[Tensor], held: Tensor | None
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
            losses.new_zeros(()) if held is None else held,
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
