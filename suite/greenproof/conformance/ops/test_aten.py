"""Every op of the table in each of its types; and in the full profile, vast outputs and more."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import pytest
import torch

from greenproof.capture.recorder import Recorder
from greenproof.conformance import needs as needed
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import cell, full, needs, op, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.diagnose.missing import Missing, is_refusal
from greenproof.limits import schema
from greenproof.numerics import tf32
from greenproof.support.settings import Settings
from greenproof.sweeps.ops import repeated, vast
from greenproof.sweeps.ops.axes import DTYPES, Cases
from greenproof.sweeps.ops.entry import Entry
from greenproof.sweeps.ops.table import ENTRIES, FAMILIES
from greenproof.sweeps.ops.upstream import CORNERS, Corner
from greenproof.sweeps.runner import Sweep

OPTIONAL_TYPES = ("float64", "float16", "bfloat16", "float8", "complex64")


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
    if not hasattr(torch.ops.aten, entry.packet):
        raise Missing(NotImplementedError("this torch predates it"), op=entry.base_name)
    lacking = {DTYPES[t][0][0] for t in OPTIONAL_TYPES if needed.settle(t, dut).is_lacking}
    if schema.has_tag(entry.op, "nondeterministic_seeded"):  # seeding every backend takes a while
        torch.manual_seed(seed + 1)  # or its draws would follow those of the operands
    with tf32.switched_off(dut.vendor):
        cases = Cases(entry, name, seed, full=full, lacking=lacking, corner=corner)
        return cases.sweep(Recorder(device, dut.vendor))


def needs_of(entry: Entry, type_name: str) -> list[str]:
    return sorted(({type_name} & {*OPTIONAL_TYPES}) | entry.needs)


def ops_and_types() -> Iterator[Any]:
    for entry in ENTRIES.values():
        for name in entry.types:
            is_needed = name == entry.types[0] and "optional" not in entry.traits
            marks = [requirement("6.1" if is_needed else "6.2"), op(entry.base_name)]
            marks += [cell(family=entry.family, type=name), needs(*needs_of(entry, name))]
            yield pytest.param(entry, name, id=f"{entry.name}-{name}", marks=marks)


@pytest.mark.parametrize(("entry", "name"), list(ops_and_types()))
def test_accuracy(expect: Expect, dut: DeviceUnderTest, seed: int, entry: Entry, name: str) -> None:
    is_full = Settings.from_environment().profile == "full"
    expect.sweep_is_right(swept(entry, name, dut, dut.device, seed, full=is_full))


def corners() -> Iterator[Any]:
    for corner in CORNERS:
        for entry in map(ENTRIES.__getitem__, corner.entries.split() if corner.pins else ()):
            marks = [op(entry.base_name), needs(*needs_of(entry, corner.type))]
            yield pytest.param(entry, corner, id=f"{entry.name}-{corner.name}", marks=marks)


@requirement("6.5")
@pytest.mark.parametrize(("entry", "corner"), list(corners()))
def test_upstream(
    expect: Expect, dut: DeviceUnderTest, seed: int, entry: Entry, corner: Corner
) -> None:
    expect.sweep_is_right(swept(entry, corner.type, dut, dut.device, seed, corner=corner))


def vast_outputs() -> Iterator[Any]:
    for name in vast.CALLS:
        yield pytest.param(name, "float32", id=name, marks=op(name))
        for each in () if name in vast.LONG_SUMS else ("float16", "bfloat16"):
            yield pytest.param(name, each, marks=[op(name), needs(each)])


@full
@requirement("6.3")
@needs("memory")
@pytest.mark.parametrize(("name", "type_name"), list(vast_outputs()))
def test_vast(expect: Expect, dut: DeviceUnderTest, seed: int, name: str, type_name: str) -> None:
    try:
        with tf32.switched_off(dut.vendor):
            expect.within(vast.measure(name, getattr(torch, type_name), dut.device, seed))
    except Exception as error:
        raise Missing(error, op=name) if is_refusal(error) else error from None
    finally:
        dut.vendor.empty_cache()


def repeated_ops() -> Iterator[Any]:
    for name, each in product(repeated.SHAPES, ("float32", "bfloat16")):
        marks = [op(ENTRIES[name].base_name), needs(*needs_of(ENTRIES[name], each))]
        yield pytest.param(name, each, marks=marks)


@full
@requirement("6.6")
@pytest.mark.parametrize(("name", "type_name"), list(repeated_ops()))
def test_repeated(
    expect: Expect, dut: DeviceUnderTest, seed: int, name: str, type_name: str
) -> None:
    with tf32.switched_off(dut.vendor):
        expect.sweep_is_right(repeated.sweep(name, type_name, dut.recorder, seed))


@full
@requirement("6.4")
@needs("second-device")
@pytest.mark.parametrize("family", FAMILIES, ids=[each.name for each in FAMILIES])
def test_second_device(expect: Expect, dut: DeviceUnderTest, seed: int, family: Any) -> None:
    """The first stays the current one, as in a model that is split over both."""
    other = dut.vendor.device(0 if dut.device.index else 1)
    for entry in family.entries:
        if not any(needed.settle(n, dut).is_lacking for n in needs_of(entry, entry.types[0])):
            with suppress(Missing):  # which the op's own check reports
                expect.sweep_is_right(swept(entry, entry.types[0], dut, other, seed))
