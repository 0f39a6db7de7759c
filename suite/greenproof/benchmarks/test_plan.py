"""pytest-benchmark's view of the benchmarks, on GREENPROOF_DEVICE.

Run it as `pytest --pyargs greenproof.benchmarks`. Variants do not take turns here.
"""

from typing import Any

import pytest

from greenproof.benchmarks.plan import DEFAULT
from greenproof.benchmarks.worker import definition
from greenproof.benchmarks.workloads import timed
from greenproof.errors import CommandError, Exit
from greenproof.settings import Settings
from greenproof.target import Target, open_target


@pytest.fixture(scope="session")
def target() -> Target:
    try:
        opened = open_target(Settings.from_environment())
    except CommandError as error:
        pytest.exit(str(error), error.code)
    if opened.vendor.emulated:
        pytest.exit("the device is emulated, so its timings would mean nothing", Exit.USAGE)
    return opened


@pytest.mark.parametrize(
    ("name", "size", "variant"),
    [(b.name, *each) for b in DEFAULT.timed for each in b.combinations()],
)
def test_time(benchmark: Any, target: Target, name: str, size: str, variant: str) -> None:
    work = definition(name)(target, size, variant)
    if work is None:
        pytest.skip("this device does not have that variant")
    assert work.judge().right, "the answer is outside its limit"
    timed(work.run, target)
    benchmark.group = f"{name} {size}"
    benchmark.extra_info["device"] = target.description().name
    benchmark(timed, work.run, target)
