"""Past 2¹⁴ terms, the limit of a sum hides neither a lost tail nor a factor."""

import pytest
import torch
from torch.nn import functional

from greenproof.capture.call import Call
from greenproof.diagnose import redrawing, replay
from greenproof.shadow import Shadow
from greenproof.support import resources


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
    drawn = redrawing.with_sparse(call, x.numel(), torch.Generator()).named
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
