"""Installs torch, NumPy and pytest while an image is built, from the Dockerfile's arguments.

It imports nothing of greenproof, so that an edit elsewhere leaves the slowest layer cached.
"""

import os
import re
import shlex
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

HOME = Path("/opt/greenproof")
WHEELHOUSE = Path("/wheelhouse")
SECRETS = ("PIP_CONFIG_FILE", "PIP_CERT", "NETRC")
OVERRIDES = ("TORCH_INDEX_URL", "TORCH_COMMAND")
_PIP_SECONDS = 4 * 3600
_WHEELS = "https://download.pytorch.org/whl"


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def overrides() -> dict[str, str]:
    return {name: setting(name) for name in OVERRIDES if setting(name)}


def _users_command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"TORCH_COMMAND cannot be split into words: {error}.") from None
    # Whichever pip is named, our own must run, or another environment would change.
    named_pip = next(
        (i for i, word in enumerate(words[:3]) if re.search(r"pip[\d.]*$", word)), None
    )
    if named_pip is None:
        raise ValueError("TORCH_COMMAND must be a pip command, such as 'pip install torch'.")
    return words[named_pip + 1 :]


def torch_commands(version: str, flavour: str, extras: Sequence[str]) -> list[list[str]]:
    """Arguments for pip, after the user's overrides. `flavour` names one of PyTorch's indexes."""
    if command := setting("TORCH_COMMAND"):
        return [_users_command(command)]
    pin, index = f"torch=={version}", setting("TORCH_INDEX_URL")
    if flavour and not index:
        # The local version keeps pip from settling for another build that it finds on disk.
        pin, index = f"{pin}+{flavour}", f"{_WHEELS}/{flavour}"
    commands = [["install", pin, *(["--index-url", index] if index else [])]]
    if extras:
        commands.append(["install", f"torch=={version}", *extras])
    return commands


def pip_commands(base_has_torch: bool, offline: bool) -> list[list[str]]:
    pytest = f"pytest=={setting('PYTEST')}"
    if base_has_torch:
        if names := " and ".join(overrides()):
            raise ValueError(
                f"the base image has its own torch, which is never replaced. Unset {names}, "
                "or set BASE_IMAGE to an image without torch."
            )
        return [["install", "numpy", pytest]]  # unpinned, to keep the one that its torch expects
    if not (setting("TORCH") or setting("TORCH_COMMAND")):
        raise ValueError(
            "the base image has no torch, and this target has no public build. Set BASE_IMAGE to "
            "the vendor's PyTorch image, or set TORCH_COMMAND."
        )
    flavour = "" if offline else setting("FLAVOUR")
    torch = torch_commands(setting("TORCH"), flavour, setting("EXTRAS").split())
    return [["install", f"numpy=={setting('NUMPY')}", pytest], *torch]


def make_environment(home: Path) -> Path:
    """A virtual environment that sees the base's packages, and from which pip cannot alter them."""
    folder = home / "venv"
    venv.create(folder, symlinks=True, with_pip=find_spec("pip") is None)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    # --system-site-packages would miss a torch that is itself in a virtual environment.
    inherited = [f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()]
    lines = [str(home / "reference"), str(home / "suite"), *inherited]
    (packages / "greenproof.pth").write_text("\n".join(lines) + "\n")
    return folder / "bin" / "python"


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (this is the base image's Python)
        raise ValueError("the base image's python3 is older than 3.10. Choose a newer BASE_IMAGE.")
    offline = any(WHEELHOUSE.glob("*.whl"))
    commands = pip_commands(find_spec("torch") is not None, offline)
    if libraries := setting("MODELS").split():  # last, so that they settle for the torch there
        commands.append(["install", *libraries])
    secrets = {name: Path("/run/secrets", name) for name in SECRETS}
    variables = {name: str(path) for name, path in secrets.items() if path.is_file()}
    variables |= {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    remedy = "If this machine is offline, build with --wheelhouse."
    if offline:
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELHOUSE)}
        python_version = "{}.{}".format(*sys.version_info)
        remedy = f"The wheelhouse must hold every wheel, for Python {python_version}."
    python = make_environment(HOME)
    for command in commands:
        if subprocess.call(
            [str(python), "-m", "pip", *command], env=os.environ | variables, timeout=_PIP_SECONDS
        ):
            raise ValueError(f"pip failed; its output is above. {remedy}")


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"greenproof: {error}")
