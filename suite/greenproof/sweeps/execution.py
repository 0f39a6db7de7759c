"""Runs a sweep's case on the device, and judges what it did to every buffer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from greenproof.numerics.measure import Measurement, same_bits
from greenproof.ops import missing
from greenproof.ops.call import Call, output_mask_position
from greenproof.ops.judge import HOST, Evidence, judge
from greenproof.sweeps.axes import OpCase
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.placement import Placement
from greenproof.sweeps.table import Row
from greenproof.sweeps.transport import Transport, is_alive


def build_call(row: Row, case: OpCase, draw: Draw) -> Call:
    *args, last = case.build(draw)
    args, kwargs = (args, last) if isinstance(last, dict) else ([*args, last], {})
    if case.output_mask and (position := output_mask_position(row.op)):
        args[position] = case.output_mask
    lists = tuple(list(each) if isinstance(each, tuple) else each for each in args)
    call = Call(row.inplace_op if case.form == "inplace" else row.op, lists, kwargs)
    if case.form != "out":
        return call
    packet = row.op.overloadpacket
    out_op = getattr(packet, f"{row.op._overloadname}_out", None) or packet.out
    stale = torch.full_like(call.map(torch.clone, HOST).run()[0], math.nan)
    return Call(out_op, lists, kwargs | {"out": stale})


def _dirty_the_allocator(buffers: Iterable[Tensor], device: torch.device) -> None:
    """Leave NaN in freed blocks of the sizes in play, for a kernel that assumes they are clean."""
    sizes = {buffer.numel() for buffer in buffers} | {1, 1024}
    dirty_blocks = [torch.full((size,), math.nan).to(device) for size in sizes]
    del dirty_blocks


def _run(row: Row, case: OpCase, moved: Transport) -> Evidence:
    placement, device, before = moved.placement, moved.device, moved.placement.on_host
    if case.used_allocator:
        _dirty_the_allocator(placement.buffers, device)

    accepted: list[Tensor] = []
    worst: Evidence | None = None
    for attempt in range(case.repeats):
        if not attempt or before.written:
            buffers = moved.buffers = placement.upload(device)
            placed = placement.call_on(buffers, device)
            moved.written = placed.written
        results = moved.results = placed.run()
        if any(r.device.type != device.type for r in results) and row.name != "_local_scalar_dense":
            return Evidence(before, Measurement(math.inf, 1, f"{before} left the device"))
        # No step is ended first. That would save XLA compiles, and hide a fault of its cache.
        if before.written:  # through the buffer, in case the op wrote to a temporary copy
            outputs = placement.call_on([each.cpu() for each in buffers], HOST).written
        else:
            outputs = [result.cpu() for result in results]
        if not attempt or not all(map(same_bits, outputs, accepted)):
            evidence = judge(before, outputs, may_flush=case.regime != "subnormal")
            if worst is None or evidence.measurement.share > worst.measurement.share:
                worst = replace(evidence, repeats=attempt + 1)
            if worst.measurement.share == math.inf:
                return worst
            accepted = outputs

    if fault := placement.damage([each.cpu() for each in buffers]):
        return Evidence(before, Measurement(math.inf, 1, f"{before} {fault}"))
    assert worst
    return worst


def run_case(row: Row, case: OpCase, device: torch.device, generator: torch.Generator) -> Evidence:
    """Raises `Raised` if the device gives an error."""
    draw = Draw(case.shape, case.regime, generator, case.dtype)
    call = build_call(row, case, draw)
    placement = Placement(call, draw, case.layouts, is_structured="structured" in row.traits)
    moved = Transport(placement, device)
    try:
        evidence = _run(row, case, moved)
    except Exception as error:
        raise missing.raised(error, placement.on_host, moved.culprit(error)) from error
    inputs = "standard normal" if case.regime == "normal" else case.regime
    number = f", call {evidence.repeats}" if evidence.repeats > 1 else ""
    detail = f"{evidence.measurement.detail} (inputs: {inputs}{number})"
    evidence = replace(evidence, measurement=replace(evidence.measurement, detail=detail))
    return evidence if evidence.measurement.within else moved.blamed(evidence)


def sweep(row: Row, cases: Iterable[OpCase], device: torch.device, seed: int) -> Iterator[Evidence]:
    """An error is raised after the last case, lest it hide a wrong result."""
    generator = torch.Generator().manual_seed(seed)
    errors: list[missing.Raised] = []
    for case in cases:
        try:
            yield run_case(row, case, device, generator)
        except missing.Raised as error:
            if not is_alive(device):
                raise
            errors.append(error.without_frames())
    if errors:
        raise missing.worst(errors)
