"""A recording keeps what a kernel may choose its path by."""

import random

import pytest
import torch

from greenfit.devices import Vendor
from greenproof.capture import copies
from greenproof.capture.call import Call
from greenproof.capture.recorder import Recorder

aten = torch.ops.aten


@pytest.mark.parametrize("seed", range(30))
def test_a_copy_keeps_values_order_gaps_and_alignment(seed):
    draw = random.Random(seed)
    x = torch.randn(7, 90, 5).permute(draw.sample(range(3), 3))
    x = x[tuple(slice(draw.randrange(3), None, draw.randint(1, 2)) for _ in range(3))]
    x = x[:, :1].expand(-1, 4, -1) if draw.random() < 0.3 else x
    copy = copies.laid_out(x, x)
    assert torch.equal(copy, x)
    assert copy.is_contiguous() == x.is_contiguous()
    assert sorted(range(3), key=copy.stride) == sorted(range(3), key=x.stride)
    assert [s % 64 for s in (*copy.stride(), copy.storage_offset())] == [
        s % 64 for s in (*x.stride(), x.storage_offset())
    ]


def test_operands_that_share_memory_still_do(recorder):
    a, b, _ = torch.randn(5, 24).chunk(3, 1)
    x, y = recorder.record(Call(aten.mul.Tensor, (a, b)))[1].call.tensors
    assert copies.storage_key(x) == copies.storage_key(y) != copies.storage_key(a)
    assert (x.equal(a), y.equal(b), y.stride(), y.storage_offset()) == (True, True, (24, 1), 8)


class Tracing(Vendor):
    device_type = "cpu"

    def end_step(self, device):
        pass


@pytest.mark.parametrize(
    ("op", "position", "expected"),
    [
        (aten.copy.default, 0, None),
        (aten.copy.default, 1, "changed its input 1"),
        (aten.mul.Tensor, 0, "changed its input 0"),
    ],
)
def test_a_tracing_runtime_may_reuse_only_the_target_of_a_copy(op, position, expected):
    recorder = Recorder(torch.device("cpu"), Tracing())
    call = Call(op, (torch.ones(3), torch.full((3,), 2.0)))
    before, (result,) = recorder.before(call), call.run()
    call.args[position].add_(1)
    assert recorder.after(call, before, result).side_effect == expected


def test_an_op_that_reads_only_a_shape_may_not_change_the_values(recorder):
    call = Call(aten.zeros_like.default, (torch.ones(3),))
    before = recorder.before(call)
    assert recorder.after(call, before, call.args[0].zero_()).side_effect == "changed its input 0"


def test_operands_that_the_host_cannot_hold_are_not_downloaded(recorder):
    with pytest.raises(MemoryError):
        recorder.before(Call(aten.sum.default, (torch.ones(1).expand(2**45),)))
