from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import greenfit
from greenfit.devices import registry


def test_on_the_emulator(shell):
    cases = Path(__file__).with_name("replay_cases.py")
    done = shell.python("-m", "pytest", "-q", "--noconftest", cases)
    assert done.code == 0, done.out


def test_only_the_cuda_branch_replays():
    def replays(name, **options):
        return greenfit.select_backend(name, **options).choices(torch.device(name)).replayed

    assert replays("cuda")
    assert not any([replays("cuda", replay=False), replays("cpu"), replays("mps")])


def test_a_failed_capture_leaves_the_callers_stream_current(cuda):
    """Mocked after torch.cuda.graph, which does not restore the stream if the capture fails."""
    streams = ["the caller's"]

    @contextmanager
    def stream(new):
        before, streams[0] = streams[0], new
        try:
            yield
        finally:
            streams[0] = before

    @contextmanager
    def graph(_, stream, capture_error_mode):
        streams[0] = stream
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    cuda(Stream=mock.Mock(), CUDAGraph=mock.Mock(), stream=stream, graph=graph)
    captured = registry.BUILT_IN["cuda"].graph(torch.device("cuda"))
    with pytest.raises(RuntimeError, match="previous error"), captured.capturing():
        assert streams == [captured.stream]
    assert streams == ["the caller's"]
