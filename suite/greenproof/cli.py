"""The command line. `--help` loads no torch."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence

import greenproof
from greenproof.commands import judging, timing
from greenproof.commands.options import Arguments
from greenproof.errors import CommandError, Exit
from greenproof.text import printable

_EXIT_CODES = """exit codes:
  0 conformant   1 not conformant   2 bad usage or input   3 device unavailable   4 incomplete"""


def _parser() -> argparse.ArgumentParser:
    style = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        "greenproof",
        description="Conformance and benchmark suite for PyTorch accelerators.",
        epilog=_EXIT_CODES,
        **style,  # type: ignore[arg-type]
    )
    parser.add_argument(
        "--version", action="version", version=f"greenproof {greenproof.__version__}"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str, handler: Callable[[Arguments], int], purpose: str, *examples: str
    ) -> argparse.ArgumentParser:
        epilog = "\n  ".join(["examples:", *(f"greenproof {name} {e}".strip() for e in examples)])
        added = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, **style)  # type: ignore[arg-type]
        added.set_defaults(handler=handler)
        return added

    for group in (judging, timing):
        group.register(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an ASCII console must not cost the verdict
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.handler(arguments))
    except CommandError as error:
        print(f"greenproof: {printable(error)}", file=sys.stderr)
        return int(error.code)
    except KeyboardInterrupt:
        print("greenproof: interrupted.", file=sys.stderr)
        return Exit.INCOMPLETE
