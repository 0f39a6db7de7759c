"""The command line. `--help` loads no torch."""

import argparse
import io
import re
import sys
from collections.abc import Callable, Sequence
from itertools import takewhile

import greenproof
from greenproof.cli import (
    advising,
    diagnosing,
    fleet,
    judging,
    rejudging,
    shadowing,
    showing,
    submitting,
    timing,
)
from greenproof.support import files
from greenproof.support.commands import Arguments, exit_code
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import printable

_EPILOG = """examples:
  greenproof doctor
  greenproof run --device cuda --profile full
  greenproof shadow --device cuda train.py --epochs 1
  greenproof pack greenproof-run --out submission.zip
  greenproof run --help

exit codes:
  0 conformant   1 not conformant   2 bad usage or input   3 device unavailable   4 incomplete"""


def parser() -> argparse.ArgumentParser:
    style = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    top = argparse.ArgumentParser(
        "greenproof",
        description="Conformance and benchmark suite for PyTorch accelerators.",
        epilog=_EPILOG,
        **style,  # type: ignore[arg-type]
    )
    top.add_argument("--version", action="version", version=f"greenproof {greenproof.__version__}")
    commands = top.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str, handler: Callable[[Arguments], int], purpose: str, *examples: str
    ) -> argparse.ArgumentParser:
        epilog = "\n  ".join(["examples:", *(f"greenproof {name} {e}".strip() for e in examples)])
        added = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, **style)  # type: ignore[arg-type]
        added.set_defaults(handler=handler, parser=added)
        return added

    groups = judging, showing, rejudging, diagnosing, shadowing, advising, timing, submitting, fleet
    for group in groups:
        group.register(command)
    return top


def parse(words: Sequence[str]) -> Arguments:
    top = parser()
    # From Python 3.12, argparse reads -hybrid as -h, and so exits with 0.
    # The words that follow a script or a module are its own.
    ours = takewhile(lambda word: word != "-m" and not word.endswith(".py"), words)
    if mistyped := [word for word in ours if re.match("-h.", word)]:
        top.error(f"unrecognized arguments: {printable(mistyped[0])}. Did you mean --help?")
    arguments, unknown = top.parse_known_args(words)
    if unknown:
        options = re.findall(r"--[\w-]+", arguments.parser.format_usage())
        meant = files.nearest(unknown[0].partition("=")[0], options)
        hint = f". Did you mean {meant}?" if meant else ""
        arguments.parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
    return arguments


def _handle(arguments: Arguments) -> int:
    try:
        return int(arguments.handler(arguments))
    except SystemExit:  # whose code would pass for a verdict
        message = "a plug-in called sys.exit. `greenproof run` finds where."
        raise CommandError(message, Exit.INCOMPLETE) from None


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an ASCII console must not cost the verdict
            stream.reconfigure(errors="backslashreplace")
    arguments = parse(sys.argv[1:] if argv is None else argv)
    return exit_code(lambda: _handle(arguments))
