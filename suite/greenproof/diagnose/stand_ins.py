"""Shows a fault on random values, so that its reproducer holds none of the program's own."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from greenproof.capture import copies
from greenproof.capture.call import HOST, Call
from greenproof.capture.recorder import Recorder
from greenproof.diagnose import reproducer, shrinking
from greenproof.diagnose.suspect import Suspect
from greenproof.judge import Judgement, judge
from greenproof.limits.registry import Trait
from greenproof.support import signals

Draw = Callable[[Tensor, torch.Generator], Tensor]  # from the values' sizes, others like them


def _power_of_two(size: Tensor) -> float:
    return float(2.0 ** math.ceil(math.log2(float(size) or 1)))


def _usual(values: Tensor, generator: torch.Generator) -> Tensor:
    if (values >= 0).all():
        return _extreme(values, generator)
    scale = _power_of_two(values.square().mean().sqrt())
    return torch.empty_like(values).normal_(0, scale, generator=generator)


def _extreme(values: Tensor, generator: torch.Generator) -> Tensor:
    most = _power_of_two(values.abs().max())
    low, high = -most * bool((values < 0).any()), most * bool((values > 0).any())
    return torch.empty_like(values).uniform_(low, high, generator=generator)


def _integers(values: Tensor, generator: torch.Generator) -> Tensor:
    """Indices stay in their range, and offsets in their order."""
    high = int(values.max())
    low = max(int(values.min()), min(high, 0))
    drawn = torch.randint(low, high + 1, values.shape, generator=generator)
    if len(values) > 1 and (values.diff() >= 0).all():
        drawn = drawn.sort().values
        drawn[0], drawn[-1] = low, high
    return drawn


def _redrawn(call: Call, draw: Draw, generator: torch.Generator) -> Call:
    copy = copies.upload(call, HOST, must_copy=True)
    for buffer in {copies.storage_key(x): copies.storage_of(x) for x in copy.tensors}.values():
        real = torch.view_as_real(buffer) if buffer.is_complex() else buffer
        if real.is_floating_point() and len(real):
            real.copy_(draw(real.double().nan_to_num(0, 0, 0), generator))
        elif len(real):
            real.copy_(_integers(real.long(), generator))
    return copy


def _of_a_region(call: Call, suspect: Suspect, recorder: Recorder) -> Judgement:
    on_device = copies.upload(call, recorder.device, must_copy=True)
    results = reproducer.compiled(call.op, str(suspect.compiler), recorder.device)(*on_device.args)
    return judge(recorder.after_function(on_device, call, results), suspect.policy)


def of(suspect: Suspect, recorder: Recorder) -> Suspect | None:
    """None if the fault needs the program's values."""
    call, generator = suspect.judgement.recording.call, torch.Generator().manual_seed(0)
    is_a_function = call.op.namespace == "function"
    if call.has(Trait.TRUSTS_POSITIONS) or (is_a_function and not suspect.compiler):
        return None
    for draw in _usual, _extreme:
        with signals.suppress(Exception):  # random values need not make a valid call
            drawn = _redrawn(call, draw, generator)
            if is_a_function:
                found: Judgement | None = _of_a_region(drawn, suspect, recorder)
            elif suspect.judgement.recording.side_effect:  # which a mere replay does not look for
                found = judge(recorder.replay_with_side_effects(drawn), suspect.policy)
            else:
                found = shrinking.wrong_on_the_device(drawn, recorder, suspect.policy)
            if found and found.status == "wrong":
                return replace(suspect, judgement=found)
    return None
