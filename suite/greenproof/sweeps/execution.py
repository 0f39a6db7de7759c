"""Runs a sweep's case on the device, and judges what it did to every buffer."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from greenproof.numerics.measure import Measurement, same_bits
from greenproof.ops.call import Call, output_mask_position
from greenproof.ops.judge import HOST, Evidence, judge
from greenproof.sweeps.axes import OpCase
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.placement import Placement
from greenproof.sweeps.table import Row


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


def run_case(row: Row, case: OpCase, device: torch.device, generator: torch.Generator) -> Evidence:
    draw = Draw(case.shape, case.regime, generator, case.dtype)
    call = build_call(row, case, draw)
    placement = Placement(call, draw, case.layouts, is_structured="structured" in row.traits)
    before = placement.on_host
    if case.used_allocator:
        _dirty_the_allocator(placement.buffers, device)

    buffers: list[Tensor] = []
    accepted: list[Tensor] = []
    for attempt in range(case.repeats):
        if not attempt or before.written:
            buffers = placement.upload(device)
            placed = placement.call_on(buffers, device)
        results = placed.run()
        if any(r.device.type != device.type for r in results) and row.name != "_local_scalar_dense":
            return Evidence(before, Measurement(math.inf, 1, f"{before} left the device"))
        if before.written:  # through the buffer, in case the op wrote to a temporary copy
            outputs = placement.call_on([each.cpu() for each in buffers], HOST).written
        else:
            outputs = [result.cpu() for result in results]
        if not attempt or not all(map(same_bits, outputs, accepted)):
            evidence = judge(before, outputs, may_flush=case.regime != "subnormal")
            if not evidence.measurement.within:
                return replace(evidence, repeats=attempt + 1)
            accepted = outputs

    if fault := placement.damage([each.cpu() for each in buffers]):
        return Evidence(before, Measurement(math.inf, 1, f"{before} {fault}"))
    return evidence


def sweep(row: Row, cases: Iterable[OpCase], device: torch.device, seed: int) -> Evidence:
    """The first case outside its limit, or else the one closest to it."""
    generator = torch.Generator().manual_seed(seed)
    closest: Evidence | None = None
    for case in cases:
        evidence = run_case(row, case, device, generator)
        if closest is None or evidence.measurement.share > closest.measurement.share:
            inputs = "standard normal" if case.regime == "normal" else case.regime
            call = f", call {evidence.repeats}" if evidence.repeats > 1 else ""
            detail = f"{evidence.measurement.detail} (inputs: {inputs}{call})"
            closest = replace(evidence, measurement=replace(evidence.measurement, detail=detail))
        if not closest.measurement.within:
            return closest
    if closest is None:
        raise ValueError(f"the sweep of {row.name} has no cases")
    return Evidence(closest.call, closest.measurement)
