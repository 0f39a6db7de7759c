"""A dispatch mode that also works on tracing runtimes."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.ops.call import Call

_C: Any = torch._C


class Watcher(TorchDispatchMode):
    """Sees each op, in the backward pass too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def handle(self, call: Call) -> Any:
        """Return `proceed(call)`, with whatever is to be done around it."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(Call(op, args, kwargs or {}))


def proceed(call: Call) -> Any:
    if "device" not in call.kwargs or any(not tensor.is_cpu for tensor in call.tensors):
        return call.op(*call.args, **call.kwargs)
    # A mode runs with functionalization off, and a lazy or XLA tensor born so can have no views.
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        return call.op(*call.args, **call.kwargs)
