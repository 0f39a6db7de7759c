"""Finds NaN and infinities, and says where each came from."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from greenproof.ops import expectation
from greenproof.ops.assessment import Assessment
from greenproof.ops.call import Call, Slots, base_name, tensors_in, type_name
from greenproof.records.shadows import Cause, NonFinite, Origin

Kinds = frozenset[str]  # of "nan", "inf" and "-inf", as Python spells them
_FINITE: Kinds = frozenset()
# Beside pointwise ops and choices, a mask's −∞ is meant to pass through these.
_CARRY_MASKS = {"_log_softmax", "addmm", "baddbmm", "logcumsumexp", "logsumexp"}


def kinds_in(tensor: Tensor) -> Kinds:
    """A sum is the cheapest test. Where it overflows, or the device has none, the host decides."""
    if not (dtype := tensor.dtype).is_floating_point:
        return _FINITE
    try:
        total = tensor.sum(dtype=torch.float32) if dtype is torch.float16 else tensor.sum()
        if math.isfinite(total.item()):
            return _FINITE
    except RuntimeError:
        pass
    values = tensor.cpu()
    values = values.float() if values.element_size() == 1 else values
    tests = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    return frozenset(kind for kind, test in tests.items() if test(values).any())


def kinds_among(tensors: Iterable[Tensor]) -> Kinds:
    return _FINITE.union(*map(kinds_in, tensors))


def kinds_given_to(call: Call) -> Kinds:
    numbers = (each for each in call.named.values() if isinstance(each, float))
    return kinds_among(call.read) | {str(each) for each in numbers if not math.isfinite(each)}


def _is_elementwise(call: Call) -> bool:
    return torch.Tag.pointwise in call.op.tags or expectation.moves(call)


def _builds_a_mask(call: Call, made: Kinds) -> bool:
    """As log(keep) does, or a cast or a sum of a mask that holds a type's lowest number."""

    def is_mask(tensor: Tensor) -> bool:
        others = tensor[tensor != 0]
        return 0 < len(others) < tensor.numel() and bool((others == others[0]).all())

    return made == {"-inf"} and _is_elementwise(call) and any(map(is_mask, call.read))


def _cause_of_a_loss(size: float, dtype: torch.dtype, *, is_wrong: bool) -> Cause:
    """`size` is the true result's, or NaN if that is not finite either."""
    if math.isnan(size):
        return "undefined"
    if size >= torch.finfo(dtype).max:
        return "overflow"
    return "device" if is_wrong else "intermediate"


def _is_news_in_the_data(call: Call, slots: Slots, given: Kinds, seen: Sequence[NonFinite]) -> bool:
    if expectation.moves(call):  # which may carry uninitialised memory
        return False
    if "nan" in given:
        return all(event.made != "NaN" for event in seen)
    carries_masks = _is_elementwise(call) or base_name(call.op) in _CARRY_MASKS
    is_intended = expectation.is_exact(call, slots) or (carries_masks and given == {"-inf"})
    return not (seen or is_intended)


def explain(
    call: Call, slots: Slots, origin: Origin, found: Assessment, seen: Sequence[NonFinite]
) -> NonFinite | None:
    """Of a call on the host, if it made NaN or an infinity or was the first to meet one."""
    outputs, size = tensors_in(slots), found.lost_value
    is_judged, is_wrong = bool(found.evidence), found.status == "wrong"
    if is_judged and size is None:  # the others are statistics, whose padding may hold anything
        outputs = outputs[:1]
    if (output := next(filter(kinds_in, outputs), None)) is None:
        return None
    made, given = kinds_in(output), kinds_given_to(call)
    if not is_wrong and _builds_a_mask(call, made):
        return None
    cause = None if size is None else _cause_of_a_loss(size, output.dtype, is_wrong=is_wrong)
    if not given:
        cause = cause if is_judged else "unknown"
    elif cause not in ("overflow", "device"):
        size = None
        if "nan" in made - given:
            cause = "device" if is_wrong else "infinity" if is_judged else "unknown"
        else:
            cause = "data" if _is_news_in_the_data(call, slots, given, seen) else None
    if cause is None:
        return None
    return NonFinite(
        op=base_name(call.op),
        cause=cause,
        call=str(call),
        origin=origin,
        dtype=type_name(output.dtype),
        made="NaN" if "nan" in made else "an infinity",
        true_size=size if size and math.isfinite(size) else None,
        type_maximum=torch.finfo(output.dtype).max,
    )
