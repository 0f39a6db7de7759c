"""The process in which a shadowed program runs, as Python itself would run it."""

import atexit
import builtins
import faulthandler
import gc
import importlib
import json
import os
import pkgutil
import runpy
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest import mock

from greenproof.records import jobs, shadows
from greenproof.run import following
from greenproof.run.following import STARTED
from greenproof.run.shadowing import INTERRUPTED, Request
from greenproof.support import files, signals
from greenproof.support.commands import exit_code
from greenproof.support.errors import require_torch
from greenproof.support.settings import pinned

if TYPE_CHECKING:
    from greenproof.shadow import Shadow

Register = Callable[[Callable[[], None]], object]

_RUNPY: Any = runpy
_STANDARD_LIBRARY = str(Path(pkgutil.__file__).parent)
_FINALISERS = vars(weakref.finalize)["_registry"]


def make_way_for_the_program(folder: Path, loaded_before: Iterable[str]) -> None:
    """Forgets the standard modules that the shadow has loaded, and that the program has its own of.

    The script's `folder` may not be on the path yet.
    """
    with mock.patch.object(sys, "path", [_STANDARD_LIBRARY, *sys.path]):
        importlib.import_module("cProfile")  # or torch would, and run the program's profile.py
    folders = [str(folder), *takewhile(lambda each: each != _STANDARD_LIBRARY, sys.path)]
    names = {"profile", *(each.name for each in pkgutil.iter_modules(folders))}
    own = names.intersection(sys.stdlib_module_names).difference(loaded_before)
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None) or ""
        if origin.startswith(_STANDARD_LIBRARY):
            del sys.modules[name]


def _look_first_in(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    # Python's own start, which ends with `site`, has loaded some that no program can replace.
    make_way_for_the_program(folder, [*takewhile(lambda name: name != "site", sys.modules)])


def _execute(request: Request) -> None:
    """In a __main__ that stays, since threads and exit handlers look up their classes there."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.modules["__mp_main__"] = main  # under which a spawned child pickles them
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv, name = list(request.program), request.program[0]
    path = str(Path.cwd() / name)
    if request.is_module:
        _look_first_in(Path.cwd())
        _RUNPY._run_module_as_main(name)
    elif pkgutil.get_importer(path):  # a folder or a zip file
        _look_first_in(Path(path))
        _RUNPY._run_module_as_main("__main__", alter_argv=False)
    else:
        _look_first_in(Path(path).resolve().parent)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with Path(path).open("rb") as file:
            code = pkgutil.read_code(file) if path.endswith(".pyc") else None
            code = code or compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _run_program(request: Request) -> None:
    try:
        _execute(request)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        # By these, an exit handler tells a crash from a clean end.
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _name(program: str) -> str:
    """It tells two scripts of one name apart, and holds none of this machine's folders."""
    path = Path(program).resolve()
    return path.relative_to(Path.cwd()).as_posix() if Path.cwd() in path.parents else path.name


def _conclude(shadow: "Shadow", ending: shadows.Ending, scratch: Path, own: Path) -> int:
    """The command runs the reproducers, once the device is free."""
    shadow.stop(ending)
    if not (scratch / INTERRUPTED).exists():
        shadow.draft_attachments(own)
    shadows.write(shadow.result, own)
    return 0


def _finalise(but_for: set[Any]) -> None:
    """The program's. One exit handler runs all, and torch has registered it before the shadow's."""
    for finaliser in reversed([each for each in [*_FINALISERS] if each not in but_for]):
        try:
            *_, function, _, _ = finaliser.peek() or [None] * 4
            # torch's take away the program's custom ops.
            if finaliser.atexit and getattr(function, "__module__", "") != "torch.library":
                finaliser()
        except Exception:
            sys.excepthook(*sys.exc_info())


def _watch(
    request: Request, scratch: Path, at_exit: Register = atexit.register, *, is_main: bool
) -> "Shadow":
    from greenproof.shadow import Shadow

    process, out = os.getpid(), Path(request.out)
    own = scratch if is_main else following.scratch_of(scratch, process)
    own.mkdir(parents=True, exist_ok=is_main)  # an id that is used again leaves a gap
    shadow = Shadow(
        request.device,
        imports=request.imports,
        every_call=request.every_call,
        out=out if is_main else following.running_record(out, process),
        progress=is_main,
        allow_unjudged=request.allow_unjudged,
        keep_calls=request.keep_calls,
    )
    record = shadow.result
    record.program, record.rank = request.program[0], jobs.rank_by_launcher()
    record.job, record.part_of = (request.job, None) if is_main else (None, request.job)
    device = pinned(request.device, record.device.target, record.device.type)
    inherited = replace(request, device=device, out=str(out.absolute()))

    def follow_a_fork() -> None:
        # If the device cannot be opened in a fork, the inherited shadow reports any work there.
        with signals.suppress(Exception), shadow.retiring():
            _watch(inherited, scratch, is_main=False)

    def conclude(status: int = 0) -> None:
        is_its_own = os.getpid() == process and signals.is_in_the_main_thread()
        if is_its_own and (own / STARTED).exists() and record.ending == "running":
            has_failed = status or hasattr(sys, "last_value")
            ending: shadows.Ending = "failed" if has_failed else "finished"
            # The command knows better how the main process ended.
            exit_code(lambda: _conclude(shadow, "running" if is_main else ending, scratch, own))

    # Python runs this after the program's threads and its own exit handlers, and before the
    # handlers that close the device.
    at_exit(conclude)
    atexit.register(_finalise, but_for=set(_FINALISERS))
    if not is_main:  # multiprocessing ends a fork without them
        leave = os._exit
        os._exit = lambda status: (conclude(status), leave(status))[1]  # type: ignore[func-returns-value]
    shadow.children.following = following.Following(files.plain(inherited), scratch)
    shadow.children.follow_a_fork = follow_a_fork
    shadow.start()
    (own / STARTED).touch()
    return shadow


def follow(order: dict[str, Any], at_exit: Register, *, has_started_another: bool) -> None:
    """In a child of the program. If this raises, its parent reports a gap."""
    if not signals.is_in_the_main_thread():  # a shadow must end in the thread that began it
        raise RuntimeError("torch was imported in a thread")
    from greenproof.shadow import openmp

    openmp.protect_forks()  # even a fork server's child has lost no threads, as torch is new here
    request = files.convert(Request, order["request"])
    shadow = _watch(request, Path(order["scratch"]), at_exit, is_main=False)
    if has_started_another:
        shadow.children.note_start("before torch was imported, a program")


def _start(request: Request, scratch: Path) -> int:
    require_torch()
    _watch(replace(request, program=[_name(request.program[0])]), scratch, is_main=True)
    return 0


if __name__ == "__main__":
    _request, _scratch = files.convert(Request, json.loads(sys.argv[1])), Path(sys.argv[2])
    faulthandler.enable()
    if _code := exit_code(lambda: _start(_request, _scratch)):
        sys.exit(_code)
    gc.set_threshold(*_request.gc_threshold)
    _run_program(_request)
