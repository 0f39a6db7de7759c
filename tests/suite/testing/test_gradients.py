"""What assert_correct holds a backward pass to."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from greenproof.testing import assert_correct


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, y: x * x.detach().sigmoid() * y, "gradient of input 0"),
        (lambda x, y: f.silu(x) * y.detach(), "gradient of input 1"),
        (lambda x, y: (f.silu(x) * y).detach(), "has no gradient"),
    ],
)
def test_gradients_are_judged(failure, kernel, words):
    inputs = torch.randn(2, 500).bfloat16().requires_grad_().unbind()
    assert words in failure(assert_correct, kernel, lambda x, y: f.silu(x) * y, *inputs)


def test_two_modules_are_judged_in_their_parameters_and_keep_their_state(failure):
    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU())
    kernel, x = copy.deepcopy(reference), torch.randn(20, 8, requires_grad=True)
    assert_correct(kernel, reference, x)
    kernel[1].weight.register_hook(lambda gradient: gradient * 1.01)
    assert "gradient of 1.weight" in failure(assert_correct, kernel, reference, x)
    assert (reference[1].running_mean.any(), reference[0].weight.grad) == (False, None)


def test_parameters_are_judged_though_no_input_takes_a_gradient(failure):
    class Lazy(nn.Embedding):
        def forward(self, rows):
            return self.weight.detach()[rows] + 0 * self.weight[rows]

    reference, kernel = nn.Embedding(20, 8), Lazy(20, 8)
    kernel.load_state_dict(reference.state_dict())
    with torch.inference_mode():
        message = failure(assert_correct, kernel, reference, torch.arange(20))
    assert "gradient of weight" in message


class AssumesContiguous(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 3)
    backward = staticmethod(lambda _, g: g.as_strided(g.shape, (g.shape[1], 1)) * 3)


def test_a_strided_case_has_a_strided_gradient(failure):
    x = torch.randn(8, 64).T.requires_grad_()
    assert "gradient" in failure(assert_correct, AssumesContiguous.apply, lambda x: x * 3, x)


def test_a_reference_without_a_gradient_excuses_none():
    x, reference = torch.randn(40, requires_grad=True), torch.no_grad()(torch.tanh)
    assert_correct(reference, reference, x)
    with pytest.raises(AssertionError, match="should get no gradient"):
        assert_correct(torch.tanh, reference, x)


def test_no_gradient_is_passed_over():
    def in_place(x):
        x.tanh_()

    def doubled(x):
        x.tanh_().register_hook(lambda gradient: 2 * gradient)

    def narrow(x):
        return (3 * x).to(torch.float8_e4m3fn)

    x = torch.randn(33, 65, requires_grad=True)
    assert_correct(in_place, in_place, x)
    with pytest.raises(AssertionError, match="is wrong: gradient of input 0"):
        assert_correct(doubled, in_place, x)
    with pytest.raises(AssertionError, match="a float8 output has a gradient"):
        assert_correct(narrow, narrow, x)


def test_nothing_flows_back_through_an_output_that_the_reference_detaches(failure):
    class WithStatistic(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (3 * x, x.exp()))
        backward = staticmethod(lambda _, gradient, __: 3 * gradient)

    def reference(x):
        return 3 * x, x.exp().detach()

    x = torch.randn(33, 65, requires_grad=True)
    assert_correct(WithStatistic.apply, reference, x)
    assert "gradient of input 0" in failure(
        assert_correct, lambda x: (3 * x, x.exp()), reference, x
    )


def test_a_gradient_flows_through_a_buffer_that_required_none(failure):
    def reference(x, total):
        total.add_(x)
        return 2 * x

    def kernel(x, total):
        total.add_(x.detach())
        return 2 * x

    inputs = torch.randn(40, requires_grad=True), torch.randn(40)
    assert_correct(reference, reference, *inputs)
    message = failure(assert_correct, kernel, reference, *inputs)
    assert "input 1 after the call has no gradient" in message


def test_the_references_backward_pass_cannot_work_past_the_tracer(failure):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + 1)

        @staticmethod
        def backward(_, gradient):
            (doubled := gradient.clone()).numpy().__imul__(2)
            return doubled

    x = torch.randn(40, requires_grad=True)
    assert "uses NumPy" in failure(assert_correct, lambda x: x + 1, Doubling.apply, x)


def test_the_incoming_gradient_is_not_the_input_of_a_seeded_test(failure):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda context, x: (context.save_for_backward(x), x * x)[1])
        backward = staticmethod(lambda context, _: 2 * context.saved_tensors[0] ** 2)

    torch.manual_seed(0)
    x = torch.randn(16, 32, requires_grad=True)
    assert "gradient of input 0" in failure(assert_correct, Square.apply, torch.square, x)
