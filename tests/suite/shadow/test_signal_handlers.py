"""A program's signal handlers run as they do unwatched, wherever they interrupt the shadow."""

import signal
import subprocess
import threading
from functools import partial

import pytest
import torch

from greenproof.judge import blocks
from greenproof.shadow import Shadow
from greenproof.shadow.unseen import children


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


def test_ctrl_c_during_the_reproducers_reaches_the_program(monkeypatch, tmp_path):
    monkeypatch.setattr("greenproof.records.reproducers.first_that_fail", lambda _: (set(), True))
    with pytest.raises(KeyboardInterrupt), Shadow("cpu", out=tmp_path):
        torch.ones(2)
    assert (tmp_path / "shadow.json").exists()


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_handler_that_interrupts_the_shadow_is_watched_and_has_autograd(monkeypatch, is_earlier):
    def handler(*_):
        monkeypatch.undo()
        x.tanh().sum().backward()

    x, before = torch.ones(3, requires_grad=True), signal.getsignal(signal.SIGUSR1)
    monkeypatch.setattr(
        blocks, "_each_of_the_lists", partial(interrupted, blocks._each_of_the_lists)
    )
    signal.signal(signal.SIGUSR1, handler if is_earlier else before)
    with Shadow("cpu") as seen:
        if not is_earlier:
            signal.signal(signal.SIGUSR1, handler)
        assert signal.getsignal(signal.SIGUSR1) is handler
        torch.ones(2)
    assert signal.signal(signal.SIGUSR1, before) is handler
    assert {"ones", "tanh", "tanh_backward"} <= {op.name for op in seen.result.having("right")}


def interrupted(function, *args):
    signal.raise_signal(signal.SIGUSR1)
    return function(*args)


def test_a_signal_handler_may_wait_for_a_thread_that_computes(monkeypatch):
    ended, of = [], blocks.of

    def save(*_):
        monkeypatch.undo()
        (thread := threading.Thread(target=lambda: torch.ones(3).erf())).start()
        thread.join(10)
        ended.append(not thread.is_alive())

    monkeypatch.setattr(blocks, "of", lambda *a: signal.raise_signal(signal.SIGUSR1) or of(*a))
    earlier = signal.signal(signal.SIGUSR1, save)
    try:
        with Shadow("cpu") as seen:
            torch.ones(3).cos()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    seen.check()
    assert ended == [True]


def test_a_handler_that_interrupts_a_start_may_wait_for_another_threads(monkeypatch):
    def start(_, name):
        if name == "first":
            (thread := threading.Thread(target=subprocess.Popen, args=["second"])).start()
            thread.join(30)
        started.append(name)

    started = []
    monkeypatch.setattr(subprocess.Popen, "__init__", start)
    monkeypatch.setattr(children, "_START_PATIENCE", 0.01)
    with Shadow("cpu"):
        subprocess.Popen("first")
    assert started == ["second", "first"]
