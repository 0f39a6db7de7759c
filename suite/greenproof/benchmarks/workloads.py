"""The work that is timed. A function gives None for a variant that the device does not have."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import greenfit
from greenfit.precision import full_precision
from greenproof import problems
from greenproof.benchmarks.plan import COMPILED, RIDGES, SOLVE_ROWS, USUAL_ANCHORS
from greenproof.device.under_test import DeviceUnderTest
from greenproof.limits import budgets, workload
from greenproof.numerics import measure
from greenproof.oracles import kernel as kernel_oracle
from greenproof.oracles import readout
from greenproof.problems import KernelCase, KernelShape, SolveCase, SolveShape
from greenproof.subjects import Subject, Tensors
from greenproof.subjects.reference import Greenfit

Result = TypeVar("Result")

_JUDGED_ROWS = 32  # of Φ; the kernel's oracle is far too large for all of them
_QUEUED_SOLVES = 4
_BALLAST_SIDES = (256, 512, 1024, 2048, 4096, 8192)


class Answer(NamedTuple):
    right: bool
    error: float | None = None  # of predictions, relative
    bits: str | None = None


class Work(NamedTuple):
    run: Callable[[], object]
    judge: Callable[[], Answer]  # does the work once
    seconds: Callable[[], float] | None = None  # for work that times a part of itself
    within: Callable[[], AbstractContextManager[object]] = nullcontext  # around the timed calls


def timed(work: Callable[[], object], dut: DeviceUnderTest, calls: int = 1) -> float:
    """Wall seconds per call, from an empty queue until it is empty again."""
    dut.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        result = work()  # kept alive, or a tracing runtime would drop the work
        dut.end_step()
    dut.synchronize()
    elapsed = time.perf_counter() - started
    del result
    return elapsed / calls


# Variants, and the figures of accuracy, share their inputs and their oracle.
solve_case = lru_cache(len(RIDGES))(partial(problems.solve_case, seed=0))
expected_readout = lru_cache(len(RIDGES))(readout.solve)


def has_solver(dut: DeviceUnderTest, solver: str | None) -> bool:
    if solver == "device64":  # which an earlier commit's greenfit lacks
        return getattr(dut.can, "cholesky64", False)
    return solver != "device" or dut.can.cholesky


def solving(dut: DeviceUnderTest, case: SolveCase, solver: str, subject: Subject) -> Work | None:
    if not has_solver(dut, solver):
        return None
    phi, y = case.phi.to(dut.device), case.y.to(dut.device)
    run = partial(subject.solve, phi, y, case.l2, solver)

    def judge() -> Answer:
        expected = expected_readout(*case, refined=isinstance(subject, Greenfit))
        weights, ok = run()
        right = bool((expected.error(weights) <= expected.allowed).all())
        if not ok.cpu():  # a cautious flag is no fault, if the weights are right
            rows, anchors = case.phi.shape
            right &= workload.may_refuse_in_a_step(rows, anchors, expected.condition, case.l2)
        return Answer(right, expected.prediction_error(weights))

    return Work(run, judge)


def solve(dut: DeviceUnderTest, anchors: str, solver: str) -> Work | None:
    shape = SolveShape(SOLVE_ROWS, int(anchors), problems.OUTPUTS)
    return solving(dut, solve_case(shape), solver, Greenfit())


def targets(dut: DeviceUnderTest, count: str, solver: str) -> Work | None:
    shape = SolveShape(SOLVE_ROWS, USUAL_ANCHORS, int(count))
    return solving(dut, solve_case(shape), solver, Greenfit())


def factorise(dut: DeviceUnderTest, anchors: str, solver: str) -> Work | None:
    """From a matrix on the device to its factor there."""
    if not has_solver(dut, solver):
        return None
    phi, _, l2 = solve_case(SolveShape(2 * int(anchors), int(anchors), 1))
    gram = phi.T @ phi
    matrix = (gram + l2 * gram.diagonal().mean() * torch.eye(len(gram))).to(dut.device)

    def run() -> Tensor:
        with full_precision(dut.device):
            placed = matrix.cpu() if solver == "hybrid" else matrix
            lower: Tensor = torch.linalg.cholesky_ex(
                placed if solver == "device" else placed.double()
            ).L
        return lower.float().to(dut.device)

    def judge() -> Answer:
        lower = measure.on_host(run())
        allowed = budgets.U * (budgets.ELIMINATION + len(lower)) * (lower.abs() @ lower.abs().T)
        return Answer(measure.compare("LLᵀ", matrix, lower @ lower.T, allowed).within)

    return Work(run, judge)


def ballast(dut: DeviceUnderTest, seconds: float) -> Tensor:
    """A matrix whose square keeps the device busy for that long."""
    for side in _BALLAST_SIDES:
        matrix = torch.ones(side, side, device=dut.device)
        if min(timed(partial(torch.mm, matrix, matrix), dut) for _ in range(3)) > seconds:
            break
    return matrix


@lru_cache(1)
def _ballast(dut: DeviceUnderTest) -> Tensor:
    """A matrix whose square keeps the device busy for longer than the host takes over the solves.

    Small solves alone would leave a fast GPU's queue empty, as launching them is the slower part.
    """
    solved = solve(dut, "64", "device")
    assert solved
    return ballast(dut, 2 * _QUEUED_SOLVES * min(timed(solved.run, dut) for _ in range(3)))


def read(dut: DeviceUnderTest, queue: str, host: str) -> Work | None:
    """One scalar, read or not: from an idle device, or behind a long product and before solves."""
    solved = solve(dut, "64", "device")
    if dut.is_host or not solved:
        return None
    ones = torch.ones(8, device=dut.device)
    matrices, solves = ([_ballast(dut)], _QUEUED_SOLVES) if queue == "full" else ([], 0)

    def run() -> tuple[Tensor, object]:
        before, total = [matrix @ matrix for matrix in matrices], ones.sum()
        dut.end_step()
        total = total.cpu() if host == "read" else total
        return total, (before, [solved.run() for _ in range(solves)])

    return Work(run, lambda: Answer(float(run()[0].cpu()) == len(ones) and solved.judge().right))


def _our_kernel(operator: str, inputs: Tensors) -> torch.nn.Module:
    anchors, latent_dim = inputs["anchors"].shape
    scales = len(inputs["scale_logits"])
    module = greenfit.GreenKernel(latent_dim, n_anchors=anchors, n_scales=scales, operator=operator)
    module.load_state_dict({name: value for name, value in inputs.items() if name != "z"})
    return module


def kernel_work(
    dut: DeviceUnderTest,
    size: str,
    path: str,
    *,
    backward: bool,
    operator: str = "gaussian",
    build: Callable[[str, Tensors], torch.nn.Module] = _our_kernel,
) -> Work | None:
    """Φ for an inner batch, and with `backward` the gradient of each input."""
    if path == COMPILED and not can_compile(dut):
        return None
    of = problems.SIZES[size]
    shape = KernelShape(of.inner_batch, of.anchors, of.scales, of.latent_dim)
    case = problems.kernel_case(operator, shape, 0)
    module = build(operator, case.inputs).to(dut.device)
    z = case.inputs["z"].to(dut.device, copy=True).requires_grad_(backward)
    upstream = case.upstream.to(dut.device)

    def run(upstream: Tensor = upstream) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(backward):
            phi = module(z, path=path)
            inputs = z, *module.parameters()
            return phi, *(torch.autograd.grad(phi, inputs, upstream) if backward else ())

    def judge() -> Answer:
        rows = torch.linspace(0, len(upstream) - 1, _JUDGED_ROWS).long().unique()
        inputs = case.inputs | {"z": case.inputs["z"][rows]}
        few: KernelCase = replace(case, inputs=inputs, upstream=case.upstream[rows])
        expected = kernel_oracle.expectations(few)
        # With no gradient for the other rows, the parameters' are those of the judged ones.
        is_judged = torch.isin(torch.arange(len(upstream)), rows)[:, None]
        values = [each.cpu() for each in run((case.upstream * is_judged).to(dut.device))]
        found = dict(zip(("phi", "z"), (each[rows] for each in values[:2]), strict=False))
        if isinstance(module, greenfit.GreenKernel):  # a peer has parameters of its own
            found |= zip(dict(module.named_parameters()), values[2:], strict=False)
        return Answer(all(measure.compare(n, v, *expected[n]).within for n, v in found.items()))

    return Work(run, judge)


kernel = partial(kernel_work, backward=False)
kernel_backward = partial(kernel_work, backward=True)


def can_compile(dut: DeviceUnderTest) -> bool:
    from greenfit import compiler  # which an earlier commit's greenfit lacks

    return not compiler.obstacle(dut.device)


def compiled_kernel(dut: DeviceUnderTest, operator: str, path: str) -> Work | None:
    """With its gradients, at the medium size."""
    return kernel_work(dut, "medium", path, backward=True, operator=operator)


def can_replay(dut: DeviceUnderTest) -> bool:
    has_replay = hasattr(dut.vendor, "graph_obstacle")  # which an earlier commit's greenfit lacks
    return has_replay and dut.backend == "cuda" and not dut.vendor.graph_obstacle(dut.device)


def replayed(dut: DeviceUnderTest, work: Callable[[], Result]) -> Callable[[], Result]:
    """The same work from a graph. Each call overwrites the result of the one before."""
    graph = dut.vendor.graph(dut.device)
    with graph.warming_up():
        work()
    with graph.capturing():
        result = work()
    return lambda: (graph.replay(), result)[1]  # type: ignore[func-returns-value]
