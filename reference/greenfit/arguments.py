"""Conversion and validation of what callers pass in."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from greenfit.blocks import row_blocks
from greenfit.errors import ArgumentError

Array: TypeAlias = Tensor | npt.NDArray[Any]

LARGEST_SEED = 2**32 - 1

_ROWS_CHECKED_AT_ONCE = 2**16  # isfinite makes temporaries as large as its input


def require_integer(name: str, value: object, *, least: int = 1, most: float = math.inf) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_integer and least <= value <= most):  # type: ignore[operator]
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be an integer {span}, not {value!r}")


def require_seed(value: object) -> None:
    require_integer("seed", value, least=0, most=LARGEST_SEED)


def require_non_negative(name: str, value: object) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ArgumentError(f"{name} must be a finite number, 0 or more, not {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_instance(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be an object such as {example}, not {value!r:.60}")


def require_float32(name: str, parameter: Tensor) -> None:
    if parameter.dtype != torch.float32:
        raise ArgumentError(f"{name} must be float32, not {parameter.dtype}; call {name}.float()")


def require_finite(name: str, tensor: Tensor) -> Tensor:
    """Reads the device, so it has no place inside a training step."""
    blocks = row_blocks(tensor, _ROWS_CHECKED_AT_ONCE) if tensor.ndim else [tensor]
    if not all(block.isfinite().all() for block in blocks):
        raise ArgumentError(
            f"{name} holds NaN, infinity or a value too large for float32; drop or rescale it"
        )
    return tensor


def as_tensor(name: str, value: Array, *, copy: bool = True, narrow: bool = True) -> Tensor:
    """A dense tensor of real numbers, floating or integer as the caller's was.

    An array of floats becomes float32, unless it is wider and `narrow` is off.
    """
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise ArgumentError(f"{name} must be a dense tensor of real numbers")
        return value
    if np.ma.is_masked(value):
        raise ArgumentError(f"{name} has masked entries; fill or drop them")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # as from a data frame with bool or nullable columns
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ArgumentError(
            f"{name} must hold real numbers, not {array.dtype}; convert, fill or drop the rest"
        )
    # A copy also mends what torch refuses: negative strides, foreign byte order, read-only data.
    with np.errstate(over="ignore"):
        floating = np.float32 if narrow or array.itemsize <= 4 else np.float64
        dtype: type = floating if array.dtype.kind == "f" else np.int64
        if array.dtype.kind == "u" and array.max(initial=0) >= np.uint64(2**63):
            dtype = np.uint64
        if copy or any(step <= 0 or step % array.itemsize for step in array.strides):
            return torch.from_numpy(np.array(array, dtype, order="C"))
        return torch.from_numpy(np.require(array, dtype, ["C", "A", "W"]))


def as_matrix(name: str, value: Array, *, columns: int | None = None) -> Tensor:
    """A float32 matrix with at least one row and one column, on the device where it was."""
    tensor = as_tensor(name, value)
    if tensor.ndim != 2 or columns not in (None, tensor.shape[1]):
        raise ArgumentError(
            f"{name} must have shape [rows, {columns or 'columns'}], not {list(tensor.shape)}"
        )
    if tensor.numel() == 0:
        raise ArgumentError(f"{name} is empty: its shape is {list(tensor.shape)}")
    return tensor.float()


def as_targets(
    name: str, value: Array, *, rows: int, columns: int | None = None, check: bool = True
) -> Tensor:
    """A float32 matrix of `rows` rows, finite if `check`. A vector counts as one column."""
    tensor = as_tensor(name, value)
    matrix = as_matrix(name, tensor[:, None] if tensor.ndim == 1 else tensor, columns=columns)
    if len(matrix) != rows:
        raise ArgumentError(f"{name} has {len(matrix)} rows, but its inputs have {rows}")
    return require_finite(name, matrix.detach()) if check else matrix.detach()
