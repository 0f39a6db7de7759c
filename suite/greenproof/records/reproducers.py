"""Runs reproducers in a fresh process, so that none is offered that does not show its fault."""

import sys
from collections.abc import Sequence
from pathlib import Path

from greenproof.support import processes
from greenproof.support.errors import CommandError
from greenproof.support.text import counted, note

TRIES = 3  # for each fault


def _fails(script: Path, timeout: float) -> bool:
    try:
        return processes.run([sys.executable, str(script)], timeout=timeout).code == 1
    except CommandError:
        return False


def first_that_fail(
    alternatives: Sequence[Sequence[Path]], timeout: float = 0
) -> tuple[set[Path], bool]:
    """From each list of scripts, the first to exit with 1; and whether Ctrl-C gave up on some."""
    if alternatives:
        note(f"Running {counted(len(alternatives), 'reproducer')} in a fresh process")
    shown: set[Path] = set()
    try:
        for scripts in alternatives:
            failing = (s for s in scripts[:TRIES] if s in shown or _fails(s, max(timeout, 120)))
            shown |= {script} if (script := next(failing, None)) else set()
    except KeyboardInterrupt:
        return shown, True
    return shown, False
