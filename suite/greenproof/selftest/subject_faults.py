"""Mistakes that an implementation of the workload could make, patched into greenfit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import greenfit
from greenfit import convergence, precision, solvers, step_accuracy, training
from greenfit.backends import BaseBackend, cuda
from greenfit.fast_path import FastPath
from greenfit.normal_equations import Factor
from greenfit.replay import CapturedStep, Replayer
from greenfit.trainer import Trainer
from greenproof.numerics import tf32


def _replace(owner: object, name: str, value: object) -> None:
    mock.patch.object(owner, name, value).start()


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Calls go to around(original, *arguments)."""
    original = getattr(owner, name)
    _replace(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def read_per_batch() -> None:
    _wrap(Trainer, "update", lambda update, self: (norm := update(self), norm.item())[0])


def upload_per_batch() -> None:
    def backward(original: Any, self: Trainer, batch: Any) -> Any:
        mask = torch.tensor([1.0] * len(batch.mask), device=batch.mask.device) * batch.mask
        return original(self, batch._replace(mask=mask))

    _wrap(Trainer, "backward", backward)


def read_without_waiting() -> None:
    _replace(BaseBackend, "read", lambda self, values: values.to("cpu", non_blocking=True).tolist())


def snapshot_on_the_host() -> None:
    _replace(BaseBackend, "snapshot", greenfit.CpuBackend.snapshot)


def snapshot_aliases() -> None:
    _replace(BaseBackend, "snapshot", lambda self, model: model.state_dict())


def float64_on_mps() -> None:
    _wrap(
        greenfit.MpsBackend,
        "choices",
        lambda choices, *args: replace(choices(*args), accumulator=torch.float64),
    )


def tf32_in_the_gram() -> None:
    _replace(solvers, "full_precision", lambda device: nullcontext())


def tf32_in_the_backward_pass() -> None:
    def gradients(original: Any, *args: Any) -> Any:
        with precision.matmul_precision(tf32=True):
            return original(*args)

    _wrap(FastPath, "gradients", gradients)


def no_refinement() -> None:
    _replace(Factor, "correction", lambda self, weights, slope, l2: 0 * weights)


def unconverged_solve_reported_as_good() -> None:
    _replace(step_accuracy, "TOLERANCE", 1e6)


def one_off_solve_does_not_iterate() -> None:
    _replace(convergence, "TOLERANCE", 1e30)


def _cuda_precision(*, on_exit: bool, on_error: bool, old_flag: bool = False) -> None:
    @contextmanager
    def careless(**options: bool) -> Iterator[None]:
        if old_flag:
            _ = torch.backends.cuda.matmul.allow_tf32
        context = precision.matmul_precision(**options)
        restore = on_error
        try:
            with context:
                yield
            restore = on_exit
        finally:
            if not restore and not tf32.is_allowed():
                torch.backends.cuda.matmul.allow_tf32 = options["tf32"]

    _replace(cuda, "matmul_precision", careless)


def tf32_left_on() -> None:
    _cuda_precision(on_exit=False, on_error=False)


def tf32_left_on_after_an_exception() -> None:
    _cuda_precision(on_exit=True, on_error=False)


def reads_the_old_flag() -> None:
    _cuda_precision(on_exit=True, on_error=True, old_flag=True)


def thread_cap_left_after_an_exception() -> None:
    @contextmanager
    def capped(self: greenfit.CpuBackend, device: torch.device) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads or before)
        with precision.matmul_precision(tf32=False):
            yield
        torch.set_num_threads(before)

    _replace(greenfit.CpuBackend, "precision", capped)


def _change_solver(name: str, change: Callable[[solvers.Readout], solvers.Readout]) -> None:
    solve = solvers.SOLVERS[name]
    solvers.SOLVERS[name] = lambda phi, y, l2: change(solve(phi, y, l2))


def failed_solve_reported_as_good() -> None:
    _change_solver("device", lambda readout: readout._replace(ok=torch.ones_like(readout.ok)))


def final_solve_misses_rows() -> None:
    def solve(original: Any, self: Trainer) -> Any:
        if not self.data.x.is_cpu:
            self.data = self.data.take(torch.arange(len(self.data) - 8).to(self.model.device))
        return original(self)

    _wrap(Trainer, "final_solve", solve)


def stale_input() -> None:
    """Only after the first replay, which greenfit checks for itself."""
    _wrap(CapturedStep, "load", lambda load, self, batch: self.is_checked or load(self, batch))


def frozen_scalar() -> None:
    _wrap(Replayer, "load_rates", lambda load, self: self.captured or load(self))


def overwritten_output() -> None:
    _replace(CapturedStep, "result", lambda self: self.outputs)


def one_ulp_on_the_cpu() -> None:
    def nudge(readout: solvers.Readout) -> solvers.Readout:
        readout.weights[0, 0] = readout.weights[0, 0].nextafter(torch.tensor(torch.inf))
        return readout

    _change_solver("lstsq", nudge)


def extra_random_draw() -> None:
    def draw(original: Any, random: Any, model: greenfit.Model, *sizes: int) -> Any:
        if model.bias.is_cpu:
            random.uniform()
        return original(random, model, *sizes)

    _wrap(training, "draw_batches", draw)


def default_lstsq_driver() -> None:
    _wrap(torch.linalg, "lstsq", lambda lstsq, a, b, **_: lstsq(a, b))
