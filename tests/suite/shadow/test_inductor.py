"""Inductor's kernels, one by one."""

import pytest
import torch

from greenproof.conformance.compiled.test_compiled import run_fusion
from greenproof.models.programs import Precision, Setting
from greenproof.selftest.compiler_faults import FAULTS
from greenproof.shadow.regions import judging

aten = torch.ops.aten
X = torch.linspace(-3, 3, 96).view(8, 12)


def region(seen):
    [found] = [op for op in seen.result.ops if op.is_a_region]
    return found


@pytest.fixture
def lowerings():
    from torch._inductor import config, lowering

    before = dict(lowering.lowerings)
    with config.patch(fx_graph_cache=False):
        yield
    lowering.lowerings.update(before)


@pytest.mark.parametrize("is_too_large", [False, True])
def test_inductors_kernels_are_judged_one_by_one_and_named(
    shadowed, lowerings, monkeypatch, is_too_large
):
    def work():
        torch.compile(lambda x: ((x.cos() @ x.T).tanh() @ x).exp())(X / 4)

    monkeypatch.setattr(judging, "_MOST_ELEMENTS", 0 if is_too_large else 2**20)
    healthy = shadowed(work)
    healthy.check()
    assert region(healthy).in_part == is_too_large
    FAULTS[0].plant()
    assert "in cpp_fused_tanh_1, from test_inductor.py:" in region(shadowed(work)).worst.detail


def test_a_kernel_that_scatters_is_judged_in_a_large_region(shadowed, lowerings, monkeypatch):
    def scattered(x, index):
        return (torch.zeros_like(x).index_add(0, index, x.tanh()) @ x.T).relu()

    def work():
        torch.compile(scattered)(X, torch.arange(len(X)) // 2)

    monkeypatch.setattr(judging, "_MOST_ELEMENTS", 0)
    shadowed(work).check()
    FAULTS[0].plant()
    assert region(shadowed(work)).status == "wrong"


def test_right_kernels_do_not_settle_a_doubt_about_their_graph(shadowed, lowerings):
    def mistakes_the_exponent(graph):
        [power] = graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar)
        power.args = power.args[0], 2.25

    x = torch.randn(33, 129).abs().bfloat16()
    with torch._inductor.config.patch(post_grad_custom_post_pass=mistakes_the_exponent):
        seen = shadowed(lambda: torch.compile(lambda x: x.pow(2).mean())(x))
    with pytest.raises(AssertionError, match="far off"):
        seen.check()


@pytest.mark.parametrize("learns", [False, True])
def test_neither_kernels_nor_saved_tensors_pass_a_lost_loss(shadowed, lowerings, learns):
    def zeroes_the_loss(graph):
        end = graph.output_node()
        with graph.inserting_before(end):
            zero = graph.call_function(aten.mul.Tensor, (loss := end.args[0][0], 0.0))
        zero.meta.update(loss.meta)
        end.replace_input_with(loss, zero)

    def divergence(student, teacher):  # which in bfloat16 could all be rounding
        return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum()

    def work():
        torch.compile(divergence)(student, teacher)

    teacher = torch.randn(4, 8192).bfloat16()
    student = (teacher + torch.randn_like(teacher) / 32).requires_grad_(learns)
    shadowed(work).check()
    with torch._inductor.config.patch(post_grad_custom_post_pass=zeroes_the_loss):
        seen = shadowed(work)
    with pytest.raises(AssertionError, match="as large as its result"):
        seen.check()


@pytest.mark.compiled
@pytest.mark.parametrize("planted", FAULTS, ids=lambda each: each.fault.__name__)
def test_faults_in_inductors_lowerings(shadowed, lowerings, planted):
    kind, _, case = planted.check.partition("[")
    name, dtype = case.split("-")
    setting = Setting(torch.device("cpu"), Precision(getattr(torch, dtype)), 0)
    sizes = [(37, 131), (19, 64)][: 1 + (kind == "dynamic")]
    planted.plant()
    seen = shadowed(lambda: run_fusion(name, setting, "inductor", sizes))
    assert "wrong" in [op.status for op in seen.result.ops if op.is_a_region], str(seen)


@pytest.mark.compiled
def test_a_region_has_a_reproducer(shell):
    shell.write("fault.py", "from greenproof.selftest.compiler_faults import *; FAULTS[0].plant()")
    program = shell.write(
        "program.py", "import torch; torch.compile(torch.nn.Tanh())(torch.randn(50))"
    )
    done = shell("shadow", "--device", "cpu", "--import", "fault", program)
    [script] = done.folder.glob("reproducers/*.py")
    assert (done.code, "compiled Tanh at program.py:1" in done.out) == (1, True), done.out
    shell.write("fault.py", "")
    assert shell.python(script).code == 0


@pytest.mark.compiled
@pytest.mark.parametrize(("device", "code"), [("cpu", 0), ("sim-cuda", 4)])
def test_the_suite(shell, device, code):
    shell.seconds = 3600
    done = shell("run", "--device", device, "--suite", "compiled")
    assert done.code == code, done.out


def test_a_region_that_draws_leaves_the_program_its_random_numbers(shadowed):
    def train():
        torch.manual_seed(0)
        step = torch.compile(lambda x: torch.dropout(x, 0.5, True) + torch.randn(12))
        draws.append(torch.cat([step(X.clone().requires_grad_()), torch.rand(1, 12)]).detach())

    draws = []
    train()
    [reason] = region(shadowed(train)).reasons
    assert ("random numbers" in reason, draws[0].equal(draws[1])) == (True, True)
