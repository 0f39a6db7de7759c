"""Looks for a small call on which a device's fault still shows."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder
from greenproof.judge import Judgement, Policy, blocks, judge
from greenproof.limits.registry import Trait

Cut = Callable[[int, int], Call]  # keeps `length` positions from `start`

_SECONDS = 20


def _narrowed(call: Call, axes: set[tuple[int, int]], size: int, start: int, length: int) -> Call:
    """`axes` are pairs of a tensor's id and one of its axes, all of which have this `size`."""

    def narrow(tensor: Tensor) -> Tensor:
        values = tensor
        for axis in range(tensor.ndim):
            values = values.narrow(axis, start, length) if (id(tensor), axis) in axes else values
        return copies.laid_out(values, tensor)

    named = dict(call.map_once(narrow, HOST).named)
    for name in named.keys() & {"bias_sizes", "input_sizes", "size"}:
        named[name] = named[name] and [length if each == size else each for each in named[name]]
    if "upsample" in str(call.op) and "self" in named:  # by the same factors as before
        sizes = zip(
            named["output_size"], named["self"].shape[2:], call.args[0].shape[2:], strict=True
        )
        named["output_size"] = [each * new // old for each, new, old in sizes]
    return replace(blocks.with_sizes(call, named), label="")


def _fewer_tensors(call: Call, size: int, start: int, length: int) -> Call:
    def cut(value: Any) -> Any:
        is_one = isinstance(value, list | tuple) and len(value) == size
        return value[start : start + length] if is_one else value

    return Call(call.op, tuple(map(cut, call.args)), call.kwargs)


def _cuts(call: Call) -> Iterator[tuple[int, Cut]]:
    """Each way to shorten the call, with the present length. Not every one gives a valid call."""
    first = next(iter(call.args), None)
    if isinstance(first, list | tuple) and len(first) > 1 and isinstance(first[0], Tensor):
        yield len(first), partial(_fewer_tensors, call, len(first))
    axes = [(t, axis) for t in call.tensors for axis in range(t.ndim) if t.shape[axis] > 1]
    groups: list[set[tuple[int, int]]] = []
    for tensor, axis in sorted(axes, key=lambda each: -each[0].shape[each[1]]):
        size = tensor.shape[axis]
        equal = [(t, a) for t, a in axes if t.shape[a] == size]
        aligned = [(t, a) for t, a in equal if t.ndim - a == tensor.ndim - axis]
        # Axes of one size may belong together, as in a product, or be equal by chance.
        for each in aligned, equal, [(tensor, axis)]:
            if (group := {(id(t), a) for t, a in each}) not in groups:
                groups.append(group)
                yield size, partial(_narrowed, call, group, size)


def _lengths(size: int) -> list[int]:
    """Kernels change their path at powers of two."""
    edges = {2**power + extra for power in range(size.bit_length()) for extra in (0, 1)}
    return sorted(length for length in edges | {size // 2, size - size // 2} if 0 < length < size)


def wrong_on_the_device(call: Call, recorder: Recorder, policy: Policy) -> Judgement | None:
    """The host goes first: it refuses an invalid call, which might bring a device down."""
    with suppress(NotImplementedError):  # an op that only the device has
        host = Recorder(HOST, recorder.vendor)
        if recorder.device != HOST and judge(host.replay(call), policy).status == "wrong":
            return None  # the operands make no sense
    found = judge(recorder.replay(call), policy)
    return found if found.status == "wrong" else None


class _Shrinker:
    def __init__(self, recorder: Recorder, policy: Policy) -> None:
        self.recorder, self.policy = recorder, policy
        self.deadline = time.monotonic() + _SECONDS

    def failure(self, make: Callable[[], Call]) -> Judgement | None:
        try:
            found = wrong_on_the_device(call := make(), self.recorder, self.policy)
        except Exception:
            return None
        if not found or found.expected is None:
            return None
        is_resized = call.outs and all(out.shape != found.expected.shape for out in call.outs)
        return None if is_resized and all(out.numel() for out in call.outs) else found

    def _of_length(self, cut: Cut, size: int, length: int) -> Judgement | None:
        for start in (0, size - length):
            if time.monotonic() < self.deadline and (
                found := self.failure(partial(cut, start, length))
            ):
                return found
        return None

    def shortest(self, cut: Cut, size: int) -> Judgement | None:
        passing, failing, found = 0, size, None
        for length in _lengths(size):
            if found := self._of_length(cut, size, length):
                failing = length
                break
            passing = length
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if shorter := self._of_length(cut, size, middle):
                failing, found = middle, shorter
            elif not found:
                break
            else:
                passing = middle
        return found


def smallest(call: Call, recorder: Recorder, policy: Policy) -> Judgement | None:
    """The failure of the smallest call found, or None if no smaller one fails."""
    search, best = _Shrinker(recorder, policy.standalone()), None
    while not call.has(Trait.TRUSTS_POSITIONS):
        shorter = (search.shortest(cut, size) for size, cut in _cuts(call))
        if not (found := next(filter(None, shorter), None)):
            break
        best, call = found, found.recording.call
    return best
