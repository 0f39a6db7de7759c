"""Taking rows in blocks, which bounds memory. The backend chooses their size."""

from typing import NamedTuple

import torch
from torch import Tensor


class Blocking(NamedTuple):
    rows: int  # that the encoder takes at once
    elements: int  # in the fast path's largest tensor
    # On a CPU, exp2 is up to four times as fast as exp. XLA would hand it to the host.
    base_two: bool = False


FEW_LAUNCHES = Blocking(8192, 2**24)
IN_CACHE = Blocking(1024, 2**19, base_two=True)


def row_blocks(matrix: Tensor, rows: int) -> list[Tensor]:
    """Like `split`, but one block costs no op, forward or backward."""
    if len(matrix) <= rows:
        return [matrix]
    return [matrix[start : start + rows] for start in range(0, len(matrix), rows)]


def join_rows(blocks: list[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
