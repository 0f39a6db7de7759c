"""A wrong 16-bit kernel cannot hide behind the limit of a long sum, in the shadow or in a sweep."""

import runpy
import sys

import pytest
import torch
from torch.nn import functional

from greenproof.diagnose import reproducer
from greenproof.judge import UNSETTLED
from greenproof.shadow import Shadow
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.table import ENTRIES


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


@pytest.mark.filterwarnings("ignore:.*(in beta|deprecated)")
@pytest.mark.parametrize(
    ("name", "reduce"),
    [
        ("index_reduce", "prod"),
        ("scatter", "add"),
        ("scatter", "multiply"),
        ("scatter_reduce", "prod"),
    ],
)
def test_a_scattered_sum_or_product_is_replayed(scaled, name, reduce):
    torch.manual_seed(0)
    x, index, source = torch.ones(2).bfloat16(), torch.arange(800) % 2, 1 + normal(800) / 50
    for factor in 1, 0.8:
        with scaled(name, factor), Shadow("cpu") as seen:
            getattr(x, name)(0, index, source, reduce=reduce)
        assert (bool(seen.result.having("wrong")), seen.result.having("unjudged")) == (
            factor != 1,
            [],
        )


@pytest.mark.parametrize(("value", "reduce"), [(1.001, "multiply"), (0.1, "add")])
def test_so_is_one_of_a_single_number(scaled, value, reduce):
    with scaled("scatter", 0.7), Shadow("cpu") as seen:
        torch.ones(2).half().scatter(0, torch.arange(4000) % 2, value, reduce=reduce)
    assert [op.name for op in seen.result.having("wrong")] == ["scatter"]


def test_a_replay_that_gives_nan_settles_nothing(scaled):
    x, labels = normal(5000, 7).log_softmax(1), torch.tensor([3]).expand(5000)
    with scaled("nll_loss_forward", 0.7), Shadow("cpu") as seen:
        functional.nll_loss(x, labels)
    assert [op.name for op in seen.result.having("wrong")] == ["nll_loss_forward"]
