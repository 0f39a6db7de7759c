"""A few draws, as of a token, fit any distribution. So a small random call is repeated."""

from contextlib import suppress
from dataclasses import replace

import torch

from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder
from greenproof.judge import Judgement, draws
from greenproof.limits import schema
from greenproof.limits.registry import NoLimit
from greenproof.limits.schema import tensors_in
from greenproof.support import signals

# At 1,024 draws, a normal distribution that is twice too wide is 1.4 limits away.
_ENOUGH_DRAWS, _MOST_CALLS = 2**14, 2**10


def _with_generator(call: Call, generator: torch.Generator) -> Call | None:
    """Some ops take one only in an overload of its own."""
    names, packet = {*call.named, "generator"}, call.op.overloadpacket
    overloads = call.op, *(getattr(packet, each) for each in packet.overloads())
    op = next((each for each in overloads if schema.bind(each, (), {}).keys() == names), None)
    return op and Call(op, call.args, call.kwargs, call.on_host).with_arguments(generator=generator)


def judged_with_more_draws(real: Judgement, recorder: Recorder) -> Judgement:
    """They come from a generator of ours, so that the program's draws stay as they are."""
    call, (*_, drawn) = real.recording.call, tensors_in(real.recording.outputs)
    if not 0 < drawn.numel() < _ENOUGH_DRAWS:
        return real
    calls = min(_ENOUGH_DRAWS // drawn.numel() + 1, _MOST_CALLS)
    try:
        is_emulated = recorder.vendor.emulated
        generator = torch.Generator(HOST if is_emulated else recorder.device).manual_seed(0)
        if not (again := _with_generator(call, generator)):
            return real
        more = [recorder.replay(again).outputs for _ in range(calls)]
    except RuntimeError as error:  # the device has no generator but the program's
        signals.pass_on(error)
        return real
    pooled = [torch.stack(tensors_in(each)) for each in zip(*more, strict=True)]
    with suppress(NoLimit):
        if not (found := draws.measure(replace(real.recording, outputs=[*pooled]))).within:
            detail = f"{found.detail}, when it was called {calls:,} times"
            return Judgement.of(real.recording, found).described(detail)
    return real
