"""Judges one call of any op: right, imprecise or wrong, or unjudged with a reason."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from greenfit.devices.vendor import Vendor, describe
from greenproof.bounds import NoLimit
from greenproof.bounds.arithmetic import Arithmetic
from greenproof.bounds.ball import BrokenFormula
from greenproof.numerics.measure import Measurement
from greenproof.numerics.torch_defaults import without_modes
from greenproof.ops import dispatch, distributions, expectation, parts, replay
from greenproof.ops.call import Call, Slots, base_name, tensors_in
from greenproof.ops.comparison import Comparison
from greenproof.ops.judge import HOST, Evidence
from greenproof.ops.parts import Part
from greenproof.records.shadows import SEVERITY, Status

VACUOUS = "its limit is as large as its result"
LARGEST = 2**26  # elements in one tensor of a call that cannot be cut


@dataclass(frozen=True)
class Assessment:
    status: Status
    evidence: Evidence | None = None  # by the legal limit if it is wrong, else by the precise one
    reason: str | None = None  # why it is unjudged
    in_part: bool = False
    longest_sum: int = 0
    # If an output is not finite where the float64 result is: the largest such result. NaN if that
    # result is not finite either.
    lost_value: float | None = None
    is_error: bool = False  # the reason is a mistake in a user's formula

    @property
    def rank(self) -> tuple[int, float]:
        share = self.evidence.measurement.share if self.evidence else 0.0
        return SEVERITY.index(self.status), share


def _wrong_type(call: Call, slots: Slots) -> Evidence | None:
    """Of the first output; statistics differ in type between backends. The op itself says which."""
    if not slots or slots[0] is None or call.written or call.op.namespace != "aten":
        return None
    types = {t.dtype for t in call.tensors}
    if types == {slots[0].dtype} and slots[0].is_floating_point() and not call.named.get("dtype"):
        return None
    with suppress(Exception):  # an op that the host lacks
        right = call.map(torch.clone, HOST).run()[0].dtype
        if right != slots[0].dtype:
            detail = f"{call}: output has type {slots[0].dtype}, expected {right}"
            return Evidence(call, Measurement(math.inf, 1, detail))
    return None


def _missing_gradient(call: Call, slots: Slots) -> Evidence | None:
    """Autograd takes one for zero. A parameter that is None has none."""
    absent = {i for i, name in ((1, "weight"), (2, "bias")) if call.named.get(name, True) is None}
    for index, is_wanted in enumerate(call.output_mask or ()):
        if is_wanted and slots[index] is None and index not in absent:
            return Evidence(call, Measurement(math.inf, 1, f"{call} gives no output {index}"))
    return None


def _wrong_mask(call: Call, slots: Slots) -> Evidence | None:
    if base_name(call.op) != "native_dropout" or call.named["train"] is False or slots[1] is None:
        return None
    drawn = distributions.measure(call, slots[1])
    return None if drawn.within else Evidence(call, drawn)


def _of_part(part: Part, arithmetic: Arithmetic) -> Assessment:
    call, arithmetic = part.call, replace(arithmetic, outputs=part.slots)
    sizes = [t.numel() for t in call.tensors + tensors_in(part.slots)]
    if max(sizes) > LARGEST and not expectation.is_exact(call, part.slots):
        raise NoLimit(f"it has over {LARGEST:,} elements, and cannot be judged on a part")
    precise = Comparison(part, replace(arithmetic))
    evidence = precise.worst()
    found = Assessment(
        "right", evidence, None, False, precise.arithmetic.longest_sum, precise.lost_value
    )
    if evidence.measurement.within:
        return found if precise.says_much else replace(found, status="unjudged", reason=VACUOUS)
    legal = Comparison(part, replace(arithmetic, lenient=True)).worst()
    if legal.measurement.within:
        return replace(found, status="imprecise")
    return replace(found, status="wrong", evidence=legal)


def _of_call(
    call: Call, slots: Slots, arithmetic: Arithmetic, seed: int | None, size: int
) -> Assessment:
    if not (outputs := tensors_in(slots)):
        raise NoLimit("it returns no tensor")
    if torch.Tag.nondeterministic_seeded in call.op.tags and not expectation.has_formula(call.op):
        drawn = distributions.wrong_form(call, outputs[0]) or distributions.measure(
            call, outputs[0]
        )
        return Assessment("right" if drawn.within else "wrong", Evidence(call, drawn))
    if fault := _missing_gradient(call, slots) or _wrong_mask(call, slots):
        return Assessment("wrong", fault)
    if len(set(map(id, call.written))) < len(call.written):
        raise NoLimit("it writes to one tensor twice")
    is_exact, pieces = expectation.is_exact(call, slots), [Part(call, slots)]
    if seed is not None and not is_exact:
        pieces = list(parts.of(call, slots, seed, size))
    found = [_of_part(piece, arithmetic) for piece in pieces]
    worst = max(found, key=lambda each: each.rank)
    if worst.status != "wrong" and not is_exact and (fault := _wrong_type(pieces[0].call, slots)):
        return Assessment("wrong", fault)
    lost = next((each.lost_value for each in found if each.lost_value is not None), None)
    longest = max(each.longest_sum for each in found)
    return replace(worst, in_part=pieces[0].call is not call, longest_sum=longest, lost_value=lost)


@without_modes()
def assess(
    call: Call,
    slots: Slots,
    operand_roundoff: float = 0.0,
    *,
    seed: int | None = 0,
    size: int = parts.LARGE,
) -> Assessment:
    """Both hold host tensors: the operands before the call, and its outputs.

    `operand_roundoff` says how far TF32 or the like may cut a product's operands. `seed`
    chooses the part of a call that is larger than `size`. With None, the evidence is fit for a
    reproducer: it is of the whole call, and rests on none of these outputs.
    """
    try:
        dtype = expectation.working_type(call, slots)
        may_be_cut = dtype == torch.float32 or call.main_type == "float16"
        arithmetic = Arithmetic(
            dtype,
            operand_roundoff=operand_roundoff if may_be_cut else 0.0,
            narrow_sums=replay.may_sum_in_16_bits(call.op),
            multiplies_out="norm" in base_name(call.op),
            may_use_outputs=seed is not None,
        )
        with torch.no_grad(), torch._C._DisableAutocast():
            return _of_call(call, slots, arithmetic, seed, size)
    except NoLimit as why:
        return Assessment("unjudged", reason=str(why), is_error=isinstance(why, BrokenFormula))
    except Exception as error:  # no call may crash the program that made it
        return Assessment("unjudged", reason=f"its limit could not be derived ({describe(error)})")


def standalone(call: Call, slots: Slots, vendor: Vendor) -> Evidence | str:
    """The evidence for a reproducer if the call is wrong, and else its status."""
    found = assess(call, slots, dispatch.operand_roundoff(call, vendor), seed=None)
    return found.evidence if found.status == "wrong" and found.evidence else found.status
