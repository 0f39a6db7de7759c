"""Keeps text from users and devices harmless and anonymous, and prints it."""

import getpass
import html
import math
import os
import re
import socket
import sys
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

# No space before a separator, so that "a / b" stays; folder names may hold spaces.
_PATH = re.compile(
    r"""(?<![\w.:/\\)\]])(?:/|~/|[A-Za-z]:[\\/])"""
    r"""(?:[^\s/\\'":](?:[^/\\'":\n]*[^\s/\\'":])?[\\/]+)+(?=[^\s/\\]|$)"""
)
# The last two are where a renderer would make a link of a bare address.
_MARKUP = re.compile(r"[\\`*\[\]|~$!@#]|(?<!\w)_|_(?![^\W_])|:(?=//)|(?<=[wW]{3})\.")
_COMMON_NAMES = {"root", "user", "admin", "test", "runner", "localhost", "ubuntu", "debian"}


def printable(text: object) -> str:
    """One line, with nothing that a terminal or an XML parser would act on."""
    return "".join(char if char.isprintable() else " " for char in str(text)).strip()


def as_lines(lines: Iterable[str]) -> str:
    """Each line made printable, with its indentation."""
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line) for line in lines)


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested table on one level, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def anonymous(text: str) -> str:
    """Without folders, the host's name or the user's."""
    text = _PATH.sub("", text.replace("file://", ""))
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # containers may run under an id with no name
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if len(name) > 3 and name not in _COMMON_NAMES:
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", stand_in, text)
    return text


def publishable(value: Any, depth: int = 8) -> Any:
    """What a plug-in reports, as strict JSON can hold it, and with all its text anonymous."""
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    if depth and isinstance(value, Mapping):
        return {anonymous(str(key)): publishable(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [publishable(item, depth - 1) for item in value]
    return anonymous(str(value))


def markdown(text: object) -> str:
    """Inert in a paragraph or a table cell."""
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def hypertext(text: object) -> str:
    """Inert in an HTML element or a quoted attribute."""
    return html.escape(printable(text))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(what: str, names: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return f"{what}: {', '.join(name[:100] for name in names[:shown])}{more}"


def shortened(lines: Sequence[str], command: str, *, whole: bool, shown: int = 12) -> list[str]:
    """Indented. Unless `whole`, those past the first few are left to the command that is named."""
    if not whole and len(lines) > shown + 1:
        lines = [*lines[:shown], f"and {len(lines) - shown} more, which {command} lists"]
    return [f"  {line}" for line in lines]


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """A table in columns. `right` has the positions of those that hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def highlighted(text: str, good: bool) -> str:
    """Green or red, if standard output is a terminal and NO_COLOR is not set."""
    if os.environ.get("NO_COLOR") or not is_terminal(sys.stdout):
        return text
    return f"\x1b[1;{32 if good else 31}m{text}\x1b[0m"


def say(text: str, stream: TextIO | None = None) -> None:
    """Print. A reader that has left, as `head` does, must not change the exit code."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(line: object) -> None:
    """One line for standard error, which scripts do not read."""
    say(printable(line), sys.stderr)


def _hyphenated(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def slug(text: object) -> str:
    """Fit for a file name on any system."""
    return _hyphenated(str(text))[:60] or "unnamed"


def checksum_of(name: str) -> str:
    """Tells apart the names that have one slug."""
    return f"{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def distinct_slug(text: object, longest: int = 60) -> str:
    """A slug loses what is not ASCII and what is past its length, so those get a checksum."""
    name = str(text)
    if name.isascii() and len(_hyphenated(name)) <= longest:
        return slug(name)
    return f"{slug(name)[:30]}-{checksum_of(name)}"


def with_plus_spelled(model: object) -> object:
    """A Ryzen AI Max+ is no Ryzen AI Max, though a slug would make it one."""
    return model.replace("+", " plus") if isinstance(model, str) else model
