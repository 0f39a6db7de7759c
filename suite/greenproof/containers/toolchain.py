"""Gives an image a C compiler and Python's headers while it is built, if COMPILER is set.

From torch 2.13, some CUDA ops run through Triton, which compiles its launcher on first use. Like
install.py, this imports nothing of greenproof, so that its layer stays cached.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_APT_SECONDS = 3600


def missing_packages() -> list[str]:
    """By their names in Debian and Ubuntu."""
    provided = {
        "gcc": any(map(shutil.which, [os.environ.get("CC") or "gcc", "clang"])),
        "libc6-dev": Path("/usr/include/stdlib.h").exists(),
        "python3-dev": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return [package for package, is_there in provided.items() if not is_there]


def main() -> None:
    if not os.environ.get("COMPILER") or not (packages := missing_packages()):
        return
    if shutil.which("apt-get"):
        variables = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for words in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
            subprocess.call(["apt-get", *words], env=variables, timeout=_APT_SECONDS)
        shutil.rmtree("/var/lib/apt/lists", ignore_errors=True)
    if packages := missing_packages():
        sys.exit(
            f"greenproof: Triton needs {', '.join(packages)}, which apt-get could not install. "
            "With no network, give a --base that has them."
        )


if __name__ == "__main__":
    main()
