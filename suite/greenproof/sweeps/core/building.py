"""The cases of the core's table, from their descriptions."""

import math
from collections.abc import Iterable, Iterator

import torch

from greenproof.capture.call import HOST, Call, output_mask_position
from greenproof.limits.schema import tensors_in
from greenproof.sweeps.case import Case
from greenproof.sweeps.core.axes import Recipe
from greenproof.sweeps.core.table import Row
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.placement import Placement


def build_call(row: Row, recipe: Recipe, draw: Draw) -> Call:
    *args, last = recipe.build(draw)
    args, kwargs = (args, last) if isinstance(last, dict) else ([*args, last], {})
    if recipe.output_mask and (position := output_mask_position(row.op)):
        args[position] = recipe.output_mask
    lists = tuple(list(each) if isinstance(each, tuple) else each for each in args)
    call = Call(row.inplace_op if recipe.form == "inplace" else row.op, lists, kwargs)
    if recipe.form != "out":
        return call
    packet = row.op.overloadpacket
    out_op = getattr(packet, f"{row.op._overloadname}_out", None) or packet.out
    stale = torch.full_like(tensors_in(call.map(torch.clone, HOST).run())[0], math.nan)
    return Call(out_op, lists, kwargs | {"out": stale})


def cases(row: Row, recipes: Iterable[Recipe], seed: int) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(seed)
    for recipe in recipes:
        draw = Draw(recipe.shape, recipe.regime, generator, recipe.dtype)
        call, is_structured = build_call(row, recipe, draw), "structured" in row.traits
        placement = Placement(call, draw, recipe.layouts, is_structured=is_structured)
        yield Case(placement, draw, recipe.repeats, recipe.used_allocator)
