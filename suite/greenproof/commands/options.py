"""What the commands' parsers share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

Arguments = argparse.Namespace


class AddCommand(Protocol):
    def __call__(
        self, name: str, handler: Callable[[Arguments], int], purpose: str, *examples: str
    ) -> argparse.ArgumentParser: ...


def seconds(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 10^18")
    return int(text)


def word(text: str) -> str:
    """An empty variable in a CI script must not turn into a default."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text.strip()


def path(text: str) -> Path:
    """An empty name would mean the current folder."""
    word(text)
    return Path(text)


def add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        type=word,
        action="append",
        default=[],
        help="load a vendor's plug-in first; may be repeated",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="DEV",
        type=word,
        default="auto",
        help="auto (the default), a torch device such as cuda:1, lazy, sim-cuda or sim-mps",
    )
    add_imports(parser)


def add_out(parser: argparse.ArgumentParser) -> None:
    default = Path("greenproof-run")
    parser.add_argument(
        "--out", metavar="DIR", type=path, default=default, help=f"default: {default}"
    )
