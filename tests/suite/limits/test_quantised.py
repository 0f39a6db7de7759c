"""Scaled, packed and grouped products, in the layouts of torch's packers and of cuBLAS."""

import pytest
import torch

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import DEFAULT, judge
from greenproof.limits.arithmetic import Conventions

aten = torch.ops.aten
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
M, K, N = 256, 384, 384


def statuses(call, right, packing="", factor=1.02):
    """Of the right result and of one that is too large, whole and on a sample."""
    results = right.to(BF16), (right * factor).to(BF16)
    recordings = [Recording(call, [y], Conventions(packing=packing)) for y in results]
    found = [[judge(r, DEFAULT.sampling(n)).status for r in recordings] for n in (None, 2**12)]
    assert found[0] == found[1]
    return found[0]


def spread_over(scale, rows):
    return scale.repeat_interleave(rows // len(scale), 0).repeat_interleave(K // scale.shape[1], 1)


@pytest.fixture
def operands():
    """With few terms in each sum, so that no accumulator is short enough to excuse a fault."""
    a = torch.randn(M, K) * (torch.rand(M, K) < 0.02)
    return a.to(E4M3), torch.randn(N, K).to(E4M3).T


@pytest.mark.parametrize(
    ("left", "right"), [((1, 1), (1, 1)), ((M, 1), (N, 1)), ((M, 3), (3, 3)), ((2, 3), (N, 3))]
)
def test_scales_by_tensor_row_and_block(operands, left, right):
    (a, b), scales = operands, (torch.rand(left) + 0.1, torch.rand(right) + 0.1)
    y = (a.double() * spread_over(scales[0], M)) @ (b.double() * spread_over(scales[1], N).T)
    call = Call(aten._scaled_mm.default, (a, b, scales[0], scales[1].T, None, None, BF16))
    assert statuses(call, y) == ["right", "wrong"]


def test_the_second_interface_lays_block_scales_out_otherwise(operands):
    (a, b), left, right = operands, torch.rand(M, 3), torch.rand(3, 3)
    y = (a.double() * spread_over(left, M)) @ (b.double() * spread_over(right, N).T)
    padded = torch.nn.functional.pad(right, (0, 1)).T
    call = Call(aten._scaled_mm_v2.default, (a, b, [left], [4], [], [padded], [5], [], None, BF16))
    assert statuses(call, y) == ["right", "wrong"]


def swizzled(scale):
    """By the offsets in cuBLAS's manual."""
    row, column = torch.arange(len(scale))[:, None], torch.arange(scale.shape[1])
    tile = row // 128 * (scale.shape[1] // 4) + column // 4
    offsets = 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4
    return scale.flatten()[offsets.flatten().argsort()]


@pytest.mark.parametrize("packing", ["cuda", "rocm"])
def test_microscaling_is_swizzled_on_cuda_alone(operands, packing):
    (a, b), exponents = operands, [torch.randint(120, 130, (rows, K // 32)) for rows in (M, N)]
    scales = [each.byte().view(torch.float8_e8m0fnu) for each in exponents]
    left, right = (spread_over(each.double(), len(each)) for each in scales)
    stored = map(swizzled, scales) if packing == "cuda" else scales
    call = Call(aten._scaled_mm.default, (a, b, *stored, None, None, BF16))
    assert statuses(call, (a.double() * left) @ (b.double() * right.T), packing) == [
        "right",
        "wrong",
    ]


def packed_for_a_warp(levels, packing, tiles=4):
    """One element at a time, by the indices in torch's int4mm.cu."""
    height, lanes = (16, 64) if packing == "rocm" else (8, 32)
    words = torch.zeros(len(levels) // height, levels.shape[1] // (16 * tiles), lanes, tiles // 2)
    words = words.long()
    for tile, outer, lane, word in torch.ones(words.shape).nonzero().tolist():
        if packing == "rocm":
            row, places = lane % 16, [lane // 16 * 2 + each for each in (0, 1, 8, 9)]
        else:
            row, places = lane // 4, [lane % 4 + each for each in (0, 4, 8, 12)]
        for position, place in enumerate(places):
            column = 16 * tiles * outer + 32 * word + 2 * place
            even, odd = levels[tile * height + row, column : column + 2].tolist()
            words[tile, outer, lane, word] += (even << 4 * position) + (odd << 4 * position + 16)
    return words.int().view(len(levels) // 8, -1, 32, tiles // 2)


@pytest.mark.parametrize("packing", ["cuda", "rocm", torch.backends.cpu.get_cpu_capability()])
def test_int4_weights(packing):
    x, levels = torch.randn(5, 128).to(BF16), torch.randint(16, (80, 128), dtype=torch.int32)
    groups = torch.randn(4, 80, 2).to(BF16)
    scales, zeros = groups.double().repeat_interleave(32, 0).unbind(-1)
    if packing in ("cuda", "rocm"):
        op, packed = aten._weight_int4pack_mm, packed_for_a_warp(levels, packing)
    else:
        op = aten._weight_int4pack_mm_for_cpu
        packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
    y = x.double() @ ((levels.T - 8) * scales + zeros).to(BF16).double()
    assert statuses(Call(op.default, (x, packed, 32, groups)), y, packing, 1.05) == [
        "right",
        "imprecise",  # as a sum in 16 bits, until a replay
    ]


def test_a_grouped_product_may_leave_its_last_rows_unwritten(status):
    a, b = torch.randn(40, 16).to(BF16), torch.randn(3, 16, 8).to(BF16)
    call = Call(aten._grouped_mm.default, (a, b, torch.tensor([8, 8, 32], dtype=torch.int32)))
    [y] = call.run()
    y[32:] = torch.nan
    assert (status(call, y), status(call, y.index_fill(0, torch.tensor(31), 0))) == (
        "right",
        "wrong",
    )


@pytest.mark.parametrize(("end", "found"), [(448, "right"), (torch.nan, "right"), (0, "wrong")])
def test_a_cast_past_the_end_of_float8_saturates_or_is_nan(status, end, found):
    call = Call(aten._to_copy.default, (torch.tensor([1.1, 1e4]),), {"dtype": E4M3})
    assert status(call, torch.tensor([1.1, end]).to(E4M3)) == found


@pytest.mark.parametrize(("end", "is_wrong"), [(448, False), (torch.nan, False), (-448, True)])
def test_an_infinite_product_may_saturate_in_float8(status, end, is_wrong):
    a, b = torch.ones(1, 16).to(E4M3), torch.full((16, 1), torch.inf).to(torch.float8_e5m2)
    call = Call(aten._scaled_mm.default, (a, b, torch.ones(()), torch.ones(()), None, None, E4M3))
    assert (status(call, torch.full((1, 1), end).to(E4M3)) == "wrong") == is_wrong
