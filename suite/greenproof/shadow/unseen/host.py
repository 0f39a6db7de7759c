"""Tells the host's share of any program, such as preparing data, from work left on the host."""

import sys
from dataclasses import dataclass

import torch
from torch import nn

from greenproof.capture.call import Call
from greenproof.records.shadows import HOST
from greenproof.shadow.origins import MODULE_CALL
from greenproof.shadow.unseen import NoteGap, stack

_LAYERS = {"addmm", "bmm", "convolution", "linear", "mkldnn_rnn_layer", "mm"}
_FUSED_LAYERS = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
# Normalising a data set takes few calls, and transforming each sample takes few elements. So the
# host has the work only if it leads in both, and in elements by this factor.
_LEAD = 10


def arithmetic_size(call: Call) -> int:
    """The elements that a call computes with. Creating, drawing and moving them do not count."""
    if call.moves or call.is_random:
        return 0
    return sum(tensor.numel() for tensor in call.tensors)


def _uses_parameters(call: Call) -> bool:
    """Under autocast or inference mode, only the calling module shows that."""
    if any(isinstance(each, nn.Parameter) for t in call.tensors for each in (t, t._base)):
        return True
    calls = (frame for frame in stack(sys._getframe()) if frame.f_code is MODULE_CALL)
    innermost = next((frame.f_locals["self"] for frame in calls), nn.Module())
    is_opaque = isinstance(innermost, torch.jit.ScriptModule)  # whose layers have no frames
    return any(each.is_cpu for _, each in nn.Module.named_parameters(innermost, recurse=is_opaque))


@dataclass(slots=True)
class Tally:
    calls: int = 0
    elements: int = 0

    def add(self, size: int) -> None:
        self.calls += size > 0
        self.elements += size


class HostWork:
    def __init__(self, note: NoteGap) -> None:
        self._note, self.on_device, self._on_host = note, Tally(), Tally()

    def note_call(self, call: Call, size: int) -> None:
        """Of one on the host, while an accelerator is watched."""
        self._on_host.add(size)
        if size > len(call.tensors) and torch._C._current_autograd_node() is not None:
            self._note(HOST, "a backward pass ran on the host")
        elif call.name in _LAYERS | _FUSED_LAYERS and _uses_parameters(call):
            self._note(HOST, "a layer of a model ran on the host")

    def conclude(self) -> None:
        host, device = self._on_host, self.on_device
        if host.calls >= device.calls and host.elements > _LEAD * device.elements:
            self._note(HOST, "the host did nearly all of the program's arithmetic")
