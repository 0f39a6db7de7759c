"""Collectives in a group of one."""

from unittest import mock

import pytest
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.judge import Judgement, judge
from greenproof.records import shadows
from greenproof.shadow.collectives import watcher


@pytest.fixture(autouse=True)
def _group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_another_layout_or_size_is_no_repeat(shadowed):
    def work():
        for x in *[torch.ones(4)] * 5, torch.ones(4, 3)[:, 0]:
            distributed.all_reduce(x)
        for size in *[8] * 5, 16:
            distributed.all_to_all_single(torch.zeros(size), torch.ones(size))

    record = shadowed(work).result
    counts = {op.name: (op.judged, op.repeats) for op in record.ops}
    assert (counts["all_reduce"], counts["all_to_all"]) == ((4, 1), (5, 1))
    assert ["new layout" in gap.reason for gap in shadows.gaps(record)] == [True]
    shadowed(work, every_call=True).check()


def test_the_calls_that_are_judged_do_not_depend_on_their_values(shadowed):
    """Or ranks that get different results would wait for each other's samples."""

    def judged(value):
        seen = shadowed(lambda: [distributed.all_reduce(torch.full([4], value)) for _ in range(9)])
        return {op.name: op.judged for op in seen.result.ops}["all_reduce"]

    assert judged(0.0) == judged(1.0) == 5


def test_one_strided_layout_vouches_for_no_other(shadowed):
    def work():
        for x in *[torch.ones(2, 2).T] * 4, torch.ones(4, 3)[:, 0]:
            distributed.all_reduce(x)

    assert ["new layout" in gap.reason for gap in shadows.gaps(shadowed(work).result)] == [True]


class _WritesDuringZerosLike(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.zeros_like.default and args[0].dtype == torch.float32:
            args[0].add_(1)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("half", "status"), [(0, "right"), (1, "wrong")])
def test_a_pending_collective_excuses_a_change_to_its_own_output_alone(
    shadowed, monkeypatch, half, status
):
    slow = mock.Mock(**{"is_completed.return_value": False})
    monkeypatch.setattr(distributed.Work, "unbox", lambda _: slow)

    def work():
        halves = torch.ones(2, 4)
        distributed.all_reduce(halves[0], async_op=True).wait()
        torch.zeros_like(halves[half])

    with _WritesDuringZerosLike():
        record = shadowed(work).result
    assert {op.name: op.status for op in record.ops}["zeros_like"] == status


def test_one_unjudged_tensor_leaves_a_gap(shadowed, monkeypatch):
    def fails_on_the_longer(recording, policy):
        if len(recording.outputs[0]) > 4:
            return Judgement(recording, "unjudged", reason="no limit")
        return judge(recording, policy)

    def work():
        with pytest.warns(FutureWarning):
            distributed.all_reduce_coalesced([torch.ones(4), torch.ones(5)])

    shadowed(work).check()
    monkeypatch.setattr(watcher, "judge", fails_on_the_longer)
    assert [gap.reason for gap in shadows.gaps(shadowed(work).result)] == ["1 of 1 call: no limit"]
