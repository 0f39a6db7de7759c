"""The shadow takes neither a signal handler's exception nor a stream from the program."""

import io
import signal
from functools import partial

import pytest
import torch

from greenproof.shadow import Shadow


class Preempted(RuntimeError):
    pass


def preempt(number, frame):
    del number, frame
    raise Preempted


@pytest.mark.parametrize("handler", [preempt, partial(lambda *_: preempt(0, None))])
@pytest.mark.parametrize(
    "place", ["greenproof.judge.blocks.of", "greenproof.capture.copies.on_host"]
)
def test_what_a_signal_handler_raises_reaches_the_program(monkeypatch, place, handler):
    monkeypatch.setattr(place, lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(Preempted), Shadow("cpu"):
            torch.ones(2)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handlers_error_is_not_taken_for_a_full_disk(monkeypatch, tmp_path):
    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    monkeypatch.setattr("greenproof.shadow.session._STORE_SECONDS", -1)
    try:
        with Shadow("cpu", out=tmp_path), monkeypatch.context() as patch:
            patch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGUSR1))
            with pytest.raises(TimeoutError):
                [torch.ones(2) for _ in range(40)]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_progress_does_not_need_the_programs_stream(monkeypatch):
    monkeypatch.setattr("greenproof.shadow.session._PROGRESS_SECONDS", -1)
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    with Shadow("cpu", progress=True) as seen:
        monkeypatch.setattr("sys.stderr", object())
        [torch.ones(2) for _ in range(40)]
        assert "judged" in stream.getvalue()
        stream.close()
        [torch.ones(2) for _ in range(40)]
    seen.check()
