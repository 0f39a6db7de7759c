"""Gives an image the system's PACKAGES while it is built, and a C compiler if COMPILER is set.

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


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return bool(shutil.which(query[0])) and (
        subprocess.run(query, capture_output=True, timeout=60).stdout == b"installed"
    )


def _wanted() -> list[str]:
    named = [name for name in os.environ.get("PACKAGES", "").split() if not _is_installed(name)]
    return named + (missing_packages() if os.environ.get("COMPILER") else [])


def main() -> None:
    if not (packages := _wanted()):
        return
    if shutil.which("apt-get"):
        variables = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for words in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
            subprocess.call(["apt-get", *words], env=variables, timeout=_APT_SECONDS)
        shutil.rmtree("/var/lib/apt/lists", ignore_errors=True)
    if packages := _wanted():
        sys.exit(
            f"greenproof: this image needs {', '.join(packages)}, which apt-get could not install. "
            "With no network, give a --base that has them."
        )


if __name__ == "__main__":
    main()
