"""Figures that are counted or weighed, by name. A function gives none where it cannot tell."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

import greenfit
from greenproof import problems
from greenproof.benchmarks import fits, peer, workloads
from greenproof.benchmarks.plan import SOLVE_ROWS, USUAL_ANCHORS
from greenproof.capture.census import Census, Event
from greenproof.device.under_test import DeviceUnderTest
from greenproof.oracles import readout
from greenproof.problems import SolveCase, SolveShape
from greenproof.subjects.loading import load_subject
from greenproof.subjects.reference import Greenfit, GreenfitLearner

Figures = dict[str, float]


def _conditioned(l2: str) -> SolveCase:
    shape = SolveShape(SOLVE_ROWS, USUAL_ANCHORS, problems.OUTPUTS, float(l2))
    return workloads.solve_case(shape)


def condition(dut: DeviceUnderTest, l2: str, _: str) -> Figures:
    return {"condition": workloads.expected_readout(*_conditioned(l2), refined=True).condition}


def error(dut: DeviceUnderTest, l2: str, solver: str) -> Figures:
    work = workloads.solving(dut, _conditioned(l2), solver, Greenfit())
    found = work.judge().error if work else None
    return {} if found is None else {"error": found}


def _weights(dut: DeviceUnderTest, l2: str, solver: str, kind: str) -> Figures:
    """Their relative error for the worst target, or a refusal."""
    if not workloads.has_solver(dut, solver):
        return {}
    case = _conditioned(l2)
    phi, y, weights = case.phi.to(dut.device), case.y.to(dut.device), None
    if kind == "step":
        found, ok = Greenfit().solve(phi, y, case.l2, solver)
        weights = found if ok.cpu() else None
    else:
        with suppress(greenfit.SolveError):
            weights = greenfit.solve(phi, y, l2=case.l2, method=solver)
    if weights is None:
        return {f"{kind}_refusal": 1}
    errors = workloads.expected_readout(*case, refined=True).weight_error(weights)
    return {f"{kind}_error": float(errors.max())}


step_error = partial(_weights, kind="step")
solve_error = partial(_weights, kind="solve")


def _second_epoch(dut: DeviceUnderTest, size: str, subject: str, solver: str | None) -> list[Event]:
    if not workloads.has_solver(dut, solver):
        return []
    problem = problems.fit_problem(size, 0, epochs=2)
    branch = fits.device_branch(dut, solver)
    learner = load_subject(subject).learner(problem, dut.device, branch)
    with Census(dut.device) as taken:
        learner.fit(taken.end_epoch)
    events: list[Event] = taken.epochs()[0]
    return events


def transfers(dut: DeviceUnderTest, size: str, solver: str) -> Figures:
    events = _second_epoch(dut, size, "greenfit", solver)
    return {"transfers": sum(e.kind in ("read", "upload") for e in events)} if events else {}


def ops(dut: DeviceUnderTest, size: str, solver: str) -> Figures:
    events = _second_epoch(dut, size, "greenfit", solver)
    return {"ops": len(events) / problems.SIZES[size].steps} if events else {}


def beside_ops(dut: DeviceUnderTest, size: str, subject: str) -> Figures:
    events = _second_epoch(dut, size, subject, None)
    computing = sum(not event.op.is_view for event in events)
    return {
        "ops": len(events) / problems.SIZES[size].steps,
        "launches": computing / problems.SIZES[size].steps,
    }


def _peak_bytes(dut: DeviceUnderTest) -> int | None:
    dut.synchronize()
    if not (dut.is_host or dut.vendor.on_host):
        return dut.vendor.peak_memory(dut.device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _memory_of(work: Callable[[], object], dut: DeviceUnderTest) -> Figures:
    """Above the peak so far, so the process must have done nothing large yet."""
    before = _peak_bytes(dut)
    work()
    after = _peak_bytes(dut)
    return {} if before is None or after is None else {"memory": after - before}


def beside_memory(
    dut: DeviceUnderTest, size: str, subject: str, solver: str | None = None
) -> Figures:
    branch = fits.device_branch(dut, solver)
    tiny, learner = (
        load_subject(subject).learner(problems.fit_problem(each, 0), dut.device, branch)
        for each in ("tiny", size)
    )
    peer.one_epoch(tiny)  # what torch loads late belongs to the idle process
    return _memory_of(lambda: peer.one_epoch(learner), dut)


def memory(dut: DeviceUnderTest, size: str, solver: str) -> Figures:
    return beside_memory(dut, size, "greenfit", solver) if dut.can.cholesky else {}


def final_solve(dut: DeviceUnderTest, rows: str, solver: str) -> Figures:
    """The large model's readout over many rows: seconds, bytes above the data, share of limit."""
    size = problems.SIZES["large"]._replace(rows=int(rows))
    # Drawn in float32 and in place, so that no temporary raises the peak beforehand.
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(size.rows, size.features, generator=generator)
    y = torch.randn(size.rows, problems.OUTPUTS, generator=generator).add_(x[:, : problems.OUTPUTS])
    problem = problems.Problem(size, x, y, x[:1], y[:1], seed=0)
    learner = GreenfitLearner(problem, dut.device, fits.device_branch(dut, solver))
    trainer, model = learner.trainer, learner.model

    started = time.perf_counter()
    with torch.no_grad(), learner.backend.precision(dut.device):
        figures = _memory_of(lambda: model.readout.copy_(trainer.final_solve().weights), dut)
        figures["seconds"] = time.perf_counter() - started
        expected = readout.solve(model.features(x, path="fast"), y, problem.l2)
    figures["share"] = float((expected.error(model.readout) / expected.allowed).max())
    return {f"final_solve {name}": value for name, value in figures.items()}
