"""Runs a call again on other operands, where the limit on its own could hide a fault."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.diagnose import redrawing
from greenproof.judge import Judgement
from greenproof.limits.formulas.sums import LONG_SUM
from greenproof.limits.registry import Trait, definition
from greenproof.limits.schema import as_real, tensors_in
from greenproof.numerics.measure import same_bits
from greenproof.support import signals

_LARGEST = 2**30  # elements in an operand
_COPIES = 5  # on the host at once: the program's, the recording's, the replay's, and two results
_NO_ROOM = "its sums are long, and there is no room to replay it"
_WITH_SUMS = Trait.LINEAR | Trait.LINEAR_IN_FIRST | Trait.ATTENTION


def _needs_a_replay(real: Judgement) -> bool:
    call = real.recording.call
    if not any(t.is_floating_point() for t in call.tensors):
        return False
    if call.has(Trait.ZEROS_ADD_NOTHING) or definition(call.op).neutral:
        return real.status != "right" or real.longest_sum > LONG_SUM
    return call.has(_WITH_SUMS) or definition(call.op).sparsity is not None


def _fits(call: Call) -> bool:
    is_small = max(t.numel() for t in call.tensors) <= _LARGEST
    return is_small and copies.fit_on_the_host(call, _COPIES)


# In this order, since dense integers show how long the sums are where real operands may be zero.
_OPERANDS = {
    "small integer": redrawing.with_integers,
    "sparse": redrawing.with_sparse,
    "sparse integer": redrawing.with_sparse_integers,
    "positive integer": redrawing.with_positive_integers,
}


def _without_broadcasts(real: Judgement, again: Callable[[Call], Judgement]) -> Judgement | None:
    """A broadcast operand cannot be sparse. A dense one stands for it if it gives the same bits."""
    call, outputs = real.recording.call, tensors_in(real.recording.outputs)
    if all(all(x.stride()) or x.is_contiguous() for x in call.tensors):
        return None
    with signals.suppress(RuntimeError):  # there is no memory for it
        found = again(replace(call.map_once(Tensor.contiguous, HOST), label=""))
        if all(map(same_bits, tensors_in(found.recording.outputs), outputs)):
            return found
    return None


def _shows_something(found: Judgement) -> bool:
    """A factor changes no zero, NaN or infinity."""
    first = (as_real(y).double() for y in tensors_in(found.recording.outputs)[:1])
    return any(y.nan_to_num(0, 0, 0).any() for y in first)


def worst(
    real: Judgement, again: Callable[[Call], Judgement], generator: torch.Generator
) -> tuple[str | None, Judgement]:
    """Of a call and its replays, with how the operands were drawn. Its own are the best witness.

    `again` runs and judges a call. An unsettled miss is imprecise if one replay is judged, and
    another result shows the same shortcut.
    """
    call, longest_sum, is_judged = real.recording.call, real.longest_sum, False
    chosen: tuple[str | None, Judgement] = None, real
    shortcuts = Counter([real.shortcut])
    if not _needs_a_replay(real):
        return chosen
    has_room = _fits(call)
    for operands, draw in _OPERANDS.items() if has_room else ():
        if draw is redrawing.with_sparse_integers and not chosen[1].shortcut:
            break
        if draw is redrawing.with_positive_integers and not chosen[1].is_unsettled:
            break
        try:
            if not (drawn := draw(call, longest_sum, generator)):
                continue
            found = again(drawn)
        except RuntimeError as error:  # as when there is no memory for a second copy
            signals.pass_on(error)
            has_room = False
            break
        if found.status == "wrong":
            return operands, found
        longest_sum = max(longest_sum, found.longest_sum)
        is_judged |= found.status != "unjudged" and _shows_something(found)
        shortcuts[found.shortcut] += 1
        chosen = (operands, found) if found.rank[0] > chosen[1].rank[0] else chosen
        del drawn, found  # before the next is drawn
    if not (has_room or is_judged) and real.status == "right" and longest_sum > LONG_SUM:
        return None, replace(real, status="unjudged", reason=_NO_ROOM)
    if chosen[1].is_unsettled and is_judged and shortcuts[chosen[1].shortcut] > 1:
        return chosen[0], replace(chosen[1], status="imprecise", reason="")
    if chosen[1].may_hide_a_fault and (dense := _without_broadcasts(real, again)):
        return worst(dense, again, generator)
    return chosen
