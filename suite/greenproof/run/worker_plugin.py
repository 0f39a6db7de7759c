"""The pytest plug-in through which a worker tells its supervisor what happens."""

import gc
import warnings
from contextlib import suppress
from dataclasses import asdict

import pytest
import torch

from greenfit import DeviceUnavailableError
from greenfit.devices import Vendor, vendor_of
from greenproof.capture.call import HOST
from greenproof.conformance import allowances, needs
from greenproof.conformance.expect import EXPECT, RESULT
from greenproof.conformance.marks import (
    DIGESTS_ON_DEMAND,
    check_id,
    needs_of,
    op_of,
    requirement_of,
)
from greenproof.device.under_test import DeviceUnderTest, open_device
from greenproof.run import sharding
from greenproof.run.schedule import DIGESTS, VAST, Brief, Planned
from greenproof.support import files
from greenproof.support.channel import Channel, printed_so_far
from greenproof.support.errors import Exit, is_out_of_memory
from greenproof.support.settings import Settings
from greenproof.support.text import publishable


def _group(item: pytest.Item) -> str:
    """An op's checks follow one another in one process, as its call history may matter."""
    if item.get_closest_marker("child"):
        return DIGESTS
    return VAST if "memory" in needs_of(item) else op_of(item) or check_id(item)


def _free_memory(vendor: Vendor, device: torch.device) -> list[int]:
    """It only guides the number of workers, so a runtime that cannot tell is still judged."""
    with suppress(Exception):
        return list(vendor.memory(device) or ())[:1]
    return []


class WorkerPlugin:
    def __init__(self, channel: Channel, dut: DeviceUnderTest, brief: Brief) -> None:
        self.send, self.requests = channel.send, channel.requests()
        self.dut, self.brief = dut, brief
        self.deselected: list[str] = []

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.tbstyle = "native"  # the others parse the source of every frame
        config.stash[DIGESTS_ON_DEMAND] = not self.brief.is_lead

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:  # or the checks that are left would make a verdict
            message = f"the checks do not load: {str(report.longrepr).splitlines()[-1]}"
            self.send("refused", message=message, code=Exit.INCOMPLETE)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += map(check_id, items)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        brief, settings = self.brief, Settings.from_environment()
        plan = [Planned(check_id(i), requirement_of(i), op_of(i), _group(i)) for i in items]
        own = {each.id for each in plan} if brief.only is None else set(brief.only)
        if brief.shard:
            own &= sharding.of_shard(plan, brief.shard, settings.suite, settings.profile)
        left = own - set(brief.finished)
        items[:] = [item for item in items if check_id(item) in left]
        self.send(
            "planned",
            selected=[asdict(each) for each in plan if each.id in own],
            deselected=self.deselected + [each.id for each in plan if each.id not in own],
            free_memory=[
                *_free_memory(vendor_of(HOST), HOST),
                *_free_memory(self.dut.vendor, self.dut.device),
            ],
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Each probe is announced, so that one that crashes or hangs is recorded as broken."""
        wanted = (name for item in session.items for name in needs_of(item))
        for name in needs.unsettled(wanted) if session.items else ():
            self.send("probing", name=name)
            found = needs.settle(name, self.dut)
            self.send("probed", capability=files.plain(found))
            if found.outcome == "error" and not self._device_survived(found.evidence):
                self.send("unusable")
                pytest.exit("the device needs a new process")
        self.send("settled")  # so that other workers start while this one derives the fingerprint

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        suite, items = Settings.from_environment().suite, session.items
        is_wanted = self.brief.wants_fingerprint
        limits = allowances.fingerprint(allowances.current(suite)) if is_wanted else None
        gc.freeze()  # or each full collection walks all of torch
        self.send("ready", limits=limits)
        by_id = {check_id(item): item for item in items}
        for request in self.requests:
            self._run(by_id[request["check"]])
        return True

    def _run(self, item: pytest.Item) -> None:
        self.send("started", printed=printed_so_far())
        with warnings.catch_warnings():  # so that each check hears a warning anew
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        check, expect = item.stash[RESULT], item.stash.get(EXPECT, None)
        error = check.detail if check.status == "error" else check.further_failure
        self.send(
            "finished",
            check=files.plain(check),
            observed=publishable(expect.observed if expect else {}),
            printed=printed_so_far(),
            is_usable=not error or self._device_survived(error),
        )

    def _device_survived(self, error: str) -> bool:
        if is_out_of_memory(error):
            return False
        try:
            open_device(self.dut.vendor, self.dut.device.index)
        except DeviceUnavailableError:
            return False
        return True
