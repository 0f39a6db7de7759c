"""What the commands share: options, and the way from an exception to an exit code."""

import argparse
import math
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from greenproof.support import processes
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import note, say

Arguments = argparse.Namespace

_ECHO = 2  # seconds after a stop signal, in which another is taken for the same


class AddCommand(Protocol):
    def __call__(
        self, name: str, handler: Callable[[Arguments], int], purpose: str, *examples: str
    ) -> argparse.ArgumentParser: ...


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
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


def once(remedy: str) -> type[argparse.Action]:
    """For an option that names what is judged, where the usual last one would hide the others."""

    class Once(argparse.Action):
        def __call__(self, _: object, namespace: Any, value: Any, *__: Any) -> None:
            if vars(namespace).setdefault(f"_first_{self.dest}", value) != value:
                raise argparse.ArgumentError(self, f"it was given twice. {remedy}")
            setattr(namespace, self.dest, value)

    return Once


ONE_FOLDER = once("Name one folder that holds them all")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="DEV",
        type=word,
        default="auto",
        help="auto (the default), a torch device such as cuda:1, lazy, sim-cuda or sim-mps",
    )
    add_imports(parser)


def add_digests(parser: argparse.ArgumentParser) -> None:
    purpose = "keep a runner's own digests there, for a torch that has no committed ones"
    parser.add_argument("--digests", metavar="DIR", type=path, help=purpose)


def add_out(
    parser: argparse.ArgumentParser, name: str = "greenproof-run", action: Any = "store"
) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=path, action=action, default=name, help=f"default: {name}")


def _interrupter() -> Callable[..., None]:
    """A scheduler signals every process of a job, and a wrapper then passes its own signal on."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO:  # which would cut short the storing of results
            last = time.monotonic()
            raise KeyboardInterrupt

    return interrupt


def exit_code(command: Callable[[], int]) -> int:
    """Runs a command. Left to Python, an exception would exit with 1, which is a verdict."""
    try:
        with processes.on_stop_signals(_interrupter()):
            return int(command())
    except CommandError as error:
        message, code = str(error), error.code
    except KeyboardInterrupt:
        message, code = "interrupted.", Exit.INCOMPLETE
    except BrokenPipeError:
        say("")  # retires the stream, or Python would complain again as it exits
        message, code = "the output was closed before the command had finished.", Exit.INCOMPLETE
    except OSError as error:
        place = error.filename or "the current or the temporary folder"
        cause = error.strerror or error
        message = f"cannot use {place}: {cause}. Check its path, permissions and space."
        code = Exit.USAGE
    except Exception:
        traceback.print_exc()
        message, code = "this is a fault of greenproof's own. Please report it.", Exit.INCOMPLETE
    note(f"greenproof: {message}")
    return int(code)
