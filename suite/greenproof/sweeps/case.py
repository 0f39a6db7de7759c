"""One case of a sweep: a call, how it lies in memory, and how it is run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.sweeps.draws import Draw, Shape
from greenproof.sweeps.placement import Placement


@dataclass(slots=True)
class Case:
    placement: Placement
    draw: Draw
    repeats: int = 1
    used_allocator: bool = False  # freed memory is filled with NaN first
    is_usual: bool = True  # and not degenerate, or tried for its size alone
    may_be_invalid: bool = False  # torch itself takes only some layouts for some ops
    may_be_refused: bool = False  # in any words, by a device that does not claim such a call
    # The positions among the call's tensors of those that get a gradient, and what comes in.
    learners: list[int] = field(default_factory=list)
    gradient: Callable[[Shape], Tensor] = torch.ones

    @property
    def call(self) -> Call:
        """On the host."""
        return self.placement.on_host

    def call_on(self, buffers: list[Tensor], device: torch.device) -> Call:
        call = self.placement.call_on(buffers, device)
        if not (learners := {id(call.tensors[position]) for position in self.learners}):
            return call
        return call.map_once(
            lambda t: t.detach().requires_grad_() if id(t) in learners else t, device
        )

    def backward(
        self,
        call: Call,
        outputs: list[Tensor],
        device: torch.device,
        watcher: AbstractContextManager[object] | None = None,
    ) -> None:
        """The gradients that come in have the case's layout."""
        if not (outputs := [each for each in outputs if each.requires_grad]):
            return
        values = [self.gradient(y.shape).to(y.dtype) for y in outputs]
        unmarked = Draw(self.draw.shape, self.draw.regime, self.draw.generator)
        placement = Placement(
            Call(torch.ops.aten.cat.default, (values,)),
            unmarked,
            self.placement.layouts[-1:],
            is_aligned=self.placement.is_aligned,
        )
        gradients = placement.call_on(placement.upload(device), device).tensors
        learners = [each for each in call.tensors if each.requires_grad]
        with watcher or nullcontext():
            torch.autograd.grad(outputs, learners, gradients, allow_unused=True)
