"""Where the first NaN or infinity of a program came from."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from greenproof.records import shadows
from greenproof.shadow import Shadow

HALF = torch.full((3,), 200.0).half()
MASK, DATA = torch.tensor([-math.inf, 0.0, 1.0]), torch.tensor([1.0, math.nan])
LARGE_AND_MASKED = torch.tensor([6e4, -math.inf]).half()


def add_until_it_overflows():
    total = HALF * 100
    for _ in range(5):
        total += HALF * 50


@pytest.mark.parametrize(
    ("work", "faults", "op", "cause", "words"),
    [
        (lambda: (HALF * HALF * 2 - HALF).exp(), {}, "mul", "overflow", "reaches 8e+04"),
        (add_until_it_overflows, {}, "add", "overflow", "bfloat16 or float32"),
        (lambda: torch.tensor([1e6]).half(), {}, "_to_copy", "overflow", "the device is right"),
        (lambda: (0 * HALF).log(), {}, "log", "undefined", "log(0)"),
        (lambda: HALF.tanh() + 1, {"tanh": lambda y: y * math.nan}, "tanh", "device", "is wrong"),
        (lambda: MASK[:1].softmax(0), {}, "_softmax", "infinity", "fully masked"),
        (lambda: MASK.softmax(0) * MASK.log_softmax(0), {}, "mul", "infinity", "0 × ∞"),
        (lambda: (MASK - MASK).exp(), {}, "sub", "infinity", "∞ − ∞"),
        (lambda: (MASK + 1).sum().exp() + 1, {}, "sum", "data", "already held it"),
        (lambda: (DATA * 2).tanh().sum(), {}, "mul", "data", "was given NaN"),
        (lambda: [x.tanh() for x in (*torch.ones(40, 2), DATA)], {}, "tanh", "data", "NaN"),
        (lambda: (HALF * math.inf + 1).sum(), {}, "sum", "data", "was given an infinity"),
        (lambda: HALF[:2] * 300 + LARGE_AND_MASKED, {}, "add", "overflow", "reaches 1.2e+05"),
        (lambda: -(MASK * 200).softmax(0).log()[1], {}, "log", "undefined", "log(0)"),
        (lambda: -HALF[:2] / torch.arange(2), {}, "div", "undefined", "0/0"),
        (lambda: HALF[:2] * torch.arange(2) * -400, {}, "mul", "overflow", "reaches 8e+04"),
        (lambda: [x.mul_(x[:]) for x in (HALF / 100,) * 4], {}, "mul", "overflow", "6.55e+04"),
        (lambda: DATA.argmax(), {}, "argmax", "data", "was given NaN"),
        (lambda: LARGE_AND_MASKED.new_tensor([math.inf]).sigmoid(), {}, "sigmoid", "data", "held"),
    ],
)
def test_the_first_nan_or_infinity_is_explained(faulty, work, faults, op, cause, words):
    with faulty(**faults), Shadow("cpu") as seen:
        HALF.masked_fill(HALF > 0, -math.inf).exp()
        work()
    assert [(event.op, event.cause) for event in seen.result.nonfinite] == [(op, cause)]
    assert words in str(seen)
    assert [each.name for each in seen.result.having("wrong")] == list(faults)


def test_a_mask_is_no_finding():
    keep, scores = torch.ones(4, 4).tril(), torch.randn(4, 4) - 50
    lowest = (1 - keep) * torch.finfo(torch.float32).min
    with Shadow("cpu", every_call=True) as seen:
        for mask in (keep.log(), lowest.half(), lowest + lowest, (1 - keep).half() * -1e9):
            (scores + mask).div(2).log_softmax(-1).topk(3)
        functional.scaled_dot_product_attention(*[scores[None, None]] * 3, attn_mask=keep.log())
        (scores.masked_fill(keep > 0, math.inf) + 1).min()
        (weight := nn.Parameter(scores)).sum().backward()
        nn.utils.clip_grad_norm_(weight, math.inf)
        torch.optim.RAdam([weight], foreach=True).step()
    assert seen.result.nonfinite == []


def with_nan_at(position):
    return lambda y: y.flatten().index_fill(0, torch.tensor(position), math.nan).view(y.shape)


def test_a_part_holds_the_nan_beside_a_mask(faulty):
    mask = torch.full((1100, 1100), -math.inf).triu(1)
    with faulty(add=with_nan_at(777 * 1100 + 333)), Shadow("cpu") as seen:
        mask + 1
    assert [op.name for op in seen.result.having("wrong")] == ["add"]
    assert seen.result.nonfinite[0].cause == "device"


def test_a_nan_in_a_repeated_copy_is_the_devices(faulty):
    x, step = torch.ones(3), 0
    with faulty(cat=lambda y: y * math.nan if step == 20 else y), Shadow("cpu") as seen:
        for step in range(21):
            torch.cat([x, x]) * step
    assert [(event.op, event.cause) for event in seen.result.nonfinite] == [("cat", "device")]


def test_a_nan_whose_operand_is_gone_is_no_repeat(faulty):
    x, step = torch.ones(3), 0
    with faulty(tanh=lambda y: y * math.nan if step == 5 else y), Shadow("cpu") as seen:
        for step in range(6):  # noqa: B007
            torch.tanh(x[:], out=x)
    assert [gap.name for gap in shadows.gaps(seen.result)] == ["tanh"]


def test_one_overflow_does_not_hide_a_later_nan(faulty):
    with faulty(exp=lambda y: y.where(y != 1, math.nan)), Shadow("cpu") as seen:
        for x in (1.0, 100.0, 0.0):
            torch.tensor([x]).exp()
    assert [event.cause for event in seen.result.nonfinite] == ["overflow", "device"]


def test_a_complex_nan_in_a_repeat_is_the_devices(faulty):
    z, factors = torch.ones(4, dtype=torch.complex64), iter([1, 1, math.nan])
    with (
        faulty(mul=lambda y: y * next(factors, 1) if y.dtype == z.dtype else y),
        Shadow("cpu") as seen,
    ):
        for _ in range(3):
            z * z
    assert [(each.op, each.cause) for each in seen.result.nonfinite] == [("mul", "device")]
