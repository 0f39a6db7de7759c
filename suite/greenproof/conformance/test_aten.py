"""Every op of the table in each of its types; and in the full profile, vast outputs and more."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pytest
import torch

from greenproof.aten import vast
from greenproof.aten.axes import Cases
from greenproof.aten.entry import Entry
from greenproof.aten.sweep import Sweep
from greenproof.aten.table import ENTRIES, FAMILIES
from greenproof.aten.upstream import CORNERS, Corner
from greenproof.conformance import needs as needed
from greenproof.conformance.expect import Expect, Miss
from greenproof.conformance.marks import cell, full, needs, op, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.numerics import tf32
from greenproof.ops.assessment import VACUOUS
from greenproof.ops.missing import Missing, is_refusal
from greenproof.support.settings import Settings

OPTIONAL_TYPES = ("float64", "float16", "bfloat16")


def conclude(expect: Expect, sweep: Sweep) -> None:
    """A wrong result comes first, since an error or a refusal must not hide it."""
    # In some value ranges, most limits say nothing. That matters if no other case was judged.
    gaps = (each for each in sweep.not_judged if each[1] != VACUOUS or each[0] not in sweep.judged)
    expect.observe(not_judged=[f"{name} ({why})" for name, why in gaps])
    if sweep.worst and sweep.worst.evidence:
        with suppress(Miss):  # `expect` keeps it
            expect.no_worse_than_imprecise(sweep.worst.status, sweep.worst.evidence)
    if sweep.error:
        raise sweep.error
    if not (sweep.is_judged or expect.miss):
        reasons = "; ".join(sorted(f"{name}: {why}" for name, why in sweep.not_judged))
        raise RuntimeError(f"none of its {sweep.count} cases could be judged ({reasons})")


def swept(
    entry: Entry,
    name: str,
    dut: DeviceUnderTest,
    device: torch.device,
    seed: int,
    *,
    full: bool = False,
    corner: Corner | None = None,
) -> Sweep:
    lacking = {getattr(torch, t) for t in OPTIONAL_TYPES if needed.settle(t, dut).is_lacking}
    torch.manual_seed(seed)  # for the random ops
    with tf32.switched_off(dut.vendor):
        cases = Cases(entry, name, seed, full=full, lacking=lacking, corner=corner)
        return Sweep(cases, device, dut.vendor, full).run()


def ops_and_types() -> Iterator[Any]:
    for entry in ENTRIES.values():
        for name in entry.types:
            is_needed = name == entry.types[0] and "optional" not in entry.traits
            marks = [requirement("6.1" if is_needed else "6.2"), op(entry.base_name)]
            marks += [cell(family=entry.family, type=name), needs(*{name} & {*OPTIONAL_TYPES})]
            yield pytest.param(entry, name, id=f"{entry.name}-{name}", marks=marks)


@pytest.mark.parametrize(("entry", "name"), list(ops_and_types()))
def test_accuracy(expect: Expect, dut: DeviceUnderTest, seed: int, entry: Entry, name: str) -> None:
    is_full = Settings.from_environment().profile == "full"
    conclude(expect, swept(entry, name, dut, dut.device, seed, full=is_full))


def corners() -> Iterator[Any]:
    for corner in CORNERS:
        for entry in map(ENTRIES.__getitem__, corner.entries.split() if corner.pins else ()):
            marks = [op(entry.base_name), needs(*{corner.type} & {*OPTIONAL_TYPES})]
            yield pytest.param(entry, corner, id=f"{entry.name}-{corner.name}", marks=marks)


@requirement("6.5")
@pytest.mark.parametrize(("entry", "corner"), list(corners()))
def test_upstream(
    expect: Expect, dut: DeviceUnderTest, seed: int, entry: Entry, corner: Corner
) -> None:
    conclude(expect, swept(entry, corner.type, dut, dut.device, seed, corner=corner))


@full
@requirement("6.3")
@needs("memory")
@pytest.mark.parametrize("name", [pytest.param(name, marks=op(name)) for name in vast.CALLS])
def test_vast(expect: Expect, dut: DeviceUnderTest, seed: int, name: str) -> None:
    try:
        with tf32.switched_off(dut.vendor):
            expect.within(vast.measure(name, dut.device, seed))
    except Exception as error:
        raise Missing(error, op=name) if is_refusal(error) else error from None
    finally:
        dut.vendor.empty_cache()


@full
@requirement("6.4")
@needs("second-device")
@pytest.mark.parametrize("family", FAMILIES, ids=[each.name for each in FAMILIES])
def test_second_device(expect: Expect, dut: DeviceUnderTest, seed: int, family: Any) -> None:
    """The first stays the current one, as in a model that is split over both."""
    other = dut.vendor.device(0 if dut.device.index else 1)
    for entry in family.entries:
        sweep = swept(entry, entry.types[0], dut, other, seed)
        with suppress(Missing):  # which the op's own check reports
            conclude(expect, sweep)
