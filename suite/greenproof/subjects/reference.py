"""greenfit as a subject."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import greenfit
from greenfit import data, solvers
from greenfit.trainer import Trainer
from greenproof.oracles.step import Batch
from greenproof.problems import OUTPUTS, Problem
from greenproof.subjects import Branch, Tensors


def _backend(device: torch.device, branch: Branch) -> greenfit.Backend:
    options: dict[str, Any] = {"solver": branch.solver, "mixed": branch.mixed}
    if branch.compile:  # which an earlier commit's greenfit lacks
        options["compile"] = True
    if branch.backend == "cpu":
        return greenfit.CpuBackend(branch.threads, **options)
    if branch.backend == "mps":
        return greenfit.MpsBackend(**options)
    # The CPU branch has no reduced or compiled modes, so on the CPU they belong to the generic one.
    on_cpu_branch = greenfit.select_backend(device).name == "cpu"
    if branch.backend == "generic" or ((branch.mixed or branch.compile) and on_cpu_branch):
        return greenfit.DeviceBackend(**options)
    if not branch.replay and hasattr(greenfit.CudaBackend, "replay"):  # as above
        options["replay"] = False
    return greenfit.select_backend(device, tf32=branch.tf32, cpu_threads=branch.threads, **options)


def _named(state: Tensors) -> Tensors:
    """The tensors that the specification names: not the operator's name."""
    return {name: tensor for name, tensor in state.items() if not name.endswith(".operator_name")}


class GreenfitLearner:
    def __init__(self, problem: Problem, device: torch.device, branch: Branch) -> None:
        size = problem.size
        self.problem, self.backend = problem, _backend(device, branch)
        self.model = greenfit.Model(
            size.features,
            size.latent_dim,
            OUTPUTS,
            n_anchors=size.anchors,
            n_scales=size.scales,
            operator=problem.operator,
            seed=problem.seed,
        ).to(device)
        self.device = self.model.device
        self.history: greenfit.History | None = None

    @cached_property
    def trainer(self) -> Trainer:
        rows = data.Dataset.for_model(self.model, self.problem.x, self.problem.y)
        return Trainer(self.model, rows, self.backend, lr=self.problem.lr, l2=self.problem.l2)

    def choices(self) -> dict[str, object]:
        branch = {"backend": self.backend.name, "kernel_path": self.backend.kernel_path}
        return branch | self.backend.choices(self.device).as_dict()

    def state(self) -> Tensors:
        return _named(self.model.state_dict())

    def snapshot(self) -> Tensors:
        return _named(self.backend.snapshot(self.model))

    def predict(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.model(x)
        return outputs

    def gradients(self, batch: Batch) -> Tensors:
        with self.backend.precision(self.device):
            step = self.trainer.backward(data.Batch(*batch))
        named = self.model.named_parameters()
        return {"loss": step.loss} | {name: p.grad for name, p in named if p.grad is not None}

    def update(self, gradients: Tensors) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.grad = gradients[name]
        with self.backend.precision(self.device):
            self.trainer.update()
        self.backend.end_step(self.device)

    def fit(self, after_epoch: Callable[[], object] | None = None) -> Tensors:
        problem = self.problem
        self.history = history = greenfit.fit(
            self.model,
            problem.x,
            problem.y,
            validation=(problem.held_x, problem.held_y),
            config=greenfit.FitConfig(
                epochs=problem.epochs,
                batch_size=problem.size.batch,
                inner_batch_size=problem.size.inner_batch,
                lr=problem.lr,
                l2=problem.l2,
                patience=problem.patience,
                seed=problem.seed,
            ),
            backend=self.backend,
            callback=lambda _: after_epoch and after_epoch(),
        )
        return self.state() | {
            "train_loss": torch.tensor(history.train_loss, dtype=torch.float64),
            "validation_loss": torch.tensor(history.validation_loss, dtype=torch.float64),
        }


class Greenfit:
    name = "greenfit"

    def kernel(self, operator: str, inputs: Tensors, mask: Tensor, path: str) -> Tensor:
        parameters = dict(inputs)
        z = parameters.pop("z")
        module = greenfit.GreenKernel(
            z.shape[1],
            n_anchors=len(parameters["anchors"]),
            n_scales=len(parameters["scale_logits"]),
            operator=operator,
        )
        phi: Tensor = torch.func.functional_call(
            module, parameters, z, {"mask": mask, "path": path}
        )
        return phi

    def solve(self, phi: Tensor, y: Tensor, l2: float, method: str) -> tuple[Tensor, Tensor]:
        return solvers.SOLVERS[method](phi, y, l2)

    def learner(self, problem: Problem, device: torch.device, branch: Branch) -> GreenfitLearner:
        return GreenfitLearner(problem, device, branch)
