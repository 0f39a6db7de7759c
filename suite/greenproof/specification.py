"""The numbered requirements. docs/specification.md states them; a test keeps the two in step."""

import enum
from typing import NamedTuple

VERSION = "1.2"

# Past either, waivers would excuse a device as a whole, or for good.
MOST_WAIVED_CHECKS = 100  # that a run's waivers cover together, whether those fail or not
LONGEST_WAIVER_DAYS = 366  # from the run to a waiver's expiry


class Level(enum.Enum):
    REQUIRED = "required"
    CONDITIONAL = "conditional"  # required where it applies, and `unsupported` elsewhere
    RESIDENT = "cuda and mps"  # required of those two branches, and advisory for the others
    ADVISORY = "advisory"

    def is_advisory(self, backend: str) -> bool:
        return self is Level.ADVISORY or (self is Level.RESIDENT and backend not in ("cuda", "mps"))


class Requirement(NamedTuple):
    level: Level
    title: str


DIGESTS = "5.3"
REFERENCE_ONLY = ("5.1", DIGESTS)  # no other implementation is held to these

REQUIREMENTS = {
    "1.1": Requirement(Level.REQUIRED, "Copies arrive whole and in time"),
    "1.2": Requirement(Level.REQUIRED, "Each op is accurate"),
    "1.3": Requirement(Level.CONDITIONAL, "Optional ops are accurate"),
    "1.4": Requirement(Level.CONDITIONAL, "Other number types are accurate"),
    "1.5": Requirement(Level.REQUIRED, "Arithmetic carries NaN and infinity"),
    "1.6": Requirement(Level.ADVISORY, "Other ops carry NaN and infinity"),
    "1.7": Requirement(Level.ADVISORY, "Subnormals are kept"),
    "1.8": Requirement(Level.CONDITIONAL, "Cholesky refuses an indefinite matrix"),
    "1.9": Requirement(Level.ADVISORY, "The runtime's claims are true"),
    "1.10": Requirement(Level.REQUIRED, "Each op of a real fit is accurate"),
    "1.11": Requirement(Level.REQUIRED, "An optional feature works or is absent"),
    "2.1": Requirement(Level.REQUIRED, "Kernel values"),
    "2.2": Requirement(Level.REQUIRED, "Kernel gradients"),
    "2.3": Requirement(Level.REQUIRED, "The lstsq and hybrid solvers"),
    "2.4": Requirement(Level.CONDITIONAL, "The device solver"),
    "3.1": Requirement(Level.RESIDENT, "Tensors and work stay on the device"),
    "3.2": Requirement(Level.RESIDENT, "An epoch makes one read and one upload"),
    "3.3": Requirement(Level.ADVISORY, "No op falls back to the host"),
    "3.4": Requirement(Level.REQUIRED, "TF32 reaches the encoder alone"),
    "3.5": Requirement(Level.CONDITIONAL, "Global settings are restored"),
    "3.6": Requirement(Level.REQUIRED, "Snapshots do not alias"),
    "3.7": Requirement(Level.CONDITIONAL, "A failed solve is flagged"),
    "3.8": Requirement(Level.REQUIRED, "Divergence is reported and undone"),
    "3.9": Requirement(Level.CONDITIONAL, "The MPS branch uses no float64"),
    "4.1": Requirement(Level.REQUIRED, "A step's loss and gradients"),
    "4.2": Requirement(Level.REQUIRED, "The optimizer's update"),
    "4.3": Requirement(Level.REQUIRED, "A free run learns as the oracle does"),
    "4.4": Requirement(Level.CONDITIONAL, "Mixed precision"),
    "5.1": Requirement(Level.REQUIRED, "The CPU branch matches the frozen baseline"),
    "5.2": Requirement(Level.REQUIRED, "The CPU branch repeats itself"),
    DIGESTS: Requirement(Level.CONDITIONAL, "The CPU branch matches the committed digests"),
}
