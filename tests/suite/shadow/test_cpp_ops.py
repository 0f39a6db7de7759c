"""Python's kernels stand in for those in C++, with the dispatcher's words for them mocked."""

import itertools

import pytest
import torch

from greenproof.shadow import formula

X = torch.linspace(-1, 1, 16)
LIBRARY, NUMBERS = torch.library.Library("cpp", "FRAGMENT"), itertools.count()


@pytest.fixture
def define(monkeypatch):
    def define(schema, kernel):
        LIBRARY.define((name := f"op{next(NUMBERS)}") + schema)
        monkeypatch.setattr(torch._C, "_dispatch_dump", lambda op: kernel * op.startswith("cpp"))
        return name, getattr(torch.ops.cpp, name)

    return define


@pytest.mark.parametrize("is_scripted", [False, True])
@pytest.mark.parametrize("modes", [(False,), (False, True), (True, False)])
@pytest.mark.parametrize("passes_it_on", [True, False])
def test_an_autograd_kernel_is_a_gap_unless_it_passes_its_op_on(
    gaps_of, define, passes_it_on, modes, is_scripted
):
    name, op = define("(Tensor x) -> Tensor", "AutogradCPU: registered at k.cpp:1 [ boxed ]")

    def for_autograd(x):
        with torch._C._AutoDispatchBelowAutograd():
            return op(x) if passes_it_on else 2 * x

    LIBRARY.impl(name, lambda x: 2 * x, "CPU"), LIBRARY.impl(name, for_autograd, "AutogradCPU")
    formula(f"cpp::{name}")(lambda x: 2 * x)
    script = torch.jit.CompilationUnit(f"def f(x):\n    return torch.ops.cpp.{name}(x)\n").f

    def work():
        for mode in modes:
            with torch.inference_mode(mode):  # which skips that kernel
                (script if is_scripted else op)(X)

    assert gaps_of(work)[0] == (set() if passes_it_on else {"pointers"})


@pytest.mark.parametrize(
    ("schema", "argument"),
    [
        ("(Tensor x)", X),
        (".named(Dict(str, Tensor) x)", {"x": X}),
        ("(Tensor[] x)", torch.nn.ParameterList([X])),
        ("(Device x)", X.device),
        ("(Device x)", "cpu"),
    ],
)
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("registered by RegisterOperators [ boxed unboxed ]", {"pointers"}),
        ("registered at /acme/pytorch/csrc/ops.cpp:1 [ boxed ]", {"pointers"}),
        ("registered at /acme-torch/csrc/ops.cpp:1 [ boxed ]", {"pointers"}),
        ("registered at /pytorch/torch/csrc/ops.cpp:1 [ boxed unboxed ]", set()),
        ("registered at ops.py:1 [ boxed ]", set()),
    ],
)
def test_only_an_extensions_catch_all_kernel_in_cpp_is_a_gap(
    gaps_of, define, schema, argument, kernel, expected
):
    name, op = define(f"{schema} -> Tensor", f"CompositeImplicitAutograd[alias]: {kernel}")
    LIBRARY.impl(name + schema.partition("(")[0], lambda _: X + 1, "CompositeImplicitAutograd")
    assert gaps_of(lambda: op(argument))[0] == expected


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("passes_it_on", [True, False])
def test_an_autocast_kernel_is_a_gap_unless_it_passes_its_op_on(
    gaps_of, define, passes_it_on, is_inference
):
    name, op = define("(Tensor x) -> Tensor", "AutocastCPU: registered at k.cpp:1 [ boxed ]")

    def for_autocast(x):
        with torch.autocast("cpu", enabled=False):
            return op._op(x) if passes_it_on else 2 * x

    LIBRARY.impl(name, lambda x: 2 * x, "CPU"), LIBRARY.impl(name, for_autocast, "AutocastCPU")
    formula(f"cpp::{name}")(lambda x: 2 * x)
    work = torch.autocast("cpu")(torch.inference_mode(is_inference)(lambda: [op(X), op(X)]))
    assert gaps_of(work)[0] == (set() if passes_it_on else {"pointers"})
