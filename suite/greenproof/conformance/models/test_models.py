"""LoRA fine-tuning and diffusion, on the real libraries: op by op, and end to end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pytest
import torch

from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import needs, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.models import attention, oracle, programs
from greenproof.models.programs import Precision, Program, ProgramOutputs, Setting
from greenproof.numerics import tf32
from greenproof.shadow import Shadow
from greenproof.support.settings import Settings

F32, F16 = torch.float32, torch.float16
# With what each needs. None stands for the device's preferred 16-bit type.
LORA = {"float32": (Precision(F32), []), "half": (None, ["half"])}
DIFFUSION = {
    "float32": (Precision(F32), []),
    "float16-autocast": (Precision(F16, autocast=True), ["float16", "autocast"]),
    "float16-manual": (Precision(F16), ["float16"]),
    "float8-weights": (Precision(F16, storage=torch.float8_e4m3fn), ["float16", "float8"]),
}


def cases() -> Iterator[Any]:
    for name, (precision, needed) in LORA.items():
        yield pytest.param(programs.lora, precision, None, id=f"lora-{name}", marks=needs(*needed))
    for name, (precision, needed) in DIFFUSION.items():
        for backend in attention.BACKENDS:
            need = f"{backend}-attention-{'float32' if name == 'float32' else 'float16'}"
            marks = needs(*needed, *attention.NEEDS.keys() & {need})
            case = f"diffusion-{name}-{backend}"
            yield pytest.param(programs.diffusion, precision, backend, id=case, marks=marks)


each_model = pytest.mark.parametrize(("program", "precision", "backend"), list(cases()))


@pytest.fixture
def setting(dut: DeviceUnderTest, precision: Precision | None) -> Setting:
    """The run's own seed, so that the checks of one model share its oracle."""
    precision = precision or Precision(dut.can.half or F16)
    return Setting(dut.device, precision, Settings.from_environment().seed)


@contextmanager
def prepared(
    program: Program, setting: Setting, backend: str | None, dut: DeviceUnderTest
) -> Iterator[Callable[[], ProgramOutputs]]:
    with tf32.switched_off(dut.vendor), attention.only(backend) if backend else nullcontext():
        yield program(setting)


@requirement("7.1")
@each_model
def test_ops(
    expect: Expect, dut: DeviceUnderTest, setting: Setting, program: Program, backend: str | None
) -> None:
    seen = Shadow(Settings.from_environment().device, keep_calls=True)
    with prepared(program, setting, backend, dut) as work, seen:
        work()
    expect.shadow_is_right(seen)
    judged = (op.name for op in seen.result.ops if op.worst)
    if backend not in (None, "math") and not any(attention.is_of(backend, name) for name in judged):
        raise RuntimeError(f"no {backend} attention was judged, though the device offers it")


@requirement("7.2")
@each_model
def test_end_to_end(
    expect: Expect, dut: DeviceUnderTest, setting: Setting, program: Program, backend: str | None
) -> None:
    with prepared(program, setting, backend, dut) as work:
        results = work()
    expected = oracle.expectations(program, setting.precision, setting.seed)
    for name, (value, allowed) in expected.items():
        size = float(torch.linalg.vector_norm(value))
        error = oracle.distance(results[name], value)
        expect.error_below(
            f"relative to its norm, the tensor of {name}", error / size, allowed / size
        )
