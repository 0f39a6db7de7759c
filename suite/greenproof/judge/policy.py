"""How strictly a call is judged, and how much of it."""

from dataclasses import dataclass, replace

from greenproof.limits.arithmetic import Shortcut
from greenproof.support.statuses import TF32, CallStatus, PolicyName

# A device may take these beside any other: a switch allows the first, and the rest concern special
# values alone.
COMBINABLE = {
    Shortcut.CUT_OPERANDS: TF32,
    Shortcut.FLUSHED_OPERANDS: "flushing of subnormals",
    Shortcut.LOST_NAN: "a lost NaN",
    Shortcut.OVERFLOW: "an overflow inside the op",
}
# One of these must explain an error alone.
HYPOTHESES = {
    Shortcut.NARROW_SUMS: "16-bit accumulation",
    Shortcut.SHORT_ACCUMULATOR: "a 14-bit accumulator",
    Shortcut.FAST_FUNCTIONS: "a fast function",
    Shortcut.TRUNCATION: "truncation",
    Shortcut.ONE_PASS_VARIANCE: "a one-pass variance",
    Shortcut.TRANSFORMS: "Winograd's or Fourier's transform",
}


@dataclass(frozen=True)
class Policy:
    precise: Shortcut = Shortcut.FLUSHED_RESULTS  # a result that these explain is right
    legal: Shortcut = ~Shortcut.NONE  # one that none of these explains is wrong
    between: CallStatus = "imprecise"
    # A call with a larger tensor than this is judged on a sample, which `seed` chooses.
    sample: int | None = None
    seed: int = 0
    # For a reproducer: the expected values are of the whole call, and rest on none of its outputs.
    is_standalone: bool = False
    # For a function: a result that would be imprecise through these is right.
    intended: Shortcut = Shortcut.NONE

    def sampling(self, size: int | None, seed: int = 0) -> "Policy":
        return Policy(self.precise, self.legal, self.between, size, seed)

    def standalone(self) -> "Policy":
        return replace(self, sample=None, is_standalone=True)


DEFAULT = Policy()
# The core suite knows no imprecise result. Flushed operands are tried second, as they cost time.
_ROUNDING = Shortcut.FLUSHED_RESULTS | Shortcut.ROUNDED_INTERMEDIATES | Shortcut.CUT_OPERANDS
CORE = Policy(_ROUNDING, _ROUNDING | Shortcut.FLUSHED_OPERANDS, between="right")
KEEPS_SUBNORMALS = Policy(Shortcut.NONE, Shortcut.NONE)

POLICIES: dict[PolicyName, Policy] = {
    "default": DEFAULT,
    "core": CORE,
    "keeps-subnormals": KEEPS_SUBNORMALS,
    # A ring passes each partial sum on in the tensors' own type.
    "collective": Policy(Shortcut.FLUSHED_RESULTS | Shortcut.NARROW_SUMS),
}
