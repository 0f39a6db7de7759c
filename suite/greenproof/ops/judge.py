"""Judges an op of the core workload by its hand-written rule, against float64 on the host."""

import math
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor

from greenproof.numerics import limits, measure
from greenproof.numerics.measure import Measurement
from greenproof.numerics.torch_defaults import without_modes
from greenproof.ops import rules
from greenproof.ops.call import Call, base_name

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Evidence:
    """One judged output, with all that a reproducer needs."""

    call: Call  # on the host, as it was before it ran
    measurement: Measurement
    output: int = 0
    expected: Tensor | None = None
    allowed: Tensor | None = None
    repeats: int = 1  # how many calls it took to see this
    wrong: Tensor | None = None  # which elements are outside the limit
    culprit: str | None = None  # the op to blame, if that is not the call's own


def _is_subnormal(tensor: Tensor) -> Tensor:
    return (tensor != 0) & (tensor.double().abs() < torch.finfo(tensor.dtype).tiny)


def flushed(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    return tensor.masked_fill(_is_subnormal(tensor), 0)


def _widened(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _budgets(call: Call, results: list[Tensor]) -> list[Tensor | None]:
    rule = rules.RULES[base_name(call.op)]
    options = {name: value for name, value in call.kwargs.items() if name != "out"}
    if "_foreach_" in str(call.op):
        return [
            rule(result, *(each[i] if isinstance(each, list) else each for each in call.args))
            for i, result in enumerate(results)
        ]
    budgets = rule(results[0] if len(results) == 1 else results, *call.args, **options)
    return budgets if isinstance(budgets, list) else [budgets]


def _roundoff(call: Call, output: Tensor) -> torch.dtype:
    """The coarsest type that the op touches."""
    floats = [each.dtype for each in (*call.tensors, output) if each.is_floating_point()]
    return max(floats, key=limits.unit_roundoff, default=torch.float32)


def expectations(
    call: Call, outputs: list[Tensor], *, may_flush: bool
) -> list[tuple[Tensor, Tensor | None]]:
    """Each output's right value and allowed error; None where any value will do."""
    name = base_name(call.op)
    exact = name not in rules.RULES or not outputs[0].is_floating_point()
    summed, gain = None, torch.ones((), dtype=torch.float64)
    if exact:
        results = call.map(torch.clone, HOST).run_oracle()
        budgets: list[Tensor | None] = [None if name in rules.UNINITIALISED else torch.zeros(())]
        budgets *= len(results)
    else:
        wide = call.map(_widened, HOST)
        if name in rules.UNDERFLOW_GAINS:
            gain = rules.UNDERFLOW_GAINS[name](*wide.args)
        results = wide.map(torch.clone, HOST).run_oracle() if wide.written else wide.run_oracle()
        budgets = _budgets(wide, results)
        if name in ("mm", "addmm", "linear", "sum") and outputs[0].element_size() == 2:
            summed = wide.map(torch.abs, HOST).run_oracle()[0]

    found: list[tuple[Tensor, Tensor | None]] = []
    # The last output stands in for any that the device left out, which the caller then counts.
    for result, budget, output in zip(
        results, budgets, chain(outputs, repeat(outputs[-1])), strict=False
    ):
        if budget is not None and result.is_floating_point():
            kind = torch.finfo(dtype := _roundoff(call, output))
            budget = limits.op_error(budget.double(), dtype, summed)
            if not exact:  # an intermediate may underflow
                budget = budget + gain * kind.tiny * (1 if may_flush else 2 * kind.eps)
        found.append((result, budget))
    return found


def _with_flushed_inputs(call: Call, outputs: list[Tensor], index: int) -> Tensor:
    return expectations(call.map(flushed, HOST), outputs, may_flush=True)[index][0]


def _shares(actual: Tensor, expected: Tensor, allowed: Tensor, *, exact: bool) -> Tensor:
    share = measure.shares(actual, expected, allowed)
    if np.isfinite(expected.numpy(force=True)).all():
        return share
    # Split products and reordered sums may swap an infinity and NaN, and never give a number.
    agrees = actual.isnan() & expected.isnan()
    if not exact:
        agrees |= (actual.isnan() | expected.isnan()) & ~actual.isfinite() & ~expected.isfinite()
    return share.masked_fill_(agrees, 0)


def _wrong_form(call: Call, index: int, actual: Tensor, expected: Tensor) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, expected {list(expected.shape)}"
    dtypes = {expected.dtype}
    if base_name(call.op) in rules.RULES and expected.is_floating_point():
        # Beside its first output, an op may keep statistics in float32.
        dtypes = {each.dtype for each in call.tensors} | ({torch.float32} if index else set())
    return None if actual.dtype in dtypes else f"has type {actual.dtype}"


@without_modes()
def judge(call: Call, outputs: list[Tensor], *, may_flush: bool = True) -> Evidence:
    """The worst output of `call`. Both hold host tensors.

    With `may_flush`, a subnormal input or result may count as zero.
    """
    name, label = base_name(call.op), str(call)
    exact = name in rules.EXACT
    limited = expectations(call, outputs, may_flush=may_flush) if outputs else []
    if not outputs or len(outputs) != len(limited):
        return Evidence(call, Measurement(math.inf, 1, f"{call} gives {len(outputs)} outputs"))
    evidence = [Evidence(call, Measurement(0, 1, f"{label} has the right form"))]
    for index, (output, (expected, allowed)) in enumerate(zip(outputs, limited, strict=True)):
        what = f"{label}: output{f' {index}' if len(outputs) > 1 else ''}"
        if allowed is None and index:
            continue
        if fault := _wrong_form(call, index, output, expected):
            return Evidence(call, Measurement(math.inf, 1, f"{what} {fault}"), index, expected)
        if allowed is None:
            continue
        if not expected.is_floating_point():
            if may_flush and not output.equal(expected):
                other = _with_flushed_inputs(call, outputs, index)
                output = expected.where(output == other, output)
            worst = measure.compare_exactly(what, output, expected)
            wrong = None if worst.within else output != expected
            evidence.append(Evidence(call, worst, index, expected, allowed, wrong=wrong))
            continue
        if name not in rules.RULES and measure.same_bits(output, expected):
            evidence.append(
                Evidence(call, Measurement(0, 1, f"{what} is exact"), index, expected, allowed)
            )
            continue
        actual, expected = output.double(), expected.double()
        share = _shares(actual, expected, allowed, exact=exact)
        if may_flush:
            tiny = torch.finfo(_roundoff(call, output)).tiny
            is_flushed = (actual.numpy(force=True) == 0) & (abs(expected.numpy(force=True)) < tiny)
            np.putmask(share.numpy(), is_flushed, 0)
        worst = measure.worst(what, share, actual, expected, allowed)
        if may_flush and not worst.within:
            other = _with_flushed_inputs(call, outputs, index)
            share = share.minimum(_shares(actual, other.double(), allowed, exact=exact))
            worst = measure.worst(what, share, actual, expected, allowed)
        wrong = None if worst.within else share > 1
        evidence.append(Evidence(call, worst, index, expected, allowed, wrong=wrong))
    return max(reversed(evidence), key=lambda each: each.measurement.share)
