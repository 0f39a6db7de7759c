"""The recordings that `--keep-calls` stores beside a result, for anyone to judge again."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from greenproof.support.statuses import CallStatus, PolicyName
from greenproof.support.text import slug

FOLDER = "calls"
NAME = re.compile(r"[a-z0-9-]{1,70}-[0-9a-f]{16}\.zip")
MEGABYTES = 10
LARGEST = 128 * 2**20  # bytes
LEAST_SAMPLE = 2**14  # elements, that any suite or the shadow judges of a tensor
_MOST = 1000  # of calls that passed, so that a submission can hold them all
_LEAST_SHARE = 0.25  # of the room, for the calls that are not wrong
_SHARE_FOR_THE_CLOSEST = 0.4  # of theirs
# Another host's float64 rounds otherwise, which moves the sampled limits a little.
_AGREEMENT = 0.02


@dataclass(frozen=True)
class KeptCall:
    file: str  # in FOLDER. Its name ends in a digest of its content.
    status: CallStatus
    share: float
    policy: PolicyName
    sample: int | None = None  # these two as in the policy
    seed: int = 0

    def __post_init__(self) -> None:
        if not NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r:.80} is not the name of a kept call")

    @property
    def is_undersampled(self) -> bool:
        return self.sample is not None and self.sample < LEAST_SAMPLE

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.file}"


class Holder(Protocol):
    """A check, or an op of a shadowed program."""

    kept: KeptCall | None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def name_for(title: str, content: bytes) -> str:
    return f"{slug(title)}-{_digest(content)}.zip"


def is_intact(name: str, content: bytes) -> bool:
    return name.endswith(f"-{_digest(content)}.zip")


def agree(share: float, other: float) -> bool:
    return math.isclose(share, other, rel_tol=_AGREEMENT, abs_tol=_AGREEMENT)


def choose(holders: Iterable[Holder], folders: Iterable[Path], megabytes: float) -> None:
    """Leaves every wrong call, and of the others the closest and a sample, as far as they fit."""
    others, room = list[tuple[Holder, KeptCall, int]](), megabytes * 10**6
    sizes = {
        path.name: path.stat().st_size for each in folders for path in each.glob(f"{FOLDER}/*")
    }
    for holder in holders:
        if (call := holder.kept) and (size := sizes.get(call.file)):
            if call.status == "wrong":
                room -= size
                continue
            others.append((holder, call, size))
        holder.kept = None
    room = max(room, megabytes * 10**6 * _LEAST_SHARE)
    closest = sorted(others, key=lambda each: -each[1].share)
    at_random = sorted(others, key=lambda each: zlib.crc32(each[1].file.encode()))
    count, reserved = 0, room * (1 - _SHARE_FOR_THE_CLOSEST)
    for candidates, floor in (closest, reserved), (at_random, 0):
        for holder, call, size in candidates:
            if not holder.kept and room - size >= floor and count < _MOST:
                holder.kept, room, count = call, room - size, count + 1
