"""The pytest plug-in through which a worker tells its supervisor what happens."""

import warnings
from collections.abc import Callable, Generator
from typing import Any

import pytest

from greenfit import DeviceUnavailableError
from greenproof.conformance import needs
from greenproof.conformance.expect import EXPECT, RESULT
from greenproof.conformance.marks import check_id, op_of, requirement_of
from greenproof.device.under_test import DeviceUnderTest, open_device
from greenproof.support import files
from greenproof.support.channel import printed_so_far
from greenproof.support.errors import Exit
from greenproof.support.text import publishable


class WorkerPlugin:
    def __init__(self, send: Callable[..., None], dut: DeviceUnderTest, only: list[str] | None):
        self.send, self.dut = send, dut
        self.only = None if only is None else set(only)
        self.deselected: list[str] = []

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.tbstyle = "native"  # the others parse the source of every frame

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:  # or the checks that are left would make a verdict
            message = f"the checks do not load: {str(report.longrepr).splitlines()[-1]}"
            self.send("refused", message=message, code=Exit.INCOMPLETE)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += map(check_id, items)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self.only is not None:
            items[:] = [item for item in items if check_id(item) in self.only]
        self.send("planned", selected=list(map(check_id, items)), deselected=self.deselected)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Each probe is announced, so that one that crashes or hangs is recorded as broken."""
        for name in needs.unsettled() if session.items else ():
            self.send("probing", name=name)
            found = needs.settle(name, self.dut)
            self.send("probed", capability=files.plain(found))
            if found.outcome == "error" and not self._device_survived(found.evidence):
                self._ask_for_a_new_process()

    def _ask_for_a_new_process(self) -> None:
        self.send("unusable")
        pytest.exit("the device needs a new process")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        about = {"id": check_id(item), "requirement": requirement_of(item), "cause": op_of(item)}
        self.send("started", **about, printed=printed_so_far())
        with warnings.catch_warnings():  # so that each check hears a warning anew
            outcome = yield
        check, expect = item.stash[RESULT], item.stash.get(EXPECT, None)
        printed, error = printed_so_far(), check.further_failure
        error = check.detail if check.status == "error" else error
        is_unusable = error and not self._device_survived(error)
        observed = publishable(expect.observed if expect else {})
        self.send("finished", check=files.plain(check), observed=observed, printed=printed)
        if is_unusable:
            self._ask_for_a_new_process()
        return outcome

    def _device_survived(self, error: str) -> bool:
        if "memoryerror" in error.lower() or "out of memory" in error.lower():
            return False
        try:
            open_device(self.dut.vendor, self.dut.device.index)
        except DeviceUnavailableError:
            return False
        return True
