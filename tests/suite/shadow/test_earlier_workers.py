"""A thread or process that precedes or outlives the shadow is watched, or else a gap."""

import asyncio
import multiprocessing
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
import torch

from greenproof.shadow.unseen import children

X = torch.linspace(-1, 1, 16).view(4, 4)


def test_a_fork_that_outlives_the_block_is_a_gap(gaps_of):
    reader, writer = os.pipe()
    forks = []

    def fork():
        if not (child := os.fork()):
            os.read(reader, 1)
            os._exit(0)
        forks.append(child)

    names = gaps_of(fork)[0]
    os.write(writer, b".")
    os.waitpid(forks[0], 0)
    assert names == {"child-processes"}


def test_an_executor_from_before_is_watched_and_another_thread_is_a_gap(gaps_of):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        names, seen = gaps_of(lambda: executor.submit(X.erf).result())
    assert (names, seen.result.ops[-1].name) == (set(), "erf")
    has_started, may_end = threading.Event(), threading.Event()
    (thread := threading.Thread(target=lambda: has_started.set() or may_end.wait())).start()
    has_started.wait()
    assert gaps_of(may_end.set)[0] == {"threads"}
    thread.join()


def test_an_event_loop_from_before_is_watched(gaps_of):
    async def work():
        X.erf()

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    names, seen = gaps_of(lambda: asyncio.run_coroutine_threadsafe(work(), loop).result())
    loop.call_soon_threadsafe(loop.stop), thread.join(), loop.close()
    assert (names, seen.result.ops[-1].name) == (set(), "erf")


def test_the_main_thread_is_a_gap_for_a_block_in_another(gaps_of):
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(gaps_of, int).result()[0] == {"threads"}


def test_a_thread_that_runs_a_model_is_a_gap_though_none_of_its_code_is_the_users(gaps_of):
    may_end, model = threading.Event(), torch.nn.Module()
    model.forward = may_end.wait
    (thread := threading.Thread(target=model)).start()
    assert gaps_of(may_end.set)[0] == {"threads"}
    thread.join()


def test_shadows_that_overlap_do_not_pass(shell):
    script = """
        import torch
        from greenproof.shadow import Shadow
        blocks = Shadow("cpu").__enter__(), Shadow("cpu").__enter__()
        for each in blocks:
            torch.ones(3).exp(), each.__exit__(None, None, None)
            print([gap.name for gap in each.result.unseen])
    """
    assert shell.python(shell.write("p.py", script)).out == "['threads']\n" * 2


def test_workers_that_outlive_the_block_or_precede_it_are_gaps(gaps_of):
    has_started, may_end = threading.Event(), multiprocessing.Event()
    thread = threading.Thread(target=lambda: has_started.set() or may_end.wait())
    (process := multiprocessing.get_context("fork").Process(target=may_end.wait)).start()
    names, _ = gaps_of(lambda: (thread.start(), has_started.wait()))
    may_end.set(), thread.join(), process.join()
    assert names == {"threads", "child-processes"}


def test_a_thread_pool_from_before_is_a_gap(gaps_of):
    with ThreadPool(1) as pool:
        pool.apply(int)
        assert gaps_of(lambda: pool.apply(X.erf))[0] == {"threads"}
    pool.join()


class Evaluation:
    def __call__(self):
        X.erf()


CALLBACKS = [
    lambda: X + 1,
    partial(lambda x: x + 1, X),
    torch.no_grad()(lambda: X + 1),
    wraps(torch.save)(lambda: X + 1),
    Evaluation(),
    torch.nn.Identity(),
]


@pytest.mark.parametrize("callback", CALLBACKS)
def test_a_timer_that_precedes_or_outlives_the_block_is_a_gap(gaps_of, callback):
    earlier, later, cancelled = (threading.Timer(60, callback) for _ in range(3))
    earlier.start()
    names = [gaps_of(earlier.cancel)[0], gaps_of(lambda: later.start())[0]]
    later.cancel(), earlier.join(), later.join()
    assert names == [{"threads"}] * 2
    assert gaps_of(lambda: (cancelled.start(), cancelled.cancel()))[0] == set()


def test_a_threads_target_need_have_no_truth_value(gaps_of):
    model = torch.compile(torch.nn.Tanh(), backend="aot_eager")
    thread = threading.Thread(target=model, args=[X])
    assert gaps_of(lambda: (thread.start(), thread.join()))[0] == set()


def test_a_task_may_be_submitted_while_the_others_are_counted(gaps_of):
    def submit_many():
        tasks.extend(executor.submit(int) for _ in range(20_000))
        tasks[-1].result()

    def keep_submitting():
        while not may_end.wait(0.001):
            executor.submit(int)

    tasks, may_end = [], threading.Event()
    with ThreadPoolExecutor(1) as executor:
        (thread := threading.Thread(target=keep_submitting, daemon=True)).start()
        try:
            assert gaps_of(submit_many)[0] == {"threads"}
        finally:
            may_end.set(), thread.join()


def test_a_task_that_ends_as_the_block_does_is_a_gap(gaps_of, monkeypatch):
    may_run, tasks = threading.Event(), []

    def let_it_finish():
        if tasks:
            may_run.set(), tasks[0].result()
        return []

    monkeypatch.setattr(children, "_running", let_it_finish)  # which the block's end calls
    with ThreadPoolExecutor(1) as executor:
        names, _ = gaps_of(lambda: tasks.append(executor.submit(may_run.wait)))
    assert names == {"threads"}


@pytest.mark.parametrize("kind", ["thread", "task", "standard"])
def test_work_that_waits_in_a_library_outlives_the_block(gaps_of, kind):
    ready = queue.Queue()
    with ThreadPoolExecutor(1) as executor:
        if kind == "task":
            names, _ = gaps_of(lambda: executor.submit(ready.get))
        elif kind == "standard":
            names, _ = gaps_of(lambda: threading.Thread(target=ready.get).start())
        else:
            thread = threading.Thread(target=np.fromiter, args=[iter(ready.get, None), int])
            names, _ = gaps_of(lambda: threading.Thread.start(thread))
        ready.put(None)
    assert names == {"threads"}
