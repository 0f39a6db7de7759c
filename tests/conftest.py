import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

# Tests run side by side, where threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Hundreds of processes start, and each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Triton reads this as it is imported, which torch.compile does in whichever test comes first.
os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

ROOT = Path(__file__).parents[1]


@dataclass
class Done:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def run(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def statuses(self):
        return {check["id"]: check["status"] for check in self.run["checks"]}

    def checks(self, status):
        return [check for check in self.run["checks"] if check["status"] == status]


def python_path(*folders):
    return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))


class Shell:
    """Runs commands in an empty folder, as a user would."""

    def __init__(self, folder):
        self.folder, self.seconds = folder, 600

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip())
        return path

    python_path = staticmethod(python_path)

    def stand_in(self, name, script):
        """A program on the PATH that this returns."""
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        return f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def python(self, *words, **variables):
        done = subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=self.seconds,
        )
        return Done(done.returncode, done.stdout, done.stderr, self.folder / "greenproof-run")

    def installed(self, *words, **variables):
        """As the `greenproof` program runs: without the current folder on sys.path."""
        launcher = self.write("bin/launch.py", "from greenproof.cli import main; exit(main())")
        return self.python(launcher, *words, **variables)

    def __call__(self, *words, **variables):
        done = self.python("-m", "greenproof", *words, **variables)
        assert "Traceback" not in done.err, done.err
        return done


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def copy_source(root):
    """Without its caches, which another test may be writing."""
    caches = shutil.ignore_patterns("__pycache__")
    return lambda name, target: shutil.copytree(root / name, target, ignore=caches)
