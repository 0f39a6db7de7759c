"""pytest-benchmark's view of the benchmarks, on GREENPROOF_DEVICE.

Run it as `pytest --pyargs greenproof.benchmarks`. Variants do not take turns here.
"""

from typing import Any

import pytest

from greenproof.benchmarks.plan import FULL
from greenproof.benchmarks.worker import definition
from greenproof.benchmarks.workloads import timed
from greenproof.device.under_test import DeviceUnderTest, open_dut
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings


@pytest.fixture(scope="session")
def dut() -> DeviceUnderTest:
    try:
        opened = open_dut(Settings.from_environment())
    except CommandError as error:
        pytest.exit(str(error), error.code)
    if opened.vendor.emulated:
        pytest.exit("the device is emulated, so its timings would mean nothing", Exit.USAGE)
    return opened


@pytest.mark.parametrize(
    ("name", "size", "variant"),
    [(b.name, *each) for b in FULL.timed for each in b.combinations()],
)
def test_time(benchmark: Any, dut: DeviceUnderTest, name: str, size: str, variant: str) -> None:
    work = definition(name)(dut, size, variant)
    if work is None:
        pytest.skip("this device does not have that variant")
    assert work.judge().right, "the answer is outside its limit"
    benchmark.group = f"{name} {size}"
    benchmark.extra_info["device"] = dut.description().name
    with work.within():
        timed(work.run, dut)
        benchmark(timed, work.run, dut)
