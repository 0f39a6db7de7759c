"""The `igl` package (intrinsic-green-learning 0.14.1) as a subject.

The adapter renames tensors, sets the initial parameters and seeds the fit. All arithmetic is igl's.
"""

import importlib
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import greenfit
from greenfit.devices import vendor_of
from greenproof.oracles import baseline
from greenproof.oracles.step import Batch
from greenproof.problems import OUTPUTS, Problem
from greenproof.subjects import Branch, NotOffered, Tensors


def _module(name: str) -> Any:
    return importlib.import_module(f"igl.{name}")


_backends, _kernels, _solvers = map(_module, ("device", "core.kernel", "core.solver"))
_losses, _trainers = map(_module, ("core.loss", "core.trainer"))

_KERNEL_NAMES = {
    "anchors": "anchor_positions",
    "log_sigma": "log_sigma",
    "anchor_logits": "rank_importance",
    "scale_logits": "log_gamma",
}
_DECLINED = {
    "recovery.divergence": "it reports a divergence, and does not undo it",
    "fits.losses_and_predictions": "it draws batches and masks of its own",
}


def _their_name(name: str) -> str:
    part, _, rest = name.partition(".")
    if part == "kernel":
        return f"green.{_KERNEL_NAMES[rest]}"
    return {"encoder": f"encoder.net.{rest}", "readout": "source_weights"}.get(part, name)


def _branch_of(device: torch.device) -> str:
    return greenfit.select_backend(device).name


_guard = _solvers.full_precision_matmul


def _guard_on_the_emulator_too(device: torch.device) -> Any:
    """igl guards against TF32 only on the device type "cuda", which the emulator cannot take."""
    stands_for_cuda = vendor_of(device).emulated and _branch_of(device) == "cuda"
    return _guard(torch.device("cuda") if stands_for_cuda else device)


def _mind_the_emulator(device: torch.device) -> None:
    if vendor_of(device).emulated:
        _solvers.full_precision_matmul = _kernels.full_precision_matmul = _guard_on_the_emulator_too


def _backend(device: torch.device, branch: Branch) -> Any:
    if branch.mixed or branch.solver not in (None, "device"):
        raise NotOffered("its loop has one precision and one solver")
    name = _branch_of(device) if branch.backend == "native" else branch.backend
    if branch.backend == "generic" and _branch_of(device) != "cpu":
        raise NotOffered("it has no generic branch")
    if name == "cuda":
        return _backends.CudaBackend(tf32=branch.tf32)
    # On the CPU, the MPS backend is the way to its device branch.
    if name in ("mps", "generic"):
        return _backends.MpsBackend()
    return _backends.CpuBackend(threads=branch.threads)


class IglLearner:
    def __init__(self, problem: Problem, device: torch.device, branch: Branch) -> None:
        _mind_the_emulator(device)
        size, initial = problem.size, baseline.initial_parameters(problem)
        self.problem, self.device, self.backend = problem, device, _backend(device, branch)
        self.branch = branch
        with torch.random.fork_rng(devices=[]):
            self.module = _module("nn.module").IGLModule(
                size.features,
                size.latent_dim,
                OUTPUTS,
                n_anchors=size.anchors,
                n_scales=size.scales,
                operator=problem.operator,
                normalize="none",
            )
        initial["readout"] = torch.zeros(size.anchors, OUTPUTS)
        self.names = {name: _their_name(name) for name in initial}
        self.module.load_state_dict({self.names[name]: value for name, value in initial.items()})
        self.module.to(device).green.kernel_path = self.backend.kernel_path
        named = dict(self.module.named_parameters())
        self.parameters = {n: named[t] for n, t in self.names.items() if n != "readout"}

    def _trainer(self, **options: Any) -> Any:
        problem = self.problem
        config = _module("config").MatryoshkaConfig(
            epochs=problem.epochs,
            batch_size=problem.size.batch,
            inner_batch_size=problem.size.inner_batch,
            encoder_lr=problem.lr,
            source_l2=problem.l2,
            early_stop_patience=problem.patience,
            early_stop_min_epochs=0,
            cuda_graphs=self.branch.replay,
            torch_compile=self.branch.compile,
            **options,
        )
        classify = not problem.y.is_floating_point()
        loss = _losses.CrossEntropyLoss(n_classes=OUTPUTS) if classify else _losses.MSELoss()
        return _trainers.MatryoshkaTrainer(loss=loss, config=config, backend=self.backend)

    @cached_property
    def _optimizer(self) -> Any:
        parameters = self.parameters.values()
        return self.backend.make_optimizer(parameters, lr=self.problem.lr, weight_decay=None)

    def _renamed(self, tensors: Tensors) -> Tensors:
        return {name: tensors[theirs] for name, theirs in self.names.items()}

    def choices(self) -> dict[str, object]:
        return {"backend": self.backend.name, "kernel_path": self.backend.kernel_path}

    def state(self) -> Tensors:
        return self._renamed(self.module.state_dict())

    def snapshot(self) -> Tensors:
        return self._renamed(self.backend.snapshot(self.module))

    def predict(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.module(x.to(self.device))
        return outputs

    def gradients(self, batch: Batch) -> Tensors:
        x, y = self.problem.x.to(self.device), self.problem.y.to(self.device)
        loss = torch.zeros((), device=self.device)
        with self.backend.precision():
            self._trainer(grad_clip=0)._batch_step(
                module=self.module,
                backend=self.backend,
                optimizer=SimpleNamespace(zero_grad=self.module.zero_grad, step=lambda: None),
                params=list(self.parameters.values()),
                x_train=x,
                y_train=y,
                x_batch=x[batch.outer],
                y_batch=y[batch.outer],
                inner_idx=batch.inner,
                mask=batch.mask,
                loss_sum=loss,
                n_bad=torch.zeros((), dtype=torch.int64, device=self.device),
                extra_losses=(),
                **{"k": 0, "n_rows": 1, "epoch": 0, "batch_idx": 0},
            )
        return {"loss": loss} | {name: each.grad for name, each in self.parameters.items()}

    def update(self, gradients: Tensors) -> None:
        for name, parameter in self.parameters.items():
            parameter.grad = gradients[name]
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._trainer().config.grad_clip)
        self._optimizer.step()

    def fit(self, after_epoch: Callable[[], object] | None = None) -> Tensors:
        problem = self.problem
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(problem.seed)
            vendor_of(self.device).seed(problem.seed)
            history = self._trainer().fit(
                self.module,
                problem.x,
                problem.y,
                x_val=problem.held_x,
                y_val=problem.held_y,
                on_epoch=lambda _: after_epoch and after_epoch(),
            )
        return self.state() | {
            "train_loss": torch.tensor(history.train_loss, dtype=torch.float64),
            "validation_loss": torch.tensor(history.val_loss, dtype=torch.float64),
        }


def _bare_kernel(operator: str, inputs: Tensors) -> tuple[torch.nn.Module, Tensors]:
    anchors, latent_dim = inputs["anchors"].shape
    with torch.device("meta"):  # its own parameters are neither drawn nor used
        module = _kernels.GreenKernel(
            latent_dim, n_anchors=anchors, n_scales=len(inputs["scale_logits"]), operator=operator
        )
    return module, {them: inputs[us] for us, them in _KERNEL_NAMES.items()}


def kernel_module(operator: str, inputs: Tensors) -> torch.nn.Module:
    """For timing, which must not include the building of a module."""
    module, parameters = _bare_kernel(operator, inputs)
    module.load_state_dict(parameters, assign=True)
    return module


class Igl:
    name = "igl"

    def declines(self, check_id: str, device: torch.device) -> str | None:
        if check_id.startswith("precision.") and "tf32" in check_id.partition("[")[0]:
            return None if _branch_of(device) == "cuda" else "it minds TF32 on CUDA alone"
        return _DECLINED.get(check_id.partition("[")[0])

    def kernel(self, operator: str, inputs: Tensors, mask: Tensor, path: str) -> Tensor:
        z, (module, parameters) = inputs["z"], _bare_kernel(operator, inputs)
        _mind_the_emulator(z.device)
        options = {"gate_mask": mask, "path": path}
        phi: Tensor = torch.func.functional_call(module, parameters, z, options)
        return phi

    def solve(self, phi: Tensor, y: Tensor, l2: float, method: str) -> tuple[Tensor, Tensor]:
        if method == "lstsq":
            weights = _solvers.direct_solve_weights(phi, y, l2=l2)
            return weights, weights.isfinite().all()
        _mind_the_emulator(phi.device)
        weights, failed = getattr(_solvers, f"ridge_solve_{method}")(phi, y, l2=l2)
        return weights, ~failed

    def learner(self, problem: Problem, device: torch.device, branch: Branch) -> IglLearner:
        return IglLearner(problem, device, branch)
