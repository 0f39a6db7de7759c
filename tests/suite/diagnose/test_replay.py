"""A wrong 16-bit kernel cannot hide behind the limit of a long sum, in the shadow or in a sweep."""

import runpy
import sys

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.capture.dispatch import Watcher, proceed
from greenproof.diagnose import replay, reproducer
from greenproof.judge import UNSETTLED
from greenproof.limits.schema import base_name, tensors_in
from greenproof.shadow import Shadow
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.table import ENTRIES


class Scaled(TorchDispatchMode):
    def __init__(self, name, factor):
        super().__init__()
        self.name, self.factor = name, factor

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if base_name(op) == self.name:
            tensors_in(result)[0].mul_(self.factor)
        return result


def normal(*shape):
    return torch.randn(shape).bfloat16()


PROGRAMS = {
    "nll_loss_forward": lambda: functional.cross_entropy(normal(512, 99), torch.arange(512) % 99),
    "_adaptive_avg_pool2d": lambda: functional.adaptive_avg_pool2d(normal(1, 4, 64, 64).abs(), 4),
    "sum": lambda: normal(4096).abs().sum(),
    "mm": lambda: normal(32, 2048).abs() @ normal(2048, 32).abs(),
    "index_add": lambda: normal(4, 8).index_add(0, torch.arange(2000) % 4, normal(2000, 8).abs()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_factor_on_a_long_sum_is_wrong(name):
    statuses = []
    for factor in 1, 0, 0.5, 1.04:
        torch.manual_seed(0)
        with Scaled(name, factor), Shadow("cpu") as seen:
            PROGRAMS[name]()
        statuses += [op.status for op in seen.result.ops if op.name == name]
    assert statuses[0] in ("right", "imprecise")
    assert statuses[1:] == ["wrong"] * 3


@pytest.mark.parametrize("name", ["cumsum", "bmm"])
def test_a_sweep_replays_what_16_bit_accumulation_would_explain(recorder, name):
    cases = Cases(ENTRIES[name], "bfloat16", 0, full=False, lacking=set())
    choice = dict.fromkeys(cases.axes, 0) | {"shape": 1, "values": 1}
    cases.covering.run = lambda attempt: attempt(choice)
    with Scaled(name, 1.03):
        assert cases.sweep(recorder).worst.judgement.status == "wrong"


def test_a_fault_that_no_one_element_shows_has_a_reproducer(recorder, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # which the script sets
    torch.manual_seed(0)
    with Scaled("gelu", 1.012):
        with Shadow("cpu") as seen:
            functional.gelu(normal(64, 64).abs())
        script, found = reproducer.draft(seen.suspect("gelu"), recorder, tmp_path, [])
        assert "too large" in found.measurement.detail
        with pytest.raises(SystemExit, match="together"):
            runpy.run_path(str(script))
    runpy.run_path(str(script))


class NegatedOnOutliers(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return -result if op is torch.ops.aten.mm.default and args[0].max() > 16 else result


def test_replays_that_show_no_shortcut_settle_nothing():
    torch.manual_seed(0)
    a, b = normal(32, 2048), normal(2048, 32)
    a[:, 0] = 40
    with NegatedOnOutliers(), Shadow("cpu") as seen:
        a @ b
    with pytest.raises(AssertionError, match=UNSETTLED):
        seen.check()


class Stagnating(TorchDispatchMode):
    """Sums rows in bfloat16; or, to be wrong, only the first of broadcast ones."""

    def __init__(self, is_wrong):
        super().__init__()
        self.is_wrong = is_wrong

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.sum.dim_IntList or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs or {})
        x = args[0]
        return sum(x[:128] if self.is_wrong and not x.stride(0) else x)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_dense_copy_settles_a_broadcast_sum_if_it_gives_the_same_bits(is_wrong):
    x = torch.ones(3, dtype=torch.bfloat16).expand(1025, 3)
    with Stagnating(is_wrong), Shadow("cpu") as seen:
        x.sum(0)
    [op] = seen.result.ops
    assert (op.status == "imprecise") != is_wrong


def test_a_variance_of_zero_does_not_pass_for_one_pass():
    x = torch.randn(4, 512) + 300
    with Scaled("var", 0), Shadow("cpu") as seen:
        x.var(1)
    assert [op.status for op in seen.result.ops] == ["wrong"]


def test_a_batch_norms_statistics_excuse_no_gradient():
    torch.manual_seed(0)
    x = normal(8, 2, 600).requires_grad_()
    y = functional.batch_norm(x, None, None, training=True)
    with Scaled("native_batch_norm_backward", 0), Shadow("cpu") as seen:
        y.backward(normal(8, 2, 600))
    assert [op.name for op in seen.result.having("wrong")] == ["native_batch_norm_backward"]


@pytest.mark.parametrize("name", ["mse_loss", "prod"])
def test_a_long_loss_or_product_is_replayed_with_few_terms(name):
    class Off(Watcher):
        def handle(self, call):
            result = proceed(call)
            return result * 1.001 if call.name == name else result

    x, target = 1 + torch.randn(2, 2**17) / 1000
    with Off(), Shadow("cpu") as seen:
        torch.nn.functional.mse_loss(x, target), x.prod()
    assert [op.name for op in seen.result.having("wrong")] == [name]


class DropsTheTail(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default:
            args = args[0][:, : 2**15], args[1][: 2**15]
        return op(*args, **kwargs or {})


def test_a_large_call_is_replayed_or_is_a_gap(monkeypatch):
    a, b = torch.randn(520, 2**15 + 20), torch.randn(2**15 + 20, 4)
    with DropsTheTail(), Shadow("cpu") as replayed:
        a @ b
    monkeypatch.setattr(replay, "_LARGEST", 2**24)
    with Shadow("cpu") as too_large:
        a @ b
    assert [op.status for op in replayed.result.ops] == ["wrong"]
    with pytest.raises(AssertionError, match="no room to replay"):
        too_large.check()


@pytest.mark.parametrize("name", ["var", "std", "linalg_vector_norm"])
def test_a_long_sum_of_squares_that_loses_its_tail_is_wrong(name):
    class LosesItsTail(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if base_name(op) == name:
                args = args[0].index_fill(0, torch.arange(2**20 - 64, 2**20), 0), *args[1:]
            return op(*args, **kwargs or {})

    x, op = torch.randn(2**20), getattr(torch.ops.aten, name)
    with Shadow("cpu") as healthy:
        op(x)
    with LosesItsTail(), Shadow("cpu") as faulty:
        op(x)
    assert [seen.result.ops[0].status for seen in (healthy, faulty)] == ["right", "wrong"]
