"""Times a training step on CUDA: eager and compiled, each as launched and replayed from a graph.

A step has static shapes and reads nothing on the host, so it can be captured whole, with its
optimizer. Each replay is first checked against the same steps as launched.
"""

import statistics
import sys
import time

import torch
from torch import Tensor

import greenfit
from greenfit.data import Batch, Dataset
from greenfit.trainer import Trainer
from greenproof import problems
from greenproof.records.specification import Size

WARM_UP, STEPS, ROUNDS = 3, 100, 7


class Stepper:
    """Calling it takes one step on a batch, and returns the loss."""

    def __init__(self, problem: problems.Problem, *, compile: bool, replay: bool) -> None:
        size = problem.size
        model = greenfit.Model(
            size.features,
            size.latent_dim,
            problems.OUTPUTS,
            n_anchors=size.anchors,
            n_scales=size.scales,
        ).cuda()
        data, backend = (
            Dataset.for_model(model, problem.x, problem.y),
            greenfit.CudaBackend(compile=compile),
        )
        self.trainer = Trainer(model, data, backend, lr=1e-4, l2=problem.l2)
        self.trainer.optimizer.param_groups[0]["capturable"] = True
        self.static, side = batches(size, 1)[0], torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(WARM_UP):
                self.launch(self.static)
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph() if replay else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.loss = self.launch(self.static)

    def launch(self, batch: Batch) -> Tensor:
        with self.trainer.backend.precision(self.trainer.model.device):
            loss = self.trainer.backward(batch).loss
            self.trainer.update()
        return loss

    def __call__(self, batch: Batch) -> Tensor:
        if not self.graph:
            return self.launch(batch)
        for target, source in zip(self.static, batch, strict=True):
            if target is not None and source is not None:
                target.copy_(source)
        self.graph.replay()
        return self.loss.clone()


def batches(size: Size, count: int) -> list[Batch]:
    random = torch.Generator().manual_seed(0)

    def rows(number: int) -> Tensor:
        return torch.randperm(size.rows, generator=random)[:number].cuda()

    mask = torch.ones(size.latent_dim, device="cuda")
    return [Batch(rows(size.batch), rows(size.inner_batch), mask.clone()) for _ in range(count)]


def milliseconds(step: Stepper, work: list[Batch]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for batch in work:
        step(batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / len(work) * 1e3


def measure(name: str) -> None:
    problem = problems.fit_problem(name, 0)
    work, steps = batches(problem.size, STEPS), dict[str, Stepper]()
    for compile, label in ((False, "eager"), (True, "compiled")):
        pair = [Stepper(problem, compile=compile, replay=replay) for replay in (False, True)]
        launched, replayed = (torch.stack([step(batch) for batch in work[:5]]) for step in pair)
        torch.testing.assert_close(replayed, launched, rtol=1e-4, atol=0)
        steps |= {label: pair[0], f"{label}, replayed": pair[1]}
    rounds = [[milliseconds(step, work) for step in steps.values()] for _ in range(ROUNDS)]
    for label, times in zip(steps, zip(*rounds, strict=True), strict=True):
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name}, {label}: {statistics.median(times):.2f} ms a step ({spread})", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device; `greenproof doctor` says why there is none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in sys.argv[1:] or ("medium", "large"):
        measure(name)
