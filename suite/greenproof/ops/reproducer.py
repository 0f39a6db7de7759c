"""Writes one bad call as a script and its data, fit for a bug report."""

import hashlib
import io
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenproof.numerics import measure
from greenproof.ops.call import base_name
from greenproof.ops.judge import Evidence
from greenproof.support import files

_SCRIPT = Template('''\
"""Shows one wrong result of $op. Exits with 1 while the fault is there, and 0 after."""

import sys
from math import inf, nan
from pathlib import Path

import numpy as np
import torch

sys.path.append("")  # the device's module may lie in the current folder
try:
$preamble
except Exception as error:
    print(f"the device cannot be set up ({error!r}). Is it on PYTHONPATH?", file=sys.stderr)
    sys.exit(2)
torch.set_default_dtype(torch.float32)
torch.set_default_device(None)
data = np.load(Path(__file__).with_suffix(".npz"))
# Seen on torch $version: $detail


def operand(name, dtype, shape, strides, offset):
    storage = torch.from_numpy(data[name]).view(dtype)
    view = storage.to(device, copy=True).as_strided(shape, strides, offset)
    operands.append((name, view, storage.as_strided(shape, strides, offset)))
    return view


for attempt in range($attempts):
    operands = []
    dirty_blocks = [torch.full((data[name].size,), nan).to(device) for name in data.files]
    del dirty_blocks  # some faults need memory that has been used
$operands
    result = torch.ops.$op($arguments)
    outputs = $outputs
    for name, view, original in operands:
        same = torch.allclose(view.cpu().double(), original.double(), 0, 0, equal_nan=True)
        if not same and not any(view is output for output in outputs):
            sys.exit(f"the input {name} was changed")
    actual = torch.as_tensor(outputs[$output]).cpu()
    actual = (actual.double() if actual.is_floating_point() else actual.long()).numpy()
    expected, allowed = data["expected"], data["allowed"]
    if actual.shape != expected.shape:
        sys.exit(f"the shape is {actual.shape}, expected {expected.shape}")
    with np.errstate(invalid="ignore"):
        right = (actual == expected) | (abs(actual - expected) <= allowed)
    wrong = ~(right | np.isnan(actual) & ~np.isfinite(expected))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        sys.exit(
            f"call {attempt + 1}: {wrong.sum()} of {wrong.size} elements are wrong; "
            f"at {at}, {actual[at]} should be {expected[at]}"
        )
print("the result is within its limit")
''')


def _storage_bytes(tensor: Tensor) -> Any:
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return measure.as_bytes(whole).numpy()


def _source(value: object, names: dict[int, str]) -> str:
    if isinstance(value, Tensor):
        return names[id(value)]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, names) for item in value)}]"
    return "device" if isinstance(value, torch.device) else repr(value)


def write(evidence: Evidence, folder: Path, device: torch.device, preamble: list[str]) -> Path:
    """Returns the script, whose name follows from its content."""
    call = evidence.call
    assert evidence.expected is not None
    tensors = {id(tensor): tensor for tensor in call.tensors}
    names = {key: f"x{number}" for number, key in enumerate(tensors)}
    arrays = {names[key]: _storage_bytes(tensor) for key, tensor in tensors.items()}
    allowed = torch.zeros(()) if evidence.allowed is None else evidence.allowed
    expected = (
        evidence.expected.double()
        if evidence.expected.is_floating_point()
        else evidence.expected.long()
    )
    # The judge counts only the outputs that a backward op was asked for.
    wanted = [index for index, is_wanted in enumerate(call.output_mask or ()) if is_wanted]
    arrays |= {"expected": expected.numpy(), "allowed": allowed.numpy()}
    keywords = (f"{name}={_source(value, names)}" for name, value in call.kwargs.items())
    set_up = [*preamble, f"device = torch.device({str(device)!r})", "torch.zeros(1).to(device)"]
    script = _SCRIPT.substitute(
        op=call.op,
        preamble="\n".join(f"    {line}" for line in set_up),
        version=torch.__version__,
        detail=ascii(evidence.measurement.detail),
        attempts=2000 if evidence.repeats > 1 else 3,
        operands="\n".join(
            f'    {names[key]} = operand("{names[key]}", {t.dtype}, {list(t.shape)}, '
            f"{list(t.stride())}, {t.storage_offset()})"
            for key, t in tensors.items()
        ),
        arguments=", ".join([*(_source(value, names) for value in call.args), *keywords]),
        outputs=_source(call.written, names)
        if call.written
        else "result if isinstance(result, (list, tuple)) else [result]",
        output=wanted[evidence.output] if wanted else evidence.output,
    )
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    path = folder / f"{base_name(call.op)}-{hashlib.sha256(script.encode()).hexdigest()[:8]}.py"
    files.write_atomically(path.with_suffix(".npz"), packed.getvalue())
    files.write_atomically(path, script)
    return path
