"""Argument lists that several rows of the table share, or that take more than a line."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from greenproof.sweeps.draws import Draw

# Positional arguments; a dict at the end holds keywords.
Build = Callable[[Draw], tuple[Any, ...]]


def one(d: Draw) -> tuple[Any, ...]:
    return (d.any_float(),)


def two(d: Draw) -> tuple[Any, ...]:
    return d.values(), d.values()


def with_row(d: Draw) -> tuple[Any, ...]:
    return d.values(), d.values(d.columns)


def with_column(d: Draw) -> tuple[Any, ...]:
    return d.values(), d.values(*d.shape[:-1], 1)


def with_host_scalar(d: Draw) -> tuple[Any, ...]:
    return d.values(), d.on_host(d.scalar(0.3))


def positive(d: Draw) -> tuple[Any, ...]:
    return (d.any_float().abs(),)


def angle(d: Draw) -> tuple[Any, ...]:
    return (d.values().clamp(-1e5, 1e5),)


def half_equal(d: Draw) -> tuple[Any, ...]:
    values = d.values()
    return values, torch.where(d.flags(), values, values.nextafter(d.plain()))


def many(d: Draw) -> tuple[Any, ...]:
    """A tensor per row."""
    return ([d.dense(each.clone()) for each in d.matrix()],)


def one_false(d: Draw) -> tuple[Any, ...]:
    flags = torch.ones(d.shape, dtype=torch.bool)
    flags.view(-1)[-1 if d.flags(1) else int(d.integers(flags.numel(), 1))] = False
    return (flags,)


def square(d: Draw) -> tuple[Any, ...]:
    return (values := d.values()), values


def factors(d: Draw) -> tuple[Any, ...]:
    return d.values(*d.shape[:2]), d.values(*d.shape[1:])


def stacked_factors(d: Draw) -> tuple[Any, ...]:
    return d.values(2, *d.shape[:2]), d.values(2, *d.shape[1:])


def many_factors(d: Draw) -> tuple[Any, ...]:
    """The inner size is the number of products: launch grids run out at 65,535."""
    rows, count, columns = d.shape
    return d.values(count, min(rows, 2), 3), d.values(count, 3, min(columns, 2))


def linear(d: Draw) -> tuple[Any, ...]:
    rows, inputs, outputs = d.shape
    return d.values(rows, inputs), d.values(outputs, inputs), d.values(outputs)


def linear_backward(d: Draw) -> tuple[Any, ...]:
    inputs, rows, outputs = d.shape  # the longest sum is the one over rows
    return d.values(rows, inputs), d.values(rows, outputs), d.values(outputs, inputs), [True] * 3


def gram(d: Draw) -> tuple[Any, ...]:
    phi = d.values(d.shape[1], min(d.shape[0], d.shape[2]))
    return d.mirror(phi), phi


def layer_norm(d: Draw) -> tuple[Any, ...]:
    return d.values(), [d.columns], d.plain(d.columns), d.plain(d.columns), 1e-5


def layer_norm_backward(d: Draw) -> tuple[Any, ...]:
    # The kernels cube 1/σ, which leaves float32's range for inputs beyond these.
    x = d.values().clamp(-1e9, 1e9)
    variance, mean = torch.var_mean(x.double(), -1, correction=0, keepdim=True)
    statistics = d.dense(mean.float()), d.dense((variance + 1e-5).rsqrt().float())
    gradient = d.values() if d.regime in ("sparse", "integers") else d.plain()
    return gradient, x, [d.columns], *statistics, d.plain(d.columns), d.plain(d.columns), [True] * 3


def nll(d: Draw) -> tuple[Any, ...]:
    return d.matrix(), d.dense(d.indices(d.columns, d.rows)), None, 1, -100


def adamw(step: float) -> Build:
    def build(d: Draw) -> tuple[Any, ...]:
        shapes = [d.shape, (d.columns,)]
        parameters, gradients, means = ([d.dense(d.values(*s)) for s in shapes] for _ in range(3))
        squares = [d.dense(d.values(*shape).square()) for shape in shapes]
        if step == 1:
            means, squares = ([d.dense(torch.zeros(s)) for s in shapes] for _ in range(2))
        options = {
            "lr": 1e-3 if step < 100 else abs(d.number()) / 100,
            "beta1": 0.9,
            "beta2": 0.999,
            "weight_decay": 0.01,
            "eps": 1e-8,
        }
        flags = {"amsgrad": False, "maximize": False}
        steps = [d.scalar(step) for _ in shapes]
        return parameters, gradients, means, squares, [], steps, options | flags

    return build


def _each(make: Callable[[Draw], Tensor] = Draw.values) -> Callable[[Draw], list[Tensor]]:
    """A list as an optimizer passes it: tensors of unlike shapes."""
    return lambda d: [make(d), make(d).flatten()[: d.columns].clone()]


tensor_list, nonzero_list, zero_list = _each(), _each(Draw.nonzero), _each(lambda d: 0 * d.plain())
