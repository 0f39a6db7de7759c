"""Copies between host and device, on which every other check depends."""

import math

import pytest
import torch

from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import full, limit, op, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.sweeps.layouts import LAYOUTS, OF_MATRICES

pytestmark = [requirement("1.1"), op("copy"), limit(None)]

SHAPES = [(1, 1), (3, 5), (2, 19, 67), (257, 33), (2, 65537)]
DTYPES = {"float32": torch.float32, "int64": torch.int64, "int32": torch.int32, "bool": torch.bool}


def values(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> torch.Tensor:
    random = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=random) * 10.0 ** (seed % 41 - 20)
    low, high = (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(low, high, shape, generator=random).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
def test_round_trip(expect: Expect, device: torch.device, seed: int, dtype: torch.dtype) -> None:
    for shape in SHAPES:
        for name in (*OF_MATRICES, "channels-last"):
            layout = LAYOUTS[name]
            buffer = layout.buffer(values(shape, dtype, seed))
            sent = layout.view(buffer, shape)
            arrived = {
                "an upload": sent.to(device).cpu(),
                "a download": layout.view(buffer.to(device), shape).cpu(),
                "copy_ to the device": torch.zeros_like(sent).to(device).copy_(sent).cpu(),
            }
            expect.same_bits(f"{name} {list(shape)}", arrived, dict.fromkeys(arrived, sent))


@full
def test_large_round_trip(expect: Expect, device: torch.device, seed: int) -> None:
    sent = values((2**25 + 3,), torch.float32, seed)
    expect.same_bits("128 MiB", {"the copy": sent.to(device, copy=True).cpu()}, {"the copy": sent})


def keep_busy(device: torch.device) -> torch.Tensor:
    """Queue some work, so that the next copy has to wait its turn."""
    square = torch.zeros(256, 256).to(device)
    for _ in range(4):
        square = square @ square
    return square


def test_upload_outlives_its_source(expect: Expect, dut: DeviceUnderTest, seed: int) -> None:
    for shape in SHAPES:
        sent = values(shape, torch.float32, seed)
        busy = keep_busy(dut.device)
        arrived = sent.clone().to(dut.device, non_blocking=True)
        dirty_blocks = [torch.full(shape, math.nan) for _ in range(4)]  # takes the freed memory
        dut.synchronize()
        expect.same_bits("a non-blocking upload", {"its copy": arrived}, {"its copy": sent})
        del busy, dirty_blocks


def test_download_lands_before_synchronize_returns(
    expect: Expect, dut: DeviceUnderTest, seed: int
) -> None:
    for shape in SHAPES:
        sent = values(shape, torch.float32, seed)
        source, busy = sent.to(dut.device), keep_busy(dut.device)
        arrived = source.to("cpu", non_blocking=True)
        dut.synchronize()
        expect.same_bits("a non-blocking download", {"its copy": arrived}, {"its copy": sent})
        del busy
