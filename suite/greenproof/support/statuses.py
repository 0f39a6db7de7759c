"""What the judge can find, for it and for the records that are read without it."""

import math
from typing import Literal

CallStatus = Literal["unjudged", "right", "imprecise", "wrong"]
PolicyName = Literal["default", "core", "keeps-subnormals", "collective"]
SEVERITY: tuple[CallStatus, ...] = ("unjudged", "right", "imprecise", "wrong")


def share_of_limit(measured: float, limit: float) -> float:
    if math.isnan(measured):
        return math.inf
    return measured / limit if limit else math.inf if measured else 0.0


TF32 = "TF32 or a like mode"  # as a finding names that shortcut
