"""The user's Φ and y, or a problem of their sizes. Files are mapped, and read in blocks."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from greenproof.support.errors import CommandError

Array = npt.NDArray[Any] | Tensor

_BLOCK = 2**21  # elements
_REAL = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


def blocks(rows: int, columns: int) -> Iterator[slice]:
    size = max(_BLOCK // columns, columns)
    return (slice(start, start + size) for start in range(0, rows, size))


def _loaded(path: Path) -> object:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="c", allow_pickle=False)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def mapped(option: str, path: Path) -> Array:
    """Only its header has been read."""
    remedy = "Save one array of real numbers with numpy.save, or one tensor with torch.save."
    if path.suffix.lower() not in (".npy", ".pt", ".pth"):
        raise CommandError(f"{option} {path} is no .npy or .pt file. {remedy}")
    if not path.is_file():
        raise CommandError(f"there is no file {path}. Correct {option}.")
    try:
        found = _loaded(path)
    except OSError:
        raise
    except Exception:  # torch's reader raises many kinds on a damaged file
        why = "is damaged, of another format, or holds pickled objects, which are never loaded"
        raise CommandError(f"{option} {path} {why}. {remedy}") from None
    if isinstance(found, np.ndarray) and found.dtype.kind in "biuf":
        return found
    is_dense = isinstance(found, Tensor) and found.layout == torch.strided and not found.is_nested
    if isinstance(found, Tensor) and is_dense and found.dtype in _REAL and not found.is_meta:
        return found.detach()
    raise CommandError(
        f"{option} {path} holds {type(found).__name__}, but no dense real numbers. {remedy}"
    )


def as_matrices(phi: Array, y: Array) -> tuple[Array, Array]:
    if phi.ndim != 2 or 0 in phi.shape:
        raise CommandError(f"--phi has the shape {list(phi.shape)}. It needs [rows, anchors].")
    if y.ndim not in (1, 2) or 0 in y.shape or len(y) != len(phi):
        raise CommandError(
            f"--y has the shape {list(y.shape)}. It needs [{len(phi)}] or [{len(phi)}, targets], "
            "a row for each of --phi."
        )
    return phi, y[:, None] if y.ndim == 1 else y


def is_usable_in_place(array: Array) -> bool:
    if isinstance(array, Tensor):
        return array.dtype == torch.float32 and array.is_contiguous()
    return bool(array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned)


def in_float32(option: str, array: Array) -> Tensor:
    in_place = is_usable_in_place(array)
    whole = torch.as_tensor(array) if in_place else torch.empty(array.shape)
    for rows in blocks(*array.shape):
        if not in_place:
            part = array[rows]
            with np.errstate(over="ignore"):
                whole[rows] = torch.as_tensor(
                    part if isinstance(part, Tensor) else np.array(part, np.float32)
                )
        if not (finite := whole[rows].isfinite().all(1)).all():
            raise CommandError(
                f"row {rows.start + int(finite.int().argmin())} of {option} holds NaN, infinity or "
                "a value too large for float32. Drop or rescale it."
            )
    return whole


def drawn(rows: int, anchors: int, targets: int) -> tuple[Tensor, Tensor]:
    """Overlapping Gaussian bumps, as the workload makes them, and smooth targets with noise."""
    generator = torch.Generator().manual_seed(0)
    points, centres, waves = (
        torch.randn(count, 3, generator=generator) for count in (rows, anchors, targets)
    )
    phi = torch.empty(rows, anchors)
    for part in blocks(rows, anchors):
        phi[part] = torch.cdist(points[part], centres).square_().div_(-4).exp_()
    noise = torch.randn(rows, targets, generator=generator)
    return phi, (points @ waves.T).sin_().add_(noise, alpha=0.1)
