"""The errors that the limits allow on fixed cases. Their digest is the limits' fingerprint.

It follows these numbers and not the source, so it changes with a limit that they depend on, and
with nothing else. Needs torch.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenproof import problems
from greenproof.capture.call import HOST, Call
from greenproof.capture.recording import Recording
from greenproof.judge import CORE, DEFAULT, KEEPS_SUBNORMALS, Policy, expectation, judge
from greenproof.limits import budgets, workload
from greenproof.limits.arithmetic import Arithmetic, Shortcut
from greenproof.limits.formulas.products import linear_backward
from greenproof.limits.registry import Trait
from greenproof.limits.schema import Outputs, base_name, is_foreach
from greenproof.models import oracle
from greenproof.numerics import measure
from greenproof.oracles import adamw, baseline, kernel, readout, step
from greenproof.records import manifest, specification
from greenproof.records.manifest import Allowance
from greenproof.sweeps.core import axes, building
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.core.table import ROWS, SUBNORMAL_ROWS, Row
from greenproof.sweeps.draws import Draw, Shape

# Builds of torch round the cases differently, by far less than this.
_AGREEMENT = 1e-3


@dataclass
class _PortableDraw(Draw):
    """torch's own draws depend on the instruction set, and may change between releases."""

    random: np.random.RandomState = field(default_factory=lambda: np.random.RandomState(0))

    def normal(self, *shape: int) -> Tensor:
        return problems.single(self.random.normal(size=shape))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return problems.single(self.random.uniform(low, high, shape))

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.tensor(self.random.randint(high, size=shape, dtype=np.int64))


def _allowed(call: Call, outputs: Outputs, shortcuts: Shortcut) -> Iterator[float]:
    """The sum of the errors that each output is allowed."""
    dtype = expectation.working_type(call, outputs)
    with torch.inference_mode():
        expected = expectation.of(call, outputs, Arithmetic(dtype, shortcuts), exact=False)
    return (float(each.allowed.sum()) for each in expected if each)


def _of_case(row: Row, recipe: Recipe, policy: Policy = CORE) -> Iterator[float]:
    draw = _PortableDraw(recipe.shape, recipe.regime, torch.Generator(), recipe.dtype)
    call = building.build_call(row, recipe, draw)
    is_whole = call.name == "linear_backward"  # for which the host has no kernel
    outputs = [*linear_backward(*call.args)] if is_whole else call.map(torch.clone, HOST).run()
    # A `_foreach_` op has the limit of its plain one.
    if not (
        expectation.is_exact(call, outputs) or call.has(Trait.ALLOCATES) or is_foreach(call.op)
    ):
        yield from _allowed(call, outputs, policy.precise)


def _of_op(row: Row) -> Iterator[float]:
    usual = Recipe(row.builds[0], row.sizes.typical[0])
    cases = [usual, *(replace(usual, dtype=getattr(torch, name)) for name in row.other_types)]
    if "sums" in row.traits and "structured" not in row.traits:
        cases += [replace(usual, regime=regime) for regime in ("integers", "sparse")]
    for case in cases:
        yield from _of_case(row, case)


def _of_the_judge() -> Iterator[float]:
    """Each policy's view of a result that is right, one that is 1% off, and one that is flushed."""
    for x, gain in (1.5, 1), (1.5, 1.01), (2.0**-127, 0):
        call = Call(torch.ops.aten.mul.Tensor, (torch.tensor([x]), 1025.1))
        recording = Recording(call, [call.args[0] * 1025.1 * gain])
        for policy in CORE, KEEPS_SUBNORMALS, DEFAULT:
            yield judge(recording, policy).measurement.share


def _of_steps() -> Iterator[float]:
    problem = problems.fit_problem("tiny", 0)
    state, rows = baseline.initial_parameters(problem), torch.arange(24)
    batch = step.Batch(rows, rows, torch.ones(problem.size.latent_dim))
    expected = step.expectations(problem, state, batch, budgets.TF32_U)
    yield from (allowed for _, allowed in expected.values())
    values = {"x": torch.linspace(-1, 1, 8, dtype=torch.float64)}
    yield float(adamw.Follower(problem.lr).step(values, values)["x"][1].sum())


def _cases() -> Iterator[tuple[str, list[float]]]:
    for row in ROWS:
        if values := list(_of_op(row)):
            yield f"op {row.name}", values
    for row in SUBNORMAL_ROWS:
        [case] = axes.with_subnormals(row, torch.float32)
        yield f"subnormal {row.name}", list(_of_case(row, case, KEEPS_SUBNORMALS))
    for operator in kernel.GREENS:
        expected = kernel.expectations(
            problems.kernel_case(operator, problems.KernelShape(5, 3, 2, 2), 0)
        )
        yield f"kernel {operator}", [float(each.allowed.sum()) for each in expected.values()]
    system = problems.solve_case(problems.SolveShape(65, 9, 2), 0)
    solved = [readout.solve(*system, refined=refined) for refined in (True, False)]
    errors = [float(each.error(0 * each.weights).sum()) for each in solved]
    yield "readout", [*errors, *(float(each.allowed.sum()) for each in solved)]
    yield "refusal", [workload.gram_perturbation(65, 9, solved[0].condition)]
    refusals = (workload.may_refuse_in_a_step(4096, 64, 64 * 2.0**n, 2.0**-n) for n in range(20))
    yield "steps' refusals", [sum(refusals)]
    yield "float64 weights", [workload.float64_weights(65, 9, 1e10)]
    yield "steps", list(_of_steps())
    yield "fits", [workload.loss(19, 1e-3)]
    yield (
        "constants",
        [float(v) for name, v in (vars(budgets) | vars(workload)).items() if name.isupper()],
    )
    yield "comparison", [measure.compare("", torch.ones(1), torch.zeros(1), 0.5).share]
    yield "judge", list(_of_the_judge())


def _agree(found: list[float], known: list[float]) -> bool:
    pairs = zip(found, known, strict=False)
    return len(found) == len(known) and all(math.isclose(*p, rel_tol=_AGREEMENT) for p in pairs)


def _derived(op: Any, shapes: list[Shape], rest: list[Any]) -> Iterator[float]:
    """Only of ops with formulas of our own, since torch's decompositions change."""
    for dtype, shortcuts in product(
        (torch.float32, torch.float16), (DEFAULT.precise, DEFAULT.legal)
    ):
        draw = _PortableDraw((), "normal", torch.Generator())
        call = Call(op, (*(draw.normal(*shape).to(dtype) for shape in shapes), *rest))
        yield next(_allowed(call, [call.tensors[0]] * len(op._schema.returns), shortcuts))


def _derived_cases() -> Iterator[tuple[str, list[float]]]:
    aten, matrix = torch.ops.aten, (5, 7)
    cases: tuple[tuple[Any, Any, Any], ...] = (
        *((each.Tensor, [matrix] * 2, []) for each in (aten.add, aten.mul, aten.div)),
        *((each.default, [matrix], []) for each in (aten.exp, aten.sin, aten.erfc, aten.sum)),
        (aten.mm.default, [matrix, matrix[::-1]], []),
        (aten._softmax.default, [matrix], [1, False]),
        (aten.native_layer_norm.default, [matrix], [[7], None, None, 1e-5]),
        (aten.convolution.default, [(1, 2, 9), (3, 2, 3)], [None, [1], [0], [1], False, [0], 1]),
        (aten.upsample_linear1d.default, [(1, 2, 9)], [[13], False]),
        (aten.scaled_dot_product_attention.default, [(1, 2, 5, 8)] * 3, []),
    )
    for op, shapes, rest in cases:
        yield f"op {base_name(op)}", list(_derived(op, shapes, rest))
    types = torch.float32, torch.float16, torch.bfloat16
    yield "judge", list(_of_the_judge())
    yield "end to end", [workload.STEP * oracle.noise(dtype) for dtype in types]


def current(suite: str = "core") -> list[Allowance]:
    """With the manifest's own figures wherever these agree, so that rounding changes no digest."""
    is_written = manifest.path_of(specification.VERSION, suite).exists()
    stored = manifest.load(specification.VERSION, suite).allowances if is_written else []
    known = {each.case: each.values for each in stored}
    return [
        Allowance(
            case,
            known[case]
            if _agree(values, known.get(case, []))
            else [float(f"{v:.6g}") for v in values],
        )
        for case, values in (_cases() if suite == "core" else _derived_cases())
    ]


def fingerprint(allowances: list[Allowance]) -> str:
    text = repr([(each.case, each.values) for each in allowances])
    return hashlib.sha256(text.encode()).hexdigest()[:16]
