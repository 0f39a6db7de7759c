"""The script that starts each of our modules in a child process: child.py FOLDERS MODULE [ARG]...

`python -m` would search the current folder first, where a user's random.py or a copy of greenproof
may lie. This takes both packages from the folders that the parent names, and adds nothing to
sys.path.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this script's own folder, whose modules would hide the standard library's

import gc
import json
import runpy
from importlib.machinery import ModuleSpec, PathFinder


class PinnedPackages:
    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folders[name]]) if name in self.folders else None


if __name__ == "__main__":
    folders, module = sys.argv[1:3]
    del sys.argv[1:3]
    sys.meta_path.insert(0, PinnedPackages(json.loads(folders)))
    gc.set_threshold(50_000)  # at the default, a quarter of importing torch goes on collections
    # As `python -m` does. `run_module` would swap __main__ back before the exit handlers run.
    runpy._run_module_as_main(module)  # type: ignore[attr-defined]
