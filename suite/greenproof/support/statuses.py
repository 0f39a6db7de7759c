"""What the judge can find, for it and for the records that are read without it."""

import math
from typing import Literal, get_args

Status = Literal["unjudged", "right", "imprecise", "wrong"]
SEVERITY: tuple[Status, ...] = get_args(Status)  # from the least severe to the most


def share_of_limit(measured: float, limit: float) -> float:
    if math.isnan(measured):
        return math.inf
    return measured / limit if limit else math.inf if measured else 0.0
