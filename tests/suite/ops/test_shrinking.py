"""A reproducer is small, keeps the layout that the fault needs, and says where it is wrong."""

import random

import pytest
import torch

from greenproof.ops import copies, locations, shadow, shrinking
from greenproof.capture.call import Call
from greenproof.capture.call import HOST

aten = torch.ops.aten


def smallest(call, is_faulty):
    def judge(call, slots):
        return shadow.evidence_of(call, [slots[0] + is_faulty(*call.tensors), *slots[1:]])

    found = shrinking.smallest(call, HOST, judge)
    return found and [list(t.shape) for t in found.call.tensors]


def test_the_smallest_failing_sizes_are_found():
    def ragged(x):
        return x.shape[-1] > 64 and x.shape[-1] % 64 > 0

    x, square = torch.randn(65, 257), torch.randn(40, 40)
    assert smallest(Call(aten.silu.default, (x,)), ragged) == [[1, 65]]
    assert smallest(Call(aten.silu.default, (x,)), lambda x: len(x) >= 21) == [[21, 1]]
    assert smallest(Call(aten.exp.default, (x.T,)), lambda x: not x.is_contiguous()) == [[2, 2]]
    assert smallest(Call(aten.exp.default, (x,)), lambda y: x[37, 99] in y) == [[1, 1]]
    product = Call(aten.mm.default, (square, square + 1))
    assert smallest(product, lambda a, b: len(b) > 8) == [[1, 9], [9, 1]]
    assert smallest(product, lambda a, b: a.shape == (40, 40) == b.shape) is None


def test_an_out_tensor_shrinks_with_its_input():
    call = Call(aten.silu.out, (torch.randn(9, 257),), {"out": torch.empty(9, 257)})
    assert smallest(call, lambda x, out: x.shape[-1] > 64) == [[1, 65], [1, 65]]


@pytest.mark.parametrize("seed", range(30))
def test_a_copy_keeps_values_order_gaps_and_alignment(seed):
    draw = random.Random(seed)
    x = torch.randn(7, 90, 5).permute(draw.sample(range(3), 3))
    x = x[tuple(slice(draw.randrange(3), None, draw.randint(1, 2)) for _ in range(3))]
    x = x[:, :1].expand(-1, 4, -1) if draw.random() < 0.3 else x
    copy = copies.laid_out(x, x)
    assert torch.equal(copy, x)
    assert copy.is_contiguous() == x.is_contiguous()
    assert sorted(range(3), key=copy.stride) == sorted(range(3), key=x.stride)
    assert [s % 64 for s in (*copy.stride(), copy.storage_offset())] == [
        s % 64 for s in (*x.stride(), x.storage_offset())
    ]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ((..., -1), "the last column (12 of 120 elements)"),
        ((..., 0, slice(None)), "the first row (20 of 120 elements)"),
        ((1, ..., slice(3, 6)), "the last index of axis 0 and columns 3 to 5 (18 of 120 elements)"),
        ((..., slice(1, None, 4)), "one column in 4 from 1 (36 of 120 elements)"),
        (..., "every element"),
    ],
)
def test_where_the_wrong_elements_lie(index, words):
    wrong = torch.zeros(2, 6, 10, dtype=torch.bool)
    wrong[index] = True
    assert locations.describe(wrong) == words
