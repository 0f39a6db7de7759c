"""What stays on the device, and how often the host waits for it."""

from collections.abc import Callable

import pytest
import torch

from greenproof import problems
from greenproof.capture import census
from greenproof.capture.census import Census, Event
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import (
    full,
    limit,
    needs,
    needs_device_solver,
    needs_to_pass,
    requirement,
)
from greenproof.device.under_test import DeviceUnderTest
from greenproof.limits import workload
from greenproof.subjects import Branch, Learner, Subject

Fit = Callable[..., Learner]

WAITS_PER_EPOCH = workload.READS_PER_EPOCH + workload.UPLOADS_PER_EPOCH
KINDS = [("gaussian", False), ("helmholtz", True)]
each_kind = pytest.mark.parametrize(("operator", "classify"), KINDS, ids=["regress", "classify"])


@pytest.fixture
def learner(subject: Subject, dut: DeviceUnderTest, seed: int) -> Fit:
    def make(branch: Branch, **options: object) -> Learner:
        problem = problems.fit_problem("tiny", seed, **options)  # type: ignore[arg-type]
        return subject.learner(problem, dut.device, branch)

    return make


def steady_epochs(learner: Learner, dut: DeviceUnderTest) -> list[list[Event]]:
    with Census(dut.device) as taken:
        learner.fit(taken.end_epoch)
    epochs: list[list[Event]] = taken.epochs()
    if not epochs or not all(any(event.is_matmul for event in epoch) for epoch in epochs):
        raise RuntimeError("the census saw no work between two epochs")
    return epochs


def listed(events: list[Event]) -> str:
    return ", ".join(list(dict.fromkeys(map(str, events)))[:4]) or "none"


def expect_few_transfers(expect: Expect, epochs: list[list[Event]]) -> None:
    for epoch in epochs:
        for kind, most in (
            ("read", workload.READS_PER_EPOCH),
            ("upload", workload.UPLOADS_PER_EPOCH),
        ):
            transfers = [event for event in epoch if event.kind == kind]
            expect.at_most(f"{kind}s in an epoch ({listed(transfers)})", len(transfers), most)


@requirement("3.1")
@needs("accelerator")
@limit(0)
@each_kind
def test_work_stays_on_the_device(
    expect: Expect, learner: Fit, dut: DeviceUnderTest, operator: str, classify: bool
) -> None:
    fitted = learner(Branch(tf32=True), operator=operator, classify=classify, epochs=2)
    on_host = [event for event in steady_epochs(fitted, dut)[0] if event.kind == "host"]
    expect.at_most(f"ops on host tensors ({listed(on_host)})", len(on_host), 0)
    for holder, tensors in (("model", fitted.state()), ("snapshot", fitted.snapshot())):
        strays = [name for name, each in tensors.items() if each.device.type != dut.device.type]
        expect.that(not strays, f"the {holder} keeps {', '.join(strays)} on the host")


@requirement("3.2")
@needs("accelerator")
@needs_to_pass("visible-waits")
@each_kind
def test_transfers(
    expect: Expect, learner: Fit, dut: DeviceUnderTest, operator: str, classify: bool
) -> None:
    fitted = learner(Branch(tf32=True), operator=operator, classify=classify, epochs=2)
    expect_few_transfers(expect, steady_epochs(fitted, dut))


@requirement("3.2")
@needs("accelerator", "float16")
@needs_to_pass("visible-waits")
def test_transfers_in_mixed_precision(expect: Expect, learner: Fit, dut: DeviceUnderTest) -> None:
    expect_few_transfers(expect, steady_epochs(learner(Branch(mixed="float16"), epochs=2), dut))


@requirement("3.2")
@needs("sync-debug-mode")
@needs_to_pass("visible-waits")
@limit(WAITS_PER_EPOCH)
def test_waits_that_the_runtime_reports(expect: Expect, learner: Fit, dut: DeviceUnderTest) -> None:
    expect_few_waits(expect, learner(Branch(tf32=True), epochs=3), dut)


@requirement("4.5")
@full
@needs("sync-debug-mode", "compiler")
@needs_to_pass("visible-waits")
@limit(WAITS_PER_EPOCH)
def test_waits_when_compiled(expect: Expect, learner: Fit, dut: DeviceUnderTest) -> None:
    expect_few_waits(expect, learner(Branch(compile=True), epochs=3), dut)


def expect_few_waits(expect: Expect, fitted: Learner, dut: DeviceUnderTest) -> None:
    ends: list[int] = []
    with census.runtime_waits(dut.vendor, dut.device) as sites:
        fitted.fit(lambda: ends.append(len(sites)))
    last_epoch = sites[ends[-2] : ends[-1]]
    expect.at_most(
        f"waits in an epoch ({', '.join(sorted(set(last_epoch)))})",
        len(last_epoch),
        WAITS_PER_EPOCH,
    )


@requirement("3.3")
@needs_to_pass("fallback-reports")
@limit(None)
def test_no_host_fallback(expect: Expect, learner: Fit, dut: DeviceUnderTest) -> None:
    fitted = learner(Branch(tf32=True), operator="gabor", classify=True, epochs=1)
    choices, place = fitted.choices(), dut.can.linear_algebra["cholesky_ex"]
    with dut.vendor.watch_fallbacks(dut.device) as fallbacks:
        fitted.fit()
    fallbacks.discard("_local_scalar_dense")  # a read, which the census counts
    if place == "host-fallback":  # a runtime may say so only once
        fallbacks.add("linalg_cholesky_ex")
    expect.observe(choices=choices, factorisation=place, host_fallbacks=sorted(fallbacks))
    expect.that(not fallbacks, f"these ops ran on the host: {', '.join(sorted(fallbacks))}")


@requirement("3.9")
@needs_device_solver
@limit(0)
def test_mps_branch_has_no_float64(expect: Expect, learner: Fit, dut: DeviceUnderTest) -> None:
    fitted = learner(Branch("mps"), epochs=2)
    with Census(dut.device) as taken:
        fitted.fit(taken.end_epoch)
    # On the CPU, the final solve's float64 on the host cannot be told from the device's.
    events = taken.epochs()[0] if dut.is_host else taken.events
    wide = [event for event in events if torch.float64 in event.dtypes]
    expect.at_most(f"float64 ops ({listed(wide)})", len(wide), 0)
