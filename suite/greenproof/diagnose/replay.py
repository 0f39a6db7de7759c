"""Operands on which a long sum has a tight limit, to run a real call's signature again.

The worst-case error of n terms is n times that of one, which on real data can hide a fault. Small
integers leave no room for error, and sparse operands keep n small.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.judge import Judgement
from greenproof.limits.budgets import EXACT_INTEGERS
from greenproof.limits.formulas.sums import LONG_SUM
from greenproof.limits.registry import Trait, definition
from greenproof.limits.schema import tensors_in
from greenproof.numerics.measure import same_bits
from greenproof.support import signals

_TERMS, _WHOLE_TERMS = 4, 32  # in the longest sum, with sparse operands
_LARGEST = 2**30  # elements in an operand
_COPIES = 5  # on the host at once: the program's, the recording's, the replay's, and two results
_NO_ROOM = "its sums are long, and there is no room to replay it"
_WITH_SUMS = Trait.LINEAR | Trait.LINEAR_IN_FIRST | Trait.ATTENTION
_PARAMETERS = "weight", "bias", "running_mean", "running_var"  # of a norm
_LSTM = "mkldnn_rnn_layer_backward"


def _needs_a_replay(real: Judgement) -> bool:
    call = real.recording.call
    if not any(t.is_floating_point() for t in call.tensors):
        return False
    if call.has(Trait.ZEROS_ADD_NOTHING) or definition(call.op).neutral:
        return real.status != "right" or real.longest_sum > LONG_SUM
    return call.has(_WITH_SUMS) or call.name == _LSTM


def _fits(call: Call) -> bool:
    is_small = max(t.numel() for t in call.tensors) <= _LARGEST
    return is_small and copies.fit_on_the_host(call, _COPIES)


def _zeros(like: Tensor) -> tuple[Tensor, Tensor]:
    """In that layout, and their buffer. Values are drawn into it, so that no copy is needed."""
    zeros = copies.zeros_like(like, like.shape)
    return zeros, copies.storage_of(zeros)


def _redrawn(call: Call, values: dict[int, Tensor]) -> Call:
    return call.map(lambda t: values.get(id(t), t), HOST)


def _with_integers(call: Call, longest_sum: int, generator: torch.Generator) -> Call | None:
    def draw(like: Tensor) -> Tensor:
        values, buffer = _zeros(like)
        buffer.random_(-2, 3, generator=generator)
        return values

    if not call.has(Trait.LINEAR) or longest_sum > EXACT_INTEGERS:  # whose sums would round
        return None
    return _redrawn(call, {id(t): draw(t) for t in call.tensors if t.is_floating_point()})


def _with_sparse(
    call: Call, longest_sum: int, generator: torch.Generator, *, whole: bool = False
) -> Call:
    """With `whole` numbers, the sums are short enough to be exact in 16 bits."""
    kept = _WHOLE_TERMS if whole else _TERMS

    def fill(buffer: Tensor, scale: float) -> Tensor:
        if buffer.element_size() == 1:  # float8 has no generator
            return buffer.copy_(fill(buffer.float(), scale))
        if whole:
            return buffer.random_(1, 3, generator=generator)
        return buffer.normal_(0, scale, generator=generator)

    def sparse(like: Tensor, terms: int = longest_sum, scale: float = 1) -> Tensor:
        values, buffer = _zeros(like)
        if terms <= kept:
            fill(buffer, scale)
        else:
            count = math.ceil(len(buffer) * kept / terms)
            places = torch.randint(len(buffer), (count,), generator=generator)
            buffer[places] = fill(buffer.new_empty(count), scale)
        return values

    def dense(like: Tensor) -> Tensor:
        return sparse(like, 1)

    floats = [t for t in call.tensors if t.is_floating_point()]
    if call.has(Trait.ATTENTION) and "backward" not in call.name:
        query, key, value = floats[:3]
        drawn = sparse(query, query.shape[-1]), dense(key), sparse(value, value.shape[-2])
        return _redrawn(call, dict(zip(map(id, floats), drawn, strict=False)))
    if call.name == _LSTM and (by_output := call.named["grad_output"]) is not None:
        # Bounds grow with each step back in time, so only the first two steps get a gradient.
        ends, gradient = (
            tensors_in([call.named["grad_hy"], call.named["grad_cy"]]),
            dense(by_output),
        )
        gradient[slice(-2) if call.named["reverse"] else slice(2, None)] = 0
        return _redrawn(call, {id(t): _zeros(t)[0] for t in ends} | {id(by_output): gradient})
    if call.has(Trait.ZEROS_ADD_NOTHING):  # large, or a mean would be subnormal in float16
        parameters = {id(call.named.get(name)) for name in _PARAMETERS}
        large = {id(t): sparse(t, scale=16) for t in floats if id(t) not in parameters}
        copies.storage_of(large[id(floats[0])])[-1] = 16  # so few terms would seldom meet a tail
        return _redrawn(call, large)
    if neutral := definition(call.op).neutral:
        buffer = copies.storage_of(few := sparse(floats[0]))
        buffer[-1] = 1  # as above
        is_drawn = buffer != 0
        # As logits, or the probabilities that they stand for, these have a loss of about 8.
        (buffer.sub_(8).exp_() if neutral == 1 else buffer.sub_(8)).masked_fill_(~is_drawn, neutral)
        targets = tensors_in(call.named.get("target"))
        ones = {id(t): copies.laid_out(t.new_ones(t.shape), t) for t in targets}
        return _redrawn(call, ones | {id(floats[0]): few})
    if call.name in ("cumprod", "prod"):
        few = sparse(floats[0])
        copies.storage_of(few).masked_fill_(copies.storage_of(few) == 0, 1)
        return _redrawn(call, {id(floats[0]): few})
    if not call.has(Trait.LINEAR):
        first = call.named.get("grad_output", floats[0])  # cuDNN's ops take their input before it
        return _redrawn(call, {id(first): sparse(first)})
    if call.name == "mean":  # which of a few terms would be subnormal in float16
        scale = min(max(longest_sum, 1), 2**10)
        return _redrawn(call, {id(floats[0]): sparse(floats[0], scale=scale)})
    # Of a product's two factors one stays dense, or hardly any of its terms would be left.
    factors = [call.named.get(each) for each in ("weight", "mat2", "batch2", "vec", "tensor")]
    factors += [call.named.get("other"), *(floats[1:] if call.has(Trait.CONVOLUTION) else [])]
    factors += [call.args[0]] if call.name == "linear_backward" else []
    stay_dense = set(map(id, factors))
    return _redrawn(call, {id(t): dense(t) if id(t) in stay_dense else sparse(t) for t in floats})


def _with_sparse_integers(call: Call, longest_sum: int, generator: torch.Generator) -> Call | None:
    is_short = any(t.is_floating_point() and t.element_size() == 2 for t in call.tensors)
    if is_short and call.has(Trait.LINEAR | Trait.LINEAR_IN_FIRST):
        return _with_sparse(call, longest_sum, generator, whole=True)
    return None


def _with_positive_integers(call: Call, _: int, generator: torch.Generator) -> Call | None:
    """On these a long sum stagnates, if it really is accumulated in 16 bits."""
    return _with_sparse_integers(call, 1, generator)


# In this order, since dense integers show how long the sums are where real operands may be zero.
_OPERANDS = {
    "small integer": _with_integers,
    "sparse": _with_sparse,
    "sparse integer": _with_sparse_integers,
    "positive integer": _with_positive_integers,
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
        if draw is _with_sparse_integers and not chosen[1].shortcut:
            break
        if draw is _with_positive_integers and not chosen[1].is_unsettled:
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
        shows_something = any(map(Tensor.any, tensors_in(found.recording.outputs)[:1]))
        is_judged |= found.status != "unjudged" and shows_something
        shortcuts[found.shortcut] += 1
        chosen = (operands, found) if found.rank[0] > chosen[1].rank[0] else chosen
        del drawn, found  # before the next is drawn
    if not (has_room or is_judged) and real.status == "right" and longest_sum > LONG_SUM:
        return None, replace(real, status="unjudged", reason=_NO_ROOM)
    if chosen[1].is_unsettled and is_judged and shortcuts[chosen[1].shortcut] > 1:
        return chosen[0], replace(chosen[1], status="imprecise", reason="")
    if chosen[1].is_unsettled and (dense := _without_broadcasts(real, again)):
        return worst(dense, again, generator)
    return chosen
