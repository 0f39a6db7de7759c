"""Fusions and models through `torch.compile`, judged by the shadow; and Triton's own kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pytest
import torch
from torch import Tensor

from greenproof.capture import function
from greenproof.capture.call import Call
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import full, needs, op, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.diagnose.missing import Raised
from greenproof.diagnose.suspect import Suspect
from greenproof.judge import DEFAULT, judge
from greenproof.limits.schema import tensors_in
from greenproof.models import programs
from greenproof.models.fusions import FUSIONS
from greenproof.models.programs import Precision, Program, Setting
from greenproof.numerics import tf32
from greenproof.records import shadows
from greenproof.shadow import Shadow
from greenproof.support.settings import Settings

_SIZES = (37, 131), (19, 64), (70, 259)  # rows and columns; a dynamic graph serves them all
_DYNAMIC = "residual_rms_norm", "masked_softmax", "cross_entropy", "long_reductions"
_REFERENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "column_sums": lambda x: x.float().sum(0),
    "gram": lambda x: x @ x.T,
}


def each_of(names: Sequence[str], prefix: str = "compiled") -> pytest.MarkDecorator:
    cases = [pytest.param(name, marks=op(f"{prefix} {name}")) for name in names]
    return pytest.mark.parametrize("name", cases)


def each_type(**further: list[Any]) -> pytest.MarkDecorator:
    """Float32, and these with their marks."""
    cases = [
        pytest.param(getattr(torch, n), id=n, marks=[needs(n), *m]) for n, m in further.items()
    ]
    return pytest.mark.parametrize("dtype", [pytest.param(torch.float32, id="float32"), *cases])


@contextmanager
def judged(expect: Expect, dut: DeviceUnderTest, name: str) -> Iterator[None]:
    """A region that is not judged is an error, since the check has nothing else to show."""
    torch.compiler.reset()
    seen = Shadow(Settings.from_environment().device, keep_calls=True)
    with tf32.switched_off(dut.vendor), seen:
        yield
    expect.shadow_is_right(seen, name)
    if gaps := [gap.reason for gap in shadows.gaps(seen.result) if gap.name == shadows.COMPILED]:
        raise Raised(name, f"not judged: {gaps[0]}")
    if not any(each.is_a_region for each in seen.result.ops):
        raise Raised(name, "no compiled region ran")


def run_fusion(name: str, setting: Setting, backend: str, sizes: Sequence[tuple[int, int]]) -> None:
    fusion, generator = FUSIONS[name], torch.Generator().manual_seed(setting.seed)
    compiled = torch.compile(
        fusion.function, backend=backend, dynamic=len(sizes) > 1, fullgraph=True
    )

    def normal(*shape: int) -> Tensor:
        return setting.normal(generator, *shape)

    for size in sizes:
        inputs = [x.to(setting.device) for x in fusion.inputs(normal, *size)]
        learners = [x.requires_grad_() for x in inputs if fusion.learns and x.is_floating_point()]
        outputs = tensors_in(compiled(*inputs))
        if learners:
            torch.autograd.grad(outputs, learners, [normal(*y.shape).to(y.dtype) for y in outputs])


@pytest.fixture
def setting(dut: DeviceUnderTest, dtype: torch.dtype, seed: int) -> Setting:
    return Setting(dut.device, Precision(dtype), seed)


@requirement("8.1")
@needs("compiler")
@each_type(bfloat16=[], float16=[full])
@each_of([*FUSIONS])
def test_fusion(expect: Expect, dut: DeviceUnderTest, setting: Setting, name: str) -> None:
    with judged(expect, dut, f"compiled {name}"):
        run_fusion(name, setting, str(dut.vendor.compiler), _SIZES[:1])


@requirement("8.1")
@needs("compiler")
@each_type(bfloat16=[full])
@each_of(_DYNAMIC)
def test_dynamic(expect: Expect, dut: DeviceUnderTest, setting: Setting, name: str) -> None:
    with judged(expect, dut, f"compiled {name}"):
        run_fusion(name, setting, str(dut.vendor.compiler), _SIZES)


@requirement("8.2")
@needs("compiler")
@each_type(bfloat16=[full])
@each_of(["lora", "diffusion"])
def test_model(expect: Expect, dut: DeviceUnderTest, setting: Setting, name: str) -> None:
    program: Program = getattr(programs, name)
    work = program(replace(setting, compiler=dut.vendor.compiler))
    with judged(expect, dut, f"compiled {name}"):
        work()


@requirement("8.3")
@needs("compiler", "triton")  # or these alone would make a verdict
@each_type(float16=[], bfloat16=[needs("accelerator")])  # Triton's interpreter lacks bfloat16
@each_of([*_REFERENCES], "triton")
def test_triton(expect: Expect, dut: DeviceUnderTest, setting: Setting, name: str) -> None:
    from greenproof.models import triton_kernels

    generator = torch.Generator().manual_seed(setting.seed)
    for x in (setting.normal(generator, *size) for size in _SIZES):
        call = Call(function.trace(_REFERENCES[name], [x], f"triton {name}"), (x,))
        before = dut.recorder.before(call)
        result = getattr(triton_kernels, name)(x)
        found = judge(dut.recorder.after_function(call, before, [result]))
        if found.status == "unjudged":
            raise Raised(call.name, f"not judged: {found.reason}")
        expect.op_is_right(Suspect(found, DEFAULT))
