"""One call of an ATen op."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "linear", "linear_backward"})


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(item, convert) for item in value]
    return convert(value) if isinstance(value, Tensor) else value


@cache
def _writable(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


@cache
def base_name(op: Any) -> str:
    """The arithmetic that an op shares with its in-place, `out=` and `_foreach_` forms."""
    return str(op.overloadpacket.__name__).removeprefix("_foreach_").removesuffix("_")


@cache
def output_mask_position(op: Any) -> int | None:
    """Of the argument by which a backward op is told which gradients are wanted."""
    names = [each.name for each in op._schema.arguments]
    return names.index("output_mask") if "output_mask" in names else None


@dataclass(frozen=True)
class Call:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, *self.kwargs.values()))

    @cached_property
    def written(self) -> list[Tensor]:
        """The arguments that the op's schema lets it change."""
        args, kwargs = self.args, self.kwargs
        return tensors_in(
            [args[i] if i < len(args) else kwargs.get(name) for i, name in _writable(self.op)]
        )

    @property
    def output_mask(self) -> list[bool] | None:
        position = output_mask_position(self.op)
        return None if position is None else list(self.args[position])

    def map(self, convert: Callable[[Tensor], Tensor], device: torch.device) -> "Call":
        """The call on converted tensors, and with `device` wherever it names one."""
        args = tuple(_converted(self.args, convert))
        kwargs = {name: _converted(value, convert) for name, value in self.kwargs.items()}
        return Call(self.op, args, kwargs | {"device": device} if "device" in kwargs else kwargs)

    def run(self) -> list[Tensor]:
        """The outputs: the arguments written to if there are any, and else what is returned."""
        return self.outputs(self.op(*self.args, **self.kwargs))

    def run_oracle(self) -> list[Tensor]:
        """As `run`, on host tensors, for the right result."""
        return self.outputs(_ORACLES.get(self.op, self.op)(*self.args, **self.kwargs))

    def outputs(self, result: object) -> list[Tensor]:
        if isinstance(result, bool | int | float):
            return [torch.tensor(result, dtype=self.args[0].dtype)]
        if (mask := self.output_mask) and isinstance(result, list | tuple):
            return tensors_in(list(compress(result, mask)))  # the others may hold anything
        return self.written or tensors_in(result)

    def __str__(self) -> str:
        def show(tensor: Tensor) -> str:
            strides = "" if tensor.is_contiguous() else f" strides {list(tensor.stride())}"
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"

        mask = f", output_mask={self.output_mask}" if self.output_mask else ""
        return f"{self.op}({', '.join(map(show, self.tensors[:6]))}{mask})"


def linear_backward(x: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    """For the host, where torch has no such kernel: only MPS takes a linear layer whole."""
    results = gradient @ weight, gradient.T @ x, gradient.sum(0)
    return tuple(result if keep else None for result, keep in zip(results, wanted, strict=True))


def _nll_loss_backward(gradient: Tensor, x: Tensor, labels: Tensor, *args: Any) -> Any:
    """Counts the rows itself, since a forward op may leave a placeholder as the total weight."""
    total = torch.full_like(args[-1], len(labels))
    return torch.ops.aten.nll_loss_backward(gradient, x, labels, *args[:-1], total)


_ORACLES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.linear_backward.default: linear_backward,
    torch.ops.aten.nll_loss_backward.default: _nll_loss_backward,
}
