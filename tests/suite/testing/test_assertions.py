"""A kernel's test refuses every way to be wrong, and no way to be right."""

import dataclasses
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from greenproof.numerics import tf32
from greenproof.testing import assert_correct, assert_result, awkward_inputs

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
each_type = pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)


def fused(function):
    """With float32 intermediates."""
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def rms_norm(x, weight):
    return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * weight


def mlp(x, up, down):
    return x + (f.layer_norm(x, x.shape[-1:]) @ up).relu() @ down


def attention(q, k, v):
    return f.scaled_dot_product_attention(q, k, v, is_causal=True)


def pooled(x, weight):
    return f.max_pool2d(f.conv2d(x, weight / 4).tanh(), 2)


def loss(x):
    return f.cross_entropy(x, torch.arange(len(x)))


FUNCTIONS = {
    rms_norm: [(32, 200), (200,)],
    mlp: [(24, 48), (48, 96), (96, 48)],
    attention: [(1, 2, 40, 16)] * 3,
    pooled: [(2, 3, 14, 14), (8, 3, 3, 3)],
    loss: [(40, 50)],
}


def inputs_of(function, dtype, *, learn=False):
    return [torch.randn(shape).to(dtype).requires_grad_(learn) for shape in FUNCTIONS[function]]


@each_type
@pytest.mark.parametrize("function", FUNCTIONS)
def test_eager_and_fused_kernels_pass_forward_and_backward(function, dtype):
    for kernel in function, fused(function):
        assert assert_correct(kernel, function, *inputs_of(function, dtype, learn=True)) is None


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1.05), (F16, 1.01), (F32, 1.0005)], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_small_factor_is_refused(failure, function, dtype, factor):
    inputs = inputs_of(function, dtype)
    result = fused(lambda *x: function(*x) * factor)(*inputs)
    message = failure(assert_result, result, function, *inputs)
    assert ("is wrong" if result.ndim else "what rounding explains") in message


def last_tile(value):
    return lambda y: torch.cat([y[:, :192], y[:, 192:] * 0 + value], 1)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (last_tile(0), ["the last 8 columns", "never written"]),
        (last_tile(1), ["the last 8 columns", "a tile at the edge"]),
        (last_tile(torch.nan), ["the last 8 columns", "an overflow"]),
        (lambda y: y * 1.024, ["too large overall", "every element", "a factor of 1.02"]),
        (lambda y: y.index_fill(0, torch.tensor(7), 1), ["Where: row 7"]),
        (lambda y: y.float(), ["gives torch.float32[32, 200]", "expected torch.bfloat16"]),
        (lambda y: y.T, ["[200, 32]"]),
        (lambda y: (y, y), ["gives (a tensor, a tensor), and should give (a tensor)"]),
        (lambda y: None, ["gives (nothing)"]),
    ],
)
def test_a_failure_says_where_and_why(failure, spoil, words):
    inputs = inputs_of(rms_norm, BF16)
    message = failure(assert_correct, lambda *x: spoil(rms_norm(*x)), rms_norm, *inputs)
    assert [each for each in words if each not in message] == [], message


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (torch.relu, torch.rand(50), "input 0, unchanged, would also pass"),
        (torch.relu, -torch.rand(50), "zeros would also pass"),
        (lambda x: x + 1e-4 * x.sin(), torch.randn(50).bfloat16(), "input 0, unchanged"),
        (lambda x: (x.exp(), x.relu()), -torch.rand(50), "zeros would also pass as its output 1"),
        (torch.sign, torch.randn(9, requires_grad=True), "as its gradient of input 0"),
        (lambda x: x.exp(), torch.zeros(0), "gives no values"),
        (f.dropout, torch.randn(50), "random numbers"),
        (torch.linalg.matrix_exp, torch.randn(3, 3), "no formula"),
    ],
)
def test_what_cannot_be_judged_does_not_pass(failure, function, x, words):
    message = failure(assert_correct, function, function, x)
    assert ("cannot be judged" in message, words in message) == (True, True), message


def test_a_copy_may_return_its_input(failure):
    assert_correct(torch.clone, lambda x: x.T.contiguous().T, torch.rand(4, 4))
    assert "is wrong" in failure(assert_correct, torch.clone, lambda x: x.T, torch.rand(4, 4))


def in_16_bits(a, b):
    return sum(x @ y for x, y in zip(a.split(8, 1), b.split(8), strict=True))


@pytest.mark.parametrize(
    ("name", "kernel", "dtype"),
    [
        ("tf32", lambda a, b: tf32.keep_mantissa_bits(a) @ tf32.keep_mantissa_bits(b), F32),
        ("16-bit accumulation", in_16_bits, F16),
    ],
)
def test_a_shortcut_must_be_allowed_by_name_and_excuses_nothing_else(failure, name, kernel, dtype):
    inputs = torch.randn(24, 1024).to(dtype), torch.randn(1024, 24).to(dtype)
    assert f"allow={name!r}" in failure(assert_correct, kernel, torch.mm, *inputs)
    assert_correct(kernel, torch.mm, *inputs, allow=name)
    assert "is wrong" in failure(
        assert_result, kernel(*inputs) * 1.02, torch.mm, *inputs, allow=name
    )


def test_an_unknown_shortcut_lists_the_known_ones():
    with pytest.raises(ValueError, match="'tf32'"):
        assert_correct(torch.exp, torch.exp, torch.ones(3), allow="TF-32")


@pytest.mark.parametrize("seed", range(3))
def test_an_index_may_differ_only_where_rounding_decides_it(failure, seed):
    torch.manual_seed(seed)
    a, b = torch.randn(500, 64).bfloat16(), torch.randn(64, 300).bfloat16()

    def best(a, b):
        return (a @ b).argmax(-1)

    for result in best(a, b), best(a.float(), b.float()):
        assert_result(result, best, a, b)
    assert "is wrong" in failure(assert_result, (a @ b).topk(2)[1][:, 1], best, a, b)


def test_float64_is_held_to_its_own_precision(failure):
    x = torch.randn(50, dtype=torch.float64)
    assert_result(x.exp().sum(), lambda x: x.exp().sum(), x)
    assert "is wrong" in failure(assert_result, x.float().exp().double(), torch.exp, x)


@pytest.mark.parametrize("draw", awkward_inputs())
def test_a_right_kernel_passes_on_every_awkward_input(draw):
    x, weight = draw(requires_grad=True), draw(draw.columns)
    assert assert_correct(fused(rms_norm), rms_norm, x, weight) is None


@pytest.mark.parametrize(
    ("kernel", "first"),
    [
        (lambda x: x.as_strided(x.shape, (x.shape[1], 1), 0).softmax(-1), "offset"),
        (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "large"),
        (lambda x: f.pad(x[:, :1024].softmax(-1), (0, max(x.shape[1] - 1024, 0))), "5x1025"),
    ],
)
def test_awkward_inputs_find_what_plain_ones_do_not(kernel, first):
    def fails(draw):
        try:
            assert_correct(kernel, lambda x: x.softmax(-1), draw())
        except AssertionError:
            return True
        return False

    assert first in next(filter(fails, awkward_inputs(dtypes=[F32]))).__name__


def test_on_an_accelerator(shell):
    program = """
    import torch
    from greenproof import emulator
    from greenproof.testing import assert_correct
    from greenproof.device.under_test import find_dut
    from greenproof.support.settings import Settings

    device = find_dut(Settings("sim-cuda")).device
    x, bias = torch.randn(9, 4).to(device).T.requires_grad_(), torch.randn(9).to(device)
    assert_correct(lambda x: (x + bias).exp(), lambda x: x.exp() * bias.exp(), x)
    print("passed")
    emulator.interceptors["exp"] = lambda op, x: op(x) * 1.01
    assert_correct(torch.exp, torch.exp, x)
    """
    done = shell.python(shell.write("program.py", program))
    assert ("passed" in done.out, "exp is wrong" in done.err) == (True, True), done.err


def test_the_readmes_example_passes(shell, root):
    example = re.search(
        r"```python\n(import pytest, torch.*?)```", (root / "README.md").read_text(), re.S
    )
    done = shell.python("-m", "pytest", shell.write("test_softmax.py", example[1]))
    assert (done.code, "37 passed, 2 skipped" in done.out) == (0, True), done.out


def test_a_factor_of_three_percent_is_refused_where_a_whole_channel_shares_its_roundings(failure):
    norm, x = nn.BatchNorm1d(64).eval().to(BF16), torch.randn(16, 64).to(BF16)
    assert "too large overall" in failure(assert_result, (x.float() * 1.03).to(BF16), norm, x)


@each_type
@pytest.mark.parametrize("fill", [-1e4, None])
def test_a_masks_fill_value_hides_no_fault(failure, dtype, fill):
    i, fill = torch.arange(64), fill or torch.finfo(dtype).min
    mask = (i > i[:, None]) | (i < i[:, None] - 4)

    def scores(q, k, scale=0.2):
        return (q @ k.T * scale).masked_fill(mask, fill)

    q, k = torch.randn(2, 64, 32).to(dtype)
    assert_correct(scores, scores, q, k)
    assert "is wrong" in failure(assert_result, scores(q, k, 0.22), scores, q, k)

    def additive(x):
        return (0 * x).masked_fill(mask, fill)

    x = q @ k.T
    assert_correct(additive, additive, x)
    assert "is wrong" in failure(assert_result, x.masked_fill(mask, fill), additive, x)


INTEGERS = {
    "count": lambda x: (x * 2.1 > 0.5).sum(),
    "histogram": lambda x: (x.sigmoid() * 16).long().clamp(max=15).flatten().bincount(minlength=16),
    "quantiser": lambda x: (x / (x.abs().amax(-1, keepdim=True) / 100)).round().to(torch.int8),
    "router": lambda x: (x * 0.1).softmax(-1).topk(8)[1],
}


@each_type
@pytest.mark.parametrize("name", INTEGERS)
def test_an_integer_is_held_to_what_rounding_can_make_of_it(failure, name, dtype):
    function, x = INTEGERS[name], torch.randn(33, 129).to(dtype)
    for right in function(x), function(x.double()):
        assert_result(right, function, x)
    for wrong in function(x) * 0, function(x) // 2, function(x) * 0 - 1:
        assert "is wrong" in failure(assert_result, wrong, function, x)


def test_ties_may_come_in_any_order_unless_the_sort_is_stable(failure):
    x = torch.randint(9, (20, 50)).float()
    last_first = 49 - x.flip(-1).argsort(dim=-1, descending=True, stable=True)
    assert_result(last_first[:, :8], lambda x: x.topk(8)[1], x)
    assert failure(assert_result, last_first[:, [0] * 8], lambda x: x.topk(8)[1], x)
    assert failure(assert_result, last_first, lambda x: x.sort(descending=True, stable=True)[1], x)


def test_unusual_right_kernels_pass():
    named = dataclasses.make_dataclass("Named", ["a", "b"])
    x = torch.randn(2, 2, 33, 32).to(BF16).mT.contiguous().mT
    assert_correct(lambda x: {"b": x.sin(), "a": x.exp()}, lambda x: named(x.exp(), x.sin()), x)
    assert_correct(*[lambda x, out: out.copy_(x.exp())] * 2, x, torch.full_like(x, torch.nan))
    assert_correct(lambda x: attention(*[x.contiguous()] * 3), lambda x: attention(x, x, x), x)
    with pytest.raises(TypeError, match="must be a function or a module"):
        assert_result(x.exp(), x.exp())


LOSSES = {
    "logsumexp": lambda x: x.sigmoid().sum(1).logsumexp(0),
    "mean square": lambda x: (x - 1).square().mean(),
    "cross entropy": lambda x: -x.log_softmax(1)[:, 0].mean(),
    "largest": lambda x: (x * x.flip(0)).relu().sum(1).max(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_single_number_is_right_on_every_seed_and_wrong_by_five_percent(failure, loss):
    for seed in range(10):
        x = torch.randn(32, 20, generator=torch.Generator().manual_seed(seed)).to(BF16)
        for right in loss(x), loss(x.float()).to(BF16):
            assert_result(right, loss, x)
    assert failure(assert_result, (loss(x.float()) * 1.05).to(BF16), loss, x)


@each_type
def test_nothing_stands_for_the_infinity_of_a_mask(failure, dtype):
    x = torch.randn(33, 65).to(dtype).index_fill(1, torch.arange(50, 65), -torch.inf)
    y, kind = x.log_softmax(-1), torch.finfo(dtype)
    assert_result(y, lambda x: x.log_softmax(-1), x)
    for other in torch.nan, torch.inf, kind.max, kind.min:
        spoilt = y.masked_fill(x.isinf(), other)
        assert "expected -inf" in failure(assert_result, spoilt, lambda x: x.log_softmax(-1), x)


@pytest.mark.parametrize("other", [torch.inf, torch.finfo().max, 0])
def test_nothing_stands_for_nan(failure, other):
    x = torch.randn(200)
    assert "expected nan" in failure(assert_result, x.log().nan_to_num(other), torch.log, x)


def test_a_result_that_is_all_rounding_is_not_judged_but_may_be_wrong(failure):
    def centred(x):
        return (x - x.mean()).mean()

    for seed in range(32):
        x = torch.randn(500, generator=torch.Generator().manual_seed(seed)).to(BF16)
        assert "all rounding" in failure(assert_correct, centred, centred, x)
    assert "is wrong" in failure(assert_result, centred(x) + 0.02, centred, x)


@pytest.mark.parametrize("scale", [None, 1.7])
def test_a_bias_that_rounds_each_row_alike_is_right(failure, scale):
    def summed(x, bias):
        return ((x * scale if scale else x) + bias).sum(0)

    for seed in range(12):
        torch.manual_seed(seed)
        x, bias = torch.randn(2000, 8).to(BF16), (0.03 * torch.randn(8)).to(BF16)
        assert_correct(summed, summed, x, bias)
    assert "is wrong" in failure(assert_result, summed(x, 0 * bias), summed, x, bias)


@pytest.mark.parametrize("function", [lambda x: torch.var_mean(x, 1), lambda x: x // 2])
def test_what_torch_itself_makes_of_a_mask_is_right(function):
    x = 5 * torch.randn(8, 33)
    x[1, :5] = -torch.inf
    assert_correct(function, function, x)


def test_a_float8_may_saturate_or_be_nan_past_its_end(failure):
    def quantised(x):
        return (200 * x).to(torch.float8_e4m3fn)

    x = torch.cat([torch.randn(500), torch.tensor([50, -50, torch.inf])])
    saturated = (200 * x).clamp(-448, 448)
    for right in saturated, saturated.masked_fill(x.abs() > 3, torch.nan):
        assert_result(right.to(torch.float8_e4m3fn), quantised, x)
    for wrong in saturated.clamp(max=240), saturated.where(x > -50, 448):
        assert failure(assert_result, wrong.to(torch.float8_e4m3fn), quantised, x)
    cast, edges = lambda x: x.to(torch.float8_e4m3fn), torch.tensor([1.1, 3, 1e4, torch.nan])
    assert_correct(cast, cast, edges)
