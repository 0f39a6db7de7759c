"""One call of an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import registry, schema
from greenproof.limits.registry import Trait
from greenproof.limits.schema import Outputs, base_name, mapped, outputs_in, tensors_in

HOST = torch.device("cpu")


@cache
def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@lru_cache(2**12)
def _tensor_name(dtype: torch.dtype, shape: torch.Size, strides: Sequence[int], offset: int) -> str:
    layout = f" strides {list(strides)}" * bool(strides) + f" offset {offset}" * bool(offset)
    return f"{type_name(dtype)}{list(shape)}{layout}"


@cache
def _out_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_out]


@cache
def _new_returns(op: Any) -> list[int]:
    """The positions of those that are not arguments which it has written to."""
    returns = enumerate(op._schema.returns)
    return [i for i, each in returns if not (each.alias_info and each.alias_info.is_write)]


@cache
def _gives_one_new_tensor(op: Any) -> bool:
    is_plain = not registry.writable_names(op) and output_mask_position(op) is None
    return is_plain and schema.count_of_returns(op) == 1


@cache
def output_mask_position(op: Any) -> int | None:
    """Of the argument by which a backward op is told which gradients are wanted."""
    names = enumerate(each.name for each in op._schema.arguments)
    return next((i for i, name in names if name in ("output_mask", "grad_input_mask")), None)


@dataclass(slots=True)
class Call:
    op: Any  # an overload, or a `Function`
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # For a copy of a call that ran on a device:
    on_host: frozenset[int] = frozenset()  # the positions in `tensors` of those that were not there
    label: str = ""  # the original, in words
    _named: schema.Named | None = field(default=None, init=False, repr=False, compare=False)
    _tensors: list[Tensor] | None = field(default=None, init=False, repr=False, compare=False)
    _traits: int | None = field(default=None, init=False, repr=False, compare=False)
    _written: list[Tensor] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        return str(self.op) if self.op.namespace == "function" else base_name(self.op)

    @property
    def named(self) -> schema.Named:
        if self._named is None:
            self._named = schema.bind(self.op, self.args, self.kwargs)
        return self._named

    @property
    def tensors(self) -> list[Tensor]:
        if self._tensors is None:
            self._tensors = tensors_in((*self.args, *self.kwargs.values()))
        return self._tensors

    def has(self, trait: Trait) -> bool:
        if self._traits is None:
            self._traits = registry.definition(self.op).traits._value_
        return bool(self._traits & trait._value_)  # the operator of flags is slow

    @property
    def moves(self) -> bool:
        return registry.moves(self.op, self.named)

    @property
    def is_random(self) -> bool:
        return schema.has_tag(self.op, "nondeterministic_seeded")

    @property
    def is_determined(self) -> bool:
        """By its operands. Attention may draw nothing, and `batch_norm` allocates no element."""
        if self.has(Trait.ALLOCATES):
            return isinstance(self.args[0], list) and 0 in self.args[0]
        return not self.is_random or self.named.get("dropout_p") == 0

    @property
    def written(self) -> list[Tensor]:
        """The arguments that the op may change."""
        if self._written is None:
            names = registry.writable_names(self.op)
            self._written = tensors_in([self.named[name] for name in names]) if names else []
        return self._written

    @property
    def outs(self) -> list[Tensor]:
        """The `out=` tensors, under whatever names."""
        return tensors_in([*map(self.kwargs.get, _out_names(self.op))]) if self.kwargs else []

    @property
    def read(self) -> list[Tensor]:
        """The operands whose values matter. One that is only overwritten may be uninitialised."""
        unread = self.written if self.has(Trait.OVERWRITES) else self.outs
        operands = list(self.tensors)
        for tensor in unread:  # once, since it may be an input as well
            del operands[next(i for i, each in enumerate(operands) if each is tensor)]
        return operands

    @property
    def reads_only_the_form(self) -> bool:
        """Of its first operand, whose memory may have been freed."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    @property
    def values_read(self) -> list[Tensor]:
        """Those of `read` that the result depends on."""
        if self.reads_only_the_form:
            return []
        # A move or a draw replaces what it writes. With beta = 0, a product ignores what it adds.
        ignored = self.written if self.moves or self.is_random else []
        ignored = ignored + (self.tensors[:1] if self.named.get("beta") == 0 else [])
        if self.name == "bernoulli" and "p" in self.named:  # then `self` gives only the shape
            ignored = ignored + self.tensors[:1]
        if self.named.get("is_first_step"):  # of fused SGD, which then only fills them
            ignored = ignored + tensors_in(self.named.get("momentum_buffer_list"))
        return [t for t in self.read if t.numel() and not any(t is each for each in ignored)]

    @property
    def main_type(self) -> str | None:
        """Of its first float operand; failing that, of its first operand or its result."""
        floats = [tensor for tensor in self.tensors if tensor.is_floating_point()]
        dtype = next((each.dtype for each in floats + self.tensors), self.kwargs.get("dtype"))
        return type_name(dtype) if dtype else None

    @property
    def output_mask(self) -> list[bool] | None:
        position = output_mask_position(self.op)
        return None if position is None else list(self.args[position])

    def map(self, convert: Callable[[Tensor], Tensor], device: torch.device) -> "Call":
        """The call on converted tensors, and with `device` wherever it names one."""
        kwargs = self.kwargs.copy()
        for name, value in self.kwargs.items():
            kwargs[name] = device if name == "device" else mapped(convert, value)
        return Call(self.op, tuple(mapped(convert, self.args)), kwargs, self.on_host, self.label)

    def map_once(self, convert: Callable[[Tensor], Tensor], device: torch.device) -> "Call":
        """As `map`, but a tensor that is passed twice stays one tensor."""
        converted = {key: convert(t) for key, t in {id(t): t for t in self.tensors}.items()}
        return self.map(lambda tensor: converted[id(tensor)], device)

    def with_arguments(self, /, **changes: Any) -> "Call":
        names = list(self.named)[: len(self.args)]
        args = tuple(changes.get(name, self.named[name]) for name in names)
        kwargs = self.kwargs | {name: value for name, value in changes.items() if name not in names}
        return Call(self.op, args, kwargs, self.on_host, self.label)

    def run(self) -> Outputs:
        return self.outputs(self.op(*self.args, **self.kwargs))

    def _as_tensor(self, value: object) -> object:
        if not isinstance(value, (bool, int, float)):
            return value
        floats = (t.dtype for t in self.tensors if t.is_floating_point() and t.element_size() > 1)
        dtype = next(floats, torch.float32) if isinstance(value, float) else None
        return torch.tensor(value, dtype=dtype, device=HOST)

    def outputs(self, result: object) -> Outputs:
        """What is returned, and then the arguments that were written to."""
        if isinstance(result, (bool, int, float)) and self.tensors:
            dtype = torch.bool if isinstance(result, bool) else self.tensors[0].dtype
            return [torch.tensor(result, dtype=dtype, device=HOST)]
        if isinstance(result, Tensor) and _gives_one_new_tensor(self.op):  # as most do
            return [result]
        values: Any = result if schema.count_of_returns(self.op) > 1 else [result]
        if self.op.namespace != "aten":  # ATen's numbers beside tensors are private notes
            values = [*map(self._as_tensor, values)]
        mask, outputs = self.output_mask or [], Outputs()
        for position in _new_returns(self.op):
            is_wanted = position >= len(mask) or mask[position]  # others may hold anything
            if position < len(values):
                outputs += outputs_in(values[position]) if is_wanted else [None]
        return [*outputs, *self.written]

    @property
    def arguments(self) -> str:
        """Those that are no tensors, in words."""
        named = self.named
        given = [*list(named)[: len(self.args)], *self.kwargs]
        others = (
            n for n in given if n not in ("output_mask", "device") and not tensors_in(named[n])
        )
        return ", ".join(f"{name}={named[name]}" for name in others if named[name] is not None)[
            :300
        ]

    def __str__(self) -> str:
        def show(x: Tensor) -> str:
            strides = () if x.is_contiguous() else x.stride()
            return _tensor_name(x.dtype, x.shape, strides, x.storage_offset())

        if self.label:
            return self.label
        mask = f", output_mask={self.output_mask}" if self.output_mask else ""
        return f"{self.op}({', '.join(map(show, self.tensors[:6]))}{mask})"
