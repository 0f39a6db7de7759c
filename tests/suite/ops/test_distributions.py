"""Random ops are judged by the form and the distribution of their draws."""

import pytest
import torch

from greenproof.capture.call import Call

aten = torch.ops.aten


def test_a_draw_must_have_its_shape_and_type(status):
    call = Call(aten.randn.default, ([64, 2],), {"dtype": torch.float16})
    draws = torch.randn(64, 2).half(), torch.randn(64, 2), torch.randn(64).half(), torch.zeros(0)
    assert [status(call, each) for each in draws] == ["right", "wrong", "wrong", "wrong"]


def test_categories_must_follow_their_weights(status):
    call = Call(aten.multinomial.default, (torch.tensor([1.0, 0.0, 3.0]), 500, True))
    draws = call.run()[0], torch.zeros(500).long(), call.run()[0].index_fill(0, torch.tensor(7), 1)
    assert [status(call, each) for each in draws] == ["right", "wrong", "wrong"]


P, MEAN = torch.linspace(0, 1, 4000), torch.linspace(-50, 50, 4000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "arguments", "spoil"),
    [
        (aten.bernoulli.default, [P], lambda y: y.flip(0)),
        (aten.bernoulli.default, [P / 4 + 0.1], torch.zeros_like),
        (aten.normal.Tensor_Tensor, [MEAN / 50, P], lambda y: y + P.to(y.dtype)),
        (aten.normal.Tensor_float, [MEAN, 2.0], lambda y: MEAN.to(y.dtype)),
        (aten.random_.default, [P], lambda y: y // 2),
    ],
)
def test_draws_with_a_distribution_each_or_the_range_of_their_type(
    status, op, arguments, spoil, dtype
):
    call = Call(op, tuple(arguments)).map(lambda t: t.to(dtype, copy=True), P.device)
    assert [status(call, y) for y in (*call.run(), spoil(*call.run()))] == ["right", "wrong"]


def test_a_loaders_seed(status):
    call = Call(aten.random_.default, (torch.empty((), dtype=torch.int64),))
    assert [status(call, y) for y in (*call.run(), torch.tensor(-(2**40)))] == ["right", "wrong"]


@pytest.mark.parametrize("shapes", [[0.01, 0.01], [0.2, 0.2], [1.0, 3.0, 50.0]])
def test_dirichlet_draws_as_mixup_makes_them(status, shapes):
    call = Call(aten._sample_dirichlet.default, (torch.tensor(shapes).repeat(2000, 1),))
    flat = torch._sample_dirichlet(call.args[0] + 2)
    assert [status(call, y) for y in (*call.run(), flat)] == ["right", "wrong"]
