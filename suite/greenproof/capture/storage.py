"""A recording as a file: a ZIP of its description in JSON, and the raw bytes of each buffer.

It holds data only. An op is looked up by its name among those that torch knows, and is not run.
"""

import io
import math
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.call import HOST, Call
from greenproof.capture.function import Function, Value
from greenproof.capture.recording import Recording
from greenproof.limits.arithmetic import Conventions
from greenproof.support import files
from greenproof.support.errors import CommandError

SCHEMA = 1
LARGEST_FILE = 2**32
_MOST_ELEMENTS = 2**34  # of a tensor, which with strides of 0 takes no room in the file
_INDEX = "recording.json"
_OP_NAME = re.compile(r"([A-Za-z_]\w*)\.(\w+)\.(\w+)", re.ASCII)
_SETTINGS = torch.dtype, torch.layout, torch.memory_format
_BY_NAME = {str(value): value for value in vars(torch).values() if isinstance(value, _SETTINGS)}


@dataclass
class _StoredTensor:
    buffer: int
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int


@dataclass
class _StoredCall:
    op: str
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass
class _StoredFunction:
    steps: list[_StoredCall]
    results: list[int]
    is_written: list[bool]


@dataclass(kw_only=True)
class _Index:
    schema: Literal[1] = 1
    call: _StoredCall
    function: _StoredFunction | None = None
    on_host: list[int]
    label: str
    outputs: list[Any]
    conventions: Conventions
    side_effect: str | None = None
    default_dtype: str
    tensors: list[_StoredTensor] = field(default_factory=list)


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[int, tuple[int, Tensor]] = {}  # by id, so one passed twice stays one
        self.buffers: dict[int, tuple[int, torch.UntypedStorage]] = {}

    def value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if isinstance(value, Tensor):
            entry = len(self.tensors), value.resolve_conj().resolve_neg()
            return {"tensor": self.tensors.setdefault(id(value), entry)[0]}
        if isinstance(value, Value):
            return {"value": value.number}
        if isinstance(value, _SETTINGS):
            return {"setting": str(value)}
        if isinstance(value, torch.device):
            return {"device": "host"}
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {type(value).__name__: str(value)}
        # The judge has no use for a generator's state.
        return None if isinstance(value, torch.Generator) else value

    def call(self, call: Call) -> _StoredCall:
        kwargs = {name: self.value(value) for name, value in call.kwargs.items()}
        return _StoredCall(str(call.op), self.value(call.args), kwargs)

    def layout(self, tensor: Tensor) -> _StoredTensor:
        storage = tensor.untyped_storage()
        number = self.buffers.setdefault(storage._cdata, (len(self.buffers), storage))[0]
        place = list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset())
        return _StoredTensor(number, str(tensor.dtype), *place)


def save(recording: Recording, path: Path) -> None:
    encoder, call, function = _Encoder(), recording.call, None
    if isinstance(call.op, Function):
        steps, results = map(encoder.call, call.op.steps), call.op.results
        function = _StoredFunction([*steps], [y.number for y in results], call.op.is_written)
    index = _Index(
        call=encoder.call(call),
        function=function,
        on_host=sorted(call.on_host),
        label=call.label,
        outputs=encoder.value(recording.outputs),
        conventions=recording.conventions,
        side_effect=recording.side_effect,
        default_dtype=str(recording.default_dtype),
    )
    index.tensors = [encoder.layout(tensor) for _, tensor in encoder.tensors.values()]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX), files.to_json(index))
        for number, storage in encoder.buffers.values():
            data = torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage)
            archive.writestr(zipfile.ZipInfo(str(number)), data.numpy().tobytes())
    files.write_atomically(path, content.getvalue())


def _op(name: str) -> Any:
    found = _OP_NAME.fullmatch(name)
    try:
        assert found
        schema = torch._C._get_schema(f"{found[1]}::{found[2]}", found[3].removeprefix("default"))
    except (AssertionError, RuntimeError):
        raise CommandError(
            f"this torch has no op {name!r:.80}. Import the module that defines it, or use the "
            "torch that made the recording."
        ) from None
    # The judge runs an exact op on the host.
    if any(each.name == "filename" for each in schema.arguments):
        raise ValueError(f"{name} opens a file")
    return getattr(getattr(getattr(torch.ops, found[1]), found[2]), found[3])


def _decoded(value: Any, tensors: list[Tensor]) -> Any:
    match value:
        case list():
            return [_decoded(item, tensors) for item in value]
        case {"tensor": int(number)}:
            return tensors[number]
        case {"value": int(number)}:
            return Value(number)
        case {"setting": str(name)}:
            return _BY_NAME[name]
        case {"device": "host"}:
            return HOST
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case dict():
            raise ValueError(f"{value!r:.60} is no argument")
    return value


def _tensors(index: _Index, archive: zipfile.ZipFile) -> list[Tensor]:
    buffers = {
        number: torch.from_numpy(np.frombuffer(archive.read(str(number)), np.uint8).copy())
        for number in {each.buffer for each in index.tensors}
    }

    def tensor(stored: _StoredTensor) -> Tensor:
        dtype, data = _BY_NAME[stored.dtype], buffers[stored.buffer]
        if math.prod(stored.shape) > _MOST_ELEMENTS:
            raise ValueError(f"a tensor has over {_MOST_ELEMENTS:,} elements")
        whole = torch.empty(0, dtype=dtype, device=HOST).set_(data.untyped_storage())  # type: ignore[arg-type]
        return whole.as_strided(stored.shape, stored.strides, stored.offset)

    return [tensor(each) for each in index.tensors]


def _recording(archive: zipfile.ZipFile, path: Path) -> Recording:
    if any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist()):
        raise ValueError("it is compressed, and could unpack to any size")
    index = files.parse_record(_Index, archive.read(_INDEX), str(path), SCHEMA)
    tensors = _tensors(index, archive)

    def call(stored: _StoredCall, op: Any = None) -> Call:
        kwargs = {name: _decoded(value, tensors) for name, value in stored.kwargs.items()}
        return Call(op or _op(stored.op), tuple(_decoded(stored.args, tensors)), kwargs)

    op = None
    if function := index.function:
        steps, results = [*map(call, function.steps)], [*map(Value, function.results)]
        op = Function(index.call.op, steps, results, function.is_written)
    before = call(index.call, op)
    before.on_host, before.label = frozenset(index.on_host), index.label
    outputs, dtype = _decoded(index.outputs, tensors), _BY_NAME[index.default_dtype]
    if not isinstance(dtype, torch.dtype) or any(not isinstance(y, Tensor | None) for y in outputs):
        raise ValueError("an output or its default type is of the wrong kind")
    return Recording(before, outputs, index.conventions, index.side_effect, dtype)


def load(path: Path) -> Recording:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise CommandError(f"{path} is larger than 4 GiB, the limit. Is it the right file?")
        with zipfile.ZipFile(path) as archive:
            return _recording(archive, path)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror or error}.") from None
    except (
        zipfile.BadZipFile,
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise CommandError(
            f"{path} is no recording, or is damaged: {error!s:.200}. Produce it again."
        ) from None
