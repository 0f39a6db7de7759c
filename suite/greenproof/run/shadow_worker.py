"""The process in which a shadowed program runs, as Python itself would run it."""

import atexit
import builtins
import faulthandler
import gc
import json
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from greenproof.records import shadows
from greenproof.run.shadowing import INTERRUPTED, STARTED, Request
from greenproof.support import files
from greenproof.support.commands import exit_code
from greenproof.support.errors import require_torch

if TYPE_CHECKING:
    from greenproof.shadow import Shadow

_RUNPY: Any = runpy
_BUILT_IN = ("built-in", "frozen")


def _look_first_in(folder: Path) -> None:
    """A module there comes before one of the standard library, though the shadow has loaded it."""
    sys.path.insert(0, str(folder))
    own = {each.name for each in pkgutil.iter_modules([str(folder)])} & sys.stdlib_module_names
    for name, module in list(sys.modules.items()):
        is_built_in = getattr(getattr(module, "__spec__", None), "origin", "") in _BUILT_IN
        if name.partition(".")[0] in own and not is_built_in:
            del sys.modules[name]


def _execute(request: Request) -> None:
    """In a __main__ that stays, since threads and exit handlers look up their classes there."""
    main = sys.modules["__main__"] = ModuleType("__main__")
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
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _conclude(shadow: "Shadow", scratch: Path) -> int:
    """The parent learns how the program ended, and runs the reproducers once the device is free."""
    shadow.stop("running")
    if not (scratch / INTERRUPTED).exists():
        shadow.draft_reproducers(scratch)
    shadows.write(shadow.result, scratch)
    return 0


def _name(program: str) -> str:
    """It tells two scripts of one name apart, and holds none of this machine's folders."""
    path = Path(program).resolve()
    return path.relative_to(Path.cwd()).as_posix() if Path.cwd() in path.parents else path.name


def _start(request: Request, scratch: Path) -> int:
    require_torch()
    from greenproof.shadow import Shadow

    shadow = Shadow(
        request.device,
        imports=request.imports,
        every_call=request.every_call,
        out=request.out,
        progress=True,
        allow_unjudged=request.allow_unjudged,
    )
    shadow.result.program, shadow.result.rank = _name(request.program[0]), request.rank
    own_process = os.getpid()

    # Python runs this after the program's threads and its own exit handlers, and before the
    # handlers that close the device.
    @atexit.register
    def conclude() -> None:
        if os.getpid() == own_process and (scratch / STARTED).exists():
            exit_code(lambda: _conclude(shadow, scratch))

    shadow.start()
    (scratch / STARTED).touch()
    return 0


if __name__ == "__main__":
    _request, _scratch = files.convert(Request, json.loads(sys.argv[1])), Path(sys.argv[2])
    faulthandler.enable()
    if _code := exit_code(lambda: _start(_request, _scratch)):
        sys.exit(_code)
    gc.set_threshold(*_request.gc_threshold)
    _run_program(_request)
