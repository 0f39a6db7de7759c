import pytest
import torch

from greenproof.ops import copies
from greenproof.ops.assessment import assess
from greenproof.limits.schema import tensors_in
from greenproof.capture.dispatch import Watcher, computes, proceed
from greenproof.capture.call import HOST


class Recorder(Watcher):
    def __init__(self):
        super().__init__()
        self.calls = []

    def handle(self, call):
        before = copies.download(call, HOST)
        result = proceed(call)
        slots = [slot if slot is None else slot.detach().clone() for slot in call.slots(result)]
        if computes(call.op):
            self.calls.append((before, slots))
        return result


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls_of():
    """Each call, with its outputs, that a function makes forward and backward."""

    def calls_of(function, *inputs):
        inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
        with Recorder() as forward:
            outputs = [y for y in tensors_in(function(*inputs)) if y.requires_grad]
        gradients = [torch.randn_like(y) for y in outputs]
        with Recorder() as backward:
            torch.autograd.backward(outputs, gradients)
        return forward.calls + backward.calls

    return calls_of


@pytest.fixture
def status():
    return lambda call, *slots, **options: assess(call, list(slots), **options).status
