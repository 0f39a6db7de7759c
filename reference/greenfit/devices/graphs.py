"""Work that is captured once, and then replayed on the same memory with one launch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch


class Graph(Protocol):
    def warming_up(self) -> AbstractContextManager[object]:
        """Work in this block runs, and readies whatever its capture may not set up."""

    def capturing(self) -> AbstractContextManager[object]:
        """Work in this block is recorded, and does not run. The host may not wait for it."""

    def replay(self) -> None: ...


class CudaGraph:
    """The default stream cannot be captured, and libraries keep a workspace for each stream."""

    def __init__(self, device: torch.device) -> None:
        cuda: Any = torch.cuda
        self.device, self.stream, self.graph = device, cuda.Stream(device), cuda.CUDAGraph()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        # The outer block restores the stream, which torch.cuda.graph does not after a failure.
        # In the default mode, another thread's allocation would fail during the capture.
        with (
            torch.cuda.stream(self.stream),
            torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"),
        ):
            yield

    def replay(self) -> None:
        self.graph.replay()
