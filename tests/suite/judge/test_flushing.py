"""Flushing explains zeros among subnormal values, and no wrong factor."""

from functools import reduce

import pytest
import torch

from greenproof.capture.call import HOST, Call
from greenproof.capture.recording import Recording
from greenproof.judge import judge

aten = torch.ops.aten
F16 = torch.float16


def judged(call, output):
    return judge(Recording(call, [output]))


def flushed(x):
    return x.masked_fill(x.abs() < torch.finfo(F16).tiny, 0)


def with_subnormals(name):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).half()
    gradient = x.T * 1e-5
    return {
        "add": Call(aten.add.Tensor, (gradient, x * 1e-5)),
        "exp": Call(aten.exp.default, (x / 4 - 11,)),
        "loss": Call(
            aten.mse_loss_backward.default, (x.new_ones(()), x.repeat(32, 1), 0 * x[0], 1)
        ),
        "mm": Call(aten.mm.default, (gradient, x)),
        "mul": Call(aten.mul.Tensor, (gradient, 100 * x)),
        "unscaling": Call(aten.mul.Tensor, (4000 * x, 2.0**-16)),
        "softmax": Call(aten._softmax.default, (x.repeat(1, 800)[:2] / 4, 1, False)),
        "sum": Call(aten.sum.dim_IntList, (gradient.reshape(8, -1), [0])),
    }[name]


@pytest.mark.parametrize("name", ["add", "exp", "loss", "mm", "mul", "softmax", "sum", "unscaling"])
def test_flushing_explains_zeros_among_subnormals_and_no_factor(name):
    call = with_subnormals(name)
    y = call.run()[0]
    of_zeros = 0 * y if name == "unscaling" else call.map(flushed, HOST).run()[0]
    statuses = [
        judged(call, each).status for each in (y, flushed(of_zeros), y / 8, 0.9 * y, 1.5 * y)
    ]
    assert statuses == ["right", "imprecise", "wrong", "wrong", "wrong"]


def test_flushed_terms_may_leave_a_multiple_of_their_sum():
    gradient, row = torch.linspace(0, 1e-4, 64).half(), torch.linspace(1, 2, 64).half()
    call = Call(aten.mm.default, (gradient.expand(64, 64), row.expand(64, 64)))
    assert judged(call, call.map(flushed, HOST).run()[0]).shortcut == "flushing of subnormals"


def test_a_quotient_of_subnormals_is_no_multiple_of_itself():
    a, b = (1 + torch.rand(2, 256)).half() * 1e-5
    assert judged(Call(aten.div.Tensor, (a, b)), a / b / 2).status == "wrong"


def test_a_flushed_constant_may_look_like_a_factor():
    variance = (1 + torch.rand(256) / 2).half() * 1e-4
    assert judged(Call(aten.add.Tensor, (variance, 1e-5)), variance).status == "imprecise"


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_a_bias_may_outlast_a_flushed_product(draw):
    torch.manual_seed(0)
    bias, a, b = (
        x.half() for x in (draw(64) * 2e-5 + 3e-5, draw(64, 32) * 1e-4, draw(32, 64) / 20)
    )
    y = (bias.float() + flushed(a).float() @ flushed(b).float()).half()
    assert judged(Call(aten.addmm.default, (bias, a, b)), y).status == "imprecise"


@pytest.mark.parametrize("seed", range(8))
def test_equal_sums_may_be_both_flushed_and_accumulated_in_16_bits(seed):
    torch.manual_seed(seed)
    terms = (torch.randn(32, 1) * 1e-4).half().repeat(1, 64)
    y = reduce(lambda total, term: flushed(total + term), flushed(terms))
    assert judged(Call(aten.sum.dim_IntList, (terms, [0])), y).status != "wrong"


def test_a_product_may_be_both_truncated_and_flushed():
    x, factor = torch.randn(2, 5000).half() / 20
    exact = x.double() * factor.double()
    y = exact.half()
    y = y.where(y.abs() <= exact.abs(), y.nextafter(y.new_zeros(())))
    assert judged(Call(aten.mul.Tensor, (x, factor)), flushed(y)).status == "imprecise"


def test_a_flushed_target_may_look_like_a_factor():
    x, target = (1 + torch.rand(2, 1000) / 4) * torch.tensor([[2e-4], [4e-5]])
    call = Call(aten.mse_loss_backward.default, (x.new_ones(()).half(), x.half(), target.half(), 2))
    assert judged(call, 2 * x.half()).shortcut == "flushing of subnormals"
