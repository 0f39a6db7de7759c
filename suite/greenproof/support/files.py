"""Reading JSON and TOML into dataclasses, strictly, and writing files atomically."""

import dataclasses
import datetime
import difflib
import json
import math
import os
import re
import sys
import types
import typing
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from greenproof.support import kinds
from greenproof.support.errors import CommandError

T = TypeVar("T")

LARGEST_FILE = 32 * 2**20
DEEPEST_JSON = 32
LARGEST_TOML = 256 * 2**10
DEEPEST_TOML_KEY = 8  # parts; the parser's time and memory are quadratic in them
# A string or a comment. One that is never closed also matches, or the search would be quadratic.
_TOML_TEXT = re.compile(
    r"""  "{3} (?:\\.?|[^\\])*? (?:"{3,5}|\Z)  |  '{3} .*? (?:'{3,5}|\Z)
        | " (?:\\.|[^"\\\n])* "?  |  ' [^'\n]* '?  |  \# [^\n]*  """,
    re.DOTALL | re.VERBOSE,
)
_SLIPS = {
    "“”„‘’": "curly quotes, where TOML needs straight ones",
    "\N{NO-BREAK SPACE}": "a no-break space",
    "\\": "a backslash, which needs doubling or single quotes",
    "`": "a backtick, as from a Markdown fence",
}


def encoded(content: str | bytes) -> bytes:
    """A lone surrogate, which JSON can carry and UTF-8 cannot, keeps its JSON spelling."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_durably(new_file: Path, content: bytes) -> None:
    with new_file.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def refuse_a_link(path: Path) -> None:
    """A rename would delete the link, and leave its target as it was."""
    if os.path.islink(path):  # noqa: PTH114 (Path's raises for a name that is too long)
        raise CommandError(f"{path} is a symbolic link. Name its target instead, or remove it.")


def write_atomically(path: Path, content: str | bytes) -> None:
    refuse_a_link(path)
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        if path.exists() and not path.is_file():  # such as /dev/null
            raise OSError("it is no regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(staged, encoded(content))
        staged.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with suppress(OSError):
            staged.unlink()


class Busy(Exception):
    """Another command holds the lock."""


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Lets one command at a time change a folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # each file is still replaced whole
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Busy from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


def cannot_write(path: Path, error: OSError) -> CommandError:
    return CommandError(
        f"cannot write {path}: {error.strerror or error}. Free some space or choose another "
        "place; what was there is unchanged."
    )


def to_json(record: Any, *, indented: bool = True) -> str:
    """Strict JSON. Each item of a long list takes one line, which keeps diffs readable."""

    compact = partial(
        json.dumps, allow_nan=False, ensure_ascii=False, default=datetime.date.isoformat
    )

    def field(value: object) -> str:
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            return "[\n" + ",\n".join(f"  {compact(item)}" for item in value) + "\n ]"
        return compact(value, indent=1 if indented else None).replace("\n", "\n ")

    fields = (f" {compact(name)}: {field(value)}" for name, value in plain(record).items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def plain(record: Any) -> dict[str, Any]:
    """A dataclass as a dictionary, without the fields that are None."""
    return dataclasses.asdict(
        record, dict_factory=lambda items: {key: value for key, value in items if value is not None}
    )


_hints: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)
_EXPECTED = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    tuple: "a list",
    datetime.date: "a date such as 2030-01-31",
}


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@cache
def _fields(kind: Any) -> dict[str, "dataclasses.Field[Any]"]:
    return {field.name: field for field in dataclasses.fields(kind) if field.init}


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """What a mistyped `word` was probably meant to be."""
    by_case = {each.casefold(): each for each in known}
    found = difflib.get_close_matches(word[:200].casefold(), by_case, 1, cutoff)
    return by_case[found[0]] if found else None


def convert(kind: Any, value: Any, where: str = "", closed: bool = False) -> Any:
    """`value` as the annotated type `kind`, or a ValueError that names the place.

    `closed` refuses every unknown key, and not only those that look mistyped.
    """
    if kind is Any or (type(value) is kind and kind is not float):
        return value
    if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return float(value)
    origin, inner = _parts(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else convert(inner[0], value, where, closed)
    if kind is str and isinstance(value, datetime.date):
        return value.isoformat()
    if kind is datetime.date and (day := _date(value)):
        return day
    if origin is typing.Literal and any(value == c and type(value) is type(c) for c in inner):
        return value
    if origin in (list, tuple) and isinstance(value, list):
        return origin(convert(inner[0], v, f"{where}[{i}]", closed) for i, v in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: convert(inner[1], v, f"{where}.{key}", closed) for key, v in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where, closed)
    expected = _EXPECTED.get(origin or kind, "a table")
    if origin is typing.Literal:
        expected = " or ".join(map(repr, inner))
    if origin in (list, tuple) and isinstance(value, dict):
        expected += ", which in TOML takes double brackets around each table's name"
    place = where.lstrip(".") or "the content"
    raise ValueError(f"{place:.200} cannot be {value!r:.60}: it must be {expected}")


def _date(value: object) -> datetime.date | None:
    """Only with the year first, since 01/02/2030 has two readings."""
    if parts := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)([T ]\d.*)?", str(value).strip()):
        with suppress(ValueError):
            return datetime.date(*map(int, parts.groups()[:3]))
    return None


def _record(kind: Any, value: dict[str, Any], where: str, closed: bool) -> Any:
    fields, hints = _fields(kind), _hints(kind)
    inside = f" in {where.lstrip('.'):.200}" if where else ""
    for key in (key for key in value if key not in fields):
        # A later release may add fields to a stored format, but none so like an absent one.
        meant = nearest(key, fields, 0) if closed else nearest(key, fields.keys() - value, 0.8)
        if meant:
            raise ValueError(f"unknown key {key!r:.60}{inside}; the nearest valid one is {meant!r}")
    given = {}
    for name, field in fields.items():
        if name in value:
            given[name] = convert(hints[name], value[name], f"{where}.{name}", closed)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{where}.{name} is missing".lstrip("."))
    try:
        return kind(**given)
    except ValueError as error:  # from the record's own __post_init__
        raise ValueError(f"{where.lstrip('.')}: {error}" if where else error) from None


def read_bytes(path: Path, limit: int = LARGEST_FILE) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > limit:
        size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
        raise CommandError(f"{path} is larger than {size}, the limit. Is it the right file?")
    return content


def _decode(content: bytes) -> str:
    """UTF-8, -16 or -32, with or without a BOM, and with any line endings."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not Unicode text, so save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _refuse_newer(data: object, name: object, schema: int) -> None:
    version = data.get("schema") if isinstance(data, dict) else None
    if isinstance(version, int) and version > schema:
        raise CommandError(
            f"{name} has format version {version}, and this greenproof reads up to {schema}. "
            "Upgrade greenproof."
        )


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.60} is not a JSON number")
    return number


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys counts."""
    if len(table := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} is given twice")
    return table


def _refuse_deep(data: object) -> None:
    level: list[Any] = [data]
    for _ in range(DEEPEST_JSON):
        holders = [each for each in level if type(each) in (dict, list)]
        level = [v for each in holders for v in (each.values() if type(each) is dict else each)]
    if level:
        raise ValueError(f"it is nested more than {DEEPEST_JSON} deep")


def read_record(kind: type[T], path: Path, schema: int) -> T:
    """A versioned JSON file, in any Unicode encoding and with any line endings."""
    return parse_record(kind, read_bytes(path), str(path), schema)


def parse_record(kind: type[T], content: bytes, name: str, schema: int) -> T:
    try:
        data = json.loads(
            _decode(content),
            parse_constant=_finite,
            parse_float=_finite,
            object_pairs_hook=_unambiguous,
        )
        _refuse_newer(data, name, schema)
        _refuse_deep(data)
        record: T = convert(kind, data)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{name} is damaged: {error}. Restore it or produce it again.") from None
    return record


def _likely_slip(text: str, complaint: str) -> str:
    """What word processors, web pages and Windows paths do to TOML."""
    number = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    slips = (slip for signs, slip in _SLIPS.items() if any(sign in line for sign in signs))
    return next((f": the line has {slip}" for slip in slips), "")


def _refuse_deep_keys(toml: str) -> None:
    """Outside strings and comments, a value has at most one dot, so any more belong to a key."""
    bare = _TOML_TEXT.sub(lambda text: "\n" * text[0].count("\n"), toml)
    for number, line in enumerate(bare.split("\n"), start=1):
        if any(piece.count(".") >= DEEPEST_TOML_KEY for piece in re.split("[=,]", line)):
            raise ValueError(f"line {number} has a key of more than {DEEPEST_TOML_KEY} parts")


def read_toml(kind: type[T], path: Path) -> T:
    """A file that people type. A field `schema: Literal[...]` names the versions that it reads."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    content = read_bytes(path, LARGEST_TOML)
    try:
        text = _decode(content)
        _refuse_deep_keys(text)
        try:
            data = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{error}{_likely_slip(text, str(error))}") from None
        if versions := typing.get_args(_hints(kind).get("schema")):
            _refuse_newer(data, path, max(versions))
        record: T = convert(kind, data, closed=True)
    except (ValueError, RecursionError) as error:
        if (found := kinds.of(content)) and found not in map(kinds.BY_TABLE.get, _hints(kind)):
            raise kinds.refusal(path, found, "the TOML file that is needed here") from None
        raise CommandError(f"{path}: {error}. Correct the file and try again.") from None
    return record
