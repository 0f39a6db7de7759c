"""Which code produced a result, and when."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import greenproof
from greenproof.records.runs import DATE, Suite
from greenproof.support import files, processes
from greenproof.support.errors import CommandError

# Meaningful only when the package is run from a checkout.
CHECKOUT = Path(greenproof.__file__).parents[2]
# Beside the code that it describes, so that a checkout mounted into an image is not taken for it.
STAMP = Path(greenproof.__file__).with_name("stamp.json")


@dataclass(kw_only=True)
class Stamp:
    """What an image knows of its own build, as it holds no git history."""

    schema: Literal[1] = 1
    name: str  # its entry in the matrix
    image: str
    base_image: str
    commit: str | None = None
    modified: bool | None = None


def stamp() -> Stamp | None:
    return files.read_record(Stamp, STAMP, 1) if STAMP.exists() else None


def run_git(*arguments: str) -> processes.Finished:
    return processes.run(["git", "-C", str(CHECKOUT), *arguments], timeout=120)


def git(*arguments: str) -> str | None:
    if not (CHECKOUT / ".git").exists() or not (CHECKOUT / "suite" / "greenproof").is_dir():
        return None
    try:
        done = run_git(*arguments)
    except CommandError:
        return None
    return None if done.code else done.text


def suite() -> Suite:
    if built := stamp():
        return Suite(greenproof.__version__, built.commit, built.modified)
    changes = git("status", "--porcelain", "--", "reference", "suite")
    modified = None if changes is None else bool(changes)
    return Suite(greenproof.__version__, git("rev-parse", "HEAD"), modified)


def code_digest() -> str:
    """Of both packages' source, with any line endings. It shows an edit where there is no git."""
    reference = find_spec("greenfit")  # found, not imported, as that would load torch
    origins = [greenproof.__file__, reference and reference.origin]
    sources = {
        path.relative_to(root.parent).as_posix(): path.read_text("utf-8", "replace")
        for root in (Path(origin).parent for origin in origins if origin)
        for pattern in ("[!.]*.py", "digests.json", "durations.json", "*.css")
        for path in root.rglob(pattern)
    }
    text = "\0".join(name + sources[name] for name in sorted(sources))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def now() -> str:
    return datetime.now(timezone.utc).strftime(DATE)
