"""Faults in the form of a call's outputs: one that is missing, or has the wrong shape or type."""

import torch

from greenproof.capture.call import Call
from greenproof.judge import expectation
from greenproof.limits.arithmetic import coarsest, finfo
from greenproof.limits.schema import Outputs, either, tensors_in
from greenproof.support import signals


def missing_output(call: Call, outputs: Outputs) -> str | None:
    """Autograd takes a missing gradient for zero. A parameter that is None has none."""
    absent = {i for i, name in ((1, "weight"), (2, "bias")) if call.named.get(name, True) is None}
    for index, is_wanted in enumerate(call.output_mask or [call.op.namespace == "aten"]):
        if is_wanted and outputs[index] is None and index not in absent:
            return f"gives no output {index}"
    return None


def _types_in_doubt(call: Call, outputs: Outputs) -> dict[int, torch.dtype]:
    if call.op.namespace != "aten":
        return {}
    new = enumerate(outputs[: len(outputs) - len(call.written)])
    types = {index: y.dtype for index, y in new if y is not None}
    # The first has the type of all operands. On any backend, a statistic may be float32.
    operands = {each.dtype for each in call.tensors}
    first = set() if len(operands) > 1 or call.named.get("dtype") else operands
    first = {given} if (given := either(call.named, "input_dtype", "out_dtype")) else first
    return {
        index: dtype
        for index, dtype in types.items()
        if dtype.is_floating_point and dtype not in ({*operands, torch.float32} if index else first)
    }


def wrong_type(call: Call, outputs: Outputs) -> str | None:
    """The op itself says which is right. If the host lacks it, no type may be needlessly coarse."""
    if not (doubtful := _types_in_doubt(call, outputs)):
        return None
    try:
        right = {i: y.dtype for i, y in enumerate(expectation.on_the_host(call)) if y is not None}
    except Exception as error:
        signals.pass_on(error)
        types = [x.dtype for x in call.tensors] + [*call.named.values()]
        least = coarsest(frozenset(each for each in types if isinstance(each, torch.dtype)))
        right = {i: least for i, dtype in doubtful.items() if finfo(dtype).eps > finfo(least).eps}
    for index, dtype in doubtful.items():
        if right.get(index, dtype) != dtype:
            return f"gives output {index} of type {dtype}, expected {right[index]}"
    return None


def unlike_its_meta_kernel(call: Call, outputs: Outputs) -> str | None:
    """For an op whose values cannot be repeated. This leaves every generator as it is."""
    meta = torch.device("meta")
    call = call.map(lambda tensor: tensor.to(meta), meta)
    try:
        right = (call.with_arguments(device=meta) if "device" in call.named else call).run()
    except (RuntimeError, TypeError) as error:
        signals.pass_on(error)
        return None
    found, expected = (
        f"{y.dtype}{list(y.shape)}" for y in (tensors_in(outputs)[0], tensors_in(right)[0])
    )
    return None if found == expected else f"gives {found}, expected {expected}"
