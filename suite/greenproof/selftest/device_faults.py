"""Faulty kernels for the emulator. Each runs in place of an op, on host tensors."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from greenproof.emulator import Emulator
from greenproof.emulator.device import Interceptor
from greenproof.emulator.graphs import EmulatedGraph
from greenproof.numerics import tf32


def on_result(change: Callable[..., Any]) -> Interceptor:
    """Run the op, then overwrite its result with change(result, *arguments)."""

    def run(op: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = [each.clone() if isinstance(each, Tensor) else each for each in args]
        result = op(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if first.dtype == torch.float32:
            first.copy_(change(first, *inputs))
        return result

    return run


def on_inputs(change: Callable[[Tensor], Tensor]) -> Interceptor:
    def run(op: Any, *args: Any, **kwargs: Any) -> Any:
        return op(*(change(each) if isinstance(each, Tensor) else each for each in args), **kwargs)

    return run


def short_operands(bits: int) -> Interceptor:
    return on_inputs(lambda x: tf32.keep_mantissa_bits(x, bits))


def lost_when_strided(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    op(target.contiguous(), *args, **kwargs)
    return target


def as_if_contiguous(x: Tensor) -> Tensor:
    dense = x.mT.is_contiguous()
    return x.as_strided(x.shape, x.contiguous().stride()) if dense else x


def ignoring_the_offset(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, x.stride(), 0)


def always_succeeds(when: Callable[[Tensor], Any]) -> Interceptor:
    def run(op: Any, matrix: Tensor, **kwargs: Any) -> Any:
        factor, info = op(matrix, **kwargs)
        return factor, info.zero_() if when(matrix) else info

    return run


def now_and_then() -> Interceptor:
    random = torch.Generator().manual_seed(0)
    return on_result(lambda y, *_: y * 1.01 if torch.rand((), generator=random) < 0.005 else y)


def diagonal_upper_batch(op: Any, matrix: Tensor, **kwargs: Any) -> Any:
    factor, info = op(matrix, **kwargs)
    return factor.tril() if kwargs.get("upper") and matrix.ndim > 2 else factor, info


def wide_batch_is_wrong(y: Tensor, right: Tensor, *_: object) -> Tensor:
    return y.flip(0) if right.ndim > 2 and right.shape[-1] >= 200 else y


def long_gram_on_used_memory() -> Interceptor:
    long_calls = itertools.count()

    def change(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        is_long_gram = a.shape[1] >= 32767 and a.shape == b.T.shape and torch.equal(a, b.T)
        return y * 1.2 if is_long_gram and next(long_calls) else y

    return on_result(change)


def upload_reads_freed_memory() -> None:
    transfer = Emulator.transfer

    def late(self: Emulator, destination: Tensor, source: Tensor, **how: bool) -> None:
        transfer(self, destination, source, **how)
        if how["upload"] and not how["wait"]:
            memory = StorageWeakRef(source.untyped_storage())
            self.queue.append(lambda: memory.expired() and destination.fill_(0))

    Emulator.transfer = late  # type: ignore[method-assign]


def synchronize_returns_early() -> None:
    Emulator.synchronize = lambda self: None  # type: ignore[method-assign]


def float64_as_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    return result.copy_(result.float()) if result.dtype == torch.float64 else result


def flush_float16(x: Tensor) -> Tensor:
    return x * (x.abs() >= torch.finfo(x.dtype).tiny) if x.dtype == torch.float16 else x


def float16_nan(op: Any, *args: Any, **kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    return result.fill_(math.nan) if result.dtype == torch.float16 and len(result) >= 32 else result


def stale_bias_correction(op: Any, *args: Any, **kwargs: Any) -> Any:
    *state, steps = args
    return op(*state, [(step - 1).clamp(min=1) for step in steps], **kwargs)


def warns_of_fallback(op: Any, *args: Any, **kwargs: Any) -> Any:
    warnings.warn("aten::linalg_cholesky_ex will fall back to the CPU", stacklevel=1)
    return op(*args, **kwargs)


def cannot_run(*_: object, **__: object) -> Any:
    raise RuntimeError("the first kernel fails")


def solver_crashes(*_: object, **__: object) -> Any:
    raise RuntimeError("solver error: INTERNAL_ERROR. Try one of the other supported backends.")


def refuses_once() -> Interceptor:
    calls = itertools.count()

    def run(op: Any, *args: Any, **kwargs: Any) -> Any:
        if not next(calls):
            raise NotImplementedError("not implemented")
        return op(*args, **kwargs)

    return run


def float64_zeros(op: Any, *args: Any, **kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    return result.zero_() if result.dtype == torch.float64 else result


def integers_through_float64(op: Any, x: Tensor, **kwargs: Any) -> Any:
    result = op(x, **kwargs)
    return result.copy_(result.double()) if result.dtype == torch.int64 else result


def needs_the_input_gradient(op: Any, *args: Any) -> Any:
    by_input, *by_parameters = op(*args)
    is_wanted = args[-1][0]
    return by_input, *(g if g is None or is_wanted else g.zero_() for g in by_parameters)


def one_pass_layer_norm(
    op: Any, x: Tensor, shape: Any, weight: Tensor, bias: Tensor, eps: float
) -> Any:
    _, mean, rstd = op(x, shape, weight, bias, eps)
    variance = (x.float() ** 2).mean(-1, keepdim=True) - mean.float() ** 2
    rstd = (variance.clamp(min=0) + eps).rsqrt().to(rstd.dtype)
    return ((x - mean) * rstd * weight + bias).to(x.dtype), mean, rstd


def drops_the_tail(y: Tensor, x: Tensor, *_: object) -> Tensor:
    ragged = y.numel() == 1 and x.numel() > 4096 and x.numel() % 32
    return y - x.flatten()[-1] if ragged else y


def wraps_indices(op: Any, x: Tensor, dim: int, index: Tensor) -> Any:
    return op(x, dim, index % 2**16)


def uses_its_input_as_scratch(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = op(x, *args, **kwargs)
    if x.is_contiguous() and x.numel() > 4096:
        x.view(-1)[-1] = 0
    return result


def reuses_a_close_scalar() -> Interceptor:
    compiled: dict[object, float] = {}

    def run(op: Any, x: Tensor, *args: Any, value: float = 1, **kwargs: Any) -> Any:
        cached = compiled.setdefault((x.shape, round(value, 6)), value)
        return op(x, *args, value=cached, **kwargs)

    return run


def forgets_the_second_launch(op: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    return op([*tensors[:128], *map(torch.zeros_like, tensors[128:])], *args, **kwargs)


def replay_skips_a_kernel() -> None:
    replay = EmulatedGraph.replay

    def without_the_last(graph: EmulatedGraph) -> None:
        last = graph.nodes.pop()
        replay(graph)
        graph.nodes.append(last)

    mock.patch.object(EmulatedGraph, "replay", without_the_last).start()
