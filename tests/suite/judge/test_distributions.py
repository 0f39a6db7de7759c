"""Random ops are judged by the form and the distribution of their draws."""

import pytest
import torch

from greenproof.capture.call import HOST, Call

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


def test_dropout_must_agree_with_its_mask_and_the_mask_with_p(status):
    call = Call(aten.native_dropout.default, (torch.randn(999), 0.5, True))
    y, mask = call.run()
    outputs = (y, mask), (y / 2, mask), (0 * y, mask & False)
    assert [status(call, *each) for each in outputs] == ["right", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("call", "spoil"),
    [
        (Call(aten.randn.default, ([9999],)), lambda x: 1.3 * x),
        (Call(aten.uniform_.default, (torch.zeros(9), -1.0, 2.0)), lambda x: x - 3),
        (Call(aten.bernoulli_.float, (torch.zeros(999), 0.9)), torch.zeros_like),
        (Call(aten.randint.low, (3, 9, [999])), lambda x: x.clamp(max=6)),
        (Call(aten.randperm.default, (99,)), lambda x: x.clamp(min=1)),
    ],
)
def test_random_ops_are_judged_by_their_distribution(status, call, spoil):
    [draws] = call.map(torch.clone, HOST).run()
    assert [status(call, draws), status(call, spoil(draws))] == ["right", "wrong"]


@pytest.mark.parametrize(("p", "count"), [(0.1, 1280), (0.01, 8192)])
def test_a_dropout_that_drops_nothing_is_wrong(status, p, count):
    call = Call(aten.native_dropout.default, (x := torch.randn(count), p, True))
    assert status(call, *call.run()) == "right"
    assert status(call, x / (1 - p), torch.ones(count, dtype=torch.bool)) == "wrong"


@pytest.mark.parametrize(("place", "value"), [(-1, 2), (-1, torch.nan), (slice(1, None, 2), 0.5)])
def test_no_place_among_many_draws_is_spared(status, place, value):
    call = Call(aten.rand.default, ([2**21],))
    [draws] = call.run()
    assert status(call, draws) == "right"
    draws[place] = value
    assert status(call, draws) == "wrong"
