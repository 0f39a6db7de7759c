"""The last step of an image's build: stamps it, and readies it for a user who is not root."""

import compileall
import os
import sys
from pathlib import Path

from greenproof.containers.entry import RESULTS
from greenproof.containers.install import setting
from greenproof.records import provenance
from greenproof.support import files, processes
from greenproof.support.errors import CommandError

_ANYONE = 10001
_FINDS_TORCH = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)"


def stamp() -> provenance.Stamp:
    """Without the registries' hosts, as results name no machine."""
    return provenance.Stamp(
        name=setting("NAME"),
        image=setting("TAG").rpartition("/")[2],
        base_image=setting("BASE_IMAGE").rpartition("/")[2],
        commit=setting("COMMIT") or None,
        modified={"true": True, "false": False}.get(setting("MODIFIED")),
    )


def _anyone_finds_torch() -> bool:
    try:
        with processes.Child([sys.executable, "-c", _FINDS_TORCH], user=_ANYONE, cwd="/") as child:
            return not child.process.wait(120)
    except CommandError:
        return False


def main() -> None:
    os.umask(0o022)
    files.write_atomically(provenance.STAMP, files.to_json(stamp()))
    for name in ("reference", "suite", "docker"):
        folder = provenance.CHECKOUT / name
        compileall.compile_dir(folder, quiet=1)  # at run time, nothing here can be written
        for path in (folder, *folder.rglob("*")):  # COPY keeps the modes of a strict umask
            path.chmod(0o755 if path.is_dir() else 0o644)
    command = Path(sys.executable).with_name("greenproof")
    command.write_text(
        f"#!{sys.executable}\nfrom greenproof.containers.entry import main\n"
        "raise SystemExit(main())\n"
    )
    command.chmod(0o755)
    RESULTS.mkdir(exist_ok=True)
    RESULTS.chmod(0o1777)
    if not _anyone_finds_torch():
        sys.exit(
            "greenproof: a user other than root finds no torch in this image. Make the base's "
            "Python and torch readable by all, or give a TORCH_COMMAND that installs torch."
        )


if __name__ == "__main__":
    main()
