"""A recording as a file: a ZIP of its description in JSON, and the raw bytes of each buffer.

It holds data only. An op is looked up by its name among those that torch knows, and is not run.
"""

import io
import math
import re
import zipfile
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from greenproof.capture.call import HOST, Call
from greenproof.capture.function import Function, Reference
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


class UnknownHere(CommandError):
    """The recording may be sound."""


@dataclass(kw_only=True)
class _Description:
    """Whatever JSON has no type for is a table with one key, which names its kind."""

    schema: Literal[1] = 1
    call: Any
    outputs: list[Any]
    default_dtype: Any
    conventions: Conventions
    side_effect: str | None = None
    tensors: list[Any]  # each as its buffer, type, shape, strides and offset


def save(recording: Recording, path: Path) -> None:
    tensors: dict[int, Tensor] = {}  # by id, so that one which is passed twice stays one
    buffers: dict[int, torch.UntypedStorage] = {}

    def encoded(value: Any) -> Any:
        match value:
            case list() | tuple():
                return [*map(encoded, value)]
            case Tensor():
                tensors.setdefault(id(value), value.resolve_conj().resolve_neg())
                return {"tensor": [*tensors].index(id(value))}
            case Call(op, args, kwargs, on_host, label):
                keywords = {name: encoded(each) for name, each in kwargs.items()}
                return {"call": [encoded(op), encoded(args), keywords, sorted(on_host), label]}
            case Function():
                return {"function": encoded([getattr(value, each.name) for each in fields(value)])}
            case Reference(number):
                return {"reference": number}
            case torch._ops.OpOverload():
                return {"op": str(value)}
            case torch.device():
                return {"device": "host"}
            case torch.Generator():  # whose state the judge has no use for
                return None
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {type(value).__name__: str(value)}
        return {"setting": str(value)} if isinstance(value, _SETTINGS) else value

    def layout(x: Tensor) -> Any:
        buffers.setdefault(key := x.untyped_storage()._cdata, x.untyped_storage())
        return encoded([[*buffers].index(key), x.dtype, x.shape, x.stride(), x.storage_offset()])

    description = _Description(
        call=encoded(recording.call),
        outputs=encoded(recording.outputs),
        default_dtype=encoded(recording.default_dtype or torch.get_default_dtype()),
        conventions=recording.conventions,
        side_effect=recording.side_effect,
        tensors=[*map(layout, tensors.values())],
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX), files.to_json(description, indented=False))
        for number, buffer in enumerate(buffers.values()):
            data = torch.empty(0, dtype=torch.uint8, device=HOST).set_(buffer)
            archive.writestr(zipfile.ZipInfo(str(number)), data.numpy().tobytes())
    files.write_atomically(path, content.getvalue())


def _op(name: str) -> Any:
    namespace, packet, overload = found.groups() if (found := _OP_NAME.fullmatch(name)) else "???"
    try:
        schema = torch._C._get_schema(f"{namespace}::{packet}", overload.removeprefix("default"))
    except RuntimeError:
        raise UnknownHere(
            f"this torch has no op {name!r:.80}. Import the module that defines it, or use the "
            "torch that made the recording."
        ) from None
    if any(each.name == "filename" for each in schema.arguments):
        raise ValueError(f"{name} opens a file")  # and the judge runs an exact op on the host
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _recording(archive: zipfile.ZipFile, path: Path) -> Recording:
    if any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist()):
        raise ValueError("it is compressed, and could unpack to any size")
    stored = files.parse_record(_Description, archive.read(_INDEX), str(path), SCHEMA)

    @cache
    def buffer(number: int) -> Any:
        data = np.frombuffer(archive.read(str(number)), np.uint8)
        return torch.from_numpy(data.copy()).untyped_storage()

    @cache
    def tensor(number: int) -> Tensor:
        which, dtype, shape, strides, offset = decoded(stored.tensors[number])
        if math.prod(map(int, shape)) > _MOST_ELEMENTS:
            raise ValueError(f"a tensor has over {_MOST_ELEMENTS:,} elements")
        whole = torch.empty(0, dtype=dtype, device=HOST).set_(buffer(which))
        return whole.as_strided(shape, strides, offset)

    def decoded(value: Any) -> Any:
        match value:
            case list():
                return [*map(decoded, value)]
            case {"tensor": int(number)}:
                return tensor(number)
            case {
                "call": [{"op": _} | {"function": _} as op, args, dict(kwargs), on_host, str(label)]
            }:
                keywords = {name: decoded(each) for name, each in kwargs.items()}
                return Call(decoded(op), tuple(decoded(args)), keywords, frozenset(on_host), label)
            case {"function": [str(name), [*steps], [*results], [*writes], forms, labels, *sizes]}:
                if not all(isinstance(each, dict) and "call" in each for each in steps):
                    raise ValueError("a function's step is no call")
                described = [*map(bool, writes)], decoded(forms), [*map(str, labels)]
                return Function(name, decoded(steps), decoded(results), *described, *sizes)
            case {"reference": int(number)}:
                return Reference(number)
            case {"op": str(name)}:
                return _op(name)
            case {"device": "host"}:
                return HOST
            case {"setting": str(name)}:
                return _BY_NAME[name]
            case {"float": str(text)} | {"complex": str(text)}:
                return (float if "float" in value else complex)(text)
            case dict():
                raise ValueError(f"{value!r:.60} is of no known kind")
        return value

    match decoded([stored.call, stored.outputs, stored.default_dtype]):
        case [Call() as call, outputs, torch.dtype() as dtype] if all(
            isinstance(each, Tensor | None) for each in outputs
        ):
            return Recording(call, outputs, stored.conventions, stored.side_effect, dtype)
    raise ValueError("its call, an output or its default type is of the wrong kind")


def load(path: Path) -> Recording:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise CommandError(f"{path} is larger than 4 GiB, the limit. Is it the right file?")
        with zipfile.ZipFile(path) as archive:
            return _recording(archive, path)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # zipfile and torch each have many kinds for bad data
        if isinstance(error, CommandError):
            raise
        raise CommandError(
            f"{path} is no recording, or is damaged: {error!s:.200}. Produce it again."
        ) from None
