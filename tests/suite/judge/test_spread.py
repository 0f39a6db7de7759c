"""Inside the worst-case bound, a 16-bit result must also err as rounding does."""

import math
import os

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.capture.call import Call
from greenproof.capture.recording import Recording
from greenproof.judge import judge, statistics
from greenproof.limits.budgets import SAMPLES
from greenproof.limits.schema import mapped

aten = torch.ops.aten
BF16, F16 = torch.bfloat16, torch.float16
SEEDS = range(int(os.environ.get("GREENPROOF_TEST_SEEDS", "1")))

VALUES = {
    "normal": torch.randn,
    "positive": torch.rand,
    "shifted": lambda *shape: torch.randn(shape) + 6,
    "narrow": lambda *shape: torch.randn(shape) / 100 + torch.rand(()),
    "constant": lambda *shape: torch.rand(()).expand(shape).clone(),
    "two values": lambda *shape: torch.randn(shape).sign() * torch.rand(()),
    "equal rows": lambda *shape: torch.randn(shape[-1]).expand(shape).clone(),
    "wide": lambda *shape: torch.randn(shape) * 4 ** torch.randn(shape).clamp(-2, 2),
}


def softmax(x):
    terms = (x - x.amax(-1, keepdim=True)).exp()
    return terms / terms.sum(-1, keepdim=True)


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def layer_norm(x, w):
    mean = x.mean(-1, keepdim=True)
    rstd = ((x - mean).square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return (x - mean) * rstd * w, mean, rstd


def flash_attention(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    terms = (scores - scores.amax(-1, keepdim=True)).exp()
    return (terms.to(v.dtype).float() @ v.float() / terms.sum(-1, keepdim=True)).to(v.dtype)


def attention(q, k, v):
    return softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


def gelu_by_tanh(x):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


def cases(draw):
    """Each call, with a kernel that rounds every step to the operands' type."""
    x, y, w = draw(48, 200), draw(48, 200), draw(200)
    heads = [draw(1, 2, 96, 40) for _ in range(3)]
    sdpa = aten.scaled_dot_product_attention.default
    return {
        "softmax": (Call(aten._softmax.default, (x, -1, False)), softmax(x)),
        "log_softmax": (Call(aten._log_softmax.default, (x, -1, False)), log_softmax(x)),
        "layer_norm": (
            Call(aten.native_layer_norm.default, (x, [200], w, None, 1e-5)),
            layer_norm(x, w),
        ),
        "gelu": (Call(aten.gelu.default, (x,)), x * 0.5 * (1 + (x * 0.5**0.5).erf())),
        "gelu by tanh": (Call(aten.gelu.default, (x,), {"approximate": "tanh"}), gelu_by_tanh(x)),
        "silu": (Call(aten.silu.default, (x,)), x * x.sigmoid()),
        "lerp": (Call(aten.lerp.Scalar, (x, y, 0.1)), x + 0.1 * (y - x)),
        "addcdiv": (Call(aten.addcdiv.default, (x, y, w), {"value": 0.3}), x + 0.3 * (y / w)),
        "softmax's gradient": (
            Call(aten._softmax_backward_data.default, (y, p := x.softmax(-1), -1, x.dtype)),
            p * (y - (y * p).sum(-1, keepdim=True)),
        ),
        "addmm": (Call(aten.addmm.default, (y[:, :48], x, y.T)), y[:, :48] + x @ y.T),
        "mse": (Call(aten.mse_loss.default, (x, y)), (x - y).square().mean()),
        "variance": (
            Call(aten.var.correction, (x, [1]), {"correction": 0}),
            (x - x.mean(1, keepdim=True)).square().mean(1),
        ),
        "flash attention": (Call(sdpa, tuple(heads)), flash_attention(*heads)),
        "attention": (Call(sdpa, tuple(heads)), attention(*heads)),
    }


def judged(call, outputs):
    return judge(Recording(call, [*outputs] if isinstance(outputs, tuple) else [outputs]))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("values", VALUES)
def test_rounding_at_every_step_is_never_wrong(values, dtype, seed):
    torch.manual_seed(seed)
    found = {k: judged(*c) for k, c in cases(lambda *s: VALUES[values](*s).to(dtype)).items()}
    assert {k: f.measurement.detail for k, f in found.items() if f.status == "wrong"} == {}
    if values == "normal":
        assert {f.status for f in found.values()} == {"right"}


def normal_case(name, dtype=BF16):
    torch.manual_seed(0)
    call, outputs = cases(lambda *shape: torch.randn(shape).to(dtype))[name]
    exact = call.map(torch.Tensor.double, torch.device("cpu"))
    first = (exact.with_arguments(input_dtype=torch.float64) if "gradient" in name else exact).run()
    return call, first[0], outputs[1:] if isinstance(outputs, tuple) else ()


@pytest.mark.parametrize(("dtype", "fault"), [(BF16, 0.02), (F16, 0.003)], ids=str)
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "gelu", "silu", "lerp", "attention"])
def test_a_small_factor_is_wrong(name, dtype, fault, sign):
    call, right, rest = normal_case(name, dtype)
    found = judged(call, ((right * (1 + sign * fault)).to(dtype), *rest))
    assert found.status == "wrong", found.measurement


def spoiled(y, where, factor):
    y[where] *= factor
    return y


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: spoiled(y, np.s_[0, 1, -24:], 0),
        lambda y: spoiled(y, np.s_[0, 1, -16:, :16], 1.06),
        lambda y: spoiled(y, np.s_[..., 7], 0.95),
        lambda y: spoiled(y, np.s_[0, 0, 5], 1.15),
        lambda y: y + 0.1 * y.std() * torch.randn_like(y),
    ],
    ids=["rows of zeros", "a tile", "a column", "a row", "noise"],
)
def test_a_fault_in_part_of_attention_is_wrong(spoil):
    call, right, _ = normal_case("attention")
    assert judged(call, spoil(right).bfloat16()).status == "wrong"


def truncated(x):
    return (x.float().view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


class Truncating(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        y = op(*args, **kwargs or {})
        if op.is_view or y.dtype != BF16 or op is aten._to_copy.default:
            return y
        return truncated(op(*mapped(torch.Tensor.float, args), **kwargs or {}))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("values", ["normal", "positive", "narrow"])
def test_truncating_at_every_step_is_never_wrong(values, seed):
    torch.manual_seed(seed)
    with Truncating():
        made = cases(lambda *shape: VALUES[values](*shape).bfloat16())
    found = {name: judged(*case) for name, case in made.items()}
    assert {k: f.measurement.detail for k, f in found.items() if f.status == "wrong"} == {}


def test_an_imprecise_result_names_its_shortcut():
    torch.manual_seed(0)
    x, rows = torch.randn(4000).bfloat16(), torch.randint(400, (4000,))
    total = Call(aten.embedding_dense_backward.default, (x[:, None], rows, 400, -1, False))
    tiny = torch.full((4,), 3e-5, dtype=F16)
    found = (
        judged(Call(aten.exp.default, (x,)), truncated(x.double().exp())),
        judged(total, total.run()[0]),
        judged(Call(aten.mul.Tensor, (tiny, 0.5)), 0 * tiny),
        judged(Call(aten.tanh.default, (x.float(),)), 2 * (2 * x.float()).sigmoid() - 1),
    )
    assert {f.status for f in found} == {"imprecise"}
    shortcuts = ["truncation", "16-bit accumulation", "flushing of subnormals", "a fast function"]
    assert [f.shortcut for f in found] == shortcuts


def test_what_only_a_limitless_shortcut_explains_is_not_judged():
    x = torch.rand(4096).bfloat16()
    found = judged(Call(aten.sum.default, (x,)), torch.zeros((), dtype=BF16))
    assert (found.status, found.is_unsettled) == ("unjudged", True)


@pytest.mark.parametrize(
    ("pairs", "result", "status"),
    [(8, 0.125, "imprecise"), (64, 3, "unjudged"), (512, 1, "unjudged")],
)
def test_a_short_sum_that_cancels_may_be_off_by_two_roundings_of_its_terms(pairs, result, status):
    x = torch.tensor([1.0625, -1.0625] * pairs + [0.0625]).bfloat16()
    found = judged(Call(aten.sum.default, (x,)), torch.tensor(result, dtype=BF16))
    assert (found.status, found.shortcut) == (status, "16-bit accumulation")


@pytest.mark.parametrize("terms", [[40000, -40000] * 8, [40000] * 2 + [-40000] * 14])
def test_and_one_beside_it_may_overflow_either_way(terms):
    x = torch.tensor([[1.0625, -1.0625] * 8 + [0.0625], [*terms, 0]]).half()
    found = judged(Call(aten.sum.dim_IntList, (x, [1])), torch.tensor([0.0664, torch.inf]).half())
    assert (found.status, found.shortcut) == ("imprecise", "16-bit accumulation")


@pytest.mark.parametrize(("terms", "factor"), [(torch.rand, 0.97), (torch.ones, 0.9)])
def test_a_long_sum_may_lose_what_a_running_sum_does_and_no_more(terms, factor):
    torch.manual_seed(0)
    for x in terms(2**22), terms(2**22) / 10:
        call, running = Call(aten.sum.default, (x,)), np.add.accumulate(x.numpy())[-1]
        assert judged(call, torch.tensor(running)).status == "right"
    x = terms(2**22)
    assert judged(Call(aten.sum.default, (x,)), x.sum() * factor).status == "wrong"


def test_a_fused_step_in_bfloat16_has_a_limit_on_its_parameters():
    torch.manual_seed(0)
    lists = [[torch.randn(99).abs().bfloat16()] for _ in range(4)]
    options = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    options |= {"amsgrad": False, "maximize": False}
    call = Call(aten._fused_adam_.default, (*lists, [], [torch.tensor(3.0)]), options)
    first, *rest = call.map(torch.clone, torch.device("cpu")).run()
    assert [judged(call, (first * f, *rest)).status for f in (1, 1.03)] == ["right", "wrong"]


@pytest.mark.parametrize("count", [1, 100])
def test_the_threshold_keeps_its_rate_of_false_alarms(count):
    """At a rate that a simulation can see."""
    draws = np.random.default_rng(0).normal(size=(200_000 // count, count, SAMPLES + 1))
    t = np.abs(draws[..., 0]) / draws[..., 1:].std(-1, ddof=1)
    rate = (t > statistics.threshold(SAMPLES, count, 0.05)).any(-1).mean()
    assert 0.05 / 20 < rate < 0.05
