"""Python runs a signal handler wherever it is: mostly in the shadow, with no mode or autograd."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from greenproof.shadow.unseen import around_each_call, threads
from greenproof.support import signals

_C: Any = torch._C


@dataclass
class _InContext:
    handler: Callable[[int, Any], object]
    context: Callable[[], Any]

    def __call__(self, number: int, frame: Any) -> None:
        with self.context():
            self.handler(number, frame)


def _unwrapped(handler: object) -> Any:
    return handler.handler if isinstance(handler, _InContext) else handler


@contextmanager
def _as_in_the_program(mode: TorchDispatchMode, keys: tuple[Any, Any], lock: Any) -> Iterator[None]:
    with ExitStack() as contexts:
        if lock._is_owned():  # the handler may wait for a thread, as to save a checkpoint
            contexts.callback(lock._acquire_restore, lock._release_save())
        if not threads.is_watched_by(mode):
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(_C._ForceDispatchKeyGuard(*keys))
            contexts.enter_context(threads.under(mode))
        yield


@contextmanager
def watching(mode: TorchDispatchMode, lock: threading.RLock) -> Iterator[None]:
    """Gives the handlers this mode, and torch's state as it is now. The program sees no wrapper."""
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    context = partial(_as_in_the_program, mode, keys, lock)

    def install(original: Any, number: int, handler: Any) -> Any:
        is_the_programs = callable(handler) and handler is not signal.default_int_handler
        wrapped = _InContext(handler, context) if is_the_programs else handler
        return _unwrapped(original(number, wrapped))

    def look_up(original: Any, number: int) -> Any:
        return _unwrapped(original(number))

    def handlers() -> dict[int, Any]:
        found = {number: signal.getsignal(number) for number in signal.valid_signals()}
        return {number: handler for number, handler in found.items() if callable(handler)}

    if not signals.is_in_the_main_thread():
        yield
        return
    with ExitStack() as undo:
        last: dict[int, Any] = {}
        undo.callback(lambda: [signal.signal(*each) for each in last.items()])
        undo.enter_context(around_each_call(_signal, "signal", install))
        undo.enter_context(around_each_call(_signal, "getsignal", look_up))
        undo.callback(lambda: last.update(handlers()))
        for number, handler in handlers().items():
            signal.signal(number, handler)
        yield
