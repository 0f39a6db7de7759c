"""The cases that try one op along each axis: size, layout, values and history."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from greenproof.sweeps import draws
from greenproof.sweeps.core import sizes
from greenproof.sweeps.core.operands import Build
from greenproof.sweeps.core.table import ELEMENTWISE, MOVEMENT, Row
from greenproof.sweeps.draws import Shape
from greenproof.sweeps.layouts import OF_MATRICES, SHARED

_LAYOUTS = (*OF_MATRICES, *SHARED)
# Enough calls to see a fault that strikes once in 200, with a chance of 99.7% or better.
_CALLS_FOR_RARE_FAULTS = 1200
_FRESH_CALLS = 16


@dataclass(frozen=True)
class Recipe:
    build: Build
    shape: Shape
    regime: str = "normal"
    layouts: tuple[str, ...] = ("contiguous",)  # per operand; the last one serves the rest
    form: str = "plain"  # or "inplace", "out"
    dtype: torch.dtype = torch.float32
    repeats: int = 1
    used_allocator: bool = False
    output_mask: tuple[bool, ...] | None = None  # None: as the build has it


def _regimes_for_sums(row: Row) -> tuple[str, ...]:
    if "sums" not in row.traits:
        return ("normal",)
    return ("normal", "sparse") if "structured" in row.traits else ("normal", "integers", "sparse")


def _sized(row: Row, shapes: tuple[Shape, ...], seed: int) -> Iterator[Recipe]:
    """Every shape dense and once strided. Builds and layouts take turns, shifted by the seed."""
    regimes = _regimes_for_sums(row)
    for turn, shape in enumerate(shapes, start=seed):
        builds = row.builds if "sums" in row.traits else row.builds[:1]
        for build, regime in product(builds, regimes):
            yield Recipe(build, shape, regime, used_allocator=True)
        layout = ("transposed", "sliced", "offset", "padded-rows")[turn % 4]
        yield Recipe(row.builds[turn % len(row.builds)], shape, regimes[-1], (layout,))


def by_size(row: Row, seed: int) -> Iterator[Recipe]:
    random = torch.Generator().manual_seed(seed)
    ragged = tuple(int(torch.randint(2, 48, (), generator=random)) for _ in row.sizes.typical[0])
    if row.sizes is sizes.LEAST_SQUARES:
        ragged = (sum(ragged), *ragged[1:])
    yield from _sized(row, (*row.sizes.quick, ragged), seed)
    if row.long_list:
        yield from (Recipe(row.long_list, shape) for shape in sizes.LONG_LISTS)


def by_large_size(row: Row, seed: int) -> Iterator[Recipe]:
    yield from _sized(row, row.sizes.full, seed)
    for shape in sizes.BEYOND_FLOAT32_INDEX if "vast" in row.traits else ():
        yield Recipe(row.builds[0], shape, "sparse" if "sums" in row.traits else "normal")


def by_layout(row: Row, seed: int) -> Iterator[Recipe]:
    forms = ["plain", *(form for form in ("inplace", "out") if form in row.traits)]
    small, larger = row.sizes.typical[0], row.sizes.typical[1:]
    for form, layout in product(forms, _LAYOUTS):
        for shape in larger:
            yield Recipe(row.builds[0], shape, layouts=(layout,), form=form)
        if layout not in ("contiguous", *SHARED):
            # Kernels often handle operands that all match, and miss one that differs.
            yield Recipe(row.builds[0], small, layouts=(layout, "contiguous"), form=form)
            yield Recipe(row.builds[0], small, layouts=("contiguous", layout), form=form)
    for build, layout in product(row.builds[1:], _LAYOUTS):
        yield Recipe(build, larger[0], layouts=(layout,))


def by_mask(row: Row, seed: int) -> Iterator[Recipe]:
    """Every choice of gradients, as frozen layers and inputs make them."""
    for mask, shape in product(product((True, False), repeat=3), row.sizes.typical):
        if any(mask):
            yield Recipe(row.builds[0], shape, output_mask=mask)


def _valued(row: Row, regimes: tuple[str, ...], builds: int | None = None) -> Iterator[Recipe]:
    # A sum's limit grows with its length, so sums are also tried short, where it is tight.
    shapes = row.sizes.typical[1:2] if row in (*MOVEMENT, *ELEMENTWISE) else row.sizes.typical[:2]
    for build, regime, shape in product(row.builds[:builds], regimes, shapes):
        yield Recipe(build, shape, regime)


def by_value(row: Row, seed: int) -> Iterator[Recipe]:
    return _valued(row, ("wide", "edges") if row in MOVEMENT else draws.FINITE)


def with_nonfinite(row: Row) -> Iterator[Recipe]:
    # Later builds multiply by flags, which XLA turns into a selection; no guard relies on that.
    return _valued(row, draws.NONFINITE, builds=3)


def with_subnormals(row: Row, dtype: torch.dtype) -> Iterator[Recipe]:
    yield Recipe(row.builds[0], row.sizes.typical[0], "subnormal", dtype=dtype)


def in_type(row: Row, dtype: torch.dtype, seed: int) -> Iterator[Recipe]:
    """Sizes and layouts in another type, with values that every such type can hold."""
    for case in (*by_size(row, seed), *by_layout(row, seed)):
        if case.form == "plain" and math.prod(case.shape) < 2**18 and max(case.shape) < 2000:
            yield replace(case, dtype=dtype)
    yield from (replace(case, dtype=dtype) for case in _valued(row, ("moderate", "edges")))


def by_history(row: Row, seed: int) -> Iterator[Recipe]:
    calls = _CALLS_FOR_RARE_FAULTS if "racy" in row.traits else 8
    yield Recipe(row.builds[0], row.sizes.typical[1], repeats=calls, used_allocator=True)
    # One shape with new values and scalars, for a kernel that caches by shape or address.
    form = "inplace" if "inplace" in row.traits else "plain"
    yield from [Recipe(row.builds[:2][-1], row.sizes.typical[0], form=form)] * _FRESH_CALLS


def by_long_history(row: Row, seed: int) -> Iterator[Recipe]:
    yield Recipe(row.builds[0], row.sizes.typical[0], repeats=_CALLS_FOR_RARE_FAULTS)
