"""Which collectives count as repeats, in a group of one."""

import pytest
import torch
from torch import distributed

from greenproof.records import shadows


@pytest.fixture(autouse=True)
def _group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_another_layout_or_size_is_no_repeat(shadowed):
    def work():
        for x in torch.ones(4), torch.ones(4), torch.ones(4, 3)[:, 0]:
            distributed.all_reduce(x)
        for size in 8, 8, 16:
            distributed.all_to_all_single(torch.zeros(size), torch.ones(size))

    record = shadowed(work).result
    counts = {op.name: (op.judged, op.repeats) for op in record.ops}
    assert (counts["all_reduce"], counts["all_to_all"]) == ((1, 1), (2, 1))
    assert ["new layout" in gap.reason for gap in shadows.gaps(record)] == [True]
    shadowed(work, every_call=True).check()
