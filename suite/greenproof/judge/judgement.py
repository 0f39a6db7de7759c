"""What the judge found."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from greenproof.capture.recording import Recording
from greenproof.judge.policy import DEFAULT, HYPOTHESES, Policy
from greenproof.limits.arithmetic import Shortcut
from greenproof.numerics.measure import Measurement
from greenproof.support.statuses import SEVERITY, CallStatus

VACUOUS = "its limit is as large as its result"
UNSETTLED = "it is far off, and the one shortcut that explains this would excuse any result"
OVERFLOWS = "a step of it overflows its type"
NO_SAMPLES = "where it is off, rounding could also make NaN or an infinity of it"
_NOTHING = Measurement(0, 1, "")


class WrongCount(Exception):
    """A list of outputs is too short or too long."""


class Statistic(NamedTuple):
    """A limit on all errors of an output together: Σ weights · errorᵖ is at most 1."""

    weights: Tensor
    power: int


class Lookalike(NamedTuple):
    """What would pass for an output with no work done: an input, or else zeros."""

    position: int | None
    is_equal: bool = False  # to the right result, with no rounding


ZEROS = Lookalike(None)


@dataclass(slots=True)
class Judgement:
    recording: Recording
    status: CallStatus
    # Of the worst element: by the legal limit if the call is wrong, and else by the precise one.
    measurement: Measurement = _NOTHING
    policy: Policy = DEFAULT
    reason: str = ""  # why it is unjudged
    shortcut: str = ""  # that explains an error beyond the precise limit
    is_error: bool = False  # that reason is a mistake in a user's formula
    is_of_form: bool = False  # the fault is in no value: an output's type, say, or a side effect
    is_sampled: bool = False
    longest_sum: int = 0
    # If an output is not finite where the float64 result is: the largest such result. NaN if that
    # result is not finite either.
    lost_value: float | None = None
    lookalikes: dict[int, Lookalike] = field(default_factory=dict)  # by a function's output
    left_out: list[int] = field(default_factory=list)  # its outputs that no formula gives
    # Of the worst output, if it is outside a limit:
    output: int = 0
    wrong: Tensor | None = None  # which elements are, unless it was sampled
    expected: Tensor | None = None  # these three under a standalone policy alone
    allowed: Tensor | None = None
    statistic: Statistic | None = None

    @classmethod
    def of_fault(cls, recording: Recording, what: str) -> "Judgement":
        """For one that has no size. `what` follows the call, as in "gives no output"."""
        measurement = Measurement(math.inf, 1, f"{recording.call} {what}")
        return cls(recording, "wrong", measurement, is_of_form=True)

    @classmethod
    def of(cls, recording: Recording, measurement: Measurement) -> "Judgement":
        return cls(recording, "right" if measurement.within else "wrong", measurement)

    @property
    def rank(self) -> tuple[float, float]:
        """A doubt about one block must not be lost among the others."""
        status = "imprecise" if self.is_unsettled else self.status
        return SEVERITY.index(status) + self.is_unsettled / 2, self.measurement.share

    @property
    def is_unsettled(self) -> bool:
        return self.reason == UNSETTLED

    @property
    def may_hide_a_fault(self) -> bool:
        """The shortcut that explains it has a limit that grows with the length of its sums."""
        return self.is_unsettled or self.shortcut == HYPOTHESES[Shortcut.NARROW_SUMS]

    @property
    def is_unbounded(self) -> bool:
        return self.status == "wrong" and self.measurement.share == math.inf

    @property
    def was_compared(self) -> bool:
        """With a limit, if only with one that says nothing."""
        return self.status != "unjudged" or self.reason == VACUOUS

    def described(self, detail: str) -> "Judgement":
        return replace(self, measurement=replace(self.measurement, detail=detail))


@dataclass
class Coverage:
    """Which ops were judged, of many calls."""

    judged: set[str] = field(default_factory=set)
    not_judged: set[tuple[str, str]] = field(default_factory=set)  # with the reason

    def add(self, found: Judgement) -> None:
        if found.status == "unjudged":
            self.not_judged.add((found.recording.call.name, found.reason))
        else:
            self.judged.add(found.recording.call.name)

    @property
    def gaps(self) -> list[str]:
        """A limit that says nothing is a gap only if no other call of its op was judged."""
        gaps = (
            each for each in self.not_judged if each[1] != VACUOUS or each[0] not in self.judged
        )
        return [f"{name} ({why})" for name, why in sorted(gaps)]
