"""The layers and losses of neural networks."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.sweeps.ops import shapes
from greenproof.sweeps.ops.entry import FLOATS, Family
from greenproof.sweeps.ops.operands import Operands
from greenproof.sweeps.ops.table.arguments import Make, changed, per_axis, per_channel

_BY_RANK = {1: shapes.LINES, 2: shapes.IMAGES, 3: shapes.VOLUMES}
_SPACES = shapes.Shapes(
    *(
        getattr(shapes.IMAGES, part)
        + getattr(shapes.LINES, part)[:2]
        + getattr(shapes.VOLUMES, part)[:1]
        for part in ("usual", "degenerate", "large", "full")
    )
)


def _filters(d: Operands) -> Tensor:
    into, out = d.shape[1], d["_filters"] * d["groups"]
    axes = zip(d.shape[2:], d["stride"], d["padding"], d["_kernel"], strict=True)
    if d["transposed"] and any((n - 1) * s + k <= 2 * p for n, s, p, k in axes):
        raise ValueError("no output is left, which only some of torch's kernels notice")
    channels = (into, d["_filters"]) if d["transposed"] else (out, into // d["groups"])
    return d.values(*channels, *d["_kernel"])


def _blocks(d: Operands) -> Tensor:
    geometry = (d[name] for name in ("kernel_size", "dilation", "padding", "stride"))
    return d.shaped(functional.unfold(torch.zeros(d.shape), *geometry).shape)


_WINDOW: dict[str, Any] = {
    "stride": (per_axis(1), per_axis(2), per_axis(1, 3)),
    "padding": (per_axis(0), per_axis(1), per_axis(0, 1)),
    "dilation": (per_axis(1), per_axis(2, 1)),
}
_KERNELS = (per_axis(3), per_axis(1), per_axis(2), per_axis(3, 2), per_axis(5))

convolution = Family("convolution", shapes.IMAGES)
convolution(
    "convolution",
    FLOATS,
    "",
    _SPACES,
    weight=_filters,
    bias=(lambda d: d.values(d["_filters"] * d["groups"]), None),
    groups=(1, 2, lambda d: d.shape[1]),
    output_padding=(per_axis(0), lambda d: [(each - 1) * d["transposed"] for each in d["stride"]]),
    _filters=(3, 1, 8),
    _kernel=_KERNELS,
    **_WINDOW,
)
convolution(
    "conv2d",
    FLOATS,
    "finite",
    shapes.PICTURES,
    _window=((7, 2), (16, 16), (14, 14), (11, 4), (16, 10), (4, 4)),
    weight=lambda d: d.values(5, d.shape[1], d["_window"][0], d["_window"][0]),
    stride=lambda d: [d["_window"][1]] * 2,
    padding=([0, 0], [3, 3]),
)
convolution(
    "conv2d+tiles",
    FLOATS,
    "finite",
    shapes.FEATURE_MAPS,
    _kernel=(3, 1),
    groups=(1, lambda d: d.shape[1]),
    weight=lambda d: d.values(d.shape[1], d.shape[1] // d["groups"], d["_kernel"], d["_kernel"]),
    bias=(per_channel, None),
    stride=([1, 1], [2, 2]),
    padding=lambda d: [d["_kernel"] // 2] * 2,
)
convolution("im2col", FLOATS, kernel_size=_KERNELS[:4], **_WINDOW)
convolution(
    "col2im",
    FLOATS,
    self=_blocks,
    output_size=lambda d: list(d.shape[2:]),
    kernel_size=_KERNELS[:4],
    **_WINDOW,
)


def _scaled(*factors: float) -> Make:
    return lambda d: [
        max(int(size * f), 1) for size, f in zip(d.shape[2:], factors * 3, strict=False)
    ]


def _grid(d: Operands) -> Tensor:
    return d.uniform(-1.3, 1.3, d.shape[0], 3, 5, 2).to(d.dtype)


_SIZES = (_scaled(2), _scaled(0.5), _scaled(1.7, 0.6), _scaled(1), per_axis(1))
_FACTORS = (lambda d: [2.0] * (len(d.shape) - 2), lambda d: [1.5] * (len(d.shape) - 2))

pooling = Family("pooling", shapes.IMAGES)
for _rank, _shapes in _BY_RANK.items():
    _max = f"max_pool{_rank}d_with_indices adaptive_max_pool{_rank}d"
    _mean = f"avg_pool{_rank}d {'_' if _rank > 1 else ''}adaptive_avg_pool{_rank}d"
    _linear = f"upsample_{('', 'bi', 'tri')[_rank - 1]}linear{_rank}d"
    pooling(
        f"{_max} {_mean}",
        FLOATS,
        "",
        _shapes,
        kernel_size=_KERNELS[:4],
        divisor_override=(None, 3),
        output_size=(per_axis(2), per_axis(1), per_axis(3, 5), _scaled(1), _scaled(1.5)),
        padding=_WINDOW["padding"],
        stride=(*_WINDOW["stride"], []),
        # A window that misses every element has no maximum, and torch then writes out of bounds.
        dilation=(per_axis(1), lambda d: [min(size, 2) for size in d.shape[2:]]),
    )
    pooling(
        f"upsample_nearest{_rank}d _upsample_nearest_exact{_rank}d {_linear}",
        FLOATS,
        "finite",
        _shapes,
        output_size=_SIZES,
    )
pooling("upsample_bicubic2d", FLOATS, "finite", output_size=_SIZES)
pooling(
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa", "float32", "finite", output_size=_SIZES[:4]
)
pooling("upsample_nearest2d.vec upsample_bilinear2d.vec", FLOATS, "finite", scale_factors=_FACTORS)
pooling(
    "grid_sampler_2d",
    "float32",
    "finite",
    grid=_grid,
    interpolation_mode=(0, 1, 2),
    padding_mode=(0, 1, 2),
)


def _running(d: Operands) -> Tensor:
    return d.constant(d.uniform(0.5, 2, d.shape[1]).to(d.dtype))


def _trains(d: Operands) -> bool:
    if d.shape[0] * math.prod(d.shape[2:]) == 1:
        raise ValueError("torch.nn refuses a single value for each channel")
    return True


def _normalised(d: Operands) -> Tensor:
    return d.normal_of(d["normalized_shape"])


def _masked(d: Operands) -> Tensor:
    """With masked elements, and the last of each row kept."""
    is_masked = d.chance(0.4, d.shape)
    torch.atleast_1d(is_masked).select(d["dim"], -1).fill_(False)
    return d.values().masked_fill(is_masked, -math.inf)


_AFFINE: dict[str, Any] = {
    "weight": (per_channel, None),
    "bias": (per_channel, None),
    "eps": (1e-5, 0.1),
}

normalisation = Family("normalisation")
normalisation(
    "_softmax _log_softmax _safe_softmax",
    FLOATS,
    self=(Operands.values, _masked),
    half_to_float=False,
)
normalisation(
    "native_layer_norm rms_norm",
    FLOATS,
    normalized_shape=(lambda d: list(d.shape[-1:]), lambda d: list(d.shape[-2:])),
    **_AFFINE | dict.fromkeys(("weight", "bias"), (_normalised, None)),
)
_GROUPS = (2, 1, lambda d: d.shape[1])
_STATISTICS: dict[str, Any] = {"momentum": (0.1, 1.0), "cudnn_enabled": True, **_AFFINE}
_STATISTICS |= dict.fromkeys(("running_mean", "running_var"), _running)
# The public ops deal with empty batches before they call the native ones.
_NOT_EMPTY = replace(shapes.CHANNELS, degenerate=((1, 1, 1, 1), (2, 4, 1, 7), (2, 4, 1, 1), (2, 1)))
normalisation(
    "group_norm batch_norm instance_norm",
    FLOATS,
    "",
    shapes.CHANNELS,
    num_groups=_GROUPS,
    training=(False, _trains),
    use_input_stats=(False, lambda d: math.prod(d.shape[2:]) > 1),
    **_STATISTICS,
)
normalisation(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_no_training""",
    FLOATS,
    "",
    _NOT_EMPTY,
    **_STATISTICS | {"training": _trains},
)
normalisation(
    "native_group_norm",
    FLOATS,
    "",
    _NOT_EMPTY,
    input=lambda d: d.dense(d.values()),
    N=lambda d: d.shape[0],
    C=lambda d: d.shape[1],
    HxW=lambda d: math.prod(d.shape[2:]),
    group=_GROUPS,
    **_AFFINE | dict.fromkeys(("weight", "bias"), (lambda d: d.dense(per_channel(d)), None)),
)
normalisation(
    "_weight_norm",
    FLOATS,
    "finite structured",
    shapes.Shapes(((3, 5, 9), (17, 33), (2, 8, 5, 4)), large=((2, 4099),)),
    dim=0,
    g=lambda d: d.values(d.shape[0], *[1] * (len(d.shape) - 1)),
)


def _keys(d: Operands) -> Tensor:
    samples, heads, queries, width = d.shape
    return d.values(samples, max(heads // (1 + d["enable_gqa"]), 1), d["_keys"] or queries, width)


def _allowed(d: Operands, *leading: int) -> Tensor:
    allowed = d.chance(0.7, (*leading, d["key"].shape[-2]))
    allowed[..., 0] = True
    return allowed


def _padding(d: Operands) -> Tensor:
    return d.constant(torch.where(_allowed(d, d.shape[0], 1, 1), 0, -math.inf).to(d.dtype))


def _states(d: Operands) -> Tensor:
    return d.dense(d.normal_of((d["num_layers"] * (1 + d["bidirectional"]), d.shape[1], 4)))


def _parameters(gates: int) -> Make:
    def parameters(d: Operands) -> list[Tensor]:
        directions, sizes = 1 + d["bidirectional"], list[tuple[int, ...]]()
        for width in [d.columns, *[4 * directions] * (d["num_layers"] - 1)]:
            biases = [(4 * gates,)] * 2 * d["has_biases"]
            sizes += [(4 * gates, width), (4 * gates, 4), *biases] * directions
        return [d.dense(d.normal_of(size) / 3) for size in sizes]

    return parameters


def _steps(d: Operands) -> Tensor:
    return d.values().transpose(0, 1).contiguous() if d["batch_first"] else d.values()


_RECURRENT: dict[str, Any] = {"input": _steps, "num_layers": (1, 2), "dropout": 0.0, "train": True}

sequences = Family("sequences", shapes.SEQUENCES)
sequences(
    "scaled_dot_product_attention",
    FLOATS,
    "aligned finite",
    shapes.HEADS,
    key=_keys,
    value=_keys,
    attn_mask=(
        None,
        lambda d: _allowed(d, d.shape[2]),
        _padding,
        lambda d: d.constant(d.normal_of((1, *d.shape[1:3], d["key"].shape[-2]))),
    ),
    is_causal=(False, lambda d: d["attn_mask"] is None),
    scale=(None, 0.3),
    _keys=(0, 77, 1, 130),
)
sequences(
    "lstm.input",
    FLOATS,
    "structured",
    hx=lambda d: [_states(d), _states(d)],
    params=_parameters(4),
    **_RECURRENT,
)
sequences("gru.input", FLOATS, "structured", hx=_states, params=_parameters(3), **_RECURRENT)
sequences(
    "rnn_tanh.input rnn_relu.input",
    FLOATS,
    "structured",
    hx=_states,
    params=_parameters(1),
    **_RECURRENT,
)


def _labels(d: Operands) -> Tensor:
    labels = d.integers(d.shape[1], d.shape[0], *d.shape[2:])
    return labels.masked_fill(d.chance(d["_ignored"], labels.shape), d["ignore_index"])


def _chances(d: Operands) -> Tensor:
    return d.uniform(0, 1, *d.shape).to(d.dtype)


_REDUCTIONS = (1, 0, 2)  # mean, none and sum
_CLASSES = shapes.Shapes(
    usual=((5, 7), (33, 2), (3, 203), (1, 4)),
    degenerate=((1, 1), (0, 3)),
    large=((4099, 3), (2, 50257)),
    full=((1024, 1000),),
    real_in_full=((256, 32000),),
)
_LABELLED: dict[str, Any] = {
    "target": _labels,
    "weight": (None, _running),
    "reduction": _REDUCTIONS,
    "ignore_index": (-100, 0),
    "_ignored": (0, 0.3),
}

losses = Family("losses")
losses(
    "mse_loss smooth_l1_loss huber_loss",
    FLOATS,
    reduction=_REDUCTIONS,
    beta=(1.0, 0.3),
    delta=(1.0, 0.3),
)
losses(
    "binary_cross_entropy",
    FLOATS,
    "finite",
    self=changed((Operands.values,), lambda x: x.clamp(-20, 20).sigmoid()),
    target=lambda d: d.constant(_chances(d)),
    weight=(None, lambda d: d.constant(_chances(d))),
    reduction=_REDUCTIONS,
)
losses(
    "binary_cross_entropy_with_logits",
    FLOATS,
    "finite",
    target=_chances,
    **dict.fromkeys(("weight", "pos_weight"), (None, lambda d: d.constant(_chances(d)))),
    reduction=_REDUCTIONS,
)
losses("nll_loss_forward", FLOATS, "", _CLASSES, **_LABELLED)
losses("nll_loss2d_forward", FLOATS, "", shapes.IMAGES, **_LABELLED)
losses("cross_entropy_loss", FLOATS, "", _CLASSES, label_smoothing=(0.0, 0.1), **_LABELLED)


def _transcripts(d: Operands) -> Tensor:
    """With repeated labels, and never the blank. Each is padded, or all are joined."""
    labels = (d["blank"] + 1 + d.integers(d.columns - 1, d.shape[1], d.shape[0])) % d.columns
    joined = [row[:length] for row, length in zip(labels, d["target_lengths"], strict=True)]
    return d.dense(torch.cat(joined) if d["_joined"] else labels)


def _lengths(*shares: float) -> Make:
    return lambda d: [int(d.shape[0] * shares[row % len(shares)]) for row in range(d.shape[1])]


losses(
    "_ctc_loss",
    "float32 float64",
    "finite optional",
    # (steps, samples, classes)
    shapes.Shapes(((12, 3, 5), (33, 2, 29), (7, 5, 2)), large=((300, 2, 9), (8, 2, 4099))),
    log_probs=lambda d: d.values().log_softmax(-1),
    targets=_transcripts,
    input_lengths=(_lengths(1), _lengths(1, 0.7, 0.9)),
    target_lengths=(_lengths(0.3, 0.2), _lengths(0.2, 0, 0.9)),  # the last may not fit
    blank=(0, lambda d: d.columns - 1),
    _joined=(False, True),
)
