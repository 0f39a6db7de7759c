"""What `selftest.json` holds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from greenproof.records.runs import Suite
from greenproof.support import files

SELFTEST_SCHEMA = 1
FILE = "selftest.json"
HEALTHY = "Healthy variant"


@dataclass
class Trial:
    name: str
    kind: str
    description: str
    source: str
    device: str
    as_expected: bool
    outcome: str
    profile: str
    caught_by: list[str] = field(default_factory=list)
    first_finding: str | None = None


@dataclass(kw_only=True)
class Selftest:
    schema: Literal[1] = 1
    suite: Suite
    date: str
    seconds: float
    partial: bool
    trials: list[Trial]

    @property
    def has_passed(self) -> bool:
        return all(trial.as_expected for trial in self.trials)

    def summary(self) -> str:
        faults = [trial for trial in self.trials if trial.kind != HEALTHY]
        variants = [trial for trial in self.trials if trial.kind == HEALTHY]
        caught = [trial for trial in faults if trial.as_expected]
        quickly = sum(trial.profile == "quick" for trial in caught)
        accepted = sum(trial.as_expected for trial in variants)
        return (
            f"{len(caught)} of {len(faults)} planted faults were caught, {quickly} of them by the "
            f"quick profile; {accepted} of {len(variants)} healthy variants passed. "
            f"This took {self.seconds:.0f} s, all on the emulator."
        )


def read_selftest(path: Path) -> Selftest:
    return files.read_record(Selftest, path, SELFTEST_SCHEMA)
