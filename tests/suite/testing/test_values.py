"""What a kernel may take and give, and what it may do to memory."""

import dataclasses
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from greenproof.testing import assert_correct, assert_result


def gated(x, total):
    total.add_(x.sum(0))
    return x.sigmoid()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, total: gated(x, total.clone()), "input 1 after the call"),
        (lambda x, total: (gated(x, total), x.zero_())[0], "changed its input 0"),
    ],
)
def test_inputs_are_judged_and_the_callers_stay(failure, kernel, words):
    x, total = torch.randn(4, 8), torch.ones(8)
    assert_correct(gated, gated, x, total)
    assert words in failure(assert_correct, kernel, gated, x, total)
    assert (bool(x.all()), total.tolist()) == (True, [1] * 8)


class Exported:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_numpy_dlpack_and_other_arguments(failure):
    def reference(x, options):
        return {"y": (x * options["scale"]).exp()}

    x = np.linspace(-1, 1, 20, dtype=np.float32)[::-1]
    for result in np.exp(2 * x), Exported(torch.tensor(np.exp(2 * x))):
        assert_result({"y": result}, reference, x, {"scale": 2})
    assert "is wrong" in failure(assert_result, {"y": np.exp(x)}, reference, x, {"scale": 2})


def overruns(x):
    x.as_strided((len(x) - 1, x.stride(0)), x.stride()).mul_(2)
    x[-1].mul_(2)
    return x


@pytest.mark.parametrize(
    ("kernel", "reference", "words"),
    [
        (
            lambda x, i: {"b": x.exp(), "a": x.sin()},
            lambda x, i: {"a": x.exp(), "b": x.sin()},
            "is",
        ),
        (
            lambda x, i: {"c": x.exp()},
            lambda x, i: {"a": x.exp()},
            "gives (['c']), and should give (['a'])",
        ),
        (lambda x, i: x[i] + i.zero_()[0], lambda x, i: x[i], "changed its input 1"),
        (lambda x, i: x, lambda x, i: x.clone(), "in an input's memory"),
        (lambda x, i: [x.exp()] * 2, lambda x, i: [x.exp(), x.exp()], "in one memory"),
        (lambda x, i: torch.from_dlpack(x), lambda x, i: x.clone(), "in an input's memory"),
        (lambda x, i: overruns(x), lambda x, i: x.mul_(2), "wrote outside its input 0"),
        (lambda x, i: x > 100, lambda x, i: x > 100, "zeros would also pass"),
    ],
)
def test_keys_memory_and_integer_inputs_are_judged(failure, kernel, reference, words):
    inputs = torch.randn(8, 64)[:, :32], torch.arange(5)
    assert words in failure(assert_correct, kernel, reference, *inputs)


@pytest.mark.parametrize("shape", [(1000,), (33, 129), (300, 1001)])
def test_an_output_that_is_never_written_is_wrong_whatever_its_memory_held(shape):
    for _ in range(8):
        x = torch.randn(shape)
        assert_correct(torch.tanh, torch.tanh, x)
        with pytest.raises(AssertionError, match="is wrong"):
            assert_correct(torch.empty_like, torch.tanh, x)


def test_a_tensor_inside_an_object_is_refused():
    state = dataclasses.make_dataclass("State", ["cache"], slots=True)
    for each in state(torch.randn(40)), state([state(torch.randn(40))]), nn.Linear(2, 2):
        with pytest.raises(TypeError, match="that holds a tensor"):
            assert_correct(lambda x, _: x.sin(), lambda x, _: x.sin(), torch.randn(40), each)
    assert_correct(lambda x, _: x.sin(), lambda x, _: x.sin(), torch.randn(40), state(0.5))


def test_an_entry_that_is_replaced_is_refused():
    def step(x, state):
        state["mean"] = state["mean"] + x
        return x.sin()

    with pytest.raises(AssertionError, match="was replaced"):
        assert_correct(lambda x, _: x.sin(), step, torch.randn(40), {"mean": torch.randn(40)})


Moments, Swapped = namedtuple("Moments", "mean var"), namedtuple("Swapped", "var mean")


@pytest.mark.parametrize(
    ("stated", "right", "wrong"),
    [
        (lambda a, b: (a, None, b, None), lambda a, b: [a, None, b], lambda a, b: (None, a, b)),
        (Moments, lambda a, b: (a, b), Swapped),
        (lambda a, b: [Moments(a, b)], Moments, lambda a, b: [Swapped(a, b)]),
        (
            lambda a, b: {"x": [a, b], "y": [a]},
            lambda a, b: {"y": a, "x": (a, b), "z": None},
            lambda a, b: {"x": [a], "y": [b, a]},
        ),
    ],
)
def test_each_output_must_be_in_its_place(failure, stated, right, wrong):
    def reference(x):
        return stated(x.exp(), x.sin())

    x = torch.randn(40)
    assert_result(right(x.exp(), x.sin()), reference, x)
    assert "should give" in failure(assert_result, wrong(x.exp(), x.sin()), reference, x)


@pytest.mark.parametrize(
    "double",
    [
        lambda y: setattr(y, "data", 2 * y),
        lambda y: y.numpy().__imul__(2),
        lambda y: np.asarray(y).__imul__(2),
        lambda y: np.from_dlpack(y).__imul__(2),
    ],
)
def test_a_reference_that_works_past_the_tracer_passes_nothing(failure, double):
    def reference(x):
        double(y := x.exp())
        return y

    assert "cannot be judged" in failure(assert_correct, torch.exp, reference, torch.randn(40))


def test_the_kernel_does_not_see_the_references_state(failure):
    def step(x, state):
        state.count += 1
        return x.exp() * state.count

    inputs = torch.randn(40), SimpleNamespace(count=1)
    assert "was changed" in failure(assert_correct, lambda x, s: x.exp() * s.count, step, *inputs)


def test_a_constant_keeps_its_identity(failure):
    def scaled(factor):
        return lambda x, mode: x * (factor if mode is fast else 2)

    inputs = torch.randn(40), (fast := SimpleNamespace())
    assert_correct(scaled(3), scaled(3), *inputs)
    assert "is wrong" in failure(assert_correct, scaled(5), scaled(3), *inputs)


def test_a_kernel_of_torchs_may_use_numpy_itself():
    @torch.library.custom_op("greenproof_tests::through_numpy", mutates_args=())
    def through_numpy(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(2 * x.numpy())

    with pytest.raises(AssertionError, match="no formula"):
        assert_correct(through_numpy, through_numpy, torch.randn(40))


def test_a_kernel_may_not_write_past_the_end_of_a_slice():
    def kernel(rows):
        rows.as_strided((3, 8), (8, 1)).mul_(2)
        return rows

    with pytest.raises(AssertionError, match="wrote outside its input 0"):
        assert_correct(kernel, lambda rows: rows.mul_(2), torch.randn(8, 8)[2:4])


@pytest.mark.parametrize("learns", [False, True])
def test_an_input_that_is_changed_in_place_keeps_its_layout_and_its_neighbours(learns):
    def kernel(gate, *, width):
        gate.data.as_strided((16, 8), (16, 1), 8)[:, :width].relu_()
        return gate.relu_()

    gate = torch.randn(16, 16, requires_grad=learns)[:, :8]
    assert_correct(lambda x: kernel(x, width=0), torch.relu_, gate)
    with pytest.raises(AssertionError, match="wrote outside its input 0"):
        assert_correct(lambda x: kernel(x, width=8), torch.relu_, gate)


def test_all_of_a_changed_input_takes_a_gradient_though_a_part_is_returned():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient * (torch.arange(16) < 8)

    def reference(x):
        return x.mul_(2)[:, :8]

    x = torch.randn(8, 16, requires_grad=True)
    assert_correct(reference, reference, x)
    with pytest.raises(AssertionError, match="gradient of input 0"):
        assert_correct(lambda x: Doubled.apply(x)[:, :8], reference, x)


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, lambda x: x.tolist(), lambda x: torch.tensor([x])]
)
def test_a_number_that_the_reference_reads_is_judged_too(read):
    def normalised(x):
        return x / read(x.square().sum()) ** 0.5

    x = torch.randn(64, 64).half()
    assert_correct(normalised, normalised, x)
    with pytest.raises(AssertionError, match="as with item"):
        assert_correct(torch.zeros_like, normalised, 20 * x)


def test_a_subclass_does_not_make_a_constant_of_a_step():
    class Signal(torch.Tensor): ...

    def reference(x):
        return x + (x / x.square().sum().as_subclass(Signal).sqrt()).as_subclass(torch.Tensor) * 999

    x = torch.randn(64, 64).half()
    assert_correct(reference, reference, x)
    with pytest.raises(AssertionError, match="is wrong"):
        assert_correct(lambda x: (x + 0).as_subclass(Signal), reference, 20 * x)


@pytest.mark.parametrize("has_stances", [True, False])
def test_a_compiled_reference_leaves_the_kernel_compiled(monkeypatch, has_stances):
    def function(x):
        return 2 * x.sin()

    if not has_stances:
        monkeypatch.delattr(torch.compiler, "set_stance", raising=False)
    kernel = torch.compile(function, backend=lambda graph, _: lambda x: [-graph(x)[0]])
    with pytest.raises(AssertionError, match="is wrong"):
        assert_correct(kernel, torch.compile(function, backend="eager"), torch.randn(64))
    torch.compiler.reset()


def test_a_parameter_whose_gradient_is_zero_is_not_judged():
    module = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 8))
    torch.nn.init.zeros_(module[1].weight)
    with pytest.raises(AssertionError, match=r"gradient of 0\.weight"):
        assert_correct(module, module, torch.randn(16, 8))


def test_a_harmless_overflow_excuses_no_nan():
    def attention(scores, mask):
        return (scores + mask.half()).softmax(-1)

    inputs = torch.randn(32, 32).half(), torch.full((32, 32), -1e9).triu(1)
    assert_correct(attention, attention, *inputs)
    with pytest.raises(AssertionError, match="is wrong"):
        assert_correct(lambda *x: attention(*x).fill_diagonal_(torch.nan), attention, *inputs)


def clips(x):
    x.clamp_(-1e4, 1e4)


def test_a_copy_into_an_input_can_be_judged_and_a_change_that_never_comes_cannot():
    x, y = torch.randn(2, 16, 8).clone()
    assert_correct(torch.Tensor.copy_, torch.Tensor.copy_, x, y.clone())
    with pytest.raises(AssertionError, match="cannot be judged"):
        assert_correct(lambda x: None, clips, x)


def test_an_output_with_no_formula_is_no_pass():
    def reference(x):
        return torch.ops.aten.nll_loss_forward(x, torch.arange(8), None, 1, -100)

    with pytest.raises(AssertionError, match="its output 1 has no formula"):
        assert_correct(reference, reference, torch.randn(8, 16))


def test_an_output_that_is_zero_throughout_is_judged():
    def reference(x, zeros):
        return x.exp(), x @ zeros, x * x - x * x

    inputs = torch.randn(8, 16), torch.zeros(16, 4)
    with pytest.raises(AssertionError, match="zeros would also pass"):
        assert_correct(reference, reference, *inputs)
    with pytest.raises(AssertionError, match="is wrong: output 1"):
        assert_correct(lambda x, z: reference(x, z + 1e-3), reference, *inputs)


def test_a_total_that_begins_as_a_constant_is_kept():
    def reference(x):
        total = torch.zeros(())
        for rows in x.chunk(2):
            total += rows.square().sum()
        return total + x.exp().sum(), total

    assert_correct(reference, reference, x := torch.randn(8, 16))
    with pytest.raises(AssertionError, match="is wrong"):
        assert_correct(lambda x: (x.exp().sum(), torch.zeros(())), reference, x)


def test_eigenvectors_of_the_other_sign_are_not_called_wrong():
    x = torch.randn(8, 4)
    with pytest.raises(AssertionError, match="cannot be judged: it differs"):
        assert_correct(
            lambda a: -torch.linalg.eigh(a)[1], lambda a: torch.linalg.eigh(a)[1], x.T @ x
        )


def test_a_module_that_hides_its_parameters_has_their_gradients_judged():
    class Hiding(nn.Linear):
        def parameters(self, recurse=True):
            return iter(())

    kernel, reference = Hiding(8, 4), Hiding(8, 4)
    kernel.load_state_dict(reference.state_dict())
    assert_correct(kernel, reference, x := torch.randn(16, 8))
    kernel.weight.register_hook(lambda gradient: 2 * gradient)
    with pytest.raises(AssertionError, match=r"is wrong(.|\n)*gradient of weight"):
        assert_correct(kernel, reference, x)
