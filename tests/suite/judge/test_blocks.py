"""A large call is judged in blocks, or on a sample, as the whole would be."""

import random

import pytest
import torch
from torch.nn import functional as f

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import DEFAULT, VACUOUS, judge
from greenproof.limits import axes

aten = torch.ops.aten


LARGE = {
    "pointwise": (lambda x, y: f.gelu(x * y).softmax(1).square().sum(1), (40, 9, 30), (9, 1)),
    "products": (lambda x, w: f.linear(x, w, w[:, 0]) @ w, (50, 20), (60, 20)),
    "layer norm": (lambda x, w: f.layer_norm(x, (24,), w, w), (5, 20, 24), (24,)),
    "group norm": (lambda x, w: f.group_norm(x, 8, w, w), (3, 16, 5, 5), (16,)),
    "batch norm": (lambda x, w: f.batch_norm(x, None, None, w, training=True), (4, 30, 9), (30,)),
    "convolution": (lambda x, w: f.conv2d(x, w, w[:, 0, 0, 0]), (5, 9, 6, 6), (12, 9, 3, 3)),
    "pooling": (lambda x: f.interpolate(f.avg_pool2d(x, 2), scale_factor=2), (6, 12, 8, 8)),
    "losses": (lambda x: f.cross_entropy(x, torch.arange(50) % 9) + f.mse_loss(x, 0 * x), (50, 9)),
    "long sums": (lambda x, y: x @ y + x.var() + x.norm() + x.mean(), (900,), (900,)),
    "lists": (lambda x, y: torch._foreach_exp([x, y]), (30, 30), (700,)),
    "attention": (
        lambda q, k: f.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        (5, 8, 6, 8),
        (5, 4, 6, 8),
    ),
}


@pytest.mark.parametrize("policy", [DEFAULT.sampling(200), DEFAULT], ids=["sample", "blocks"])
@pytest.mark.parametrize("name", LARGE)
def test_a_large_call_is_judged_as_the_whole_would_be(calls_of, monkeypatch, name, policy):
    function, *shapes = LARGE[name]
    calls, found = calls_of(function, *map(torch.randn, shapes)), []
    wholes = [judge(Recording(*each)) for each in calls]
    monkeypatch.setattr(axes, "BLOCK", 200)
    for (call, outputs), whole in zip(calls, wholes, strict=True):
        found.append(judge(Recording(call, outputs), policy))
        assert found[-1].status == "right", (str(call), found[-1].reason)
        if not policy.sample:
            assert found[-1].measurement.share == pytest.approx(whole.measurement.share, 1e-4), call
        for index, y in enumerate(outputs):
            is_main = index == 0 or "backward" in call.name
            if y is not None and y.ndim and y.is_floating_point() and is_main:
                spoiled = y.clone()
                spoiled[(-1,) * y.ndim] += 1
                spoiled = [*outputs[:index], spoiled, *outputs[index + 1 :]]
                miss = judge(Recording(call, spoiled), policy)
                assert f"{[size - 1 for size in y.shape]} is" in miss.measurement.detail
                assert (miss.status, miss.output) == ("wrong", index)
    assert any(each.is_sampled for each in found) == bool(policy.sample)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_reach_every_element(monkeypatch, seed):
    monkeypatch.setattr(axes, "BLOCK", 50)
    draw = random.Random(seed)
    x = torch.randn([draw.randint(1, 13) for _ in range(3)])
    op = draw.choice([aten.exp.default, aten.clone.default])
    wrong = torch.rand(x.shape) < 0.02
    wrong.view(-1)[draw.randrange(x.numel())] = True
    assert judge(Recording(Call(op, (x,)), [op(x) + wrong])).wrong.equal(wrong)


def test_a_call_is_not_judged_if_most_of_its_blocks_are_not(monkeypatch):
    monkeypatch.setattr(axes, "BLOCK", 30)
    x = torch.tensor([1e4, 1e-3, -1e4]).repeat(100, 1).index_fill(0, torch.arange(10), 1.5)
    assert judge(Recording(Call(aten.sum.dim_IntList, (x, [1])), [x.sum(1)])).reason == VACUOUS


PEAK = """
import resource, torch
from greenproof.shadow import Shadow
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
with Shadow("cpu"):
    torch.rand(9).tanh().sum()
x = torch.rand(2**25)
y = x.tanh()
start = peak()
with Shadow("cpu", every_call=True) as seen:
    torch.tanh(x, out=y), y.sum(), y.norm(1), y.copy_(x)
print([op.name for op in seen.result.having("right")], (peak() - start) / (2 * x.nbytes))
"""


@pytest.mark.slow
def test_judging_takes_at_most_twice_the_memory_of_a_calls_tensors(shell):
    judged, _, ratio = shell.python(shell.write("peak.py", PEAK)).out.rpartition(" ")
    assert (all(name in judged for name in ("tanh", "sum", "copy")), float(ratio) < 2) == (
        True,
        True,
    )
