"""One case of a sweep: a call, how it lies in memory, and which of its operands learn."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from greenproof.aten.operands import Operands
from greenproof.ops.call import Call
from greenproof.sweeps.draws import Draw
from greenproof.sweeps.placement import Placement


@dataclass(frozen=True)
class Case:
    placement: Placement
    draw: Operands
    layouts: tuple[str, ...]
    learners: list[int]  # the positions among the call's tensors of those that get a gradient
    is_aligned: bool = False

    @property
    def call(self) -> Call:
        """On the host."""
        return self.placement.on_host

    def call_on(self, buffers: list[Tensor], device: torch.device) -> Call:
        call = self.placement.call_on(buffers, device)
        learners = {id(call.tensors[position]) for position in self.learners}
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
        """The gradients that come in have the case's layout, and its values if those are exact."""
        if not (outputs := [each for each in outputs if each.requires_grad]):
            return
        draw = self.draw
        make = draw.shaped if draw.regime in ("small integers", "sparse") else draw.normal_of
        values = Call(torch.ops.aten.cat.default, ([make(y.shape).to(y.dtype) for y in outputs],))
        unmarked = Draw(draw.shape, draw.regime, draw.generator)
        placement = Placement(values, unmarked, self.layouts[-1:], is_aligned=self.is_aligned)
        gradients = placement.call_on(placement.upload(device), device).tensors
        learners = [each for each in call.tensors if each.requires_grad]
        with watcher or nullcontext():
            torch.autograd.grad(outputs, learners, gradients, allow_unused=True)
