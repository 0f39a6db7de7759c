"""A wrong 16-bit kernel cannot hide behind the limit of a long sum, in the shadow or in a sweep."""

import runpy
import sys
from functools import partial

import pytest
import torch
from torch.nn import functional

from greenproof.capture.call import Call
from greenproof.diagnose import replay, reproducer
from greenproof.judge import UNSETTLED
from greenproof.limits.schema import tensors_in
from greenproof.shadow import Shadow
from greenproof.support import resources
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.table import ENTRIES


@pytest.fixture
def scaled(replaced):
    def kernel(factor, op, *args, **kwargs):
        tensors_in(result := op(*args, **kwargs))[0].mul_(factor)
        return result

    return lambda name, factor: replaced(name, partial(kernel, factor))


def normal(*shape):
    return torch.randn(shape).bfloat16()


def weighted_loss():
    functional.nll_loss(
        normal(1, 9, 32, 32).abs(), torch.arange(1024).view(1, 32, 32) % 9, normal(9).abs()
    )


def neighbours_mean():
    index = (torch.arange(800) % 100)[:, None].expand(800, 4)
    normal(100, 4).scatter_reduce(0, index, normal(800, 4), "mean", include_self=False)


def with_a_broadcast_gradient():
    functional.conv2d(normal(4, 3, 32, 32), normal(4, 3, 3, 3).requires_grad_()).sum().backward()


PROGRAMS = {
    "nll_loss2d_forward": weighted_loss,
    "scatter_reduce": neighbours_mean,
    "convolution_backward": with_a_broadcast_gradient,
    "nll_loss_forward": lambda: functional.cross_entropy(normal(512, 99), torch.arange(512) % 99),
    "_adaptive_avg_pool2d": lambda: functional.adaptive_avg_pool2d(normal(1, 4, 64, 64).abs(), 4),
    "sum": lambda: normal(4096).abs().sum(),
    "mm": lambda: normal(32, 2048).abs() @ normal(2048, 32).abs(),
    "index_add": lambda: normal(4, 8).index_add(0, torch.arange(2000) % 4, normal(2000, 8).abs()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_factor_on_a_long_sum_is_wrong(scaled, name):
    statuses = []
    for factor in 1, 0, 0.5, 1.08 if name == "nll_loss2d_forward" else 1.04:  # of two sums
        torch.manual_seed(0)
        with scaled(name, factor), Shadow("cpu") as seen:
            PROGRAMS[name]()
        statuses += [op.status for op in seen.result.ops if op.name == name]
    assert statuses[0] in ("right", "imprecise")
    assert statuses[1:] == ["wrong"] * 3


@pytest.mark.parametrize("name", ["cumsum", "bmm"])
def test_a_sweep_replays_what_16_bit_accumulation_would_explain(scaled, recorder, name):
    cases = Cases(ENTRIES[name], "bfloat16", 0, full=False, lacking=set())
    choice = dict.fromkeys(cases.axes, 0) | {"shape": 1, "values": 1}
    cases.covering.run = lambda attempt: attempt(choice)
    with scaled(name, 1.03):
        assert cases.sweep(recorder).worst.judgement.status == "wrong"


def test_a_fault_that_no_element_shows_has_a_reproducer(scaled, recorder, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # which the script sets
    torch.manual_seed(0)
    with scaled("gelu", 1.012):
        with Shadow("cpu") as seen:
            functional.gelu(normal(64, 64).abs())
        script, found = reproducer.draft(seen.suspect("gelu"), recorder, tmp_path, [])
        assert "too large" in found.measurement.detail
        with pytest.raises(SystemExit, match="together"):
            runpy.run_path(str(script))
    runpy.run_path(str(script))


def test_replays_that_show_no_shortcut_settle_nothing(replaced):
    def negated_on_outliers(op, a, b):
        return -op(a, b) if a.max() > 16 else op(a, b)

    torch.manual_seed(0)
    a, b = normal(32, 2048), normal(2048, 32)
    a[:, 0] = 40
    with replaced("mm", negated_on_outliers), Shadow("cpu") as seen:
        a @ b
    with pytest.raises(AssertionError, match=UNSETTLED):
        seen.check()


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_dense_copy_settles_a_broadcast_sum_if_it_gives_the_same_bits(replaced, is_wrong):
    def stagnating(_, x, *__):
        """Sums rows in bfloat16; or, to be wrong, only the first of broadcast ones."""
        return sum(x[:128] if is_wrong and not x.stride(0) else x)

    x = torch.ones(3, dtype=torch.bfloat16).expand(1025, 3)
    with replaced("sum", stagnating), Shadow("cpu") as seen:
        x.sum(0)
    [op] = seen.result.ops
    assert (op.status == "imprecise") != is_wrong


def test_a_variance_of_zero_does_not_pass_for_one_pass(scaled):
    x = torch.randn(4, 512) + 300
    with scaled("var", 0), Shadow("cpu") as seen:
        x.var(1)
    assert [op.status for op in seen.result.ops] == ["wrong"]


def test_a_batch_norms_statistics_excuse_no_gradient(scaled):
    torch.manual_seed(0)
    x = normal(8, 2, 600).requires_grad_()
    y = functional.batch_norm(x, None, None, training=True)
    with scaled("native_batch_norm_backward", 0), Shadow("cpu") as seen:
        y.backward(normal(8, 2, 600))
    assert [op.name for op in seen.result.having("wrong")] == ["native_batch_norm_backward"]


@pytest.mark.parametrize("name", ["mse_loss", "prod"])
def test_a_long_loss_or_product_is_replayed_with_few_terms(scaled, name):
    x, target = 1 + torch.randn(2, 2**17) / 1000
    with scaled(name, 1.001), Shadow("cpu") as seen:
        torch.nn.functional.mse_loss(x, target), x.prod()
    assert [op.name for op in seen.result.having("wrong")] == [name]


def test_a_large_call_is_replayed_or_is_a_gap(replaced, monkeypatch):
    a, b = torch.randn(520, 2**15 + 20), torch.randn(2**15 + 20, 4)
    with replaced("mm", lambda op, a, b: op(a[:, : 2**15], b[: 2**15])), Shadow("cpu") as replayed:
        a @ b
    monkeypatch.setattr(replay, "_LARGEST", 2**24)
    with Shadow("cpu") as too_large:
        a @ b
    assert [op.status for op in replayed.result.ops] == ["wrong"]
    with pytest.raises(AssertionError, match="no room to replay"):
        too_large.check()


@pytest.mark.parametrize("name", ["var", "std", "linalg_vector_norm"])
def test_a_long_sum_of_squares_that_loses_its_tail_is_wrong(replaced, name):
    def without_the_tail(op, x, *rest, **options):
        return op(x.index_fill(0, torch.arange(2**20 - 64, 2**20), 0), *rest, **options)

    x, op = torch.randn(2**20), getattr(torch.ops.aten, name)
    with Shadow("cpu") as healthy:
        op(x)
    with replaced(name, without_the_tail), Shadow("cpu") as faulty:
        op(x)
    assert [seen.result.ops[0].status for seen in (healthy, faulty)] == ["right", "wrong"]


def test_a_replay_leaves_room_on_the_host(monkeypatch):
    x = torch.randn(2**15)
    monkeypatch.setattr(resources, "memory", lambda: 4 * x.nbytes)
    with Shadow("cpu") as seen:
        x.sum()
    with pytest.raises(AssertionError, match="no room to replay"):
        seen.check()


def trained_batch_norm(x):
    x = x.view(4, 1, -1).requires_grad_()
    statistics = torch.zeros(1), torch.ones(1)
    functional.batch_norm(x, *statistics, torch.ones(1), training=True).backward(x.detach().cos())


def margin_loss(x):
    functional.multi_margin_loss(x.view(-1, 4), torch.zeros(len(x) // 4, dtype=torch.long))


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("native_batch_norm", trained_batch_norm),
        ("native_batch_norm_backward", trained_batch_norm),
        ("multi_margin_loss", margin_loss),
    ],
)
def test_the_bound_of_a_long_float32_sum_hides_no_factor(scaled, name, work):
    torch.manual_seed(0)
    with scaled(name, 0.995), Shadow("cpu") as seen:
        work(torch.randn(2**18))
    assert [op.name for op in seen.result.having("wrong")] == [name]


def test_a_group_norm_may_not_lose_its_tail(replaced):
    def without_the_tail(_, x, *rest):
        mean = x.mean().view(1, 1)
        rstd = ((x[..., :-64] - mean).square().sum() / x.numel() + rest[-1]).rsqrt()
        return (x - mean) * rstd, mean, rstd.view(1, 1)

    x = torch.randn(1, 1, 2**18)
    with replaced("native_group_norm", without_the_tail), Shadow("cpu") as seen:
        functional.group_norm(x, 1)
    assert [op.name for op in seen.result.having("wrong")] == ["native_group_norm"]


def test_the_gradient_of_a_weight_norms_scale_is_replayed(replaced):
    def without_it(op, *args):
        by_v, by_g = op(*args)
        return by_v, 0 * by_g

    v, g = torch.randn(2, 2**17), torch.ones(2, 1, requires_grad=True)
    with replaced("_weight_norm_interface_backward", without_it), Shadow("cpu") as seen:
        torch._weight_norm(v, g).backward(torch.randn_like(v))
    assert [op.name for op in seen.result.having("wrong")] == ["_weight_norm_interface_backward"]


def test_cudnns_batch_norm_is_replayed_on_a_sparse_gradient():
    x, gradient = torch.randn(2, 4, 1, 64)
    one = torch.ones(1)
    arguments = x, gradient, one, None, None, one, one, 1e-5, torch.empty(0, dtype=torch.uint8)
    call = Call(torch.ops.aten.cudnn_batch_norm_backward.default, arguments)
    drawn = replay._with_sparse(call, x.numel(), torch.Generator()).named
    assert (drawn["input"] is x, int(drawn["grad_output"].count_nonzero()) <= 5) == (True, True)


@pytest.mark.parametrize(
    ("change", "status"),
    [(lambda r: r, "right"), (lambda r: r**-2 - 1e-5, "right"), (lambda r: 1.02 * r, "wrong")],
)
def test_a_large_batch_norms_saved_deviation_is_judged(replaced, change, status):
    def kernel(op, *args):
        y, mean, rstd = op(*args)
        return y, mean, change(rstd)

    x = 2 * torch.randn(4, 2, 2**14)
    with replaced("native_batch_norm", kernel), Shadow("cpu") as seen:
        functional.batch_norm(x, None, None, training=True)
    assert {op.name: op.status for op in seen.result.ops}["native_batch_norm"] == status


WITH_A_NEUTRAL_INPUT = {
    "_softmax": lambda x: x.softmax(0),
    "binary_cross_entropy": lambda x: functional.binary_cross_entropy(x.sigmoid(), x.cos().abs()),
    "binary_cross_entropy_with_logits": lambda x: functional.binary_cross_entropy_with_logits(
        x, x.cos().abs()
    ),
    "soft_margin_loss": lambda x: functional.soft_margin_loss(x, x.cos().sign()),
}


@pytest.mark.parametrize("name", WITH_A_NEUTRAL_INPUT)
def test_16_bit_accumulation_excuses_no_factor_in_a_long_softmax_or_loss(scaled, name):
    statuses = []
    for factor in 1, 1.05 if name == "_softmax" else 1.1:
        torch.manual_seed(0)
        with scaled(name, factor), Shadow("cpu") as seen:
            WITH_A_NEUTRAL_INPUT[name](normal(2**15))
        statuses += [op.status for op in seen.result.ops if op.name == name]
    assert statuses == ["right", "wrong"]


def normed(x):
    weight = torch.ones(x.shape[-1], requires_grad=True)
    functional.layer_norm(x, weight.shape, weight).backward(x.cos())


def batch_normed(x):
    weight = torch.ones(x.shape[-1], requires_grad=True)
    functional.batch_norm(x, None, None, weight, training=True).backward(x.cos())


def long_rows(function):
    return lambda x: function(x.view(2, -1))


def zeroing(op, first, *rest):
    first = first.clone()
    first.view(-1)[-8:] = 0
    return op(first, *rest)


def padded_loss(x):
    labels = (torch.arange(len(x)) % 3).index_fill(0, torch.tensor(-1), -100)
    functional.nll_loss(x.bfloat16(), labels)


def attention(x):
    functional.scaled_dot_product_attention(x[None, None, :1], x[None, None], x[None, None].cos())


def bag(x):
    functional.embedding_bag(torch.arange(len(x))[None] // 2, x)


WITH_A_TAIL = {
    "native_layer_norm_backward": (normed, zeroing),
    "native_batch_norm_backward": (batch_normed, zeroing),
    "nll_loss_forward": (padded_loss, zeroing),
    "_cdist_forward": (long_rows(lambda x: torch.cdist(x, x.flip(0))), zeroing),
    "_pdist_forward": (long_rows(torch.pdist), zeroing),
    "mse_loss": (
        lambda x: functional.mse_loss(x, x.cos(), reduction="sum"),
        lambda op, x, target, *rest: op(x[:-1], target[:-1], *rest),
    ),
    "prod": (lambda x: (1 + x[:, 0] / 1000).prod(), lambda op, x: op(x[:-1])),
    "_embedding_bag_forward_only": (
        bag,
        lambda op, x, rows, *rest: op(x, torch.cat([rows[:-2], rows[:2]]), *rest),
    ),
    "_scaled_dot_product_flash_attention_for_cpu": (
        attention,
        lambda op, q, k, v, **options: op(q, k[..., :-1, :], v[..., :-1, :], **options),
    ),
}


@pytest.mark.parametrize("name", WITH_A_TAIL)
def test_a_replay_meets_the_last_term_of_a_long_sum(replaced, name):
    work, without_it = WITH_A_TAIL[name]
    torch.manual_seed(0)
    x = torch.randn(2**17, 4)
    with Shadow("cpu") as healthy:
        work(x)
    healthy.check()
    with replaced(name, without_it), Shadow("cpu") as seen:
        work(x)
    assert [op.name for op in seen.result.having("wrong")] == [name]
