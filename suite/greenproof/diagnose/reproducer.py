"""Writes one bad call as a script and its data, fit for a bug report."""

import hashlib
import io
import math
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.call import Call
from greenproof.capture.copies import storage_key, storage_of
from greenproof.capture.function import Function, Reference
from greenproof.capture.recorder import Recorder
from greenproof.capture.side_effects import IS_NO_VIEW, SHARES_MEMORY
from greenproof.diagnose import locations, shrinking
from greenproof.diagnose.suspect import Suspect
from greenproof.judge import Judgement, judge
from greenproof.limits.axes import BLOCK
from greenproof.limits.schema import tensors_in
from greenproof.numerics import measure, tf32
from greenproof.support import files
from greenproof.support.errors import CommandError

_SCRIPT = Template('''\
"""Shows one wrong result of $op. Exits with 1 while the fault is there."""

import sys
import traceback
from math import inf, nan
from pathlib import Path

import numpy as np
import torch

# Any other failure exits with 2, so that it is not taken for the fault.
sys.excepthook = lambda *error: (traceback.print_exception(*error), sys.exit(2))
sys.path.append("")  # the device's module may lie in the current folder
try:
$preamble
except Exception as error:
    print(f"the device cannot be set up ({error!r}). Is it on PYTHONPATH?", file=sys.stderr)
    sys.exit(2)
torch.set_default_dtype(torch.float32)
if torch.empty(0).device.type != "cpu":
    torch.set_default_device(None)
data = np.load(Path(__file__).with_suffix(".npz"))  # with the CRC-32 $checksum
$switches# Seen on torch $version: $detail
# Wrong there: $where


def operand(name, dtype, shape, strides, offset, on=device, conjugate=False):
    storage = torch.from_numpy(data[name]).view(dtype)
    if name not in buffers:
        buffers[name] = storage.to(on, copy=True)
    views = [each.as_strided(shape, strides, offset) for each in (buffers[name], storage)]
    view, original = [each.conj() for each in views] if conjugate else views
    operands.append((name, view, original))
    return view


def in_place_of(original, buffer):
    view = buffer.as_strided(original.shape, original.stride(), original.storage_offset())
    return view.conj() if original.is_conj() else view


def flat(result):
    if isinstance(result, (list, tuple)):
        return [each for item in result for each in flat(item)]
    return [] if result is None else [result]


${definition}for attempt in range($attempts):
    operands, buffers = [], {}
    dirty_blocks = [torch.full((data[name].size,), nan).to(device) for name in data.files]
    del dirty_blocks  # some faults need memory that has been used
$operands
    result = $callable($arguments)
    written = $written
    outputs = [each for each in flat($returned) if not any(each is w for w in written)] + written
    for name, view, original in operands:
        same = torch.allclose(view.cpu().cdouble(), original.cdouble(), 0, 0, equal_nan=True)
        if not same and not any(view is output for output in outputs):
            sys.exit(f"the input {name} was changed")
    for name in {name for name, view, _ in operands if any(view is each for each in written)}:
        restored = buffers[name].cpu()[: data[name].size // buffers[name].element_size()].clone()
        for _, view, original in (each for each in operands if each[0] == name):
            if any(view is each for each in written):
                in_place_of(original, restored).copy_(original)
        if restored.view(torch.uint8).numpy().tobytes() != data[name].tobytes():
            sys.exit(f"the op wrote to {name} outside its output")
$check''')
_PASSED = 'print("the result is within its limit")\n'
_VALUES = Template("""\
    actual = outputs[$output]
    for name, view, original in operands:
        # A write must reach the base. An output that was resized has left it.
        if view is actual and view.shape == original.shape:
            actual = in_place_of(original, buffers[name].cpu())
    actual = actual.cpu() if torch.is_tensor(actual) else torch.tensor(np.array(actual))
    actual = torch.view_as_real(actual.resolve_conj()) if actual.is_complex() else actual
    actual = (actual.double() if actual.is_floating_point() else actual.long()).numpy()
    expected, allowed = data["expected"], data["allowed"]
    if actual.shape != expected.shape:
        sys.exit(f"the shape is {actual.shape}, expected {expected.shape}")
    with np.errstate(invalid="ignore"):
        right = (actual == expected) | (abs(actual - expected) <= allowed) | np.isinf(allowed)
    wrong = ~(right | np.isnan(actual) & ~np.isfinite(expected))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        sys.exit(
            f"call {attempt + 1}: {wrong.sum()} of {wrong.size} elements are wrong; "
            f"at {at}, {actual[at]} should be {expected[at]}"
        )
""")
_STATISTIC = Template("""\
    share = np.nansum(data["weights"] * (actual - expected) ** $power)
    if share > 1:
        sys.exit(f"call {attempt + 1}: together, the errors are {share:.3g} times their limit")
""")
_FORM = Template("""\
    if [(y.dtype, list(y.shape)) for y in outputs if torch.is_tensor(y)] == $forms:
        sys.exit($detail)
""")
_UNCHANGED = Template("""\
    joined = torch.cat([y.cpu().cdouble().flatten() for y in outputs if torch.is_tensor(y)])
    if np.array_equal(joined.numpy(force=True), data["seen"], True):
        sys.exit($detail)
print("the result has changed, and this script cannot judge it. Run greenproof again.")
sys.exit(4)
""")
_PLACE = """\
    if outputs[0].device != torch.empty(0, device=device).device:
        sys.exit(f"the result is on {outputs[0].device}")
"""
_SHARED = """\
    inputs = {view.untyped_storage().data_ptr() for _, view, _ in operands}
    results = [y.untyped_storage().data_ptr() for y in outputs if y.numel()]
    if inputs.intersection(results) or len(set(results)) < len(results):
        sys.exit("a result shares memory that it should not")
"""
_COPIED = """\
    if not torch._C._is_alias_of(outputs[0], x0):
        sys.exit("the result is a copy, and should be a view")
"""
# As the region reached Inductor. Tracing it again would rearrange its writes.
_INDUCTOR = """\
def compiled(*inputs):
    from torch._inductor import compile_fx, config, decomposition
    from torch.fx.experimental.proxy_tensor import make_fx

    config.fx_graph_cache, config.compile_threads = False, 1  # none can start at exit
    graph = make_fx(lambda *x: region(*x), decomposition.select_decomp_table(), "fake")(*inputs)
    return compile_fx.compile_fx_inner(graph, list(inputs))(list(inputs))

"""
_ALIASES = """\
    views = [view for _, view, _ in operands]
    both = (flat(each) + views for each in (result, region(*views)))
    found, eager = (len({y.untyped_storage().data_ptr() for y in each}) for each in both)
    if found < eager:
        sys.exit("an output shares memory that it should not")
"""


def _source(value: object, names: dict[int, str]) -> str:
    if isinstance(value, Tensor):
        return names[id(value)]
    if isinstance(value, Reference):
        return f"values[{value.number}]"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, names) for item in value)}]"
    return "device" if isinstance(value, torch.device) else repr(value)


def _arguments(call: Call, names: dict[int, str]) -> str:
    keywords = (f"{name}={_source(value, names)}" for name, value in call.kwargs.items())
    return ", ".join([*(_source(value, names) for value in call.args), *keywords])


def _definition(function: Function, compiler: str) -> str:
    """A region's graph as Python. It has no constants but its inputs."""
    steps = (f"    values += every(torch.ops.{s.op}({_arguments(s, {})}))" for s in function.steps)
    lines = [
        "def every(result):",
        "    is_several = isinstance(result, (list, tuple))",
        "    return [y for item in result for y in every(item)] if is_several else [result]",
        "\n",
        "def region(*values):",
        "    values = list(values)",
        *steps,
        f"    return {_source(function.results, {})}",
        "\n",
        _INDUCTOR
        if compiler == "inductor"
        else f"compiled = torch.compile(region, backend={compiler!r})\n",
    ]
    return "".join(f"{line}\n" for line in lines)


def compiled(function: Function, compiler: str, device: torch.device) -> Callable[..., Any]:
    """As its script would compile it."""
    names: dict[str, Any] = {"torch": torch, "device": device, "inf": math.inf, "nan": math.nan}
    exec(_definition(function, compiler), names)
    return names["compiled"]  # type: ignore[no-any-return]


def _operand(name: str, buffer: str, tensor: Tensor, *, on_host: bool) -> str:
    layout = f"{list(tensor.shape)}, {list(tensor.stride())}, {tensor.storage_offset()}"
    place = ', on="cpu"' if on_host else ""
    place += ", conjugate=True" * tensor.is_conj()
    return f'    {name} = operand("{buffer}", {tensor.dtype}, {layout}{place})'


def _check(found: Judgement, detail: str) -> tuple[str, dict[str, Tensor]]:
    """The last lines, which show the fault, and the data that they need."""
    outputs, expected = found.recording.outputs, found.expected
    if expected is None and found.recording.side_effect:  # others are looked for in every script
        effect = found.recording.side_effect
        lines = _PLACE * ("left its result" in effect) + _ALIASES * ("the memory of" in effect)
        return lines + {SHARES_MEMORY: _SHARED, IS_NO_VIEW: _COPIED}.get(effect, "") + _PASSED, {}
    if found.is_of_form:
        forms = [(y.dtype, list(y.shape)) for y in tensors_in(outputs)]
        return _FORM.substitute(forms=forms, detail=detail) + _PASSED, {}
    if expected is None:  # as for singular vectors, of which many are right
        seen = torch.cat([y.to(torch.cdouble).flatten() for y in tensors_in(outputs)])
        return _UNCHANGED.substitute(detail=detail), {"seen": seen}
    lines = _VALUES.substitute(output=len(tensors_in(outputs[: found.output])))
    data = {"expected": expected.double() if expected.is_floating_point() else expected.long()}
    data["allowed"] = torch.zeros(()) if found.allowed is None else found.allowed
    if found.statistic:
        lines += _STATISTIC.substitute(power=found.statistic.power)
        data["weights"] = found.statistic.weights
    return lines + _PASSED, data


def _write(found: Judgement, suspect: Suspect, folder: Path, set_up: list[str]) -> Path:
    """Returns the script, whose name follows from its content."""
    call, detail = found.recording.call, ascii(found.measurement.detail.replace("±", "+-"))
    check, data = _check(found, detail)
    tensors = {id(tensor): tensor for tensor in call.tensors}
    on_host = {id(call.tensors[position]) for position in call.on_host}
    names = {key: f"x{number}" for number, key in enumerate(tensors)}
    buffers: dict[object, str] = {}
    arrays: dict[str, Any] = {name: each.numpy() for name, each in data.items()}
    operands = []
    for key, tensor in tensors.items():
        buffer = buffers.setdefault(storage_key(tensor), names[key])
        arrays[buffer] = measure.as_bytes(storage_of(tensor)).numpy()
        operands.append(_operand(names[key], buffer, tensor, on_host=key in on_host))
    # Only the outputs that a backward op was asked for count.
    wanted = [f"result[{i}]" for i, is_wanted in enumerate(call.output_mask or ()) if is_wanted]
    np.savez_compressed(packed := io.BytesIO(), **arrays)
    script = _SCRIPT.substitute(
        checksum=f"{zlib.crc32(packed.getvalue()):08x}",
        op=re.sub(r"[^\w .:,]", "_", str(call.op)),
        callable="compiled" if suspect.compiler else f"torch.ops.{call.op}",
        definition=_definition(call.op, suspect.compiler) if suspect.compiler else "",
        preamble="\n".join(f"    {line}" for line in set_up),
        version=torch.__version__,
        switches="".join(f"{line}\n" for line in tf32.set_up_code()),
        detail=detail,
        where=locations.describe(found.wrong),
        attempts=1 if suspect.compiler else 2000 if suspect.repeats > 1 else 3,
        check=check,
        operands="\n".join(operands),
        arguments=_arguments(call, names),
        written=_source(call.written, names),
        returned=f"[{', '.join(wanted)}]" if wanted else "result",
    )
    digest = hashlib.sha256(script.encode()).hexdigest()[:8]
    stem = re.sub(r"\W+", "_", call.name, flags=re.ASCII)[:80]
    path = folder / f"{stem}-{digest}.py"
    files.write_atomically(path.with_suffix(".npz"), packed.getvalue())
    files.write_atomically(path, script)
    return path


def draft(
    suspect: Suspect, recorder: Recorder, folder: Path, preamble: list[str]
) -> tuple[Path, Judgement] | None:
    """The script for the smallest call that still fails. No script can judge random draws."""
    recording = suspect.judgement.recording

    def whole() -> Judgement | None:
        found = judge(recording, suspect.policy.standalone())
        can_be_shown = found.expected is not None or found.is_of_form
        return found if found.status == "wrong" and can_be_shown else None

    def smaller() -> Judgement | None:
        return shrinking.smallest(recording.call, recorder, suspect.policy)

    if isinstance(recording.call.op, Function):  # which only a compiler can run again
        if not suspect.compiler:
            return None
        found: Judgement | None = suspect.judgement
    elif any(each.numel() > BLOCK for each in recording.call.tensors):
        found = smaller() or whole()  # which needs float64 copies of all of it
    elif found := whole():
        found = smaller() or found
    if not found and suspect.judgement.status == "wrong" and not recording.call.is_random:
        found = replace(suspect.judgement, expected=None)
    if not found:
        return None
    device = f"device = torch.device({str(recorder.device)!r})"
    set_up = [*preamble, *recorder.vendor.set_up_code(), device, "torch.zeros(1).to(device)"]
    with suppress(CommandError):  # a full disk must not hide the failure itself
        return _write(found, suspect, folder, set_up), found
    return None
