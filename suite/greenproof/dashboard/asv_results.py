"""A copy of asv's results, from which its pages have no blank tile and no false regression."""

import json
import math
import re
from pathlib import Path
from typing import Any

from greenproof.benchmarks.history import CIRCUMSTANCES
from greenproof.support import files
from greenproof.support.errors import CommandError


def read_json(path: Path) -> dict[str, Any]:
    """Not strictly, as asv writes a bare NaN."""
    try:
        return dict(json.loads(files.read_bytes(path)))
    except (ValueError, TypeError) as error:
        raise CommandError(f"{path} is damaged: {error}. Restore it or remove it.") from None


def _inert(params: dict[str, Any]) -> dict[str, Any]:
    """asv's pages take these for HTML."""
    return {k: re.sub(r"[<>&\"']", "_", v) if isinstance(v, str) else v for k, v in params.items()}


def _measured(result: dict[str, Any]) -> set[str]:
    def has_value(values: list[float | None] | None) -> bool:
        return any(value is not None and not math.isnan(value) for value in values or ())

    return {name for name, columns in result["results"].items() if has_value(columns[0])}


def _setup(result: dict[str, Any]) -> str:
    """All that changes a figure, other than the commit and what asv already tells apart."""
    plan = {name: result["results"][name][1] for name in _measured(result)}
    return json.dumps([plan, result.get(CIRCUMSTANCES)], sort_keys=True)


def copy(source: Path, target: Path) -> bool:
    """Each plan or state of a machine becomes a series. False if nothing was measured."""
    paths = [path for path in sorted(source.glob("*/*.json")) if path.name != "machine.json"]
    results = {path.relative_to(source): read_json(path) for path in paths}
    setups: dict[Path, list[str]] = {}  # by machine, the latest first
    for place, result in sorted(results.items(), key=lambda item: -item[1]["date"]):
        known, setup = setups.setdefault(place.parent, []), _setup(result)
        if setup not in known:
            known.append(setup)
        label = f"earlier {age}" if (age := known.index(setup)) else "current"
        result["params"] = _inert(result["params"]) | {"setup": label}
        files.write_atomically(target / place, json.dumps(result))
    for machine in setups:
        about = _inert(read_json(source / machine / "machine.json"))
        files.write_atomically(target / machine / "machine.json", json.dumps(about))
    if not (measured := {name for result in results.values() for name in _measured(result)}):
        return False
    listed = read_json(source / "benchmarks.json")
    kept = {name: each for name, each in listed.items() if name in {*measured, "version"}}
    files.write_atomically(target / "benchmarks.json", json.dumps(kept))
    return True
