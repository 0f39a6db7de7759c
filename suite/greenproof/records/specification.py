"""The numbered requirements. docs/specification.md states them; a test keeps the two in step."""

import enum
from functools import partial
from typing import NamedTuple

VERSION = "1.3"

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
    layer: int = 0  # checks run layer by layer, so that the first failure is nearest to its cause
    uses_subject: bool = True  # so another subject may decline it
    has_oracle: bool = False  # a miss is traced to an op, and a subject must offer one of these
    is_count: bool = False  # sitting on its limit is no close call
    is_bit_identity: bool = False  # which cannot be waived
    reference_only: bool = False  # no other subject is held to it
    uses_digests: bool = False  # --require-digests makes it required
    suite: str = "core"
    may_be_missing: bool = False  # an op that the device lacks is listed, and is no failure
    has_two_limits: bool = False  # between the precise and the legal one, a check only warns


_primitive = partial(Requirement, layer=1, uses_subject=False)
_component = partial(Requirement, layer=2, has_oracle=True)
_contract = partial(Requirement, layer=3)
_fit = partial(Requirement, layer=4, has_oracle=True)
_identity = partial(Requirement, layer=5, is_bit_identity=True)
_op = partial(Requirement, uses_subject=False, suite="ops", has_two_limits=True)
_model = partial(Requirement, uses_subject=False, suite="models")
_compiled = partial(Requirement, uses_subject=False, suite="compiled", has_two_limits=True)

REQUIREMENTS = {
    "1.1": _primitive(Level.REQUIRED, "Copies arrive whole and in time"),
    "1.2": _primitive(Level.REQUIRED, "Each op is accurate"),
    "1.3": _primitive(Level.CONDITIONAL, "Optional ops are accurate"),
    "1.4": _primitive(Level.CONDITIONAL, "Other number types are accurate"),
    "1.5": _primitive(Level.REQUIRED, "Arithmetic carries NaN and infinity"),
    "1.6": _primitive(Level.ADVISORY, "Other ops carry NaN and infinity"),
    "1.7": _primitive(Level.ADVISORY, "Subnormals are kept"),
    "1.8": _primitive(Level.CONDITIONAL, "Cholesky refuses an indefinite matrix"),
    "1.9": _primitive(Level.ADVISORY, "The runtime's claims are true"),
    "1.10": _primitive(Level.REQUIRED, "Each op of a real fit is accurate", uses_subject=True),
    "1.11": _primitive(Level.REQUIRED, "An optional feature works or is absent"),
    "2.1": _component(Level.REQUIRED, "Kernel values"),
    "2.2": _component(Level.REQUIRED, "Kernel gradients"),
    "2.3": _component(Level.REQUIRED, "The lstsq and hybrid solvers"),
    "2.4": _component(Level.CONDITIONAL, "The device solver"),
    "2.5": _component(Level.CONDITIONAL, "The device64 solver", reference_only=True),
    "2.6": _component(
        Level.CONDITIONAL, "A one-off solve converges or raises", reference_only=True
    ),
    "3.1": _contract(Level.RESIDENT, "Tensors and work stay on the device"),
    "3.2": _contract(Level.RESIDENT, "An epoch makes one read and one upload", is_count=True),
    "3.3": _contract(Level.ADVISORY, "No op falls back to the host"),
    "3.4": _contract(Level.REQUIRED, "TF32 reaches the encoder alone"),
    "3.5": _contract(Level.CONDITIONAL, "Global settings are restored"),
    "3.6": _contract(Level.REQUIRED, "Snapshots do not alias"),
    "3.7": _contract(Level.CONDITIONAL, "A failed solve is flagged"),
    "3.8": _contract(Level.REQUIRED, "Divergence is reported and undone"),
    "3.9": _contract(Level.CONDITIONAL, "The MPS branch uses no float64"),
    "4.1": _fit(Level.REQUIRED, "A step's loss and gradients"),
    "4.2": _fit(Level.REQUIRED, "The optimizer's update"),
    "4.3": _fit(Level.REQUIRED, "A free run learns as the oracle does"),
    "4.4": _fit(Level.CONDITIONAL, "Mixed precision"),
    "4.5": _fit(Level.CONDITIONAL, "The compiled branch", has_oracle=False, reference_only=True),
    "4.6": _fit(Level.CONDITIONAL, "The replayed branch", has_oracle=False, reference_only=True),
    "5.1": _identity(
        Level.REQUIRED, "The CPU branch matches the frozen baseline", reference_only=True
    ),
    "5.2": _identity(Level.REQUIRED, "The CPU branch repeats itself"),
    "5.3": _identity(
        Level.CONDITIONAL,
        "The CPU branch matches the committed digests",
        reference_only=True,
        uses_digests=True,
    ),
    "6.1": _op(Level.REQUIRED, "Each op is right in its main type"),
    "6.2": _op(Level.CONDITIONAL, "Other types are right or absent", may_be_missing=True),
    "6.3": _op(Level.CONDITIONAL, "Vast outputs are right", layer=1),
    "6.4": _op(Level.CONDITIONAL, "A second device is right", layer=2),
    "6.5": _op(
        Level.ADVISORY,
        "Corners that torch gets wrong are right",
        may_be_missing=True,
        has_two_limits=False,
    ),
    "6.6": _op(Level.CONDITIONAL, "Large calls are right every time", may_be_missing=True),
    "7.1": _model(Level.CONDITIONAL, "Each op of a model is right", has_two_limits=True),
    "7.2": _model(Level.CONDITIONAL, "A model is right end to end", layer=1),
    "8.1": _compiled(Level.CONDITIONAL, "Compiled fusions are right"),
    "8.2": _compiled(Level.CONDITIONAL, "Each region of a compiled model is right", layer=1),
    "8.3": _compiled(Level.CONDITIONAL, "Triton's kernels are right"),
}
_UNKNOWN = Requirement(Level.REQUIRED, "")  # a stored run may name any number


def requirement(number: str) -> Requirement:
    return REQUIREMENTS.get(number, _UNKNOWN)


def of_suite(suite: str) -> dict[str, Requirement]:
    return {number: each for number, each in REQUIREMENTS.items() if each.suite == suite}


class Size(NamedTuple):
    rows: int
    features: int
    anchors: int
    scales: int
    latent_dim: int
    batch: int
    inner_batch: int

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch)


SIZES = {
    # Ragged in every dimension, none of which equals the encoder's width.
    "tiny": Size(203, 5, 19, 3, 3, 48, 150),
    "small": Size(1024, 8, 32, 3, 4, 128, 1024),
    "medium": Size(4096, 16, 64, 4, 8, 256, 4096),
    "large": Size(16384, 64, 128, 4, 16, 512, 4096),
}
