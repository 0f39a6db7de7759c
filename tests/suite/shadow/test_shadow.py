"""The context manager, on the CPU. Faults are planted by a dispatch mode beneath it."""

import gc
import json
import math
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from greenproof.numerics.measure import same_bits
from greenproof.records import shadows
from greenproof.shadow import Shadow
from greenproof.support import files


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.GELU(), nn.LayerNorm(8))

    def forward(self, x):
        return self.body(x).tanh()


def ops(seen):
    return {op.name: op for op in seen.result.ops}


def train():
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(2):
        with torch.autocast("cpu"):
            loss = net(torch.randn(5, 6)).float().square().mean()
        loss.backward()
        optimizer.step()
    with torch.inference_mode():
        return [net(torch.randn(2, 3, 6)), *net.parameters(), torch.get_rng_state()]


def test_results_and_draws_keep_their_bits_and_every_call_is_accounted_for():
    plain = train()
    with Shadow("cpu") as seen:
        shadowed = train()
    seen.check()
    assert all(map(same_bits, plain, shadowed))
    assert seen.result.total("skipped") == 0
    assert all(op.calls == op.judged + op.repeats for op in seen.result.ops)
    assert {"linear", "layer_norm", "dropout"}.isdisjoint(ops(seen))


def test_it_goes_on_after_a_fault_and_says_where_each_was(faulty):
    def off(y):
        return y * 1.0001

    with faulty(gelu=off, gelu_backward=off, tanh_backward=off), Shadow("cpu") as seen:
        Net()(torch.randn(5, 6)).sum().backward()
    wrong = {op.name: op.worst for op in seen.result.having("wrong")}
    assert {name: (w.origin.module, w.origin.backward) for name, w in wrong.items()} == {
        "gelu": ("Net.body.2", False),
        "gelu_backward": ("Net.body.2", True),
        "tanh_backward": ("Net", True),
    }
    line = Net.forward.__code__.co_firstlineno + 1
    assert {w.origin.source for w in wrong.values()} == {f"test_shadow.py:{line}"}
    assert wrong["gelu"].operands == [shadows.Operand("float32", [5, 8], [8, 1], 0)]
    with pytest.raises(AssertionError, match="3 OPS WRONG"):
        seen.check()


def test_a_checkpoint_keeps_the_module_of_a_backward_op():
    net, x = Net(), torch.randn(5, 6, requires_grad=True)
    with Shadow("cpu") as seen:
        checkpoint.checkpoint(net, x, use_reentrant=False).sum().backward()
    assert ops(seen)["gelu_backward"].worst.origin.module == "Net.body.2"


def test_a_long_sum_hides_no_fault(faulty):
    a, b = torch.randn(2, 8, 4096)
    with faulty(mm=lambda y: y * 1.0001), Shadow("cpu") as seen:
        a @ b.T
    assert (ops(seen)["mm"].status, ops(seen)["mm"].worst.replayed_with) == (
        "wrong",
        "small integer",
    )
    with faulty(mm=lambda y: y.flip(0)), Shadow("cpu") as seen:
        a.bfloat16() @ b.T.bfloat16()
    assert ops(seen)["mm"].status == "wrong"


@pytest.mark.parametrize("weight", [None, torch.rand(500)])
@pytest.mark.parametrize(("factor", "status"), [(1, "right"), (1.001, "wrong")])
def test_a_mean_loss_is_judged_on_a_part_of_its_rows(faulty, weight, factor, status):
    x, labels = torch.randn(64, 500, requires_grad=True), torch.arange(64) - 1
    with faulty(nll_loss_backward=lambda y: y * factor**step_is_last), Shadow("cpu") as seen:
        for step in range(16):
            step_is_last = step == 15
            functional.nll_loss(x, labels, weight, ignore_index=-1).backward()
    assert (ops(seen)["nll_loss_backward"].status, seen.result.total("in_part") > 0) == (
        status,
        True,
    )


@pytest.mark.parametrize(("factor", "status"), [(1, "right"), (2, "wrong")])
@pytest.mark.parametrize(
    ("scale", "steps", "found"), [(8, 0, 0), (8, 2, 0), (8, 1, 1), (1e38, 2, 0)]
)
def test_the_update_of_a_loss_scale(faulty, scale, steps, found, factor, status):
    arguments = torch.tensor(scale / 1), torch.tensor(steps).int(), torch.tensor(found / 1)
    with faulty(_amp_update_scale=lambda y: y * factor), Shadow("cpu") as seen:
        torch._amp_update_scale_(*arguments, 4.0, 0.5, 3)
    assert ops(seen)["_amp_update_scale"].status == status


def test_repeats_are_sampled_unless_every_call_is_asked_for():
    x = torch.ones(4, 4)
    for every_call, judged in (False, 3), (True, 71):
        with Shadow("cpu", every_call=every_call) as seen:
            for step in range(70):
                x * (0.001 * step + 0.1)
            x.T * 0.1
        assert (ops(seen)["mul"].judged, ops(seen)["mul"].calls) == (judged, 71)


def test_a_non_tensor_argument_is_part_of_the_signature():
    x = torch.ones(1, 1, 5, 5)
    with Shadow("cpu") as seen:
        for stride in (1, 2, 3):
            functional.conv2d(x, x[..., :2, :2], stride=stride)
    assert ops(seen)["convolution"].judged == 3


def test_a_floats_order_of_magnitude_is_part_of_the_signature():
    x = torch.randn(2, 8, 4)
    with Shadow("cpu") as seen:
        for eps in 1e-5, 1.1e-5, 1e-6:
            functional.group_norm(x, 2, eps=eps)
    assert ops(seen)["native_group_norm"].judged == 2


def test_a_keyword_an_infinity_and_a_conjugate_are_part_of_the_signature():
    x, z = torch.ones(3, 3), torch.ones(3, 3, dtype=torch.cfloat)
    with Shadow("cpu") as seen:
        torch.addmm(x, x, x, alpha=4), torch.addmm(x, x, x, beta=4)
        x.masked_fill(x.bool(), -1e9), x.masked_fill(x.bool(), -math.inf)
        z @ z.T, z @ z.mH
    assert [ops(seen)[name].judged for name in ("addmm", "masked_fill", "mm")] == [2, 2, 2]


def test_autograd_still_notices_a_foreach_update():
    x = torch.ones(2, requires_grad=True)
    with Shadow("cpu"):
        y = x.square().sum()
        torch._foreach_add_([x.detach()], 1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.backward()


def test_a_later_block_does_not_erase_a_failure():
    seen = Shadow("cpu")
    with pytest.raises(KeyError), seen:
        raise KeyError
    with seen:
        torch.ones(2)
    assert shadows.exit_code(seen.result) == 4


def test_it_says_what_it_did_not_judge():
    def doubled(x):
        return x.sin() * 2

    x, compiled = torch.ones(3, 3), torch.compile(doubled, backend=lambda graph, _: graph)
    with Shadow("cpu") as seen:
        for _ in range(5):
            torch.linalg.matrix_exp(x)
        x.to_sparse() * 2
        torch.ones(2, device="meta") + 1
        compiled(x)
    assert ops(seen)["linalg_matrix_exp"].reasons == {"no formula for aten::linalg_matrix_exp": 5}
    assert ops(seen)["mul"].reasons == {"a tensor of it is sparse, nested or quantised": 1}
    assert "the compiled region doubled at test_shadow.py:" in str(seen)
    assert str(seen).startswith("Not judged")


def test_nothing_judged_is_no_pass():
    x = torch.ones(2, 2)
    with Shadow("cpu") as seen:
        torch.linalg.matrix_exp(x)
    with pytest.raises(AssertionError, match="Nothing was judged"):
        seen.check()


def test_new_threads_are_watched():
    with Shadow("cpu") as seen:
        thread = threading.Thread(target=lambda: torch.ones(3).erf())
        thread.start()
        thread.join()
    assert ops(seen)["erf"].judged == 1


def test_the_programs_defaults_do_not_reach_the_judge():
    torch.set_default_dtype(torch.float16)
    try:
        with Shadow("cpu") as seen, torch.device("meta"):
            x = torch.randn(70, 70, device="cpu")
            (x @ x).softmax(0).max(1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {op.status for op in seen.result.ops} == {"right"}


def test_an_exception_reaches_the_caller_and_the_record_is_stored(tmp_path):
    with pytest.raises(RuntimeError, match="size"), Shadow("cpu", out=tmp_path) as seen:
        torch.ones(2) + torch.ones(3)
    stored = shadows.read(tmp_path / "shadow.json")
    assert (stored, stored.ending, shadows.exit_code(stored)) == (seen.result, "failed", 4)
    assert str(tmp_path) not in json.dumps(files.plain(stored))


def test_a_reproducer_that_does_not_fail_in_a_fresh_process_is_not_offered(faulty, tmp_path):
    with faulty(erf=torch.zeros_like), Shadow("cpu", out=tmp_path) as seen:
        torch.ones(3).erf()
    assert (ops(seen)["erf"].status, ops(seen)["erf"].reproducer) == ("wrong", None)
    assert [path.name for path in tmp_path.iterdir()] == ["shadow.json"]


def aliased(x):
    x.data.add_(x.data, alpha=-0.01)
    torch.mul(x.detach(), 2, out=x)


AWKWARD = {
    "aliased operands": aliased,
    "a resized out": lambda x: [op(x, x, out=torch.empty(0)) for op in (torch.mm, torch.add)],
    "a reused float64 out": lambda x: (x.double() * 2).resize_(99),
    "a wider out": lambda x: torch.exp(x.bfloat16(), out=torch.empty(6, 6)),
    "a trace": lambda x: torch.jit.trace(lambda x: x * 2 + 1, x)(x),
    "a lazy module": lambda x: nn.LazyLinear(3)(x),
    "an export": lambda x: torch.export.export(nn.Linear(6, 3), (x,)),
    "a grid": lambda x: functional.grid_sample(
        x[None, None], x.view(1, 6, 3, 2), align_corners=True
    ),
    "a gradient at NaN": lambda x: functional.relu6(x.log().requires_grad_()).sum().backward(),
    "huge values": lambda x: [functional.layer_norm(x * 1e20, [6]), functional.gelu(x + 3e38)],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_programs_run_and_are_not_called_wrong(name):
    torch.manual_seed(0)
    x = torch.randn(6, 6)
    with Shadow("cpu") as seen:
        AWKWARD[name](x)
    assert (seen.result.having("wrong"), shadows.gaps(seen.result)) == ([], []), str(seen)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_traced_model_is_as_it_would_be_unwatched(mode):
    convolution, x = nn.Conv1d(2, 2, 1).requires_grad_(False), torch.randn(3, 2, 4)

    @mode()
    def traced():
        graph = torch.jit.trace(lambda x: (x + convolution(x)).view(x.size(0), -1), x).graph
        return [node.kind() for node in graph.nodes()]

    with Shadow("cpu") as seen:
        watched = traced()
    seen.check()
    assert watched == traced()


def test_an_op_with_no_formula_does_not_keep_its_callers_locals():
    def caller():
        local = torch.randn(4, 4)
        torch.geqrf(local)
        return weakref.ref(local)

    gc.disable()
    try:
        with Shadow("cpu"):
            assert caller()() is None
    finally:
        gc.enable()


def test_one_number_that_is_written_twice_is_judged(faulty):
    with faulty(index_put=lambda y: 2 * y), Shadow("cpu") as seen:
        torch.zeros(3).index_put((torch.tensor([1, 1]),), torch.ones(()))
    assert [op.name for op in seen.result.having("wrong")] == ["index_put"]


def test_a_first_call_on_zeros_does_not_vouch_for_the_next(faulty):
    with faulty(gelu=lambda y: 2 * y), Shadow("cpu") as seen:
        for x in (0.0, 1.0):
            functional.gelu(torch.tensor([x]))
    assert ops(seen)["gelu"].status == "wrong"


@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("mean", lambda: torch.rand(100_000).half().mean()),
        ("prod", lambda: (1 + 0.05 * torch.randn(2, 300)).bfloat16().prod(-1)),
        ("mse_loss", lambda: functional.mse_loss(*torch.randn(2, 64, 1024).half())),
    ],
)
@pytest.mark.parametrize("factor", [0, math.nan])
def test_a_gross_fault_in_16_bits_is_not_merely_imprecise(faulty, op, work, factor):
    with faulty(**{op: lambda y: y * factor}), Shadow("cpu") as seen:
        work()
    assert ops(seen)[op].status == "wrong"


def test_tf32_is_named_and_the_largest_error_comes_first(shell):
    fault = """
    from greenproof.emulator import interceptors
    interceptors.update(exp=lambda op, x: op(x) * 1.001, tanh=lambda op, x: op(x) * 1.2)
    """
    program = """
    import torch
    torch.backends.cuda.matmul.allow_tf32 = True
    x = torch.randn(32, 32).to("sim")
    x @ x, x.exp(), x.bfloat16().tanh()
    """
    shell.write("fault.py", fault)
    out = shell(
        "shadow", "--device", "sim-cuda", "--import", "fault", shell.write("p.py", program)
    ).out
    assert all(each in out for each in ("1. mm", "TF32 or a like mode is switched on", "1. tanh"))
