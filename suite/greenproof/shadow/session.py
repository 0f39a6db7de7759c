"""The context manager: it opens the device, starts the watcher, and stores what was found."""

import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import _python_dispatch

import greenproof
from greenfit.devices.vendor import overridden
from greenproof.device import under_test
from greenproof.ops.judge import Evidence
from greenproof.records import provenance, run_folder, shadow_summary, shadows
from greenproof.records.runs import Suite
from greenproof.shadow import origins
from greenproof.shadow.findings import Findings
from greenproof.shadow.watcher import ProgramWatcher
from greenproof.support.errors import CommandError
from greenproof.support.settings import Settings
from greenproof.support.text import counted, note

_STORE_SECONDS = 2
_PROGRESS_SECONDS = 10


@contextmanager
def _in_new_threads(watcher: ProgramWatcher) -> Iterator[None]:
    """A dispatch mode holds for one thread, and a streamed generation runs in another."""
    start = threading.Thread.start

    def start_watched(thread: Any) -> None:
        run = thread.run

        def run_watched() -> None:
            _python_dispatch._push_mode(watcher)
            try:
                run()
            finally:
                _python_dispatch._pop_mode()
                del thread.run

        thread.run = run_watched
        start(thread)

    with overridden(threading.Thread, "start", start_watched):
        yield


def _compiled_regions() -> list[str]:
    if not (dynamo := sys.modules.get("torch._dynamo.utils")):
        return []
    codes = list(dynamo.orig_code_map.values.values())
    return sorted(
        {f"{c.co_name} at {origins.short_name(c.co_filename, c.co_firstlineno)}" for c in codes}
    )


class Shadow:
    """Judges the ops that its block runs on `device`. Afterwards, `result` holds the findings.

    `imports` names plug-ins, as `--import` does. With `every_call`, repeated signatures are not
    sampled. With `out`, shadow.json and the reproducers are stored in that folder.
    """

    def __init__(
        self,
        device: str | torch.device = "auto",
        *,
        imports: Sequence[str] = (),
        every_call: bool = False,
        out: str | Path | None = None,
        progress: bool = False,
    ) -> None:
        for module in imports:
            under_test.import_module(module)
        self._dut = under_test.find_dut(Settings(str(device)))
        self._preamble = [f"import {module}" for module in imports] + self._dut.vendor.set_up_code()
        self._shown_out = None if out is None else Path(out)
        self._out = self._shown_out and self._shown_out.absolute()  # the program may change folder
        if self._out:
            run_folder.require_writable(self._out)
        self._shows_progress = progress
        self.result = shadows.Shadowed(
            device=self._dut.description(),
            suite=Suite(greenproof.__version__),
            torch=str(torch.__version__),
            date=provenance.now(),
            every_call=every_call,
        )
        self._findings = Findings(self.result, self._dut)
        self._watcher = ProgramWatcher(self._dut, self._findings, self._report)
        self._undo = ExitStack()
        self._started = self._stored = self._shown = time.monotonic()

    def _update(self) -> None:
        self._stored, self._findings.has_news = time.monotonic(), False
        self.result.seconds = round(self._stored - self._started, 1)
        self.result.compiled = _compiled_regions()
        if self._out:
            shadows.write(self.result, self._out)

    def _report(self) -> None:
        now = time.monotonic()
        if self._findings.has_news or now - self._stored > _STORE_SECONDS:
            # A full disk is reported at the end, and another thread may be changing the record.
            with suppress(CommandError, RuntimeError):
                self._update()
        if self._shows_progress and self.result.ops and now - self._shown > _PROGRESS_SECONDS:
            self._shown, calls = now, counted(self.result.total("calls"), "call")
            wrong = ", ".join(op.name for op in self.result.having("wrong")) or "none"
            note(f"greenproof: {calls}, {self.result.total('judged'):,} judged; wrong: {wrong}")

    def __enter__(self) -> "Shadow":
        self.result.ending, self._watcher.is_active = "running", True
        self._started = time.monotonic() - self.result.seconds
        self._update()
        self._undo.enter_context(_in_new_threads(self._watcher))
        self._undo.enter_context(self._watcher)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: object) -> None:
        self._watcher.is_active = False  # for the threads that outlive the block
        self._undo.close()
        self.result.ending = "failed"
        if kind is KeyboardInterrupt:
            self.result.ending = "interrupted"
        elif kind is None or (kind is SystemExit and error.code in (None, 0)):
            self.result.ending = "finished"
        self._update()
        if self._out and kind is not KeyboardInterrupt:
            self._conclude(self._out)

    def _draft_reproducers(self, folder: Path) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            self._findings.draft_reproducers(folder, self._preamble)

    def _conclude(self, out: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="greenproof-") as scratch:
            self._draft_reproducers(Path(scratch))
            shadows.publish(self.result, Path(scratch), out)

    def evidence_against(self, op: str) -> Evidence | None:
        """The worst call of an op, if it was wrong, for a reproducer of the caller's own."""
        evidence = self._findings.evidence_against(op)
        return None if isinstance(evidence, str) else evidence

    def check(self) -> None:
        """Raises an AssertionError with the summary if an op was wrong, or none was judged."""
        if shadows.exit_code(self.result):
            raise AssertionError(str(self))

    def __str__(self) -> str:
        return shadow_summary.render(self.result, self._shown_out).lstrip("\n")

    __repr__ = __str__  # for a notebook
