"""Writes the reference for the commands and for the public Python names, from the code."""

import argparse
import ast
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from greenproof import cli
from greenproof.support import files

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by tools/reference.py from the code. Do not edit. -->"
PUBLIC = {
    "greenproof.testing": "assert_correct assert_result awkward_inputs Inputs",
    "greenproof.shadow": "Shadow formula NoLimit",
    "greenfit": "fit solve Model GreenKernel FitConfig History get_device select_backend "
    "CpuBackend CudaBackend MpsBackend DeviceBackend "
    "GreenfitError ArgumentError DeviceUnavailableError DivergenceError SolveError",
    "greenfit.devices": "Vendor Quirk register vendors vendor_of capabilities open_device",
    "greenproof.subjects": "Subject Learner Branch NotOffered",
    "greenproof.emulator": "install Personality",
}
INTERNAL_METHODS = {
    "start",
    "stop",
    "suspect",
    "retiring",
    "bind",
    "check_operator",
    "draft_attachments",
}


def _text(words: str | None) -> str:
    return " ".join((words or "").split()).replace("|", "\\|").replace("<", "&lt;")


def _option(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest])
    return _text(f"`{' '.join(filter(None, [*action.option_strings[-1:], str(value)]))}`")


def _commands(parser: argparse.ArgumentParser) -> Iterator[str]:
    for group in (each for each in parser._actions if isinstance(each, argparse._SubParsersAction)):
        for listed in group._choices_actions:
            command = group.choices[listed.dest]
            yield f"## {command.prog.removeprefix('greenproof ')}"
            purpose = _text(listed.help)
            yield f"{purpose[0].upper()}{purpose[1:]}."
            rows = [
                f"| {_option(action)} | {_text(action.help)} |"
                for action in command._actions
                if not isinstance(action, argparse._HelpAction | argparse._SubParsersAction)
            ]
            yield "\n".join(["| Argument | Effect |", "| --- | --- |", *rows]) if rows else ""
            yield from _commands(command)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "Each follows `greenproof`. With `--help`, it also gives examples."
    yield (
        "Unless its own page says more, a command exits with 0 (conformant), 1 (not conformant), "
        "2 (bad usage or input), 3 (device unavailable) or 4 (incomplete)."
    )
    yield from _commands(cli.parser())


def _arguments(function: ast.FunctionDef) -> str:
    """Without annotations, which would double its length."""
    given = function.args
    for each in ast.walk(given):
        if isinstance(each, ast.arg):
            each.annotation = None
    given.args = [each for each in given.args if each.arg != "self"]
    return ast.unparse(given)


def _described(name: str, thing: Any) -> Iterator[str]:
    node: Any = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]
    members = [] if isinstance(node, ast.FunctionDef) else node.body
    methods = {each.name: each for each in members if isinstance(each, ast.FunctionDef)}
    called = methods.get("__init__") if members else node
    yield f"### {name}"
    if called or hasattr(thing, "__match_args__"):
        shown = _arguments(called) if called else _fields(thing)
        yield f"`{name}({shown})`"
    if not (purpose := ast.get_docstring(node)):
        raise SystemExit(f"{name} is public, and so needs a docstring")
    yield purpose
    yield "\n".join(
        f"- `{each.name}({_arguments(each)})`: {_text(ast.get_docstring(each))}"
        for each in methods.values()
        if each.name[0] != "_" and each.name not in INTERNAL_METHODS and ast.get_docstring(each)
    )


def _fields(record: Any) -> str:
    """Of a dataclass or a named tuple, with those that it inherits."""
    signature = inspect.signature(record)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1].replace("=<factory>", "=...")


def names() -> Iterator[str]:
    yield "# Python names"
    yield "These keep working in later releases."
    for module, public in PUBLIC.items():
        yield f"## {module}"
        for name in public.split():
            yield from _described(name, getattr(importlib.import_module(module), name))


def pages() -> dict[Path, str]:
    made = {"commands.md": commands(), "python.md": names()}
    return {DOCS / n: "\n\n".join(filter(None, [NOTICE, *each])) + "\n" for n, each in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        files.write_atomically(path, text)
