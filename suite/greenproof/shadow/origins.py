"""Finds the source line and the module behind an op, from Python's stack.

Hooks would change the path that some modules take, and with it their results.
"""

import sys
import sysconfig
import weakref
from functools import cache, lru_cache, partial
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn

import greenproof
from greenproof.records.shadows import Origin

_C: Any = torch._C
MODULE_CALL = nn.Module._call_impl.__code__
_HIDDEN = tuple(f"{Path(str(package.__file__)).parent}/" for package in (torch, greenproof))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TYPED_IN = "<stdin>", "<python-input", "<ipython-input"
_FORWARD_CALLS_KEPT = 2**16


@cache
def _owner(filename: str) -> tuple[Literal["user", "library", None], str]:
    """Whose file it is, and its name without this machine's folders."""
    path = Path(filename)
    if filename.startswith(("<frozen", *_HIDDEN)) or f"{path.parent.as_posix()}/".startswith(
        _HIDDEN
    ):
        return None, ""
    for packages in {"site-packages", "dist-packages"} & set(path.parts):
        return "library", "/".join(path.parts[path.parts.index(packages) + 1 :])
    if filename.startswith(_STANDARD_LIBRARY):
        return None, ""
    return "user", path.name


def is_a_users_file(filename: str) -> bool:
    is_generated = filename.startswith("<") and not filename.startswith(_TYPED_IN)
    return _owner(filename)[0] == "user" and not is_generated


def is_outside_torch(filename: str) -> bool:
    return _owner(filename)[0] is not None


def short_name(filename: str, line: int) -> str:
    return f"{_owner(filename)[1] or Path(filename).name}:{line}"


@lru_cache(maxsize=2**12)
def _origin(user: tuple[str, int] | None, library: tuple[str, int] | None, module: str) -> Origin:
    source, inner = (place and short_name(*place) for place in (user, library))
    return Origin(source, inner, module or None)


class Origins:
    def __init__(self) -> None:
        self._paths: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        # By the sequence number of their autograd node, which is all that a backward op knows.
        self._forward: list[tuple[int, Origin] | None] = [None] * _FORWARD_CALLS_KEPT
        self._next_node = -1

    def _path(self, frames: list[FrameType]) -> str:
        """Of the innermost module, from the outermost one that holds it."""
        innermost = frames[0].f_locals["self"]
        for frame in reversed(frames):
            if (known := self._paths.get(id(innermost))) and known[0]() is innermost:
                return known[1]
            root = frame.f_locals["self"]
            for name, module in root.named_modules(prefix=type(root).__name__):
                forget = partial(self._paths.pop, id(module))
                self._paths[id(module)] = weakref.ref(module, forget), name
        return type(innermost).__name__

    def _from_the_stack(self) -> Origin:
        frame: FrameType | None = sys._getframe(2)
        user = library = None
        modules = []
        while frame:
            code = frame.f_code
            if code is MODULE_CALL:
                modules.append(frame)
            elif not user and (owner := _owner(code.co_filename)[0]):
                if owner == "user":
                    user = code.co_filename, frame.f_lineno
                elif not library:
                    library = code.co_filename, frame.f_lineno
            frame = frame.f_back
        return _origin(user, library, self._path(modules) if modules else "")

    def note_forward(self) -> None:
        """Called at every op. Autograd has made the op's node by now, if it makes one."""
        if (number := _C._autograd._get_sequence_nr()) != self._next_node:
            self._next_node = number
            if _C._current_autograd_node() is None:
                self._forward[(number - 1) % _FORWARD_CALLS_KEPT] = (
                    number - 1,
                    self._from_the_stack(),
                )

    def current(self) -> Origin:
        node, here = _C._current_autograd_node(), self._from_the_stack()
        if node is None or (here.module and torch.is_grad_enabled()):  # recomputed by a checkpoint
            return here
        # One op may make several nodes, as an in-place op on a view does.
        for number in range(node._sequence_nr(), node._sequence_nr() + 3):
            if (kept := self._forward[number % _FORWARD_CALLS_KEPT]) and kept[0] == number:
                return Origin(kept[1].source, kept[1].library, kept[1].module, backward=True)
        return Origin(here.source, here.library, here.module, backward=True)
