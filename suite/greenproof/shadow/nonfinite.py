"""Finds NaN and infinities, and says where each came from."""

import cmath
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from greenproof.capture.call import Call, type_name
from greenproof.judge import Judgement, expectation
from greenproof.limits import schema
from greenproof.limits.registry import Trait
from greenproof.limits.schema import Outputs, as_real, tensors_in
from greenproof.records.shadows import Cause, NonFinite, Origin
from greenproof.support import signals

Kinds = frozenset[str]  # of "nan", "inf" and "-inf", as Python spells them
_FINITE: Kinds = frozenset()
_MASKED = -1e4  # the least vast of the numbers that models use for −∞


def kinds_in(tensor: Tensor) -> Kinds:
    """A sum is the cheapest test. Where it overflows, or the device has none, the host decides."""
    if not ((dtype := tensor.dtype).is_floating_point or dtype.is_complex):
        return _FINITE
    try:
        total = tensor.sum(dtype=torch.float32) if dtype is torch.float16 else tensor.sum()
        if cmath.isfinite(total.item()):
            return _FINITE
    except RuntimeError as error:
        signals.pass_on(error)
    values = as_real(tensor.cpu())
    values = values.float() if values.element_size() == 1 else values
    tests = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    return frozenset(kind for kind, test in tests.items() if test(values).any())


def kinds_among(tensors: Iterable[Tensor]) -> Kinds:
    return _FINITE.union(*map(kinds_in, tensors))


def shows_nothing(output: Tensor) -> bool:
    """Zeros, NaN and infinities are what most faults leave as they are."""
    if output.element_size() == 1:
        return False
    return not (as_real(output).nan_to_num(0, 0, 0) if kinds_in(output) else output).any()


def _kinds_in_numbers(call: Call) -> Kinds:
    numbers = (each for each in call.named.values() if isinstance(each, float))
    return frozenset(str(each) for each in numbers if not math.isfinite(each))


def kinds_given_to(call: Call) -> Kinds:
    return kinds_among(call.values_read) | _kinds_in_numbers(call)


def _is_elementwise(call: Call) -> bool:
    is_a_list = schema.is_foreach(call.op) and "norm" not in str(call.op)
    return torch.Tag.pointwise in call.op.tags or is_a_list or call.moves


def _is_mask(tensor: Tensor) -> bool:
    """Of zeros and ones, or of zeros and one vast negative number."""
    others = tensor[tensor != 0].real.double()
    is_uniform = 0 < len(others) < tensor.numel() and bool((others == others[0]).all())
    return is_uniform and bool(others[0] == 1 or others[0] <= _MASKED)


def _looks_intended(call: Call, made: Kinds) -> bool:
    """As in log(keep), a cast of a mask, an infinite constant, or RAdam's division by 0."""
    if "nan" in made or not _is_elementwise(call):
        return False
    name, scalars = call.name, call.named.get("scalars") or ()
    if _kinds_in_numbers(call) or (name == "div" and 0 in scalars):
        return True
    return made == {"-inf"} and name != "div" and any(map(_is_mask, call.read))


def _cause_of_a_loss(size: float, dtype: torch.dtype, *, is_wrong: bool) -> Cause:
    """`size` is the true result's, or NaN if that is not finite either."""
    if math.isnan(size):
        return "undefined"
    if size >= torch.finfo(dtype).max:
        return "overflow"
    return "device" if is_wrong else "intermediate"


class Explainer:
    """Adds to `events`, from the calls that are judged. Their tensors are on the host."""

    def __init__(self, events: list[NonFinite]) -> None:
        self.events = events
        self._intended = {"-inf"}  # the infinities that the program seems to use on purpose
        self._excused: NonFinite | None = None  # the latest call that seemed to, in case it did not

    def review(self, found: Judgement, origin: Origin, *, is_wrong: bool) -> bool:
        """Returns whether that added an event. A replay may have shown that the op `is_wrong`."""
        call, recorded = found.recording.call, found.recording.outputs
        outputs, size, is_judged = tensors_in(recorded), found.lost_value, found.was_compared
        if is_judged and size is None:  # the others are statistics, whose padding may hold anything
            outputs = outputs[:1]
        if (output := next(filter(kinds_in, outputs), None)) is None:
            return self._review_input(call, recorded, origin)
        made, given = kinds_in(output), kinds_given_to(call)
        cause = None if size is None else _cause_of_a_loss(size, output.dtype, is_wrong=is_wrong)
        if not given:
            cause = cause if is_judged else "unknown"
        elif cause not in ("overflow", "device"):
            cause, size = None, None
            if "nan" in made - given:
                cause = "device" if is_wrong else "infinity" if is_judged else "unknown"
        event = _event(call, origin, output, cause or "data", size)
        if not is_wrong and _looks_intended(call, made):
            self._intended |= made
            self._excused = event if cause else self._excused
            return False
        if cause:
            return self._add(event)
        carries_masks = _is_elementwise(call) or call.has(Trait.CARRIES_MASKS)
        if carries_masks and made <= self._intended:
            return False
        return self._add_if_first(call, recorded, event)

    def _review_input(self, call: Call, recorded: Outputs, origin: Origin) -> bool:
        """Of a call with a finite result, as argmax has. Its later operands may be workspaces."""
        for operand in call.values_read[:1]:
            if "backward" not in call.name and kinds_in(operand) - self._intended:
                return self._add_if_first(
                    call, recorded, _event(call, origin, operand, "data", None)
                )
        return False

    def _add_if_first(self, call: Call, recorded: Outputs, event: NonFinite) -> bool:
        if call.moves:  # which may carry uninitialised memory
            return False
        if event.made == "NaN":
            return all(each.made != "NaN" for each in self.events) and self._add(event)
        # A maximum or a comparison is what an infinite constant is for. A negation is not.
        negates = self._excused and call.name == "neg"
        if self.events or (expectation.is_exact(call, recorded) and not negates):
            return False
        return self._add(self._excused or event)

    def _add(self, event: NonFinite) -> bool:
        known = ((each.op, each.cause, each.made) for each in self.events)
        if is_new := (event.op, event.cause, event.made) not in known:
            self.events.append(event)
        return is_new


def _event(
    call: Call, origin: Origin, holder: Tensor, cause: Cause, size: float | None
) -> NonFinite:
    return NonFinite(
        op=call.name,
        cause=cause,
        call=str(call),
        origin=origin,
        dtype=type_name(holder.dtype),
        made="NaN" if "nan" in kinds_in(holder) else "an infinity",
        true_size=size if size and math.isfinite(size) else None,
        type_maximum=torch.finfo(holder.dtype).max,
    )
