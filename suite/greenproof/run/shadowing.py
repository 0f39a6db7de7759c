"""Runs a program under the shadow in a child process, so that its crash costs no result."""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from greenproof.records import run_folder, shadow_summary, shadows
from greenproof.support import files, processes
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import say

STARTED = "started"  # a file, made once shadow.json is this program's and not an earlier one's
_SECONDS_TO_STOP = 30


@dataclass(frozen=True)
class Request:
    program: list[str]  # a script or a module, and its arguments
    is_module: bool
    device: str
    imports: list[str]
    every_call: bool
    out: str


def _wait(child: processes.Child) -> bool:
    """Whether it was interrupted. The program hears of that as it would from a terminal."""
    try:
        child.process.wait()
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):  # a second one ends it at once
            child.interrupt(_SECONDS_TO_STOP)
        return True
    return False


def run(request: Request) -> int:
    """Prints the summary, and returns the exit code."""
    out = Path(request.out)
    run_folder.require_writable(out)
    with tempfile.TemporaryDirectory(prefix="greenproof-", ignore_cleanup_errors=True) as folder:
        scratch, words = Path(folder), [json.dumps(files.plain(request)), folder]
        command = processes.python("greenproof.run.shadow_worker", *words)
        with processes.Child(command, stdin=None) as child:
            was_interrupted = _wait(child)
        if not (scratch / STARTED).exists():
            if child.process.returncode in (Exit.USAGE, Exit.UNAVAILABLE):
                return child.process.returncode  # it has said why
            raise CommandError("stopped before the program had started.", Exit.INCOMPLETE)
        record = shadows.read(
            (scratch if (scratch / shadows.FILE).exists() else out) / shadows.FILE
        )
        if was_interrupted:
            record.ending = "interrupted"
        elif record.ending == "running":
            record.ending = "crashed"
        try:
            shadows.publish(record, scratch, out)
        except CommandError:
            say(shadow_summary.render(record, None))
            raise
    say(shadow_summary.render(record, out))
    return shadows.exit_code(record)
