import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.limits.schema import base_name
from greenproof.shadow import Shadow


class Faulty(TorchDispatchMode):
    """Changes an op's first output, in any type but the oracle's."""

    def __init__(self, **faults):
        super().__init__()
        self.faults = faults

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) and result else result
        is_plain = type(first) is torch.Tensor and first.dtype != torch.float64
        if is_plain and (fault := self.faults.get(base_name(op))):
            first.copy_(fault(first))
        return result


@pytest.fixture
def faulty():
    return Faulty


@pytest.fixture
def shadowed():
    def run(work, **options):
        torch.compiler.reset()
        with Shadow("cpu", **options) as seen:
            work()
        return seen

    return run
