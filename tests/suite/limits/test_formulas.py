"""Derived limits admit correct kernels, and refuse faulty ones."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.diagnose import replay
from greenproof.judge import CORE, judge
from greenproof.limits import ball
from greenproof.limits.arithmetic import Arithmetic
from greenproof.limits.registry import kinds_of_product

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
MASK = torch.ones(5, 5, dtype=torch.bool).tril().index_fill(0, torch.tensor(2), False)
LABELS = torch.tensor([1, -100, 0, 3])


def in_place_on_a_view(x):
    y = x.clone()
    y[:, 1:3].mul_(0.3).tanh_()
    return y


def with_statistics(x, weight):
    mean, variance = torch.zeros_like(weight).detach(), torch.ones_like(weight).detach()
    return f.batch_norm(x, mean, variance, weight, training=True)


ORDINARY = {
    "layer norm without weights": (lambda x: f.layer_norm(x, (3, 4)), (2, 3, 4)),
    "an ignored label": (lambda x: f.cross_entropy(x, LABELS, label_smoothing=0.1), (4, 6)),
    "floor division": (lambda x: torch.div(x, 0.3, rounding_mode="floor"), (9,)),
    "integers divided": (lambda x: torch.arange(5) / 2 + x, (5,)),
    "a sum in another type": (lambda x: x.sum(0, dtype=torch.float64), (7, 2)),
    "a 1-norm": (lambda x: x.norm(1, dim=0), (7, 2)),
    "gelu": (lambda x: f.gelu(x) + f.gelu(x, approximate="tanh"), (40,)),
    "a mask": (lambda x: x.masked_fill(~MASK[3], -math.inf).softmax(-1), (3, 5)),
    "a masked row": (lambda x: f.scaled_dot_product_attention(x, x, x, MASK), (1, 2, 5, 8)),
    "causal": (lambda x: f.scaled_dot_product_attention(x, x, x, is_causal=True), (1, 2, 5, 8)),
    "in place": (in_place_on_a_view, (3, 4)),
    "convolution": (lambda x, w: f.conv2d(x, w, stride=2, groups=2), (1, 4, 7, 7), (4, 2, 3, 3)),
    "transposed": (lambda x, w: f.conv_transpose1d(x, w, stride=2), (2, 3, 5), (3, 2, 3)),
    "batch norm": (with_statistics, (6, 3, 4), (3,)),
    "group norm": (lambda x, w: f.group_norm(x, 2, w, w), (2, 4, 9), (4,)),
    "bilinear": (lambda x: f.interpolate(x, (7, 5), mode="bilinear"), (1, 2, 4, 4)),
    "pooling": (lambda x: f.avg_pool2d(f.max_pool2d(x, 2), 2, 1), (1, 2, 6, 6)),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_is_judged_and_a_fault_in_it_refused(calls_of, status, name, dtype):
    function, *shapes = ORDINARY[name]
    error = {torch.float32: 2e-4, torch.float64: 1e-11}.get(dtype, 0.5)
    for call, recorded in calls_of(function, *(torch.randn(shape).to(dtype) for shape in shapes)):
        assert status(call, *recorded) in ("right", "imprecise"), call
        index, y = next((i, y) for i, y in enumerate(recorded) if y is not None)
        if y.dtype == dtype and y.nan_to_num(0, 0, 0).any():
            spoiled = [*recorded[:index], y * (1 + error), *recorded[index + 1 :]]
            assert status(call, *spoiled) in ("wrong", "imprecise"), call
            assert dtype.itemsize == 2 or status(call, *spoiled) == "wrong", call


@pytest.mark.parametrize("name", ORDINARY)
def test_the_cores_policy_copes_with_ordinary_code(calls_of, name):
    function, *shapes = ORDINARY[name]
    for call, recorded in calls_of(function, *map(torch.randn, shapes)):
        if all(each.isfinite().all() for each in call.tensors):
            assert judge(Recording(call, recorded), CORE).status == "right", call


STEPS = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.atan2),
    lambda a, b: (a * 0.1).exp() - b.abs().sqrt(),
    lambda a, b: torch.where(a > b, a.sin(), b.tanh() + 1),
    lambda a, b: a.softmax(0) @ b,
    lambda a, b: (a * 3).floor() + b.cumsum(1),
    lambda a, b: (a - a.mean()) / b.std(),
]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_a_random_formula_stays_inside_its_ball(seed, dtype):
    draw, inputs = random.Random(seed), torch.randn(2, 12, 12).to(dtype)
    plan = [(draw.choice(STEPS), draw.randrange(n), draw.randrange(n)) for n in range(2, 7)]

    def evaluate(values):
        for step, left, right in plan:
            values.append(step(values[left], values[right]))
        return values

    token = ball.IN_FORCE.set(Arithmetic(dtype))
    with torch.inference_mode():
        balls = evaluate([ball.as_ball(x) for x in inputs])
    ball.IN_FORCE.reset(token)
    for bound, actual in zip(balls, evaluate(list(inputs)), strict=True):
        is_inside = (actual - bound.mid).abs() <= bound.radius
        assert (is_inside | ~actual.isfinite() | ~bound.mid.isfinite()).all()
    assert balls[2].radius.isfinite().any()


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, foreach=True, amsgrad=True),
        lambda p: torch.optim.AdamW(p, fused=True, amsgrad=True),
        lambda p: torch.optim.Adam(p, fused=True, weight_decay=0.1, maximize=True),
        lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True, fused=True),
        lambda p: torch.optim.RMSprop(p, foreach=True, centered=True),
    ],
)
def test_each_tensor_of_an_optimizer_step_is_judged(calls_of, status, make):
    parameters = [torch.randn(size, requires_grad=True) for size in (5, 70)]
    for each in parameters:
        each.grad = torch.randn_like(each)
    optimizer = make(parameters)
    steps = calls_of(lambda: [optimizer.step() for _ in range(2)])
    with_lists = [(c, recorded) for c, recorded in steps if len(recorded) > 1]
    assert {status(call, *recorded) for call, recorded in steps} == {"right"}
    assert {status(c, s[0], s[1] + 0.01, *s[2:]) for c, s in with_lists} == {"wrong"}


def test_an_integer_operand_may_overflow_the_float_type_that_it_is_converted_to(status):
    x, large, zero = torch.ones(3).half(), torch.tensor([2**30, 2, 3]), torch.tensor([0, 1, 1])
    call = Call(aten.addcmul.default, (x, large, zero))
    assert status(call, torch.tensor([math.nan, 3, 4]).half()) == "right"
    assert status(call, torch.tensor([1, math.nan, 4]).half()) == "wrong"


def test_a_0_d_tensor_may_overflow_too_and_a_scalar_may_not(status):
    x, infinite = torch.full((3,), 0.25).half(), torch.full((3,), math.inf).half()
    assert status(Call(aten.mul.Tensor, (x, torch.tensor(1e5))), infinite) != "wrong"
    assert status(Call(aten.mul.Tensor, (x, 1e5)), infinite) == "wrong"


def test_polygamma_of_order_0_has_the_limit_of_digamma(status):
    x = torch.linspace(1.4, 1.5, 1000)  # around its zero
    y = x.double().digamma().float() + 1e-6
    assert status(Call(aten.polygamma.default, (0, x)), y) == "right"
    assert status(Call(aten.polygamma.default, (0, x)), y + 1e-3) == "wrong"


def test_a_fast_cosine_may_not_lose_a_large_angle(status):
    calls = [Call(aten.cos.default, (torch.arange(n),)) for n in (300.0, 4096.0)]
    assert [status(c, (c.args[0] % math.tau).cos()) for c in calls] == ["imprecise", "wrong"]


def test_tan_has_no_limit_only_where_a_nearby_argument_is_a_pole(status):
    near, far = (
        Call(aten.tan.default, (torch.tensor([x]),)) for x in (100 * math.pi - math.pi / 2, 1.5)
    )
    assert [status(call, torch.tensor([5e3])) for call in (near, far)] == ["unjudged", "wrong"]


@pytest.mark.parametrize("op", [aten.logical_and, aten.logical_or, aten.logical_xor])
def test_logic_on_a_nan_has_a_limit(status, op):
    a, b = torch.tensor([math.nan, 0, 1, 0]), torch.tensor([1.0, 1, 1, 0])
    assert status(Call(op.default, (a, b)), ~op(a, b)) == "wrong"


def test_cholesky_may_fail_only_within_rounding_of_singular(status):
    for gap, expected in (1e-7, "unjudged"), (1e-2, "wrong"):
        call = Call(aten.linalg_cholesky_ex.default, (torch.ones(2, 2) + gap * torch.eye(2),))
        assert status(call, call.run()[0], torch.tensor(2, dtype=torch.int32)) == expected


def test_tf32_is_legal_only_while_it_is_switched_on(status):
    a, b = torch.randn(2, 16, 16)
    cut = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (a, b)]
    call, product = Call(aten.mm.default, (a, b)), cut[0] @ cut[1]
    assert [status(call, product, operand_roundoff=u) for u in (2.0**-10, 0)] == [
        "imprecise",
        "wrong",
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_torchs_sums_in_16_bits_are_imprecise(recorder, status, dtype):
    ones, stalls_at = torch.ones(4096, 2, dtype=dtype), 2 / torch.finfo(dtype).eps
    rows = torch.zeros(4096, dtype=torch.long)
    _, mean, rstd = aten.native_layer_norm(ones, [2], ones[0], ones[0], 1e-5)
    arguments = ones, ones, [2], mean, rstd, ones[0], ones[0], [False, False, True]
    for call in (
        Call(aten.embedding_dense_backward.default, (ones, rows, 1, -1, False)),
        Call(aten.native_layer_norm_backward.default, arguments),
    ):
        recorded = call.run()
        if recorded[-1].max() < 4096:  # with many threads, each has a sum of its own
            assert recorded[-1].max() % stalls_at == 0
            found = judge(Recording(call, recorded))
            found = replay.worst(found, lambda c: judge(recorder.replay(c)), torch.Generator())[1]
            assert (found.status, found.shortcut) == ("imprecise", "16-bit accumulation")
        assert status(call, *recorded[:-1], torch.full_like(recorded[-1], 4096)) == "right"
        assert status(call, *recorded[:-1], torch.full_like(recorded[-1], stalls_at)) == "unjudged"


def test_flushing_float16_is_imprecise(status):
    x = torch.full((4,), 3e-5, dtype=torch.float16)
    call = Call(aten.mul.Tensor, (x, 0.5))
    assert [status(call, y) for y in (x / 2, 0 * x, 8 * x)] == ["right", "imprecise", "wrong"]


def test_a_layer_norm_may_not_square_in_float16(status):
    x = (400 * torch.randn(2, 8)).half()
    call = Call(aten.native_layer_norm.default, (x, [8], None, None, 1e-5))
    y, *statistics = call.run()
    assert [status(call, each, *statistics) for each in (y, y * math.nan)] == ["right", "wrong"]


def winograd(x, weight):
    """F(4×4, 3×3), for one tile."""
    points = torch.tensor([0.0, 1, -1, 2, -2], dtype=torch.float64)

    def evaluation(terms):
        return torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])

    a, g, b = (m.float() for m in (evaluation(4), evaluation(3), evaluation(6).inverse().T))
    return a.T @ ((g @ weight @ g.T) * (b @ x[:, None] @ b.T)).sum(2) @ a


def by_fft(x, weight):
    spectra = torch.fft.rfft2(x[:, None]) * torch.fft.rfft2(weight, x.shape[2:]).conj()
    return torch.fft.irfft2(spectra.sum(2), x.shape[2:])[..., :4, :4]


@pytest.mark.parametrize("density", [1, 0.05])
@pytest.mark.parametrize("algorithm", [winograd, by_fft])
def test_transform_convolutions_are_legal(status, algorithm, density):
    x, weight = torch.randn(9, 8, 6, 6), torch.randn(8, 8, 3, 3)
    x *= torch.rand_like(x) < density
    call = Call(aten.convolution.default, (x, weight, None, [1, 1], [0, 0], [1, 1], False, [0], 1))
    assert status(call, algorithm(x, weight)) in ("right", "imprecise")
    assert status(call, algorithm(x, weight) * 1.001) == "wrong"


def test_online_softmax_is_right(status):
    x = (20 * torch.randn(3, 640)).sort()[0]
    top, total = x[:, :1], 0
    for block in x.split(16, 1):
        new = top.maximum(block.amax(1, keepdim=True))
        top, total = new, total * (top - new).exp() + (block - new).exp().sum(1, keepdim=True)
    assert status(Call(aten._softmax.default, (x, 1, False)), (x - top).exp() / total) == "right"


def test_welford_is_right_and_a_one_pass_variance_imprecise(status):
    x, mean, squares = 1000 + torch.randn(20, 8), 0, 0
    for count, row in enumerate(x, start=1):
        step = row - mean
        mean = mean + step / count
        squares = squares + step * (row - mean)
    call = Call(aten.var.correction, (x, [0]), {"correction": 0})
    assert status(call, squares / 20) == "right"
    assert status(call, x.square().mean(0) - x.mean(0).square()) == "imprecise"


def test_the_fast_path_of_an_encoder_layer_is_judged(calls_of, status):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    seen = calls_of(lambda: [layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x)])
    fused = [(call, recorded) for call, recorded in seen if len(call.tensors) > 5]
    assert len(fused) == 2
    for call, (y, *rest) in fused:
        assert [status(call, y, *rest), status(call, y * 1.1, *rest)] == ["right", "wrong"]


def test_a_factorisation_keeps_its_hand_written_rule(status):
    root = torch.randn(6, 6)
    call = Call(aten.linalg_cholesky_ex.default, (root @ root.T + torch.eye(6),))
    factor, info = call.run()
    assert [status(call, factor * gain, info) for gain in (1, 1.0001)] == ["right", "wrong"]


def test_only_products_may_use_tf32():
    products = aten.addbmm, aten.baddbmm, aten.mv, aten._cdist_forward, aten.linear_backward
    others = aten.lgamma, aten.cummax, aten.upsample_bilinear2d, aten.upsample_linear1d
    assert [kinds_of_product(op.default) for op in products] == [["matmul"]] * 5
    assert not any(kinds_of_product(op.default) for op in others)


@pytest.mark.parametrize("name", ["cosh", "sinh"])
def test_float64_results_between_the_end_of_exp_and_their_own(status, name):
    x = torch.linspace(705, 710.4, 64, dtype=torch.float64)
    right = torch.tensor([*map(getattr(math, name), x.tolist())], dtype=torch.float64)
    call = Call(getattr(torch.ops.aten, name).default, (x,))
    found = [status(call, y) for y in (right, x.exp() / 2, 0.99 * right)]
    assert found == ["right", "imprecise", "wrong"]
