"""Divides a run's checks among shards, by a committed table of their times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from greenproof.records.runs import Shard
from greenproof.run.schedule import DIGESTS, Planned
from greenproof.support import files

DURATIONS = Path(__file__).with_name("durations.json")
_CHILD_SECONDS = 4  # of a digest's process, which runs beside the checks and outside their times


@dataclass
class Times:
    suite: str
    profile: str
    usual: float  # of a check that is not listed
    checks: dict[str, float]


@dataclass(kw_only=True)
class Durations:
    """In seconds. tools/durations.py writes them."""

    schema: Literal[1] = 1
    times: list[Times]


def _times(suite: str, profile: str) -> Times:
    known = [t for t in files.read_record(Durations, DURATIONS, 1).times if t.suite == suite]
    return min(known, key=lambda each: each.profile != profile, default=Times(suite, "", 1, {}))


def of_shard(plan: Sequence[Planned], shard: Shard, suite: str, profile: str) -> set[str]:
    """The longest group goes first, each to the shard that has least. A group is never split."""
    times, costs = _times(suite, profile), defaultdict[str, int](int)
    for check in plan:  # in whole milliseconds, so that no order of summing matters
        seconds = times.checks.get(check.id, times.usual) + _CHILD_SECONDS * (
            check.group == DIGESTS
        )
        costs[check.group] += max(round(1000 * seconds), 1)
    loads, own = [0] * shard.count, set[str]()
    for group in sorted(costs, key=lambda name: (-costs[name], name)):
        least = loads.index(min(loads))
        loads[least] += costs[group]
        own |= {group} if least + 1 == shard.number else set()
    return {check.id for check in plan if check.group in own}
