"""Shapes around tile and integer-width boundaries, per family of ops."""

from dataclasses import dataclass

from greenproof.sweeps.draws import Shape


@dataclass(frozen=True)
class Sizes:
    typical: tuple[Shape, ...]  # for the sweeps that are not about size
    quick: tuple[Shape, ...]
    full: tuple[Shape, ...]


def _around(*exponents: int) -> list[int]:
    return [2**exponent + step for exponent in exponents for step in (-1, 0, 1)]


# Any shape; the last axis is the columns.
ARRAYS = Sizes(
    typical=((5, 7), (2, 19, 67)),
    quick=(
        *((1, 1), (1, 7), (3, 1), (2, 3), (8, 16), (17, 15), (31, 33), (64, 32), (65, 129)),
        *((48, 256), (257, 9), (3, 513), (4099, 3), (2, 4097), (2, 3, 5, 9)),
        *((65537, 1), (1, 65539), (3, 1, 5, 1), (2, 1, 3, 2, 2, 3)),
    ),
    full=(
        *((size, 3) for size in _around(*range(2, 17))),
        *((2, size) for size in _around(*range(2, 17))),
        *((1024, 256), (65537, 2, 2), (4, 3, 257, 65), (1, 2**20 + 1), (2**20 + 3, 1)),
    ),
)
# Rows stand for tensors: more than one launch takes.
LONG_LISTS = ((131, 2), (263, 5))
# Past 2²⁴, an index no longer survives a trip through float32.
BEYOND_FLOAT32_INDEX = ((2**24 + 3, 1),)

# (rows, inner, columns)
PRODUCTS = Sizes(
    typical=((5, 3, 7), (37, 67, 19)),
    quick=(
        *((1, 1, 1), (1, 7, 1), (7, 1, 9), (1, 4, 129), (129, 5, 1), (16, 16, 16), (17, 33, 31)),
        *((64, 8, 64), (65, 127, 63), (128, 128, 128), (129, 257, 65), (256, 256, 256)),
        *((513, 3, 257), (3, 1025, 5), (32, 4096, 32), (9, 17, 2000), (8, 32769, 8)),
        *((3, 65537, 2), (65537, 3, 2), (3, 4, 65537)),
    ),
    full=(
        *((size, 9, 5) for size in _around(*range(2, 17))),
        *((5, size, 9) for size in _around(*range(2, 17))),
        *((9, 5, size) for size in _around(*range(2, 17))),
        *((size, size, size) for size in _around(5, 6, 7, 8, 9)),
        *((1025, 1023, 1024), (128, 16384, 128), (64, 40000, 64), (4096, 256, 256)),
        *((4, 16, 2**19), (4, 2**20 + 1, 3)),
    ),
)

# (*batch, order, right-hand sides)
SYSTEMS = Sizes(
    typical=((5, 3), (33, 7), (3, 9, 4)),
    quick=(
        *((1, 1), (2, 1), (3, 2), (8, 8), (15, 1), (17, 33), (32, 3), (63, 10), (64, 64), (65, 2)),
        *((128, 10), (129, 1), (257, 3), (16, 2000), (2, 7, 1), (2, 33, 200), (2, 3, 4, 5)),
        (300, 3, 2),
    ),
    full=(
        *((size, 3) for size in _around(*range(2, 10))),
        *((19, size) for size in _around(*range(2, 13))),
        *((1024, 2), (1025, 9), (256, 2000), (5, 129, 257), (4099, 2, 1)),
    ),
)

# (rows, unknowns, right-hand sides)
LEAST_SQUARES = Sizes(
    typical=((9, 3, 2), (67, 19, 3)),
    quick=((2, 1, 1), (17, 4, 1), (129, 33, 5), (1056, 32, 3), (40, 9, 2000)),
    full=((4160, 64, 3), (16512, 128, 10), (65537, 5, 1)),
)
