"""The backward pass of an autograd.Function."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as f

from greenproof.records import shadows

X = torch.linspace(-3, 3, 96).view(8, 12)


def function_of(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return gradient * backward(*context.saved_tensors)

    return Custom


def silu(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (silu, lambda x: silu(x) + x.sigmoid() * (1 - silu(x)), "right"),
        (silu, torch.sigmoid, "wrong"),
        (lambda x: x.exp().mul_(3).add_(x), lambda x: 3 * x.exp() + 1, "right"),
        (lambda x: (4 * x).round() / 4, torch.ones_like, None),  # a straight-through estimator
        (torch.clone, lambda x: -torch.ones_like(x), None),  # a gradient reversal
    ],
)
def test_a_backward_pass_is_held_to_the_derivative(shadowed, forward, backward, expected, dtype):
    def work():
        function_of(forward, backward).apply(
            X.to(dtype, copy=True).requires_grad_()
        ).sum().backward()

    seen = shadowed(work)
    assert {op.name: op.status for op in seen.result.ops}.get("Custom.backward") == expected
    assert shadows.exit_code(seen.result) == (expected == "wrong")
    shadowed(work, allow_unjudged=["Custom.backward"]).check()


@pytest.mark.parametrize(("factor", "expected"), [(1, "right"), (3, "wrong")])
@pytest.mark.parametrize("way", ["alias", "twice", "keyword"])
def test_a_backward_pass_is_judged_however_its_function_is_called(shadowed, way, factor, expected):
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda a, b: a * b)
        setup_context = staticmethod(lambda context, inputs, _: context.save_for_backward(*inputs))

        @staticmethod
        def backward(context, gradient):
            return tuple(factor * gradient * each for each in context.saved_tensors[::-1])

    x, alias = X.clone().requires_grad_(), Product.apply
    calls = {
        "alias": lambda: alias(x, x.exp()),
        "twice": lambda: Product.apply(x, x),
        "keyword": lambda: Product.apply(x, b=x.exp()),
    }
    seen = shadowed(lambda: calls[way]().backward(X.cos()))
    assert [op.status for op in seen.result.ops if op.name == "Product.backward"] == [expected]


def test_the_programs_hooks_see_only_what_the_program_saves(shadowed):
    def work():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            function_of(torch.sin, torch.cos).apply(X.clone().requires_grad_()).backward(X)

    saved = []
    assert "Custom.backward" in [op.name for op in shadowed(work).result.having("right")]
    assert len(saved) == 1


def doubling(graph, _):
    return lambda *args: [y if y is None else 2 * y for y in graph(*args)]


def test_compiled_code_inside_a_function_runs_and_is_judged(shadowed):
    fast = torch.compile(lambda x: x.sin(), backend=aot_autograd(fw_compiler=doubling))
    results = []
    custom = function_of(lambda x: fast(x) + x, lambda x: x.cos() + 1)
    seen = shadowed(lambda: results.append(custom.apply(X.clone().requires_grad_())))
    assert results[0].equal(2 * X.sin() + X)
    assert [op.name.split()[0] for op in seen.result.having("wrong")] == ["compiled"]


@pytest.mark.parametrize("kind", ["function", "region"])
def test_a_first_gradient_of_zeros_hides_no_fault(shadowed, kind):
    backend = aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=doubling)
    region = torch.compile(lambda x: x.sin(), backend=backend)
    wrong = region if kind == "region" else function_of(torch.sin, lambda x: 2 * x.cos()).apply

    def work():
        for step in range(4):
            wrong(X.clone().requires_grad_()).backward(step * X)

    assert shadowed(work).result.having("wrong")


def test_a_region_that_is_warmed_up_on_zeros_hides_no_fault(shadowed):
    region = torch.compile(lambda x: x.sin(), backend=aot_autograd(fw_compiler=doubling))
    assert shadowed(lambda: [region(step * X) for step in range(4)]).result.having("wrong")


@pytest.mark.parametrize(
    ("forward", "backward", "is_wrong"),
    [
        (lambda x: x.detach().sin(), torch.sin, True),
        (lambda x: x.detach().sin() * x, lambda x: x.sin() + x * x.cos(), False),
        (lambda x: x.sin() * x[0, 0].item(), torch.cos, False),  # which is left out
        (
            lambda x: x.sin() + torch.from_numpy(2 * x.detach().numpy()),
            lambda x: x.cos() + 2,
            False,
        ),
    ],
)
def test_leaving_the_graph_inside_a_function_changes_no_derivative(
    shadowed, forward, backward, is_wrong
):
    custom = function_of(forward, backward)
    seen = shadowed(lambda: custom.apply(X.clone().requires_grad_()).backward(X.cos()))
    assert bool(seen.result.having("wrong")) is is_wrong


def test_a_vectorised_jacobian_runs(shadowed):
    def work():
        custom, x = function_of(torch.sin, torch.cos), X[0]
        found = torch.autograd.functional.jacobian(custom.apply, x, vectorize=True)
        assert found.equal(x.cos().diag())

    shadowed(work).check()


def test_a_graph_break_inside_a_function_compiles_nothing_of_ours(shadowed):
    custom = function_of(lambda x: (x.sin(), torch._dynamo.graph_break())[0], torch.cos)
    compiled = torch.compile(lambda x: custom.apply(2 * x) + 1, backend="aot_eager")
    shadowed(lambda: compiled(X.clone().requires_grad_()).backward(X)).check()


LABELS = torch.arange(8, dtype=torch.int32)[:, None]


@pytest.mark.parametrize(
    ("forward", "code"),
    [
        (lambda x: x.tanh() + x.gather(1, LABELS.long()) * (LABELS != 3), 1),
        (lambda x: f.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0], 1),
        (lambda x: f.batch_norm(x, None, None, training=True), 1),
        (lambda x: torch.fft.irfft(2 * torch.fft.rfft(x)), 4),
        (lambda x: torch.tanh(x, out=torch.zeros_like(x)), 4),
    ],
)
def test_a_nonsense_gradient_is_wrong_or_a_gap(shadowed, forward, code):
    def work():
        function_of(forward, lambda _: 7).apply(X.sin().requires_grad_()).backward(X.cos())

    assert shadows.exit_code(shadowed(work).result) == code
    shadowed(work, allow_unjudged=["Custom.backward"]).check()


def gathered(weight):
    """As a sharded model does."""
    weight.untyped_storage().resize_(4 * weight.numel())
    weight.data.fill_(2)


@pytest.mark.parametrize("oddity", ["freed", "view", "cond", "meta"])
def test_no_forward_pass_is_disturbed(shadowed, oddity):
    template = torch.empty(3, device="meta")
    first = {
        "freed": gathered,
        "view": id,
        "cond": lambda w: torch.cond(w.sum() > 0, torch.sin, torch.cos, (w,)),
        "meta": lambda _: template + 1,
    }[oddity]

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x, weight: (first(weight), x * weight)[1])
        backward = staticmethod(lambda _, gradient: (2 * gradient, None))

    x, weight = X.clone().requires_grad_(), torch.full((12,), 2.0, requires_grad=oddity == "view")
    with torch.no_grad():
        weight = weight[:]
    if oddity == "freed":
        weight.untyped_storage().resize_(0)
    assert not shadowed(lambda: Scale.apply(x, weight).backward(X)).result.having("wrong")
    assert x.grad.equal(2 * X)


def test_a_parameters_subclass_and_a_first_call_that_fills_a_cache_hide_no_fault(shadowed):
    table = functools.cache(lambda: torch.tensor([0.5] * 12))
    custom = function_of(lambda x: (x * table()).tanh(), lambda _: 7)
    weight = type("Weight", (torch.nn.Parameter,), {})(X.clone())
    seen = shadowed(lambda: [custom.apply(weight).backward(X.cos()) for _ in range(2)])
    assert [op.name for op in seen.result.having("wrong")] == ["Custom.backward"]
