"""Faults in the form of a call's outputs: one that is missing, or has the wrong shape or type."""

from contextlib import suppress

import torch

from greenproof.capture.call import Call
from greenproof.capture.function import Function
from greenproof.judge import expectation
from greenproof.limits.schema import Outputs, tensors_in


def missing_output(call: Call, outputs: Outputs) -> str | None:
    """Autograd takes a missing gradient for zero. A parameter that is None has none."""
    absent = {i for i, name in ((1, "weight"), (2, "bias")) if call.named.get(name, True) is None}
    for index, is_wanted in enumerate(call.output_mask or [call.op.namespace == "aten"]):
        if is_wanted and outputs[index] is None and index not in absent:
            return f"gives no output {index}"
    return None


def wrong_type(call: Call, outputs: Outputs) -> str | None:
    """Where a type is in doubt, the op itself says which is right."""
    operands = {each.dtype for each in call.tensors}
    doubtful = {index: y.dtype for index, y in enumerate(outputs) if y is not None}
    if not isinstance(call.op, Function):
        if call.written or call.op.namespace != "aten":
            return None
        # The first has the type of all operands. On any backend, a statistic may be float32.
        first = set() if len(operands) > 1 or call.named.get("dtype") else operands
        doubtful = {
            index: dtype
            for index, dtype in doubtful.items()
            if dtype.is_floating_point
            and dtype not in ({*operands, torch.float32} if index else first)
        }
    with suppress(Exception):  # an op that the host lacks
        for index, right in enumerate(expectation.on_the_host(call) if doubtful else ()):
            if right is not None and doubtful.get(index, right.dtype) != right.dtype:
                return f"gives output {index} of type {doubtful[index]}, expected {right.dtype}"
    return None


def unlike_its_meta_kernel(call: Call, outputs: Outputs) -> str | None:
    """For an op whose values cannot be repeated. This leaves every generator as it is."""
    meta = torch.device("meta")
    call = call.map(lambda tensor: tensor.to(meta), meta)
    try:
        right = (call.with_arguments(device=meta) if "device" in call.named else call).run()
    except (RuntimeError, TypeError):
        return None
    found, expected = (
        f"{y.dtype}{list(y.shape)}" for y in (tensors_in(outputs)[0], tensors_in(right)[0])
    )
    return None if found == expected else f"gives {found}, expected {expected}"
