"""A missing output, or one of the wrong shape or type, is wrong at any size."""

import pytest
import torch
from torch.nn import functional as f

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import DEFAULT, judge
from greenproof.limits import axes

aten = torch.ops.aten


def with_statistics(x):
    return f.batch_norm(x, torch.zeros(6), torch.ones(6), training=True)


WORK = {
    "a loss": (lambda x: f.cross_entropy(x, torch.arange(30) % 9), (30, 9)),
    "layer norm": (lambda x, w: f.layer_norm(x, [8], w, w), (30, 8), (8,)),
    "group norm": (lambda x, w: f.group_norm(x, 2, w, w), (5, 4, 9), (4,)),
    "batch norm": (with_statistics, (5, 6, 7)),
    "attention": (lambda x: f.scaled_dot_product_attention(x, x, x), (3, 2, 5, 8)),
    "prelu": (f.prelu, (9, 4, 5), (4,)),
    "weight norm": (lambda v, g: torch._weight_norm(v, g), (20, 8), (20, 1)),
    "pooling": (lambda x: f.max_pool2d(x, 2), (4, 3, 4, 4)),
}
FAULTS = {
    "absent": lambda y: None,
    "empty": lambda y: y.new_zeros(0),
    "coarse": torch.Tensor.bfloat16,
}


@pytest.mark.parametrize("how", ["whole", "in blocks", "sampled"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", WORK)
def test_the_main_output_and_each_gradient_must_have_their_form(
    calls_of, monkeypatch, name, fault, how
):
    function, *shapes = WORK[name]
    calls = calls_of(function, *map(torch.randn, shapes))
    monkeypatch.setattr(axes, "BLOCK", 50 if how == "in blocks" else axes.BLOCK)
    policy = DEFAULT.sampling(50 if how == "sampled" else None)
    for call, outputs in calls:
        for index, y in enumerate(outputs if "backward" in call.name else outputs[:1]):
            spoiled = [
                *outputs[:index],
                y if y is None else FAULTS[fault](y),
                *outputs[index + 1 :],
            ]
            if y is not None and any(each is not None for each in spoiled):
                assert judge(Recording(call, spoiled), policy).status == "wrong", (call, index)


@pytest.mark.parametrize("op", [aten.var_mean.correction, aten.aminmax.default, aten.sort.default])
def test_a_second_result_must_be_there(status, op):
    call = Call(op, (torch.randn(9),))
    assert [status(call, *call.run()), status(call, call.run()[0], None)] == ["right", "wrong"]


def test_a_list_of_views_must_be_whole(status):
    call = Call(aten.unbind_copy.int, (torch.ones(3, 2),))
    assert [status(call, *call.run()[:count]) for count in (3, 2)] == ["right", "wrong"]


def test_a_tensor_without_a_limit_hides_no_fault_in_its_list(status):
    call = Call(aten._foreach_lerp.Scalar, (*[[torch.ones(2), torch.ones(2) * 1j]] * 2, 0.3))
    real, other = call.run()
    assert [status(call, y, other) for y in (real, 2 * real)] == ["unjudged", "wrong"]


def test_a_softmaxs_gradient_has_the_type_of_its_input_as_on_cuda(status):
    gradient, p = torch.randn(4, 8), torch.randn(4, 8).softmax(1)
    y = aten._softmax_backward_data(gradient, p, 1, torch.float32)
    call = Call(aten._softmax_backward_data.default, (gradient, p, 1, torch.float16))
    assert [status(call, each) for each in (y.half(), y.bfloat16())] == ["right", "wrong"]


def test_a_log_sigmoids_gradient_does_not_rest_on_its_buffer(status):
    gradient, x = torch.randn(2, 40)
    for buffer, expected in (aten.log_sigmoid_forward(x)[1], "right"), (0 * x, "wrong"):
        call = Call(aten.log_sigmoid_backward.default, (gradient, x, buffer))
        assert status(call, *call.run()) == expected
