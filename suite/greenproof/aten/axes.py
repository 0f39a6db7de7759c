"""The axes that every op shares, and the call that a choice on each of them makes."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch

from greenproof.aten.case import Case
from greenproof.aten.covering import Covering, Row, Value
from greenproof.aten.entry import Entry
from greenproof.aten.operands import Operands, regimes_of
from greenproof.aten.shapes import Shapes
from greenproof.aten.upstream import Corner, corners_of
from greenproof.bounds import schema
from greenproof.ops.call import Call
from greenproof.ops.judge import HOST
from greenproof.ops.missing import is_refusal
from greenproof.sweeps.layouts import GUARD
from greenproof.sweeps.placement import Placement

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
I64, I32, BOOL = torch.int64, torch.int32, torch.bool

# For each number type of the table: the first operand's dtype, and the others' if that differs.
DTYPES: dict[str, list[tuple[torch.dtype, torch.dtype | None]]] = {
    "float32": [(F32, None)],
    "float16": [(F16, None)],
    "bfloat16": [(BF16, None)],
    "float64": [(torch.float64, None)],
    "int64": [(I64, None)],
    "int32": [(I32, None)],
    "small-int": [(torch.uint8, None), (torch.int8, None), (torch.int16, None)],
    "bool": [(BOOL, None)],
    "mixed": [
        *((F32, I64), (I64, F32), (I32, I64), (I64, I32), (F32, BOOL), (BOOL, F32), (BOOL, I64)),
        *((F32, F16), (F16, F32), (BF16, F32), (F16, BF16), (F16, I32), (torch.uint8, I32)),
    ],
}
LAYOUTS = ("contiguous", "transposed", "sliced", "packed", "broadcast", "channels-last", "chunks")
# Kernels often handle operands that all match, and miss one that differs.
WHICH = ("all", "first", "others")
_LEAST_RANKS: dict[object, int] = {"transposed": 2, "channels-last": 4}
_OF_THE_ELEMENTS = {"values", "layout", "laid out"}  # of which a degenerate shape has too few
_OF_THE_MEMORY = {"shape", "layout", "laid out", "form", "gradients"}


def _learners(call: Call, draw: Operands, which: str) -> list[int]:
    floats = [
        position
        for position, tensor in enumerate(call.tensors)
        if tensor.is_floating_point() and id(tensor) not in draw.host_ids | draw.constant_ids
    ]
    return {"none": [], "first": floats[:1], "others": floats[1:] or floats}.get(which, floats)


class Cases:
    """Of one op in one type: those outside its upstream corners, or those inside `corner`.

    In the op's main type, and in the full profile, every two values meet. In the others, each
    value is tried, and `_is_wanted` adds the pairs on which that type depends most.
    """

    def __init__(
        self,
        entry: Entry,
        type_name: str,
        seed: int,
        *,
        full: bool,
        lacking: set[torch.dtype],
        corner: Corner | None = None,
    ) -> None:
        pins = dict(corner.pins or {}) if corner else {}
        if "shape" in pins:
            entry = replace(entry, shapes=Shapes(tuple(pins["shape"])))
        self.entry, self._generator = entry, torch.Generator().manual_seed(seed)
        self._corner, self._corners = corner, corners_of(entry.name)
        dtypes = [pair for pair in DTYPES[type_name] if not lacking & set(pair)]
        regimes = list(regimes_of(dtypes[0][0]))
        if "finite" in entry.traits:
            regimes = [each for each in regimes if "NaN" not in each]
        shapes, self._lacking = entry.shapes, lacking
        rare = [*shapes.degenerate, *shapes.large, *(shapes.full if full else ())]
        rare += shapes.longest if full and type_name == entry.types[0] else ()
        learns = dtypes[0][0].is_floating_point and "forward" not in entry.traits
        self.axes: dict[str, Sequence[Any]] = {
            "types": dtypes,
            "shape": [*shapes.usual, *rare],
            "values": regimes[:1] if "structured" in entry.traits else regimes,
            "layout": LAYOUTS,
            "laid out": WHICH,
            "form": list(entry.forms),
            "gradients": ("none", *WHICH) if learns else ("none",),
            **{f"argument {name}": choices for name, choices in entry.choices.items()},
            **pins,
        }
        self._in_pairs, self._full = full or bool(corner) or type_name == entry.types[0], full
        self._is_half, self._is_mixed = type_name == "float16", type_name == "mixed"
        self.covering = Covering(
            {axis: len(values) for axis, values in self.axes.items()},
            self._is_wanted,
            [("shape", index) for index in range(len(shapes.usual), len(self.axes["shape"]))],
            Random(seed),
        )

    def _is_wanted(self, *values: Value) -> bool:
        pair, shapes = {axis: self.axes[axis][index] for axis, index in values}, self.entry.shapes
        shape = pair.get("shape", shapes.usual[0])
        if "shape" in pair and len(shape) < _LEAST_RANKS.get(pair.get("layout"), 0):
            return False
        if shape in shapes.degenerate:
            return self._in_pairs and not pair.keys() & _OF_THE_ELEMENTS
        if shape not in shapes.usual:
            is_an_argument = any(axis.startswith("argument") for axis in pair)
            return self._full and shape in shapes.large and (is_an_argument or "layout" in pair)
        if (
            len(self.axes["types"]) > 1
            and "types" in pair
            and pair.keys() - _OF_THE_MEMORY != {"types"}
        ):
            return self._in_pairs or not (self._is_mixed and "values" in pair)
        if pair.keys() == {"layout", "laid out"}:
            # 16-bit kernels load several elements at once, and so depend most on alignment.
            return self._in_pairs or self._is_half or pair["laid out"] == "all"
        return self._in_pairs

    def _call(self, draw: Operands, form: str) -> Call:
        op, plain = self.entry.forms[form], self.entry.op
        declared = [each for each in plain._schema.arguments if each.name in draw.chosen]
        named = {each.name: draw[each.name] for each in declared}
        keywords = {each.name: named[each.name] for each in declared if each.kwarg_only}
        call = Call(plain, tuple(schema.unbind(plain, schema.bind(plain, (), named))[0]), keywords)
        if form != "out":
            return replace(call, op=op)
        outputs = call.map_once(torch.clone, HOST).run()
        stale = (torch.full(each.shape, GUARD).to(each.dtype) for each in outputs)
        keywords = {k: v for k, v in keywords.items() if k in schema.bind(op, (), {})}
        return Call(
            op, call.args, keywords | dict(zip(schema.written_names(op), stale, strict=False))
        )

    def _build(self, picked: dict[str, Any]) -> Case | None:
        arguments = {name: picked[f"argument {name}"] for name in self.entry.choices}
        (dtype, other), layout = picked["types"], picked["layout"]
        draw = Operands(picked["shape"], picked["values"], self._generator, dtype)
        draw.other_dtype, draw.chosen = other, arguments
        call = self._call(draw, picked["form"])
        is_on_host = [id(tensor) in draw.host_ids for tensor in call.read]
        if (is_on_host and all(is_on_host)) or draw.host_ids.intersection(map(id, call.written)):
            return None  # it would run on the host
        layouts = {"first": (layout, "contiguous"), "others": ("contiguous", layout)}.get(
            picked["laid out"], (layout,)
        )
        traits = self.entry.traits
        placement = Placement(
            call,
            draw,
            layouts,
            is_structured="structured" in traits,
            is_aligned="aligned" in traits,
        )
        is_usual = draw.shape in self.entry.shapes.usual and call.tensors
        if is_usual and layout != "contiguous" and not placement.has_a_layout:
            return None
        if not is_usual and draw.shape and call.tensors and not any(t.ndim for t in call.tensors):
            return None  # the shape was not used
        # Dense, since torch's own kernels are not safe in every layout.
        trial = placement.on_host.map_once(
            lambda t: t.clone(memory_format=torch.contiguous_format), HOST
        )
        try:
            outputs = trial.run()
        except Exception as error:
            if not is_refusal(error) or "implemented" not in str(error):
                raise
            outputs = []  # the host lacks this kernel, and the device may have it
        if [t.shape for t in trial.tensors] != [t.shape for t in call.tensors]:
            return None  # an output was resized
        dtypes = {t.dtype for t in trial.tensors + outputs}
        if dtypes & self._lacking:
            return None
        can_learn = picked["form"] == "plain" and "NaN" not in draw.regime
        can_learn &= any(t.is_floating_point() for t in outputs)
        learners = _learners(call, draw, picked["gradients"]) if can_learn else []
        case = Case(placement, draw, layouts, learners, "aligned" in traits)
        if self._corner:
            return case if self._corner.holds(case) else None
        return None if any(corner.holds(case) for corner in self._corners) else case

    def build(self, row: Row) -> Case | None:
        """None for a combination that the op does not take, which the host's own op tells."""
        try:
            return self._build({axis: self.axes[axis][index] for axis, index in row.items()})
        except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
            return None
