"""The process in which a shadowed program runs, as Python itself would run it."""

import faulthandler
import json
import runpy
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from greenproof.records import shadows
from greenproof.run.shadowing import STARTED, Request
from greenproof.support import files
from greenproof.support.commands import exit_code
from greenproof.support.errors import require_torch

_OUR_FRAMES = (__file__, runpy.run_path.__code__.co_filename)


def _run_program(request: Request) -> None:
    name = request.program[0]
    sys.argv = list(request.program)
    try:
        if request.is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(name).resolve().parent))
            runpy.run_path(name, run_name="__main__")
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in _OUR_FRAMES:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise SystemExit(1) from None
    threading._shutdown()  # type: ignore[attr-defined]  # waits for threads as an exit would


def main(request: Request, scratch: Path) -> int:
    require_torch()
    from greenproof.shadow import Shadow

    class Drafting(Shadow):
        def _conclude(self, out: Path) -> None:
            """The parent runs the reproducers, once this process has let go of the device."""
            self._draft_reproducers(scratch)
            shadows.write(self.result, scratch)

    faulthandler.enable()
    shadow = Drafting(
        request.device,
        imports=request.imports,
        every_call=request.every_call,
        out=request.out,
        progress=True,
    )
    shadow.result.program = Path(request.program[0]).name
    with suppress(SystemExit, KeyboardInterrupt), shadow:
        (scratch / STARTED).touch()
        _run_program(request)
    return 0


if __name__ == "__main__":
    _request, _scratch = files.convert(Request, json.loads(sys.argv[1])), Path(sys.argv[2])
    sys.exit(exit_code(lambda: main(_request, _scratch)))
