"""Compiled regions."""

import copy
import itertools
import multiprocessing

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from greenproof.limits.schema import tensors_in
from greenproof.records import shadows
from greenproof.shadow import Shadow
from greenproof.shadow.regions import sources

pytestmark = pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
aten = torch.ops.aten
X = torch.linspace(-3, 3, 96).view(8, 12)


def replacing(right, wrong):
    """A backend that miscompiles one op."""

    def compiler(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=right):
            node.target = wrong
        graph.recompile()
        return lambda *args: graph(*args)

    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)


def layer(x):
    return (2 * x).tanh().softmax(-1) * x


def regions(seen):
    return {op.name.endswith("backward"): op for op in seen.result.ops if op.is_a_region}


def trained(backend, dtype=torch.float32):
    x = X.to(dtype, copy=True).requires_grad_()
    return torch.autograd.grad(torch.compile(layer, backend=backend)(x), x, X.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        (None, None, ["right", "right"]),
        (aten.tanh.default, aten.sin.default, ["wrong", "right"]),
        (aten.tanh_backward.default, aten.sigmoid_backward.default, ["right", "wrong"]),
    ],
)
def test_each_graph_is_judged_against_itself(shadowed, right, wrong, expected, dtype):
    seen = shadowed(lambda: trained(replacing(right or aten.cos.default, wrong), dtype))
    assert [op.status for op in regions(seen).values()] == expected
    assert shadows.exit_code(seen.result) == ("wrong" in expected)
    assert ("from test_regions.py:" in str(seen)) == ("wrong" in expected)


@pytest.mark.parametrize(
    ("function", "right", "wrong", "words"),
    [
        (lambda x: x.clone(), aten.clone.default, aten.alias.default, "in the memory of"),
        (lambda x: x.exp().sum(), aten.exp.default, aten.exp_.default, "changed its input 0"),
        (lambda x: x.mul_(2).sum(), aten.copy_.default, aten.copy.default, "input 0 after"),
    ],
)
def test_aliases_and_updates_are_part_of_the_result(shadowed, function, right, wrong, words):
    seen = shadowed(lambda: torch.compile(function, backend=replacing(right, wrong))(X.clone()))
    assert words in regions(seen)[False].worst.detail


def test_calls_are_sampled_and_a_later_block_still_sees_them(shadowed):
    compiled = torch.compile(layer, backend="aot_eager")
    first = shadowed(lambda: [compiled(X) for _ in range(20)])
    with Shadow("cpu") as second:
        y = compiled(X)
    counts = [(op.judged, op.repeats) for seen in (first, second) for op in regions(seen).values()]
    assert (counts, y.equal(compiled(X))) == ([(2, 18), (1, 0)], True)
    second.check()


def rewritten(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.silu):
        node.target = torch.relu
    graph.recompile()
    return replacing(aten.cos.default, None)(graph, inputs)


def halved(graph, inputs):
    compiled = replacing(aten.cos.default, None)(graph, inputs)
    return lambda *args: [y / 2 for y in compiled(*args)]


def decomposing(op, wrong):
    return aot_autograd(
        fw_compiler=lambda graph, _: graph,
        decompositions={op: wrong},
        keep_inference_input_mutations=True,
    )


@pytest.mark.parametrize(
    ("backend", "is_backward"),
    [
        (rewritten, False),
        (halved, False),
        (decomposing(aten.silu.default, lambda x: x * (-x).sigmoid()), False),
        (decomposing(aten.silu_backward.default, lambda g, x: g * x.sigmoid()), True),
    ],
)
def test_a_fault_before_or_after_the_graphs_of_aot_autograd(shadowed, backend, is_backward):
    def work():
        compiled = torch.compile(lambda x: torch.nn.functional.silu(x) + 1, backend=backend)
        compiled(X.clone().requires_grad_()).backward(X)

    found = regions(shadowed(work))
    assert [key for key, op in found.items() if op.status == "wrong"] == [is_backward]
    assert "the graph that the compiler was given" in found[is_backward].worst.detail


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.BatchNorm1d])
def test_the_type_of_a_saved_statistic_is_the_backends_choice(shadowed, norm):
    compiled = torch.compile(norm(12).bfloat16(), backend="aot_eager")
    shadowed(lambda: compiled(X.bfloat16()).backward(X.cos().bfloat16())).check()


def test_a_batch_norm_updates_wider_statistics_under_autocast(shadowed):
    compiled = torch.compile(torch.nn.BatchNorm1d(12), backend="aot_eager")
    with torch.autocast("cpu"):
        shadowed(lambda: compiled(X.bfloat16())).check()


def test_a_gradient_that_is_left_out_is_wrong(shadowed):
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda _, x, w: x * w)
        backward = staticmethod(lambda _, gradient: (gradient * X, None))

    x, w = (X.clone().requires_grad_() for _ in "xw")
    seen = shadowed(lambda: Product.apply(x, w).sum().backward())
    assert "the gradient of input 1" in seen.result.having("wrong")[0].worst.detail


def test_a_region_that_draws_is_a_gap(shadowed):
    def work():
        torch.compile(lambda x: torch.dropout(x, 0.5, True), backend="aot_eager")(X)

    [gap] = shadows.open_gaps(shadowed(work).result)
    assert (gap.name, "random numbers" in gap.reason) == ("compiled", True)
    shadowed(work, allow_unjudged=["compiled"]).check()


def normalised(x):
    return torch.nn.functional.batch_norm(torch.nn.functional.silu(x), None, None, training=True)


def with_views(x):
    return (y := torch.nn.functional.silu(x) + 1), y[-1], x[0]


@pytest.mark.parametrize("function", [normalised, with_views])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_norm_and_views_leave_out_no_comparison_with_the_source(shadowed, function, is_faulty):
    def work():
        op = aten.silu_backward.default if is_faulty else aten.cos.default
        compiled = torch.compile(function, backend=decomposing(op, lambda g, x: g * x.sigmoid()))
        results = tensors_in(compiled(X.sin().requires_grad_()))
        sum(y.sin().sum() for y in results).backward()

    assert shadows.exit_code(shadowed(work).result) == is_faulty


@pytest.mark.parametrize("is_the_datas", [False, True])
def test_a_repeat_that_makes_nan_is_judged(shadowed, is_the_datas):
    def compiler(graph, _):
        return lambda x: [y * torch.nan if step == 4 and not is_the_datas else y for y in graph(x)]

    def work():
        nonlocal step
        compiled = torch.compile(lambda x: x.tanh(), backend=aot_autograd(fw_compiler=compiler))
        for step in range(6):
            compiled(X.masked_fill((X > 2) & (step == 4) & is_the_datas, torch.nan))

    step = 0
    assert shadows.exit_code(shadowed(work).result) == (not is_the_datas)


@pytest.mark.parametrize("spoilt_call", [None, 4])
def test_so_is_one_that_writes_nan_to_its_input(shadowed, spoilt_call):
    def compiler(graph, _):
        def run(x, update):
            result = graph(x, update)
            x[0, 0] *= torch.nan if next(calls) == spoilt_call else 1
            return result

        return run

    def work():
        backend = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
        step, x = torch.compile(lambda x, y: (x.add_(y), None)[1], backend=backend), X.clone()
        for number in range(8):
            step(x, X.cos() if number < 6 else X.log())  # whose NaN is the data's

    calls = itertools.count()
    assert shadows.exit_code(shadowed(work).result) == bool(spoilt_call)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_source_that_cannot_be_traced_leaves_no_switch_set(shadowed, is_inside):
    def scaled(x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return x * x.sum().item()

    function = (lambda x: checkpoint(scaled, x, use_reentrant=False)) if is_inside else scaled
    shadowed(lambda: torch.compile(function, backend="aot_eager", fullgraph=True)(X.cos()))
    assert torch.backends.cuda.math_sdp_enabled()


def adamw(backend):
    weights = torch.nn.Parameter(X.clone())
    weights.grad, optimizer = X.cos(), torch.optim.AdamW([weights], foreach=False)
    step = torch.compile(optimizer.step, backend=backend)
    step(), step()
    return weights.detach()


def test_a_compiled_optimizer_is_judged_and_takes_the_same_steps(shadowed):
    found = []
    shadowed(lambda: found.append(adamw("aot_eager"))).check()
    torch.compiler.reset()
    assert found[0].equal(adamw("aot_eager"))
    seen = shadowed(lambda: adamw(decomposing(aten.sqrt.default, torch.abs)))
    assert seen.result.having("wrong")


def into_caches(x, keys, values):
    keys.copy_(x.tanh()), values.copy_(x)


@pytest.mark.parametrize(
    ("function", "op", "wrong"),
    [
        (into_caches, aten.tanh.default, torch.sin),
        (lambda x, *_: x.clone(), aten.clone.default, lambda x, **_: aten.alias(x)),
    ],
)
def test_a_decomposition_is_judged_beside_views_of_one_buffer(shadowed, function, op, wrong):
    def work(backend):
        return lambda: torch.compile(function, backend=backend)(X.clone(), *torch.zeros(2, 8, 12))

    shadowed(work("aot_eager")).check()
    assert shadowed(work(decomposing(op, wrong))).result.having("wrong")


def test_a_region_may_make_a_tensor_of_a_number(shadowed):
    shadowed(lambda: torch.compile(lambda x: x * torch.tensor(0.5), backend="aot_eager")(X)).check()


def test_compiled_autograd_does_not_trace_the_shadow(shadowed):
    def work():
        loss = torch.compile(layer, backend="aot_eager")(X.clone().requires_grad_()).sum()
        compiler = torch.compile(backend="aot_eager", fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    assert not shadowed(work).result.having("wrong")


def test_the_programs_own_function_in_a_graph_runs_no_more_often(shadowed):
    calls = []

    @torch.compiler.allow_in_graph
    def counted(x):
        calls.append(None)
        return x.tanh()

    def work():
        calls.clear()
        torch.compiler.reset()
        torch.compile(lambda x: counted(x) * 2, backend="aot_eager")(X)

    work()
    unwatched = len(calls)
    shadowed(work).check()
    assert len(calls) == unwatched


def test_the_factors_that_a_region_saves_are_not_held_to_the_hosts(shadowed):
    x = (X[:, :8].sin() + 3 * torch.eye(8)).requires_grad_()
    assert not shadowed(lambda: torch.compile(torch.det, backend="aot_eager")(x)).result.having(
        "wrong"
    )


def test_every_part_of_a_graph_that_a_backend_splits_is_judged(shadowed, monkeypatch):
    """As Dynamo does for DDP's buckets. Past its size, the second opinion would not see it."""
    monkeypatch.setattr(sources, "_MOST_ELEMENTS", 0)
    right, wrong = (
        replacing(aten.tanh.default, op) for op in (aten.tanh.default, aten.cos.default)
    )

    def backend(graph, inputs):
        first, second = right(copy.deepcopy(graph), inputs), wrong(graph, inputs)
        return lambda *args: first(*args) and second(*args)

    [region] = regions(shadowed(lambda: torch.compile(layer, backend=backend)(X))).values()
    assert (region.judged, region.wrong) == (2, 1)


def test_an_inner_shadow_takes_no_region_from_the_outer(shadowed):
    outer = shadowed(
        lambda: shadowed(lambda: trained(replacing(aten.tanh.default, aten.sin.default)))
    )
    assert shadows.exit_code(outer.result) == 1


def test_compiled_code_in_a_fork_is_a_gap(shadowed):
    """Its backend runs no op that a mode would see."""
    result = [-X]
    compiled = torch.compile(
        torch.neg, backend=aot_autograd(fw_compiler=lambda *_: lambda _: result)
    )

    def work():
        compiled(X)
        (child := multiprocessing.get_context("fork").Process(target=compiled, args=[X])).start()
        child.join()

    assert [gap.name for gap in shadows.gaps(shadowed(work).result)] == ["child-processes"]


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
def test_a_region_may_take_a_derivative(shadowed, transform, learns):
    derivative = transform(lambda x: x.sin().sum())
    with torch.set_grad_enabled(learns):
        seen = shadowed(lambda: torch.compile(derivative, backend="aot_eager")(X))
    assert not seen.result.having("wrong"), str(seen)


def test_a_whole_training_step_may_be_compiled(shadowed):
    model = torch.nn.Linear(12, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="aot_eager")
    def step():
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()

    seen = shadowed(step)
    seen.check()
    assert regions(seen)[True].status == "right"
