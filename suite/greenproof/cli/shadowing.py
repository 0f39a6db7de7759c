"""`shadow`."""

import argparse
from pathlib import Path

from greenproof.run import shadowing
from greenproof.support.commands import AddCommand, Arguments, add_device, add_out, word
from greenproof.support.errors import CommandError


def _shadow(arguments: Arguments) -> int:
    is_module = arguments.module is not None
    program = [*(arguments.module or []), *arguments.program]
    if not is_module and program[:1] == ["--"]:
        del program[0]
    if not program:
        raise CommandError("name the program to run: greenproof shadow SCRIPT, or -m MODULE.")
    if not is_module and not Path(program[0]).exists():
        is_python = Path(program[0]).name.startswith("python")
        remedy = (
            "Leave the interpreter out" if is_python else "Name a Python file, or use -m MODULE"
        )
        raise CommandError(f"there is no script {program[0]}. {remedy}.")
    options = arguments.device, arguments.imports, arguments.all, str(arguments.out)
    return shadowing.run(shadowing.Request(program, is_module, *options, arguments.allow_unjudged))


def register(command: AddCommand) -> None:
    parser = command(
        "shadow",
        _shadow,
        "run a PyTorch program, and judge its ops on a device against float64",
        "--device cuda train.py --epochs 1",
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
    add_out(parser)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    add("program", metavar="SCRIPT [ARG ...]", nargs=argparse.REMAINDER, help="as for python")
