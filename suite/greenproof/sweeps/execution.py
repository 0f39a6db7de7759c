"""Runs a sweep's case on the device, and judges what it did to every buffer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from greenproof.numerics.measure import Measurement, same_bits
from greenproof.ops.call import Call, output_mask_position
from greenproof.ops.judge import HOST, Evidence, judge
from greenproof.sweeps.axes import OpCase
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.layouts import CONTIGUOUS, LAYOUTS, Layout
from greenproof.sweeps.table import Row


@dataclass(frozen=True)
class _Operand:
    layout: Layout
    shape: tuple[int, ...]
    buffer: Tensor  # on the host, never written
    written: bool

    def view(self, buffer: Tensor) -> Tensor:
        return self.layout.view(buffer, self.shape)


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


def _operands(row: Row, case: OpCase, call: Call, draw: Draw) -> dict[int, _Operand]:
    written = {id(tensor) for tensor in call.written}
    # What the op writes to goes first, so that it is the operand that a sweep singles out.
    tensors = sorted(call.tensors, key=lambda tensor: id(tensor) not in written)
    operands: dict[int, _Operand] = {}
    for tensor in tensors:
        if id(tensor) in operands or id(tensor) in draw.mirrors:
            continue
        name = case.layouts[min(len(operands), len(case.layouts) - 1)]
        layout, is_written = LAYOUTS[name], id(tensor) in written
        cannot_repeat_rows = name == "broadcast" and (is_written or "structured" in row.traits)
        if cannot_repeat_rows or tensor.ndim < layout.least_dims or id(tensor) in draw.dense_ids:
            layout = CONTIGUOUS
        operands[id(tensor)] = _Operand(
            layout, tuple(tensor.shape), layout.buffer(tensor), is_written
        )
    return operands


def _placed(
    call: Call,
    draw: Draw,
    operands: dict[int, _Operand],
    buffers: dict[int, Tensor],
    on: torch.device,
) -> Call:
    views = {key: operand.view(buffers[key]) for key, operand in operands.items()}
    views |= {key: views[id(source)].mT for key, source in draw.mirrors.items()}
    return call.map(lambda tensor: views[id(tensor)], on)


def _dirty_the_allocator(operands: Iterable[_Operand], device: torch.device) -> None:
    """Leave NaN in freed blocks of the sizes in play, for a kernel that assumes they are clean."""
    sizes = {operand.buffer.numel() for operand in operands} | {1, 1024}
    dirty_blocks = [torch.full((size,), math.nan).to(device) for size in sizes]
    del dirty_blocks


def _damage(operand: _Operand, after: Tensor) -> str | None:
    if not operand.written:
        return None if same_bits(after, operand.buffer) else "changed an input"
    restored = after.clone()
    operand.view(restored).copy_(operand.view(operand.buffer))
    return None if same_bits(restored, operand.buffer) else "wrote outside its output"


def run_case(row: Row, case: OpCase, device: torch.device, generator: torch.Generator) -> Evidence:
    draw = Draw(case.shape, case.regime, generator, case.dtype)
    call = build_call(row, case, draw)
    operands = _operands(row, case, call, draw)
    before = _placed(call, draw, operands, {key: o.buffer for key, o in operands.items()}, HOST)
    if case.used_allocator:
        _dirty_the_allocator(operands.values(), device)

    buffers: dict[int, Tensor] = {}
    accepted: list[Tensor] = []
    for attempt in range(case.repeats):
        if not attempt or before.written:
            buffers = {key: o.buffer.to(device, copy=True) for key, o in operands.items()}
            placed = _placed(call, draw, operands, buffers, device)
        results = placed.run()
        if any(r.device.type != device.type for r in results) and row.name != "_local_scalar_dense":
            return Evidence(before, Measurement(math.inf, 1, f"{before} left the device"))
        if before.written:  # through the buffer, in case the op wrote to a temporary copy
            after = {key: buffer.cpu() for key, buffer in buffers.items()}
            outputs = _placed(call, draw, operands, after, HOST).written
        else:
            outputs = [result.cpu() for result in results]
        if not attempt or not all(map(same_bits, outputs, accepted)):
            evidence = judge(before, outputs, may_flush=case.regime != "subnormal")
            if not evidence.measurement.within:
                return replace(evidence, repeats=attempt + 1)
            accepted = outputs

    for key, operand in operands.items():
        if fault := _damage(operand, buffers[key].cpu()):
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
