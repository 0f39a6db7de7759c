"""The sweeps' awkward sizes, layouts and values, as parameters of a test."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from greenproof.capture.call import type_name
from greenproof.sweeps.layouts import CONTIGUOUS, LAYOUTS
from greenproof.sweeps.ops.operands import Operands

# Rows, columns and a product's inner length: on the edges of tiles, and one to either side.
_SIZES = (33, 129, 65), (1, 17, 31), (15, 64, 128), (64, 255, 33), (5, 1025, 257), (3, 4099, 16)
_STRIDED = "transposed", "sliced", "padded-rows"
_VALUES = {"tiny": "near zero", "large": "up to 120", "wide": "wide"}
_MARK = "_has_extreme_values"
_DTYPES = torch.float32, torch.float16, torch.bfloat16


@dataclass
class Inputs:
    """One case. Call it with a shape, made of `rows`, `columns` and `inner`, to draw a tensor."""

    rows: int
    columns: int
    inner: int
    dtype: torch.dtype
    device: torch.device
    layout: str = "contiguous"
    values: str = "normal"

    def __post_init__(self) -> None:
        sizes = f"{self.rows}x{self.columns}x{self.inner}"
        # pytest shows this name.
        self.__name__ = "-".join([type_name(self.dtype), sizes, self.layout, self.values])
        self._generator = torch.Generator().manual_seed(zlib.crc32(self.__name__.encode()))

    def __call__(self, *shape: int, requires_grad: bool = False) -> Tensor:
        """By default, of `rows` by `columns`."""
        shape = shape or (self.rows, self.columns)
        regime = _VALUES.get(self.values, "standard normal")
        with torch.device("cpu"):
            values = Operands(shape, regime, self._generator, self.dtype).values()
            layout = LAYOUTS[self.layout]
            layout = layout if len(shape) >= layout.least_dims else CONTIGUOUS
            buffer = layout.buffer(values)
        drawn = layout.view(buffer.to(self.device), shape).detach().requires_grad_(requires_grad)
        vars(drawn)[_MARK] = self.values in _VALUES
        return drawn


def is_extreme(tensor: Tensor) -> bool:
    """Whether it was drawn with tiny, large or widely spread values."""
    return bool(getattr(tensor, _MARK, False))


def awkward_inputs(
    device: str | torch.device = "cpu",
    dtypes: Sequence[torch.dtype] = _DTYPES,
    *,
    strided: bool = True,
) -> list[Inputs]:
    """For `pytest.mark.parametrize`. Without `strided`, every tensor is contiguous."""
    cases = [(sizes, "contiguous", "normal") for sizes in _SIZES]
    cases += [(_SIZES[0], layout, "normal") for layout in ("offset", *_STRIDED * strided)]
    cases += [(_SIZES[0], "contiguous", values) for values in _VALUES]
    return [
        Inputs(*sizes, dtype, torch.device(device), layout, values)
        for dtype, (sizes, layout, values) in product(dtypes, cases)
    ]
