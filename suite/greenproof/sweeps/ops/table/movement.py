"""Views, copies, and the ops that make a tensor from nothing."""

import math

import torch
from torch import Tensor

from greenproof.sweeps.ops import shapes
from greenproof.sweeps.ops.entry import ALL, COMPLEX, FLOATS, INTEGERS, NUMBERS, Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.table.arguments import OTHER, Make, resized, shape, size_along

# A view moves no element, so one type of each width will do.
_WIDTHS = "float32 float16 int64 bool"
# Each must fit the type, though torch's CPU kernel takes any for a single element.
_FILLS = (
    *(2, 0),
    lambda d: -1.5 if d.dtype.is_signed else 1,
    lambda d: -math.inf if d.dtype.is_floating_point else 1,
    lambda d: 2**40 + 1 if d.dtype.itemsize == 8 else 100,
)
_FORMATS = (
    None,
    torch.contiguous_format,
    lambda d: torch.channels_last if len(d.shape) == 4 else torch.preserve_format,
)

views = Family("views")
views("alias detach", _WIDTHS)
views("t", _WIDTHS, "", shapes.Shapes(((17, 33), (67,), (2, 130)), ((), (0, 3))))
views(
    "view _unsafe_view",
    _WIDTHS,
    size=(lambda d: [*d.shape[:-1], 1, -1], [-1], lambda d: [d.columns, -1]),
)
views(
    "permute",
    _WIDTHS,
    dims=(
        lambda d: [*range(1, len(d.shape)), 0],
        lambda d: [-1 - axis for axis in range(len(d.shape))],
    ),
)
views("transpose.int", _WIDTHS, dim0=(0, -2), dim1=(-1, 1))
views(
    "expand",
    _WIDTHS,
    size=(lambda d: [2, *d.shape], lambda d: [3 if size == 1 else -1 for size in d.shape]),
    implicit=False,
)
views("slice.Tensor", _WIDTHS, start=(1, None, -2), end=(None, -1, 2**62), step=(1, 2, 3))
views("select.int", _WIDTHS, index=(0, -1, 1))
views("squeeze.dim squeeze.dims unsqueeze", _WIDTHS)
views("unbind.int", _WIDTHS, "", shapes.Shapes(((3, 5, 9), (2, 8, 5, 4), (7,)), ((1,),)))
views(
    "split.Tensor",
    _WIDTHS,
    split_size=(lambda d: 1 + size_along(d) // 3, lambda d: size_along(d) + 1),
)
views("split_with_sizes", _WIDTHS, split_sizes=lambda d: [1, 0, size_along(d) - 1])
views("diagonal", _WIDTHS, offset=(0, 1, -2), dim1=(0, -1), dim2=(1, -2))
views("unfold", _WIDTHS, dimension=(-1, 0), size=(2, 1, 3), step=(1, 2))
views(
    "as_strided",
    _WIDTHS,
    self=lambda d: d.dense(d.values()),
    size=([2, 3], [3, 1]),
    stride=([3, 1], [1, 2], [0, 1]),
    storage_offset=(None, 1),
)


def _in_range(d: Operands) -> Tensor:
    """C leaves the cast of a float undefined where the integer type cannot hold it."""
    x = d.values()
    is_undefined = x.is_floating_point() and not d["dtype"].is_floating_point
    return x.nan_to_num(0, 0, 0).abs().fmod(127) if is_undefined and d["dtype"].itemsize == 1 else x


def _pieces(*sizes: int) -> Make:
    return lambda d: [d.shaped(resized(d, size)) for size in (size_along(d), *sizes)]


def _padding(*sizes: int) -> Make:
    return lambda d: list(sizes * 3)[: 2 * len(d.shape) - 4]


_CASTS = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8)

copies = Family("copies")
copies("clone", f"{ALL} {COMPLEX} float8", memory_format=_FORMATS)
copies("_to_copy", ALL, self=_in_range, dtype=(*_CASTS, torch.bool), memory_format=_FORMATS)
copies("_to_copy+from-float8", "float8", "forward optional", dtype=_CASTS[:3])
copies(
    "_to_copy+to-float8",
    "float32 float16 bfloat16",
    "forward optional float8",
    dtype=(torch.float8_e4m3fn, torch.float8_e5m2),
)
copies("copy_ copy", f"{ALL} {COMPLEX} mixed", "forward", src=OTHER[:5])
copies("fill.Scalar fill_.Scalar", ALL, "forward", value=_FILLS)
copies("fill_.Tensor", ALL, "forward", value=OTHER[3:5])
copies("zero_", ALL, "forward")
copies("_local_scalar_dense", ALL, "forward", self=(OTHER[3], lambda d: d.values(1, 1)))
copies(
    "cat",
    f"{ALL} {COMPLEX} mixed",
    tensors=(
        *(_pieces(3), _pieces(0, 1, 4), _pieces()),
        lambda d: [*_pieces()(d), d.values(0), d.values()],
        lambda d: [d.values(2, 3) for _ in range(131)],
    ),
)
copies("stack", f"{ALL} mixed", tensors=(lambda d: [d.values() for _ in range(3)], _pieces()))
copies(
    "repeat", ALL, repeats=(lambda d: [2] + [1] * len(d.shape), lambda d: [1, 3, 2][: len(d.shape)])
)
copies("flip", ALL)
copies(
    "roll",
    ALL,
    dims=([-1], [0], [], [0, -1]),
    _by=(1, -2, 70),
    shifts=lambda d: [d["_by"]] * max(len(d["dims"]), 1),
)
copies("rot90", _WIDTHS, k=(1, 2, -1), dims=([0, 1], [-1, -2]))
copies("tril triu", ALL, diagonal=(0, 1, -1, 40, -40))
copies(
    "diag_embed",
    _WIDTHS,
    "",
    shapes.Shapes(((3, 5), (9,), (2, 1, 3, 4)), ((0,), (1,))),
    offset=(0, 1, -2),
    dim1=(-2, 0),
)
copies(
    "constant_pad_nd",
    ALL,
    pad=([1, 2], [0, 0, 3, 0], [-1, 2, 1, -1], [0, 1, 0, 0, 2, 1], [0, 0]),
    value=(0, 2.5, -math.inf),
)
for _rank, _shapes in enumerate((shapes.LINES, shapes.IMAGES, shapes.VOLUMES), start=1):
    copies(
        f"reflection_pad{_rank}d replication_pad{_rank}d",
        f"{FLOATS} int64",
        "",
        _shapes,
        padding=(_padding(1, 1), _padding(2, 0, 0, 1), _padding(-1, 2)),
    )
copies(
    "pixel_shuffle",
    _WIDTHS,
    "",
    shapes.IMAGES,
    self=lambda d: d.values(d.shape[0], d.shape[1] * d["upscale_factor"] ** 2, *d.shape[2:]),
    upscale_factor=(2, 3, 1),
)
copies("pixel_unshuffle", _WIDTHS, "", shapes.IMAGES, downscale_factor=(1, 2))
copies("channel_shuffle", _WIDTHS, "", shapes.IMAGES, groups=(2, 1, 3))

factories = Family("factories")
factories("zeros ones full", ALL, size=shape, fill_value=_FILLS)
factories("zeros_like ones_like full_like", ALL, "forward", fill_value=_FILLS)
factories("new_zeros new_ones new_full", _WIDTHS, "forward", size=shape, fill_value=_FILLS)
factories("scalar_tensor", ALL, s=_FILLS)
factories("eye.m", ALL, "", shapes.PRODUCTS, n=lambda d: d.shape[0], m=lambda d: d.shape[2])
factories(
    "arange.start_step",
    NUMBERS,
    start=(0, 3, -5),
    step=(1, 2, -1, 0.25),
    end=lambda d: (
        d["start"] + d["step"] * min(math.prod(d.shape), 2**20 if d.dtype.itemsize > 2 else 60)
    ),
)
factories("linspace", FLOATS, start=(0, -3.5), end=(1, 999, -2), steps=lambda d: math.prod(d.shape))
factories(
    "logspace", FLOATS, start=(0, -2.5), end=(1, 3), steps=lambda d: d.columns, base=(10.0, 2.0)
)
factories(
    "tril_indices triu_indices",
    "int64 int32",
    "",
    shapes.PRODUCTS,
    row=lambda d: d.shape[0],
    col=lambda d: d.shape[2],
    offset=(0, 1, -2),
)
factories(
    "empty.memory_format empty_like new_empty empty_strided resize_",
    _WIDTHS,
    "forward structured",
    self=lambda d: d.dense(d.values()),
    size=shape,
    stride=lambda d: list(torch.empty(d.shape).stride()),
)

draws = Family("random")
_RANDOM = "forward structured"
draws("rand randn rand_like randn_like", FLOATS, _RANDOM, size=shape)
draws("uniform_", FLOATS, _RANDOM, **{"from": (0.0, -3.0)}, to=(1.0, 5.0))
draws("normal_", FLOATS, _RANDOM, mean=(0.0, 5.0), std=(1.0, 0.02))
draws("exponential_", FLOATS, _RANDOM, lambd=(1.0, 4.0))
draws("bernoulli_.float", f"{FLOATS} bool", _RANDOM, p=(0.5, 0.1, 0.0, 1.0))
draws("bernoulli", FLOATS, _RANDOM, self=lambda d: d.uniform(0, 1, *d.shape).to(d.dtype))
draws("randint.low", INTEGERS, _RANDOM, low=(0, 5), high=(7, 100, 2**40), size=shape)
draws("randperm", "int64 int32", _RANDOM, n=lambda d: math.prod(d.shape))
draws("native_dropout", FLOATS, "finite", p=(0.1, 0.5, 0.0, 1.0), train=(True, False))
draws(
    "multinomial",
    FLOATS,
    _RANDOM,
    self=lambda d: (d.uniform(0.1, 1, *d.shape) * (torch.arange(d.columns) % 3 < 2)).to(d.dtype),
    num_samples=(1, 2, lambda d: d.columns // 2, lambda d: 500 if d["replacement"] else 3),
)
