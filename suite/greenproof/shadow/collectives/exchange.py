"""Passes samples of a collective's inputs between its ranks, through the group's key-value store.

So the shadow adds no collective to the program's. A rank sets its keys before it enters the
collective, which means that they are there once the result is.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from greenproof.capture.call import HOST
from greenproof.limits.registry import NoLimit
from greenproof.shadow.collectives.plans import EVERYONE, Plan

_ELEMENTS = 2**19  # that a rank receives. A store takes values of up to 8 MB.
_PATIENCE = 2  # seconds, for a rank whose part of a result was empty


class Unanswered(NoLimit):
    """A rank has left no sample."""


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


@dataclass
class Exchange:
    store: Any
    number: int  # of the collective, among those of its group
    name: str
    rank: int
    ranks: int

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("greenproof", self.number, self.name, *parts)))

    def sample(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Both ends of each, and random positions between, which are the same on every rank."""
        most = max(_ELEMENTS // (self.ranks * max(len(tensors), 1)), 4)

        def part(x: Tensor) -> Tensor:
            if (size := len(x)) <= most:
                return x.to(HOST, copy=True)
            generator, edge = torch.Generator().manual_seed(self.number), most // 4
            between = torch.randint(size, (2 * edge,), generator=generator, device=HOST)
            ends = torch.arange(-edge, edge, device=HOST) % size
            return x[torch.cat([ends, between]).sort().values.to(x.device)].to(HOST)

        return [part(each.detach().reshape(-1)) for each in tensors]

    def publish(self, plan: Plan) -> None:
        for destination, tensors in plan.sent.items():
            parts = (x.contiguous().view(torch.uint8) for x in self.sample(tensors) if len(x))
            content = b"".join(each.numpy().tobytes() for each in parts)
            self.store.set(self._key(self.rank, destination), b"=" + content)  # never empty
        self.store.check([self._key("done")])  # `set` does not wait for the server

    def fetch(self, source: int, plan: Plan, like: list[Tensor]) -> list[Tensor]:
        key = self._key(source, self.rank if plan.is_personal else EVERYONE)
        if not _until(lambda: self.store.check([key]), _PATIENCE):
            raise Unanswered(f"rank {source} of its group is not shadowed in the same way")
        content, sizes = bytearray(self.store.get(key)), [x.numel() * x.itemsize for x in like]
        if len(content) != 1 + sum(sizes):
            raise NoLimit(f"rank {source} of its group gave tensors of other sizes")
        parts = torch.frombuffer(content, dtype=torch.uint8)[1:].split(sizes)
        return [x.clone().view(y.dtype) if len(x) else y for x, y in zip(parts, like, strict=True)]

    def close(self, plan: Plan, *, withdraw: bool) -> None:
        """The last rank deletes the samples. One that found no partner withdraws its own."""
        is_last = self.store.add(self._key("done"), 1) == self.ranks
        for source in range(self.ranks) if is_last else [self.rank] if withdraw else ():
            for destination in range(self.ranks) if plan.is_personal else [EVERYONE]:
                self.store.delete_key(self._key(source, destination))

    def wait_for_readers(self, seconds: float) -> bool:
        return _until(lambda: self.store.add(self._key("done"), 0) >= self.ranks, seconds)
