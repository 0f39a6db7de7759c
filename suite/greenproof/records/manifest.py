"""What each version of the specification demands, as data that outlives its checks."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from greenproof.records.specification import Level
from greenproof.support import files
from greenproof.support.errors import CommandError

SCHEMA = 1
FOLDER = Path(__file__).with_name("manifests")


@dataclass
class ListedCheck:
    id: str
    requirement: str
    full: bool | None = None  # in the full profile only
    limit: float | None = None  # None: the check measures nothing
    may_refuse: bool | None = None  # it may pass with no measurement
    needs: list[str] | None = None  # it is `unsupported` only where one of these is lacking
    # Its cell in the scorecard:
    family: str | None = None
    type: str | None = None

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]


@dataclass
class Allowance:
    """The allowed errors of one fixed case."""

    case: str
    values: list[float]


@dataclass(kw_only=True)
class Manifest:
    schema: Literal[1] = 1
    specification: str
    limits: str  # the digest of `allowances`; up to 1.1, of the limits' source
    most_waived_checks: int | None = None
    longest_waiver_days: int | None = None
    requirements: dict[str, Literal["required", "conditional", "cuda and mps", "advisory"]]
    # By target: the needs that it cannot lack.
    guaranteed: dict[str, list[str]] = field(default_factory=dict)
    allowances: list[Allowance] = field(default_factory=list)
    checks: list[ListedCheck]

    @property
    def levels(self) -> dict[str, Level]:
        return {number: Level(level) for number, level in self.requirements.items()}

    def of_profile(self, profile: str) -> dict[str, ListedCheck]:
        return {entry.id: entry for entry in self.checks if profile == "full" or not entry.full}


def path_of(version: str, suite: str = "core") -> Path:
    return FOLDER / (f"{version}.json" if suite == "core" else f"{version}-{suite}.json")


@cache
def load(version: str, suite: str = "core") -> Manifest:
    known = sorted(path.stem for path in FOLDER.glob("*.json") if "-" not in path.stem)
    if version not in known:
        raise CommandError(
            f"this greenproof has no manifest for specification {version!r:.40}, only for "
            f"{', '.join(known)}. Upgrade greenproof."
        )
    if not path_of(version, suite).exists():
        raise CommandError(f"specification {version} has no {suite} suite. Produce the run again.")
    return files.read_record(Manifest, path_of(version, suite), SCHEMA)
