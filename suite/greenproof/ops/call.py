"""One call of an ATen op."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from greenproof.bounds import schema

Slots = list[Tensor | None]

# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = "batch_norm cudnn_batch_norm instance_norm miopen_batch_norm native_batch_norm"
MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "linear", "linear_backward"})


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(item, convert) for item in value]
    return convert(value) if isinstance(value, Tensor) else value


def _slots_in(value: object) -> Slots:
    if isinstance(value, list | tuple):
        return [slot for item in value for slot in _slots_in(item)]
    return [value if isinstance(value, Tensor) else None]


@cache
def _writable(op: Any) -> list[tuple[int, str]]:
    hidden = ["running_mean", "running_var"] if base_name(op) in _BATCH_NORMS.split() else []
    names = enumerate(each.name for each in op._schema.arguments)
    return [(i, name) for i, name in names if name in hidden + schema.written_names(op)]


def plain_name(name: str) -> str:
    """The arithmetic that an op shares with its in-place, `out=` and `_foreach_` forms."""
    return name if name.endswith("__") else name.removeprefix("_foreach_").removesuffix("_")


@cache
def base_name(op: Any) -> str:
    name = str(op.overloadpacket.__name__)
    return plain_name(name) if op.namespace == "aten" else f"{op.namespace}::{name}"


@cache
def output_mask_position(op: Any) -> int | None:
    """Of the argument by which a backward op is told which gradients are wanted."""
    names = enumerate(each.name for each in op._schema.arguments)
    return next((i for i, name in names if name in ("output_mask", "grad_input_mask")), None)


@dataclass
class Call:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # For a copy of a call that ran on a device:
    on_host: frozenset[int] = frozenset()  # the positions in `tensors` of those that were not there
    label: str = ""  # the original, in words

    @cached_property
    def named(self) -> schema.Named:
        return schema.bind(self.op, self.args, self.kwargs)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, *self.kwargs.values()))

    @property
    def written(self) -> list[Tensor]:
        """The arguments that the op's schema lets it change."""
        args, kwargs = self.args, self.kwargs
        return tensors_in(
            [args[i] if i < len(args) else kwargs.get(name) for i, name in _writable(self.op)]
        )

    @property
    def outs(self) -> list[Tensor]:
        """The `out=` tensors, under whatever names."""
        return tensors_in([self.kwargs.get(a.name) for a in self.op._schema.arguments if a.is_out])

    @property
    def read(self) -> list[Tensor]:
        """The operands whose values matter. One that is only overwritten may be uninitialised."""
        overwrites = base_name(self.op) in ("copy", "fill", "zero")
        unread = self.written if overwrites else self.outs
        operands = list(self.tensors)
        for tensor in unread:  # once, since it may be an input as well
            del operands[next(i for i, each in enumerate(operands) if each is tensor)]
        return operands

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
        args = tuple(_converted(self.args, convert))
        kwargs = {name: _converted(value, convert) for name, value in self.kwargs.items()}
        kwargs |= {"device": device} if "device" in kwargs else {}
        return replace(self, args=args, kwargs=kwargs)

    def map_once(self, convert: Callable[[Tensor], Tensor], device: torch.device) -> "Call":
        """As `map`, but a tensor that is passed twice stays one tensor."""
        converted = {key: convert(t) for key, t in {id(t): t for t in self.tensors}.items()}
        return self.map(lambda tensor: converted[id(tensor)], device)

    def with_arguments(self, /, **changes: Any) -> "Call":
        names = list(self.named)[: len(self.args)]
        args = tuple(changes.get(name, self.named[name]) for name in names)
        kwargs = self.kwargs | {name: value for name, value in changes.items() if name not in names}
        return replace(self, args=args, kwargs=kwargs)

    def run(self) -> list[Tensor]:
        """The outputs: what is returned, and then the arguments that were written to."""
        return self.outputs(self.op(*self.args, **self.kwargs))

    def run_oracle(self) -> list[Tensor]:
        """As `run`, on host tensors, for the right result."""
        return self.outputs(_ORACLES.get(self.op, self.op)(*self.args, **self.kwargs))

    def slots(self, result: object) -> Slots:
        """As the outputs, but with None in the place of each that is absent or was not wanted."""
        if isinstance(result, bool | int | float) and self.tensors:
            dtype = torch.bool if isinstance(result, bool) else self.tensors[0].dtype
            return [torch.tensor(result, dtype=dtype, device="cpu")]
        returns = self.op._schema.returns
        values: Any = result if len(returns) > 1 else [result]
        mask = self.output_mask or []
        slots: Slots = []
        for position, (declared, value) in enumerate(zip(returns, values, strict=False)):
            if not (declared.alias_info and declared.alias_info.is_write):
                is_wanted = position >= len(mask) or mask[position]  # others may hold anything
                slots += _slots_in(value) if is_wanted else [None]
        return [*slots, *self.written]

    def outputs(self, result: object) -> list[Tensor]:
        return [slot for slot in self.slots(result) if slot is not None]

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
        def show(tensor: Tensor) -> str:
            strides = "" if tensor.is_contiguous() else f" strides {list(tensor.stride())}"
            offset = f" offset {tensor.storage_offset()}" if tensor.storage_offset() else ""
            return f"{type_name(tensor.dtype)}{list(tensor.shape)}{strides}{offset}"

        if self.label:
            return self.label
        mask = f", output_mask={self.output_mask}" if self.output_mask else ""
        return f"{self.op}({', '.join(map(show, self.tensors[:6]))}{mask})"


def linear_backward(x: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    """For the host, where torch has no such kernel: only MPS takes a linear layer whole."""
    rows = gradient.reshape(x.shape[:-1].numel(), len(weight))
    results = gradient @ weight, rows.T @ x.reshape(len(rows), weight.shape[1]), rows.sum(0)
    return tuple(result if keep else None for result, keep in zip(results, wanted, strict=True))


def _nll_loss_backward(gradient: Tensor, x: Tensor, labels: Tensor, *args: Any) -> Any:
    """Counts the rows itself, since a forward op may leave a placeholder as the total weight."""
    total = torch.full_like(args[-1], len(labels))
    return torch.ops.aten.nll_loss_backward(gradient, x, labels, *args[:-1], total)


_ORACLES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.linear_backward.default: linear_backward,
    torch.ops.aten.nll_loss_backward.default: _nll_loss_backward,
}
