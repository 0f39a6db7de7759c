"""Child processes. A forked one reports its own work; any other is taken to have some."""

import mmap
import multiprocessing
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.managers import SyncManager
from multiprocessing.process import BaseProcess
from pathlib import PurePath
from typing import Any

from torch.utils.data import get_worker_info

from greenfit.devices.vendor import overridden
from greenproof.records.shadows import CHILD_PROCESSES
from greenproof.shadow.unseen import NoteGap, before_each_call, is_called_from

# Programs that training scripts and their libraries start, and that run no torch.
_UTILITIES = """
    amd-smi as aws basename c++ cat cc cd chmod clang clang++ clear cp curl cut date df dirname du
    echo ffmpeg ffprobe file free g++ gcc git git-lfs grep gsutil gunzip gzip head hipcc hipconfig
    hostname id ld ldconfig ldd ln ls lsb_release lscpu lspci mkdir mv nproc npu-smi nvcc nvidia-smi
    objdump printf ps ptxas pwd rm rocm-smi rocminfo rsync sleep sort stty sw_vers sync sysctl tail
    tar test touch tput tr true uname unzip wandb-core wc wget which whoami xpu-smi zip
"""
_COMPILERS = ("torch._inductor", "torch.utils.cpp_extension", "triton")

_FORKS: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _FORKS.append(None))


def programs_in(command_line: str) -> list[str]:
    """The first word of each command in a line for the shell."""
    commands = re.split(r"[;|&\n(`]", re.sub(r">&|&>", ">", command_line))
    return [command.split()[0] for command in commands if command.strip()]


def _is_helper(process: BaseProcess) -> bool:
    """A data loader's worker, or a server of the standard library's own shared objects."""
    target = getattr(process, "_target", None)
    if getattr(target, "__qualname__", None) == "BaseManager._run_server":
        return process._args[0].keys() <= SyncManager._registry.keys()  # type: ignore[attr-defined,no-any-return]
    return getattr(target, "__module__", None) == "torch.utils.data._utils.worker"


def _exists(process_id: int) -> bool:
    with suppress(OSError):
        os.kill(process_id, 0)
        return True
    return False


def _may_work(started: BaseProcess) -> bool:
    """By its name. A data loader's workers are daemons that are called Process-N."""
    return "PoolWorker" in started.name or not (started.daemon or "Manager" in started.name)


class Children:
    def __init__(self, note: NoteGap) -> None:
        self._note, self._forks = note, len(_FORKS)
        self._fork_has_worked = mmap.mmap(-1, 1)  # shared with every fork
        self._forked: list[BaseProcess] = []
        self._bare_forks: list[int] = []

    @property
    def is_in_a_fork(self) -> bool:
        return len(_FORKS) != self._forks

    def note_work_in_a_fork(self, *, is_on_host: bool) -> None:
        """What a data loader's worker computes on the host is the program's input."""
        if not (is_on_host and get_worker_info()):
            self._fork_has_worked[0] = 1

    def collect(self) -> None:
        if self._fork_has_worked[0]:
            self._note(CHILD_PROCESSES, "a forked process ran ops, or started a program that may")

    def _note_start(self, what: str) -> None:
        if self.is_in_a_fork:
            self._fork_has_worked[0] = 1
        elif not is_called_from(*_COMPILERS):
            self._note(CHILD_PROCESSES, f"{what} was started, and its work is not seen")

    def _on_program(self, path: Any, *_: object, **__: object) -> None:
        name = PurePath(os.fsdecode(path)).name if not isinstance(path, int) else "a program"
        if name not in _UTILITIES.split():
            self._note_start(name)

    def _on_shell(self, command: Any) -> None:
        for program in programs_in(os.fsdecode(command)):
            self._on_program(program)

    def _on_popen(self, _: object, args: Any, *__: object, **options: Any) -> None:
        first = next(iter(args), "") if isinstance(args, list | tuple) else args
        if not isinstance(first, str | bytes | os.PathLike):
            self._note_start("a program")
        elif options.get("shell"):
            self._on_shell(first)
        else:
            self._on_program(options.get("executable") or first)

    def _on_process(self, process: BaseProcess) -> None:
        if _is_helper(process):
            return
        # Asking for the default method would fix it, and a later set_start_method would raise.
        default = multiprocessing.get_start_method(allow_none=True)
        method = getattr(process, "_start_method", None) or default
        if (method or multiprocessing.get_all_start_methods()[0]) == "fork":
            self._forked = [*(p for p in self._forked if p in _running()), process]
        else:
            self._note_start("a Python process")

    def _fork(self, fork: Callable[[], int]) -> int:
        if (child := fork()) and not is_called_from("multiprocessing"):
            self._bare_forks = [*filter(_exists, self._bare_forks), child]
            self._fork_has_worked[0] |= self.is_in_a_fork  # as a daemon starts
        return child

    @contextmanager
    def watching(self) -> Iterator[None]:
        if any(map(_may_work, _running())):
            self._note(CHILD_PROCESSES, "a worker process was running before the shadow started")
        with ExitStack() as undo:
            undo.enter_context(before_each_call(subprocess.Popen, "__init__", self._on_popen))
            undo.enter_context(before_each_call(BaseProcess, "start", self._on_process))
            undo.enter_context(before_each_call(os, "system", self._on_shell))
            for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
                if hasattr(os, name):
                    undo.enter_context(before_each_call(os, name, self._on_program))
            if hasattr(os, "fork"):
                undo.enter_context(overridden(os, "fork", partial(self._fork, os.fork)))
            yield
        # Python ends a daemon at its exit, and waits for any other.
        outlives = any(not each.daemon and each in self._forked for each in _running())
        if outlives or any(map(_exists, self._bare_forks)):
            self._note(CHILD_PROCESSES, "a forked process was still running when the shadow ended")


def _running() -> list[BaseProcess]:
    return multiprocessing.active_children()
