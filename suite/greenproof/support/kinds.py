"""Tells our kinds of file apart, so that a sound one in the wrong place is not called damaged."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from greenproof.support.errors import CommandError


class Kind(NamedTuple):
    description: str
    use: str


RUN = Kind("a run's result", "`greenproof show`, `pack` and `report --add` take its folder")
TIMINGS = Kind("a file of timings", "`greenproof show` and `report --add` take its folder")
SHADOW = Kind("the result of a shadow", "`greenproof show` and `pack` take its folder")
SUBMISSION = Kind("a submission", "`greenproof verify` reads it")
HARDWARE = Kind(
    "an archive of tools/hardware.py",
    "`greenproof report --add` takes it, and unzipping it gives a submission for each run",
)
HARDWARE_INDEX = "hardware.json"
_BY_KEYS = {
    ("verdict", "checks"): RUN,
    ("factorisation", "cases"): TIMINGS,
    ("ending", "ops"): SHADOW,
    ("partial", "trials"): Kind(
        "a selftest's result", "`greenproof report --add` takes its folder"
    ),
    ("schema", "entries"): Kind("a file of digests", "--digests takes its folder"),
    ("pool", "outcome"): Kind("a point of a history", "`greenproof dashboard --history` shows it"),
    ("problems", "devices"): Kind("the output of `greenproof doctor`", "no command reads it"),
    ("specification", "limits", "checks"): Kind("a manifest", "`greenproof manifest` checks it"),
    ("packed_by", "sha256"): Kind("the index of an archive", "name the archive itself"),
}
_FIRST_NAME = 30  # its offset in a ZIP file
_BY_MEMBER = {"submission.json": SUBMISSION, HARDWARE_INDEX: HARDWARE}
BY_TABLE = {
    "waiver": Kind("a waiver file", "--waivers takes it"),
    "pools": Kind("a pools file", "`greenproof fleet` takes it as --pools"),
}


def of(content: bytes) -> Kind | None:
    """By its outline alone, so it may still be damaged."""
    if content.startswith(b"PK\3\4"):  # our archives start with their index
        first = content[_FIRST_NAME : _FIRST_NAME + 20].decode("latin-1")
        return next((kind for name, kind in _BY_MEMBER.items() if first.startswith(name)), None)
    with suppress(ValueError, RecursionError):
        keys = set(data) if isinstance(data := json.loads(content), dict) else set()
        return next((kind for own, kind in _BY_KEYS.items() if keys.issuperset(own)), None)
    tables = re.findall(rb"(?m)^\[\[?(\w+)[.\]]", content)
    return next((kind for name, kind in BY_TABLE.items() if name.encode() in tables), None)


def refusal(name: object, found: Kind, wanted: str) -> CommandError:
    return CommandError(f"{name} is {found.description}, and not {wanted}: {found.use}.")
