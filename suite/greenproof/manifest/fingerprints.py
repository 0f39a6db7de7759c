"""A digest of the installed source, which tells an edited suite from a released one without git."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

_SUITE = Path(__file__).parents[1]


def code() -> str:
    """Of both packages, with any line endings."""
    reference = find_spec("greenfit")  # found, not imported, as that would load torch
    roots = [_SUITE, *([Path(reference.origin).parent] if reference and reference.origin else [])]
    sources = {
        path.relative_to(root.parent).as_posix(): path.read_text("utf-8", "replace")
        for root in roots
        for path in (*root.rglob("[!.]*.py"), *root.glob("digests.json"), *root.rglob("*.css"))
    }
    text = "\0".join(name + sources[name] for name in sorted(sources))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
