"""Runs a program under the shadow in a child process, so that its crash costs no result."""

import gc
import json
import os
import tempfile
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

from greenproof.records import (
    jobs,
    kept_calls,
    run_folder,
    shadow_folder,
    shadow_results,
    shadow_summary,
    shadows,
)
from greenproof.records.shadows import Rank
from greenproof.run import following, forwarding
from greenproof.run.following import STARTED
from greenproof.support import files, processes
from greenproof.support.errors import CommandError, Exit
from greenproof.support.text import say, slug

INTERRUPTED = "interrupted"  # a file by which the command tells the program's processes


@dataclass(frozen=True)
class Request:
    program: list[str]  # a script or a module, and its arguments
    is_module: bool
    device: str
    imports: list[str]
    every_call: bool
    out: str
    allow_unjudged: list[str]
    keep_calls: bool = False
    rank: Rank | None = None
    job: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    gc_threshold: tuple[int, ...] = field(default_factory=gc.get_threshold)  # Python's default


def _ending(code: int, scratch: Path) -> shadows.Ending:
    if (scratch / INTERRUPTED).exists():
        return "interrupted"
    if code < 0 or not (scratch / shadows.FILE).exists():
        return "crashed"
    return "failed" if code else "finished"


def _store(main: shadows.Shadowed, scratch: Path, out: Path) -> shadows.Shadowed:
    """The result of all its processes, and each child's own in a subfolder."""
    children = [*following.gathered(scratch, out)]
    for record, drafts in (main, scratch), *children:
        shadow_folder.confirm_reproducers(record, drafts)
    parts, sources = (
        jobs.named([part for part, _ in children]),
        [scratch, *(d for _, d in children)],
    )
    whole = jobs.combined(main, parts) if parts else main
    kept_calls.choose(whole.ops, sources, kept_calls.MEGABYTES)
    try:
        shadow_folder.publish(whole, sources, out)
        for name, part in parts.items():
            part.ops = [
                replace(op, kept=None) for op in part.ops
            ]  # which the whole has chosen from
            shadow_folder.publish(part, sources, out / slug(name))
    except CommandError:
        say(shadow_summary.render(whole, None))
        raise
    following.remove_running_records(scratch, out)
    shadow_folder.remove_earlier_parts(whole, out)
    return whole


def _run(request: Request, scratch: Path) -> tuple[shadows.Shadowed | None, int]:
    """The record, unless the program never started, and its process's exit code."""
    out, words = Path(request.out), [json.dumps(files.plain(request)), str(scratch)]
    command = processes.python("greenproof.run.shadow_worker", *words)
    command[1:1] = processes.interpreter_flags()
    with processes.Child(command, is_apart=False, stdin=None, close_fds=False) as child:
        forwarding.wait(child, on_stop=(scratch / INTERRUPTED).touch)
        child.release()
    code = child.process.returncode
    if not (scratch / STARTED).exists():
        if request.rank:  # or an earlier job's would stand among this one's other ranks
            run_folder.set_aside(out, shadows.FILE)
        if code in (Exit.USAGE, Exit.UNAVAILABLE):
            return None, code  # it has said why
        raise CommandError("stopped before the program had started.", Exit.INCOMPLETE)
    record = shadows.read((scratch if (scratch / shadows.FILE).exists() else out) / shadows.FILE)
    record.ending = _ending(code, scratch)
    return _store(record, scratch, out), code


def _require_no_harm_from_torchrun(shared: Path, rank: Rank | None) -> None:
    """It takes a verdict for a crash, and then ends the other ranks or starts all again."""
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS")
    remedy = "or run `greenproof shadow ... torchrun ...` on each machine."
    if restarts not in (None, "0"):
        raise CommandError(
            f"after a finding, torchrun would run the program again. Set --max-restarts 0, {remedy}"
        )
    if restarts and rank and not shadow_folder.is_shared(shared, rank.world_size):
        raise CommandError(
            f"not every rank has started a shadow in {shared}, so a finding could end one that is "
            f"saving. Give all ranks one --out on a shared disk, {remedy}"
        )


def run(request: Request) -> int:
    """Prints the summary, and returns the exit code."""
    shared = out = Path(request.out)
    if rank := jobs.rank_by_launcher():
        out = shadow_results.of_rank(shared, rank.index)
    with (
        shadow_folder.claimed(out),
        tempfile.TemporaryDirectory(prefix="greenproof-", ignore_cleanup_errors=True) as scratch,
    ):
        _require_no_harm_from_torchrun(shared, rank)
        shadow_folder.gather_a_killed_job(out)
        record, own_code = _run(replace(request, out=str(out), rank=rank), Path(scratch))
    if not record:
        return own_code
    say(shadow_summary.render(record, out))
    code = shadows.exit_code(record)
    if rank and code and not own_code:
        # At the first rank that fails, a launcher ends the others, which may be saving a model.
        shadow_folder.wait_for_other_ranks(shared)
    return code
