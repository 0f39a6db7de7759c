"""Starts the shadow in a child of the shadowed program, once that child has imported torch.

Python runs this as it starts, since the parent has put this folder on its PYTHONPATH.
"""

import atexit
import importlib
import importlib.util
import json
import os
import runpy
import sys
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_STANDARD_LIBRARY = str(Path(json.__file__).parents[1])
_STARTS = ("os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen")


class _AfterTorch:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order, self.is_waiting = order, True
        self.starters: set[int] = set()  # the processes that started another while they waited
        self.at_exit = self._register = atexit.register  # for the shadow's own handler
        self._last = ExitStack()

    def watch_exit_handlers(self) -> None:
        """Those that the program registers before it imports torch would run after the shadow's."""

        def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not sys._getframe(1).f_code.co_filename.startswith((sys.prefix, sys.base_prefix)):
                self.at_exit = self._last.callback
            return self._register(function, *args, **kwargs)

        self._register(self._last.close)
        atexit.register = register

    def audit(self, event: str, _: object) -> None:
        if self.is_waiting and event in _STARTS:
            self.starters.add(os.getpid())

    def has_started_another(self) -> bool:
        launchers = (".popen_spawn_posix", ".popen_forkserver", ".popen_loky_posix")
        return os.getpid() in self.starters or any(n.endswith(launchers) for n in [*sys.modules])

    def follow(self, *, has_started_another: bool) -> None:
        atexit.register, loaded = self._register, [*sys.modules]
        with suppress(Exception):  # the parent then reports this process as a gap
            launcher = runpy.run_path(str(_HERE.parents[1] / "support" / "child.py"))
            sys.meta_path.insert(0, launcher["PinnedPackages"](self.order["packages"]))
            sys.path.insert(0, _STANDARD_LIBRARY)  # before any module of the program's
            try:
                worker = importlib.import_module("greenproof.run.shadow_worker")
                worker.follow(self.order, self.at_exit, has_started_another=has_started_another)
            finally:
                sys.path.remove(_STANDARD_LIBRARY)
            worker.make_way_for_the_program(Path(sys.argv[0]).resolve().parent, loaded)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or not self.is_waiting:
            return None
        self.is_waiting = False
        spec: Any = importlib.util.find_spec(name)
        self.is_waiting = True  # a library may only be asking whether torch is installed
        execute = spec.loader.exec_module

        def execute_and_follow(module: object) -> None:
            self.is_waiting, has_started_another = False, self.has_started_another()
            execute(module)
            self.follow(has_started_another=has_started_another)

        spec.loader.exec_module = execute_and_follow
        return spec  # type: ignore[no-any-return]


def _leave_the_path(*, had_python_path: bool) -> None:
    """A shell may have added to the variable. An empty one then stands for the current folder."""
    paths, here = os.environ.pop("PYTHONPATH", "").split(os.pathsep), str(_HERE)
    was_empty = not had_python_path and paths != [here]
    if others := ["" if each == here else each for each in paths if each != here or was_empty]:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    sys.path[:] = [str(Path.cwd()) if p == here else p for p in sys.path if p != here or was_empty]


def _start() -> None:
    order = json.loads(os.environ.pop("GREENPROOF_FOLLOW"))
    _leave_the_path(had_python_path=order["had_python_path"])
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this has hidden
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)
    if sys.prefix != order["prefix"]:  # whose torch may be any
        return
    hook = _AfterTorch(order)
    if order["request"]["imports"]:  # the program may import one first, and it then imports torch
        hook.follow(has_started_another=False)
    else:
        hook.watch_exit_handlers()
        sys.addaudithook(hook.audit)
        sys.meta_path.insert(0, hook)


if __name__ == "sitecustomize" and "GREENPROOF_FOLLOW" in os.environ:
    _start()
