"""Child processes. One that is not followed is a gap, unless it is a fork that did no work."""

import mmap
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing import pool, popen_fork, util
from multiprocessing.managers import SyncManager
from multiprocessing.process import BaseProcess
from pathlib import Path, PurePath
from typing import Any, Protocol
from unittest import mock

from torch.utils.data import get_worker_info

from greenproof.records.shadows import CHILD_PROCESSES
from greenproof.shadow.unseen import (
    NoteGap,
    around_each_call,
    before_each_call,
    is_called_from,
    is_in,
    is_pythons_own,
)

# Programs that training scripts and their libraries start, and that run no torch.
_UTILITIES = """
    amd-smi as aws basename c++ cat cc cd chmod clang clang++ clear cp curl cut date df dirname du
    echo ffmpeg ffprobe file free g++ gcc git git-lfs grep gsutil gunzip gzip head hipcc hipconfig
    hostname id ld ldconfig ldd ln ls lsb_release lscpu lspci mkdir mv nproc npu-smi nvcc nvidia-smi
    objdump printf ps ptxas pwd rm rocm-smi rocminfo rsync sleep sort stty sw_vers sync sysctl tail
    tar test touch tput tr true uname unzip wandb-core wc wget which whoami xpu-smi zip
"""
_PATHS = str, bytes, os.PathLike
_COMPILERS = ("torch._inductor", "torch.utils.cpp_extension", "triton")
_PROJECT = Path.cwd()
_POOL_PATIENCE = 30  # seconds, in which idle workers store their results
_START_PATIENCE = 5  # seconds

_TO_EXPORT: ContextVar[dict[str, str] | None] = ContextVar("to_export", default=None)
_FORKS: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _FORKS.append(None))


def programs_in(command_line: str) -> list[str]:
    """The first word of each command in a line for the shell, after any variables."""
    commands = re.split(r"[;|&\n(`]", re.sub(r">&|&>", ">", command_line))
    words = (
        [each for each in command.split() if not re.match(r"\w+=", each)] for command in commands
    )
    return [each[0] for each in words if each]


def _is_standard(name: str, maker: object, *_: object) -> bool:
    """Of the kinds that a manager serves. A program may have added its own to SyncManager's."""
    return name in SyncManager._registry and is_pythons_own(maker)  # type: ignore[attr-defined]


def _is_helper(process: BaseProcess) -> bool:
    """A data loader's worker, or a server of the standard library's own shared objects."""
    target = getattr(process, "_target", None)
    if getattr(target, "__qualname__", None) == "BaseManager._run_server":
        registry, *_, initializer, _ = process._args  # type: ignore[attr-defined]
        serves_standard = all(_is_standard(name, *each) for name, each in registry.items())
        return serves_standard and is_pythons_own(initializer)
    return getattr(target, "__module__", None) == "torch.utils.data._utils.worker"


def _exists(process_id: int) -> bool:
    with suppress(OSError):
        os.kill(process_id, 0)
        return True
    return False


def _may_work(started: BaseProcess) -> bool:
    """By its name. A data loader's workers are daemons that are called Process-N."""
    return "PoolWorker" in started.name or not (started.daemon or "Manager" in started.name)


class Following(Protocol):
    def variables(self, python_path: str | None) -> dict[str, str]:
        """With which a Python process starts a shadow of its own."""

    def is_followed(self, process: int) -> bool: ...

    def note_failure(self, process: int) -> None: ...


def _is_the_projects(path: str) -> bool:
    """As scripts/test is, whatever its name."""
    if not (program := PurePath(path)).is_absolute():
        return os.sep in path
    is_inside = _PROJECT in program.parents[:-1]  # a container may start in the root
    is_installed = program.is_relative_to(sys.prefix) or "site-packages" in program.parts
    return is_inside and not is_installed


def _foreign(paths: Iterable[Any]) -> list[str]:
    """The names of those programs that may run torch."""
    programs = (os.fsdecode(path) if isinstance(path, _PATHS) else "a program" for path in paths)
    utilities = _UTILITIES.split()
    return [
        name
        for each in programs
        if (name := PurePath(each).name) not in utilities or _is_the_projects(each)
    ]


def _is_python(path: Any, folder: Any) -> bool:
    """A shell may hand its process to a Python, after commands that were not followed."""
    program = os.fsdecode(path)
    if PurePath(program).name.startswith("python"):
        return True
    found = shutil.which(program) or Path(os.fsdecode(folder or "."), program)
    with suppress(OSError), Path(found).open("rb") as file:
        return bool(re.match(rb"#!.*python", file.readline(1000)))
    return False


def _close_first(terminate: Callable[..., None], kind: type[pool.Pool], *parts: Any) -> None:
    """A pool's `with` block terminates its workers, and a followed one would lose its result."""
    *_, workers, notifier, worker_handler, _, _, unfinished = parts
    if not (unfinished or issubclass(kind, pool.ThreadPool)):
        worker_handler._state = pool.CLOSE
        notifier.put(None)
        deadline = time.monotonic() + _POOL_PATIENCE
        for each in [*workers]:
            each.join(max(deadline - time.monotonic(), 0))
    terminate(kind, *parts)


class Children:
    following: Following | None = None
    follow_a_fork: Callable[[], None] | None = None
    is_retired = False

    def __init__(self, note: NoteGap, lock: threading.RLock) -> None:
        self._note, self._lock, self._forks = note, lock, len(_FORKS)
        self._fork_has_worked = mmap.mmap(-1, 1)  # shared with every fork
        self._forked: set[int | None] = set()  # ids, as an object would hold the program's globals
        self._bare_forks: list[int] = []
        self._start_lock = threading.RLock()
        self._started: dict[int | None, str] = {}  # by process id; they should be followed

    @property
    def is_in_a_fork(self) -> bool:
        return len(_FORKS) != self._forks

    def note_work_in_a_fork(self, *, is_on_host: bool) -> None:
        """What a data loader's worker computes on the host is the program's input."""
        if not (self.is_retired or (is_on_host and get_worker_info())):
            self._fork_has_worked[0] = 1

    def collect(self) -> None:
        if self._fork_has_worked[0]:
            self._note(CHILD_PROCESSES, "a forked process ran ops, or started a program that may")

    def note_start(self, what: str) -> None:
        if self.is_in_a_fork:
            self._fork_has_worked[0] |= not self.is_retired
        elif not is_called_from(*_COMPILERS):
            self._note(CHILD_PROCESSES, f"{what} was started, and its work is not seen")

    def _variables(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        """None are given to a process that is not to be followed."""
        if not self.following or self.is_in_a_fork or is_called_from(*_COMPILERS):
            return {}
        path = environment.get("PYTHONPATH")
        return self.following.variables(path and os.fsdecode(path))

    @contextmanager
    def _starting(self, variables: dict[str, str]) -> Iterator[None]:
        """Exports them to one process, and not to `os.environ`. No other may start meanwhile."""
        # A signal handler that interrupts one start may wait for another thread's.
        is_locked = not self.is_in_a_fork and self._start_lock.acquire(timeout=_START_PATIENCE)
        try:
            for name, value in variables.items():
                os.putenv(name, value)
            yield
        finally:
            for name in variables:
                os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)
            if is_locked:
                self._start_lock.release()

    def _spawn(self, spawn: Callable[..., int], *args: Any) -> int:
        """The brief part of a start by `multiprocessing`, which then waits for its child."""
        with self._starting(_TO_EXPORT.get() or {}):
            return spawn(*args)

    def _on_program(self, path: Any, *_: object, **__: object) -> None:
        for name in _foreign([path]) if not is_called_from("subprocess") else ():
            self.note_start(name)

    def _on_managed_pool(self, *_: object, **__: object) -> None:
        """The manager's server starts the workers, and a helper is not followed."""
        self.note_start("a manager's pool")

    def _on_fork_exec(self, *_: object) -> None:
        """As a copy of `multiprocessing` starts its workers. The original's are followed."""
        if not is_in(sys._getframe(2), "subprocess", "multiprocessing"):
            self.note_start("a process")

    def _system(self, system: Callable[[Any], int], command: Any) -> int:
        for name in (names := _foreign(programs_in(os.fsdecode(command)))):
            self.note_start(name)
        # It lasts as long as its command, and so cannot keep others from starting.
        if names and os.name == "posix" and (variables := self._variables(os.environ)):
            settings = shlex.join(f"{name}={value}" for name, value in variables.items())
            command = f"export {settings}; {os.fsdecode(command)}"
        return system(command)

    def _popen(self, start: Any, process: Any, args: Any, *rest: Any, **options: Any) -> None:
        if isinstance(args, Iterable) and not isinstance(args, (*_PATHS, list, tuple)):
            args = [*args]
        first = next(iter(args), "") if isinstance(args, list | tuple) else args
        is_a_line = options.get("shell") and isinstance(first, _PATHS)
        paths = (
            programs_in(os.fsdecode(first)) if is_a_line else [options.get("executable") or first]
        )
        names, own = _foreign(paths), options.get("env")
        variables = self._variables(os.environ if own is None else own) if names else {}
        if own is not None and variables:
            options["env"] = {**own, **variables}
        with self._starting(variables if own is None else {}):
            start(process, args, *rest, **options)
        if variables and len(paths) == 1 and _is_python(paths[0], options.get("cwd")):
            self._started[process.pid] = names.pop()
        for name in names:
            self.note_start(name)

    def _start(self, start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
        if self.is_retired or _is_helper(process):
            return start(process)
        # Asking for the default method would fix it, and a later set_start_method would raise.
        default = multiprocessing.get_start_method(allow_none=True)
        method = getattr(process, "_start_method", None) or default
        if (method or multiprocessing.get_all_start_methods()[0]) == "fork":
            start(process)
            return self._forked.add(process.pid)
        earlier = _TO_EXPORT.set(variables := self._variables(os.environ))
        try:
            start(process)
        finally:
            _TO_EXPORT.reset(earlier)
        if not variables:
            return self.note_start("a Python process")
        self._started[process.pid] = "a Python process"
        return None

    def _settle(self, process: int | None) -> None:
        what = self._started.pop(process)
        if not (self.following and process and self.following.is_followed(process)):
            self.note_start(what)

    def _exit_code(self) -> property:
        """Stands in for `returncode`, as holding a process's object would keep its pipes open."""

        def learn(process: Any, code: int | None) -> None:
            vars(process)["returncode"] = code
            if code is None or self.is_in_a_fork:
                return
            # Its first op may have ended it. SIGTERM is how a pool ends its idle workers.
            if process.pid in self._forked and code not in (0, -signal.SIGTERM):
                self._started[process.pid] = "a forked process that failed"
            self._forked.discard(process.pid)
            if process.pid in self._started:
                self._settle(process.pid)  # now, since a pool terminates its workers
            if code and self.following:
                self.following.note_failure(process.pid)

        return property(lambda process: vars(process).get("returncode"), learn)

    def _on_bootstrap(self, process: BaseProcess, *_: object, **__: object) -> None:
        """In the new process."""
        is_open = self.is_in_a_fork and not (self.is_retired or _is_helper(process))
        if is_open and self.follow_a_fork:
            self.follow_a_fork()

    def _fork(self, fork: Callable[[], int]) -> int:
        with self._lock:  # a judgement in another thread may hold locks, such as an import's
            child = fork()
        if child and not is_called_from("multiprocessing"):
            self._bare_forks = [*filter(_exists, self._bare_forks), child]
            self._fork_has_worked[0] |= self.is_in_a_fork and not self.is_retired  # a daemon
        return child

    @contextmanager
    def watching(self) -> Iterator[None]:
        if any(map(_may_work, _running())):
            self._note(CHILD_PROCESSES, "a worker process was running before the shadow started")
        with ExitStack() as undo:
            undo.enter_context(around_each_call(subprocess.Popen, "__init__", self._popen))
            undo.enter_context(around_each_call(BaseProcess, "start", self._start))
            undo.enter_context(before_each_call(BaseProcess, "_bootstrap", self._on_bootstrap))
            undo.enter_context(before_each_call(SyncManager, "Pool", self._on_managed_pool))
            undo.enter_context(around_each_call(os, "system", self._system))
            if self.following:
                undo.enter_context(around_each_call(util, "spawnv_passfds", self._spawn))
                terminate = partial(_close_first, vars(pool.Pool)["_terminate_pool"].__func__)
                closing = mock.patch.object(pool.Pool, "_terminate_pool", classmethod(terminate))
                undo.enter_context(closing)
            for kind in subprocess.Popen, popen_fork.Popen:
                watched = mock.patch.object(kind, "returncode", self._exit_code(), create=True)
                # The command's stays, since Python joins the last children after the shadow's end.
                watched.start() if self.following else undo.enter_context(watched)
            for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
                if hasattr(os, name):
                    undo.enter_context(before_each_call(os, name, self._on_program))
            if posix := sys.modules.get("_posixsubprocess"):
                undo.enter_context(before_each_call(posix, "fork_exec", self._on_fork_exec))
            if hasattr(os, "fork"):
                undo.enter_context(around_each_call(os, "fork", self._fork))
            yield
            running = _running()  # which learns how the others ended
        for process in [*self._started]:
            self._settle(process)
        # Python ends a daemon at its exit, and waits for any other.
        outlives = any(not each.daemon and each.pid in self._forked for each in running)
        if outlives or any(map(_exists, self._bare_forks)):
            self._note(CHILD_PROCESSES, "a forked process was still running when the shadow ended")


def _running() -> list[BaseProcess]:
    """A fork that is just starting still lists its siblings."""
    children: list[Any] = multiprocessing.active_children()
    return [each for each in children if each._parent_pid == os.getpid()]
