"""Random ops are judged by the form and the distribution of their draws."""

import torch

from greenproof.ops.call import Call

aten = torch.ops.aten


def test_a_draw_must_have_its_shape_and_type(status):
    call = Call(aten.randn.default, ([64, 2],), {"dtype": torch.float16})
    draws = torch.randn(64, 2).half(), torch.randn(64, 2), torch.randn(64).half(), torch.zeros(0)
    assert [status(call, each) for each in draws] == ["right", "wrong", "wrong", "wrong"]


def test_categories_must_follow_their_weights(status):
    call = Call(aten.multinomial.default, (torch.tensor([1.0, 0.0, 3.0]), 500, True))
    draws = call.run()[0], torch.zeros(500).long(), call.run()[0].index_fill(0, torch.tensor(7), 1)
    assert [status(call, each) for each in draws] == ["right", "wrong", "wrong"]
