"""A user's formula is ordinary PyTorch: its casts round, and it may call any op that has one."""

from itertools import count

import pytest
import torch
from torch.nn import functional as f

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import judge
from greenproof.shadow import NoLimit, Shadow, formula

LIBRARY, NUMBERS = torch.library.Library("stepwise", "FRAGMENT"), count()


def op_for(function, outputs=1):
    name = f"op{next(NUMBERS)}"
    LIBRARY.define(f"{name}(Tensor x) -> ({', '.join(['Tensor'] * outputs)})")
    LIBRARY.impl(name, function, "CPU")
    formula(f"stepwise::{name}")(function)
    return getattr(torch.ops.stepwise, name).default


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def into_a_buffer(x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    y[..., ::2] = x[..., ::2].exp()
    return y.add_(1)


def with_angles(x):
    return x * (torch.arange(64) * 100.0 ** -torch.linspace(0, 1, 64)).cos().to(x.dtype)


FORMULAS = {
    "layer norm": lambda x: f.layer_norm(x, [64]) * 2,
    "rms norm": lambda x: f.rms_norm(x, [64], eps=1e-6),
    "group norm": lambda x: f.group_norm(x[0], 2),
    "batch norm": lambda x: f.batch_norm(x[0], None, None, training=True),
    "attention": lambda x: f.scaled_dot_product_attention(x / 4, x / 4, x + 3),
    "cross entropy": lambda x: f.cross_entropy(x[0, 0], torch.arange(8)),
    "resizing": lambda x: f.interpolate(x + 3, scale_factor=1.7, mode="bilinear"),
    "a list": lambda x: torch.stack(torch._foreach_exp([x, x / 2])),
    "its type's own epsilon": lambda x: x.abs() + 100 * torch.finfo(x.dtype).eps,
    "a buffer": into_a_buffer,
    "constants that round": with_angles,
    "another custom op": lambda x: SQUARE(x) + 1,
}
SQUARE = op_for(lambda x: x * x)


@pytest.mark.parametrize(
    ("dtype", "fault"), [(torch.float32, 1.002), (torch.bfloat16, 1.5)], ids=str
)
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_may_call_any_op_that_has_one(status, name, dtype, fault):
    call = Call(op_for(FORMULAS[name]), (torch.randn(1, 2, 8, 64).to(dtype),))
    [y] = call.run()
    assert (found := judge(Recording(call, [y]))).status == "right", found.reason
    assert status(call, y * fault) == "wrong"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_rounds_and_so_do_the_steps_after_it(status, dtype):
    x = torch.randn(8, 64)
    for function, unrounded in (
        (lambda x: x.to(dtype).float() * 2, x * 2),
        (lambda x: (x.to(dtype) * 1.7).float(), x * 1.7),
        (lambda x: torch.empty_like(x, dtype=dtype).copy_(x).float(), x),
    ):
        call = Call(op_for(function), (x,))
        outputs = function(x), unrounded, unrounded * (1 + 16 * torch.finfo(dtype).eps)
        assert [status(call, y) for y in outputs] == ["right", "right", "wrong"]


def test_a_formula_may_quantise(status):
    call = Call(op_for(quantised, 2), (torch.randn(8, 64),))
    y, scale = call.run()
    halved = (y.float() / 2).to(y.dtype)
    found = [status(call, *each) for each in ((y, scale), (halved, scale), (y, scale * 1.001))]
    assert found == ["right", "wrong", "wrong"]


def test_an_output_that_is_empty_or_absent_is_wrong(status):
    call = Call(op_for(lambda x: (x * 2, x + 1), 2), (torch.randn(8),))
    outputs = call.run(), [torch.zeros(0)] * 2, [call.run()[0], None]
    assert [status(call, *each) for each in outputs] == ["right", "wrong", "wrong"]


def test_a_number_beside_a_tensor_is_judged(status):
    LIBRARY.define("scaled(Tensor x) -> (Tensor, float, int)")
    formula("stepwise::scaled")(lambda x: (x * 2, len(x) ** -0.5, len(x)))
    call = Call(torch.ops.stepwise.scaled.default, (x := torch.randn(7),))
    numbers = (float(torch.tensor(7.0).rsqrt()), 7), (0.4, 7), (7**-0.5, 0)
    found = [status(call, *call.outputs((x * 2, *each))) for each in numbers]
    assert found == ["right", "wrong", "wrong"]


def test_a_formula_leaves_its_operands_and_the_generator_as_they_are():
    x, state = torch.ones(3, dtype=torch.float64), torch.get_rng_state()
    assert judge(Recording(Call(op_for(lambda x: x.add_(1)), (x,)), [x + 1])).status == "right"
    noisy = judge(Recording(Call(op_for(lambda x: x + torch.rand(3)), (x,)), [x]))
    assert noisy.reason == "its formula draws random numbers"
    assert (x.tolist(), torch.get_rng_state().equal(state)) == ([1, 1, 1], True)


def test_a_vendor_registers_a_formula_for_its_own_op(status):
    @torch.library.custom_op("acme_test::bias_gelu", mutates_args=())
    def bias_gelu(x: torch.Tensor, bias: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        return f.gelu(x + bias) * gain

    x, bias = torch.randn(2, 9)
    call, y = Call(torch.ops.acme_test.bias_gelu.default, (x, bias)), bias_gelu(x, bias)
    assert judge(Recording(call, [y])).reason == "no formula for acme_test::bias_gelu"
    formula(bias_gelu)(lambda x, bias, gain: f.gelu(x + bias) * gain)
    assert [status(call, y), status(call, y * 1.0001)] == ["right", "wrong"]

    def declines(*_):
        raise NoLimit("not for this shape")

    formula("acme_test::bias_gelu")(declines)
    assert judge(Recording(call, [y])).reason == "not for this shape"
    formula(torch.ops.acme_test.bias_gelu)(lambda x: x)
    assert "its formula raised TypeError" in judge(Recording(call, [y])).reason


@pytest.fixture(autouse=True)
def _checked_formulas():
    """A shadow reports on the formulas that are new to it, and no other test's should."""
    yield
    with Shadow("cpu"):
        pass
