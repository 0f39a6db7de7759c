"""The context manager: it opens the device, starts the watcher, and stores what was found."""

import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

import greenproof
from greenproof.device import under_test
from greenproof.diagnose.suspect import Suspect
from greenproof.diagnose.witness import Witness
from greenproof.records import (
    jobs,
    kept_calls,
    provenance,
    run_folder,
    shadow_folder,
    shadow_summary,
    shadows,
)
from greenproof.records.runs import Suite
from greenproof.shadow import formulas, openmp
from greenproof.shadow.ledger import Ledger
from greenproof.shadow.unseen.children import Children
from greenproof.shadow.watcher import ProgramWatcher
from greenproof.support import signals
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings
from greenproof.support.text import counted, printable

_STORE_SECONDS = 2
_PROGRESS_SECONDS = 10


class Shadow:
    """Judges the ops that its block runs on `device`. Afterwards, `result` holds the findings.

    `imports` names plug-ins, as `--import` does. With `every_call`, repeated signatures are not
    sampled. With `out`, shadow.json and the reproducers are stored in that folder.
    `allow_unjudged` names the gaps that `check` accepts, as `--allow-unjudged` does.
    With `keep_calls`, `out` also gets recordings and reproducers with the program's own tensors.
    """

    def __init__(
        self,
        device: str | torch.device = "auto",
        *,
        imports: Sequence[str] = (),
        every_call: bool = False,
        out: str | Path | None = None,
        progress: bool = False,
        allow_unjudged: Sequence[str] = (),
        keep_calls: bool = False,
    ) -> None:
        for module in imports:
            under_test.import_module(module)
        self._dut = under_test.find_dut(Settings(str(device)))
        self._preamble = [f"import {module}" for module in imports]
        self._shown_out = None if out is None else Path(out)
        self._out = self._shown_out and self._shown_out.absolute()  # the program may change folder
        if self._out:
            run_folder.require_writable(self._out)
        self._progress = sys.stderr if progress else None  # the program may put its log there
        self._launched_as = jobs.rank_by_launcher()
        self.result = shadows.Shadowed(
            device=self._dut.description(),
            suite=Suite(greenproof.__version__, code=provenance.code_digest() if out else None),
            torch=str(torch.__version__),
            date=provenance.now(),
            every_call=every_call,
            keep_calls=keep_calls,
            allow_unjudged=[allow_unjudged]
            if isinstance(allow_unjudged, str)
            else [*allow_unjudged],
        )
        self._ledger = Ledger(self.result, self._dut.recorder)
        self._watcher = ProgramWatcher(self._dut, self._ledger, self._report)
        self._watching, self._claim = ExitStack(), ExitStack()
        self._is_open = threading.Lock()
        self._earlier_ending = self.result.ending  # of the last block, if it is entered again
        self._started = self._stored = self._shown = time.monotonic()

    def _update(self) -> None:
        self._stored, self._ledger.has_news = time.monotonic(), False
        self.result.seconds = round(self._stored - self._started, 1)
        self._watcher.collect()
        if self._out:
            shadows.write(self.result, self._out)

    def _report(self) -> None:
        now = time.monotonic()
        if self._ledger.has_news or now - self._stored > _STORE_SECONDS:
            # A full disk is reported at the end, and another thread may be changing the record.
            with signals.suppress(CommandError, RuntimeError):
                self._update()
        if self._progress and self.result.ops and now - self._shown > _PROGRESS_SECONDS:
            self._shown, calls = now, counted(self.result.total("calls"), "call")
            wrong = ", ".join(op.name for op in self.result.having("wrong")) or "none"
            line = f"greenproof: {calls}, {self.result.total('judged'):,} judged; wrong: {wrong}"
            with signals.suppress(OSError, ValueError):  # it was closed
                self._progress.write(f"{printable(line)}\n")

    def __enter__(self) -> "Shadow":
        if not self._is_open.acquire(blocking=False):  # the first exit would end both blocks
            raise RuntimeError("this Shadow is open already. Enter it once, around all the work.")
        with ExitStack() as claim:
            claim.callback(self._is_open.release)
            if self._out:
                claim.enter_context(shadow_folder.claimed(self._out))
            self.start()
            self._claim = claim.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: object) -> None:
        ending: shadows.Ending = "failed"
        if kind is KeyboardInterrupt:
            ending = "interrupted"
        elif kind is None or (kind is SystemExit and error.code in (None, 0)):
            ending = "finished"
        if self._watcher.children.is_in_a_fork:
            return
        with self._claim, tempfile.TemporaryDirectory(prefix="greenproof-") as scratch:
            self.stop(ending)
            if self._out and ending != "interrupted":
                self.draft_attachments(drafts := Path(scratch))
                was_interrupted = shadow_folder.confirm_reproducers(self.result, drafts)
                kept_calls.choose(self.result.ops, [drafts], kept_calls.MEGABYTES)
                shadow_folder.publish(self.result, [drafts], self._out)
                if was_interrupted:
                    raise KeyboardInterrupt  # which was meant for the program

    def start(self) -> None:
        """With `stop`, for the command, whose program ends after its last line."""
        self._earlier_ending, self.result.ending = self.result.ending, "running"
        if self._out:
            run_folder.store(self.result, self._out, shadows.FILE)
        self._started = time.monotonic() - self.result.seconds
        self._watching.enter_context(openmp.without_hangs())
        self._watching.enter_context(self._watcher.watching())

    def stop(self, ending: shadows.Ending) -> None:
        self._watching.close()
        self._watcher.collect()
        # A launcher's task may spawn several ranks, and its tasks may form several groups.
        ranks = filter(None, (self.result.rank, self._launched_as, jobs.rank_by_launcher()))
        self.result.rank = max(ranks, key=lambda rank: rank.world_size, default=None)
        has_failed_before = self._earlier_ending in ("failed", "interrupted")
        self.result.ending = self._earlier_ending if has_failed_before else ending
        self.result.errors += formulas.unusable(self._dut.device.type)
        self._update()

    def draft_attachments(self, folder: Path) -> None:
        with (
            openmp.without_hangs(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            self._ledger.draft_attachments(folder, self._preamble)

    def suspect(self, op: str) -> Suspect | None:
        """The worst call of an op, if it was wrong, for a reproducer of the caller's own."""
        return self._ledger.suspects.get(op)

    @property
    def witnesses(self) -> dict[str, Witness]:
        return self._ledger.witnesses

    @property
    def children(self) -> Children:
        return self._watcher.children

    @contextmanager
    def retiring(self) -> Iterator[None]:
        """In a fork, whose block starts a shadow of its own. If that fails, this one goes on."""
        self._watcher.is_active, self.children.is_retired = False, True
        try:
            yield
        except Exception:
            self._watcher.is_active, self.children.is_retired = True, False
            raise

    def check(self) -> None:
        """Raises an AssertionError with the summary where the command would not exit with 0."""
        if shadows.exit_code(self.result):
            raise AssertionError(str(self))

    def __str__(self) -> str:
        return shadow_summary.render(self.result, self._shown_out).lstrip("\n")

    __repr__ = __str__  # for a notebook
