"""The user's Φ and y, or a problem of their sizes. Files are mapped, and read in blocks."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from greenproof.support.errors import CommandError

ArrayOrTensor = npt.NDArray[Any] | Tensor

_BLOCK = 2**21  # elements
_REMEDY = "Save one array of real numbers with numpy.save, or one tensor with torch.save."
_REAL = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
)


def blocks(rows: int, columns: int) -> Iterator[slice]:
    size = max(_BLOCK // columns, columns)
    return (slice(start, start + size) for start in range(0, rows, size))


def _loaded(path: Path) -> object:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="c", allow_pickle=False)
        # torch cannot map its legacy format, which is no zip archive.
        can_map = zipfile.is_zipfile(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)


def _pickle_protocol(path: Path) -> int | None:
    """Of a file from `torch.save`, in either format, if it states one. Nothing is unpickled."""
    with suppress(Exception), ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(file))
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            file = stack.enter_context(archive.open(name))
        opcode, protocol = file.read(2)
        return protocol if opcode == pickle.PROTO[0] else None
    return None


def _why_unreadable(path: Path) -> str:
    protocol = None if path.suffix.lower() == ".npy" else _pickle_protocol(path)
    if protocol not in (4, 5):
        why = "is damaged, of another format, or holds pickled objects, which are never loaded"
        return f"{why}. {_REMEDY}"
    return (
        f"uses pickle protocol {protocol}, which torch cannot load as weights only, and any other "
        "way could run code in it. Save the tensor with torch.save and no pickle_protocol, or "
        "with numpy.save."
    )


def mapped(option: str, path: Path) -> ArrayOrTensor:
    """Only its header has been read, unless it has torch's legacy format."""
    if path.suffix.lower() not in (".npy", ".pt", ".pth"):
        raise CommandError(f"{option} {path} is no .npy or .pt file. {_REMEDY}")
    if not path.is_file():
        raise CommandError(f"there is no file {path}. Correct {option}.")
    try:
        found = _loaded(path)
    except OSError:
        raise
    except Exception:  # torch's reader raises many kinds on a damaged file
        raise CommandError(f"{option} {path} {_why_unreadable(path)}") from None
    if isinstance(found, np.ndarray) and found.dtype.kind in "biuf":
        return found
    is_dense = isinstance(found, Tensor) and found.layout == torch.strided and not found.is_nested
    if isinstance(found, Tensor) and is_dense and found.dtype in _REAL and not found.is_meta:
        return found.detach()
    kind = (
        f"{type(found).__name__} of {found.dtype}"
        if isinstance(found, np.ndarray | Tensor)
        else type(found).__name__
    )
    raise CommandError(f"{option} {path} holds {kind}, but no dense real numbers. {_REMEDY}")


def as_matrices(phi: ArrayOrTensor, y: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    if phi.ndim != 2 or 0 in phi.shape:
        raise CommandError(f"--phi has the shape {list(phi.shape)}. It needs [rows, anchors].")
    if y.ndim not in (1, 2) or 0 in y.shape or len(y) != len(phi):
        raise CommandError(
            f"--y has the shape {list(y.shape)}. It needs [{len(phi)}] or [{len(phi)}, targets], "
            "a row for each of --phi."
        )
    return phi, y[:, None] if y.ndim == 1 else y


def _floating_type(array: ArrayOrTensor) -> torch.dtype:
    """One that holds its numbers, since `greenfit.solve` answers for them as they are given."""
    is_float = array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"
    return torch.float32 if array.itemsize <= (4 if is_float else 2) else torch.float64


def bytes_needed(array: ArrayOrTensor) -> int:
    """For `as_floats`, and for the solvers' float32 copy of what is wider."""
    return math.prod(array.shape) * (4 if _floating_type(array) == torch.float32 else 12)


def _is_usable_in_place(array: ArrayOrTensor) -> bool:
    if isinstance(array, Tensor):
        return array.dtype == _floating_type(array) and array.is_contiguous()
    is_plain = array.dtype in (np.float32, np.float64)
    return bool(is_plain and array.flags.c_contiguous and array.flags.aligned)


def as_floats(option: str, array: ArrayOrTensor) -> Tensor:
    in_place, dtype = _is_usable_in_place(array), _floating_type(array)
    whole = torch.as_tensor(array) if in_place else torch.empty(array.shape, dtype=dtype)
    for rows in blocks(*array.shape):
        if not in_place:
            part = array[rows]
            with np.errstate(over="ignore"):
                whole[rows] = torch.as_tensor(
                    part if isinstance(part, Tensor) else np.array(part, np.float64)
                )
        if not (finite := whole[rows].float().isfinite().all(1)).all():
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
