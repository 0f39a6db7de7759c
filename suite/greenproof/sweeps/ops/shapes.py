"""The shapes on which each kind of op is tried."""

from dataclasses import dataclass, replace

from greenproof.sweeps.draws import Shape


@dataclass(frozen=True)
class Shapes:
    usual: tuple[Shape, ...]  # each meets every layout, value range and argument
    degenerate: tuple[Shape, ...] = ()  # each meets every argument
    large: tuple[Shape, ...] = ()  # each is tried once in each type
    full: tuple[Shape, ...] = ()  # likewise, in the full profile
    longest: tuple[Shape, ...] = ()  # in the full profile, and the main type alone
    # At the sizes of real models, and in 16 bits alone. Each is tried once, as plainly as can be.
    real: tuple[Shape, ...] = ()
    real_in_full: tuple[Shape, ...] = ()


ARRAYS = Shapes(
    usual=((3, 5, 9), (67,), (17, 33), (2, 130), (2, 8, 5, 4), (3, 1, 7, 1), (2, 3, 1, 2, 2, 3)),
    degenerate=((), (1,), (0,), (2, 0, 3), (1, 1)),
    large=((64, 128), (2, 4099), (1025, 3), (2**17 + 3,), (2, 1, 2, 1, 2, 2, 1, 2, 3)),
    full=((257, 255), (65537, 2), (3, 32769), (2, 32, 33, 65), (2**20 + 3,), (1024, 1024)),
    real_in_full=((4, 512, 4096),),
)
# Past 2²⁴, a position no longer survives a trip through float32.
POSITIONS = replace(ARRAYS, longest=((2**24 + 3,),))
# (rows, inner, columns)
PRODUCTS = Shapes(
    usual=((5, 3, 7), (17, 33, 31), (1, 67, 9), (9, 65, 1), (16, 16, 16), (33, 1, 5), (8, 64, 40)),
    degenerate=((1, 1, 1), (0, 3, 2), (3, 0, 2), (3, 2, 0)),
    large=((129, 127, 65), (2, 4099, 3), (3, 32769, 2), (65537, 2, 3), (2, 3, 65537)),
    full=((256, 256, 256), (513, 255, 257), (77, 768, 320), (1, 4096, 1024), (4, 2**20 + 1, 3)),
    real=((512, 512, 512),),
    real_in_full=((1024, 4096, 1024), (2048, 1024, 2048), (8, 4096, 11008)),
)
# (samples, channels, *space)
LINES = Shapes(
    usual=((2, 4, 9), (1, 3, 33), (3, 1, 16), (2, 8, 5)),
    degenerate=((1, 1, 1), (0, 4, 5), (2, 3, 1)),
    large=((1, 2, 65539), (2, 1030, 7)),
    full=((65537, 2, 4), (4, 64, 1025)),
)
IMAGES = Shapes(
    usual=((2, 4, 7, 9), (1, 3, 16, 16), (3, 1, 5, 12), (1, 8, 6, 6), (2, 6, 11, 4)),
    degenerate=((1, 1, 1, 1), (0, 4, 5, 5), (2, 4, 1, 7), (2, 4, 1, 1)),
    large=((1, 2, 129, 131), (1, 130, 5, 6), (67, 2, 4, 4), (1, 2, 3, 4099)),
    full=((2, 64, 33, 31), (1, 3, 512, 512), (65537, 1, 3, 3), (1, 65538, 3, 3)),
    real_in_full=((8, 128, 64, 64),),
)
VOLUMES = Shapes(
    usual=((2, 2, 4, 5, 6), (1, 4, 7, 3, 4), (1, 1, 6, 6, 6)),
    degenerate=((1, 1, 1, 1, 1), (0, 2, 4, 4, 4), (2, 2, 1, 5, 5)),
    large=((1, 2, 17, 18, 33),),
    full=((2, 16, 16, 31, 33),),
)
CHANNELS = Shapes(
    usual=(*IMAGES.usual, *LINES.usual[:2], VOLUMES.usual[0], (9, 6)),
    degenerate=(*IMAGES.degenerate, (2, 1)),
    large=(*IMAGES.large, (4099, 2)),
    full=IMAGES.full,
    real_in_full=IMAGES.real_in_full,
)
# For the first layers of vision and audio models, with their large kernels and strides.
PICTURES = Shapes(usual=((1, 3, 32, 32), (2, 1, 36, 46), (1, 4, 28, 43)))
# Whole tiles of channels, on which libraries take their fastest paths.
FEATURE_MAPS = Shapes(
    usual=((2, 16, 8, 8), (3, 32, 7, 7), (1, 64, 4, 4)),
    real=((2, 64, 32, 32),),
    real_in_full=((2, 320, 64, 64),),
)
# (samples, heads, queries, width), with the widths of real models' heads
HEADS = Shapes(
    usual=((2, 2, 5, 8), (1, 4, 17, 64), (1, 2, 33, 40), (2, 4, 1, 128), (1, 2, 9, 80)),
    degenerate=((1, 1, 1, 1), (0, 2, 3, 8)),
    large=((1, 2, 129, 32), (1, 1, 5, 160), (1, 2, 3, 256), (1, 1, 9, 512), (1, 2, 7, 96)),
    full=((1, 2, 1025, 64), (2, 8, 256, 40), (1, 32, 64, 128), (1, 1, 4097, 16)),
    real_in_full=((2, 8, 512, 64), (1, 16, 2048, 128)),
)
# (steps, samples, width)
SEQUENCES = Shapes(
    usual=((3, 2, 5), (2, 1, 16), (1, 3, 7)), large=((2, 33, 65),), full=((2, 64, 256),)
)
# (*batch, order, right-hand sides)
SYSTEMS = Shapes(
    usual=((5, 3), (17, 1), (3, 9, 4), (2, 1, 4, 2), (33, 7)),
    degenerate=((1, 1), (2, 1, 1)),
    large=((65, 2), (129, 3), (300, 2, 2)),
    full=((257, 9), (513, 1), (4099, 3, 1)),
)
