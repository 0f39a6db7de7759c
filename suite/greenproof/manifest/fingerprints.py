"""Digests of the installed source, which tell an edited suite from a released one without git."""

import ast
import hashlib
import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

_SUITE = Path(__file__).parents[1]
FORMULAS = ("limits.py", "primitives/rules.py")


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def code() -> str:
    """Of both packages, with any line endings."""
    reference = find_spec("greenfit")  # found, not imported, as that would load torch
    roots = [_SUITE, *([Path(reference.origin).parent] if reference and reference.origin else [])]
    sources = {
        path.relative_to(root.parent).as_posix(): path.read_text("utf-8", "replace")
        for root in roots
        for path in (*root.rglob("[!.]*.py"), *root.glob("digests.json"), *root.rglob("*.css"))
    }
    return _digest(name + sources[name] for name in sorted(sources))


def formulas(source: str) -> str:
    """The code alone, without docstrings, comments or layout, and the same on every Python."""
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            for number in range(node.lineno - 1, node.end_lineno or node.lineno):
                lines[number] = ""
    return re.sub(r"#.*|\s", "", "\n".join(lines))


def limits() -> str:
    return _digest(formulas((_SUITE / name).read_text("utf-8")) for name in FORMULAS)
