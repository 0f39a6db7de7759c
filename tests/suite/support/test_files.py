"""The reader of files that people type."""

import json
import random
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

import pytest

from greenproof.support import files
from greenproof.support.errors import CommandError


@dataclass
class Entry:
    name: str
    expires: date
    tags: tuple[str, ...] = ()


@dataclass
class Sheet:
    schema: Literal[1] = 1
    entry: list[Entry] = field(default_factory=list)


CLEAN = '[[entry]]\nname = "Φ"\nexpires = 2030-01-31\ntags = ["a"]\n'
SHEET = Sheet(entry=[Entry("Φ", date(2030, 1, 31), ("a",))])


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "sheet.toml").write_bytes(content)
        return files.read_toml(Sheet, path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_encoding_reads_like_the_clean_file(read, encoding, ending):
    assert read(CLEAN.replace("\n", ending).encode(encoding)) == SHEET


@pytest.mark.parametrize("day", ['"2030-01-31"', "'2030/1/31'", "2030-01-31T08:00:00Z"])
def test_dates_may_be_quoted_or_bare(read, day):
    assert read(CLEAN.replace("2030-01-31", day).encode()) == SHEET


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("expires", "expiry", r"'expiry' in entry\[0\]; the nearest valid one is 'expires'"),
        ("[[entry]]", "[[entries]]", "nearest valid one is 'entry'"),
        ("2030-01-31", '"01/02/2030"', "a date such as 2030-01-31"),
        ("2030-01-31", '"2030-02-31"', "a date such as 2030-01-31"),
        ('"Φ"', "2.10", r"entry\[0\].name cannot be 2.1: it must be text in quotes"),
        ('"Φ"', "Φ", "line 2"),
        ('"Φ"', "“Φ”", "line 2.*curly quotes"),
        ('"Φ"', r'"C:\Users"', "a backslash"),
        ("name =", "name\N{NO-BREAK SPACE}=", "a no-break space"),
        ("[[entry]]", "schema = 2\nnew = 1\n[[entry]]", "Upgrade greenproof"),
        pytest.param("tags", "#\n" * 2**18, "larger than 256 KiB", id="large"),
        pytest.param("tags", ("a." * 990 + "a = 1\n") * 125, "line 4 has a key of", id="dotted"),
        pytest.param("tags", "'=' . \"#\"." * 4 + "a", "line 4 has a key of", id="quoted"),
        pytest.param("[[entry]]", f"[{'a.' * 8}a]", "line 1 has a key of more than 8", id="table"),
        pytest.param('["a"]', "[\n" * 5000, "recursion|nested", id="deep"),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    with pytest.raises(CommandError, match=message):
        read(CLEAN.replace(old, new).encode())


def test_dots_in_strings_and_comments_are_no_keys(read):
    draw = random.Random(0)
    for _ in range(300):
        name = "".join(draw.choices(["a." * 9, '"', "'a", "\\", "#", "=", "\n"], k=6)) + "a"
        for spelling in (json.dumps(name), f'""{json.dumps(name)}""', f"'''a{name}'''"):
            text = CLEAN.replace('"Φ"', f"{spelling} # it's {'b.' * 9}")
            assert read(text.encode()).entry[0].name.endswith(name)
            with pytest.raises(CommandError, match="has a key of"):
                read(f"{text}{'c.' * 8}c = 1".encode())


def test_no_damage_gives_a_traceback(read):
    draw, outcomes = random.Random(0), set()
    for _ in range(500):
        content = bytearray(CLEAN.encode(draw.choice(["utf-8", "utf-16"])))
        at = draw.randrange(len(content))
        content[at : at + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
        try:
            outcomes.add(type(read(bytes(content))))
        except CommandError:
            outcomes.add(CommandError)
    assert outcomes == {Sheet, CommandError}
