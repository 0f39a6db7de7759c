"""Runs each solver on the problem: once for its errors, and then in turns for its times."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import ROUND_CEILING, Context
from functools import partial

from torch import Tensor

import greenfit
from greenfit import solvers
from greenfit.devices.vendor import describe
from greenproof.advise import inputs
from greenproof.advise.findings import Findings, Interval, Solver
from greenproof.advise.oracle import Oracle
from greenproof.benchmarks import load, plan, workloads
from greenproof.capture.call import HOST
from greenproof.device.under_test import DeviceUnderTest
from greenproof.records.timings import REPLAYED, TimedCase, with_interval
from greenproof.support.errors import CommandError
from greenproof.support.text import note, printable

SolverCall = Callable[[], object]
StepSolve = Callable[[], solvers.Readout]

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 6, 200, 2.0
_STEP_ELEMENTS = 2**23  # of Φ, in a step's inner batch
_LSTSQ_ELEMENTS = 2**25  # past this it is not tried, as it copies Φ twice
_SQUARES = 12  # R × R float64 matrices that exist at once
_WORKING_BYTES = 300 * 10**6


def require_memory(
    dut: DeviceUnderTest, rows: int, anchors: int, targets: int, data_bytes: int
) -> None:
    needed = data_bytes + 8 * rows * targets + 8 * _SQUARES * anchors * (anchors + targets)
    for name, place in {"the host": HOST, dut.vendor.name: dut.device}.items():
        memory = greenfit.devices.vendor_of(place).memory(place)
        if memory and needed + _WORKING_BYTES > memory[0]:
            raise CommandError(
                f"{rows:,} rows of {anchors:,} anchors need {(needed + _WORKING_BYTES) / 1e9:,.1f} "
                f"GB, and {name} has {memory[0] / 1e9:.1f} GB free. Take fewer rows or anchors."
            )


def _in_turns(works: Mapping[str, SolverCall], dut: DeviceUnderTest) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in works}
    deadline = time.monotonic() + _SECONDS
    for number in range(_MOST_ROUNDS):
        if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
            break
        for name, work in works.items():
            seconds[name].append(workloads.timed(work, dut))
    return seconds


def _behind_a_queue(
    works: Mapping[str, SolverCall], dut: DeviceUnderTest
) -> dict[str, list[float]]:
    """What each adds to a long product that is queued before it. The CPU has no queue."""
    if dut.is_host or not works:
        return _in_turns(works, dut)
    longest = max(min(workloads.timed(work, dut) for _ in range(2)) for work in works.values())
    matrix = workloads.ballast(dut, 2 * longest)

    def behind(work: SolverCall) -> object:
        product = matrix @ matrix
        dut.end_step()
        return product, work()

    works = {**works, "nothing": lambda: None}
    seconds = _in_turns({name: partial(behind, work) for name, work in works.items()}, dut)
    alone = seconds.pop("nothing")
    return {
        name: [max(both - product, 1e-9) for both, product in zip(each, alone, strict=True)]
        for name, each in seconds.items()
    }


def _interval(seconds: list[float] | None) -> Interval | None:
    found = with_interval(seconds) if seconds else None
    return found and Interval(*(float(f"{each:.4g}") for each in found))


def _obstacle(name: str, dut: DeviceUnderTest, phi: Tensor) -> str | None:
    if name == "lstsq" and phi.numel() > _LSTSQ_ELEMENTS:
        return "not tried, as it copies Φ twice"
    return None if workloads.has_solver(dut, name) else "the device lacks what it needs"


def _placed(tensor: Tensor, dut: DeviceUnderTest) -> Tensor:
    """Float64 stays so wherever it can, as it would in the user's own call."""
    return (tensor if dut.can.float64 == "real" else tensor.float()).to(dut.device)


def _rounded_up(error: float) -> float:
    """To two digits, and never across a limit that it exceeds."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal_from_float(error))


def _step_error(step: StepSolve, oracle: Oracle | None) -> float | None:
    """None if the step's flag is false, or if its rows have no one solution."""
    weights, ok = step()
    return _rounded_up(oracle.errors(weights)[0]) if oracle and ok.cpu() else None


def _replayed(
    solver: Solver, step: StepSolve, dut: DeviceUnderTest, oracle: Oracle | None
) -> dict[str, StepSolve]:
    """A fit would replay it, so the replay's error counts too. Where none works, a fit launches."""
    try:
        error = _step_error(replay := workloads.replayed(dut, step), oracle)
    except RuntimeError as failure:
        note(printable(f"Note: no graph is replayed ({describe(failure):.200})."))
        return {}
    if error is None:
        note("Note: from a graph, the on-device solve does not converge.")
        return {}
    solver.step_error = max(error, solver.step_error or 0)
    return {REPLAYED: replay}


def run(dut: DeviceUnderTest, phi: Tensor, y: Tensor, l2: float, *, is_drawn: bool) -> Findings:
    note("Solving in float64 on the host, for reference")
    oracle, meter = Oracle(phi, y, l2), load.Meter()
    step_rows = min(len(phi), max(_STEP_ELEMENTS // phi.shape[1], phi.shape[1]))
    step_oracle = oracle if step_rows == len(phi) else None
    with suppress(CommandError):  # fewer rows may be singular
        step_oracle = step_oracle or Oracle(phi[:step_rows], y[:step_rows], l2)
    phi, y = _placed(phi, dut), _placed(y, dut)
    batch = phi[:step_rows].float(), y[:step_rows].float()
    found = {name: Solver(name, _obstacle(name, dut, phi)) for name in plan.SOLVERS}
    alone: dict[str, SolverCall] = {}
    in_a_step: dict[str, StepSolve] = {}
    note("Trying each solver")
    for name, solver in found.items():
        if solver.obstacle:
            continue
        once = partial(greenfit.solve, phi, y, l2=l2, method=name)
        step = partial(solvers.SOLVERS[name], *batch, l2)
        try:
            errors = oracle.errors(once())
            solver.step_error = _step_error(step, step_oracle)
        except greenfit.SolveError:
            solver.obstacle = "it refuses this problem"
        except Exception as error:
            solver.obstacle = printable(f"it failed with {describe(error):.200}")
        else:
            solver.weight_error, solver.prediction_error = map(_rounded_up, errors)
            solver.converges_in_a_step = solver.step_error is not None
            alone[name] = once
            in_a_step |= {name: step} if solver.converges_in_a_step else {}
    if "device" in in_a_step and workloads.can_replay(dut):
        in_a_step |= _replayed(found["device"], in_a_step["device"], dut, step_oracle)
    steps = TimedCase("step", "", {})
    if not dut.vendor.emulated:
        times = _in_turns(alone, dut), _behind_a_queue(in_a_step, dut)
        for name, solver in found.items():
            solver.alone, solver.behind_a_queue = (_interval(each.get(name)) for each in times)
        found["device"].replayed, steps.seconds = _interval(times[1].get(REPLAYED)), times[1]
    return Findings(
        device=dut.description(),
        rows=len(phi),
        anchors=phi.shape[1],
        targets=y.shape[1],
        l2=l2,
        is_drawn=is_drawn,
        condition=float(f"{oracle.condition:.3g}"),
        step_rows=step_rows,
        others=meter.share_of_others(),
        solvers=list(found.values()),
        ratio=steps.ratio("hybrid", steps.on_device),
    )


def of_files(
    dut: DeviceUnderTest, phi: inputs.ArrayOrTensor, y: inputs.ArrayOrTensor, l2: float
) -> Findings:
    data_bytes = inputs.bytes_needed(phi) + inputs.bytes_needed(y)
    require_memory(dut, len(phi), phi.shape[1], y.shape[1], data_bytes)
    targets = inputs.as_floats("--y", y)
    return run(dut, inputs.as_floats("--phi", phi), targets, l2, is_drawn=False)


def of_sizes(dut: DeviceUnderTest, rows: int, anchors: int, targets: int, l2: float) -> Findings:
    require_memory(dut, rows, anchors, targets, 4 * rows * (anchors + targets))
    return run(dut, *inputs.drawn(rows, anchors, targets), l2, is_drawn=True)
