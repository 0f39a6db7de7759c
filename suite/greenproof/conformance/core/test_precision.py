"""Where TF32 may be used, and what a fit leaves behind."""

from contextlib import suppress
from typing import Any

import pytest
import torch

from greenproof import problems
from greenproof.capture.call import Call
from greenproof.capture.census import MATRIX_PRODUCTS, Census, Event
from greenproof.capture.dispatch import Watcher, proceed
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import limit, needs, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.numerics import tf32
from greenproof.problems import KernelShape, SolveShape
from greenproof.subjects import Branch, Subject


def is_encoders(event: Event) -> bool:
    return any(problems.ENCODER_WIDTH in shape for shape in event.shapes)


def expect_no_tf32(expect: Expect, events: list[Event]) -> None:
    products = [event for event in events if event.is_matmul]
    expect.that(products, "no matrix product was seen")
    loose = [event for event in products if event.tf32_allowed]
    what = f"products with TF32 or the vendor's reduced mode on ({loose[0] if loose else 'none'})"
    expect.at_most(what, len(loose), 0)


@requirement("3.4")
@limit(0)
@pytest.mark.parametrize("backend", ["native", "generic"])
@pytest.mark.parametrize("allowed", [True, False], ids=["tf32-on", "tf32-off"])
def test_tf32_in_a_fit(
    expect: Expect, subject: Subject, device: torch.device, seed: int, backend: str, allowed: bool
) -> None:
    problem = problems.fit_problem("tiny", seed, epochs=1)
    learner = subject.learner(problem, device, Branch(backend, tf32=allowed))
    with tf32.switched_on_through("allow_tf32"), Census(device) as taken:
        learner.fit()
    expect_no_tf32(expect, [e for e in taken.events if not (allowed and is_encoders(e))])


@requirement("3.4")
@limit(0)
def test_callers_tf32_reaches_no_component(
    expect: Expect, subject: Subject, dut: DeviceUnderTest, seed: int
) -> None:
    device, methods = dut.device, ["hybrid", "device"] if dut.can.cholesky else ["hybrid"]
    phi, y, l2 = problems.solve_case(SolveShape(65, 9, 2), seed)
    case = problems.kernel_case("gabor", KernelShape(9, 5, 2, 3), seed)
    inputs = {name: value.to(device).requires_grad_() for name, value in case.inputs.items()}
    with tf32.switched_on_through("allow_tf32"), Census(device) as taken:
        for method in methods:
            subject.solve(phi.to(device), y.to(device), l2, method)
        features = subject.kernel(case.operator, inputs, case.mask.to(device), "fast")
        torch.autograd.backward(features, case.upstream.to(device))
    expect_no_tf32(expect, taken.events)


class Interruption(Exception):
    pass


class InterruptProduct(Watcher):
    """Raises in the n-th matrix product, from deep inside whatever contexts are open."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.left = number

    def handle(self, call: Call) -> Any:
        if call.name in MATRIX_PRODUCTS:
            self.left -= 1
            if self.left == 0:
                raise Interruption
        return proceed(call)


def global_settings() -> dict[str, object]:
    return tf32.flags() | {
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "random state": hash(torch.get_rng_state().numpy().tobytes()),
    }


@requirement("3.5")
@limit(None)
@pytest.mark.parametrize(
    "interface",
    [
        pytest.param(name, marks=[needs(name)] if name == "fp32_precision" else [])
        for name in tf32.INTERFACES
    ],
)
def test_settings_are_restored(
    expect: Expect, subject: Subject, device: torch.device, seed: int, interface: str
) -> None:
    problem = problems.fit_problem("tiny", seed, epochs=1)
    fits = [
        (device, Branch(tf32=interface == "default")),  # the opposite of the caller's setting
        (torch.device("cpu"), Branch("cpu", threads=1)),
    ]
    torch.set_num_threads(max(torch.get_num_threads(), 2))  # so that the cap has work to do
    for place, branch in fits:
        # In the encoder, the kernel's contraction, the Gram, and nowhere.
        for product in (1, 4, 6, 0):
            learner = subject.learner(problem, place, branch)
            with tf32.switched_on_through(interface):
                before = global_settings()
                if product:
                    with suppress(Interruption), InterruptProduct(product):
                        learner.fit()
                else:
                    learner.fit()
                changed = {k: v for k, v in global_settings().items() if v != before[k]}
            when = "an exception" if product else "a fit"
            expect.that(not changed, f"after {when}, these stay changed: {changed}")
