"""The `greenproof` command inside an image: the usual one, with the image's defaults."""

import argparse
import os
import platform
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from greenproof.containers import flags, matrix
from greenproof.containers.matrix import Image, Target
from greenproof.containers.relay import relay
from greenproof.records import provenance
from greenproof.support import processes
from greenproof.support.commands import exit_code
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import WITH_MODELS
from greenproof.support.text import note

RESULTS = Path("/results")
WRITING_COMMANDS = ("run", "bench", "selftest")
_SCRATCH = Path("/tmp")


def with_command(words: list[str]) -> list[str]:
    """Options alone belong to `run`."""
    is_named = words and (not words[0].startswith("-") or words[0] in ("-h", "--help", "--version"))
    return words if is_named else ["run", *words]


def option(words: list[str], name: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value", nargs="?", const="")
    value: str | None = parser.parse_known_args(words)[0].value
    return value


def wants_models(words: list[str]) -> bool:
    return option(words, "--suite") in (*WITH_MODELS, "all")


def with_device(words: list[str], device: str) -> list[str]:
    """Never `auto`, which would pass on the CPU when the device was not passed in."""
    command, *options = words
    takes_one = command in ("run", "bench", "advise", "shadow")
    if not takes_one or option(options, "--device") is not None:
        return words
    return [command, "--device", device, *options]


def _holds_pinned_torch(image: Image, target: Target) -> bool:
    if (found := find_spec("torch")) is None or found.origin is None:
        return False
    # A wheel's metadata may lack the flavour, and importing torch takes seconds.
    version = runpy.run_path(str(Path(found.origin).with_name("version.py")))["__version__"]
    return (version, platform.machine()) == (f"{target.torch}+{image.flavour}", "x86_64")


def with_defaults(words: list[str], image: Image, target: Target) -> list[str]:
    """The user's options come last, and so prevail."""
    command, *options = with_device(with_command(words), target.devices[0])
    defaults = ["--out", str(RESULTS)] if command in WRITING_COMMANDS else []
    if command == "run":
        defaults += ["--profile", "full"]
        if image.require_digests and _holds_pinned_torch(image, target):
            defaults.append("--require-digests")
    if command == "bench" and any(option(options, o) is not None for o in ("--asv", "--against")):
        raise CommandError("an image holds no git history. Use --asv and --against in a checkout.")
    return [command, *defaults, *options]


def _check_folders(words: list[str]) -> None:
    if {"-h", "--help", "--version"} & set(words):
        return
    if not os.access(_SCRATCH, os.W_OK):
        raise CommandError(f"cannot write {_SCRATCH}. Add {flags.SCRATCH} to the engine's flags.")
    if option(words, "--out") != str(RESULTS):
        return
    mount = f'-v "$PWD/greenproof-run:{RESULTS}"'
    if not os.access(RESULTS, os.W_OK | os.X_OK):
        raise CommandError(
            f"user {os.getuid()} cannot write {RESULTS}. Make a folder of your own, mount it "
            f'writable with {mount}, and run as its owner: --user "$(id -u):$(id -g)". Rootless '
            "Podman also needs --userns=keep-id, and SELinux needs --security-opt=label=disable."
        )
    if not os.path.ismount(RESULTS):
        note(f"greenproof: the results will stay inside the container. To keep them, add {mount}.")


def _run(words: list[str], image: Image, target: Target) -> int:
    _check_folders(words)
    os.environ.update(target.environment | dict(os.environ))
    command = processes.python("greenproof", *words)
    if image.set_up and Path(image.set_up).exists():  # the work of the base's own entry point
        command = ["bash", "-c", 'source "$0" >&2; exec "$@"', image.set_up, *command]
    code, _ = relay(command)
    docker, podman = (shlex.join(flags.as_listed(target, name)) for name in ("docker", "podman"))
    if code == Exit.UNAVAILABLE and docker:
        otherwise = f" (Podman: {podman})" if podman != docker else ""
        note(f"greenproof: a container sees {target.label} only with {docker}{otherwise}.")
    return code


def _main() -> int:
    if (stamp := provenance.stamp()) is None:
        raise CommandError("this is an image's entry point. Use `python -m greenproof` here.")
    image = matrix.load().images[stamp.name]
    target = matrix.load().own_target(image)
    return _run(with_defaults(sys.argv[1:], image, target), image, target)


def main() -> int:
    return exit_code(_main)
