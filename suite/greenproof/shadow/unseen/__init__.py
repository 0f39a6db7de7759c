"""Notices the work that no dispatch mode sees, so that it cannot pass for judged."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any

from greenfit.devices.vendor import overridden

NoteGap = Callable[[str, str], None]  # takes the gap's name and the reason


@contextmanager
def _replaced(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Pickle looks for a function of `os` in `posix` or `nt`."""
    with ExitStack() as undo:
        for each in (os, sys.modules[os.name]) if owner is os else (owner,):
            undo.enter_context(overridden(each, name, wrapper))
        yield


@contextmanager
def before_each_call(owner: object, name: str, observe: Callable[..., None]) -> Iterator[None]:
    """`observe` gets the arguments of each call of a function or a method, and then it runs."""
    original = getattr(owner, name)

    @wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        observe(*args, **kwargs)
        return original(*args, **kwargs)

    with _replaced(owner, name, observed):
        yield


@contextmanager
def around_each_call(owner: object, name: str, run: Callable[..., Any]) -> Iterator[None]:
    """`run` gets the function or method itself, and then its arguments."""
    original = getattr(owner, name)
    with _replaced(owner, name, wraps(original)(lambda *a, **k: run(original, *a, **k))):
        yield


def is_in(frame: FrameType, *packages: str) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(tuple(f"{package}." for package in packages))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def is_called_from(*packages: str) -> bool:
    return any(is_in(frame, *packages) for frame in stack(sys._getframe()))


def without_partials(function: object) -> object:
    return without_partials(function.func) if isinstance(function, partial) else function


def is_pythons_own(function: object) -> bool:
    function = without_partials(function)
    module = str(getattr(function, "__module__", "builtins"))  # None for a method written in C
    return module.partition(".")[0] in sys.stdlib_module_names
