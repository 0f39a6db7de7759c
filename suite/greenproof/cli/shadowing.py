"""`shadow`."""

import argparse
import re
import shutil
import sysconfig
from pathlib import Path

from greenproof.run import shadowing
from greenproof.support.commands import AddCommand, Arguments, add_device, add_out, word
from greenproof.support.errors import CommandError


def _installed_script(name: str) -> str | None:
    """Such as torchrun."""
    if found := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name):
        with Path(found).open("rb") as file:
            return found if re.match(rb"#!.*(\n.*exec.*)?python", file.read(1000)) else None
    return None


def _shadow(arguments: Arguments) -> int:
    is_module = arguments.module is not None
    program = [*(arguments.module or []), *arguments.program]
    if not is_module and program[:1] == ["--"]:
        del program[0]
    if not program:
        raise CommandError("name the program to run: greenproof shadow SCRIPT, or -m MODULE.")
    if not is_module and not Path(program[0]).exists():
        program[0] = _installed_script(program[0]) or program[0]
    if not is_module and not Path(program[0]).exists():
        is_python = Path(program[0]).name.startswith("python")
        remedy = (
            "Leave the interpreter out" if is_python else "Name a Python file, or use -m MODULE"
        )
        raise CommandError(f"there is no script {program[0]}. {remedy}.")
    options = arguments.device, arguments.imports, arguments.all, str(arguments.out)
    choices = arguments.allow_unjudged, arguments.keep_calls
    return shadowing.run(shadowing.Request(program, is_module, *options, *choices))


def register(command: AddCommand) -> None:
    parser = command(
        "shadow",
        _shadow,
        "run a PyTorch program, and judge its ops on a device against float64",
        "--device cuda train.py --epochs 1",
        "--device cuda torchrun --nproc-per-node 8 train.py",
        "--import torch_acme --device acme --all -m package.module",
    )
    add_device(parser)
    add = parser.add_argument
    add("--all", action="store_true", help="judge every call, and not a sample of the repeats")
    add(
        "--allow-unjudged",
        metavar="NAME",
        type=word,
        action="append",
        default=[],
        help="accept work that was not judged, by its name in the summary; may be repeated",
    )
    purpose = "store recordings for `rejudge`, and reproducers, with the program's own tensors"
    add("--keep-calls", action="store_true", help=purpose)
    add_out(parser)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    add("program", metavar="SCRIPT [ARG ...]", nargs=argparse.REMAINDER, help="as for python")
