"""Says why a kernel did not pass: how far off it is, where, and the likely cause."""

import torch
from torch import Tensor

from greenproof.diagnose import locations
from greenproof.judge import OVERFLOWS, UNSETTLED, VACUOUS, Judgement
from greenproof.judge.policy import COMBINABLE, HYPOTHESES
from greenproof.limits.arithmetic import Shortcut
from greenproof.numerics.measure import common_gain

SHORTCUTS = {  # as `allow` names them
    "tf32": Shortcut.CUT_OPERANDS,
    "16-bit accumulation": Shortcut.NARROW_SUMS,
    "14-bit accumulation": Shortcut.SHORT_ACCUMULATOR,
    "truncation": Shortcut.TRUNCATION,
    "fast functions": Shortcut.FAST_FUNCTIONS,
    "flushing": Shortcut.FLUSHED_OPERANDS,
    "one-pass variance": Shortcut.ONE_PASS_VARIANCE,
    "winograd": Shortcut.TRANSFORMS,
}
_BY_DESCRIPTION = {(COMBINABLE | HYPOTHESES)[each]: name for name, each in SHORTCUTS.items()}
_REMEDIES = {
    VACUOUS: "The result is all rounding, so zeros would pass. Test the step before it.",
    UNSETTLED: "Use inputs that give 32 results or more, or shorter sums.",
    OVERFLOWS: "Use smaller inputs, or convert to float32 in the reference where the kernel does.",
    "its formula draws random numbers": "Call eval(), or pass the mask as an input.",
}


def _cause(found: Judgement, actual: Tensor, expected: Tensor, wrong: Tensor) -> str:
    given, right = actual[wrong].double(), expected[wrong].double()
    place = locations.describe(wrong)
    if not given.isfinite().all():
        return "an overflow, 0 / 0 in a masked lane, or memory that was never written"
    if not given.any():
        return "these elements were never written, or a mask hides them"
    inputs = (x for x in found.recording.call.tensors if x.shape == wrong.shape)
    if any(x[wrong].double().equal(given) for x in inputs):
        return "these elements still hold an input's values"
    if "the last" in place or "the first" in place:
        return "the mask or the bounds of a tile at the edge"
    if len(given) > 1 and (gain := common_gain(right, given - right)):
        return (
            f"a factor of {1 + gain:.6g}, as from a wrong scale, or a count that includes padding"
        )
    if any(not x.is_contiguous() for x in found.recording.call.tensors):
        return "an input that is not contiguous was read as if it were, or a term is wrong"
    return "a term that is missing or wrong, or an approximation that the reference does not make"


def _of_a_miss(found: Judgement) -> list[str]:
    actual, expected, wrong = found.recording.outputs[found.output], found.expected, found.wrong
    assert actual is not None
    assert expected is not None
    assert wrong is not None
    lines = [f"Where: {locations.describe(wrong)}"]
    if actual.is_floating_point() and found.measurement.share < torch.inf:
        error = (actual.double() - expected).nan_to_num(0, 0, 0).norm()
        size = expected.nan_to_num(0, 0, 0).norm()
        times = f"{float(f'{found.measurement.share:.3g}'):,g} times what rounding explains"
        lines.insert(0, f"Error: {times}; {error / size:.3g} of the result, in the 2-norm")
    if found.shortcut:
        return [*lines, f"If that is intended, pass allow={_BY_DESCRIPTION[found.shortcut]!r}."]
    return [*lines, f"Likely cause: {_cause(found, actual, expected, wrong)}"]


def of_a_failure(name: str, found: Judgement) -> str:
    # An imprecise result fails here too, so a doubt about its shortcut changes nothing.
    status = "imprecise" if found.shortcut else found.status
    if status == "unjudged":
        remedy = _REMEDIES.get(found.reason, "State the reference in other ops.")
        miss = _of_a_miss(found) if found.is_unsettled else []
        return "\n".join([f"{name} cannot be judged: {found.reason}.", *miss, remedy])
    lines = [] if found.is_of_form else _of_a_miss(found)
    return "\n".join([f"{name} is {status}: {found.measurement.detail}", *lines])


def of_tame_inputs(name: str, output: str, position: int | None) -> str:
    other = "zeros" if position is None else f"input {position}, unchanged,"
    return (
        f"{name} cannot be judged on these inputs: {other} would also pass as its {output}.\n"
        "Use inputs that the function really changes, with both signs, and neither tiny nor vast."
    )
