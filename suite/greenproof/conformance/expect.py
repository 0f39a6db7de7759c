"""How a check states what it expects. Each statement is recorded, whether it holds or not."""

import math
from contextlib import suppress
from typing import Any

import pytest
from torch import Tensor

from greenproof.diagnose.missing import Raised
from greenproof.diagnose.suspect import Suspect
from greenproof.diagnose.witness import Witness
from greenproof.judge import UNSETTLED
from greenproof.numerics import measure
from greenproof.numerics.measure import Measurement
from greenproof.records.runs import Check
from greenproof.shadow import Shadow
from greenproof.support.statuses import SEVERITY, share_of_limit
from greenproof.sweeps.runner import Sweep


class Miss(AssertionError):
    """A requirement is not met. Any other exception is an error of the check."""


class Imprecise(Exception):
    """Outside the precise limit, and within the legal one."""


class Expect:
    """A check goes on after a measured miss, so that its result is the worst and not the first.

    A waiver's ceiling and a baseline rely on that.
    """

    def __init__(self) -> None:
        self.statements = 0
        self.closest: Measurement | None = None
        self.relative: float | None = None  # the largest of any miss
        self.further_failure: str | None = None  # after a miss, and not measured
        self.further_error = False
        self.cause: str | None = None
        self.suspect: Suspect | None = None
        self.witness = Witness()
        self.wrong_ops: dict[str, float] = {}  # with the largest share of a limit that each used
        self.imprecise: tuple[str, Measurement] | None = None  # the worst such call, with its op
        self.observed: dict[str, Any] = {}

    @property
    def miss(self) -> Miss | None:
        return Miss(self.closest.detail) if self.closest and not self.closest.within else None

    def that(self, condition: object, otherwise: str) -> None:
        self.statements += 1
        if not condition:
            self.further_failure = otherwise if self.miss else None
            raise self.miss or Miss(otherwise)

    def within(self, measurement: Measurement) -> None:
        if self.closest is None or measurement.share > self.closest.share:
            self.closest = measurement
        self.statements += 1
        if measurement.share == math.inf and measurement.relative is None:
            self.relative = 1
        elif measurement.relative is not None:
            self.relative = max(self.relative or 0, measurement.relative)
        if measurement.share == math.inf:
            raise Miss(measurement.detail)

    def at_most(self, what: str, measured: float, limit: float) -> None:
        self.within(Measurement(measured, limit, f"{what}: {measured:g}, limit {limit:g}"))

    def error_below(self, what: str, error: float, allowed: float) -> None:
        share = share_of_limit(error, allowed)
        self.within(Measurement(share, 1, f"{what} is off by {error:.2g}, allowed {allowed:.2g}"))

    def close(self, what: str, actual: Tensor, expected: Tensor, allowed: Tensor | float) -> None:
        self.within(measure.compare(what, actual, expected, allowed))

    def same_bits(self, what: str, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        changed = [
            name
            for name, tensor in expected.items()
            if name not in actual or not measure.same_bits(actual[name], tensor)
        ]
        self.that(
            expected and not changed, f"{what}: results differ bitwise in {', '.join(changed)}"
        )

    def op_is_right(self, suspect: Suspect) -> None:
        """After an imprecise call, the check goes on, and ends in a warning."""
        self.witness.offer(suspect.judgement)
        if suspect.judgement.status != "imprecise":
            self.blame(suspect)
            self.within(suspect.measurement)
            return
        self.statements += 1
        if not self.imprecise or suspect.measurement.share > self.imprecise[1].share:
            self.imprecise = suspect.op, suspect.measurement

    def blame(self, suspect: Suspect) -> None:
        found = suspect.measurement
        if not found.within and not (
            self.suspect and found.share <= self.suspect.measurement.share
        ):
            self.cause, self.suspect = suspect.op, suspect
            self.witness.offer(suspect.judgement)

    def sweep_is_right(self, sweep: Sweep) -> None:
        """A wrong result comes first, since an error or a refusal must not hide it."""
        self.witness.offer(sweep.witness.found)
        if gaps := sweep.coverage.gaps:
            self.observe(not_judged=gaps)
        for name, share in sweep.wrong_ops.items():
            self.wrong_ops[name] = max(self.wrong_ops.get(name, 0), share)
        if sweep.worst:
            self.relative = max(filter(None, [self.relative, sweep.relative]), default=None)
            with suppress(Miss):  # which is kept
                self.op_is_right(sweep.worst)
        if sweep.error:
            raise sweep.error
        if not (sweep.is_judged or self.miss):
            raise RuntimeError(
                f"none of its {sweep.count} cases could be judged: {'; '.join(gaps)}"
            )

    def shadow_is_right(self, seen: Shadow, region: str = "") -> None:
        """`region` names the compiled ones, whose own names change with their source's lines."""
        ops = seen.result.ops
        for witness in seen.witnesses.values():
            self.witness.offer(witness.found)
        self.observe(not_judged=[f"{op.name} ({why})" for op in ops for why in op.reasons])
        judged = [(op, op.worst) for op in ops if op.worst]
        names = {op.name: region if op.is_a_region else op.name for op in ops}
        self.that(judged, "it ran no op on the device")
        judged.sort(key=lambda pair: (SEVERITY.index(pair[0].status), pair[1].share))
        self.wrong_ops = {names[op.name]: w.share for op, w in judged if op.status == "wrong"}
        op, worst = judged[-1]
        place = f", in {worst.origin.module}" if worst.origin.module else ""
        place += ", in the backward pass" * (op.is_a_region and worst.origin.backward)
        measurement = Measurement(worst.share, 1, worst.detail + place)
        if op.status == "imprecise":
            self.imprecise = names[op.name], measurement
        else:
            if not measurement.within:
                self.cause, self.suspect = names[op.name], seen.suspect(op.name)
            self.within(measurement)
        if unsettled := [op.name for op in ops if UNSETTLED in op.reasons]:
            raise Raised(unsettled[0], f"{unsettled[0]} could not be judged: {UNSETTLED}")

    def observe(self, **facts: object) -> None:
        """Add to what the run reports about the device."""
        self.observed |= facts


EXPECT = pytest.StashKey[Expect]()
RESULT = pytest.StashKey[Check]()
