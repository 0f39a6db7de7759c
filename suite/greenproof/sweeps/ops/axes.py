"""The axes that every op shares, and which of their values must meet."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any

import torch

from greenproof.capture.recorder import Recorder
from greenproof.judge import DEFAULT
from greenproof.records.kept_calls import LEAST_SAMPLE
from greenproof.sweeps import layouts
from greenproof.sweeps.case import Case
from greenproof.sweeps.draws import Shape
from greenproof.sweeps.ops import building
from greenproof.sweeps.ops.covering import Choice, Covering, Pair, Value
from greenproof.sweeps.ops.entry import Entry
from greenproof.sweeps.ops.operands import regimes_of
from greenproof.sweeps.ops.shapes import Shapes
from greenproof.sweeps.ops.table import SWEPT
from greenproof.sweeps.ops.upstream import Corner, corners_of
from greenproof.sweeps.runner import Sweep

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
I64, I32, BOOL = torch.int64, torch.int32, torch.bool

# For each number type of the table: the first operand's dtype, and the others' if that differs.
DTYPES: dict[str, list[tuple[torch.dtype, torch.dtype | None]]] = {
    "float32": [(F32, None)],
    "float16": [(F16, None)],
    "bfloat16": [(BF16, None)],
    "float64": [(torch.float64, None)],
    "float8": [(torch.float8_e4m3fn, None), (torch.float8_e5m2, None)],
    "complex64": [(torch.complex64, None), (torch.complex64, F32)],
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
# Each of these meets every shape (in the quick profile, those of three axes or more), and
# stands for any or all of the operands.
_FURTHER_LAYOUTS = (
    *("last-channels", "first-rows", "every-other-row"),
    *("heads-inside", "batch-second", "broadcast-columns"),
)
_SHORT = "float16", "bfloat16"
# Kernels often handle operands that all match, and miss one that differs.
WHICH = ("all", "first", "others")
_LEAST_RANKS: dict[object, int] = {name: each.least_dims for name, each in layouts.LAYOUTS.items()}
_OF_THE_ELEMENTS = {"values", "layout", "laid out"}  # of which a degenerate shape has too few
_OF_THE_MEMORY = {"shape", "layout", "laid out", "form", "gradients"}
_IN_ANY_TYPE = {"types", "form", "laid out"}  # each pair that is wanted there has one of these
# Elements in a tensor, above which a call is judged on a sample.
_QUICK_SAMPLE, _FULL_SAMPLE = LEAST_SAMPLE, 2**20


class _Finished(Exception):
    """No further case could change a sweep's status."""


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
        self._large = [*shapes.large, *(shapes.full if full else ())]
        self._large += shapes.longest if full and type_name == entry.types[0] else ()
        real = (*shapes.real, *shapes.real_in_full) if full else shapes.real
        self._real = real if type_name in _SHORT else ()
        main = dtypes[0][0]
        learns = (main.is_floating_point or main.is_complex) and "forward" not in entry.traits
        arguments = {f"argument {name}": choices for name, choices in entry.choices.items()}
        special = {f"argument {name}": each for name, each in entry.special_scalars.items()}
        self._in_pairs, self._full = full or bool(corner) or type_name == entry.types[0], full
        further = _FURTHER_LAYOUTS if self._in_pairs or type_name in _SHORT else ()
        kinds = (str(argument.type) for argument in entry.op._schema.arguments)
        self._is_unary = [kind for kind in kinds if "Tensor" in kind] == ["Tensor"]  # and no list
        self.axes: dict[str, Sequence[Any]] = {
            "types": dtypes,
            "shape": [*shapes.usual, *shapes.degenerate, *self._large, *self._real],
            "values": regimes[:1] if "structured" in entry.traits else regimes,
            "layout": (*LAYOUTS, *further, *["conjugated"] * main.is_complex),
            "laid out": WHICH,
            "form": list(entry.forms),
            "gradients": ("none", *WHICH) if learns else ("none",),
            **{axis: (*choices, *special.get(axis, ())) for axis, choices in arguments.items()},
            **pins,
        }
        self._is_half, self._is_mixed = type_name == "float16", type_name == "mixed"
        self._special = {
            (axis, index)
            for axis in special
            for index in range(len(arguments[axis]), len(self.axes[axis]))
        }
        rare_shapes = [("shape", i) for i in range(len(shapes.usual), len(self.axes["shape"]))]
        self.covering = Covering(
            {axis: len(values) for axis, values in self.axes.items()},
            self._is_wanted,
            {*rare_shapes, *self._special},
            Random(seed),
            {*self._clashes()},
        )

    def _values(self, axis: str) -> list[tuple[Value, Any]]:
        return [((axis, index), each) for index, each in enumerate(self.axes[axis])]

    def _clashes(self) -> Iterator[Pair]:
        """With these, no operand is likely to take the layout."""
        usual = (pair for pair in self._values("shape") if pair[1] in self.entry.shapes.usual)
        for (a, shape), (b, layout) in product(usual, self._values("layout")):
            if len(shape) < _LEAST_RANKS.get(layout, 0):
                yield a, b
        if self._is_unary:
            for (a, which), (b, form) in product(self._values("laid out"), self._values("form")):
                if which == "others" and form != "out":
                    yield a, b

    def _is_wanted(self, a: Value, b: Value) -> bool:
        may_meet = self._in_pairs or a[0] in _IN_ANY_TYPE or b[0] in _IN_ANY_TYPE
        if not may_meet or a in self._special or b in self._special:
            return False
        pair = {a[0]: self.axes[a[0]][a[1]], b[0]: self.axes[b[0]][b[1]]}
        shapes = self.entry.shapes
        shape = pair.get("shape", shapes.usual[0])
        if "shape" in pair and len(shape) < _LEAST_RANKS.get(pair.get("layout"), 0):
            return False
        if pair.get("layout") in _FURTHER_LAYOUTS:
            is_met = "shape" in pair and shape in shapes.usual and (self._full or len(shape) > 2)
            return self._in_pairs and (is_met or "laid out" in pair)
        if self._is_unary and pair.get("gradients") in ("first", "others"):  # the same as all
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
        if pair.keys() == {"form", "gradients"}:  # only the plain form has a backward pass
            return bool(pair["form"] == "plain")
        if pair.keys() == {"layout", "laid out"}:
            # 16-bit kernels load several elements at once, and so depend most on alignment.
            return self._in_pairs or self._is_half or pair["laid out"] == "all"
        return self._in_pairs

    def plainest(self, shape: Shape, *, learns: bool, values: str | None = None) -> Case | None:
        """With the first choice on each other axis."""
        picked = {axis: choices[0] for axis, choices in self.axes.items()} | {"shape": shape}
        picked["gradients"] = "all" if learns and "all" in self.axes["gradients"] else "none"
        return self._build(picked | {"values": values or picked["values"]})

    def build(self, choice: Choice) -> Case | None:
        picked = {axis: self.axes[axis][index] for axis, index in choice.items()}
        if picked["shape"] in self._real:
            return self.plainest(picked["shape"], learns=self._full)
        is_degenerate = picked["shape"] in self.entry.shapes.degenerate
        is_tried_once = picked["shape"] in self._large or (is_degenerate and not self._in_pairs)
        if is_tried_once and "argument self" in picked:  # and so not with a scalar
            picked["argument self"] = self.axes["argument self"][0]
        if not self._special.isdisjoint(choice.items()):  # which others could mask
            picked |= {axis: self.axes[axis][0] for axis in ("values", "form")}
        return self._build(picked)

    def _build(self, picked: dict[str, Any]) -> Case | None:
        return building.build(self.entry, picked, self._generator, self._lacking, self._belongs)

    def _belongs(self, case: Case) -> object:
        if self._corner:
            return self._corner.holds(case)
        return not any(corner.holds(case) for corner in self._corners)

    def sweep(self, recorder: Recorder) -> Sweep:
        policy = DEFAULT.sampling(_FULL_SAMPLE if self._full else _QUICK_SAMPLE)
        sweep = Sweep(recorder, policy, () if self._full else SWEPT)

        def attempt(choice: Choice) -> bool:
            if not (case := self.build(choice)):
                return False
            is_valid = sweep.attempt(case)
            if not sweep.is_device_alive:
                raise _Finished
            recorder.vendor.end_step(recorder.device)
            is_shown = self._corner and sweep.wrong_ops  # a known fault, which is only advisory
            if is_shown or (sweep.worst and sweep.worst.judgement.is_unbounded):
                raise _Finished
            return is_valid

        with suppress(_Finished):
            self.covering.run(attempt)
        return sweep
