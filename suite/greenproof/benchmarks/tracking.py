"""Figures that are counted or weighed, by name. A function gives none where it cannot tell."""

import math
import sys
import time
from collections.abc import Callable

import torch

from greenproof import problems
from greenproof.benchmarks import peer, workloads
from greenproof.benchmarks.plan import SOLVE_ROWS, USUAL_ANCHORS
from greenproof.census import Census, Event
from greenproof.oracles import readout
from greenproof.problems import SolveCase, SolveShape
from greenproof.subjects.reference import Greenfit, GreenfitLearner
from greenproof.target import Target, load_subject

Figures = dict[str, float]


def _conditioned(l2: str) -> SolveCase:
    shape = SolveShape(SOLVE_ROWS, USUAL_ANCHORS, problems.OUTPUTS, float(l2))
    return workloads.solve_case(shape)


def condition(target: Target, l2: str, _: str) -> Figures:
    return {"condition": workloads.expected_readout(*_conditioned(l2), refined=True).condition}


def error(target: Target, l2: str, solver: str) -> Figures:
    work = workloads.solving(target, _conditioned(l2), solver, Greenfit())
    found = work.judge().error if work else None
    return {} if found is None else {"error": found}


def _second_epoch(target: Target, size: str, subject: str, solver: str | None) -> list[Event]:
    if solver == "device" and not target.can.cholesky:
        return []
    problem = problems.fit_problem(size, 0, epochs=2)
    branch = workloads.device_branch(target, solver)
    learner = load_subject(subject).learner(problem, target.device, branch)
    with Census(target.device) as taken:
        learner.fit(taken.end_epoch)
    events: list[Event] = taken.epochs()[0]
    return events


def _steps(size: str) -> int:
    return math.ceil(problems.SIZES[size].rows / problems.SIZES[size].batch)


def transfers(target: Target, size: str, solver: str) -> Figures:
    events = _second_epoch(target, size, "greenfit", solver)
    return {"transfers": sum(e.kind in ("read", "upload") for e in events)} if events else {}


def ops(target: Target, size: str, solver: str) -> Figures:
    events = _second_epoch(target, size, "greenfit", solver)
    return {"ops": len(events) / _steps(size)} if events else {}


def beside_ops(target: Target, size: str, subject: str) -> Figures:
    events = _second_epoch(target, size, subject, None)
    computing = sum(not event.op.is_view for event in events)
    return {"ops": len(events) / _steps(size), "launches": computing / _steps(size)}


def _peak_bytes(target: Target) -> int | None:
    target.synchronize()
    if not (target.is_host or target.vendor.on_host):
        return target.vendor.peak_memory(target.device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _memory_of(work: Callable[[], object], target: Target) -> Figures:
    """Above the peak so far, so the process must have done nothing large yet."""
    before = _peak_bytes(target)
    work()
    after = _peak_bytes(target)
    return {} if before is None or after is None else {"memory": after - before}


def beside_memory(target: Target, size: str, subject: str, solver: str | None = None) -> Figures:
    branch = workloads.device_branch(target, solver)
    tiny, learner = (
        load_subject(subject).learner(problems.fit_problem(each, 0), target.device, branch)
        for each in ("tiny", size)
    )
    peer.one_epoch(tiny)  # what torch loads late belongs to the idle process
    return _memory_of(lambda: peer.one_epoch(learner), target)


def memory(target: Target, size: str, solver: str) -> Figures:
    return beside_memory(target, size, "greenfit", solver) if target.can.cholesky else {}


def final_solve(target: Target, rows: str, solver: str) -> Figures:
    """The large model's readout over many rows: seconds, bytes above the data, share of limit."""
    size = problems.SIZES["large"]._replace(rows=int(rows))
    # Drawn in float32 and in place, so that no temporary raises the peak beforehand.
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(size.rows, size.features, generator=generator)
    y = torch.randn(size.rows, problems.OUTPUTS, generator=generator).add_(x[:, : problems.OUTPUTS])
    problem = problems.Problem(size, x, y, x[:1], y[:1], seed=0)
    learner = GreenfitLearner(problem, target.device, workloads.device_branch(target, solver))
    trainer, model = learner.trainer, learner.model

    started = time.perf_counter()
    with torch.no_grad(), learner.backend.precision(target.device):
        figures = _memory_of(lambda: model.readout.copy_(trainer.final_solve().weights), target)
        figures["seconds"] = time.perf_counter() - started
        expected = readout.solve(model.features(x, path="fast"), y, problem.l2)
    figures["share"] = float((expected.error(model.readout) / expected.allowed).max())
    return {f"final_solve {name}": value for name, value in figures.items()}
