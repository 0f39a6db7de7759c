"""Derived limits admit correct kernels, and refuse faulty ones."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from greenproof.bounds import NoLimit, ball, formula
from greenproof.limits.arithmetic import Arithmetic
from greenproof.ops import assessment, shadow
from greenproof.ops.assessment import assess
from greenproof.capture.call import Call
from greenproof.limits.schema import base_name
from greenproof.capture.dispatch import kind_of_product
from greenproof.capture.call import HOST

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
    for call, slots in calls_of(function, *(torch.randn(shape).to(dtype) for shape in shapes)):
        assert status(call, *slots) in ("right", "imprecise"), call
        index, y = next((i, y) for i, y in enumerate(slots) if y is not None)
        if y.dtype == dtype and y.nan_to_num(0, 0, 0).any():
            spoiled = [*slots[:index], y * (1 + error), *slots[index + 1 :]]
            assert status(call, *spoiled) in ("wrong", "imprecise"), call
            assert dtype.itemsize == 2 or status(call, *spoiled) == "wrong", call


@pytest.mark.parametrize("name", ORDINARY)
def test_the_core_shadow_copes_with_ordinary_code(calls_of, name):
    function, *shapes = ORDINARY[name]
    for call, slots in calls_of(function, *map(torch.randn, shapes)):
        if all(each.isfinite().all() for each in call.tensors):
            assert shadow.evidence_of(call, slots).measurement.within, call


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
    with_lists = [(c, slots) for c, slots in steps if len(slots) > 1]
    assert {status(call, *slots) for call, slots in steps} == {"right"}
    assert {status(c, s[0], s[1] + 0.01, *s[2:]) for c, s in with_lists} == {"wrong"}


def test_the_type_of_a_result_is_the_ops_own(status):
    call = Call(aten.div.Tensor, (torch.arange(5), 2))
    assert status(call, torch.arange(5) / 2) == "right"
    assert status(call, (torch.arange(5) / 2).half()) == "wrong"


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


def test_tan_may_take_any_value_only_where_a_nearby_argument_is_a_pole(status):
    near, far = (Call(aten.tan.default, (torch.tensor([x]),)) for x in (3e7, 1.5))
    assert [status(call, torch.tensor([5e3])) for call in (near, far)] == ["imprecise", "wrong"]


@pytest.mark.parametrize("op", [aten.logical_and, aten.logical_or, aten.logical_xor])
def test_logic_on_a_nan_has_a_limit(status, op):
    a, b = torch.tensor([math.nan, 0, 1, 0]), torch.tensor([1.0, 1, 1, 0])
    assert status(Call(op.default, (a, b)), ~op(a, b)) == "wrong"


def test_an_exact_op_may_take_a_subnormal_for_zero_and_nothing_larger(status):
    x = torch.tensor([1e-45, 2e-38])
    for op in aten.sign.default, aten.logical_not.default:
        flushed, zeroed = op(x * torch.tensor([0, 1])), op(x * 0)
        assert [status(Call(op, (x,)), y) for y in (flushed, zeroed)] == ["imprecise", "wrong"]


def test_cholesky_may_fail_only_within_rounding_of_singular(status):
    for gap, expected in (1e-7, "unjudged"), (1e-2, "wrong"):
        call = Call(aten.linalg_cholesky_ex.default, (torch.ones(2, 2) + gap * torch.eye(2),))
        assert status(call, call.run()[0], torch.tensor(2, dtype=torch.int32)) == expected


def test_integers_are_exact(status):
    call = Call(aten.add.Tensor, (torch.tensor([2**61 + 1]), 2))
    assert [status(call, torch.tensor([2**61 + n])) for n in (3, 2)] == ["right", "wrong"]


X = torch.tensor([1.0, 3.0, 3.0, 2.0])


@pytest.mark.parametrize(
    ("call", "outputs", "expected"),
    [
        (Call(aten.argmax.default, (X,)), [2], "right"),
        (Call(aten.argmax.default, (X,)), [3], "wrong"),
        (Call(aten.argmax.default, (X,)), [7], "wrong"),
        (Call(aten.gt.Scalar, (X, 3 - 1e-9)), [[False, True, True, False]], "right"),
        (Call(aten.gt.Scalar, (X, 3.0)), [[False, True, True, False]], "wrong"),
        (Call(aten.max.dim, (X, 0)), [3.0, 2], "right"),
        (Call(aten.max.dim, (X, 0)), [2.0, 3], "wrong"),
        (Call(aten.topk.default, (X, 2)), [[3.0, 3.0], [2, 1]], "right"),
        (Call(aten.topk.default, (X, 2)), [[3.0, 3.0], [1, 1]], "wrong"),
        (Call(aten.topk.default, (X, 3)), [[2.0, 3.0, 3.0], [3, 2, 1]], "wrong"),
        (Call(aten.topk.default, (X, 3, 0, True, False)), [[2.0, 3.0, 3.0], [3, 2, 1]], "right"),
        (Call(aten.sort.default, (X,)), [[1.0, 2, 3, 3], [0, 3, 2, 1]], "right"),
        (Call(aten.sort.stable, (X,), {"stable": True}), [[1.0, 2, 3, 3], [0, 3, 2, 1]], "wrong"),
        (Call(aten.scatter.src, (X, 0, torch.tensor([0, 0]), X + 4)), [[5.0, 3, 3, 2]], "right"),
        (Call(aten.scatter.src, (X, 0, torch.tensor([0, 0]), X + 4)), [[5.0, 3, 3, 0]], "wrong"),
    ],
)
def test_a_tie_may_fall_either_way(status, call, outputs, expected):
    assert status(call, *map(torch.tensor, outputs)) == expected


def test_a_pool_may_pick_an_equal_element_only_from_its_own_window(status):
    call = Call(aten.max_pool2d_with_indices.default, (torch.zeros(1, 2, 6), [2, 2]))
    values = torch.zeros(1, 1, 3)
    found = [status(call, values, torch.tensor([[[first, 2, 4]]])) for first in (7, 5)]
    assert found == ["right", "wrong"]


def test_tf32_is_right_only_while_it_is_switched_on(status):
    a, b = torch.randn(2, 16, 16)
    cut = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (a, b)]
    call, product = Call(aten.mm.default, (a, b)), cut[0] @ cut[1]
    assert [status(call, product, operand_roundoff=u) for u in (2.0**-10, 0)] == ["right", "wrong"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_torchs_sums_in_16_bits_are_imprecise(calls_of, status, dtype):
    ones, stalls_at = torch.ones(4096, 2, dtype=dtype), 2 / torch.finfo(dtype).eps
    rows = torch.zeros(4096, dtype=torch.long)
    _, mean, rstd = aten.native_layer_norm(ones, [2], ones[0], ones[0], 1e-5)
    arguments = ones, ones, [2], mean, rstd, ones[0], ones[0], [False, False, True]
    for call in (
        Call(aten.embedding_dense_backward.default, (ones, rows, 1, -1, False)),
        Call(aten.native_layer_norm_backward.default, arguments),
    ):
        slots = call.slots(call.op(*call.args))
        if slots[-1].max() < 4096:  # with many threads, each has a sum of its own
            assert slots[-1].max() % stalls_at == 0
            assert status(call, *slots) == "imprecise"
        assert status(call, *slots[:-1], torch.full_like(slots[-1], 4096)) == "right"
        assert status(call, *slots[:-1], torch.full_like(slots[-1], stalls_at)) == "imprecise"


def test_a_limit_as_large_as_the_result_judges_nothing():
    x = torch.tensor([1e4, 1e-3, -1e4])
    found = assess(Call(aten.sum.default, (x,)), [x.sum()])
    assert (found.status, found.reason) == ("unjudged", assessment.VACUOUS)


def test_flushing_float16_is_imprecise(status):
    x = torch.full((4,), 3e-5, dtype=torch.float16)
    call = Call(aten.mul.Tensor, (x, 0.5))
    assert [status(call, y) for y in (x / 2, 0 * x, 8 * x)] == ["right", "imprecise", "wrong"]


def test_overflow_is_right_where_the_type_ends_and_wrong_before(status):
    x = torch.tensor([300.0, 200.0]).half()
    call, inf = Call(aten.mul.Tensor, (x, x)), math.inf
    outputs = [inf, 4e4], [inf, inf], [-inf, 4e4], [6e4, 4e4], [65504, 4e4]
    found = [status(call, torch.tensor(y).half()) for y in outputs]
    assert found == ["right", "wrong", "wrong", "wrong", "imprecise"]


def test_a_layer_norm_may_not_square_in_float16(status):
    x = (400 * torch.randn(2, 8)).half()
    call = Call(aten.native_layer_norm.default, (x, [8], None, None, 1e-5))
    y, *statistics = call.run()
    assert [status(call, each, *statistics) for each in (y, y * math.nan)] == ["right", "wrong"]


def test_a_mask_excuses_no_nan(status):
    x = torch.tensor([[0.5, -math.inf, 1.0]])
    assert status(Call(aten._softmax.default, (x, 1, False)), x * math.nan) == "wrong"


def test_one_nan_excuses_no_other_and_a_sum_must_carry_it(status):
    x = torch.ones(3, 3).index_fill(0, torch.tensor(0), math.nan)
    assert status(Call(aten._softmax.default, (x, 1, False)), x * math.nan) == "wrong"
    assert status(Call(aten.sum.default, (x,)), torch.tensor(6.0)) == "wrong"
    assert status(Call(aten.relu.default, (x,)), x.nan_to_num()) == "imprecise"


def test_a_gradient_that_was_asked_for_must_be_there(calls_of, status):
    *_, (call, slots) = calls_of(f.conv1d, torch.randn(1, 2, 5), torch.randn(2, 2, 3))
    assert [status(call, *slots), status(call, slots[0], None, None)] == ["right", "wrong"]


def test_dropout_must_agree_with_its_mask_and_the_mask_with_p(status):
    call = Call(aten.native_dropout.default, (torch.randn(999), 0.5, True))
    y, mask = call.run()
    outputs = (y, mask), (y / 2, mask), (0 * y, mask & False)
    assert [status(call, *each) for each in outputs] == ["right", "wrong", "wrong"]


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


def test_a_vendor_registers_a_formula_for_its_own_op(status):
    @torch.library.custom_op("acme_test::bias_gelu", mutates_args=())
    def bias_gelu(x: torch.Tensor, bias: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        return f.gelu(x + bias) * gain

    x, bias = torch.randn(2, 9)
    call, y = Call(torch.ops.acme_test.bias_gelu.default, (x, bias)), bias_gelu(x, bias)
    assert assess(call, [y]).reason == "no formula for acme_test::bias_gelu"
    formula(bias_gelu)(lambda x, bias, gain: f.gelu(x + bias) * gain)
    assert [status(call, y), status(call, y * 1.0001)] == ["right", "wrong"]

    def declines(*_):
        raise NoLimit("not for this shape")

    formula("acme_test::bias_gelu")(declines)
    assert assess(call, [y]).reason == "not for this shape"
    formula(torch.ops.acme_test.bias_gelu)(lambda x: x)
    assert "could not be derived (TypeError" in assess(call, [y]).reason


LARGE = {
    "pointwise": (lambda x, y: f.gelu(x * y).softmax(1).square().sum(1), (40, 9, 30), (9, 1)),
    "products": (lambda x, w: f.linear(x, w, w[:, 0]) @ w, (50, 20), (60, 20)),
    "layer norm": (lambda x, w: f.layer_norm(x, (24,), w, w), (5, 20, 24), (24,)),
    "group norm": (lambda x, w: f.group_norm(x, 8, w, w), (3, 16, 5, 5), (16,)),
    "batch norm": (with_statistics, (4, 30, 9), (30,)),
    "convolution": (lambda x, w: f.conv2d(x, w, w[:, 0, 0, 0]), (5, 9, 6, 6), (12, 9, 3, 3)),
    "pooling": (lambda x: f.interpolate(f.avg_pool2d(x, 2), scale_factor=2), (6, 12, 8, 8)),
    "attention": (
        lambda q, k: f.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        (5, 8, 6, 8),
        (5, 4, 6, 8),
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_part_of_a_large_call_is_judged_as_the_whole_would_be(calls_of, name):
    function, *shapes = LARGE[name]
    found = []
    for call, slots in calls_of(function, *map(torch.randn, shapes)):
        found.append(assess(call, slots, size=200))
        assert found[-1].status == "right", (str(call), found[-1].reason)
        for index, y in enumerate(slots):
            if y is not None and y.ndim and (index == 0 or "backward" in base_name(call.op)):
                spoiled = y.clone()
                spoiled[(-1,) * y.ndim] += 1
                miss = assess(call, [*slots[:index], spoiled, *slots[index + 1 :]], size=200)
                assert f"{[size - 1 for size in y.shape]} is" in miss.evidence.measurement.detail
                assert miss.status == "wrong"
    assert any(each.in_part for each in found)


def test_the_fast_path_of_an_encoder_layer_is_judged(calls_of, status):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    seen = calls_of(lambda: [layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x)])
    fused = [(call, slots) for call, slots in seen if len(call.tensors) > 5]
    assert len(fused) == 2
    for call, (y, *rest) in fused:
        assert [status(call, y, *rest), status(call, y * 1.1, *rest)] == ["right", "wrong"]


def test_a_factorisation_keeps_its_hand_written_rule(status):
    root = torch.randn(6, 6)
    call = Call(aten.linalg_cholesky_ex.default, (root @ root.T + torch.eye(6),))
    factor, info = call.run()
    assert [status(call, factor * gain, info) for gain in (1, 1.0001)] == ["right", "wrong"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_overflow_inside_an_op_excuses_only_the_outputs_that_it_reaches(status, dtype):
    x = torch.tensor([[3e30, 1.0], [3.0, 4.0]], dtype=dtype)
    call = Call(aten.linalg_vector_norm.default, (x, 2, [1]))
    outputs = [3e30, 5], [math.inf, 5], [math.inf, 6], [3e30, math.nan]
    found = [status(call, torch.tensor(y, dtype=dtype)) for y in outputs]
    assert found == ["right", "imprecise", "wrong", "wrong"]


def test_only_products_may_use_tf32():
    products = aten.addbmm, aten.baddbmm, aten.mv, aten._cdist_forward, aten.linear_backward
    others = aten.lgamma, aten.cummax, aten.upsample_bilinear2d, aten.upsample_linear1d
    assert {kind_of_product(op.default) for op in products} == {"matmul"}
    assert {kind_of_product(op.default) for op in others} == {None}


def test_any_most_frequent_value_is_a_mode(status):
    call = Call(aten.mode.default, (torch.tensor([1, 1, 2, 2, 3]),))
    found = [status(call, *torch.tensor(pair)) for pair in ([1, 1], [2, 2], [3, 4], [2, 0])]
    assert found == ["right", "right", "wrong", "wrong"]
