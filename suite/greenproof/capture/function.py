"""A function of tensors as data: the list of the ops that it runs."""

import re
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.capture.dispatch import Watcher, computes, proceed, without_modes
from greenproof.limits import registry, stepwise
from greenproof.limits.registry import Definition, NoLimit, Trait
from greenproof.limits.schema import Outputs, mapped, outputs_in, tensors_in

aten = torch.ops.aten
Form = tuple[torch.dtype, list[int]]

_C: Any = torch._C
_INHERITED = Trait.MATMUL | Trait.CONVOLUTION | Trait.RNN | Trait.NOT_UNIQUE
# The judge's float64 values may have other strides than those that were traced.
_RESHAPING = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}


@dataclass(frozen=True)
class Reference:
    """Stands for a tensor. The inputs are numbered first, and then each step's outputs."""

    number: int


def _references(argument: Any) -> list[Reference]:
    if isinstance(argument, list | tuple):
        return [each for item in argument for each in _references(item)]
    return [argument] if isinstance(argument, Reference) else []


def _resolved(argument: Any, values: Sequence[Tensor | None]) -> Any:
    if isinstance(argument, list | tuple):
        return [_resolved(item, values) for item in argument]
    if not isinstance(argument, Reference):
        return argument
    # A formula leaves out an op's private notes, and that of its backward op does not read them.
    return torch.zeros(()) if (value := values[argument.number]) is None else value


def _run(step: Call, values: Sequence[Tensor | None]) -> Any:
    args = _resolved(step.args, values)
    if step.op is aten.as_strided.default:  # of a contiguous tensor, as the tracer has made sure
        args[0] = args[0].clone(memory_format=torch.contiguous_format)
    if step.op.is_view and any(values[each.number] is None for each in _references(step.args)):
        return None
    if step.op in _RESHAPING:
        return args[0].reshape(args[1])
    return step.op(*args, **{name: _resolved(each, values) for name, each in step.kwargs.items()})


@dataclass(eq=False)
class Function:
    """Takes the place of an op in a `Call`, and is its own formula."""

    name: str
    steps: list[Call]
    results: list[Reference]
    writes: list[bool]  # of each input, whether the function changes it
    forms: list[Form] = field(default_factory=list)  # of the results
    labels: list[str] = field(default_factory=list)  # of the results, in place of their numbers
    elements: int = 0  # that its steps compute
    reads_memory: bool = False  # by strides of its own, so that values alone do not define it
    firsts: list[int] = field(default_factory=list)  # the number of each step's first output
    saved: list[int] = field(default_factory=list)  # the results that only its backward pass sees

    namespace, tags, is_view, _overloadname = "function", (), False, "default"

    def __post_init__(self) -> None:
        inputs = (f"Tensor{f'(a{n}!)' * each} x{n}" for n, each in enumerate(self.writes))
        signature = f"({', '.join(inputs)}) -> ({', '.join(['Tensor'] * len(self.results))})"
        identifier = re.sub(r"\W", "", self.name, flags=re.ASCII)
        self._schema = torch._C.parse_schema(f"function::of_{identifier}_steps{signature}")
        self.definition = Definition(rule=stepwise.rule(self))
        for step in self.steps:
            self.definition.traits |= registry.definition(step.op).traits & _INHERITED

    def __call__(self, *inputs: Tensor) -> Any:
        if self.reads_memory:
            raise NoLimit("it depends on how its tensors lie in memory, through as_strided")
        used = [_references([*step.args, *step.kwargs.values()]) for step in self.steps]
        last_use = {each: n for n, some in enumerate([*used, self.results]) for each in some}
        values: list[Tensor | None] = [*inputs]
        for position, step in enumerate(self.steps):
            values += outputs_in(_run(step, values))
            for each in (each for each in used[position] if last_use[each] == position):
                values[each.number] = None
        results = [values[each.number] for each in self.results]
        return results[0] if len(results) == 1 else tuple(results)

    def producer(self, value: object) -> Call | None:
        """The step that gave it. An input has none."""
        if not isinstance(value, Reference) or value.number < len(self.writes):
            return None
        return self.steps[bisect(self.firsts, value.number) - 1] if self.firsts else None

    def describe_output(self, number: int) -> str:
        """After the results come the inputs that it changes."""
        if number >= len(self.results):
            changed = [position for position, each in enumerate(self.writes) if each]
            return f"input {changed[number - len(self.results)]} after the call"
        if self.labels:
            return self.labels[number]
        return f"output {number}" if len(self.results) > 1 else "output"

    def without_writes(self) -> "Function":
        """For a caller that does not know what became of the inputs."""
        return replace(self, writes=[False] * len(self.writes))

    def release(self) -> None:
        """Frees its constants, since the caches of what is known of each op keep it alive."""
        self.steps.clear()

    def __str__(self) -> str:
        return self.name


def _layout(x: Tensor) -> object:
    return x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj()


class Tracer(Watcher):
    """Lists the ops that run under it. A branch that is taken on a tensor's value is fixed."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._inputs, self.steps, self._elements = inputs, list[Call](), 0
        self._values: list[Tensor | None] = []  # which keeps them alive, and so their ids apart
        self._numbers: dict[int, Reference] = {}
        self._written: list[Tensor] = []
        self._constants: list[tuple[Tensor, Tensor]] = []  # each with its first values
        self._restrided: list[tuple[Call, Tensor]] = []
        self._firsts: list[int] = []
        self.read: list[Tensor] = []  # into Python's numbers, which later steps take as given
        self._number(inputs)

    def _number(self, result: object) -> None:
        for tensor in outputs_in(result):
            self._numbers[id(tensor)] = Reference(len(self._values))
            self._values.append(tensor)

    def _twin_of(self, tensor: Tensor) -> Tensor | None:
        """`as_subclass` wraps a step's output anew, with no op."""
        known = (each for each in reversed(self._values[len(self._inputs) :]) if each is not None)
        aliases = (each for each in known if _C._is_alias_of(each, tensor))
        with without_modes():
            return next((each for each in aliases if _layout(each) == _layout(tensor)), None)

    def _reference_to(self, tensor: Tensor) -> Any:
        if id(tensor) not in self._numbers:
            if (twin := self._twin_of(tensor)) is not None:
                return self._numbers[id(twin)]
            with without_modes():
                values = tensor.detach().to(HOST, copy=True)
            self._constants.append((tensor, values))
            self.steps.append(Call(aten.clone.default, (values,)))  # a later step may write to it
            self._firsts.append(len(self._values))
            self._number(tensor)
        return self._numbers[id(tensor)]

    def handle(self, call: Call) -> Any:
        if call.op.namespace == "prims":  # which have no formulas, but are stated in ATen's ops
            with self:
                return call.op.impl_aten(*call.args, **call.kwargs)
        if call.op.namespace in ("prim", "profiler"):
            return proceed(call)
        self.steps.append(call.map(self._reference_to, HOST))
        self._firsts.append(len(self._values))
        self._written += call.written
        self.read += call.tensors if call.name in ("_local_scalar_dense", "item") else []
        self._number(result := proceed(call))
        if call.name.startswith("as_strided"):
            self._restrided.append((call, result))
        self._elements += sum(map(Tensor.numel, tensors_in(result))) * computes(call.op)
        return result

    def _has_changed(self, tensor: Tensor) -> bool:
        return any(_C._is_alias_of(tensor, each) for each in self._written)

    def _is_a_plain_view(self, call: Call, view: Tensor) -> bool:
        x = call.args[0]
        is_whole = x.is_contiguous() and not x.storage_offset() and copies.end(view) <= x.numel()
        return call.op is aten.as_strided.default and is_whole and not self._has_changed(view)

    def restore_constants(self) -> None:
        """Such as a module's running statistics."""
        for tensor, values in self._constants:
            if self._has_changed(tensor):
                tensor.data.copy_(values)

    def function(self, name: str, result: object) -> Function:
        tensors = tensors_in(result)
        results, writes = mapped(self._reference_to, tensors), map(self._has_changed, self._inputs)
        forms = [(y.dtype, [*y.shape]) for y in tensors]
        reads_memory = not all(self._is_a_plain_view(*each) for each in self._restrided)
        facts = self._elements, reads_memory, self._firsts
        return Function(name, self.steps, results, [*writes], forms, [], *facts)

    def trace(self, function: Callable[..., Any], name: str) -> Function:
        """The tensors that it makes are not freed before this tracer is."""
        try:
            with self:
                result = function(*self._inputs)
            return self.function(name, result)
        finally:
            self.restore_constants()


def trace(function: Callable[..., Any], inputs: Sequence[Tensor], name: str) -> Function:
    """Runs it on these very tensors, and undoes what it writes to any others."""
    return Tracer(inputs).trace(function, name)


def of_one_step(call: Call, outputs: Outputs) -> Call:
    """The call of a function that runs this op alone, and returns even what that writes to."""
    inputs = [*{id(x): x for x in call.tensors}.values()]
    references: dict[int, Any] = {id(x): Reference(n) for n, x in enumerate(inputs)}
    results = [Reference(len(inputs) + n) for n in range(len(outputs) - len(call.written))]
    results += [references[id(x)] for x in call.written]
    forms = [(torch.float32, []) if y is None else (y.dtype, [*y.shape]) for y in outputs]
    step = call.map(lambda x: references[id(x)], HOST)
    function = Function(call.name, [step], results, [False] * len(inputs), forms)
    return Call(function, tuple(inputs), label=str(call))
