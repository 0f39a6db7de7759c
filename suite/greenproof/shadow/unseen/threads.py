"""A dispatch mode holds for one thread, and a streamed generation runs in another."""

import _thread
import asyncio
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures import thread as executors
from contextlib import contextmanager, nullcontext
from multiprocessing import pool
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from greenfit.devices.vendor import overridden
from greenproof.capture.call import Call
from greenproof.capture.dispatch import Watcher, computes, proceed
from greenproof.records.shadows import THREADS
from greenproof.shadow import origins
from greenproof.shadow.unseen import (
    NoteGap,
    around_each_call,
    before_each_call,
    is_in,
    stack,
    without_partials,
)

_POOL_WORKER = pool.worker.__code__  # type: ignore[attr-defined]
_open_blocks: list[NoteGap] = []  # of all shadows, in the order in which they were entered


def is_watched_by(mode: TorchDispatchMode) -> bool:
    """Not inside an op's kernel, which runs with the mode set aside."""
    return mode in _python_dispatch._get_current_dispatch_mode_stack()


@contextmanager
def under(mode: TorchDispatchMode) -> Iterator[None]:
    if is_watched_by(mode):
        yield
        return
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


def _target(thread: Any) -> Any:
    """What it runs, or waits to run. A cancelled timer has nothing."""
    if isinstance(thread, threading.Timer):
        return None if thread.finished.is_set() else without_partials(thread.function)
    target = getattr(thread, "_target", None)
    return type(thread).run if target is None else without_partials(target)


def _is_in_a_users_file(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return bool(code and origins.is_a_users_file(code.co_filename))


def _is_the_users(target: Any) -> bool:
    """Or a model's, as `model.generate` is, with no frame from the user's files."""
    function = target if inspect.isroutine(target) else type(target).__call__
    is_a_models = isinstance(getattr(target, "__self__", target), nn.Module)
    return is_a_models or _is_in_a_users_file(inspect.unwrap(function, stop=_is_in_a_users_file))


def _has_work_of_its_own(thread: threading.Thread) -> bool:
    """An executor's threads wait for tasks, which are counted themselves."""
    target = _target(thread)
    module = str(getattr(target, "__module__", ""))
    return thread.is_alive() and target is not None and not module.startswith("concurrent.futures")


def _is_from_torch(error: BaseException | None) -> bool:
    """Or was raised in place of one that was."""
    if error is None:
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_inside = (
        is_in(each, "torch", "greenproof") and not is_in(each, __name__) for each in frames
    )
    return any(is_inside) or _is_from_torch(error.__context__)


def _at_work() -> Iterator[threading.Thread]:
    """Those that run the user's code or model, or wait for some. Notebooks have others."""
    frames = sys._current_frames()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        codes = [each.f_code for each in stack(frames.get(thread.ident or 0))]
        is_a_users = any(origins.is_a_users_file(each.co_filename) for each in codes)
        is_busy = is_a_users or {_POOL_WORKER, origins.MODULE_CALL} & set(codes)
        if is_busy or _is_the_users(_target(thread)):
            yield thread


def _snapshot(held: WeakValueDictionary[int, Any]) -> list[Any]:
    """To iterate over it would fail if another thread added to it meanwhile."""
    return [each for reference in held.valuerefs() if (each := reference()) is not None]


class _InACallback(Watcher):
    """To judge there could deadlock, as the thread is one that collectives wait for."""

    def __init__(self, note: NoteGap) -> None:
        super().__init__()
        self._note = note

    def handle(self, call: Call) -> Any:
        if computes(call.op):
            self._note(THREADS, "a future's callback ran ops in a thread of torch's own")
        return proceed(call)


@contextmanager
def watching(mode: TorchDispatchMode, note: NoteGap) -> Iterator[Callable[[], None]]:
    """Extends the mode to new threads, and to the tasks of earlier executors and event loops.

    Call what it gives while the mode still judges, or work could end unseen in between.
    """
    # A look at their stacks would miss those that are queued, or in a library's code.
    started, tasks = WeakValueDictionary[int, Any](), WeakValueDictionary[int, Any]()

    def submit(original: Callable[..., Future[Any]], /, *args: Any, **kwargs: Any) -> Future[Any]:
        task = original(*args, **kwargs)
        tasks[id(task)] = task
        return task

    def watch(thread: Any) -> None:
        run = thread.run
        started[id(thread)] = thread

        def run_watched() -> None:
            vars(thread).pop("run", None)  # an enclosing shadow's wrapper may have done so
            try:
                with under(mode):
                    run()
            except Exception as error:
                if _is_from_torch(error):
                    note(THREADS, f"an op's error ended the thread {thread.name}")
                raise

        thread.run = run_watched

    def add_callback(add: Callable[..., Any], future: object, callback: Callable[..., Any]) -> Any:
        def run(done: object) -> Any:
            with under(mode if is_watched_by(mode) else _InACallback(note)):
                return callback(done)

        return add(future, run)

    def note_bare_thread(*_: object) -> None:
        note(THREADS, "a thread was started through _thread")

    def note_rpc(*_: object, **__: object) -> None:
        note(THREADS, "torch.distributed.rpc serves calls in threads of its own")

    def note_unfinished() -> None:
        if not all(task.done() for task in _snapshot(tasks)):
            note(THREADS, "an executor's task had not finished when the shadow ended")
        for thread in {*_at_work(), *filter(_has_work_of_its_own, _snapshot(started))} - earlier:
            if not thread.daemon:  # which would end with the program
                note(THREADS, f"the thread {thread.name} was still running when the shadow ended")

    for thread in (earlier := set(_at_work())):
        note(THREADS, f"the thread {thread.name} was running before the shadow started")
    rpc = sys.modules.get("torch.distributed.rpc.backend_registry")
    with (
        before_each_call(threading.Thread, "start", watch),
        around_each_call(executors.ThreadPoolExecutor, "submit", submit),
        before_each_call(_thread, "start_new_thread", note_bare_thread),
        around_each_call(torch._C.Future, "then", add_callback),
        around_each_call(torch._C.Future, "add_done_callback", add_callback),
        before_each_call(rpc, "init_backend", note_rpc) if rpc else nullcontext(),
        overridden(executors._WorkItem, "run", under(mode)(executors._WorkItem.run)),
        overridden(asyncio.Handle, "_run", under(mode)(asyncio.Handle._run)),
    ):
        _open_blocks.append(note)
        try:
            yield note_unfinished
        finally:
            # Modes and patches come off in the reverse order, whoever put them on.
            for each in _open_blocks if _open_blocks[-1] != note else ():
                each(THREADS, "two shadows overlapped, and neither enclosed the other")
            _open_blocks.remove(note)
