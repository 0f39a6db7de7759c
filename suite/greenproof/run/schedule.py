"""Hands the checks out to workers, and puts their results back in order."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from greenproof.records.runs import Check, SettledNeed, Shard

DIGESTS = "digests"  # the group of checks that wait for a child process of the lead worker
VAST = "vast"  # that of checks with tensors of gigabytes


@dataclass(kw_only=True)
class Brief:
    """What a worker is told as it starts."""

    selection: str | None = None
    shard: Shard | None = None
    only: list[str] | None = None
    finished: list[str]  # which it plans, and need not prepare for
    settled: list[SettledNeed]
    wants_fingerprint: bool
    is_lead: bool


@dataclass(frozen=True)
class Planned:
    id: str
    requirement: str
    cause: str | None
    group: str  # the checks of a group never run side by side


@dataclass
class FinishedCheck:
    check: Check
    observed: dict[str, Any] = field(default_factory=dict)
    death: str | None = None  # how it cost its worker


class Schedule:
    def __init__(self, plan: list[Planned]) -> None:
        self._unreleased, self._handed_out = {each.id: each for each in plan}, set[str]()
        self._results: dict[str, FinishedCheck] = {}

    @property
    def first(self) -> Planned | None:
        """The check whose result comes next."""
        return next(iter(self._unreleased.values()), None)

    def _waiting(self) -> Iterator[Planned]:
        return (each for each in self._unreleased.values() if each.id not in self._handed_out)

    def waiting_groups(self) -> int:
        return len({each.group for each in self._waiting()})

    def take(self, busy_groups: Collection[str]) -> Planned | None:
        if found := next((each for each in self._waiting() if each.group not in busy_groups), None):
            self._handed_out.add(found.id)
        return found

    def put_back(self, check: Planned) -> None:
        self._handed_out.remove(check.id)

    def finish(self, result: FinishedCheck) -> None:
        self._handed_out.add(result.check.id)
        self._results[result.check.id] = result

    def release(self, *, past_gaps: bool = False) -> FinishedCheck | None:
        """The next result in the planned order. Each is given once."""
        for name in self._unreleased:
            if name in self._results:
                del self._unreleased[name]
                return self._results.pop(name)
            if not past_gaps:
                break
        return None
