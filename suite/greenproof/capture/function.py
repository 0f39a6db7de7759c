"""A function of tensors as data: the list of the ops that it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import Watcher, without_modes
from greenproof.limits import registry, stepwise
from greenproof.limits.registry import Definition, Trait
from greenproof.limits.schema import mapped, outputs_in

_C: Any = torch._C
_PRODUCTS = Trait.MATMUL | Trait.CONVOLUTION | Trait.RNN


@dataclass(frozen=True)
class Reference:
    """Stands for a tensor. The inputs are numbered first, and then each step's outputs."""

    number: int


def _resolved(argument: Any, values: Sequence[Tensor | None]) -> Any:
    if isinstance(argument, list | tuple):
        return [_resolved(item, values) for item in argument]
    return values[argument.number] if isinstance(argument, Reference) else argument


class Function:
    """Takes the place of an op in a `Call`, and is its own formula."""

    namespace, tags, is_view, _overloadname = "function", (), False, "default"

    def __init__(
        self, name: str, steps: list[Call], results: list[Reference], writes: list[bool]
    ) -> None:
        """`writes` says of each input whether the function changes it."""
        self.name, self.steps, self.results, self.writes = name, steps, results, writes
        inputs = (f"Tensor{f'(a{n}!)' * each} x{n}" for n, each in enumerate(writes))
        signature = f"({', '.join(inputs)}) -> ({', '.join(['Tensor'] * len(results))})"
        self._schema = torch._C.parse_schema(f"function::{name}{signature}")
        self.definition = Definition(rule=stepwise.rule(self), is_in_place=name.endswith("_"))
        for step in steps:
            self.definition.traits |= registry.definition(step.op).traits & _PRODUCTS

    def __call__(self, *inputs: Tensor) -> Any:
        values: list[Tensor | None] = [*inputs]
        for step in self.steps:
            kwargs = {name: _resolved(value, values) for name, value in step.kwargs.items()}
            values += outputs_in(step.op(*_resolved(step.args, values), **kwargs))
        results = _resolved(self.results, values)
        return results[0] if len(results) == 1 else tuple(results)

    def __str__(self) -> str:
        return self.name


class _Tracer(Watcher):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[Call] = []
        self.values: list[Tensor | None] = []  # which keeps them alive, and so their ids apart
        self.numbers: dict[int, Reference] = {}
        self.written: list[Tensor] = []
        self._number(inputs)

    def _number(self, result: object) -> None:
        for tensor in outputs_in(result):
            self.numbers[id(tensor)] = Reference(len(self.values))
            self.values.append(tensor)

    def reference_to(self, tensor: Tensor) -> Any:
        if id(tensor) not in self.numbers:  # a constant, which a later step may write to
            self.steps.append(Call(torch.ops.aten.clone.default, (tensor.detach().clone(),)))
            self._number(tensor)
        return self.numbers[id(tensor)]

    def handle(self, call: Call) -> Any:
        self.steps.append(call.map(self.reference_to, HOST))
        self.written += call.written
        result = call.op(*call.args, **call.kwargs)
        self._number(result)
        return result


def trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Function:
    """Runs it on host copies of the inputs. A branch that it takes on their values is fixed."""
    copies = [each.detach().to(HOST, copy=True) for each in inputs]
    tracer = _Tracer(copies)
    with without_modes(), torch.no_grad():
        with tracer:
            result = function(*copies)
        results = [mapped(tracer.reference_to, y) for y in outputs_in(result) if y is not None]
    writes = [any(_C._is_alias_of(x, w) for w in tracer.written) for x in copies]
    name = getattr(function, "__name__", type(function).__name__)
    return Function(
        name if name.isidentifier() and name.isascii() else "anonymous",
        tracer.steps,
        results,
        writes,
    )
