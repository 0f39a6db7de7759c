"""A judged call, with what is needed to blame it and to try it again."""

from dataclasses import dataclass

from greenproof.judge import Judgement, Policy
from greenproof.numerics.measure import Measurement


@dataclass(frozen=True)
class Suspect:
    judgement: Judgement
    policy: Policy
    culprit: str | None = None  # the op to blame, if that is not the call's own
    repeats: int = 1  # how many calls it took to see this
    compiler: str | None = None  # the backend of torch.compile, if the call is of a region

    @property
    def op(self) -> str:
        return self.culprit or self.judgement.recording.call.name

    @property
    def measurement(self) -> Measurement:
        return self.judgement.measurement
