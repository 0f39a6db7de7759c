"""Outputs of more than 2²⁸ elements, as of a vocabulary head.

The operands hold small integers and repeat after a prime number of rows. So the output is exact
and repeats as well, and the host needs to compute only its first block.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import HOST
from greenproof.numerics.measure import Measurement, compare_exactly

aten = torch.ops.aten

PERIOD, BLOCKS, COLUMNS = 251, 33, 2**15 + 3
_INNER = 4

Place = Callable[..., Tensor]


# Each is given `rows(width)`, an operand with a row for each of the output's, and `fixed(*shape)`.
CALLS: dict[str, Callable[[Place, Place], Any]] = {
    "mm": lambda rows, fixed: rows(_INNER) @ fixed(_INNER, COLUMNS),
    "addmm": lambda rows, fixed: aten.linear(rows(_INNER), fixed(COLUMNS, _INNER), fixed(COLUMNS)),
    "bmm": lambda rows, fixed: aten.bmm(rows(_INNER)[None], fixed(1, _INNER, COLUMNS))[0],
    "add": lambda rows, fixed: rows(1) + fixed(COLUMNS),
    "mul": lambda rows, fixed: (rows(1) * fixed(COLUMNS)).mul_(fixed(COLUMNS)),
    "where": lambda rows, fixed: torch.where(rows(1) > 0, fixed(COLUMNS), rows(1)),
    "clone": lambda rows, fixed: rows(1).expand(-1, COLUMNS).contiguous(),
    "cat": lambda rows, fixed: torch.cat([rows(3), rows(1).expand(-1, COLUMNS - 3)], 1),
    "embedding": lambda rows, fixed: aten.embedding(fixed(9, COLUMNS), (rows(1)[:, 0] + 4).long()),
    "constant_pad_nd": lambda rows, fixed: aten.constant_pad_nd(rows(3), [COLUMNS - 3, 0], 7),
    "relu": lambda rows, fixed: (rows(1) - fixed(COLUMNS)).relu_(),
    "cumsum": lambda rows, fixed: (rows(1) - fixed(COLUMNS)).cumsum(1),
    "sum": lambda rows, fixed: (rows(1) - fixed(COLUMNS)).sum(1),
    "amax": lambda rows, fixed: (rows(1) * fixed(COLUMNS)).amax(1),
}
LONG_SUMS = ("cumsum", "sum")  # which are not exact in 16 bits


def _run(name: str, dtype: torch.dtype, device: torch.device, blocks: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randint(-4, 5, shape, generator=generator).to(dtype)

    result: Tensor = CALLS[name](
        lambda width: draw(PERIOD, width).repeat(blocks, 1).to(device),
        lambda *shape: draw(*shape).to(device),
    )
    return result


def measure(name: str, dtype: torch.dtype, device: torch.device, seed: int) -> Measurement:
    block, whole = _run(name, dtype, HOST, 1, seed), _run(name, dtype, device, BLOCKS, seed)
    what = f"{name} on {PERIOD * BLOCKS:,} × {COLUMNS:,} elements"
    if whole.shape != (PERIOD * BLOCKS, *block.shape[1:]):
        return Measurement(torch.inf, 1, f"{what} has shape {list(whole.shape)}")
    for start in range(0, len(whole), PERIOD):
        if not torch.equal(found := whole[start : start + PERIOD].cpu(), block):
            return compare_exactly(f"{what}: from row {start:,} on, output", found, block)
    return Measurement(0, 1, f"{what} is exact")
